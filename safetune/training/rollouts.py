"""Training on the model's own answers: draw them, have them graded, and take steps on them."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from safetune.data.batches import in_batches
from safetune.data.corpus import Corpus, Data
from safetune.data.sample import IGNORE, Example, PromptRow, Sample
from safetune.errors import UserError
from safetune.generation.requests import Completion, RolloutPrompt
from safetune.objectives.grpo import SAMPLER
from safetune.recipe.schema import Json
from safetune.training.epochs import Batch, Epochs
from safetune.training.samplers import RolloutSampler, open_sampler
from safetune.training.tuner import Tuner


class GradingFailed(UserError):
    """Every rank raises this together, between two steps, so the run can still be saved."""


@dataclass(frozen=True)
class Group:
    """A prompt, and the completions that were drawn for it."""

    prompt: Example
    completions: list[Completion]
    texts: list[str]  # of the completions, without special tokens

    @property
    def row(self) -> PromptRow:
        assert self.prompt.prompt_row
        return self.prompt.prompt_row

    def sequences(self) -> list[Example]:
        """Return the prompt with each completion, whose tokens are the supervised ones."""
        prompt_ids = self.prompt.input_ids.tolist()
        sequences = []
        for completion in self.completions:
            log_probs = [0.0] * len(prompt_ids) + completion.log_probs
            sequence = Example(
                input_ids=np.array(prompt_ids + completion.ids),
                labels=np.array([IGNORE] * len(prompt_ids) + completion.ids),
                extras={SAMPLER: np.array(log_probs, np.float32)},
                origin=self.prompt.origin,
            )
            sequences.append(sequence)
        return sequences


@dataclass(frozen=True)
class Graded:
    """A set of completions, ready for the step. The lists have an entry for each completion."""

    samples: list[Sample]
    metrics: dict[str, float]
    records: list[Json]  # what rollouts.jsonl says of it, such as its `reward`


class Grader(Protocol):
    """Says what completions are worth. Every rank makes the same calls, with the same groups."""

    def grade(self, groups: list[Group], step: int) -> Graded:
        """Return what the objective needs to learn from the completions of this step."""

    def evaluate(self, groups: list[Group], step: int) -> dict[str, list[float]]:
        """Return values by name, whose means are the held-out metrics. NaNs do not count.

        One name is `loss`, which is lower for better completions.
        """

    def close(self) -> None:
        """Free what the grader holds."""


@dataclass
class Rollouts:
    """Draws a tuner's answers to prompts, and has them graded. Every rank makes the same calls."""

    tuner: Tuner
    grader: Grader
    # It is opened when it is first used, by which time a resumed run has its weights.
    _sampler: RolloutSampler | None = field(default=None, init=False)

    def draw(self, prompts: Batch, step: int, following: Batch) -> Graded:
        """Return a step's completions, with their whole metrics and lines of rollouts.jsonl."""
        began = time.monotonic()
        sampler = self._opened_sampler()
        drawn = sampler.sample(_as_rollout_prompts(prompts), step, _as_rollout_prompts(following))
        metrics = {"sampling_seconds": round(time.monotonic() - began, 4)} | sampler.metrics()
        groups = self._groups(prompts, drawn)
        graded = self.grader.grade(groups, step)

        metrics |= {name: mean_of(values) for name, values in _figures_of(groups).items()}
        lines = [
            line | record
            for line, record in zip(_lines_of(groups, step, sampler), graded.records, strict=True)
        ]
        return replace(graded, metrics=graded.metrics | metrics, records=lines)

    def measure(self, rows: Corpus) -> tuple[dict[str, float], float]:
        """Return the metrics of answers to held-out prompts, and the number of those answers."""
        recipe = self.tuner.recipe
        step = self.tuner.steps + 1
        count = recipe.objective.eval_generations or recipe.objective.generations
        # As many answers at a time as a step draws.
        prompts_at_once = max(recipe.samples_per_step // count, 1)
        values: dict[str, list[float]] = defaultdict(list)
        for prompts in in_batches(rows, prompts_at_once):
            drawn = self._opened_sampler().sample(
                _as_rollout_prompts(prompts), step, held_out=True, generations=count
            )
            groups = self._groups(prompts, drawn)
            for name, more in (self.grader.evaluate(groups, step) | _figures_of(groups)).items():
                values[name] += more
        return {name: mean_of(numbers) for name, numbers in values.items()}, len(rows) * count

    def close_sampler(self) -> None:
        """Take away what the sampler has left on a server. A later draw opens it again."""
        if self._sampler:
            self._sampler.close()
        self._sampler = None

    def close(self) -> None:
        self.close_sampler()
        self.grader.close()

    def _opened_sampler(self) -> RolloutSampler:
        if self._sampler is None:
            self._sampler = open_sampler(self.tuner)
        return self._sampler

    def _groups(self, prompts: Batch, drawn: list[list[Completion]]) -> list[Group]:
        groups = []
        for prompt, completions in zip(prompts, drawn, strict=True):
            assert isinstance(prompt, Example)
            groups.append(Group(prompt, completions, list(map(self._text_of, completions))))
        return groups

    def _text_of(self, completion: Completion) -> str:
        ids = completion.ids
        if completion.ended:  # not every end token is a special one
            ids = ids[:-1]
        return self.tuner.tokenizer.decode(ids, skip_special_tokens=True)


class RolloutSteps(Epochs):
    """Passes over prompts. The completions of one batch serve `objective.num_iterations` steps."""

    def __init__(self, rollouts: Rollouts, data: Data) -> None:
        super().__init__(rollouts.tuner, data)
        self.rollouts = rollouts
        self.iterations = self.tuner.recipe.objective.num_iterations
        self.period *= self.iterations
        self.graded = Graded([], {}, [])

    def begin(self, step: int) -> tuple[Batch, float]:
        if self._draws_at(step):
            self.tuner.meter.begin_step(early=True)  # sampling may have the step's peak
            number = (step - 1) // self.iterations + 1
            prompts = self.prefetched.pop(number, None) or self._batch(number)
            following: Batch = []
            if self.tuner.recipe.objective.sampler_ahead and step + self.iterations <= self.total:
                following = self._batch(number + 1)
                self.prefetched = {number + 1: following}
            self.graded = self.rollouts.draw(prompts, step, following)
        return list(self.graded.samples), self.tuner.schedule(self.tuner.updates)

    def following(self, step: int) -> Batch:
        return []

    def end(self, step: int) -> dict[str, float]:
        metrics = super().end(step)
        if self._draws_at(step):
            metrics |= self.graded.metrics
        return metrics

    def drawn_at(self, step: int) -> list[Json]:
        return self.graded.records if self._draws_at(step) else []

    def is_global(self, step: int) -> bool:
        """A checkpoint holds no completions, so none is saved while some are still in use."""
        return step % self.iterations == 0

    def can_stop_after(self, step: int) -> bool:
        return self.is_global(step)

    def close(self) -> None:
        self.rollouts.close_sampler()

    def _draws_at(self, step: int) -> bool:
        return self.is_global(step - 1)


def mean_of(values: Sequence[float] | np.ndarray) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    numbers = [value for value in values if not math.isnan(value)]
    if not numbers:
        return math.nan
    return math.fsum(numbers) / len(numbers)


def _as_rollout_prompts(prompts: Batch) -> list[RolloutPrompt]:
    rollout_prompts = []
    for prompt in prompts:
        assert isinstance(prompt, Example) and prompt.prompt_row
        rollout_prompts.append(RolloutPrompt(prompt.prompt_row.place, prompt))
    return rollout_prompts


def _figures_of(groups: list[Group]) -> dict[str, list[float]]:
    """Return the values whose means describe completions, whatever they are graded by."""
    completions: list[Completion] = []
    for group in groups:
        completions += group.completions
    surprisals: list[float] = []
    for completion in completions:
        surprisals += [-log_prob for log_prob in completion.log_probs]
    return {
        "completion_length": [len(completion.ids) for completion in completions],
        "frac_truncated": [float(not completion.ended) for completion in completions],
        # The mean surprisal of drawn tokens estimates the entropy with no bias and no cost.
        "entropy": surprisals,
    }


def _lines_of(groups: list[Group], step: int, sampler: RolloutSampler) -> list[Json]:
    lines = []
    for group in groups:
        for completion, text in zip(group.completions, group.texts, strict=True):
            line = {
                "step": step,
                "row": group.row.place,
                "prompt": group.row.prompt,
                "completion": text,
                "ended": completion.ended,
                "prompt_ids": group.prompt.input_ids.tolist(),
                "completion_ids": completion.ids,
            }
            if not sampler.is_exact:  # then the loss depends on them
                line[SAMPLER] = completion.log_probs
            lines.append(line)
    return lines
