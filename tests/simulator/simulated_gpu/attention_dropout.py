"""Fused attention with dropout.

Like a card's kernel it keeps a seed for backward, and no square of scores.
"""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("simulated_gpu", "FRAGMENT")
_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor seed, "
    "float dropout, bool causal, float scale"
)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """On [batch, heads, tokens, width]. `mask` is added to the scores."""
    seed = torch.randint(2**62, (), device=query.device)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return _Attention.apply(query, key, value, mask, seed, dropout, causal, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = torch.ops.simulated_gpu.dropout_attention(*inputs)
        ctx.save_for_backward(output, *inputs[:5])
        ctx.settings = inputs[5:]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.simulated_gpu.dropout_attention_backward(
            grad, *ctx.saved_tensors, *ctx.settings
        )
        return *gradients, None, None, None, None, None


def _forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    weights, kept = _weights(query, key, *rest)
    return _like(query, (weights * kept) @ _for_each_head(value, query))


def _backward(
    grad: Tensor, output: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple:
    weights, kept = _weights(query, key, *rest)
    scale = rest[-1]
    grad = grad.float()
    of_weights = (grad @ _for_each_head(value, query).mT) * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    of_query = of_scores @ _for_each_head(key, query)
    of_key = of_scores.mT @ query.float()
    of_value = (weights * kept).mT @ grad
    return _like(query, of_query), _like(key, of_key), _like(value, of_value)


def _weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    seed: Tensor,
    dropout: float,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The softmax of the scores, and what dropout multiplies it by."""
    scores = query.float() @ _for_each_head(key, query).mT * scale
    if mask is not None:
        scores += mask
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return scores.softmax(-1).nan_to_num(), (draws >= dropout) / (1 - dropout)


def _for_each_head(states: Tensor, query: Tensor) -> Tensor:
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], dim=1)


def _like(states: Tensor, by_head: Tensor) -> Tensor:
    """With the heads and the dtype of `states`, laid out by token as a kernel's result is."""
    summed = by_head.unflatten(1, (states.shape[1], -1)).sum(2).to(states.dtype)
    return summed.transpose(1, 2).contiguous().transpose(1, 2)


_library.define(f"dropout_attention({_INPUTS}) -> Tensor")
_library.define(
    f"dropout_attention_backward(Tensor grad, Tensor output, {_INPUTS}) -> (Tensor, Tensor, Tensor)"
)
_library.impl("dropout_attention", _forward, "CPU")
_library.impl("dropout_attention_backward", _backward, "CPU")
