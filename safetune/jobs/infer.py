"""`safetune generate` on one rank."""

from dataclasses import replace
from itertools import islice
from typing import Any

from safetune.checkpoint.saved import SavedRun
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.cluster.watchdog import Watchdog
from safetune.data.encode.questions import Question, typed_question
from safetune.data.in_memory import as_json
from safetune.data.sample import Example
from safetune.errors import UserError, counted
from safetune.generation.sampling import Decoding, using_free_memory
from safetune.modalities.text import Files, Given, opened_files
from safetune.recipe.schema import Json, Recipe
from safetune.results.answers import Generated, answer_texts, checked_prompt, file_questions
from safetune.training.tuner import Tuner


def generate(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    checkpoint: str | None,
    prompt: Given,
    image: Files,
    completion: Given = None,
    rows: str | None = None,
    base: bool = False,
    system: Given = None,
    **settings: Any,
) -> str | list[Json]:
    """The answer to the `prompt`, or each of the file's `rows` with its answer. `settings` are a `Decoding`'s."""
    saved, decoding = SavedRun(recipe, checkpoint, ranks), Decoding(**settings)
    job = saved.as_base() if base else saved.as_trained()
    if job.modality.generates and completion is not None:
        raise UserError(
            "--completion is for a reward model or classifier to score. This model writes its own."
        )
    if not job.modality.generates and decoding.temperature:
        raise UserError("--temperature is for a model that writes text. This one gives scores.")
    questions = file_questions(job, rows) if rows else [_typed(recipe, prompt, image, completion)]
    # A reward model scores both answers of a pair.
    asked = [question.with_system(system).sides() for question in questions]
    prompts = [checked_prompt(job, side) for sides in asked for side in sides]
    with saved.loaded(job, tuned=not base) as tuner:
        answers = answer_freely(tuner, prompts, decoding, "Answering")
    cut = sum(answer.cut for answer in answers)
    if cut:
        tell(
            f"Cut before the model ended them: {cut:,} of {counted(len(answers), 'answer')}. Raise --max-new-tokens."
        )
    if not rows:
        return answers[0].text
    remaining = iter(answers)
    return [_with_answers(sides[0], list(islice(remaining, len(sides)))) for sides in asked]


def answer_freely(
    tuner: Tuner, prompts: list[Example], decoding: Decoding, title: str
) -> list[Generated]:
    if not tuner.job.modality.generates:
        return answer_texts(tuner, prompts, decoding, tuner.batching)
    with using_free_memory(tuner, decoding.batch_size) as batching:
        return answer_texts(tuner, prompts, decoding, batching, title)


def _typed(recipe: Recipe, prompt: Given, image: Files, completion: Given) -> Question:
    shown = opened_files(image, recipe.data.max_pixels)
    if prompt is None and not shown:
        raise UserError("Give --prompt TEXT, --image FILE, or a file of prompts as --input.")
    return replace(
        typed_question(prompt or "", recipe.data.prompt_template, completion), images=shown
    )


def _with_answers(question: Question, answers: list[Generated]) -> Json:
    """A column of the row's own that has this name is kept under another."""
    own = {
        "original_answer" if name == "answer" else name: value
        for name, value in question.values.items()
    }
    record = as_json(own) | answers[0].as_record()
    if len(answers) > 1:
        record |= {"chosen_reward": answers[0].text, "rejected_reward": answers[1].text}
    return record
