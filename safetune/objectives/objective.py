"""What the step asks of an objective. examples/preference.py is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from safetune.data.sample import Example, Sample
from safetune.objectives.policy import Policy

Sums = dict[str, torch.Tensor]
Score = Callable[
    [Sequence[Sample]], list[list[float]]
]  # for each sample, its sequences' summed log-probabilities


class Objective(Protocol):
    def weight(self, sample: Sample) -> float:
        """A step's loss is the sum of its samples' losses over the sum of these: tokens, or 1 for each pair."""

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        """Scalar sums over a micro-batch: `loss`, and any metrics. It runs the model once, on all their sequences."""

    def worst_case(self, longest: Example) -> Sample:
        """The sample that takes the most memory, for plans and for the trial before the first step."""


@dataclass(frozen=True)
class Scorers:
    now: Score
    reference: Score


class RowObjective:
    """A base for objectives whose loss is a mean over rows, and may depend on the whole global batch."""

    def weight(self, sample: Sample) -> float:
        return 1

    def for_reference(self, batch: Sequence[Sample]) -> list[Sample]:
        """What `with_targets` will ask the reference for, which must be scored before the first step."""
        return []

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        """A global batch, with all that a micro-batch's loss needs to know of the rest of it."""
        return list(batch)

    def metrics(self, means: Sums) -> Sums:
        """From the means of what `loss` sums, which need not be scalars here."""
        return means


def with_more(sample: Sample, **targets: float) -> Sample:
    return replace(sample, targets={**sample.targets, **targets})


def target(policy: Policy, samples: Sequence[Sample], name: str) -> torch.Tensor:
    """[samples] in fp32. A worst case has no targets, and its values do not matter."""
    return policy.values([sample.targets.get(name, 0.0) for sample in samples])
