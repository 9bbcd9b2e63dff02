"""Running a forward pass again for its backward, without the products that backward does not need.

A block's last projection is only added to the residual stream. Its value changes no gradient, so a recompute
can leave it out. Which layers are like that is read from the autograd graph of the first recompute, so it
holds for any architecture: after Gemma-2's last projection comes a norm, and it is not skipped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

# Their backward reads the value of no input. Nor does a GPU's dropout, but its mask depends on its input's
# layout, which a skipped layer changes.
_PASS_THROUGH = (  # noqa: SIM905
    "AddBackward0 ViewBackward0 UnsafeViewBackward0 ReshapeAliasBackward0 ToCopyBackward0 CloneBackward0 "
    "ExpandBackward0 PreBackwardFunctionForModuleBackward PostBackwardFunctionModuleBackward"
).split()


def is_skipped(layer: object) -> bool:
    return vars(layer).get("skipped", False)


class Recompute:
    """Calls one function again and again with gradients on, and learns what to skip the next time."""

    def __init__(self, skip: bool) -> None:
        self.skip = skip
        self.unneeded: set[nn.Module] = set()
        self.sizes: set[int] = (
            set()
        )  # powers of two. A graph depends on its size: short inputs are not tiled

    def __call__(self, function: Callable[[], Any]) -> Any:
        for layer in self.unneeded:
            vars(layer)["skipped"] = True  # a module's own setattr is slow
        try:
            output = function()
        finally:
            for layer in self.unneeded:
                vars(layer)["skipped"] = False
        outputs = output if isinstance(output, tuple) else (output,)
        tensors = [item for item in outputs if torch.is_tensor(item) and item.requires_grad]
        if self.skip and (size := tensors[0].numel().bit_length()) not in self.sizes:
            self.sizes.add(size)
            self.unneeded.update(_unneeded_layers([tensor.grad_fn for tensor in tensors]))
        emptied = tuple(
            _WithoutValue.apply(item) if any(item is t for t in tensors) else item
            for item in outputs
        )
        return emptied if isinstance(output, tuple) else emptied[0]


class _WithoutValue(torch.autograd.Function):
    """Backward starts from a recompute's output but never reads it, so its memory can go."""

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> torch.Tensor:
        return grad


def _unneeded_layers(roots: list[Node]) -> list[nn.Module]:
    """The skippable layers whose output reaches the roots only through nodes that do not read it."""
    seen: set[tuple[Node, bool]] = set()
    stack = [(root, False) for root in roots]
    while stack:
        node, needed = stack.pop()
        if node is not None and (node, needed) not in seen:
            seen.add((node, needed))
            inputs = [parent for parent, _ in node.next_functions]
            stack += [
                (parent, needed or _reads(node, inputs, i)) for i, parent in enumerate(inputs)
            ]
    layers = [(node.skippable, needed) for node, needed in seen if hasattr(node, "skippable")]
    return list({layer for layer, _ in layers} - {layer for layer, needed in layers if needed})


def _reads(node: Node, inputs: list[Node], index: int) -> bool:
    kind = type(node).__name__
    if kind == "AddmmBackward0":  # adds a product to its first input
        return index > 0
    if (
        kind == "MulBackward0"
    ):  # by a constant or a dropout mask, or by something that needs a gradient
        return inputs[1 - index] is not None
    return kind not in _PASS_THROUGH
