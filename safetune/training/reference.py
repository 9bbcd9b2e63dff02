"""The reference policy is the model as a run starts. It is scored once, so no second model is ever held."""

from collections.abc import Callable, Sequence

from safetune.data.sample import Example, Sample
from safetune.data.store import hash64
from safetune.errors import UserError
from safetune.objectives.objective import Score


class Reference:
    def __init__(self, score: Score, has_changed: Callable[[], bool]) -> None:
        self.score, self.has_changed = score, has_changed
        self.known: dict[int, float] = {}  # by a hash of a sequence's tokens, labels and images

    def __call__(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Like `Tuner.score`. New rows can be scored only until the first update."""
        if (new := unknown(self.known, samples)) and self.has_changed():
            raise UserError(
                "The reference is the model as it started, and has not scored these rows. "
                "Call score_reference with all your batches before the first step."
            )
        for sample, scores in zip(new, self.score(new) if new else (), strict=True):
            for sequence, score in zip(sample.sequences, scores, strict=True):
                self.known.setdefault(_hash(sequence), score)
        return [[self.known[_hash(each)] for each in sample.sequences] for sample in samples]


def unknown(known: dict[int, float], samples: Sequence[Sample]) -> list[Sample]:
    return [
        sample for sample in samples if any(_hash(each) not in known for each in sample.sequences)
    ]


def _hash(sequence: Example) -> int:
    shown = sequence.media.digest if sequence.media else b""
    return hash64(
        sequence.input_ids.astype("<i8").tobytes() + sequence.labels.astype("<i8").tobytes() + shown
    )
