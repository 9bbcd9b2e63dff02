"""`safetune eval` on one rank: the loss on held-out rows, and the scores of the model's answers to them."""

import math
from dataclasses import dataclass, replace
from functools import partial

from safetune.cluster.ranks import Ranks
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import in_batches, steps_per_epoch
from safetune.data.corpus import Corpus
from safetune.data.encode.questions import Question, read_questions
from safetune.data.sample import Example, as_sample
from safetune.data.schemas.question_layouts import as_questions
from safetune.errors import UserError
from safetune.jobs.infer import answer_freely
from safetune.objectives.objective import RowObjective
from safetune.recipe.schema import Json, Recipe
from safetune.results.scores import score
from safetune.training.answers import checked_prompt
from safetune.training.job import Job
from safetune.training.reference import unknown
from safetune.training.sampling import Decoding
from safetune.training.saved import SavedRun
from safetune.training.stored_reference import stored_scores


@dataclass(frozen=True)
class Asked:
    """All the held-out rows that have one prompt."""

    question: Question
    prompt: Example
    references: list[str]


def evaluate(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    checkpoint: str | None,
    base: bool = False,
    metrics: tuple[str, ...] = (),
    max_new_tokens: int = 128,
) -> Json:
    """The figures by name, the base's with `base_` in front. With `metrics`, also the `answers` as records."""
    job, rows = (saved := SavedRun(recipe, checkpoint, ranks)).held_out()
    jobs = {"": job} | ({"base_": saved.as_base(job)} if base else {})
    asked = _asked(job, rows) if metrics else []
    reference = _reference_scores(saved, job, rows) if recipe.objective.has_reference else {}
    found: Json = {}
    records = [{"prompt": each.question.messages, "references": each.references} for each in asked]
    for prefix, own in jobs.items():
        with saved.loaded(own, tuned=not prefix) as tuner:
            tuner.reference.known = reference
            means, weight = tuner.measure(rows)
            title = "Answering, base" if prefix else "Answering"
            answers = (
                answer_freely(tuner, [each.prompt for each in asked], Decoding(max_new_tokens), title) if asked else []
            )
        texts = [answer.text for answer in answers]
        figures = {f"eval_{name}": mean for name, mean in means.items()}
        figures |= {"perplexity": math.exp(min(means["loss"], 700))} if recipe.objective.kind == "sft" else {}
        figures |= {name: score(name, texts, [each.references for each in asked]) for name in metrics if ranks.first}
        found |= {prefix + name: value for name, value in figures.items()}
        records = [record | answer.as_record(prefix) for record, answer in zip(records, answers, strict=True)]
    found |= {"tokens": weight} if recipe.objective.kind == "sft" else {}
    return ranks.from_first(
        found | {"rows": len(rows)} | ({"prompts": len(asked), "answers": records} if metrics else {})
    )


def _asked(job: Job, rows: Corpus) -> list[Asked]:
    """From the files, since tokens may be truncated, and need not give a text back as it was."""
    if not job.modality.generates:
        raise UserError(
            "--metric scores the text that a model writes. This one gives scores, whose accuracy eval prints."
        )
    found: dict[tuple, Asked] = {}
    for table, numbers in rows.numbers_by_table():
        for question in read_questions(
            replace(table, layout=as_questions(table.layout)), job.recipe.data, job.modality.takes_media, numbers
        ):
            if question.reference is None:
                raise UserError(f"--metric: {question.origin} has no answer to compare with.")
            prompt = checked_prompt(job, question)
            key = prompt.input_ids.tobytes(), *(each.reference for each in question.images)
            found.setdefault(key, Asked(question, prompt, [])).references.append(question.reference)
    return list(found.values())


def _reference_scores(saved: SavedRun, job: Job, rows: Corpus) -> dict[int, float]:
    """Those that the run stored. For other rows, the model is first loaded as the run started."""
    objective = job.objective
    assert isinstance(objective, RowObjective)
    start, batches = (
        saved.at_start().with_media(job.modality.most_media),
        partial(in_batches, rows, job.recipe.train.global_batch),
    )
    known = stored_scores(saved.run, start.recipe, saved.ranks) if saved.run else {}
    samples = ([as_sample(row, False, job.modality.row_encoder.label_shift) for row in batch] for batch in batches())
    if any(unknown(known, objective.for_reference(batch)) for batch in samples):
        with saved.loaded(start, tuned=False) as tuner:
            tuner.reference.known = known
            tuner.score_reference(batches(), steps_per_epoch(job.recipe, len(rows)))
    return known
