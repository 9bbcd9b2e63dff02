"""What the training step asks of an objective. `examples/preference.py` shows one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from safetune.cluster.device import to_device
from safetune.data.sample import IGNORE, Example, Sample
from safetune.modalities.text import padded
from safetune.objectives.policy import Policy

# `loss` and any metrics by name, each summed over samples.
Sums = dict[str, torch.Tensor]
# Gives, for each sample, the summed log-probability of each of its sequences.
Score = Callable[[Sequence[Sample]], list[list[float]]]
# Gives, for samples of one sequence each and a temperature, a value for each supervised token.
TokenScore = Callable[[Sequence[Sample], float], list[np.ndarray]]


class Objective(Protocol):
    """A loss. A step minimises the sum of its samples' losses over the sum of their weights."""

    def weight(self, sample: Sample) -> float:
        """Return what a sample counts for in the mean: its supervised tokens, say, or 1."""

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        """Return scalar sums over a micro-batch: `loss`, and any metrics.

        It must run the model exactly once, on all the sequences of all the samples.
        """

    def worst_case(self, longest: Example) -> Sample:
        """Return the sample that takes the most memory, given the longest sequence.

        Plans use it, and so does the trial before the first step.
        """


@dataclass(frozen=True)
class Scorers:
    """Ways to score samples without gradients, on every rank."""

    now: Score  # by the model as it is at this step
    reference: Score  # by the model as it was before the first step
    entropies: TokenScore  # of the model as it is at this step


class RowObjective:
    """A base for objectives whose loss is a mean over rows, and may depend on the global batch."""

    def weight(self, sample: Sample) -> float:
        """Count every row once."""
        return 1

    def has_gradient(self, sample: Sample) -> bool:
        """Return False if the sample's loss is 0 whatever the weights are.

        A step then counts the sample's weight, but does not run it.
        """
        return True

    def for_reference(self, batch: Sequence[Sample]) -> list[Sample]:
        """Return the samples for which `with_targets` will ask the reference, given this batch.

        They are scored before the first step, while the model still is the reference.
        """
        return []

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        """Return a global batch with its `targets` filled in.

        `loss` sees only a micro-batch, so all that it needs from the other rows goes there.
        """
        return list(batch)

    def metrics(self, means: Sums) -> Sums:
        """Turn the global means of what `loss` summed into the scalars to log.

        An objective that overrides this may return sums from `loss` that are not scalars.
        """
        return means


def all_sequences(samples: Sequence[Sample]) -> list[Example]:
    """Return the sequences of the first sample, then those of the second, and so on."""
    sequences: list[Example] = []
    for sample in samples:
        sequences.extend(sample.sequences)
    return sequences


def add_targets(sample: Sample, **targets: float) -> Sample:
    """Return a copy of the sample with these targets beside those that it has."""
    return replace(sample, targets={**sample.targets, **targets})


def add_extras(sample: Sample, name: str, values: np.ndarray) -> Sample:
    """Return a copy of a sample of one sequence, with these `values` for its supervised tokens."""
    [sequence] = sample.sequences
    for_all_tokens = np.zeros(len(sequence.labels), np.float32)
    for_all_tokens[sequence.labels != IGNORE] = values
    extras = {**sequence.extras, name: for_all_tokens}
    return replace(sample, sequences=[replace(sequence, extras=extras)])


def per_token(policy: Policy, sequences: Sequence[Example], name: str) -> torch.Tensor:
    """Return one of the extras as [sequences, tokens] on the device, aligned with `log_probs`."""
    return to_device(padded([sequence.extras[name] for sequence in sequences], 0), policy.device)


def supervised_mask(policy: Policy, sequences: Sequence[Example]) -> torch.Tensor:
    """Return [sequences, tokens] in fp32 on the device: 1 where a token has a label, else 0."""
    labels = padded([sequence.labels for sequence in sequences], IGNORE)
    return to_device((labels != IGNORE).float(), policy.device)


def target_values(policy: Policy, samples: Sequence[Sample], name: str) -> torch.Tensor:
    """Return one target of each sample, as [samples] in fp32 on the device.

    A missing target reads as 0, since a worst case has none and its values do not matter.
    """
    return policy.values([sample.targets.get(name, 0.0) for sample in samples])
