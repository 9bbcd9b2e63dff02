"""Puts experts of similar load into buckets, each of which one batched product takes.

A batched product gives all its experts the same number of rows, so a bucket pads them to the load
of its busiest. The number of buckets follows from a layer's sizes. Only which experts go together
follows from the routing, and is chosen here so that the padding is least.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MIN_BUCKETS = 6  # with fewer, padding costs more than their launches would
ROOM_FOR_PADDING = 1.25  # the rows that buckets are counted for, for each route


class Share(NamedTuple):
    """Neighbouring routes of one expert. A busy expert has several shares."""

    routes: int
    expert: int
    start: int  # among the layer's routes, when those are sorted by expert


@dataclass(frozen=True)
class Bucket:
    """Shares that are all padded to `capacity` rows."""

    shares: Sequence[Share]
    capacity: int

    @property
    def experts(self) -> list[int]:
        return [share.expert for share in self.shares]

    @property
    def rows(self) -> int:
        return len(self.shares) * self.capacity


@dataclass(frozen=True)
class BucketLimits:
    """What bounds a bucket's memory, and how many buckets a pass is to have."""

    experts: int
    rows: int  # with padding; a multiple of `experts`, so that one bucket can reach both limits
    count: int  # a pass has more only if its routes do not fit so many


def bucket_limits(
    route_count: int, expert_count: int, max_rows: int, max_experts: int, *, decoding: bool
) -> BucketLimits:
    """Return the limits for a pass, within a tile's `max_rows` and a buffer's `max_experts`."""
    if decoding:  # its few rows cost nothing beside the launches
        count = 1
        rows = min(max_rows, route_count)
    else:
        # At worst the busy experts fill buckets with their rows, and the others with their weights.
        for_rows = math.ceil(ROOM_FOR_PADDING * route_count / max_rows)
        for_weights = math.ceil(expert_count / max_experts)
        count = max(MIN_BUCKETS, min(for_rows + for_weights, expert_count))
        rows = min(max_rows, math.ceil(route_count / 2))
    experts = min(max_experts, rows)
    return BucketLimits(experts, rows - rows % experts, min(count, route_count))


def fill_buckets(loads: Sequence[int], limits: BucketLimits) -> list[Bucket]:
    """Return buckets that hold each route once. `loads` is each expert's number of routes."""
    shares = _shares(loads, limits)
    sizes = np.array([share.routes for share in shares])
    buckets = []
    first = 0
    for length in _cheapest_lengths(sizes, limits):
        buckets.append(Bucket(shares[first : first + length], shares[first].routes))
        first += length
    return buckets


def _shares(loads: Sequence[int], limits: BucketLimits) -> list[Share]:
    """Cut the loads into shares that fit a bucket, at least one for each, the largest first."""
    shares = []
    start = 0
    for expert, load in enumerate(loads):
        shares += _split(Share(load, expert, start), math.ceil(load / limits.rows))
        start += load
    shares.sort(reverse=True)
    while len(shares) < limits.count:
        shares = sorted(_split(shares[0], 2) + shares[1:], reverse=True)
    return shares


def _split(share: Share, parts: int) -> list[Share]:
    if parts == 1:
        return [share]
    pieces = []
    for part in range(parts):
        start = share.routes * part // parts
        stop = share.routes * (part + 1) // parts
        pieces.append(Share(stop - start, share.expert, share.start + start))
    return pieces


def _cheapest_lengths(sizes: np.ndarray, limits: BucketLimits) -> list[int]:
    """Cut the descending `sizes` into the buckets with the fewest rows. Returns their lengths.

    This is dynamic programming. After round n, `total_rows[i]` is the fewest rows with which n
    buckets hold the shares from i on, and `first_lengths[n - 1][i]` is the length of their first.
    """
    share_count = len(sizes)
    lengths = np.arange(1, limits.experts + 1)
    stops = np.arange(share_count)[:, None] + lengths  # [first share, length]
    rows = sizes[:, None] * lengths
    rows = np.where(rows <= limits.rows, rows, np.inf)

    total_rows = np.full(share_count + limits.experts, np.inf)
    total_rows[share_count] = 0
    first_lengths: list[np.ndarray] = []
    while len(first_lengths) < limits.count or np.isinf(total_rows[0]):
        candidates = rows + total_rows[stops]
        first_lengths.append(lengths[candidates.argmin(1)])
        total_rows[:share_count] = candidates.min(1)
        total_rows[share_count] = np.inf  # no bucket is empty

    chosen = []
    first = 0
    for length_by_first in reversed(first_lengths):
        chosen.append(int(length_by_first[first]))
        first += chosen[-1]
    return chosen


def rehearsed_buckets(route_count: int, expert_count: int, limits: BucketLimits) -> list[Bucket]:
    """Return buckets with the memory of the worst routing, and the work of a usual one.

    The usual loads rise evenly from the idlest expert to the busiest. The second bucket reaches
    both limits, beside what the first has left behind. The others share the remaining work.
    """
    ends = route_count * np.arange(expert_count + 1) ** 2 // expert_count**2
    usual = fill_buckets(np.diff(ends).tolist(), limits)

    def bucket_of(share_count: int, capacity: int) -> Bucket:
        return Bucket([Share(capacity, expert, 0) for expert in range(share_count)], capacity)

    fullest = bucket_of(limits.experts, limits.rows // limits.experts)
    other_count = len(usual) - 1
    if not other_count:
        return [fullest]
    other_shares = sum(len(bucket.shares) for bucket in usual) - limits.experts
    other_rows = sum(bucket.rows for bucket in usual) - limits.rows
    share_count = min(max(round(other_shares / other_count), 1), limits.experts)
    rows = min(other_rows // other_count, limits.rows)
    other = bucket_of(share_count, max(rows // share_count, 1))
    return [other, fullest] + [other] * (other_count - 1)
