"""Tokenizes a few rows of a stream, by the same steps as any others, and without the cache."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from safetune.cluster.topology import tell
from safetune.data.corpus import TokenizedTables
from safetune.data.encode.batch import IndexedRow, TableEncoder
from safetune.data.encode.encoder import Encoder
from safetune.data.encode.tally import Event, Tally
from safetune.data.held_out import Withheld
from safetune.data.sources import Table
from safetune.data.store import StoreWriter, uncached_store
from safetune.data.streaming.buffers import TableRow
from safetune.errors import UserError

# The events that leave a row out, and which the user did not ask for row by row.
LOSSES = (Event.SKIPPED, Event.DROPPED, Event.UNSUPERVISED)


class TokenizedChunk(NamedTuple):
    """Some rows of a stream, tokenized."""

    tokenized: TokenizedTables
    rows: np.ndarray  # those of its store to train on
    left_out: int  # how many more were bad or too long


@dataclass(frozen=True)
class ChunkEncoder:
    """Encodes a stream's rows with the choices that were made for its first ones."""

    encoder: Encoder
    vocab_size: int
    kinds: Collection[str]  # of the layouts that the template was chosen for
    withheld: Withheld
    classes_of: Callable[[list[str]], Sequence[int]]  # the class number of each of some labels
    told: set[Event] = field(default_factory=set)

    def __call__(self, rows: Sequence[TableRow]) -> TokenizedChunk:
        """Return the rows' samples, table by table. A bad row raises, or is counted."""
        tables: dict[str, Table] = {}
        rows_by_table: dict[str, list[IndexedRow]] = {}
        for table, row in rows:
            key = f"{table.source} {table.path}"
            tables[key] = table
            rows_by_table.setdefault(key, []).append(IndexedRow(row.number, row))
        batches = list(zip(tables.values(), rows_by_table.values(), strict=True))

        tally = Tally()
        store = uncached_store(partial(self._write, batches, tally))
        self._tell_new_losses(tally)
        classes = self.classes_of(store.labels)
        is_trained_on = (store.rows["length"] > 0) & ~self.withheld.covers(store.rows)
        return TokenizedChunk(
            tokenized=TokenizedTables(store, list(tables.values()), self.encoder, classes),
            rows=np.flatnonzero(is_trained_on),
            left_out=sum(tally.events[event] for event in LOSSES),
        )

    def _write(
        self, batches: list[tuple[Table, list[IndexedRow]]], tally: Tally, writer: StoreWriter
    ) -> list[str]:
        group_by = self.encoder.data.group_by
        for table_index, (table, rows) in enumerate(batches):
            if table.layout.kind not in self.kinds:
                raise UserError(
                    f"{table.path}: has another kind of row than the first files of the stream. "
                    "List it in data.train as a source of its own."
                )
            batch = TableEncoder(table, self.encoder, self.vocab_size, group_by, None)(rows)
            writer.add_all(batch.samples, table_index)
            tally.add(batch.tally)
        return []

    def _tell_new_losses(self, tally: Tally) -> None:
        """Name the first row that is lost in each way. The metrics count them all."""
        for event in LOSSES:
            if tally.events[event] and event not in self.told:
                self.told.add(event)
                what = event.value.format(max_length=self.encoder.encoding.max_length)
                tell(f"data.train: the stream has {what} (first: {tally.first_origins[event]}).")
