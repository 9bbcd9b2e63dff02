"""Linear layers that let ZeRO release their weight between forward and backward.

Any view of a weight that autograd saves keeps ZeRO's gathered buffer alive after it has been
released. So these layers save no weight. They read it again in backward, once it is gathered again.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import FunctionCtx
from transformers.pytorch_utils import Conv1D

from safetune.compat.deepspeed import local_part
from safetune.model.activations.recompute import is_skipped
from safetune.model.weights.stored import Stored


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
        return _Project.apply(x, self.weight, self.bias, self)


class ShardedLinear(LinearLayer, nn.Linear):
    """Takes the place of torch's linear layer."""


class ShardedConv1D(LinearLayer, Conv1D):
    """Takes the place of GPT-2's linear layer."""

    transposed = True

    @property
    def out_features(self) -> int:
        return self.nf


class _Project(torch.autograd.Function):
    """`F.linear` that takes the matrix from its layer, in backward as in forward."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        layer: LinearLayer,
    ) -> torch.Tensor:
        ctx.skippable = layer
        if weight.requires_grad:  # only the weight's own gradient needs the input
            ctx.save_for_backward(x)
        if is_skipped(layer):
            return x.new_zeros(()).expand(*x.shape[:-1], layer.out_features)
        return F.linear(x, layer.matrix(), bias)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer = ctx.skippable
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_rows = grad.reshape(-1, grad.shape[-1])
        grad_x = grad_weight = grad_bias = None
        if needs_weight:
            x_rows = ctx.saved_tensors[0].reshape(len(grad_rows), -1)
            if layer.transposed:
                grad_weight = x_rows.T @ grad_rows
            else:
                grad_weight = grad_rows.T @ x_rows
        if needs_x:
            grad_x = grad @ layer.matrix()
        if needs_bias:
            grad_bias = grad_rows.sum(0)
        return grad_x, grad_weight, grad_bias, None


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
