"""Sorts a layer's routes by expert, and cuts them into tiles of one size.

A *route* is one token's way through one expert. With tiles, every activation has the same size
whichever experts the router picks. Because they are sorted, a long row does not dequantize every
expert again for each tile.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch

from safetune.cluster.device import to_device
from safetune.cluster.rehearsal import current_rehearsal, equal_rounds

TILES_IN_A_PLAN = 8  # tiles differ in how many experts they meet, so a plan runs several


@dataclass(frozen=True)
class Group:
    """Neighbouring experts and their rows in a tile, which one grouped product takes."""

    experts: slice
    rows: slice
    offsets: torch.Tensor  # [experts]: where each expert's rows end, counted within `rows`


@dataclass(frozen=True)
class RouteTile:
    """Some routes, in the order of their experts. Each is a row of the tile's activations."""

    routes: torch.Tensor  # [rows]: places in the router's flattened [tokens, k]
    tokens: torch.Tensor  # [rows]: each route's token
    experts: torch.Tensor  # [rows]: each route's expert
    whole: Group  # all the rows
    parts: list[Group]  # the same rows, with as many experts in each as are dequantized at once


def route_tiles(
    chosen: torch.Tensor, expert_count: int, max_rows: int, experts_at_once: int
) -> Iterator[RouteTile]:
    """Yield tiles of at most `max_rows` routes, from the router's choice, [tokens, k]."""
    sorted_experts, routes = chosen.reshape(-1).sort(stable=True)
    tokens = routes // chosen.shape[-1]
    tile_count = math.ceil(len(routes) / max_rows)
    boundaries = [len(routes) * index // tile_count for index in range(tile_count + 1)]

    # Quantized experts are dequantized a few at a time, so the host must know which have rows.
    # Dense ones all go into one product, and the host need not wait.
    ends = None
    if experts_at_once < expert_count:
        ends = _ends_on_host(sorted_experts, expert_count, boundaries[1], experts_at_once)

    for start, stop in equal_rounds(pairwise(boundaries), TILES_IN_A_PLAN):
        rows = slice(start, stop)
        if ends is None:
            offsets = _ends_on_device(sorted_experts[rows], expert_count)
            whole = Group(slice(0, expert_count), slice(0, stop - start), offsets)
            parts = [whole]
        else:
            ends_in_tile = [min(max(end, start), stop) - start for end in ends]
            whole, *parts = _groups(ends_in_tile, experts_at_once, chosen.device)
        yield RouteTile(routes[rows], tokens[rows], sorted_experts[rows], whole, parts)


def _ends_on_device(sorted_experts: torch.Tensor, expert_count: int) -> torch.Tensor:
    """Return [experts] in int32: where each expert's routes end among the sorted ones."""
    all_experts = torch.arange(expert_count, device=sorted_experts.device)
    return torch.searchsorted(sorted_experts, all_experts, right=True, out_int32=True)


def _ends_on_host(
    sorted_experts: torch.Tensor, expert_count: int, tile_rows: int, experts_at_once: int
) -> list[int]:
    """Return those ends as a list. This is the host's one wait for a layer's router in a pass."""
    if current_rehearsal() is not None:  # its router has no real values
        return worst_ends(sorted_experts, expert_count, tile_rows, experts_at_once)
    return _ends_on_device(sorted_experts, expert_count).tolist()


def worst_ends(
    sorted_experts: torch.Tensor, expert_count: int, tile_rows: int, experts_at_once: int
) -> list[int]:
    """Return where each expert's routes end under the dearest routing, which a rehearsal assumes.

    The first group of experts fills a tile, which takes the most memory. No expert is idle,
    which takes the most time.
    """
    route_count = len(sorted_experts)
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


def _groups(ends: list[int], experts_at_once: int, device: torch.device) -> list[Group]:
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
        Group(span, slice(starts[span.start], starts[span.stop]), offsets)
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
