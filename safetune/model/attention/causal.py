"""Causal attention over the rows of an `AttentionMetadata`, by the cheapest kernel that can."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from transformers.integrations.sdpa_attention import repeat_kv

from safetune.cluster.device import (
    fuses_attention_dropout,
    fuses_grouped_heads,
    has_flash_kernel,
    seeded,
)
from safetune.cluster.rehearsal import current_rehearsal
from safetune.compat.torch import FusedAttentionMode
from safetune.model.attention.blocks import BlockKernel
from safetune.model.attention.flash import FlashKernel, flash_works
from safetune.model.attention.function import Attention, Kernel
from safetune.model.attention.kept import KeptAttention
from safetune.model.attention.metadata import AttentionMetadata
from safetune.model.context import current_context
from safetune.model.dropout import draw_seed


def causal_attention(
    metadata: AttentionMetadata,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Map [sequences, heads, tokens, width] to [sequences, tokens, heads, width].

    Sequences that are each one row go to torch's SDPA. Others go to the flash kernel where it
    works, else to SDPA row by row, and to the block kernel if they need what SDPA lacks.
    """
    spans = metadata.spans
    sequences = len(query)
    kept = current_context().kept_attention
    suits_sdpa = sinks is None and not (softcap or spans.window or metadata.key_source)
    if dropout and kept is not None and not fuses_attention_dropout(query):
        suits_sdpa = False  # spelled out, it has no log-sum-exp to keep
    if suits_sdpa and len(spans.query_lengths) == sequences:
        return _sdpa(query, key, value, scale, dropout).contiguous()

    uses_flash = not softcap and not dropout and _has_working_flash_kernel(query, key)
    query, key, value = map(_end_to_end, (query, key, value))
    if suits_sdpa and not uses_flash:
        rows = [
            states.transpose(0, 1)[None].split(spans.query_lengths, dim=2)
            for states in (query, key, value)
        ]
        outputs = [_sdpa(q, k, v, scale, dropout)[0] for q, k, v in zip(*rows, strict=True)]
        return torch.cat(outputs).unflatten(0, (sequences, -1))

    kernel: Kernel
    if uses_flash:
        kernel = FlashKernel(spans, scale)
    elif dropout:
        kernel = BlockKernel(spans, scale, softcap, dropout, draw_seed())
    else:
        kernel = BlockKernel(spans, scale, softcap)
    grad_sums = None
    if metadata.key_source:
        key, value, grad_sums = metadata.key_source(metadata, key, value)
    output = Attention.apply(kernel, query, key, value, sinks, grad_sums, kept)
    return output.unflatten(0, (sequences, -1))


def _has_working_flash_kernel(query: Tensor, key: Tensor) -> bool:
    if not has_flash_kernel(query):
        return False
    if current_rehearsal() is not None:  # a rehearsal has no values to check
        return True
    return flash_works(query.shape[1], key.shape[1], query.shape[-1], query.dtype, query.device)


def _end_to_end(states: Tensor) -> Tensor:
    """[sequences, heads, tokens, width] -> [sequences × tokens, heads, width]"""
    return states.transpose(1, 2).flatten(0, 1)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if not fuses_grouped_heads(query):  # torch would fall back to its quadratic kernel
        key = repeat_kv(key, groups)
        value = repeat_kv(value, groups)
        groups = 1
    attend = partial(
        F.scaled_dot_product_attention,
        dropout_p=dropout,
        scale=scale,
        is_causal=True,
        enable_gqa=groups > 1,
    )
    kept = current_context().kept_attention
    if kept is None:
        output = attend(query, key, value)
    elif dropout:
        # With a random stream of its own, later dropout draws the same when the kernel is skipped.
        with seeded(query.device, draw_seed()):
            output = _attend_once(kept, attend, query, key, value)
    else:
        output = _attend_once(kept, attend, query, key, value)
    return output.transpose(1, 2)


def _attend_once(kept: KeptAttention, attend: Callable[..., Tensor], *states: Tensor) -> Tensor:
    """Call SDPA on the query, key and value, with its kernel running only in the forward pass."""
    if torch.is_grad_enabled():  # the recompute
        with FusedAttentionMode(kept.once):
            return attend(*states)

    # Unless it expects a backward, torch may choose another kernel, or leave out the log-sum-exp.
    leaves = [tensor.detach().requires_grad_() for tensor in states]
    saving_nothing = saved_tensors_hooks(lambda tensor: None, lambda packed: packed)
    with torch.enable_grad(), saving_nothing, FusedAttentionMode(kept.once):
        return attend(*leaves).detach()
