"""The interface of a weight format, and the dense ones. None lets autograd keep a gathered weight.

Any view of a weight that autograd saves keeps ZeRO's gathered buffer alive after ZeRO has released it.
These layers save no weight: they read it again in backward, once ZeRO has gathered it again.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import FunctionCtx
from transformers.pytorch_utils import Conv1D

from safetune.compat.deepspeed import local_part
from safetune.model.activations.recompute import is_skipped
from safetune.model.weights.stored import Stored


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        layer: "WeightFormat",
    ) -> torch.Tensor:
        ctx.skippable = layer
        if weight.requires_grad:
            ctx.save_for_backward(x)
        if is_skipped(layer):
            return x.new_zeros(()).expand(*x.shape[:-1], layer.out_features)
        return F.linear(x, layer.matrix(), bias)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, rows = ctx.skippable, grad.reshape(-1, grad.shape[-1])
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        grad_weight = None
        if for_weight:
            x = ctx.saved_tensors[0].reshape(len(rows), -1)
            grad_weight = x.T @ rows if layer.transposed else rows.T @ x
        return (
            grad @ layer.matrix() if for_x else None,
            grad_weight,
            rows.sum(0) if for_bias else None,
            None,
        )


class WeightFormat(nn.Module):
    """How a linear layer's weight is held. A layer takes on a format by its class, so that its name and hooks stay."""

    transposed = False  # checkpoints store it as [in, out]
    packed = False  # `matrix` computes a copy
    kept: list[torch.Tensor] | None = None  # a place for that copy, within `unpacked_once`

    def matrix(self) -> torch.Tensor:
        """The gathered weight as dense [out, in], for one product."""
        return self.weight.T if self.transposed else self.weight

    def travelling(self) -> list[nn.Parameter]:
        """Its unit of travel, which is never resident. Scales go inside `weight`, so that one gather brings all."""
        return [self.weight]

    def fill(self, source: Stored, device: torch.device) -> None:
        """This rank's shard, from the checkpoint's tensor."""
        fill_shard(self.weight, source)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """[..., in] -> [..., out]"""
        return _Project.apply(x, self.weight, self.bias, self)


class ShardedLinear(WeightFormat, nn.Linear):
    pass


class ShardedConv1D(WeightFormat, Conv1D):
    """GPT-2's linear layer."""

    transposed = True

    @property
    def out_features(self) -> int:
        return self.nf


def fill_shard(parameter: nn.Parameter, source: Stored) -> None:
    start, part = local_part(parameter)
    source.copy_to(part, start)


def weight_formats(model: nn.Module) -> list[WeightFormat]:
    return [module for module in model.modules() if isinstance(module, WeightFormat)]


@contextmanager
def unpacked_once(layers: Sequence[WeightFormat]) -> Iterator[None]:
    for layer in layers:
        layer.kept = []
    try:
        yield
    finally:
        for layer in layers:
            layer.kept = None


def is_plain_linear(module: nn.Module) -> bool:
    """Some routers and grouped layers inherit from a linear layer, and compute something else."""
    spelt_out = type(module).__name__ == "FalconLinear"  # x @ W.T + b
    return spelt_out or type(module) in (nn.Linear, Conv1D, ShardedLinear, ShardedConv1D)


def use_sharded_linears(model: nn.Module) -> None:
    for module in filter(is_plain_linear, model.modules()):
        module.__class__ = ShardedConv1D if isinstance(module, Conv1D) else ShardedLinear
