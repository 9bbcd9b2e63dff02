"""What `safetune.prepare` returns, and what `safetune train` loops over."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.data.batches import in_batches, steps_per_epoch, total_steps
from safetune.data.corpus import Data
from safetune.data.sample import Example, Sample
from safetune.errors import UserError
from safetune.export.result import export
from safetune.memory.guard import LeakGuard
from safetune.memory.meter import Meter
from safetune.resolve.job import Job
from safetune.training.epochs import Epochs
from safetune.training.schedule import learning_rates
from safetune.training.tuner import Rows, Tuner


class Prepared(Tuner):
    """A tuner with its data, its schedule and its result. Every rank makes the same calls with the same arguments."""

    def __init__(self, job: Job, data: Data, ranks: Ranks, meter: Meter | None = None) -> None:
        super().__init__(replace(job, templated=data.templated), ranks, meter)
        self.data, self.guard = data, LeakGuard(self.model, self.meter, ranks.rank)
        self.schedule = learning_rates(self.recipe, total_steps(self.recipe, len(data.train)))
        for note in () if job.base.shape_only else self.sharded.notes:
            tell(note)

    def batches(self) -> Iterator[list[Example | Sample]]:
        """The global batches that `safetune train` would take."""
        if self.recipe.federated:
            raise UserError(
                "Federated rounds are more than an order of batches. Run them with `safetune.train`."
            )
        return Epochs(self, self.data.train).batches_after(0)

    def batches_to_come(self, step: int = 0) -> Iterator[Rows]:
        """Those that training takes after this step, and those of its evaluations. For `score_reference`."""
        size, train = self.recipe.train.global_batch, self.data.train
        if self.recipe.federated:  # whose clients draw from all the rows
            yield from in_batches(train, size)
        else:
            yield from Epochs(self, train).batches_after(step)
        for rows in filter(None, (self.data.eval, self.data.test)):
            yield from in_batches(rows, size)

    def count_to_come(self, step: int = 0) -> int:
        count = partial(steps_per_epoch, self.recipe)
        held_out = sum(count(len(rows)) for rows in filter(None, (self.data.eval, self.data.test)))
        rows = len(self.data.train)
        return held_out + (
            count(rows) if self.recipe.federated else total_steps(self.recipe, rows) - step
        )

    def save(self, folder: str | Path, ours: bool = False) -> None:
        """Write a plain PEFT adapter, or after full fine-tuning a plain model, with the tokenizer.

        Unless the folder is `ours`, as those of a run are, it must be new, or hold an earlier result.
        """
        with self.meter.during("save"):
            export(self, Path(folder), ours)
