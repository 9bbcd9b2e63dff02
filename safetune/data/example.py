"""One sequence, as training sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safetune.errors import UserError

IGNORE = -100


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted: the token itself where it is supervised, else `IGNORE`."""
    position_ids: np.ndarray | None = None
    """Only in a pack, where they restart at 0 with each row."""
    image: Any = None
    """A PIL image in RGB, for image-to-text rows."""
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """A value per token, passed by name to a loss of the user's own."""
    origin: str = ""
    """Where it came from, for messages: `train.csv line 12`."""


Row = Example | Mapping[str, Any]


def as_example(row: Row, packing: bool) -> Example:
    """A row from a user's own loop."""
    if isinstance(row, Example):
        return row
    columns = {name: np.asarray(values) for name, values in row.items()}
    ids = columns.pop("input_ids", np.zeros(0)).astype(np.int64)
    if not len(ids) or any(values.shape != ids.shape for values in columns.values()):
        raise UserError("A row needs input_ids, and one value per token in each of its other entries.")
    if not columns.pop("attention_mask", ids + 1).all():
        raise UserError("Give rows without padding: the step pads them itself.")
    labels, positions = columns.pop("labels", ids).astype(np.int64), columns.pop("position_ids", None)
    if positions is None or np.array_equal(positions, np.arange(len(ids))):
        return Example(ids, labels, extras=columns)
    if not packing or positions[0] or ((np.diff(positions) != 1) & (positions[1:] != 0)).any():
        raise UserError("position_ids mark a pack: they count from 0 in each row, and need data.packing=true.")
    return Example(ids, np.where(positions == 0, IGNORE, labels), positions.astype(np.int64), extras=columns)
