"""Outputs of a block that depend on nothing that learns, such as T5's position bias.

A reentrant checkpoint gives every output a gradient. For a bias that blocks hand on, that would
cost each later block a gradient as large as its attention scores. So these outputs go around the
checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class OutputPlace(NamedTuple):
    """A place among a block's flattened outputs, whose number can differ from call to call."""

    output_count: int
    position: int


@dataclass
class ConstantOutputs:
    """Follows one call of a block. Its outputs are flattened, with the hidden states first."""

    known: set[OutputPlace]  # what the block's recomputes have shown to be constant. It grows
    taken: dict[int, Tensor] = field(default_factory=dict)  # by position

    def take_out(self, outputs: Sequence[object], constant_inputs: Sequence[object]) -> tuple:
        """Return the outputs with None in place of the constant ones, in forward and recompute."""
        for position, output in enumerate(outputs):
            if position == 0 or not isinstance(output, Tensor):
                continue
            place = OutputPlace(len(outputs), position)
            if not torch.is_grad_enabled():  # the forward pass, where nothing has a gradient
                is_handed_on = any(_is_alias(output, given) for given in constant_inputs)
                if is_handed_on or place in self.known:
                    self.taken[position] = output
            elif not output.requires_grad:
                self.known.add(place)
            elif position in self.taken:
                raise RuntimeError(
                    "A block's output learns in only some passes. Set memory.checkpointing=false."
                )
        remaining = list(outputs)
        for position in self.taken:
            remaining[position] = None
        return tuple(remaining)

    def put_back(self, outputs: Sequence[object]) -> list:
        """Return the checkpoint's outputs with the constant ones in their places again."""
        return [self.taken.get(position, output) for position, output in enumerate(outputs)]


def _is_alias(tensor: Tensor, other: object) -> bool:
    """A hook may hand a tensor on as another object on the same memory."""
    if not isinstance(other, Tensor):
        return False
    is_same_view = tensor.shape == other.shape and tensor.stride() == other.stride()
    return is_same_view and tensor.data_ptr() == other.data_ptr()
