"""All-gathers several tensors at once, in the way that suits the process group's backend."""

from functools import cache

import torch
import torch.distributed as dist

from safetune.cluster.offload import Wait
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import all_gather
from safetune.compat.torch import as_one_collective
from safetune.errors import first_line

# Up to here a second copy costs less than a message for each weight.
MAX_PACKED_BYTES = 2**16


def gather(
    buffers: list[torch.Tensor], shards: list[torch.Tensor], group: dist.ProcessGroup
) -> list[Wait]:
    """Start to fill each buffer, [ranks × n], from all ranks' shards, [n], on the same device.

    Returns the calls to make before the buffers are read or freed.
    """
    backend = dist.get_backend(group)
    if backend == "fake":  # a rehearsal, which counts what NCCL would send
        return [_gather_coalesced(buffers, shards, group)]
    if backend == "nccl" and _coalescing_works(group, buffers[0].device):
        return [_gather_coalesced(buffers, shards, group)]
    if backend == "gloo" and sum(buffer.nbytes for buffer in buffers) <= MAX_PACKED_BYTES:
        return [_gather_packed(buffers, shards, group)]
    pairs = zip(buffers, shards, strict=True)
    return [all_gather(buffer, shard, group).wait for buffer, shard in pairs]


def _gather_packed(
    buffers: list[torch.Tensor], shards: list[torch.Tensor], group: dist.ProcessGroup
) -> Wait:
    """Send the shards as one message, and copy them apart afterwards.

    gloo's own coalesced all-gather can corrupt the heap when several are under way (torch 2.13).
    """
    message = torch.cat([_as_bytes(shard) for shard in shards])
    all_messages = message.new_empty(group.size(), len(message))
    work = all_gather(all_messages, message, group)
    targets = [buffer.view(torch.uint8).view(group.size(), -1) for buffer in buffers]
    shard_sizes = [target.shape[1] for target in targets]

    def wait() -> None:
        work.wait()
        torch.split_with_sizes_copy(all_messages, shard_sizes, dim=1, out=targets)

    return wait


def _gather_coalesced(
    buffers: list[torch.Tensor], shards: list[torch.Tensor], group: dist.ProcessGroup
) -> Wait:
    """Have NCCL run all gathers as one collective. They go as bytes, since dtypes may differ."""
    with as_one_collective(group) as work:
        for buffer, shard in zip(buffers, shards, strict=True):
            all_gather(buffer.view(torch.uint8), _as_bytes(shard), group)
    return work.wait


def _as_bytes(shard: torch.Tensor) -> torch.Tensor:
    return shard.detach().view(torch.uint8)


@cache
def _coalescing_works(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Try a coalesced gather of two small tensors. All ranks get the same answer."""
    expected = [torch.arange(1.0, size * group.size() + 1, device=device) for size in (3, 8)]
    buffers = [torch.zeros_like(tensor) for tensor in expected]
    shards = [tensor.view(group.size(), -1)[group.rank()] for tensor in expected]
    try:
        wait = _gather_coalesced(buffers, shards, group)
        wait()
        works = all(map(torch.equal, buffers, expected))
        failure = "gives other values"
    except (RuntimeError, ValueError) as error:
        works = False
        failure = f"fails ({first_line(error)})"

    works_everywhere = torch.tensor([int(works)], device=device)
    dist.all_reduce(works_everywhere, dist.ReduceOp.MIN, group)
    if not works_everywhere:
        tell(
            f"Gathering several weights in one collective {failure}, so each has its own. "
            "That only costs time."
        )
    return bool(works_everywhere)
