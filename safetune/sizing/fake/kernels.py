"""Kernels that allocate as the target's own would, registered with torch's dispatcher.

torch spells some operators out in many steps on a CPU, before a dispatch mode can see them, where a
GPU has one fused kernel. Like any other device, the fake one brings its own kernels for those. They
keep the right tensors for backward, and their values mean nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import transformers.integrations.moe  # noqa: F401  It defines `grouped_mm_fallback`.
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.library import Library

from safetune.cluster.gpus import Target

DISPATCH_KEY = "AutogradCPU"
aten = torch.ops.aten

# One operator, so that a dry run counts the bytes of all the experts' matrices. It sends every row
# through the first expert: any routes take these flops and this output.
_OPERATORS = Library("safetune_rehearsal", "DEF")
_OPERATORS.define("grouped_product(Tensor rows, Tensor matrices) -> Tensor")
_OPERATORS.impl(
    "grouped_product", lambda rows, matrices: rows @ matrices[0], "CompositeExplicitAutograd"
)


@contextmanager
def kernels_of(target: Target) -> Iterator[None]:
    """Inside the block, CPU tensors get the kernels that stand for those of `target`."""
    of_torch = Library("aten", "IMPL")
    of_transformers = Library("transformers", "IMPL")
    of_torch.impl("_grouped_mm", _grouped_mm, DISPATCH_KEY)
    of_transformers.impl("grouped_mm_fallback", _grouped_mm, DISPATCH_KEY)
    if target.gpu:
        of_torch.impl("scaled_dot_product_attention", _attention, DISPATCH_KEY)
        of_torch.impl("dropout", _dropout, DISPATCH_KEY)
        of_torch.impl("rms_norm", _rms_norm, DISPATCH_KEY)
    try:
        yield
    finally:
        del of_torch, of_transformers  # a library's kernels end with it


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    """Leave dropout out: a GPU fuses it, and a CPU would fall back to quadratic attention."""
    return aten.scaled_dot_product_attention.default.decompose(
        query, key, value, attn_mask, 0.0, is_causal, **options
    )


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Keep a mask of one byte a value, where a CPU keeps one as wide as the values."""
    if not train or p == 0:
        return x
    output, _mask = torch.native_dropout(x, p, True)
    return output


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    # One token is computed for real, since a model's norms are recognised by their values on one.
    if x.shape[:-1].numel() == 1:
        return aten.rms_norm.default.decompose(x, shape, weight, eps)
    if weight is None:
        weight = x.new_ones(())
    return _FusedNorm.apply(x, weight)


class _FusedNorm(torch.autograd.Function):
    """Allocates and keeps what the fused RMS norm does, in as many operations."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        _x, weight = ctx.saved_tensors
        grad_x = grad * weight
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        return grad_x, torch.zeros_like(weight)


def _grouped_mm(rows: Tensor, matrices: Tensor, *_offsets_and_options: object) -> Tensor:
    """Multiply [rows, in] by [experts, in, out]. torch's own has no meta kernel for fp32."""
    return _GroupedProduct.apply(rows, matrices)


class _GroupedProduct(torch.autograd.Function):
    """Keeps what a grouped product keeps, and does as much work in both directions."""

    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, matrices: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrices)
        return torch.ops.safetune_rehearsal.grouped_product(rows, matrices)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, matrices = ctx.saved_tensors
        grad_rows = torch.ops.safetune_rehearsal.grouped_product(grad, matrices.mT)
        if not ctx.needs_input_grad[1]:
            return grad_rows, None
        torch.mm(rows.T, grad)  # for its flops
        return grad_rows, torch.zeros_like(matrices)
