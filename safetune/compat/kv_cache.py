"""transformers copies all keys and values for each new token, which is a quarter of a large batch's time."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers.cache_utils import DynamicLayer

SPARE_TOKENS = 16


@contextmanager
def cache_with_room() -> Iterator[None]:
    """Whichever cache a family makes, its plain layers are then copied once in `SPARE_TOKENS` tokens."""
    with patch.object(DynamicLayer, "update", _update):
        yield


def _update(
    self: DynamicLayer,
    key_states: torch.Tensor,
    value_states: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    if not self.is_initialized:
        self.lazy_initialization(key_states, value_states)
    return _append(self, "keys", key_states), _append(self, "values", value_states)


def _append(layer: DynamicLayer, name: str, new: torch.Tensor) -> torch.Tensor:
    old, (given, room) = getattr(layer, name), vars(layer).get(f"{name}_room", (None, None))
    start = old.shape[-2] if old.dim() > 1 else 0
    end = start + new.shape[-2]
    if (
        old is not given or end > room.shape[-2]
    ):  # the cache's other methods put another tensor in its place
        room = new.new_empty(*new.shape[:-2], end + SPARE_TOKENS, new.shape[-1])
        if start:
            room[..., :start, :] = old
    room[..., start:end, :] = new
    given = room[..., :end, :]
    vars(layer).update({name: given, f"{name}_room": (given, room)})
    return given
