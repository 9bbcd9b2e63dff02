"""Takes the figure that `train.best_by` names, where the objective does not give it."""

import inspect
import math
from collections.abc import Callable
from statistics import fmean

import numpy as np

from safetune.data.corpus import Corpus, Data
from safetune.errors import SafetuneError, UserError, did_you_mean
from safetune.execution.batching import Batching
from safetune.jobs.judge import AnswerScorer
from safetune.recipe.best_by import ANSWER_METRICS, OF_A_SOURCE
from safetune.recipe.schema import Json
from safetune.recipe.user_code import describe_failure, is_reference, load_user_object
from safetune.resolve.job import Job
from safetune.results.answers import Generated, answer_texts
from safetune.results.scores import perplexity
from safetune.training.tuner import Tuner

KEY = "train.best_by"


class HeldOutScore:
    """Making one refuses a figure that this job cannot have. Every rank makes the same calls.

    Attributes:
        tokens: The most tokens, of prompts and answers, that a rank holds while the model answers.
            It is 0 if the figure needs no answers.
    """

    def __init__(self, job: Job, data: Data) -> None:
        best_by = job.recipe.train.best_by
        self.name = job.recipe.criterion.name
        self.tokens = 0
        self._function: Callable | None = None
        self._scorer: AnswerScorer | None = None
        if data.eval is None:
            return

        needs_answers = self.name in ANSWER_METRICS
        if is_reference(best_by):
            self._function = _checked_function(best_by)
            needs_answers = list(inspect.signature(self._function).parameters) != ["metrics"]
        elif self.name.startswith(OF_A_SOURCE):
            _check_source(self.name.removeprefix(OF_A_SOURCE), data.eval)
        if needs_answers:
            self._scorer = AnswerScorer(job, data.eval, None, option=KEY)
            longest_prompt = max(len(prompt.input_ids) for prompt in self._scorer.prompts)
            longest = longest_prompt + self._scorer.decoding.max_new_tokens
            self.tokens = min(max(longest, job.recipe.data.max_length), job.positions)
        if self._function:
            self._check_arguments(self._function)

    def __call__(self, tuner: Tuner, means: dict[str, float]) -> dict[str, float]:
        """Return the figure by its name, or nothing if the objective's `means` have it."""
        if self.name == "perplexity":
            return {self.name: perplexity(means.get("label_loss", means["loss"]))}
        if not (self._function or self._scorer):
            if self.name not in means:  # as KTO's margin, where all rows have one label
                raise UserError(
                    f"{KEY}: the held-out rows give no {self.name}. They give {', '.join(means)}."
                )
            return {}
        answers = []
        if self._scorer:
            batching = Batching(None, self.tokens)
            answers = answer_texts(tuner, self._scorer.prompts, self._scorer.decoding, batching)
        # One rank decides, since a function of the user's need not give the same twice.
        return {self.name: tuner.ranks.first_only(lambda: self._score(answers, means))}

    def _score(self, answers: list[Generated], means: dict[str, float]) -> float:
        if self._function is None:
            assert self._scorer
            return self._scorer.score(answers, (self.name,), prefix="")[self.name]
        arguments = self._arguments(self._function, answers, means)
        try:
            result = self._function(**arguments)
        except (Exception, SystemExit) as error:
            raise SafetuneError(f"{KEY}: {self.name} failed: {describe_failure(error)}.") from None
        return self._as_one_number(result, len(answers))

    def _arguments(self, function: Callable, answers: list[Generated], means: Json) -> Json:
        """Return those of the arguments on offer that the function takes."""
        offered: Json = {}
        if self._scorer:
            rows = [group.question.values for group in self._scorer.groups]
            names = {name for row in rows for name in row}
            offered = {name: [row.get(name) for row in rows] for name in sorted(names)}
            offered["prompts"] = [record["prompt"] for record in self._scorer.records]
            offered["references"] = [record["references"] for record in self._scorer.records]
            offered["completions"] = self._scorer.texts(answers) if answers else []
        offered["metrics"] = dict(means)

        parameters = inspect.signature(function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return offered
        return {name: value for name, value in offered.items() if name in parameters}

    def _check_arguments(self, function: Callable) -> None:
        try:
            inspect.signature(function).bind(**self._arguments(function, [], {}))
        except TypeError as error:
            raise UserError(
                f"{KEY}: {self.name} cannot be called ({error}). It may take prompts, completions, "
                "references, metrics, and the held-out rows' columns, by those names."
            ) from None

    def _as_one_number(self, result: object, answer_count: int) -> float:
        """A number for each answer gives their mean, in which None does not count."""
        try:
            values = np.asarray(result, dtype=float)
        except (TypeError, ValueError):
            values = None
        if result is None or values is None or values.shape not in [(), (answer_count,)]:
            raise SafetuneError(
                f"{KEY}: {self.name} must return a number, or one for each completion, and not "
                f"{result!r:.80}."
            )
        scored = [value for value in values.reshape(-1).tolist() if not math.isnan(value)]
        if not scored:
            return math.nan
        return fmean(scored)


def _checked_function(reference: str) -> Callable:
    function = load_user_object(reference, KEY)
    if not callable(function):
        raise UserError(f"{KEY}: {reference} is not a function.")
    return function


def _check_source(name: str, rows: Corpus) -> None:
    names = list(dict.fromkeys(rows.source_of_each_row()))
    if name not in names or len(names) < 2:
        raise UserError(
            f"{KEY}: there is no loss of a source {name}.{did_you_mean(name, names)} "
            f"It needs held-out rows of several sources, and they are of: {', '.join(names)}."
        )
