"""`safetune generate` on one rank."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from safetune.checkpoint.saved import SavedRun
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.cluster.watchdog import Watchdog
from safetune.data.encode.questions import Question, open_image_files, typed_question
from safetune.data.in_memory import as_json
from safetune.data.sample import Example
from safetune.errors import UserError, counted
from safetune.generation.sampling import Decoding
from safetune.recipe.schema import Json, Recipe
from safetune.results.answers import Generated, answer_texts, checked_prompt, file_questions
from safetune.training.tuner import Tuner


def generate(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    checkpoint: str | None,
    prompt: str | None,
    image: str | Sequence[str] | None,
    completion: str | None = None,
    rows: str | None = None,
    base: bool = False,
    system: str | None = None,
    **settings: Any,
) -> str | list[Json]:
    """Return the answer to `prompt`, or each row of the file `rows` with its answer.

    With `base`, the model answers without its adapter. `settings` are the fields of `Decoding`.
    """
    saved = SavedRun(recipe, checkpoint, ranks)
    decoding = Decoding(**settings)
    job = saved.as_base() if base else saved.as_trained()
    if job.modality.generates and completion is not None:
        raise UserError(
            "--completion is for a reward model or classifier to score. This model writes its own."
        )
    if not job.modality.generates and decoding.temperature:
        raise UserError("--temperature is for a model that writes text. This one gives scores.")

    if rows:
        questions = file_questions(job, rows)
    else:
        questions = [_typed_question(recipe, prompt, image, completion)]
    # A row has two sides where a reward model scores both answers of a pair.
    sides_by_row = [question.with_system(system).sides() for question in questions]
    prompts = []
    for sides in sides_by_row:
        prompts += [checked_prompt(job, side) for side in sides]
    if not job.modality.generates:
        # A head scores rows in the micro-batches of training, whose plan depends on their media.
        media = [example.media for example in prompts if example.media]
        job = job.with_media(max((len(shown.images) for shown in media), default=0))

    with saved.loaded(job, tuned=not base) as tuner:
        answers = answer_in_free_memory(tuner, prompts, decoding, "Answering")
    cut_answers = [answer for answer in answers if answer.cut]
    if cut_answers:
        tell(
            f"Cut before the model ended them: {len(cut_answers):,} of "
            f"{counted(len(answers), 'answer')}. Raise --max-new-tokens."
        )
    if not rows:
        return answers[0].text
    remaining = iter(answers)
    return [_row_record(sides[0], list(islice(remaining, len(sides)))) for sides in sides_by_row]


def answer_in_free_memory(
    tuner: Tuner, prompts: list[Example], decoding: Decoding, title: str
) -> list[Generated]:
    """Answer the prompts in batches as large as free memory allows. `title` labels the progress."""
    if not tuner.job.modality.generates:
        return answer_texts(tuner, prompts, decoding, tuner.batching)
    with tuner.sampler.using_free_memory(decoding.batch_size) as batching:
        return answer_texts(tuner, prompts, decoding, batching, title)


def _typed_question(
    recipe: Recipe, prompt: str | None, image: str | Sequence[str] | None, completion: str | None
) -> Question:
    media = open_image_files(image, recipe.data.max_pixels)
    if prompt is None and not media:
        raise UserError("Give --prompt TEXT, --image FILE, or a file of prompts as --input.")
    question = typed_question(prompt or "", recipe.data.prompt_template, completion)
    return replace(question, images=media)


def _row_record(question: Question, answers: list[Generated]) -> Json:
    """Return a row's own columns with the model's answer."""
    columns = {}
    for name, value in question.values.items():
        if name == "answer":  # the model's answer takes this name
            name = "original_answer"
        columns[name] = value
    record = as_json(columns) | answers[0].as_record()
    if len(answers) > 1:
        record |= {"chosen_reward": answers[0].text, "rejected_reward": answers[1].text}
    return record
