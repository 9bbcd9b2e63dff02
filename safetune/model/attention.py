"""Attention that is told where each row ends, so that it needs no mask.

Without this, transformers asks the device whether a batch is packed, which makes the host wait, and gives a
packed batch a square mask, which rules out the flash kernel and costs the square of the pack's length.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from safetune.cluster.device import fuses_grouped_heads, has_flash_kernel, to_device
from safetune.compat.transformers import attention_of, set_attention
from safetune.model.flash import proven_kernel

NAME = "safetune_sdpa"
# These hand their mask to the kernel unread. Other families keep transformers' own attention.
FAMILIES = "gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"


@dataclass(frozen=True)
class PackedRows:
    """The rows of a packed batch, with its sequences laid end to end."""

    lengths: list[int]
    offsets: torch.Tensor

    def between(self, start: int, stop: int) -> "PackedRows":
        """Those from one token, at which a row begins, up to another."""
        edges = [0, *accumulate(self.lengths)]
        first, last = edges.index(start), edges.index(stop)
        return PackedRows(self.lengths[first:last], self.offsets[first : last + 1] - start)


def takes_row_attention(config: PreTrainedConfig) -> bool:
    return config.model_type in FAMILIES and attention_of(config) in (None, "sdpa", NAME)


def use_row_attention(config: PreTrainedConfig) -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, sdpa_mask)  # for generation, and for callers with a mask of their own
    set_attention(config, NAME)


def in_place_of_a_mask(
    config: PreTrainedConfig, batch: dict[str, torch.Tensor], device: torch.device
) -> dict[str, object]:
    """More inputs for a batch that is still on the host. There are none if it needs transformers' mask."""
    if attention_of(config) != NAME:
        return {}
    longest, rows = batch["input_ids"].shape[1], None
    if "position_ids" in batch:
        starts = (batch["position_ids"].view(-1) == 0).nonzero()[:, 0]
        offsets = torch.cat([starts, torch.tensor([batch["input_ids"].numel()])]).int()
        rows = PackedRows(offsets.diff().tolist(), to_device(offsets, device))
        longest = max(rows.lengths)
    if longest > (getattr(config, "sliding_window", None) or longest):
        return {}
    # transformers passes a mask of four dimensions on as it is.
    return {"attention_mask": torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device), "packed_rows": rows}


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    packed_rows: PackedRows | None = None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, width] and returns [batch, tokens, heads, width], as transformers' kernels do."""
    mask = attention_mask if attention_mask is not None and attention_mask.numel() else None
    if mask is None and not fuses_grouped_heads(query):  # else the kernel would be the quadratic one
        groups = query.shape[1] // key.shape[1]
        key, value = repeat_kv(key, groups), repeat_kv(value, groups)
    if packed_rows is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    flat = [states.transpose(1, 2).flatten(0, 1) for states in (query, key, value)]
    kernel = None
    if has_flash_kernel(query) and not options.get("dropout"):
        kernel = proven_kernel(query.shape[1], key.shape[1], query.shape[3], query.dtype, query.device)
    if kernel:
        output = kernel(*flat, packed_rows.offsets, max(packed_rows.lengths), options.get("scaling"))
    else:
        rows = zip(*(states.transpose(0, 1)[None].split(packed_rows.lengths, dim=2) for states in flat), strict=True)
        output = torch.cat([sdpa_attention_forward(module, *row, None, **options)[0][0] for row in rows])
    return output.unflatten(0, (len(query), -1)), None
