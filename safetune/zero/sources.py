"""Where a rank's shard of a weight comes from when the weight is gathered.

The gathers read shards only through `ShardSource`. To keep weights somewhere else, write another
class like those here, and choose it in `shard_source`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from safetune.cluster.rehearsal import current_rehearsal, report_disk
from safetune.compat.deepspeed import shard_group, shard_nbytes, shard_of
from safetune.zero.disk_reader import Chunk, DiskReader
from safetune.zero.extents import Extent


class ShardSource(Protocol):
    """This rank's slice of one flattened weight, padded so that all ranks' are equally long."""

    @property
    def numel(self) -> int:
        """The number of elements in the shard."""

    def read_into(self, out: torch.Tensor, start: int = 0) -> None:
        """Fill the flat device tensor `out` with the shard's elements from `start` on.

        The copy is queued on the current stream, and the host should not wait for the device.
        """

    def on_device(self, buffer: torch.Tensor, rank: int) -> torch.Tensor:
        """Return the shard, [numel], on the device, for a collective to send.

        `buffer`, [ranks × numel], will receive the whole weight. A shard that is not on the device
        yet is staged in this `rank`'s part of it, which takes no further memory.
        """


@dataclass(frozen=True)
class DeviceShard:
    """A shard in the device's own memory."""

    shard: torch.Tensor

    @property
    def numel(self) -> int:
        return len(self.shard)

    def read_into(self, out: torch.Tensor, start: int = 0) -> None:
        out.copy_(self.shard[start : start + len(out)])

    def on_device(self, buffer: torch.Tensor, rank: int) -> torch.Tensor:
        return self.shard


@dataclass(frozen=True)
class HostShard:
    """A shard in host memory, under `zero.offload_params`. It is pinned where that is allowed."""

    shard: torch.Tensor

    @property
    def numel(self) -> int:
        return len(self.shard)

    def read_into(self, out: torch.Tensor, start: int = 0) -> None:
        out.copy_(self.shard[start : start + len(out)], non_blocking=True)

    def on_device(self, buffer: torch.Tensor, rank: int) -> torch.Tensor:
        return _staged(self, buffer, rank)


@dataclass(frozen=True)
class DiskShard:
    """A shard of a frozen weight that lies in files, under `zero.offload_params: disk`."""

    numel: int
    chunks: Sequence[Chunk]  # all but the last have the reader's `chunk_bytes`
    reader: DiskReader

    def read_into(self, out: torch.Tensor, start: int = 0) -> None:
        if current_rehearsal() is not None:  # it has no files
            report_disk(out.nbytes)
            return
        unfilled = out.view(torch.uint8)
        index, offset = divmod(start * out.itemsize, self.reader.chunk_bytes)
        while len(unfilled):
            chunk = self.chunks[index]
            part = unfilled[: chunk.nbytes - offset]
            self.reader.copy(chunk, offset, part)
            unfilled = unfilled[len(part) :]
            index += 1
            offset = 0

    def on_device(self, buffer: torch.Tensor, rank: int) -> torch.Tensor:
        return _staged(self, buffer, rank)


def _staged(source: ShardSource, buffer: torch.Tensor, rank: int) -> torch.Tensor:
    staged = buffer.view(-1, source.numel)[rank]
    source.read_into(staged)
    return staged


def leave_on_disk(weight: nn.Parameter, extents: Sequence[Extent], reader: DiskReader) -> None:
    """Have a sharded weight read from `extents`, which laid end to end are the whole of it."""
    nbytes = shard_nbytes(weight)
    chunks = reader.chunks_of(extents, shard_group(weight).rank() * nbytes, nbytes)
    weight.disk_shard = DiskShard(nbytes // weight.itemsize, chunks, reader)


def disk_shard(weight: nn.Parameter) -> DiskShard | None:
    """Return this rank's shard of a weight that is left on disk, and None for any other."""
    return getattr(weight, "disk_shard", None)


def shard_source(weight: nn.Parameter, device: torch.device) -> ShardSource:
    """Return the source of a sharded weight, for a rank that computes on `device`."""
    on_disk = disk_shard(weight)
    if on_disk is not None:
        return on_disk
    shard = shard_of(weight)
    if shard.device.type == device.type:
        return DeviceShard(shard)
    return HostShard(shard)
