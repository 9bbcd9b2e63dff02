"""Where a rank's shard of a weight comes from when the weight is gathered.

The gathers read shards only through `ShardSource`. To keep weights somewhere else, write another
class like those here, and choose it in `shard_source`.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from safetune.compat.deepspeed import shard_of


class ShardSource(Protocol):
    """This rank's slice of one flattened weight, padded so that all ranks' are equally long."""

    @property
    def numel(self) -> int:
        """The number of elements in the shard."""

    def read_into(self, out: torch.Tensor, start: int = 0) -> None:
        """Fill the flat device tensor `out` with the shard's elements from `start` on.

        The copy is queued on the current stream, and the host should not wait for it.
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
        staged = buffer.view(-1, self.numel)[rank]
        self.read_into(staged)
        return staged


def shard_source(weight: nn.Parameter, device: torch.device) -> ShardSource:
    """Return the source of a sharded weight, for a rank that computes on `device`."""
    shard = shard_of(weight)
    if shard.device.type == device.type:
        return DeviceShard(shard)
    return HostShard(shard)
