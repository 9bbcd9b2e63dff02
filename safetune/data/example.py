"""One sequence, as training sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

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
