"""Which sequences a step trains on, and which rank takes which. The first never depends on the second."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from safetune.data.corpus import Corpus
from safetune.recipe.schema import Recipe


def steps_per_epoch(recipe: Recipe, count: int) -> int:
    return -(-count // recipe.train.global_batch)


def total_steps(recipe: Recipe, count: int) -> int:
    if rounds := recipe.federated:
        return rounds.rounds * (rounds.per_round or rounds.clients) * rounds.local_steps
    return recipe.train.steps or math.ceil(recipe.train.epochs * steps_per_epoch(recipe, count))


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState, because NumPy promises never to change its stream, and a resumed run depends on it.
    return np.random.RandomState([seed, epoch]).permutation(count)


def global_batch(recipe: Recipe, count: int, step: int) -> list[int]:
    """The indices that a step, counted from 1, trains on. An epoch's last batch may be smaller."""
    epoch, place = divmod(step - 1, steps_per_epoch(recipe, count))
    order = _shuffled(count, recipe.train.seed, epoch) if recipe.data.shuffle else range(count)
    return [
        int(index)
        for index in order[place * recipe.train.global_batch :][: recipe.train.global_batch]
    ]


def in_batches(rows: Sequence | Corpus, size: int) -> Iterator[list]:
    """In order, as an evaluation takes them."""
    return (
        [rows[index] for index in range(len(rows))[start : start + size]]
        for start in range(0, len(rows), size)
    )


Split = list[
    list[list[int]]
]  # [accumulation step][rank] lists indices into a global batch, and may be empty


@dataclass(frozen=True)
class Batching:
    """How a global batch is cut into micro-batches: by `rows`, or if that is None by `tokens`."""

    rows: int | None
    tokens: int = 0  # with padding. One row is always allowed
    joined: bool = False  # rows lie end to end, and are not padded
    row_tile: int | None = (
        None  # a block takes the rows of a larger micro-batch this many tokens at a time
    )
    token_tile: int | None = (
        None  # a block takes this many tokens at a time, be they a part of a row
    )
    context_parallel_size: int = 1  # so many neighbouring ranks get the same micro-batch, and each takes its part of the tokens
    sequences: int = 1  # in each of the job's rows: two in a pair
    apart: bool = False  # a row that overfills a micro-batch goes one sequence at a time. With `rows`, every row does

    def splits_pairs(self, size: int) -> bool:
        return self.apart and (bool(self.rows) or size > self.tokens)

    def at_once(self, longest: int) -> int:
        """The most tokens that a block computes together."""
        return max(
            (self.rows or 1) * longest * (1 if self.apart else self.sequences),
            self.row_tile or self.tokens,
        )

    def for_generation(self) -> "Batching":
        """Rows are padded there and never shared, and their caches stay on the device."""
        return Batching(self.rows, self.row_tile or self.tokens)

    def split(self, lengths: Sequence[int], ranks: int) -> Split:
        """Ranks move in lock step, so those of one accumulation step get like work."""
        order, ranks = (
            sorted(range(len(lengths)), key=lambda index: -lengths[index]),
            ranks // self.context_parallel_size,
        )
        if self.rows:
            steps = max(-(-len(lengths) // (ranks * self.rows)), 1)
            parts = [part.tolist() for part in np.array_split(np.array(order, int), steps * ranks)]
        else:
            parts = (_end_to_end if self.joined else _of_like_length)(
                order, lengths, ranks, self.tokens
            )
        parts += [[] for _ in range(-len(parts) % ranks)]
        steps_of_groups = (parts[start : start + ranks] for start in range(0, len(parts), ranks))
        return [
            [part for part in step for _ in range(self.context_parallel_size)]
            for step in steps_of_groups
        ]

    def worst(self, global_batch: int, ranks: int, longest: int) -> list[list[int]]:
        """The lengths of the rows in each micro-batch that may take the most memory. The first has the most tokens.

        A pair's is the length of each of its sides.
        """
        rows = -(-global_batch * self.context_parallel_size // ranks)
        if self.rows:  # a short last batch may take fewer accumulation steps, and so fuller ones
            return [[longest] * min(self.rows, rows)]
        room = self.tokens // self.sequences
        if (
            room < longest < self.tokens and self.apart
        ):  # a shorter pair, which goes whole, has more tokens at once
            return [[longest], [room]]
        tokens = max(min(room, rows * longest), longest)
        count, rest = divmod(tokens, longest)
        if self.joined or not rest:
            return [[longest] * count + ([rest] if rest else [])]
        return (
            [[tokens // (count + 1)] * (count + 1), [longest] * count]
            if room > longest
            else [[longest]]
        )


def _end_to_end(
    order: list[int], lengths: Sequence[int], ranks: int, tokens: int
) -> list[list[int]]:
    """In as few accumulation steps as hold them. Each row, the longest first, goes where there is least."""

    def spread(steps: int) -> list[tuple[int, int, list[int]]]:
        parts: list[tuple[int, int, list[int]]] = [
            (0, number, []) for number in range(steps * ranks)
        ]
        for index in order:
            size, number, rows = parts[0]
            rows.append(index)
            heapq.heapreplace(parts, (size + lengths[index], number, rows))
        return parts

    def fits(steps: int) -> bool:
        return all(size <= tokens or len(rows) < 2 for size, _, rows in spread(steps))

    steps = 1 + bisect_left(range(1, -(-len(order) // ranks)), True, key=fits)
    return [rows for _, _, rows in sorted(spread(steps), key=lambda part: -part[0])]


def _of_like_length(
    order: list[int], lengths: Sequence[int], ranks: int, tokens: int
) -> list[list[int]]:
    """In as few accumulation steps as hold them, and with the largest micro-batch as small as it then can be."""

    def filled(most: int) -> list[list[int]]:
        parts: list[list[int]] = []
        for index in order:
            if not parts or (len(parts[-1]) + 1) * lengths[parts[-1][0]] > most:
                parts.append([])
            parts[-1].append(index)
        return parts

    count = -(-len(filled(tokens)) // ranks) * ranks
    return filled(
        bisect_left(range(tokens), True, key=lambda most: len(filled(most)) <= count)
    ) or [[]]
