"""Reads and tokenizes a stream's next batch on a thread, so that no device waits for it."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from safetune.data.corpus import BatchStream
from safetune.data.sample import Example, Sample
from safetune.recipe.schema import Json


class _ReadBatch(NamedTuple):
    """A batch, and what the stream said of itself just after it."""

    rows: list[Example | Sample]
    left_out: int
    position: Json


class StreamReadAhead:
    """The `BatchStream` that it wraps, one batch ahead. That must share no tokenizer with others.

    An error in a batch is raised only once that batch is asked for.
    """

    def __init__(self, stream: BatchStream) -> None:
        self.longest = stream.longest
        self.batch_count = stream.batch_count
        self.left_out = 0
        self._stream = stream
        self._position = stream.position()
        self._thread = ThreadPoolExecutor(1)  # the only one that touches the stream from now on
        self._coming: dict[int, Future[_ReadBatch]] = {}

    def batch(self, number: int) -> list[Example | Sample]:
        future = self._coming.get(number) or self._thread.submit(self._read, number)
        rows, self.left_out, self._position = future.result()
        self._coming = {}
        if number < self.batch_count:
            self._coming[number + 1] = self._thread.submit(self._read, number + 1)
        return rows

    def position(self) -> Json:
        return self._position

    def resume(self, position: Json) -> None:
        self._coming = {}
        self._thread.submit(self._stream.resume, position).result()
        self._position = position

    def _read(self, number: int) -> _ReadBatch:
        rows = self._stream.batch(number)
        return _ReadBatch(rows, self._stream.left_out, self._stream.position())
