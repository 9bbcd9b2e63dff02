"""From questions to checked prompts, and from those to the model's answers as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from safetune.data.encode.questions import Question, read_questions, typed_question
from safetune.data.rows import BadRow
from safetune.data.sample import Example
from safetune.data.schemas.schema import InferenceHints, Schema
from safetune.data.sources import as_sources, find_tables
from safetune.errors import UserError
from safetune.execution.batching import Batching
from safetune.generation.sampling import Decoding
from safetune.modalities.scores import Scores
from safetune.recipe.objective import RowKind
from safetune.recipe.schema import SAMPLE_TOKENS, Json
from safetune.resolve.job import Job
from safetune.training.tuner import Tuner


def checked_prompt(job: Job, question: Question) -> Example:
    name = f"{question.origin}: the prompt" if question.origin else "The prompt"
    if _scores_answers(job) and not question.record.answers:
        cure = "Give it as --completion, in a column completion, or in the one that data.columns.completion names"
        raise UserError(
            f"{name} has no answer, and this model was trained to score answers. {cure}."
        )
    try:
        prompt = job.modality.read_question(job.encoder, question)
    except BadRow as problem:
        raise UserError(f"{name} {problem}.") from None
    size = max(len(prompt.input_ids), job.modality.answer_start(len(prompt.input_ids)))
    if not (size or job.recipe.adapter.positions_taken):
        raise UserError(f"{name} has 0 tokens: give some text.")
    if size + job.modality.generates > job.positions:
        can_be_cut = not job.modality.generates or job.modality.row_encoder.has_source
        cure = "Shorten it, or set data.too_long=truncate" if can_be_cut else "Shorten it"
        raise UserError(f"{name} has {size} tokens: too many for this model. {cure}.")
    return prompt


def _scores_answers(job: Job) -> bool:
    """Whether a reward model's or classifier's rows had an answer apart from their prompt."""
    row_kind = job.recipe.objective.rows
    roles = set(job.trained.roles)
    if row_kind is RowKind.SCORED_PAIRS:
        return bool(
            job.tokenizer.chat_template or "prompt" in roles or job.recipe.data.prompt_template
        )
    return row_kind is RowKind.CLASSES and "completion" in roles


def file_questions(job: Job, path: str) -> list[Question]:
    """The rows of `generate --input`, whose columns have the roles that they had in training."""
    recipe, roles = job.recipe, set(job.trained.roles)
    # Older runs did not record their roles.
    may_be_text = recipe.objective.has_head and not (
        job.tokenizer.chat_template or recipe.data.prompt_template
    )
    hints = InferenceHints(
        plain_text="text" in roles if roles else may_be_text,
        with_answers=not roles or bool(roles & {"completion", "messages"}),
        mappings=[source.columns for source in as_sources(recipe.data.train)],
    )
    schema = Schema(
        recipe.objective.kind, job.rules, job.modality.takes_media, hints, new_files=True
    )
    tables = find_tables(path, "--input", recipe.data, schema)
    return [
        question
        for table in tables
        for question in read_questions(table, recipe, schema.sees_media)
    ]


def sample_prompts(job: Job) -> list[Example]:
    prompts = []
    for number, given in enumerate(job.recipe.samples, 1):
        try:
            prompts.append(
                checked_prompt(job, typed_question(given, job.recipe.data.prompt_template))
            )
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
    tuner: Tuner,
    prompts: Sequence[Example],
    decoding: Decoding,
    batching: Batching,
    title: str | None = None,
) -> list[Generated]:
    """A classifier gives its label, and a reward model its score."""
    if isinstance(modality := tuner.job.modality, Scores):
        return [Generated(modality.described(scores[0])) for scores in tuner.predict(prompts)]
    stops = set(tuner.sampler.end_tokens)
    skips = not modality.decoder_only  # such as the start token that BART writes first
    answers = []
    for new in tuner.sampler.answer_all(prompts, decoding, batching, title):
        text = tuner.tokenizer.decode(
            [token for token in new if token not in stops], skip_special_tokens=skips
        )
        answers.append(Generated(text.strip(), cut=stops.isdisjoint(new)))
    return answers


def answer_samples(tuner: Tuner) -> list[Generated]:
    """One at a time on each rank, as the plan takes them."""
    return answer_texts(tuner, sample_prompts(tuner.job), Decoding(SAMPLE_TOKENS), Batching(1))
