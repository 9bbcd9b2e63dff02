"""Which rows go where: held-out fractions, source weights and packs. Seeded, and the same on every rank."""

import bisect
from collections import defaultdict

import numpy as np

from safetune.errors import UserError

# A prompt is too common to hold out if its rows are more than a few, and overshoot the fraction by both of these.
FEW_ROWS = 4
OVERSHOOT_FACTOR = 2
OVERSHOOT_SHARE = 0.05


def number_in_order(values: np.ndarray) -> np.ndarray:
    """Numbers the distinct values from 0, in the order they first appear."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def hold_out(
    groups: np.ndarray, fractions: dict[str, float], seed: int, file_rows: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """The rows for each key of `fractions`, and the rest for `train`. Each gets whole groups.

    A value above 1 is a number of rows. Where the groups are prompts, `file_rows` numbers the row of a file that each
    sample came from, and prompts with far more rows than a fraction asks for stay in `train`.
    """
    fractions = fractions | {
        key: count / len(groups) for key, count in fractions.items() if count > 1
    }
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
    if file_rows is not None:
        left = left[~_too_common(groups, file_rows, min(fractions.values()))[left]]
    spare = int(len(left) == len(sizes))  # `train` needs a group, unless it has the common ones
    if len(left) < len(fractions) or sizes[left].sum() < sum(fractions.values()) * len(groups) / 2:
        raise UserError(
            f"{keys}: rows that ask the same are held out together, and data.train has {len(sizes):,} prompts, most "
            "of its rows in ones too common for so small a part. To measure on prompts that are also trained on, set "
            "data.group_by to a column that tells their rows apart, such as the answer's. Or name a separate file."
        )
    rows = {}
    for done, (key, fraction) in enumerate(fractions.items()):
        distance = np.abs(np.cumsum(sizes[left]) - fraction * len(groups))
        later_parts = len(fractions) - done - 1
        count = min(int(distance.argmin()) + 1, len(left) - later_parts - spare)
        rows[key], left = np.flatnonzero(np.isin(groups, left[:count])), left[count:]
    held_out = np.concatenate(list(rows.values()))
    return rows | {"train": np.setdiff1d(np.arange(len(groups)), held_out)}


def _too_common(groups: np.ndarray, file_rows: np.ndarray, fraction: float) -> np.ndarray:
    """For each group. The pieces of a long text count as one row."""
    _, first_pieces = np.unique(file_rows, return_index=True)
    share = max(OVERSHOOT_FACTOR * fraction, fraction + OVERSHOOT_SHARE)
    return np.bincount(groups[first_pieces]) > max(FEW_ROWS, share * len(first_pieces))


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
    return np.argsort(pack_of, kind="stable"), np.concatenate(
        [[0], np.cumsum(np.bincount(pack_of))]
    )
