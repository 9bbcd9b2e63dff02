"""What `safetune.prepare` returns, and what `safetune train` loops over."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.data.batches import batches_to_come, steps_per_epoch, total_steps
from safetune.data.corpus import Corpus, Data
from safetune.errors import UserError
from safetune.export.result import ResultWriter
from safetune.memory.guard import LeakGuard
from safetune.memory.meter import Meter
from safetune.model.assemble import FindWeights
from safetune.model.loss.head import TokenLoss
from safetune.objectives.objective import Objective
from safetune.recipe.train import NO_EMBEDDING_TRAINS
from safetune.resolve.job import Job
from safetune.training.epochs import Batch, Epochs
from safetune.training.federated import Rounds
from safetune.training.rollouts import Rollouts, RolloutSteps
from safetune.training.schedule import learning_rates
from safetune.training.tuner import Rows, Tuner
from safetune.zero.engine import trained_in_embeddings


class Prepared(Tuner):
    """A tuner with its data and its schedule. Every rank makes the same calls with it."""

    def __init__(
        self,
        job: Job,
        data: Data,
        ranks: Ranks,
        meter: Meter | None = None,
        find: FindWeights | None = None,
    ) -> None:
        # For an objective that draws its own answers. A rehearsal has blank ones in their place.
        self.rollouts: Rollouts | None = None  # first, since loading may call `measure`
        super().__init__(replace(job, templated=data.templated), ranks, meter, find)
        if self.recipe.train.embedding_lr and not trained_in_embeddings(self.model):
            raise UserError(NO_EMBEDDING_TRAINS)
        self.data = data
        self.result_writer = ResultWriter(self.job, self.sharded, ranks, self.inference)
        self.guard = LeakGuard(self.model, self.meter, ranks.rank)
        self.schedule = learning_rates(self.recipe, total_steps(self.recipe, len(data.train)))
        if not job.base.shape_only:
            for note in self.sharded.notes:
                tell(note)
        self.compile_kernels()

    def order(self) -> Epochs:
        """Return what gives each step of the run its global batch."""
        if self.recipe.federated:
            return Rounds(self, self.data)
        if self.rollouts:
            return RolloutSteps(self.rollouts, self.data)
        return Epochs(self, self.data)

    def batches(self) -> Iterator[Batch]:
        """Yield the global batches that `safetune train` would take.

        In GRPO they are graded completions, each batch drawn only when it is asked for.
        """
        if self.recipe.federated:
            raise UserError(
                "Federated rounds are more than an order of batches. "
                "Run them with `safetune.train`."
            )
        return self.order().batches_after(0)

    def measure(
        self,
        rows: Rows | Corpus,
        token_loss: TokenLoss | None = None,
        objective: Objective | None = None,
    ) -> tuple[dict[str, float], float]:
        """Where the model draws its own answers, a split of prompts is measured by those."""
        if self.rollouts and isinstance(rows, Corpus) and not (token_loss or objective):
            return self.rollouts.measure(rows)
        return super().measure(rows, token_loss, objective)

    def close(self) -> None:
        if self.rollouts:
            self.rollouts.close()
        super().close()

    def batches_to_come(self, step: int = 0) -> Iterator[Rows]:
        """Yield the batches of training after this step, and of its evaluations."""
        return batches_to_come(self.recipe, self.data, step)

    def count_to_come(self, step: int = 0) -> int:
        """Return how many batches `batches_to_come` yields."""
        if self.recipe.federated:
            count = steps_per_epoch(self.recipe, len(self.data.train))
        else:
            count = total_steps(self.recipe, len(self.data.train)) - step
        for rows in self._held_out():
            count += steps_per_epoch(self.recipe, len(rows))
        return count

    def save(self, folder: str | Path, ours: bool = False) -> None:
        """Write a plain PEFT adapter, or after full fine-tuning a plain model, with the tokenizer.

        The folder must be new or hold an earlier result, unless it is `ours`, as a run's are.
        """
        with self.meter.during("save"):
            self.result_writer.export(Path(folder), self.steps, ours)

    def _held_out(self) -> list[Corpus]:
        return [rows for rows in (self.data.eval, self.data.test) if rows]
