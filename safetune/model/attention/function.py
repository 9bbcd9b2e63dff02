"""Attention's autograd function, which runs on either kernel.

Queries and outputs are [queries, heads, width], and keys and values are [keys, key heads, width].
`lse`, the log-sum-exp of each query's scores, is [heads, queries] in fp32.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from safetune.model.attention.kept import KeptAttention


class GradientPart(NamedTuple):
    """What some queries and some keys add to the three gradients."""

    queries: slice
    keys: slice
    grad_query: Tensor
    grad_key: Tensor
    grad_value: Tensor


class Kernel(Protocol):
    """An attention kernel that also gives `lse`, the log-sum-exp of each query's scores."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and `lse`."""

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Iterator[GradientPart]:
        """Yield parts that add up to the gradients, so that each can be freed before the next."""


class Attention(torch.autograd.Function):
    """Attention with optional sinks, which need nothing of a kernel but its `lse`.

    `sinks` [heads] is one more score for each head, which has no value. If `grad_sums`
    [keys, key heads, 2 × width] is given, the gradients of the keys and values are added there,
    side by side, and are not returned. With `kept`, the kernel does not run again in a recompute.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        kernel: Kernel,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
        grad_sums: Tensor | None = None,
        kept: KeptAttention | None = None,
    ) -> Tensor:
        attend = partial(_attend_with_sinks, kernel, query, key, value, sinks)
        if kept is None:
            output, lse = attend()
        else:
            output, lse = kept.once(attend)
        ctx.kernel = kernel
        ctx.grad_sums = grad_sums
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        return output

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        grad_sinks = None
        if sinks is not None and ctx.needs_input_grad[4]:
            grad_sinks = _sinks_gradient(sinks, grad, output, lse)

        returns_grad_keys = ctx.grad_sums is None
        grad_sums = ctx.grad_sums
        grad_query: Tensor = None
        for part in ctx.kernel.backward(grad.contiguous(), query, key, value, output, lse):
            is_whole = len(part.grad_query) == len(query) and len(part.grad_key) == len(key)
            if is_whole and returns_grad_keys:
                return None, part.grad_query, part.grad_key, part.grad_value, grad_sinks, None, None
            if grad_query is None:
                grad_query = torch.zeros_like(query, dtype=torch.float32)
            if grad_sums is None:
                grad_sums = grad_query.new_zeros(*key.shape[:2], 2 * key.shape[2])
            grad_query[part.queries] += part.grad_query
            key_sums, value_sums = grad_sums[part.keys].chunk(2, -1)
            key_sums += part.grad_key
            value_sums += part.grad_value
            del part  # before the kernel makes the next one

        grad_key = grad_value = None
        if returns_grad_keys:
            grad_key, grad_value = grad_sums.to(key.dtype).chunk(2, -1)
        return None, grad_query.to(query.dtype), grad_key, grad_value, grad_sinks, None, None


def _attend_with_sinks(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    output, lse = kernel.forward(query, key, value)
    if sinks is None:
        return output, lse
    lse_with_sinks = torch.logaddexp(lse, sinks.float()[:, None])
    output.mul_((lse - lse_with_sinks).exp_().T[..., None])
    return output, lse_with_sinks


def mean_probability_gradients(grad: Tensor, output: Tensor) -> Tensor:
    """Return the term that softmax's backward subtracts, as [heads, queries] in fp32.

    It is the mean of the gradients of a query's probabilities, weighted by those probabilities.
    """
    return (grad * output).sum(-1, dtype=torch.float32).T


def _sinks_gradient(sinks: Tensor, grad: Tensor, output: Tensor, lse: Tensor) -> Tensor:
    means = mean_probability_gradients(grad, output)
    probabilities = (sinks.float()[:, None] - lse).exp()
    return -(probabilities * means).sum(1).to(sinks.dtype)
