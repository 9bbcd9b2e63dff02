"""The order of a run's steps. A step's rows follow from its number."""

from collections.abc import Iterator

from safetune.data.batches import rows_of_step, steps_per_epoch, total_steps
from safetune.data.corpus import Data
from safetune.data.sample import Example, Sample
from safetune.recipe.schema import Json
from safetune.training.tuner import Tuner

Batch = list[Example | Sample]


class Epochs:
    """The usual order: passes over all the rows. `Rounds` is the federated one.

    Steps count from 1.
    """

    def __init__(self, tuner: Tuner, data: Data) -> None:
        self.tuner = tuner
        self.data = data
        self.total = total_steps(tuner.recipe, len(data.train))
        self.period = steps_per_epoch(tuner.recipe, len(data.train))  # steps between evaluations
        if data.stream:  # it has no epochs
            self.period = self.total
        self.prefetched: dict[int, Batch] = {}  # by step

    def begin(self, step: int) -> tuple[Batch, float]:
        """Return a step's global batch and its learning rate."""
        batch = self.prefetched.pop(step, None) or self._batch(step)
        return batch, self.tuner.schedule(self.tuner.updates)

    def following(self, step: int) -> Batch:
        """Return the next step's rows if they have images to decode during this one, else none.

        `begin` then gives these very objects, by which the decoded images are found.
        """
        has_media = self.tuner.job.modality.decodes_ahead
        if step == self.total or not has_media or self.tuner.recipe.federated:
            return []
        batch = self._batch(step + 1)
        self.prefetched = {step + 1: batch}
        return batch

    def end(self, step: int) -> dict[str, float]:
        """Finish a step, and return more fields for its line of metrics."""
        if self.data.stream:
            return {"rows_left_out": self.data.stream.left_out}
        return {}

    def drawn_at(self, step: int) -> list[Json]:
        """Return the lines of rollouts.jsonl for the completions that this step has drawn."""
        return []

    def can_stop_after(self, step: int) -> bool:
        """Whether a signal may end the run after this step, or has to wait for a later one."""
        return True

    def close(self) -> None:
        """Let go of what the steps have needed, however the run has ended."""

    def is_global(self, step: int) -> bool:
        """Whether the weights after this step can be saved and evaluated as the run's own."""
        return True

    def batches_after(self, step: int) -> Iterator[Batch]:
        """Yield the global batches of all later steps."""
        for later in range(step + 1, self.total + 1):
            batch, _ = self.begin(later)
            yield batch

    def _batch(self, step: int) -> Batch:
        return rows_of_step(self.tuner.recipe, self.data, step)
