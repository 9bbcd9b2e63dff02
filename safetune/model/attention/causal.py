"""Causal attention over the rows of an `AttentionMetadata`, by the cheapest kernel that can."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.sdpa_attention import repeat_kv

from safetune.cluster.device import fuses_grouped_heads, has_flash_kernel
from safetune.cluster.rehearsal import current_rehearsal
from safetune.model.attention.blocks import BlockKernel
from safetune.model.attention.flash import FlashKernel, flash_works
from safetune.model.attention.function import Attention, Kernel
from safetune.model.attention.metadata import AttentionMetadata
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
    suits_sdpa = sinks is None and not (softcap or spans.window or metadata.key_source)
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
    output = Attention.apply(kernel, query, key, value, sinks, grad_sums)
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
    output = F.scaled_dot_product_attention(
        query, key, value, dropout_p=dropout, scale=scale, is_causal=True, enable_gqa=groups > 1
    )
    return output.transpose(1, 2)
