"""Reads shards from files ahead of need, through a fixed set of buffers in host memory.

A shard is cut into *chunks*, each of which fits one buffer. The reader is told which chunks come
next. Its threads read them in that order, and each buffer takes the next chunk as soon as its own
has gone to the device.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import chain

import torch

from safetune.cluster.rehearsal import current_rehearsal
from safetune.cluster.staging import DISK_THREAD, StagingBuffer
from safetune.cluster.watchdog import note_read_from_disk
from safetune.zero.extents import Extent, cut

THREADS = 4  # an NVMe disk reaches its rate only with several reads under way
CHUNKS_IN_A_BLOCK = 16  # at least, since each weight's last chunk leaves a part of a buffer empty
MIN_CHUNK_BYTES = 2**12
MAX_CHUNK_BYTES = 2**26
SPARE_BUFFERS = 2  # for chunks that were not expected: one is read while the other is copied


@dataclass(frozen=True, eq=False)
class Chunk:
    """A part of a shard. Past its extents it is zeros, which pad the last rank's shard."""

    extents: Sequence[Extent]
    nbytes: int
    is_kept: bool = False  # whether it stays in its buffer for as long as it is expected


@dataclass(frozen=True)
class _Read:
    """A chunk that is in a buffer, or on its way there."""

    buffer: StagingBuffer
    done: Future[None]


class DiskReader:
    """One rank's buffers and reading threads. Only one thread at a time may call it."""

    def __init__(self, blocks: Sequence[Sequence[int]], device: torch.device) -> None:
        """Take enough buffers to read a whole block ahead.

        `blocks` has, for each block, the bytes of each thing that this rank reads for it.
        """
        self.chunk_bytes = _chunk_bytes(max(map(sum, blocks)))
        self._chunks_ahead = max(map(self._chunk_count, blocks))
        count = self._chunks_ahead + SPARE_BUFFERS
        self.buffers = [StagingBuffer(self.chunk_bytes, device) for _ in range(count)]
        self._free = deque(self.buffers)  # first the one whose copy to the device is the oldest
        self._reads: dict[Chunk, _Read] = {}
        self._expected: Iterator[Chunk] = iter(())  # after those in `_reads`
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix=DISK_THREAD)

    def chunks_of(self, extents: Sequence[Extent], start: int, nbytes: int) -> list[Chunk]:
        """Return the chunks for so many bytes from `start` on, of the extents laid end to end."""
        chunks = []
        for first in range(start, start + nbytes, self.chunk_bytes):
            size = min(self.chunk_bytes, start + nbytes - first)
            chunks.append(Chunk(list(cut(extents, first, first + size)), size))
        return chunks

    def expect(self, chunks: Iterable[Chunk]) -> None:
        """Say which chunks will be asked for next, in order. It replaces what was said before."""
        if current_rehearsal() is not None:  # it has no files
            return
        later = iter(chunks)
        soon = _take_distinct(later, self._chunks_ahead)
        for chunk in self._reads.keys() - soon:
            self._drop(chunk)
        for chunk in self._reads:  # its next use is served, and any further one is still to read
            soon.remove(chunk)
        self._expected = chain(soon, later)
        self._read_ahead()

    def copy(self, chunk: Chunk, start: int, out: torch.Tensor) -> None:
        """Queue a copy of the chunk's bytes from `start` on into `out`, [bytes] on the device.

        The host waits here if the chunk has not been read yet. A fault of its file is raised here.
        """
        if chunk not in self._reads:
            if not self._free:
                self._drop(next(reversed(self._reads)))
            self._start(chunk)
        read = self._reads[chunk]
        read.done.result()
        note_read_from_disk()
        read.buffer.copy_to(out, start)
        # A matrix that goes in pieces comes back for the rest of the chunk.
        if start + len(out) == chunk.nbytes and not chunk.is_kept:
            self._drop(chunk)
            self._read_ahead()

    def _read_ahead(self) -> None:
        while len(self._reads) < self._chunks_ahead:
            chunk = next(self._expected, None)
            if chunk is None:
                return
            if chunk not in self._reads:
                self._start(chunk)
            elif not chunk.is_kept:
                # Where a pass turns round, a chunk comes twice. It is read again once it is used.
                self._expected = chain([chunk], self._expected)
                return

    def _start(self, chunk: Chunk) -> None:
        buffer = self._free.popleft()
        self._reads[chunk] = _Read(buffer, self._threads.submit(_read_chunk, chunk, buffer))

    def _drop(self, chunk: Chunk) -> None:
        read = self._reads.pop(chunk)
        if not read.done.cancel():
            wait([read.done])  # or its thread could write into the buffer's next chunk
        self._free.append(read.buffer)

    def _chunk_count(self, shard_sizes: Sequence[int]) -> int:
        return sum(math.ceil(size / self.chunk_bytes) for size in shard_sizes)


def _take_distinct(chunks: Iterator[Chunk], count: int) -> list[Chunk]:
    """Take chunks, repeated ones too, until `count` different ones are among them."""
    taken = []
    distinct = set()
    for chunk in chunks:
        taken.append(chunk)
        distinct.add(chunk)
        if len(distinct) == count:
            break
    return taken


def _chunk_bytes(block_bytes: int) -> int:
    """Return a power of two, since pinned memory is rounded up to one."""
    size = max(block_bytes // CHUNKS_IN_A_BLOCK, MIN_CHUNK_BYTES)
    return min(2 ** (size.bit_length() - 1), MAX_CHUNK_BYTES)


def _read_chunk(chunk: Chunk, buffer: StagingBuffer) -> None:
    """Fill the buffer with the chunk. This runs on one of the reader's threads."""
    unfilled = buffer.host_bytes()[: chunk.nbytes]
    for extent in chunk.extents:
        extent.file.read_into(unfilled[: extent.nbytes], extent.offset)
        unfilled = unfilled[extent.nbytes :]
    unfilled[:] = bytes(len(unfilled))
