"""Weights that are gathered together, each straight into a tensor of its own."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.offload import beside_compute
from safetune.cluster.rehearsal import report_gather
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import all_gather, is_gathered, set_gathered, shard_group, shard_of
from safetune.compat.torch import as_one_collective
from safetune.errors import first_line

Wait = Callable[[], object]
MOST_PACKED = 2**16  # bytes. Up to here a second copy costs less than a message for each weight


class Unit:
    """Its parameters get their values only in `wait`, so one that is read too early fails, and is never wrong."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], device: torch.device, stream: torch.Stream | None
    ) -> None:
        self.parameters, self.device, self.stream = parameters, device, stream
        self.nbytes = sum(shard_of(p).nbytes * shard_group(p).size() for p in parameters)
        self.wholes: dict[nn.Parameter, torch.Tensor] = {}
        self.waits: list[Wait] | None = None

    def start(self) -> None:
        by_group: dict[dist.ProcessGroup, list[nn.Parameter]] = {}
        for parameter in self.parameters:
            if not is_gathered(parameter):  # else the user's own code holds it
                shard, group = shard_of(parameter), shard_group(parameter)
                self.wholes[parameter] = shard.new_empty(
                    len(shard) * group.size(), device=self.device
                )
                by_group.setdefault(group, []).append(parameter)
        with beside_compute(self.stream) as self.waits:
            for group, parameters in by_group.items():
                self.waits += gather(
                    [self.wholes[p] for p in parameters], list(map(shard_of, parameters)), group
                )

    def wait(self) -> None:
        if self.waits is not None:
            while self.waits:
                self.waits.pop()()
            self.waits = None
            for parameter, whole in self.wholes.items():
                set_gathered(parameter, whole)

    def release(self) -> None:
        self.wait()  # or the memory could be used again while the gather still writes it
        for parameter in self.wholes:
            set_gathered(parameter, None)
        self.wholes = {}


def gather(
    wholes: list[torch.Tensor], shards: list[torch.Tensor], group: dist.ProcessGroup
) -> list[Wait]:
    """Start to fill each whole from the ranks' shards, which may be in host memory."""
    report_gather(wholes, group.size())
    if group.size() == 1 or shards[0].device != wholes[0].device:
        places = (whole.view(group.size(), -1)[group.rank()] for whole in wholes)
        shards = [
            place.copy_(shard, non_blocking=True)
            for place, shard in zip(places, shards, strict=True)
        ]
    if group.size() == 1:
        return []
    if dist.get_backend(group) == "fake":  # a rehearsal, which counts what NCCL would send
        return [_coalesced(wholes, shards, group)]
    if dist.get_backend(group) == "nccl" and _coalescing_works(group, wholes[0].device):
        return [_coalesced(wholes, shards, group)]
    if dist.get_backend(group) == "gloo" and sum(whole.nbytes for whole in wholes) <= MOST_PACKED:
        return [_packed(wholes, shards, group)]
    return [
        all_gather(whole, shard, group).wait for whole, shard in zip(wholes, shards, strict=True)
    ]


def _packed(
    wholes: list[torch.Tensor], shards: list[torch.Tensor], group: dist.ProcessGroup
) -> Wait:
    """gloo's own coalesced all-gather can corrupt the heap when several are under way (torch 2.13)."""
    mine = torch.cat([shard.detach().view(torch.uint8) for shard in shards])
    work = all_gather(everyones := mine.new_empty(group.size(), len(mine)), mine, group)
    places = [whole.view(torch.uint8).view(group.size(), -1) for whole in wholes]

    def wait() -> None:
        work.wait()
        torch.split_with_sizes_copy(
            everyones, [place.shape[1] for place in places], dim=1, out=places
        )

    return wait


def _coalesced(
    wholes: list[torch.Tensor], shards: list[torch.Tensor], group: dist.ProcessGroup
) -> Wait:
    with as_one_collective(group) as work:
        for whole, shard in zip(
            wholes, shards, strict=True
        ):  # as bytes, since their types may differ
            all_gather(whole.view(torch.uint8), shard.detach().view(torch.uint8), group)
    return work.wait


@cache
def _coalescing_works(group: dist.ProcessGroup, device: torch.device) -> bool:
    sizes = 3, 8
    expected = [torch.arange(1.0, size * group.size() + 1, device=device) for size in sizes]
    found = list(map(torch.zeros_like, expected))
    try:
        _coalesced(
            found, [whole.view(group.size(), -1)[group.rank()] for whole in expected], group
        )()
        works, cause = all(map(torch.equal, found, expected)), "gives other values"
    except (RuntimeError, ValueError) as error:
        works, cause = False, f"fails ({first_line(error)})"
    dist.all_reduce(
        everywhere := torch.tensor([int(works)], device=device), dist.ReduceOp.MIN, group
    )
    if not everywhere:
        tell(
            f"Gathering several weights in one collective {cause}, so each has its own. That only costs time."
        )
    return bool(everywhere)
