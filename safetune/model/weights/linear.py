"""Linear layers that let ZeRO release their weight between forward and backward.

Any view of a weight that autograd saves keeps ZeRO's gathered buffer alive after it has been
released. So these layers save no weight. They read it again in backward, once it is gathered again.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import FunctionCtx
from transformers.pytorch_utils import Conv1D

from safetune.compat.deepspeed import local_part
from safetune.model.activations.recompute import is_skipped
from safetune.model.weights.stored import Stored


class InputGradient:
    """What adapted layers owe to the gradient [tokens, in] of the input that they all read.

    Autograd would have each product write a tensor, and then add those up. Here the adapters'
    product is written first, and each layer's own accumulates onto it. That takes no time, since
    a large product is limited by its arithmetic.
    """

    def __init__(self) -> None:
        self._owed: list[tuple[torch.Tensor, LinearLayer]] = []

    def defer(self, grad: torch.Tensor, layer: "LinearLayer") -> None:
        """Note the gradient [tokens, out] of a layer's output."""
        self._owed.append((grad, layer))

    def add_to(self, total: torch.Tensor) -> None:
        """Add each noted gradient times its layer's matrix, and let go of it."""
        while self._owed:
            grad, layer = self._owed.pop()
            total.addmm_(grad, layer.matrix())


class LowRankUpdate(NamedTuple):
    """What an adapter adds to a layer's output: `scaling * low_rank @ b.T`."""

    low_rank: torch.Tensor  # [tokens, rank]
    b: torch.Tensor  # [out, rank]
    scaling: float
    input_gradient: InputGradient  # the backward of `low_rank` returns it


class LinearLayer(nn.Module):
    """A linear layer of the model, whether its weight is dense or quantized.

    An existing layer becomes one by a change of its class, so that its name and its hooks stay.
    """

    transposed = False  # whether checkpoints store the weight as [in, out]

    def matrix(self) -> torch.Tensor:
        """Return the gathered weight as dense [out, in], for one product."""
        if self.transposed:
            return self.weight.T
        return self.weight

    def fill(self, source: Stored, device: torch.device) -> None:
        """Fill this rank's shard of the weight from the checkpoint's tensor."""
        fill_shard(self.weight, source)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Compute the layer: [..., in] -> [..., out]."""
        return _Project.apply(x, self.weight, self.bias, self, None, None, None, None)

    def with_update(self, x: torch.Tensor, update: LowRankUpdate) -> torch.Tensor:
        """Compute the layer plus an adapter's update: [tokens, in] -> [tokens, out]."""
        return _Project.apply(x, self.weight, self.bias, self, *update)


class ShardedLinear(LinearLayer, nn.Linear):
    """Takes the place of torch's linear layer."""


class ShardedConv1D(LinearLayer, Conv1D):
    """Takes the place of GPT-2's linear layer."""

    transposed = True

    @property
    def out_features(self) -> int:
        return self.nf


class _Project(torch.autograd.Function):
    """`F.linear` that takes the matrix from its layer, in backward as in forward.

    Its last four arguments are the fields of a `LowRankUpdate`, or all None. The update is written
    first and the layer's product accumulates onto it, so adding them takes no pass over the output.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        layer: LinearLayer,
        low_rank: torch.Tensor | None,
        b: torch.Tensor,
        scaling: float,
        input_gradient: InputGradient | None,
    ) -> torch.Tensor:
        ctx.skippable = layer
        ctx.scaling = scaling
        ctx.input_gradient = input_gradient
        saved_x = x if weight.requires_grad else None  # only the weight's own gradient needs it
        ctx.save_for_backward(saved_x, low_rank, b)

        if low_rank is None:
            if is_skipped(layer):
                return x.new_zeros(()).expand(*x.shape[:-1], layer.out_features)
            return F.linear(x, layer.matrix(), bias)

        if bias is None:
            output = scaled_product(low_rank, b.T, scaling)
        else:
            output = torch.addmm(bias, low_rank, b.T, alpha=scaling)
        if is_skipped(layer):
            return output  # unlike expanded zeros, a family may add to this in place
        return output.addmm_(x, layer.matrix().T)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer = ctx.skippable
        x, low_rank, b = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _, needs_low_rank, needs_b, _, _ = ctx.needs_input_grad
        grad_rows = grad.reshape(-1, grad.shape[-1])
        grad_x = grad_weight = grad_bias = grad_low_rank = grad_b = None
        if needs_weight:
            x_rows = x.reshape(len(grad_rows), -1)
            if layer.transposed:
                grad_weight = x_rows.T @ grad_rows
            else:
                grad_weight = grad_rows.T @ x_rows
        if needs_x and ctx.input_gradient is not None:
            ctx.input_gradient.defer(grad_rows, layer)
        elif needs_x:
            grad_x = grad @ layer.matrix()
        if needs_bias:
            grad_bias = grad_rows.sum(0)
        if needs_low_rank:
            grad_low_rank = scaled_product(grad_rows, b, ctx.scaling)
        if needs_b:
            grad_b = scaled_product(grad_rows.T, low_rank, ctx.scaling)
        return grad_x, grad_weight, grad_bias, None, grad_low_rank, grad_b, None, None


def scaled_product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    """Return `scale * left @ right` from one kernel."""
    ignored = right[:1] if len(right) else right.new_empty(())  # it only has to broadcast
    return torch.addmm(ignored, left, right, beta=0, alpha=scale)


def fill_shard(parameter: nn.Parameter, source: Stored) -> None:
    """Read this rank's slice of `source` into its shard of the parameter."""
    start, shard = local_part(parameter)
    source.copy_to(shard, start)


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether the module computes x·Wᵀ + b and nothing else.

    Some routers and grouped layers inherit from a linear layer, and compute something else.
    """
    if type(module).__name__ == "FalconLinear":  # has a forward of its own, which spells that out
        return True
    return type(module) in (nn.Linear, Conv1D, ShardedLinear, ShardedConv1D)


def use_sharded_linears(model: nn.Module) -> None:
    """Make each of the model's plain linear layers a `LinearLayer`, in place."""
    for module in model.modules():
        if is_plain_linear(module):
            module.__class__ = ShardedConv1D if isinstance(module, Conv1D) else ShardedLinear


def linear_layers(model: nn.Module) -> list[LinearLayer]:
    """Return the layers that `use_sharded_linears` has changed."""
    return [module for module in model.modules() if isinstance(module, LinearLayer)]
