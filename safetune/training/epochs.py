"""The order of a run's steps. Any step follows from its number, so a resumed run needs nothing else."""

from collections.abc import Iterator

from safetune.data.batches import global_batch, steps_per_epoch, total_steps
from safetune.data.corpus import Corpus
from safetune.data.sample import Example, Sample
from safetune.training.tuner import Tuner


class Epochs:
    """Passes over all the rows. `Rounds` is the other order."""

    def __init__(self, tuner: Tuner, rows: Corpus) -> None:
        self.tuner, self.rows = tuner, rows
        self.total = total_steps(tuner.recipe, len(rows))
        self.period = steps_per_epoch(tuner.recipe, len(rows))
        self.read_ahead: dict[int, list[Example | Sample]] = {}

    def begin(self, step: int) -> tuple[list[Example | Sample], float]:
        """A step's global batch and learning rate."""
        return self.read_ahead.pop(step, None) or self._batch(step), self.tuner.schedule(
            self.tuner.updates
        )

    def following(self, step: int) -> list[Example | Sample]:
        """The very rows that `begin` will give after this step, if they have images to decode meanwhile."""
        wanted = (
            step < self.total
            and self.tuner.job.modality.decodes_ahead
            and not self.tuner.recipe.federated
        )
        self.read_ahead = {step + 1: self._batch(step + 1) if wanted else []}
        return self.read_ahead[step + 1]

    def _batch(self, step: int) -> list[Example | Sample]:
        return [self.rows[index] for index in global_batch(self.tuner.recipe, len(self.rows), step)]

    def batches_after(self, step: int) -> Iterator[list[Example | Sample]]:
        return (self.begin(later)[0] for later in range(step + 1, self.total + 1))

    def end(self, step: int) -> dict[str, float]:
        """More fields for the step's line of metrics."""
        return {}

    def is_global(self, step: int) -> bool:
        """Whether the weights after this step are the run's and not one client's, and so can be saved and evaluated."""
        return True
