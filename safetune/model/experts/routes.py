"""Sorts a layer's routes by expert, and cuts them into tiles of a bounded size.

A *route* is one token's way through one expert. With tiles, no activation outgrows its limit,
whichever experts the router picks. Because they are sorted, a long row does not dequantize every
expert again for each tile.

A `GroupedTile` is for torch's grouped product, which takes any number of rows for each expert. Most
GPUs have no kernel for that. They take a `PaddedTile`, in batched products.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F

from safetune.cluster.device import to_device
from safetune.cluster.rehearsal import current_rehearsal, equal_rounds
from safetune.model.experts.buckets import Bucket, BucketLimits, fill_buckets, rehearsed_buckets

TILES_IN_A_PLAN = 8  # grouped tiles differ in how many experts they meet, so a plan runs several


class SortedRoutes:
    """The router's choice of [tokens, k], in the order of the experts."""

    def __init__(
        self, chosen: torch.Tensor, expert_count: int, known_ends: list[int] | None = None
    ) -> None:
        # Both are [routes]. The second has their places in the flattened choice.
        self.experts, self.routes = chosen.reshape(-1).sort(stable=True)
        self.tokens = self.routes // chosen.shape[-1]
        self.expert_count = expert_count
        self.known_ends = known_ends

    def __len__(self) -> int:
        return len(self.routes)

    def ends_on_device(self, rows: slice) -> torch.Tensor:
        """Return [experts] in int32: where each expert's routes end among these."""
        all_experts = torch.arange(self.expert_count, device=self.experts.device)
        return torch.searchsorted(self.experts[rows], all_experts, right=True, out_int32=True)

    def ends_on_host(self) -> list[int]:
        """Return those ends for all routes. This is the host's one wait for a layer in a pass."""
        if self.known_ends is None:
            self.known_ends = self.ends_on_device(slice(None)).tolist()
        return self.known_ends


@dataclass(frozen=True)
class RouteTile:
    """Some routes, with those of an expert together. Each is a row of the tile's activations."""

    routes: torch.Tensor  # [rows]: places in the router's flattened [tokens, k]
    tokens: torch.Tensor  # [rows]: each route's token
    experts: torch.Tensor  # [rows]: each route's expert


@dataclass(frozen=True)
class PaddedTile(RouteTile):
    """A bucket's routes, as [experts × capacity] rows.

    A row of padding repeats a token of its own expert, so it overflows only if a real row does. Its
    route is the one after the last, whose weight must be zero.
    """

    bucket: Bucket
    bucket_experts: torch.Tensor  # [experts]: `bucket.experts`, on the device


def padded_tiles(routes: SortedRoutes, limits: BucketLimits) -> Iterator[PaddedTile]:
    """Yield a tile for each bucket of experts. Idle experts are in none."""
    if current_rehearsal() is None:
        loads = np.diff(routes.ends_on_host(), prepend=0)
        buckets = fill_buckets(loads.tolist(), limits)
    else:  # its router has no real values
        buckets = rehearsed_buckets(len(routes), routes.expert_count, limits)

    # What the tiles need goes to the device in one copy.
    places, is_padding = _places_of_rows(buckets)
    route_places = np.where(is_padding, len(routes), places)
    all_experts = np.concatenate([bucket.experts for bucket in buckets])
    on_host = torch.cat([torch.from_numpy(part) for part in (places, route_places, all_experts)])
    on_device = to_device(on_host, routes.routes.device)
    sources, route_sources, bucket_experts = on_device.split(
        [len(places), len(places), len(all_experts)]
    )

    row_counts = [bucket.rows for bucket in buckets]
    routes_then_padding = F.pad(routes.routes, (0, 1), value=len(routes))
    tiles = map(
        PaddedTile,
        routes_then_padding[route_sources].split(row_counts),
        routes.tokens[sources].split(row_counts),
        routes.experts[sources].split(row_counts),
        buckets,
        bucket_experts.split([len(bucket.shares) for bucket in buckets]),
    )
    yield from equal_rounds(tiles)


def _places_of_rows(buckets: Sequence[Bucket]) -> tuple[np.ndarray, np.ndarray]:
    """Return, for all rows, the sorted route that each reads, and whether it is padding."""
    places = []
    is_padding = []
    for bucket in buckets:
        sizes = np.array([share.routes for share in bucket.shares])[:, None]
        starts = np.array([share.start for share in bucket.shares])[:, None]
        rows = np.arange(bucket.capacity)
        places.append((starts + rows % sizes).ravel())
        is_padding.append((rows >= sizes).ravel())
    return np.concatenate(places), np.concatenate(is_padding)


@dataclass(frozen=True)
class ExpertGroup:
    """Neighbouring experts and their rows in a tile, which one grouped product takes."""

    experts: slice
    rows: slice
    offsets: torch.Tensor  # [experts]: where each expert's rows end, counted within `rows`


@dataclass(frozen=True)
class GroupedTile(RouteTile):
    """Neighbours among the sorted routes, with no padding."""

    whole: ExpertGroup  # all the rows
    parts: list[
        ExpertGroup
    ]  # the same rows, with as many experts in each as are dequantized at once


def grouped_tiles(
    routes: SortedRoutes, max_rows: int, experts_at_once: int | None
) -> Iterator[GroupedTile]:
    """Yield equal tiles of at most `max_rows` routes. Dense experts have no `experts_at_once`."""
    expert_count = routes.expert_count
    tile_count = math.ceil(len(routes) / max_rows)
    boundaries = [len(routes) * index // tile_count for index in range(tile_count + 1)]

    # Quantized experts are dequantized a few at a time, so the host must know which have rows.
    # Dense ones all go into one product, and the host need not wait.
    if experts_at_once is None:
        ends = []
    elif current_rehearsal() is None:
        ends = routes.ends_on_host()
    else:
        ends = worst_ends(len(routes), expert_count, boundaries[1], experts_at_once)

    for start, stop in equal_rounds(pairwise(boundaries), TILES_IN_A_PLAN):
        rows = slice(start, stop)
        if experts_at_once is None:
            offsets = routes.ends_on_device(rows)
            whole = ExpertGroup(slice(0, expert_count), slice(0, stop - start), offsets)
            parts = [whole]
        else:
            ends_in_tile = [min(max(end, start), stop) - start for end in ends]
            whole, *parts = _groups(ends_in_tile, experts_at_once, routes.routes.device)
        yield GroupedTile(
            routes.routes[rows], routes.tokens[rows], routes.experts[rows], whole, parts
        )


def worst_ends(
    route_count: int, expert_count: int, tile_rows: int, experts_at_once: int
) -> list[int]:
    """Return where each expert's routes end under the dearest routing, which a rehearsal assumes.

    The first group of experts fills a tile, which takes the most memory. No expert is idle,
    which takes the most time.
    """
    other_experts = expert_count - experts_at_once
    first_group_rows = tile_rows
    if other_experts:
        first_group_rows -= 1  # so that the tile has a second group, whose results are joined
    first_group_rows = max(min(first_group_rows, route_count - other_experts), 0)
    other_rows = route_count - first_group_rows

    ends = []
    for count in range(1, experts_at_once + 1):
        ends.append(first_group_rows * count // experts_at_once)
    for count in range(1, other_experts + 1):
        ends.append(first_group_rows + other_rows * count // other_experts)
    ends[-1] = route_count
    return ends


def _groups(ends: list[int], experts_at_once: int, device: torch.device) -> list[ExpertGroup]:
    """Return one group of all of a tile's rows, and then groups of `experts_at_once` at most.

    `ends` says where each expert's rows end in the tile.
    """
    starts = [0, *ends]
    spans = [*_expert_spans(ends, len(ends)), *_expert_spans(ends, experts_at_once)]

    # The offsets of all the groups go to the device in one copy.
    all_offsets = []
    for span in spans:
        all_offsets += [end - starts[span.start] for end in ends[span]]
    on_device = to_device(torch.tensor(all_offsets, dtype=torch.int32), device)
    offsets_by_span = on_device.split([span.stop - span.start for span in spans])

    return [
        ExpertGroup(span, slice(starts[span.start], starts[span.stop]), offsets)
        for span, offsets in zip(spans, offsets_by_span, strict=True)
    ]


def _expert_spans(ends: list[int], max_experts: int) -> Iterator[slice]:
    """Cover all rows with spans of at most `max_experts`. No span begins or ends in an idle one."""
    rows_covered = 0
    while rows_covered < ends[-1]:
        first = bisect_right(ends, rows_covered)
        furthest = min(first + max_experts, len(ends)) - 1
        rows_covered = ends[furthest]
        last = ends.index(rows_covered)
        yield slice(first, last + 1)
