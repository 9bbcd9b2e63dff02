"""What stands in a mask's place: where each row begins, and how far back a token sees. It is all on the host."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import torch

from safetune.cluster.device import to_device
from safetune.model.attention.split import SequenceGroup

# Takes a tile's keys and values. Gives all that it sees, and where to add their gradients: [keys, heads, 2 × width].
EarlierKeys = Callable[
    [torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]
]
# The flash kernel's backward takes scratch for 128 more tokens for each row, and a pack can have hundreds of rows.
ROWS_A_GROUP = 16


@dataclass(frozen=True)
class Spans:
    """Rows laid end to end, as their numbers of queries and of keys. A row's last query is at its last key."""

    queries: Sequence[int]
    keys: Sequence[int]
    window: int | None  # None also where it is no shorter than the rows
    device: torch.device
    causal: bool = True

    @cached_property
    def offsets(self) -> torch.Tensor:
        """[2, rows + 1]: of the queries and of the keys, on the device."""
        edges = [[0, *accumulate(lengths)] for lengths in (self.queries, self.keys)]
        return to_device(torch.tensor(edges, dtype=torch.int32), self.device)

    @cached_property
    def in_groups(self) -> "list[Spans]":
        """The same rows, at most `ROWS_A_GROUP` at a time."""
        groups = [
            slice(first, first + ROWS_A_GROUP)
            for first in range(0, len(self.queries), ROWS_A_GROUP)
        ]
        return [replace(self, queries=self.queries[rows], keys=self.keys[rows]) for rows in groups]


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Tokens are numbered through the whole micro-batch, with its sequences laid end to end."""

    edges: Sequence[int]  # where each row begins, and the last ends
    queries: range  # the tokens that are being computed
    device: torch.device
    split: SequenceGroup | None = None
    window: int | None = None
    earlier: EarlierKeys | None = None  # for a tile that has only a part of a row
    has_media: bool = False

    def __getitem__(self, index: tuple[slice, ...]) -> "AttentionMetadata":
        """Some families take a part of their mask that in training is all of it."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise TypeError("it takes a part of its mask")
        return self

    def in_chunks(self, size: int) -> "AttentionMetadata":
        """Attention that stays within chunks of a row takes each for a row."""
        starts = [
            start for first, stop in pairwise(self.edges) for start in range(first, stop, size)
        ]
        return replace(self, edges=[*starts, self.edges[-1]])

    @cached_property
    def keys(self) -> range:
        start = self.edges[bisect_right(self.edges, self.queries.start) - 1]
        return range(
            max(start, self.queries.start - self.window + 1) if self.window else start,
            self.queries.stop,
        )

    @cached_property
    def spans(self) -> Spans:
        start, stop = self.queries.start, self.queries.stop
        inner = self.edges[bisect_right(self.edges, start) : bisect_left(self.edges, stop)]
        queries, keys = (
            [b - a for a, b in pairwise([first, *inner, stop])]
            for first in (start, self.keys.start)
        )
        return Spans(
            queries,
            keys,
            self.window if self.window and self.window < max(keys) else None,
            self.device,
        )


def rows_of(
    inputs: dict[str, torch.Tensor], device: torch.device, split: SequenceGroup | None = None
) -> AttentionMetadata:
    """From a micro-batch that is still on the host."""
    count, length = inputs["input_ids"].numel(), inputs["input_ids"].shape[1]
    starts: Sequence[int] = range(0, count, length)
    if "position_ids" in inputs:
        starts = (inputs["position_ids"].view(-1) == 0).nonzero()[:, 0].tolist()
    has_media = bool(inputs.keys() - {"input_ids", "position_ids", "attention_mask"})
    return AttentionMetadata([*starts, count], range(count), device, split, has_media=has_media)
