"""One projection of a tile of routes: each row is multiplied by its own expert's matrix."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from safetune.compat.transformers import grouped_mm
from safetune.model.activations.recompute import is_skipped
from safetune.model.adapters.experts import by_expert
from safetune.model.adapters.lora import factors
from safetune.model.experts.routes import RouteTile
from safetune.model.experts.stacks import Stack

RANK_MULTIPLE = 8  # grouped products need rows of a multiple of 16 bytes


def project(stack: Stack, tile: RouteTile, x: Tensor, bias_scale: Tensor | None = None) -> Tensor:
    """Apply the stack, its adapter and its bias: [rows, in] -> [rows, out].

    If the rows of `x` were scaled already, `bias_scale`, [rows, 1], scales the bias alike.
    """
    offsets = tile.whole.offsets
    if stack.weight.requires_grad:
        output = grouped_mm(x, stack.matrices(tile.whole.experts), offsets)
    else:
        output = _FrozenProduct.apply(x, stack, tile)

    if stack.adapter and not stack.adapter.disable_adapters:
        a, b, scaling = factors(stack.adapter)
        a, b = by_expert(a, b, stack.expert_count)
        a = _pad_rank(a[tile.whole.experts])  # [experts, rank, in]
        b = _pad_rank(b.mT[tile.whole.experts])  # [experts, rank, out]
        # The inner product has no name, so that it is freed as soon as it has been used.
        output = output + grouped_mm(grouped_mm(x, a.mT, offsets) * scaling, b, offsets)

    if stack.bias is None:
        return output
    bias = stack.bias[tile.experts]
    if bias_scale is None:
        return output + bias
    return output + bias * bias_scale


def _pad_rank(factor: Tensor) -> Tensor:
    """Pad [experts, rank, features] with zeros, to a rank that grouped products take."""
    missing_rows = -factor.shape[1] % RANK_MULTIPLE
    return F.pad(factor, (0, 0, 0, missing_rows)).contiguous()


class _FrozenProduct(torch.autograd.Function):
    """The product with a frozen stack. It saves no weight: backward dequantizes it again."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, stack: Stack, tile: RouteTile) -> Tensor:
        ctx.skippable = stack
        ctx.tile = tile
        if is_skipped(stack):
            return x.new_zeros(()).expand(len(x), stack.out_features)
        return _multiply_by_groups(x, tile, stack.matrices)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        stack = ctx.skippable

        def transposed_matrices(experts: slice) -> Tensor:
            return stack.matrices(experts).mT

        grad_x = _multiply_by_groups(grad.contiguous(), ctx.tile, transposed_matrices)
        return grad_x, None, None


def _multiply_by_groups(x: Tensor, tile: RouteTile, matrices: Callable[[slice], Tensor]) -> Tensor:
    """Multiply a few experts at a time, so that only their matrices are dense at once."""
    products = [
        grouped_mm(x[group.rows], matrices(group.experts), group.offsets) for group in tile.parts
    ]
    if len(products) == 1:
        return products[0]
    return torch.cat(products)
