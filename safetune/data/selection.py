"""Which rows go where: held-out fractions, source weights and packs. Seeded, and the same on every rank."""

import bisect
from collections import defaultdict

import numpy as np

from safetune.errors import UserError


def number_in_order(values: np.ndarray) -> np.ndarray:
    """Numbers the distinct values from 0, in the order they first appear."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def hold_out(groups: np.ndarray, fractions: dict[str, float], seed: int) -> dict[str, np.ndarray]:
    """The rows for each key of `fractions`, and the rest for `train`. Each gets whole groups.

    A value above 1 is a number of rows.
    """
    fractions = fractions | {key: count / len(groups) for key, count in fractions.items() if count > 1}
    groups = number_in_order(groups)
    sizes = np.bincount(groups)
    keys = " and ".join(f"data.{key}" for key in fractions)
    if sum(fractions.values()) >= 1:
        raise UserError(f"{keys}: together they hold out every row. Lower them.")
    if len(sizes) <= len(fractions):
        cure = "Add data, change data.group_by, or name a separate file."
        raise UserError(
            f"{keys}: data.train has only {len(sizes)} row(s), prompt(s) or group(s), too few to hold any out. {cure}"
        )
    left = np.random.default_rng([seed, 0]).permutation(len(sizes))
    rows = {}
    for done, (key, fraction) in enumerate(fractions.items()):
        distance = np.abs(np.cumsum(sizes[left]) - fraction * len(groups))
        count = min(int(distance.argmin()) + 1, len(left) - (len(fractions) - done))
        rows[key], left = np.flatnonzero(np.isin(groups, left[:count])), left[count:]
    return rows | {"train": np.flatnonzero(np.isin(groups, left))}


def weigh(rows: np.ndarray, sources: np.ndarray, weights: list[float], seed: int) -> np.ndarray:
    """Each source whole as often as its weight says, then a sample for the fraction that is left."""
    parts = []
    for source, weight in enumerate(weights):
        own = rows[sources == source]
        if len(own):
            repeats, rest = divmod(max(1, round(weight * len(own))), len(own))
            sample = np.random.default_rng([seed, 1, source]).choice(own, rest, replace=False)
            parts += [np.tile(own, repeats), np.sort(sample)]
    return np.concatenate(parts)


def pack(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Best fit, longest first. Pack i is `order[bounds[i]:bounds[i + 1]]`; packs follow their first rows."""
    pack_of = np.empty(len(lengths), np.int64)
    with_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # sorted: the keys of `with_room` that have a pack
    packs = 0
    longest_first = np.argsort(-lengths, kind="stable")
    for row, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            chosen, room, packs = packs, capacity, packs + 1
        else:
            room = rooms[at]
            chosen = with_room[room].pop()
            if not with_room[room]:
                del rooms[at]
        pack_of[row] = chosen
        if not with_room[room - length]:
            bisect.insort(rooms, room - length)
        with_room[room - length].append(chosen)
    pack_of = number_in_order(pack_of)
    return np.argsort(pack_of, kind="stable"), np.concatenate([[0], np.cumsum(np.bincount(pack_of))])
