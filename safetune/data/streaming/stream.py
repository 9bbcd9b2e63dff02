"""A run's global batches, from sources that are read as it goes."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safetune.data.corpus import as_one_pack
from safetune.data.mixture import turns
from safetune.data.readers.bookmarks import Bookmark
from safetune.data.sample import Example, Sample
from safetune.data.sources import Shard
from safetune.data.streaming.buffers import BufferReader, BufferStart, TableRow, digest_of
from safetune.data.streaming.chunks import ChunkEncoder, TokenizedChunk
from safetune.errors import UserError
from safetune.recipe.schema import Json, Recipe

CHUNK_ROWS = 128  # that are tokenized at once, so that no step waits for a whole buffer
TURNS_AT_ONCE = 1024
# A checkpoint stores the position of so many batches ago, since a run may read ahead of its step.
BATCHES_REMEMBERED = 4
# These keep the draws apart from the others that `train.seed` decides.
BUFFER_STREAM = 6
CHUNK_STREAM = 7


class SourcePosition(NamedTuple):
    """Where a source stands. Reading one buffer and tokenizing one chunk lead back there."""

    buffer: BufferStart = BufferStart()
    digest: str = ""  # of that buffer's rows, once they have been read
    chunk: int = 0  # in the buffer
    taken: int = 0  # samples of that chunk
    left_out: int = 0  # rows of all earlier chunks


class StreamPosition(NamedTuple):
    """Where a stream stands between two batches."""

    batches: int
    rows: int  # that those batches held. It says whose turn it is
    sources: Sequence[SourcePosition]


class RowStream:
    """The `BatchStream` of a recipe. Its memory is that of one buffer for each source."""

    def __init__(
        self, recipe: Recipe, shards_by_source: list[list[Shard]], encode: ChunkEncoder
    ) -> None:
        self.longest = encode.encoder.encoding.max_length
        self.batch_count = recipe.train.steps or 0
        self._recipe = recipe
        self._encode = encode
        self._shares = recipe.data.shares
        self._shards_by_source = shards_by_source
        if not self._shares:  # all files are then read as one source
            self._shares = [1.0]
            self._shards_by_source = [[shard for shards in shards_by_source for shard in shards]]
        self._beginning = StreamPosition(0, 0, [SourcePosition()] * len(self._shares))
        self._resumed_at = self._beginning
        self._go_to(self._beginning)

    @property
    def left_out(self) -> int:
        return sum(source.left_out for source in self._sources)

    def batch(self, number: int) -> list[Example | Sample]:
        if number <= self._batches:
            known = [self._beginning, self._resumed_at, *self._recent]
            earlier = [position for position in known if position.batches < number]
            self._go_to(max(earlier, key=lambda position: position.batches))
        batch = self._next_batch()
        while self._batches < number:
            batch = self._next_batch()
        return batch

    def position(self) -> Json:
        return self._recent[0]._asdict()

    def resume(self, position: Json) -> None:
        sources = []
        for (passes, shards, bookmark), *in_buffer in position["sources"]:
            buffer = BufferStart(passes, shards, Bookmark(*bookmark))
            sources.append(SourcePosition(buffer, *in_buffer))
        self._resumed_at = StreamPosition(position["batches"], position["rows"], sources)
        self._go_to(self._resumed_at)

    def _go_to(self, position: StreamPosition) -> None:
        self._batches = position.batches
        self._rows = position.rows
        self._turns: deque[int] = deque()
        self._recent = deque([position], maxlen=BATCHES_REMEMBERED)
        self._sources = [
            _Source(self._recipe, index, shards, self._encode, position.sources[index])
            for index, shards in enumerate(self._shards_by_source)
        ]

    def _next_batch(self) -> list[Example | Sample]:
        batch: list[Example | Sample] = []
        for _ in range(self._recipe.train.global_batch):
            if self._recipe.data.packing:
                batch.append(self._next_pack())
            else:
                chunk, row = self._next_row()
                batch.append(chunk.tokenized.sample(row))
        self._batches += 1
        sources = [source.position for source in self._sources]
        self._recent.append(StreamPosition(self._batches, self._rows, sources))
        return batch

    def _next_pack(self) -> Example:
        """Fill a pack with the rows as they come. It ends where the next would not fit."""
        examples = []
        room = self.longest
        while self._whose_turn().next_length() <= room:
            chunk, row = self._next_row()
            examples.append(chunk.tokenized.sequence(row))
            room -= len(examples[-1].input_ids)
        return as_one_pack(examples)

    def _next_row(self) -> tuple[TokenizedChunk, int]:
        source = self._whose_turn()
        self._turns.popleft()
        self._rows += 1
        return source.take()

    def _whose_turn(self) -> "_Source":
        if not self._turns:
            coming = turns(self._shares, self._rows, self._rows + TURNS_AT_ONCE)
            self._turns.extend(coming.sources.tolist())
        return self._sources[self._turns[0]]


class _Source:
    """One source's samples. A buffer of rows is read and shuffled, and then used up.

    A buffer that is refilled row by row would shuffle a little better, but a checkpoint would have
    to store all its rows.
    """

    def __init__(
        self,
        recipe: Recipe,
        index: int,
        shards: Sequence[Shard],
        encode: ChunkEncoder,
        position: SourcePosition,
    ) -> None:
        self.position = position
        self._encode = encode
        self._buffer_size = recipe.data.shuffle_buffer
        self._seed = [recipe.train.seed, index] if recipe.data.shuffle else None
        self._reader = BufferReader(shards, self._seed, position.buffer)
        self._buffer: list[TableRow] = []
        self._chunk: TokenizedChunk | None = None
        if position.digest:
            self._read_buffer()
            if self.position.digest != position.digest:
                raise UserError(
                    "data.train: the rows at which the stream stopped have changed since. Put the "
                    "data back, or pass --fresh to start again."
                )

    @property
    def left_out(self) -> int:
        """How many of the rows that were tokenized so far were bad or too long."""
        if self._chunk is None:
            return self.position.left_out
        return self.position.left_out + self._chunk.left_out

    def next_length(self) -> int:
        """Return the tokens of the sample that `take` will give."""
        chunk = self._chunk_with_samples()
        return int(chunk.tokenized.store.rows["length"][chunk.rows[self.position.taken]])

    def take(self) -> tuple[TokenizedChunk, int]:
        """Return the next sample, as a row of a chunk's store."""
        chunk = self._chunk_with_samples()
        taken = self.position.taken
        self.position = self.position._replace(taken=taken + 1)
        return chunk, chunk.rows[taken]

    def _chunk_with_samples(self) -> TokenizedChunk:
        first_pass = self.position.buffer.passes
        if not self._buffer:
            self._read_buffer()
        if self._chunk is None:
            self._chunk = self._encode_chunk()
        while self.position.taken == len(self._chunk.rows):
            self._advance()
            if self.position.buffer.passes > first_pass + 1:
                raise UserError("data.train: a streamed source has no row left to train on.")
            self._chunk = self._encode_chunk()
        return self._chunk

    def _advance(self) -> None:
        """Go on to the next chunk, which may be the first of another buffer."""
        chunk = self.position.chunk + 1
        if chunk < math.ceil(len(self._buffer) / CHUNK_ROWS):
            self.position = self.position._replace(chunk=chunk, taken=0, left_out=self.left_out)
        else:
            self.position = SourcePosition(self._reader.start, left_out=self.left_out)
            self._read_buffer()

    def _read_buffer(self) -> None:
        self._buffer = []  # so that two are never held
        rows = self._reader.read(self._buffer_size)
        self.position = self.position._replace(digest=digest_of(row for _, row in rows))
        self._buffer = [rows[index] for index in self._order(len(rows), BUFFER_STREAM)]

    def _encode_chunk(self) -> TokenizedChunk:
        number = self.position.chunk
        chunk = self._encode(self._buffer[number * CHUNK_ROWS : (number + 1) * CHUNK_ROWS])
        # Encoding has put the rows of one file, and the pieces of one long text, side by side.
        return chunk._replace(rows=chunk.rows[self._order(len(chunk.rows), CHUNK_STREAM, number)])

    def _order(self, count: int, *purpose: int) -> np.ndarray:
        """Return an order for so many things, which follows from where the buffer began."""
        if self._seed is None:
            return np.arange(count)
        passes, shards, bookmark = self.position.buffer
        key = [*self._seed, *purpose, passes, shards, bookmark.number % 2**32]
        return np.random.RandomState(key).permutation(count)
