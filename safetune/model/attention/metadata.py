"""What stands in an attention mask's place: where each row begins, and how far back a token sees.

It is all on the host, so reading it never waits for the device.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from safetune.cluster.device import to_device
from safetune.model.attention.context_parallel import ContextParallelGroup

# The flash kernel's backward takes scratch for 128 more tokens for each row, and a pack can have
# hundreds of rows. So it is given at most this many at a time.
ROWS_PER_GROUP = 16
TEXT_INPUTS = {"input_ids", "position_ids", "attention_mask"}


class VisibleKeys(NamedTuple):
    """All the keys and values that a tile of a long row attends to."""

    key: Tensor  # [keys, key heads, width]
    value: Tensor
    # Where backward adds the gradients of both, side by side: [keys, key heads, 2 × width].
    grad_sums: Tensor | None = None


# Is given a tile's metadata, and its own keys and values.
KeySource = Callable[["AttentionMetadata", Tensor, Tensor], VisibleKeys]


@dataclass(frozen=True)
class Spans:
    """The rows of one call of a kernel, laid end to end. A row's last query is at its last key."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    window: int | None  # the sliding window. It is also None if no row is longer
    device: torch.device
    causal: bool = True

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """[2, rows + 1] on the device: where each row's queries begin, and where its keys do."""
        offsets = [[0, *accumulate(self.query_lengths)], [0, *accumulate(self.key_lengths)]]
        return to_device(torch.tensor(offsets, dtype=torch.int32), self.device)

    @cached_property
    def groups(self) -> "list[Spans]":
        """The same rows, at most `ROWS_PER_GROUP` at a time."""
        groups = []
        for first in range(0, len(self.query_lengths), ROWS_PER_GROUP):
            query_lengths = self.query_lengths[first : first + ROWS_PER_GROUP]
            key_lengths = self.key_lengths[first : first + ROWS_PER_GROUP]
            groups.append(replace(self, query_lengths=query_lengths, key_lengths=key_lengths))
        return groups


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """The rows of a micro-batch. Tokens are numbered through all its sequences, end to end."""

    cu_seqlens: Sequence[int]  # where each row begins, and where the last one ends
    queries: range  # the tokens that are being computed: all of them, or one tile's
    device: torch.device
    context_parallel: ContextParallelGroup | None = None
    window: int | None = None  # the sliding window of the layers that are given this
    key_source: KeySource | None = None  # for a tile that holds only a part of a row
    has_media: bool = False

    @classmethod
    def from_inputs(
        cls,
        inputs: Mapping[str, Tensor],
        device: torch.device,
        context_parallel: ContextParallelGroup | None = None,
    ) -> "AttentionMetadata":
        """Describe a collated micro-batch that is still on the host.

        A row begins with each sequence or, if there are `position_ids`, wherever they are 0.
        """
        token_count = inputs["input_ids"].numel()
        if "position_ids" in inputs:
            starts = (inputs["position_ids"].view(-1) == 0).nonzero()[:, 0].tolist()
        else:
            starts = list(range(0, token_count, inputs["input_ids"].shape[1]))
        has_media = bool(inputs.keys() - TEXT_INPUTS)
        cu_seqlens = [*starts, token_count]
        return cls(cu_seqlens, range(token_count), device, context_parallel, has_media=has_media)

    @property
    def row_count(self) -> int:
        return len(self.cu_seqlens) - 1

    @property
    def token_count(self) -> int:
        return self.cu_seqlens[-1]

    def __getitem__(self, index: tuple[slice, ...]) -> "AttentionMetadata":
        """Allow for families that take a slice of their mask which, in training, is all of it."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise TypeError("it takes a part of its mask")
        return self

    def in_chunks(self, size: int) -> "AttentionMetadata":
        """Return the metadata for chunked attention, which takes each chunk of a row for a row."""
        starts: list[int] = []
        for row_start, row_stop in pairwise(self.cu_seqlens):
            starts.extend(range(row_start, row_stop, size))
        return replace(self, cu_seqlens=[*starts, self.token_count])

    @cached_property
    def keys(self) -> range:
        """The tokens that some of the queries attend to."""
        first_row = bisect_right(self.cu_seqlens, self.queries.start) - 1
        start = self.cu_seqlens[first_row]
        if self.window:
            start = max(start, self.queries.start - self.window + 1)
        return range(start, self.queries.stop)

    @cached_property
    def spans(self) -> Spans:
        """The queries and their keys, row by row, as a kernel takes them."""
        first_inside = bisect_right(self.cu_seqlens, self.queries.start)
        first_after = bisect_left(self.cu_seqlens, self.queries.stop)
        row_stops = [*self.cu_seqlens[first_inside:first_after], self.queries.stop]
        query_lengths = _differences([self.queries.start, *row_stops])
        key_lengths = _differences([self.keys.start, *row_stops])
        window = None
        if self.window and self.window < max(key_lengths):
            window = self.window
        return Spans(query_lengths, key_lengths, window, self.device)


def _differences(bounds: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds)]
