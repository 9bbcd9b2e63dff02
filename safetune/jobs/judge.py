"""`safetune eval` on one rank: the loss on held-out rows, and the scores of the model's answers to them."""

import math
from dataclasses import dataclass
from functools import partial

from safetune.checkpoint.saved import SavedRun
from safetune.checkpoint.stored_reference import stored_scores
from safetune.cluster.ranks import Ranks
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import in_batches, steps_per_epoch
from safetune.data.chat.stops import stop_tokens
from safetune.data.corpus import Corpus
from safetune.data.encode.questions import Question, read_questions
from safetune.data.sample import Example, as_sample
from safetune.errors import UserError
from safetune.generation.sampling import Decoding
from safetune.jobs.infer import answer_freely
from safetune.model.generation_config import generation_values
from safetune.objectives.objective import RowObjective
from safetune.recipe.schema import ANSWER_TOKENS, Json, Recipe
from safetune.resolve.job import Job
from safetune.results.answers import checked_prompt
from safetune.results.replies import Exchange, ReplyReader
from safetune.results.scores import is_exact, row_counts, score
from safetune.training.reference import unscored


@dataclass(frozen=True)
class Asked:
    """All the held-out rows that have one prompt."""

    question: Question
    prompt: Example
    exchanges: list[Exchange]  # one for each row


def evaluate(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    checkpoint: str | None,
    base: bool = False,
    metrics: tuple[str, ...] = (),
    max_new_tokens: int | None = None,
) -> Json:
    """The figures by name, the base's with `base_` in front. With `metrics`, also the `answers` as records."""
    saved = SavedRun(recipe, checkpoint, ranks)
    job, rows = saved.held_out()
    jobs = {"": job}
    if base:
        jobs["base_"] = saved.as_base(job)
    reference = _reference_scores(saved, job, rows) if recipe.objective.has_reference else {}
    found: Json = {}
    if metrics:
        asked = _asked(job, rows)
        reader = ReplyReader(
            job.tokenizer,
            stop_tokens(job.tokenizer, generation_values(job.base).get("eos_token_id")),
        )
        decoding = Decoding(max_new_tokens or _room_for_answers(reader, asked))
        references = [list(map(reader.reference, each.exchanges)) for each in asked]
        records: list[Json] = [
            {"prompt": each.question.messages, "references": own}
            for each, own in zip(asked, references, strict=True)
        ]

    for prefix, own in jobs.items():
        with saved.loaded(own, tuned=not prefix) as tuner:
            tuner.reference.known = reference
            means, weight = tuner.measure(rows)
            if metrics:
                title = "Answering, base" if prefix else "Answering"
                answers = answer_freely(tuner, [each.prompt for each in asked], decoding, title)
        figures = {f"eval_{name}": mean for name, mean in means.items()}
        if recipe.objective.kind == "sft":
            figures["perplexity"] = math.exp(min(means["loss"], 700))
        if metrics and ranks.first:
            texts = [
                reader.answer(answer.text, each.exchanges)
                for answer, each in zip(answers, asked, strict=True)
            ]
            figures |= {name: score(name, texts, references) for name in metrics}
            figures["answers_cut"] = sum(answer.cut for answer in answers)
            for record, answer, text in zip(records, answers, texts, strict=True):
                record |= answer.as_record(prefix)
                if text != answer.text:
                    record[f"{prefix}scored_as"] = text
                record[f"{prefix}exact_match"] = is_exact(text, record["references"])
        found |= {prefix + name: value for name, value in figures.items()}

    if recipe.objective.kind == "sft":
        found["tokens"] = weight
    found |= row_counts(rows)
    if metrics:
        found |= {
            "prompts": len(asked),
            "max_new_tokens": decoding.max_new_tokens,
            "answers": records,
        }
    return ranks.from_first(found)


def _room_for_answers(reader: ReplyReader, asked: list[Asked]) -> int:
    """Twice the longest right answer with its reasoning, since a good one may be longer."""
    texts = [reader.written(exchange) for each in asked for exchange in each.exchanges]
    longest = max(map(len, reader.tokenizer(texts, add_special_tokens=False)["input_ids"]))
    return max(ANSWER_TOKENS, 2 * longest)


def _asked(job: Job, rows: Corpus) -> list[Asked]:
    """From the files, since tokens may be truncated, and need not give a text back as it was."""
    if not job.modality.generates:
        raise UserError(
            "--metric scores the text that a model writes. This one gives scores, whose accuracy eval prints."
        )
    found: dict[tuple, Asked] = {}
    for table, numbers in rows.numbers_by_table():
        if table.layout.kind in ("tokens", "text") or "label" in table.layout.columns:
            raise UserError(
                "--metric needs rows with a prompt and its right answer, or chats. These are of another kind."
            )
        for question in read_questions(table, job.recipe, job.modality.takes_media, numbers):
            if question.reply is None:
                raise UserError(f"--metric: {question.origin} has no answer to compare with.")
            prompt = checked_prompt(job, question)
            key = prompt.input_ids.tobytes(), *(each.reference for each in question.images)
            exchange = Exchange(question.messages, question.tools, question.reply)
            found.setdefault(key, Asked(question, prompt, [])).exchanges.append(exchange)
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
    samples = (
        [as_sample(row, False, job.modality.row_encoder.label_shift) for row in batch]
        for batch in batches()
    )
    if any(unscored(known, objective.for_reference(batch)) for batch in samples):
        with saved.loaded(start, tuned=False) as tuner:
            tuner.reference.known = known
            tuner.score_reference(batches(), steps_per_epoch(job.recipe, len(rows)))
    return known
