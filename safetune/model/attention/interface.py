"""Takes the place of a family's masks and attention, through transformers' two interfaces for them.

Left alone, transformers asks the device whether a batch is packed, which makes the host wait, and gives packs and
windows a square mask. Here the mask is a `AttentionMetadata`. A family that reads its mask fails the start-up proof, and keeps
its own. So does any call outside `without_masks`, such as generation.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.masking_utils import and_masks, packed_sequence_mask_function

from safetune.cluster.device import fuses_grouped_heads, has_flash_kernel, to_device
from safetune.cluster.rehearsal import current_rehearsal
from safetune.compat import transformers as internals
from safetune.model.attention.blocks import BlockKernel
from safetune.model.attention.flash import FlashKernel, flash_works
from safetune.model.attention.function import Attention, Kernel
from safetune.model.attention.metadata import AttentionMetadata

PREFIX = "safetune over "
UNKNOWN_TO_US = (
    "position_bias",
    "indices",
    "block_indices",
)  # options that change which keys count, or how much
_current: list[AttentionMetadata] = []


def takes_lean_attention(model: PreTrainedModel) -> bool:
    own = internals.attention_of(model.config.get_text_config(decoder=True))
    return own in ("sdpa", "eager") and internals.has_attention_interface(model)


def use_lean_attention(model: PreTrainedModel) -> None:
    config = model.config.get_text_config(decoder=True)
    own = internals.attention_of(config)
    AttentionInterface.register(PREFIX + own, partial(_attend, own))
    AttentionMaskInterface.register(PREFIX + own, partial(_mask, own))
    internals.set_attention(config, PREFIX + own)


def has_lean_attention(model: nn.Module) -> bool:
    return str(internals.attention_of(model.config.get_text_config(decoder=True))).startswith(
        PREFIX
    )


@contextmanager
def own_attention(model: nn.Module) -> Iterator[None]:
    """For generation, where some families go by their attention's name, and the proof has shown nothing."""
    if not has_lean_attention(model):
        yield
        return
    config = model.config.get_text_config(decoder=True)
    name = internals.attention_of(config)
    internals.set_attention(config, name.removeprefix(PREFIX))
    try:
        yield
    finally:
        internals.set_attention(config, name)


@contextmanager
def without_masks(rows: AttentionMetadata | None) -> Iterator[None]:
    """Around a forward pass on these rows."""
    if rows is None:
        yield
        return
    _current.append(rows)
    try:
        with internals.packs_not_looked_for():
            yield
    finally:
        _current.pop()


def _mask(
    own: str, mask_function: Callable, attention_mask: Tensor | None = None, **options: Any
) -> object:
    rows = _current[-1] if _current else None
    kind = rows and internals.mask_kind(mask_function, rows.has_media)
    if rows and kind and attention_mask is None and options["q_length"] == options["kv_length"]:
        if kind == "chunked":
            return rows.in_chunks(options["local_size"])
        return replace(rows, window=options["local_size"]) if kind == "sliding" else rows
    if rows and len(rows.edges) - 1 > (count := options["batch_size"]):
        row_of_token = torch.arange(len(rows.edges) - 1).repeat_interleave(
            torch.tensor(rows.edges).diff()
        )
        apart = packed_sequence_mask_function(to_device(row_of_token.view(count, -1), rows.device))
        mask_function, options["allow_is_causal_skip"] = and_masks(mask_function, apart), False
    return AttentionMaskInterface()[own](
        mask_function=mask_function, attention_mask=attention_mask, **options
    )


def _attend(
    own: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, width] and returns [batch, tokens, heads, width], as transformers' kernels do."""
    if not isinstance(attention_mask, AttentionMetadata):
        plain = (
            sys.modules[type(module).__module__].eager_attention_forward
            if own == "eager"
            else AttentionInterface()[own]
        )
        return plain(module, query, key, value, attention_mask, **options)
    if unknown := [name for name in UNKNOWN_TO_US if options.get(name) is not None]:
        raise NotImplementedError(f"its attention takes {unknown[0]}")
    width, narrower = value.shape[-1], query.shape[-1] - value.shape[-1]
    sinks = options.get("s_aux", options.get("sinks"))
    scale, dropout = (
        options.get("scaling") or query.shape[-1] ** -0.5,
        options.get("dropout") or 0.0,
    )
    if narrower:  # fused kernels take one width
        query, key, value = (
            F.pad(each, (0, max(width, width + narrower) - each.shape[-1]))
            for each in (query, key, value)
        )
    output = _causal(
        attention_mask, query, key, value, sinks, scale, options.get("softcap"), dropout
    )
    return (output[..., :width].contiguous() if narrower else output), None


def _causal(
    visible: AttentionMetadata,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    spans, (batch, heads, _, width) = visible.spans, query.shape
    simple = sinks is None and not (softcap or spans.window or visible.earlier)
    if simple and len(spans.queries) == batch:
        return _sdpa(query, key, value, scale, dropout).contiguous()
    fused = not (softcap or dropout) and has_flash_kernel(query)
    if fused and current_rehearsal() is None:  # a rehearsal has no values to check
        fused = flash_works(heads, key.shape[1], width, query.dtype, query.device)
    query, key, value = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    if simple and not fused:
        rows = zip(
            *(each.transpose(0, 1)[None].split(spans.queries, 2) for each in (query, key, value)),
            strict=True,
        )
        return torch.cat([_sdpa(q, k, v, scale, dropout)[0] for q, k, v in rows]).unflatten(
            0, (batch, -1)
        )
    seed = int(torch.randint(2**62, (), device="cpu")) if dropout else 0
    kernel: Kernel = (
        FlashKernel(spans, scale) if fused else BlockKernel(spans, scale, softcap, dropout, seed)
    )
    key, value, sums = visible.earlier(key, value) if visible.earlier else (key, value, None)
    return Attention.apply(kernel, query, key, value, sinks, sums).unflatten(0, (batch, -1))


def _sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if not fuses_grouped_heads(query):  # else the kernel would be the quadratic one
        key, value, groups = repeat_kv(key, groups), repeat_kv(value, groups), 1
    options = {"dropout_p": dropout, "scale": scale, "is_causal": True, "enable_gqa": groups > 1}
    return F.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)
