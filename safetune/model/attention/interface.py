"""Takes the place of a family's masks and attention, through transformers' two interfaces for them.

Left alone, transformers gives packs and sliding windows a mask of the row's length squared. Here
the "mask" is the `AttentionMetadata` of the forward context, which the model hands to each block. A
family that reads its mask fails the start-up proof, and keeps its own attention. So does any call
whose context has no metadata, such as generation.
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
from transformers.masking_utils import and_masks, packed_sequence_mask_function

from safetune.cluster.device import to_device
from safetune.compat import transformers as internals
from safetune.model.attention.causal import causal_attention
from safetune.model.attention.metadata import AttentionMetadata
from safetune.model.context import current_context

PREFIX = "safetune over "  # our implementation's name is this, and then the one it falls back to
# Options of transformers' attention that change which keys count, or how much.
UNSUPPORTED_OPTIONS = ("position_bias", "indices", "block_indices")


def takes_mask_free_attention(model: PreTrainedModel) -> bool:
    """Return whether the model goes through the attention interface, with a kernel of torch's."""
    return _implementation(model) in ("sdpa", "eager") and internals.has_attention_interface(model)


def use_mask_free_attention(model: PreTrainedModel) -> None:
    """Make the model's text decoder use our attention, over the implementation that it has."""
    fallback = _implementation(model)
    AttentionInterface.register(PREFIX + fallback, partial(_attend, fallback))
    AttentionMaskInterface.register(PREFIX + fallback, partial(_make_mask, fallback))
    _set_implementation(model, PREFIX + fallback)


def has_mask_free_attention(model: nn.Module) -> bool:
    """Return whether the model is set to our attention."""
    return _implementation(model).startswith(PREFIX)


@contextmanager
def own_attention(model: nn.Module) -> Iterator[None]:
    """Give the model its own attention back inside, for generation.

    There some families go by their implementation's name, and the proof has shown nothing.
    """
    if not has_mask_free_attention(model):
        yield
        return
    ours = _implementation(model)
    _set_implementation(model, ours.removeprefix(PREFIX))
    try:
        yield
    finally:
        _set_implementation(model, ours)


def _implementation(model: nn.Module) -> str:
    return str(internals.attention_of(model.config.get_text_config(decoder=True)))


def _set_implementation(model: nn.Module, name: str) -> None:
    internals.set_attention(model.config.get_text_config(decoder=True), name)


def _make_mask(
    fallback: str, mask_function: Callable, attention_mask: Tensor | None = None, **options: Any
) -> object:
    """Return metadata if that can say what `mask_function` does, and else transformers' mask."""
    metadata = current_context().attention
    if metadata is not None:
        kind = internals.mask_kind(mask_function, metadata.has_media)
        if kind and attention_mask is None and options["q_length"] == options["kv_length"]:
            if kind == "chunked":
                return metadata.in_chunks(options["local_size"])
            if kind == "sliding":
                return replace(metadata, window=options["local_size"])
            return metadata
        if metadata.row_count > options["batch_size"]:
            # transformers has not looked for packs, so their rows must be kept apart here.
            same_row = _same_row_mask_function(metadata, options["batch_size"])
            mask_function = and_masks(mask_function, same_row)
            options["allow_is_causal_skip"] = False
    make_mask = AttentionMaskInterface()[fallback]
    return make_mask(mask_function=mask_function, attention_mask=attention_mask, **options)


def _same_row_mask_function(metadata: AttentionMetadata, sequences: int) -> Callable:
    row_lengths = torch.tensor(metadata.cu_seqlens).diff()
    row_of_token = torch.arange(metadata.row_count).repeat_interleave(row_lengths)
    row_of_token = to_device(row_of_token.view(sequences, -1), metadata.device)
    return packed_sequence_mask_function(row_of_token)


def _attend(
    fallback: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Map [sequences, heads, tokens, width] to ([sequences, tokens, heads, width], None)."""
    if not isinstance(attention_mask, AttentionMetadata):
        attend = _fallback_function(fallback, module)
        return attend(module, query, key, value, attention_mask, **options)
    for name in UNSUPPORTED_OPTIONS:
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention takes {name}")

    query_width = query.shape[-1]
    value_width = value.shape[-1]
    if query_width != value_width:  # fused kernels take one width
        width = max(query_width, value_width)
        query, key, value = (
            F.pad(states, (0, width - states.shape[-1])) for states in (query, key, value)
        )
    output = causal_attention(
        attention_mask,
        query,
        key,
        value,
        scale=options.get("scaling") or query_width**-0.5,
        dropout=options.get("dropout") or 0.0,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux", options.get("sinks")),
    )
    if query_width != value_width:
        output = output[..., :value_width].contiguous()
    return output, None


def _fallback_function(name: str, module: nn.Module) -> Callable:
    if name == "eager":  # each family has its own, beside its modules
        return sys.modules[type(module).__module__].eager_attention_forward
    return AttentionInterface()[name]
