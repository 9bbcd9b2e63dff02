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

    def begin(self, step: int) -> tuple[list[Example | Sample], float]:
        """A step's global batch and learning rate."""
        indices = global_batch(self.tuner.recipe, len(self.rows), step)
        return [self.rows[index] for index in indices], self.tuner.schedule(self.tuner.updates)

    def batches_after(self, step: int) -> Iterator[list[Example | Sample]]:
        return (self.begin(later)[0] for later in range(step + 1, self.total + 1))

    def end(self, step: int) -> dict[str, float]:
        """More fields for the step's line of metrics."""
        return {}

    def is_global(self, step: int) -> bool:
        """Whether the weights after this step are the run's and not one client's, and so can be saved and evaluated."""
        return True
