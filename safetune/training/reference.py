"""The reference policy of DPO, IPO and KTO, which is the model as the run starts.

Its log-probabilities are computed once, before the first update, so no second model is ever held.
"""

from collections.abc import Callable, Sequence

from safetune.data.sample import Sample
from safetune.data.sequence_key import sequence_key
from safetune.errors import UserError
from safetune.objectives.objective import Score


class Reference:
    """Remembers what `score` gives for each sequence, for as long as `has_changed` is False."""

    def __init__(self, score: Score, has_changed: Callable[[], bool]) -> None:
        self.score = score
        self.has_changed = has_changed
        self.known: dict[int, float] = {}  # by a hash of a sequence's tokens, labels and images

    def __call__(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Return the summed log-probability of each sequence of each sample."""
        new_samples = unscored(self.known, samples)
        if new_samples:
            self._remember(new_samples)
        return [self._recall(sample) for sample in samples]

    def _remember(self, samples: list[Sample]) -> None:
        if self.has_changed():
            raise UserError(
                "The reference is the model as it started, and has not scored these rows. "
                "Call score_reference with all your batches before the first step."
            )
        for sample, scores in zip(samples, self.score(samples), strict=True):
            for sequence, score in zip(sample.sequences, scores, strict=True):
                self.known.setdefault(sequence_key(sequence), score)

    def _recall(self, sample: Sample) -> list[float]:
        return [self.known[sequence_key(sequence)] for sequence in sample.sequences]


def unscored(known: dict[int, float], samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that have a sequence with no score in `known`."""

    def is_scored(sample: Sample) -> bool:
        return all(sequence_key(sequence) in known for sequence in sample.sequences)

    return [sample for sample in samples if not is_scored(sample)]
