"""Repeats rows by their source's weight, and packs them. Every rank gets the same result."""

import bisect
from collections import defaultdict

import numpy as np


def number_in_order(values: np.ndarray) -> np.ndarray:
    """Replace each value by a number from 0, given in the order in which values first appear."""
    _, first_places, inverse = np.unique(values, return_index=True, return_inverse=True)
    rank_of_value = np.argsort(np.argsort(first_places))
    return rank_of_value[inverse]


def apply_weights(
    rows: np.ndarray, sources: np.ndarray, weights: list[float], seed: int
) -> np.ndarray:
    """Return `rows` with each as often as the weight of its source says.

    `sources` has each row's place in `weights`. A weight of 2.5 gives all of a source's rows twice,
    and then a seeded half of them.
    """
    parts = []
    for source, weight in enumerate(weights):
        source_rows = rows[sources == source]
        if len(source_rows) == 0:
            continue
        wanted = max(1, round(weight * len(source_rows)))
        repeats, remainder = divmod(wanted, len(source_rows))
        generator = np.random.default_rng([seed, 1, source])
        sample = generator.choice(source_rows, remainder, replace=False)
        parts += [np.tile(source_rows, repeats), np.sort(sample)]
    return np.concatenate(parts)


def pack(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Put rows into packs of at most `capacity` tokens, by best fit from the longest down.

    Return `order` and `bounds`: pack i has the rows `order[bounds[i]:bounds[i + 1]]`. Packs are in
    the order of their first rows.
    """
    pack_of_row = np.empty(len(lengths), np.int64)
    packs_by_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # sorted: the numbers of free tokens that some pack has
    pack_count = 0
    longest_first = np.argsort(-lengths, kind="stable")
    for row, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
        best_fit = bisect.bisect_left(rooms, length)
        if best_fit == len(rooms):
            room = capacity
            chosen = pack_count
            pack_count += 1
        else:
            room = rooms[best_fit]
            chosen = packs_by_room[room].pop()
            if not packs_by_room[room]:
                del rooms[best_fit]
        pack_of_row[row] = chosen
        room_left = room - length
        if not packs_by_room[room_left]:
            bisect.insort(rooms, room_left)
        packs_by_room[room_left].append(chosen)

    pack_of_row = number_in_order(pack_of_row)
    order = np.argsort(pack_of_row, kind="stable")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(pack_of_row))])
    return order, bounds
