"""What the training step tells `Policy` about one call of an objective's `loss`."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sides:
    """A micro-batch that takes several passes: each sample's first sequence, then its second.

    Each pass computes the whole loss, with the other sides' results as constants. The gradients of
    the passes then add up to the gradient of that loss.
    """

    count: int
    seed: int  # so that a side has the same dropout each time that it runs
    results: dict[int, Tensor] = field(default_factory=dict)  # by side, with no gradient

    def combine(self, side: int, result: Tensor, sequences: int, width: int | None) -> Tensor:
        """Store one side's result, and return it together with those of the other sides so far.

        Scalars are added up. Tensors [samples, values] are interleaved into [sequences, width],
        where zeros stand for what is missing. The default `width` is that of `result`.
        """
        self.results[side] = result.detach()
        parts = self.results | {side: result}
        if result.dim() == 0:
            return torch.stack(list(parts.values())).sum()
        whole = result.new_zeros(sequences, width or result.shape[1])
        for first, part in parts.items():
            whole[first :: self.count, : part.shape[1]] = part
        return whole


@dataclass
class ForwardPass:
    """One pass of a micro-batch through the model. `Policy` makes its `ForwardContext` from it."""

    sides: Sides | None = None
    side: int = 0  # the one that this pass computes
    counts_routes: bool = False  # see `ForwardContext`
    balancing_scale: float = 0.0  # see `ForwardContext`
    model_calls: int = 0  # `Policy` counts them, and the step accepts only one
