"""Mixes sources by their shares. The order follows from the seed, and is the same on every rank.

The sources take turns at even intervals, and each goes through all its rows before it begins again.
So a run is one endless series of rows, and an epoch is only a length: that of all sources together.
"""

import hashlib
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safetune.data.corpus import Corpus
from safetune.data.sample import Example, Sample
from safetune.recipe.schema import Recipe

SHUFFLE_STREAM = 4  # keeps these draws apart from the others that `train.seed` decides
TIME_DECIMALS = 4
ROWS_AT_ONCE = 2**16  # that are shuffled or packed in one go


class Turns(NamedTuple):
    """Which row stands at each of some places in a mixture. Both arrays have the shape [places]."""

    sources: np.ndarray
    ordinals: np.ndarray  # how many rows that source has given before


def turns(shares: Sequence[float], start: int, stop: int) -> Turns:
    """Return the turns at the places from `start` up to `stop`, for shares that add up to 1.

    A source's k-th row is due at the time (k + 1/2) / share, and rows go in the order in which they
    are due. Any stretch of rows then has each source's share, give or take a row or two.
    """
    # A row's place differs from its time by less than the number of sources.
    earliest = start - len(shares)
    latest = stop + len(shares)
    times = []
    sources = []
    ordinals = []
    rows_before = 0
    for source, share in enumerate(shares):
        first = max(math.floor(earliest * share) - 1, 0)
        candidates = np.arange(first, math.ceil(latest * share) + 1)
        times.append((candidates + 0.5) / share)
        sources.append(np.full(len(candidates), source))
        ordinals.append(candidates)
        rows_before += first
    # Rounding makes equal times equal as floats too, so that the earlier source always goes first.
    order = np.argsort(np.concatenate(times).round(TIME_DECIMALS), kind="stable")
    wanted = order[start - rows_before : stop - rows_before]
    return Turns(np.concatenate(sources)[wanted], np.concatenate(ordinals)[wanted])


class MixedCorpus(Corpus):
    """Training rows that are mixed by share. As a sequence, it is the run's first epoch.

    Packs are filled with the rows as they come, since sorting those would undo the shares.
    """

    def __init__(self, rows: Corpus, recipe: Recipe, capacity: int | None) -> None:
        """The `rows` go in packs of `capacity` tokens, unless that is None."""
        super().__init__(rows.tokenized, rows.store_rows)
        self._shares = recipe.data.shares
        self._capacity = capacity
        seed = recipe.train.seed if recipe.data.shuffle else None
        sources = self.sources()
        self._passes = [
            _Passes(np.flatnonzero(sources == source), source, seed)
            for source in range(len(self._shares))
        ]
        self._pack_starts = array("q", [0])  # the place of each pack's first row, so far

        self.lengths = self.row_lengths[self._rows_at(0, len(rows))]
        if capacity:
            while self._pack_starts[-1] < len(rows):
                self._find_more_packs()
            starts = np.array(self._pack_starts)
            self.lengths = np.add.reduceat(self.lengths, starts[starts < len(rows)])

    def __getitem__(self, index: int) -> Example | Sample:
        index = range(len(self))[index]
        return self.items(index, index + 1)[0]

    @property
    def longest(self) -> int:
        return self._capacity or int(self.row_lengths.max())

    def items(self, start: int, stop: int) -> list[Example | Sample]:
        """Return the run's rows, or its packs, from `start` up to `stop`, in any epoch."""
        if not self._capacity:
            return [
                self.tokenized.sample(row) for row in self.store_rows[self._rows_at(start, stop)]
            ]
        while len(self._pack_starts) <= stop:
            self._find_more_packs()
        packs: list[Example | Sample] = []
        for pack in range(start, stop):
            rows = self._rows_at(self._pack_starts[pack], self._pack_starts[pack + 1])
            packs.append(self.tokenized.pack(self.store_rows[rows]))
        return packs

    def content_hash(self) -> bytes:
        # Not of `lengths`, which depend on `train.seed`.
        digest = hashlib.sha256(self._column("content").tobytes() + self.sources().tobytes())
        digest.update(repr([self._shares, self._capacity]).encode())
        return digest.digest()

    def _rows_at(self, start: int, stop: int) -> np.ndarray:
        """Return the rows at these places of the run, as indices into this corpus's rows."""
        sources, ordinals = turns(self._shares, start, stop)
        rows = np.empty(stop - start, np.int64)
        for source, passes in enumerate(self._passes):
            is_its_turn = sources == source
            rows[is_its_turn] = passes.rows_at(ordinals[is_its_turn])
        return rows

    def _find_more_packs(self) -> None:
        """Extend `_pack_starts`. A pack ends where the next row would not fit."""
        assert self._capacity
        first = self._pack_starts[-1]
        count = ROWS_AT_ONCE + self._capacity  # more than one pack can hold
        room = self._capacity
        lengths = self.row_lengths[self._rows_at(first, first + count)]
        for place, length in enumerate(lengths.tolist(), first):
            if length > room:
                self._pack_starts.append(place)
                room = self._capacity
            room -= length


class _Passes:
    """One source's rows, pass after pass. With a seed, each pass has an order of its own."""

    def __init__(self, rows: np.ndarray, source: int, seed: int | None) -> None:
        self._rows = rows
        self._source = source
        self._seed = seed
        # A small source has many passes, which are shuffled a block of them at a time.
        self._passes_per_block = math.ceil(ROWS_AT_ONCE / len(rows))
        self._block_number = -1
        self._block = rows

    def rows_at(self, ordinals: np.ndarray) -> np.ndarray:
        """Return the row that the source gives at each of these turns of its own."""
        if self._seed is None:
            return self._rows[ordinals % len(self._rows)]
        numbers, places = np.divmod(ordinals, self._passes_per_block * len(self._rows))
        rows = np.empty_like(ordinals)
        for number in np.unique(numbers).tolist():
            is_in_block = numbers == number
            rows[is_in_block] = self._shuffled_block(number, self._seed)[places[is_in_block]]
        return rows

    def _shuffled_block(self, number: int, seed: int) -> np.ndarray:
        if number != self._block_number:
            # NumPy promises never to change RandomState's stream, and a resumed run depends on it.
            random = np.random.RandomState([seed, SHUFFLE_STREAM, self._source, number])
            keys = random.random_sample((self._passes_per_block, len(self._rows)))
            self._block = self._rows[keys.argsort(axis=1, kind="stable").ravel()]
            self._block_number = number
        return self._block
