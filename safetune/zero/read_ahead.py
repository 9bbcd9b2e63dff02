"""Tells the disk's reader in which order a pass needs the weights that are not gathered yet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn

from safetune.zero.disk_reader import Chunk, DiskReader
from safetune.zero.sources import disk_shard
from safetune.zero.streamed import streamed_bytes
from safetune.zero.units import Unit, is_held


@dataclass(frozen=True)
class ReadAhead:
    """A wrong guess here only costs time: what was not expected is read when it is asked for."""

    reader: DiskReader
    embedding: Sequence[nn.Parameter]  # which a pass needs before its first block
    head: Sequence[nn.Parameter]  # and after its last

    def in_forward(self, units: Iterable[Unit], blocks: Sequence[Iterable[Unit]]) -> None:
        """Expect this forward pass's remaining `units`, the head, and the pass that follows.

        `blocks` has the units of each block, in the order of a forward pass.
        """
        following = self._forward_pass(blocks)
        if torch.is_grad_enabled():
            following = _of_blocks(reversed(blocks))
        head = [weight for weight in self.head if not is_held(weight)]  # it may be prefetched
        self.reader.expect(chain(_still_needed(units), _of_shards(head), following))

    def in_backward(self, units: Iterable[Unit], blocks: Sequence[Iterable[Unit]]) -> None:
        """Expect this backward pass's remaining `units`, and then a forward pass."""
        self.reader.expect(chain(_still_needed(units), self._forward_pass(blocks)))

    def _forward_pass(self, blocks: Sequence[Iterable[Unit]]) -> Iterator[Chunk]:
        return chain(_of_shards(self.embedding), _of_blocks(blocks))


def _still_needed(units: Iterable[Unit]) -> Iterator[Chunk]:
    """Leave out the shards that have gone to the device already. Streamed weights never do."""
    parts = []
    for unit in units:
        if not unit.is_started:
            parts.append(_of_shards(unit.parameters))
        parts.append(_of_streamed(unit.streamed))
    return chain.from_iterable(parts)


def _of_blocks(blocks: Iterable[Iterable[Unit]]) -> Iterator[Chunk]:
    for unit in chain.from_iterable(blocks):
        yield from _of_shards(unit.parameters)
        yield from _of_streamed(unit.streamed)


def _of_shards(weights: Iterable[nn.Parameter]) -> Iterator[Chunk]:
    for source in filter(None, map(disk_shard, weights)):
        yield from source.chunks


def _of_streamed(weights: Iterable[nn.Parameter]) -> Iterator[Chunk]:
    for source in filter(None, map(streamed_bytes, weights)):
        yield from source.chunks
