"""Reads a streamed source a buffer of rows at a time, from any place at which a buffer began."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash

from safetune.data.readers.bookmarks import START, Bookmark
from safetune.data.rows import Row
from safetune.data.sources import Shard, Table
from safetune.data.splits import held_out_sizes
from safetune.errors import UserError
from safetune.recipe.data import DataSection, as_sources

# So many rows of each source are tokenized before the run: more, if some are to be held out.
FIRST_ROWS_CHECKED = 1_000
FIRST_ROWS_SPLIT = 10_000
SHARD_STREAM = 5  # keeps these draws apart from the others that `train.seed` decides


class TableRow(NamedTuple):
    """A row, and the table that it is from."""

    table: Table
    row: Row


class BufferStart(NamedTuple):
    """Where in a source a buffer begins."""

    passes: int = 0  # that were made through the whole source before
    shards: int = 0  # that were read in this pass before
    bookmark: Bookmark = START


class BufferReader:
    """Gives a source's rows pass after pass. With a `seed`, each pass shuffles the shards.

    Attributes:
        start: Where the next buffer begins.
    """

    def __init__(self, shards: Sequence[Shard], seed: list[int] | None, start: BufferStart) -> None:
        self.start = start
        self._shards = shards
        self._seed = seed
        self._rows = self._rest_of_pass()
        self._ahead: list[tuple[int, TableRow]] = []  # the next buffer's first row, once it is read

    def read(self, size: int) -> list[TableRow]:
        """Return the next `size` rows, or fewer where a pass ends."""
        rows = self._ahead + list(itertools.islice(self._rows, size + 1 - len(self._ahead)))
        self._ahead = rows[size:]
        if self._ahead:
            self.start = self._start_at(*self._ahead[0])
        else:
            self.start = BufferStart(passes=self.start.passes + 1)
            self._rows = self._rest_of_pass()
        return [row for _, row in rows[:size]]

    def _rest_of_pass(self) -> Iterator[tuple[int, TableRow]]:
        """Yield the rows from `start` on, each with the number of shards before its own."""
        passes, first_shard, bookmark = self.start
        order = np.arange(len(self._shards))
        if self._seed is not None:
            np.random.RandomState([*self._seed, SHARD_STREAM, passes]).shuffle(order)
        for shards_before in range(first_shard, len(order)):
            table = self._shards[order[shards_before]].open()
            if table is not None:
                assert table.reader
                for row in table.reader.read(bookmark):
                    yield shards_before, TableRow(table, row)
            bookmark = START

    def _start_at(self, shards_before: int, first: TableRow) -> BufferStart:
        earlier = START
        if shards_before == self.start.shards:
            earlier = self.start.bookmark
        assert first.table.reader
        bookmark = first.table.reader.bookmark(first.row, earlier)
        return BufferStart(self.start.passes, shards_before, bookmark)


def first_tables(shards_by_source: list[list[Shard]], data: DataSection) -> list[Table]:
    """Return tables of each source's first rows, which stand for the stream until it is read."""
    row_count = FIRST_ROWS_CHECKED
    sizes = held_out_sizes(data).values()
    if sizes:
        row_count = max(FIRST_ROWS_SPLIT, 2 * int(sum(sizes)))
    tables = []
    for source, shards in zip(as_sources(data.train), shards_by_source, strict=True):
        of_source = _first_tables_of(shards, row_count)
        if not of_source:
            raise UserError(f"data.train: {source.path} has no rows. Name data that has some.")
        tables += of_source
    if not tables:
        raise UserError("data.train: the list is empty. Name a file, folder, glob or hub id.")
    return tables


def _first_tables_of(shards: Sequence[Shard], row_count: int) -> list[Table]:
    tables = []
    for shard in shards:
        table = shard.open()
        if table is None:
            continue
        rows = list(itertools.islice(table.read(), row_count))
        tables.append(replace(table.cut_to(len(rows)), version=digest_of(rows)))
        row_count -= len(rows)
        if row_count == 0:
            break
    return tables


def digest_of(rows: Iterable[Row]) -> str:
    """Return a hash of what the rows say, and of their numbers."""
    digest = xxhash.xxh3_128()
    for row in rows:
        digest.update(repr(row).encode())
    return digest.hexdigest()
