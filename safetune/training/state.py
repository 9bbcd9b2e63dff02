"""Where a run stands. A checkpoint stores this record as its `position`."""

from dataclasses import dataclass, field

from safetune.recipe.schema import Json


@dataclass
class TrainState:
    """A run's counters. The step also fixes the place in the data and the random state."""

    step: int = 0
    updates: int = 0  # steps that were not skipped. The learning rate follows this
    optimizer_steps: int = 0  # Adam's own count, which a federated client starts again
    failures: int = 0  # steps in a row whose loss or gradient was not finite
    best_loss: float | None = None  # `train.best_by` at its best, negated if higher is better
    stale_evaluations: int = 0  # since the best one
    loss_scaler: dict[str, float] = field(default_factory=dict)
    # The test metrics of the best evaluation's weights, which `train.patience` may make the result.
    test_at_best: Json = field(default_factory=dict)
    stream: Json = field(default_factory=dict)  # where streamed rows are read on from

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.stale_evaluations >= patience

    def ends_on_best(self, patience: int | None) -> bool:
        """Whether the run's result is its best evaluation, and not its last step."""
        return self.is_out_of_patience(patience) and self.best_loss is not None
