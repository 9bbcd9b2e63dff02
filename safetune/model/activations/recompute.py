"""Running a forward pass again in backward, without the products that backward does not need.

Tiles of an MLP, of many rows, of a long row and of experts all take their gradients with
`recompute_gradients`. A whole block leaves that step to torch's checkpoint. All of them run their
module through a `Recompute`, which skips what it can.

A block's last projection is only added to the residual stream. Its value changes no gradient, so a
recompute can leave it out. Which layers are like that is read from the autograd graph of the first
recompute, so it holds for any architecture: after Gemma-2's last projection comes a norm, and that
projection is not skipped.

A layer that can be skipped sets `ctx.skippable` to itself in its autograd function, and leaves
out its product there when `is_skipped` says so.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from safetune.cluster.rehearsal import report_less_work
from safetune.model.context import current_context

# Nodes whose backward reads the value of no input. A GPU's dropout reads none either, but its mask
# depends on its input's memory layout, which a skipped layer changes.
PASS_THROUGH_NODES = {
    "AddBackward0",
    "ViewBackward0",
    "UnsafeViewBackward0",
    "ReshapeAliasBackward0",
    "ToCopyBackward0",
    "CloneBackward0",
    "ExpandBackward0",
}
MOST_JOINED_VALUES = 2**21


class GradientSums:
    """The gradients of a module's trained parameters, summed over its tiles."""

    def __init__(self, parameters: Sequence[nn.Parameter], *, several_tiles: bool) -> None:
        self.parameters = parameters
        self.several_tiles = several_tiles
        self.sums: list[Tensor] = []
        self.joined_shapes: list[torch.Size] = []  # if the gradients are summed as one tensor

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Add one tile's gradients. Several tiles are summed in fp32."""
        if self.several_tiles and _are_worth_joining(gradients):
            self.joined_shapes = [gradient.shape for gradient in gradients]
            gradients = [torch.cat([gradient.flatten() for gradient in gradients])]
        if self.sums:
            for total, gradient in zip(self.sums, gradients, strict=True):
                total += gradient
        elif self.several_tiles:
            self.sums = [gradient.to(torch.float32, copy=True) for gradient in gradients]
        else:
            self.sums = list(gradients)

    def totals(self) -> list[Tensor]:
        """Return each parameter's gradient, in its own dtype."""
        if self.joined_shapes:
            joined = self.sums[0].to(self.parameters[0].dtype)
            parts = joined.split([shape.numel() for shape in self.joined_shapes])
            return list(map(Tensor.view, parts, self.joined_shapes))
        pairs = zip(self.sums, self.parameters, strict=True)
        return [total.to(parameter.dtype) for total, parameter in pairs]


def _are_worth_joining(gradients: Sequence[Tensor]) -> bool:
    """Adapters' gradients are so small that a kernel for each costs more than copying them all."""
    if len(gradients) <= 2 or len({gradient.dtype for gradient in gradients}) > 1:
        return False
    return sum(gradient.numel() for gradient in gradients) <= MOST_JOINED_VALUES


def recompute_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor],
    sums: GradientSums,
    grad_rows: Tensor | None = None,
) -> Sequence[Tensor]:
    """Run `function(*inputs)` again on detached inputs, and take `grad_outputs` back through it.

    Returns the gradient of each input. The gradients of the parameters are added to `sums`.
    With `grad_rows`, only those rows of a single `grad_outputs` belong to this call.
    """
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        outputs = function(*leaves)
    if grad_rows is not None:
        # Only now, since this copy would otherwise add to the function's peak.
        grad_outputs = grad_outputs[grad_rows]
    gradients = torch.autograd.grad(
        outputs, [*leaves, *sums.parameters], grad_outputs, materialize_grads=True
    )
    sums.add(gradients[len(leaves) :])
    return gradients[: len(leaves)]


def is_skipped(layer: object) -> bool:
    """Return whether a recompute is running that does not need this layer's output."""
    return layer in current_context().skipped


class Recompute:
    """Runs all the recomputes of one module, and learns from them which layers to skip."""

    def __init__(self, *, skip_unneeded: bool) -> None:
        self.skip_unneeded = skip_unneeded
        self.unneeded: frozenset[object] = frozenset()
        # A graph depends on the size of its input, since short inputs are not tiled. So it is read
        # once for each power of two.
        self.sizes_seen: set[int] = set()

    def run(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """Call `function(*inputs)`, with gradients on and the forward's own context active.

        Returns its tensor or tuple of outputs. Those with a gradient have lost their values.
        """
        with replace(current_context(), skipped=self.unneeded).active():
            result = function(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        if self.skip_unneeded:
            self._find_unneeded_layers([output for output in outputs if _has_gradient(output)])
        emptied = tuple(map(_drop_value, outputs))
        return emptied if isinstance(result, tuple) else emptied[0]

    def _find_unneeded_layers(self, outputs: list[Tensor]) -> None:
        size = outputs[0].numel().bit_length()
        if size not in self.sizes_seen:
            self.sizes_seen.add(size)
            unneeded = _unneeded_layers([output.grad_fn for output in outputs])
            if not unneeded <= self.unneeded:
                report_less_work()
            self.unneeded |= unneeded


def _has_gradient(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad


def _drop_value(output: object) -> object:
    if not _has_gradient(output):
        return output
    return _WithoutValue.apply(output)


class _WithoutValue(torch.autograd.Function):
    """Backward starts from a recompute's output but never reads it, so its memory can go."""

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Tensor:
        return grad


def _unneeded_layers(roots: list[Node]) -> set[object]:
    """Return the skippable layers whose output reaches the roots without any node reading it."""
    visited: set[tuple[Node, bool]] = set()
    stack = [(root, False) for root in roots]
    while stack:
        node, is_read = stack.pop()
        if node is None or (node, is_read) in visited:
            continue
        visited.add((node, is_read))
        inputs = [parent for parent, _ in node.next_functions]
        for index, parent in enumerate(inputs):
            stack.append((parent, is_read or _reads(node, inputs, index)))

    skippable = set()
    needed = set()
    for node, is_read in visited:
        if hasattr(node, "skippable"):
            skippable.add(node.skippable)
            if is_read:
                needed.add(node.skippable)
    return skippable - needed


def _reads(node: Node, inputs: list[Node], index: int) -> bool:
    """Return whether the node's backward reads the value of its input at `index`."""
    kind = type(node).__name__
    if kind == "BaddbmmBackward0":  # it only adds a product to its first input
        return index > 0
    if kind == "MulBackward0":
        # One factor is read for the other's gradient, which a constant or a dropout mask lacks.
        return inputs[1 - index] is not None
    return kind not in PASS_THROUGH_NODES
