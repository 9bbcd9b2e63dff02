"""`safetune eval` on one rank: the loss on held-out rows, and scores for the answers to them."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from safetune.checkpoint.identity import TEACHER
from safetune.checkpoint.saved import SavedRun
from safetune.checkpoint.stored_reference import stored_scores
from safetune.cluster.ranks import Ranks, target_of
from safetune.cluster.topology import tell
from safetune.cluster.watchdog import Watchdog
from safetune.data.batches import in_batches, steps_per_epoch
from safetune.data.chat.stops import stop_tokens
from safetune.data.corpus import Corpus
from safetune.data.encode.questions import Question, read_questions
from safetune.data.sample import Example, as_sample
from safetune.errors import UserError
from safetune.generation.sampling import Decoding
from safetune.jobs.infer import answer_in_free_memory
from safetune.jobs.on_policy import open_rollouts
from safetune.model.generation_config import generation_values
from safetune.objectives.objective import RowObjective
from safetune.recipe.schema import ANSWER_TOKENS, Json, Recipe
from safetune.resolve.job import Job
from safetune.resolve.teacher import teacher_fingerprint, with_teacher
from safetune.results.answers import Generated, checked_prompt
from safetune.results.replies import Exchange, ReplyReader
from safetune.results.scores import is_exact, perplexity, row_counts, score
from safetune.rewards.grading import check_rewards
from safetune.training.reference import unscored
from safetune.training.teacher_grader import check_teacher_of_answers
from safetune.training.teacher_pass import run_teacher_pass
from safetune.training.tuner import Tuner

BASE = "base_"  # before the names of the base model's figures


@dataclass(frozen=True)
class PromptGroup:
    """All the held-out rows that have one prompt. Any of their answers is right."""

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
    """Return the held-out figures by name, on every rank.

    With `base`, the base model's are given too. With `metrics`, the model answers each prompt, and
    the result also has the scores, and a record for each prompt under `answers`.
    """
    saved = SavedRun(recipe, checkpoint, ranks)
    trained_job, rows = saved.held_out()
    check_rewards(recipe, [rows])
    job_by_prefix = {"": trained_job}
    if base:
        job_by_prefix[BASE] = saved.as_base(trained_job)
    if recipe.objective.teacher:
        taught = _with_teacher_results(saved, trained_job, rows)
        for prefix, job in job_by_prefix.items():
            job_by_prefix[prefix] = replace(job, teacher=taught.teacher, objective=taught.objective)
    reference_scores = {}
    if recipe.objective.has_reference:
        reference_scores = _reference_scores(saved, trained_job, rows)
    scorer = None
    if metrics:
        scorer = AnswerScorer(trained_job, rows, max_new_tokens, "--metric")

    result: Json = {}
    for prefix, job in job_by_prefix.items():
        with saved.loaded(job, tuned=prefix != BASE) as tuner:
            tuner.reference.known = reference_scores
            means, weight = _measure(tuner, rows, saved)
            if scorer:
                title = "Answering, base" if prefix == BASE else "Answering"
                answers = answer_in_free_memory(tuner, scorer.prompts, scorer.decoding, title)

        figures = {f"eval_{name}": mean for name, mean in means.items()}
        if recipe.objective.is_supervised:
            figures["perplexity"] = perplexity(means.get("label_loss", means["loss"]))
        if scorer and ranks.first:
            figures |= scorer.score(answers, metrics, prefix)
        result |= {prefix + name: value for name, value in figures.items()}

    if recipe.objective.is_supervised:
        result["tokens"] = weight
    result |= row_counts(rows)
    if scorer:
        result["prompts"] = len(scorer.prompts)
        result["max_new_tokens"] = scorer.decoding.max_new_tokens
        result["answers"] = scorer.records
    return ranks.from_first(result)


def _measure(tuner: Tuner, rows: Corpus, saved: SavedRun) -> tuple[dict[str, float], float]:
    """Measure the rows as the run's own evaluations did."""
    if not tuner.recipe.objective.samples_answers:
        return tuner.measure(rows)
    # A reward may change with the step, and is then asked as at the run's end.
    finished = saved.ranks.first_only(lambda: saved.run and saved.run.read("finished.json")) or {}
    tuner.steps = finished.get("step", 0)
    with closing(open_rollouts(tuner, total=finished.get("total", 1))) as rollouts:
        return rollouts.measure(rows)


def prompt_groups(job: Job, rows: Corpus, option: str = "--metric") -> list[PromptGroup]:
    """Group the rows by their prompt.

    They are read again from their files, since tokens may be truncated, and need not decode to the
    text that they came from.
    """
    if not job.modality.generates:
        raise UserError(
            f"{option} scores the text that a model writes. "
            "This one gives scores, whose accuracy eval prints."
        )
    groups: dict[tuple, PromptGroup] = {}
    for table, numbers in rows.numbers_by_table():
        if table.layout.kind in ("tokens", "text") or "label" in table.layout.columns:
            raise UserError(
                f"{option} needs rows with a prompt and its right answer, or chats. "
                "These are of another kind."
            )
        for question in read_questions(table, job.recipe, job.modality.takes_media, numbers):
            if question.reply is None:
                raise UserError(f"{option}: {question.origin} has no answer to compare with.")
            prompt = checked_prompt(job, question)
            images = tuple(image.reference for image in question.images)
            key = (prompt.input_ids.tobytes(), images)
            group = groups.setdefault(key, PromptGroup(question, prompt, []))
            group.exchanges.append(Exchange(question.messages, question.tools, question.reply))
    return list(groups.values())


class AnswerScorer:
    """The held-out prompts with their right answers, and a record of each model's answer."""

    def __init__(self, job: Job, rows: Corpus, max_new_tokens: int | None, option: str) -> None:
        """`option` is what asked for the scores, which an error names."""
        self.groups = prompt_groups(job, rows, option)
        self.prompts = [group.prompt for group in self.groups]
        stops = stop_tokens(job.tokenizer, generation_values(job.base).get("eos_token_id"))
        self.reader = ReplyReader(job.tokenizer, stops)
        self.decoding = Decoding(max_new_tokens or self._room_for_answers())
        self.records: list[Json] = []
        for group in self.groups:
            references = [self.reader.reference(exchange) for exchange in group.exchanges]
            self.records.append({"prompt": group.question.messages, "references": references})

    def texts(self, answers: list[Generated]) -> list[str]:
        """Return the answers as the metrics read them, without their reasoning."""
        pairs = zip(answers, self.groups, strict=True)
        return [self.reader.answer(answer.text, group.exchanges) for answer, group in pairs]

    def score(self, answers: list[Generated], metrics: tuple[str, ...], prefix: str) -> Json:
        """Return the scores of one model's answers, and add those to the records under `prefix`."""
        texts = self.texts(answers)
        for answer, text, record in zip(answers, texts, self.records, strict=True):
            record |= answer.as_record(prefix)
            if text != answer.text:
                record[f"{prefix}scored_as"] = text
            record[f"{prefix}exact_match"] = is_exact(text, record["references"])

        references = [record["references"] for record in self.records]
        figures = {name: score(name, texts, references) for name in metrics}
        figures["answers_cut"] = len([answer for answer in answers if answer.cut])
        return figures

    def _room_for_answers(self) -> int:
        """Twice the longest right answer with its reasoning, since a good one may be longer."""
        texts = []
        for group in self.groups:
            texts += [self.reader.written(exchange) for exchange in group.exchanges]
        token_ids = self.reader.tokenizer(texts, add_special_tokens=False)["input_ids"]
        return max(ANSWER_TOKENS, 2 * max(map(len, token_ids)))


def _with_teacher_results(saved: SavedRun, job: Job, rows: Corpus) -> Job:
    """Return the job with its teacher, which first goes over any rows that it has not seen."""
    ranks = saved.ranks
    job = with_teacher(job, target_of(ranks))
    longest = int(rows.lengths.max()) + job.recipe.objective.answer_room
    check_teacher_of_answers(job, longest, ranks)
    teacher = job.teacher
    if teacher is None:  # it is a server
        return job
    trained_with = saved.identity.get("weights", {}).get("objective.teacher", {}).get(TEACHER)
    if trained_with and trained_with != ranks.first_only(lambda: teacher_fingerprint(teacher)):
        tell("Warning: objective.teacher is not the one that this run was trained with.")
    batches = partial(in_batches, rows, job.recipe.train.global_batch)
    return replace(job, objective=run_teacher_pass(job, batches, ranks).objective)


def _reference_scores(saved: SavedRun, job: Job, rows: Corpus) -> dict[int, float]:
    """Return those that the run stored. For other rows, the run's starting model is loaded."""
    start_job = saved.at_start().with_media(job.modality.most_media)
    known: dict[int, float] = {}
    if saved.run:
        known = stored_scores(saved.run, start_job.recipe, saved.ranks)
    if _needs_other_scores(job, rows, known):
        with saved.loaded(start_job, tuned=False) as tuner:
            tuner.reference.known = known
            batches = in_batches(rows, job.recipe.train.global_batch)
            tuner.score_reference(batches, steps_per_epoch(job.recipe, len(rows)))
    return known


def _needs_other_scores(job: Job, rows: Corpus, known: dict[int, float]) -> bool:
    objective = job.objective
    assert isinstance(objective, RowObjective)
    label_shift = job.modality.row_encoder.label_shift
    for batch in in_batches(rows, job.recipe.train.global_batch):
        samples = [as_sample(row, False, label_shift) for row in batch]
        if unscored(known, objective.for_reference(samples)):
            return True
    return False
