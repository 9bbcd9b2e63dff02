"""Outputs of a block that depend on nothing that learns, such as the position bias that T5's blocks hand on.

A reentrant checkpoint gives every output a gradient. For a bias that costs each later block a gradient as large as its
attention scores. So these outputs go around the checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch


@dataclass
class ConstantOutputs:
    """For one call of a block. Outputs are its flattened results, with the hidden states first."""

    # What the block's earlier recomputes showed to be constant, as (the number of outputs, the place). It is added to.
    known: set[tuple[int, int]]
    taken: dict[int, torch.Tensor] = field(default_factory=dict)

    def take_out(self, outputs: list, constant_inputs: Sequence[object]) -> tuple:
        """In the forward pass and in its recompute: the outputs, with None in place of the constant ones."""
        tensors = {
            at: output for at, output in enumerate(outputs) if at > 0 and torch.is_tensor(output)
        }
        for at, tensor in tensors.items():
            if not torch.is_grad_enabled():
                is_handed_on = any(_is_alias(tensor, given) for given in constant_inputs)
                if is_handed_on or (len(outputs), at) in self.known:
                    self.taken[at] = tensor
            elif not tensor.requires_grad:
                self.known.add((len(outputs), at))
            elif at in self.taken:
                raise RuntimeError(
                    "A block's output learns in only some passes. Set memory.checkpointing=false."
                )
        return tuple(None if at in self.taken else output for at, output in enumerate(outputs))

    def put_back(self, outputs: Sequence[object]) -> list:
        return [self.taken.get(at, output) for at, output in enumerate(outputs)]


def _is_alias(tensor: torch.Tensor, other: object) -> bool:
    """DeepSpeed's hooks hand a tensor on as another object on the same memory."""
    if not isinstance(other, torch.Tensor):
        return False
    is_same_view = tensor.shape == other.shape and tensor.stride() == other.stride()
    return is_same_view and tensor.data_ptr() == other.data_ptr()
