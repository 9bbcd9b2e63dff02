"""Attention's autograd function, over either kernel. Sinks need nothing of a kernel but its log-sum-exp."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from safetune.model.attention.blocks import Gradients


class Kernel(Protocol):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Iterator[Gradients]: ...


class Attention(torch.autograd.Function):
    """On [tokens, heads, width]. With `sums`, the gradients of the keys and values are added there, side by side."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        kernel: Kernel,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
        sums: Tensor | None = None,
    ) -> Tensor:
        output, lse = kernel.forward(query, key, value)
        if sinks is not None:  # one more score for each head, which has no value
            total = torch.logaddexp(lse, sinks.float()[:, None])
            output, lse = output.mul_((lse - total).exp_().T[..., None]), total
        ctx.call = kernel, sums
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        return output

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernel, given), (query, key, value, output, lse, sinks) = ctx.call, ctx.saved_tensors
        of_sinks, of_query, sums = None, None, given
        if sinks is not None and ctx.needs_input_grad[4]:
            means = (grad * output).sum(-1, dtype=torch.float32).T
            of_sinks = -((sinks.float()[:, None] - lse).exp() * means).sum(1).to(sinks.dtype)
        for rows, columns, *parts in kernel.backward(
            grad.contiguous(), query, key, value, output, lse
        ):
            if given is None and (len(parts[0]), len(parts[1])) == (
                len(query),
                len(key),
            ):  # the only part
                return None, *parts, of_sinks, None
            if of_query is None:
                of_query = torch.zeros_like(query, dtype=torch.float32)
                sums = (
                    of_query.new_zeros(*key.shape[:2], 2 * key.shape[2]) if sums is None else sums
                )
            of_query[rows] += parts[0]
            for total, part in zip(sums[columns].chunk(2, -1), parts[1:], strict=True):
                total += part
            del parts, part
        assert of_query is not None
        own = sums.to(key.dtype).chunk(2, -1) if given is None else (None, None)
        return None, of_query.to(query.dtype), *own, of_sinks, None
