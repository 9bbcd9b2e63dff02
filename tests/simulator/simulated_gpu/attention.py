"""CUDA's fused attention. Like a card's, it keeps no square of scores in device memory."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from simulated_gpu import attention_dropout
from simulated_gpu.cards import card

aten = torch.ops.aten
HALVES = torch.float16, torch.bfloat16
Window = tuple[int | None, int | None]  # how far a query sees to the left and to the right


def choose_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`: the CPU's fused kernel, where a GPU would use its own."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    if _is_fused(query, key, value, mask, enable_gqa):
        mask = mask if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
        if dropout:  # which the CPU's kernel lacks
            return attention_dropout.attend(query, key, value, mask, dropout, causal, scale)
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, causal, attn_mask=mask, scale=scale)[0]
    plain = aten._scaled_dot_product_attention_math
    return plain(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]


def _is_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> bool:
    for each in query, key, value:
        if (
            each.dim() != 4
            or each.stride(-1) != 1
            or not each.numel()
            or each.shape[::3] != query.shape[::3]
        ):
            return False
    if mask is not None and mask.requires_grad:
        return False
    same_heads, settings = query.shape[1] == key.shape[1], torch.backends.cuda
    flash = (
        query.dtype in HALVES
        and mask is None
        and query.shape[-1] <= 256
        and (same_heads or grouped)
    )
    flash = flash and card().capability >= (8, 0)
    efficient = (
        query.dtype != torch.float64 and same_heads and query.shape[-1] * query.itemsize % 16 == 0
    )
    return (flash and settings.flash_sdp_enabled()) or (
        efficient and settings.mem_efficient_sdp_enabled()
    )


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    most_queries: int,
    most_keys: int,
    dropout: float,
    causal: bool,
    debug_mask: bool,
    **options: Any,
) -> tuple[Tensor, ...]:
    """`_flash_attention_forward` on host views of [tokens, heads, width], for padding-free rows."""
    scale, window = _checked(query, key, value, dropout, causal, **options)
    output, lse = (
        torch.zeros_like(query),
        query.new_zeros(query.shape[1], len(query), dtype=torch.float32),
    )
    for rows, columns in _rows(query_offsets, key_offsets, most_queries, most_keys):
        q, k, v = (
            _by_head(each, query.shape[1]) for each in (query[rows], key[columns], value[columns])
        )
        scores = _scores(q, k, scale, window)
        lse[:, rows] = scores.logsumexp(-1).nan_to_num(
            torch.nan, torch.inf, torch.inf
        )  # a query that sees no key
        output[rows] = ((scores - lse[:, rows, None]).exp() @ v).transpose(0, 1)
    return (
        output,
        lse,
        torch.zeros(2, dtype=torch.uint64),
        torch.zeros((), dtype=torch.uint64),
        query.new_empty(0),
    )


def flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    most_queries: int,
    most_keys: int,
    dropout: float,
    causal: bool,
    random_state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Like the real kernel it trusts `output` and `lse`, which may be those of more keys than it is
    given.
    """
    scale, window = _checked(query, key, value, dropout, causal, **options)
    of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
    for rows, columns in _rows(query_offsets, key_offsets, most_queries, most_keys):
        states = grad[rows], query[rows], key[columns], value[columns], output[rows]
        g, q, k, v, o = (_by_head(each, query.shape[1]) for each in states)
        weights = (_scores(q, k, scale, window) - lse[:, rows, None]).exp()
        of_scores = weights * (g @ v.mT - (g * o).sum(-1, keepdim=True)) * scale
        of_query[rows] = (of_scores @ k).transpose(0, 1)
        for target, by_head in (of_key, of_scores.mT @ q), (of_value, weights.mT @ g):
            target[columns] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return of_query, of_key, of_value


def with_scratch(backward: Callable, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """Holds what FlashAttention 2's `mha_varlen_bwd` allocates beside its results."""
    query, key, query_offsets = arguments[1], arguments[2], arguments[6]
    tokens, heads, width = query.shape
    padded_tokens = tokens + 128 * (len(query_offsets) - 1)
    step = 32 if width <= 128 else 64
    padded_width = -(-width // step) * step
    scratch = [
        query.new_empty(padded_tokens, heads, padded_width, dtype=torch.float32),  # dq_accum
        query.new_empty(heads, padded_tokens, dtype=torch.float32),  # softmax_d
    ]
    if key.shape[1] != heads:
        scratch += [query.new_empty(len(key), heads, width) for _ in ("dk_expanded", "dv_expanded")]
    return backward(*arguments, **options)


def _checked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: Any,
) -> tuple[float, Window]:
    if query.dim() != 3 or dropout or others:
        raise NotImplementedError(
            "The simulated flash kernel takes only rows laid end to end, without dropout."
        )
    if card().capability < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if query.dtype not in HALVES or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("FlashAttention only supports fp16 and bf16 data type")
    if query.shape[-1] % 8 or query.shape[-1] > 256:
        raise RuntimeError(
            "FlashAttention needs a head size that is a multiple of 8, and at most 256"
        )
    if any(each.stride(-1) != 1 for each in (query, key, value)):
        raise RuntimeError("Input tensor must have contiguous last dimension")
    left, right = (None if size == -1 else size for size in (window_size_left, window_size_right))
    return query.shape[-1] ** -0.5 if scale is None else scale, (left, 0 if causal else right)


def _rows(
    query_offsets: Tensor | None, key_offsets: Tensor | None, most_queries: int, most_keys: int
) -> Iterator[tuple[slice, slice]]:
    if (
        query_offsets is None
        or key_offsets is None
        or not query_offsets.dtype == key_offsets.dtype == torch.int32
    ):
        raise RuntimeError("cu_seqlens_q and cu_seqlens_k must have dtype int32")
    for queries, keys in zip(
        pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True
    ):
        if queries[1] - queries[0] > most_queries or keys[1] - keys[0] > most_keys:
            raise RuntimeError(
                "A row is longer than max_q or max_k, so a card would leave part of it out"
            )
        yield slice(*queries), slice(*keys)


def _by_head(states: Tensor, heads: int) -> Tensor:
    return states.float().transpose(0, 1).repeat_interleave(heads // states.shape[1], dim=0)


def _scores(query: Tensor, key: Tensor, scale: float, window: Window) -> Tensor:
    """The last query stands at the last key."""
    (left, right), queries, keys = window, query.shape[1], key.shape[1]
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    hidden = (-ahead > (keys if left is None else left)) | (
        ahead > (queries if right is None else right)
    )
    return (query @ key.mT * scale).masked_fill_(hidden, -torch.inf)
