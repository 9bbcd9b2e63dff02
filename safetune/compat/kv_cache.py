"""A key-value cache that grows in place.

transformers copies all keys and values for each new token, which is a quarter of a large batch's
time.
"""

from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from transformers.cache_utils import Cache, DynamicLayer

from safetune.compat.transformers import temporarily_replaced

SPARE_TOKENS = 16


class _Room(NamedTuple):
    """A layer's keys or values, [batch, heads, tokens, head_dim], with space for more tokens."""

    buffer: torch.Tensor
    filled: torch.Tensor  # the view of `buffer` that the layer was given


def cache_with_room() -> AbstractContextManager[None]:
    """Inside this context, any family's plain cache layers move only once in `SPARE_TOKENS`."""
    return temporarily_replaced(DynamicLayer, "update", _update)


def select_cache_rows(cache: Cache, rows: torch.Tensor) -> None:
    """Keep only these rows of a cache, which may repeat. One layer at a time is held twice."""
    for layer in cache.layers:
        layer.keys_room = None  # or the old rows would stay until the layer's next update
        layer.values_room = None
    cache.reorder_cache(rows)


def _update(
    self: DynamicLayer,
    key_states: torch.Tensor,
    value_states: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Append new keys and values to a layer's cache, and return all that it holds."""
    if not self.is_initialized:
        self.lazy_initialization(key_states, value_states)
    self.keys_room = _append(self.keys, key_states, getattr(self, "keys_room", None))
    self.keys = self.keys_room.filled
    self.values_room = _append(self.values, value_states, getattr(self, "values_room", None))
    self.values = self.values_room.filled
    return self.keys, self.values


def _append(cached: torch.Tensor, new: torch.Tensor, room: _Room | None) -> _Room:
    """Put `new` after `cached`: in `room` if it still holds `cached` and has space, else anew."""
    start = cached.shape[-2] if cached.dim() > 1 else 0
    end = start + new.shape[-2]
    # The cache's other methods, such as cropping, put another tensor in the place of `filled`.
    if room is not None and room.filled is cached and end <= room.buffer.shape[-2]:
        buffer = room.buffer
    else:
        buffer = new.new_empty(*new.shape[:-2], end + SPARE_TOKENS, new.shape[-1])
        if start:
            buffer[..., :start, :] = cached
    buffer[..., start:end, :] = new
    return _Room(buffer, filled=buffer[..., :end, :])
