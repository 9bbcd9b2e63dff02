"""From questions to checked prompts, and from those to the model's answers as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from safetune.data.encode.questions import Question, read_questions, typed_question
from safetune.data.rows import BadRow
from safetune.data.sample import Example
from safetune.data.schemas.known_layouts import chat_roles
from safetune.data.schemas.schema import InferenceHints, Schema
from safetune.data.sources import find_tables
from safetune.errors import UserError
from safetune.execution.batching import Batching
from safetune.generation.sampling import Decoding
from safetune.modalities.scores import Scores
from safetune.recipe.data import as_sources
from safetune.recipe.objective import RowKind
from safetune.recipe.schema import SAMPLE_TOKENS, Json
from safetune.resolve.job import Job
from safetune.training.tuner import Tuner


def checked_prompt(job: Job, question: Question) -> Example:
    """Return the question's tokens, as training would have made them, or raise `UserError`."""
    name = f"{question.origin}: the prompt" if question.origin else "The prompt"
    if _scores_answers(job) and not question.record.answers:
        raise UserError(
            f"{name} has no answer, and this model was trained to score answers. Give it as "
            "--completion, in a column completion, or in the one that data.columns.completion "
            "names."
        )
    try:
        prompt = job.modality.read_question(job.encoder, question)
    except BadRow as problem:
        raise UserError(f"{name} {problem}.") from None
    size = max(len(prompt.input_ids), job.modality.answer_start(len(prompt.input_ids)))
    if not (size or job.recipe.adapter.positions_taken):
        raise UserError(f"{name} has 0 tokens: give some text.")
    max_size = job.positions
    if job.modality.generates:  # it must leave room for one new token
        max_size -= 1
    if size > max_size:
        message = f"{name} has {size} tokens: too many for this model. Shorten it"
        if not job.modality.generates or job.modality.row_encoder.has_source:
            message += ", or set data.too_long=truncate"
        raise UserError(message + ".")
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
    """Read the rows of `generate --input`. Their columns have the roles that training gave them."""
    recipe = job.recipe
    roles = set(job.trained.roles)
    if roles:
        plain_text = "text" in roles
        with_answers = "completion" in roles or bool(chat_roles(roles))
    else:  # runs of version 1 did not record their roles
        has_template = job.tokenizer.chat_template or recipe.data.prompt_template
        plain_text = recipe.objective.has_head and not has_template
        with_answers = True
    mappings = [source.columns for source in as_sources(recipe.data.train)]
    hints = InferenceHints(plain_text=plain_text, with_answers=with_answers, mappings=mappings)
    schema = Schema(
        recipe.objective.kind, job.rules, job.modality.takes_media, hints, new_files=True
    )
    tables = find_tables(path, "--input", recipe.data, schema)
    questions: list[Question] = []
    for table in tables:
        questions += read_questions(table, recipe, schema.sees_media)
    return questions


def sample_prompts(job: Job) -> list[Example]:
    """Return the tokens of each of the recipe's `samples`."""
    prompts = []
    for number, given in enumerate(job.recipe.samples, 1):
        try:
            question = typed_question(given, job.recipe.data.prompt_template)
            prompts.append(checked_prompt(job, question))
        except BadRow as problem:
            raise UserError(f"samples: number {number}: {problem}.") from None
    return prompts


@dataclass(frozen=True)
class Generated:
    """A model's answer to one prompt."""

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
    """Answer the prompts. A classifier gives its label, and a reward model its score."""
    modality = tuner.job.modality
    if isinstance(modality, Scores):
        return [Generated(modality.described(scores[0])) for scores in tuner.predict(prompts)]

    stops = set(tuner.sampler.end_tokens)
    answers = []
    for new_ids in tuner.sampler.answer_all(prompts, decoding, batching, title):
        answers.append(Generated(text_of(tuner, new_ids).strip(), cut=stops.isdisjoint(new_ids)))
    return answers


def text_of(tuner: Tuner, new_ids: list[int]) -> str:
    """Return the text that the model has written, without its end token."""
    text_ids = [token for token in new_ids if token not in tuner.sampler.end_tokens]
    # An encoder-decoder writes special tokens that are no part of its answer, as BART does.
    skip_special = not tuner.job.modality.decoder_only
    return tuner.tokenizer.decode(text_ids, skip_special_tokens=skip_special)


def answer_samples(tuner: Tuner) -> list[Generated]:
    """Answer the recipe's `samples`, one at a time on each rank, as the plan assumes."""
    return answer_texts(tuner, sample_prompts(tuner.job), Decoding(SAMPLE_TOKENS), Batching(1))
