"""A route is one token's way through one expert. Sorted by expert, routes are cut into tiles of one size.

So the size of every activation is the same whichever experts the router picks, and a long row does not dequantize
each expert again for each tile.
"""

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
    """What one grouped product takes."""

    experts: slice
    rows: slice  # within the tile
    offsets: torch.Tensor  # where each expert's rows end, within these


@dataclass(frozen=True)
class RouteTile:
    routes: torch.Tensor  # places in the flattened [tokens, k]
    tokens: torch.Tensor
    experts: torch.Tensor  # of each route
    whole: Group
    parts: list[Group]  # the same, a few experts at a time


def route_tiles(
    chosen: torch.Tensor, experts: int, most_rows: int, at_once: int
) -> Iterator[RouteTile]:
    """From the router's choice, [tokens, k]."""
    by_expert, routes = chosen.reshape(-1).sort(stable=True)
    count, tokens = -(-len(routes) // most_rows), routes // chosen.shape[-1]
    edges = [len(routes) * index // count for index in range(count + 1)]
    # Packed experts are dequantized a few at a time, so the host must know which have rows. Dense ones go together.
    ends = expert_ends(by_expert, experts, edges[1], at_once) if at_once < experts else None
    for start, stop in equal_rounds(pairwise(edges), TILES_IN_A_PLAN):
        if ends is None:
            offsets = _ends_on_device(by_expert[start:stop], experts)
            whole = Group(slice(0, experts), slice(0, stop - start), offsets)
            parts = [whole]
        else:
            own = [min(max(end, start), stop) - start for end in ends]
            whole, *parts = _groups(own, at_once, chosen.device)
        yield RouteTile(routes[start:stop], tokens[start:stop], by_expert[start:stop], whole, parts)


def _groups(ends: list[int], at_once: int, device: torch.device) -> list[Group]:
    """All of a tile's experts that have rows, and then the same `at_once` at a time."""
    spans = [*_spans(ends, len(ends)), *_spans(ends, at_once)]
    firsts = [ends[span.start - 1] if span.start else 0 for span in spans]
    flat = [end - first for span, first in zip(spans, firsts, strict=True) for end in ends[span]]
    offsets = to_device(torch.tensor(flat, dtype=torch.int32), device).split(
        [len(ends[span]) for span in spans]
    )
    return [
        Group(span, slice(first, ends[span.stop - 1]), each)
        for span, first, each in zip(spans, firsts, offsets, strict=True)
    ]


def _ends_on_device(by_expert: torch.Tensor, experts: int) -> torch.Tensor:
    every = torch.arange(experts, device=by_expert.device)
    return torch.searchsorted(by_expert, every, right=True, out_int32=True)


def expert_ends(by_expert: torch.Tensor, experts: int, tile_rows: int, at_once: int) -> list[int]:
    """Where each expert's routes end. This is the one time in a pass that the host waits for a layer's router."""
    if current_rehearsal() is not None:  # its router has no real values
        return worst_ends(by_expert, experts, tile_rows, at_once)
    return _ends_on_device(by_expert, experts).tolist()


def worst_ends(by_expert: torch.Tensor, experts: int, tile_rows: int, at_once: int) -> list[int]:
    """For a rehearsal: one group fills a tile, which takes the most memory, and no expert idles, the most time."""
    routes, others = len(by_expert), experts - at_once
    first = max(min(tile_rows - bool(others), routes - others), 0)
    ends = [first * (index + 1) // at_once for index in range(at_once)]
    ends += [first + (routes - first) * (index + 1) // others for index in range(others)]
    return [*ends[:-1], routes]


def _spans(ends: list[int], most: int) -> Iterator[slice]:
    """Of at most so many experts, each from one that has rows to one that has."""
    done = 0
    while done < ends[-1]:
        first = bisect_right(ends, done)
        done = ends[min(first + most, len(ends)) - 1]
        yield slice(first, ends.index(done) + 1)
