"""From questions to checked prompts, and from those to the model's answers as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from safetune.data.batches import Batching
from safetune.data.encode.questions import Question, typed_question
from safetune.data.rows import BadRow
from safetune.data.sample import Example
from safetune.errors import UserError
from safetune.modalities.scores import Scores
from safetune.recipe.schema import SAMPLE_TOKENS, Json
from safetune.training.job import Job
from safetune.training.sampling import Decoding, answer_all
from safetune.training.tuner import Tuner


def checked_prompt(job: Job, question: Question) -> Example:
    name = f"{question.origin}: the prompt" if question.origin else "The prompt"
    try:
        prompt = job.modality.read_question(job.tokenizer, job.recipe, question)
    except BadRow as problem:
        raise UserError(f"{name} {problem}.") from None
    size = max(len(prompt.input_ids), job.modality.answer_start(len(prompt.input_ids)))
    if not (size or job.recipe.adapter.positions_taken) or size + job.modality.generates > job.positions:
        raise UserError(f"{name} has {size} tokens: {'too many for this model' if size else 'give some text'}.")
    return prompt


def sample_prompts(job: Job) -> list[Example]:
    prompts = []
    for number, given in enumerate(job.recipe.samples, 1):
        try:
            prompts.append(checked_prompt(job, typed_question(given, job.recipe.data.prompt_template)))
        except BadRow as problem:
            raise UserError(f"samples: number {number}: {problem}.") from None
    return prompts


@dataclass(frozen=True)
class Generated:
    text: str
    cut: bool = False  # it ran out of tokens before the model ended it

    def as_record(self, prefix: str = "") -> Json:
        record: Json = {f"{prefix}answer": self.text}
        if self.cut:
            record[f"{prefix}answer_cut"] = True
        return record


def answer_texts(
    tuner: Tuner, prompts: Sequence[Example], decoding: Decoding, batching: Batching, title: str | None = None
) -> list[Generated]:
    """A classifier gives its label, and a reward model its score."""
    if isinstance(modality := tuner.job.modality, Scores):
        return [Generated(modality.described(scores[0])) for scores in tuner.predict(prompts)]
    stops = set(tuner.end_tokens)
    skips = not modality.decoder_only  # such as the start token that BART writes first
    answers = []
    for new in answer_all(tuner, prompts, decoding, batching, title):
        text = tuner.tokenizer.decode([token for token in new if token not in stops], skip_special_tokens=skips)
        answers.append(Generated(text.strip(), cut=stops.isdisjoint(new)))
    return answers


def answer_samples(tuner: Tuner) -> list[Generated]:
    """One at a time on each rank, as the plan takes them."""
    return answer_texts(tuner, sample_prompts(tuner.job), Decoding(SAMPLE_TOKENS), Batching(1))
