"""A frozen matrix that is too large to gather, a few rows at a time."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.offload import Wait
from safetune.cluster.rehearsal import report_gather
from safetune.compat.deepspeed import full_shape, is_gathered, shard_group, shard_of


def pieces(
    weight: nn.Parameter, count: int, device: torch.device
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each piece's first row and its rows, while the next is on its way. Every rank takes them all, and keeps none."""
    if is_gathered(weight):
        yield 0, weight.detach()
        return
    rows, width = full_shape(weight)
    size, coming = -(-rows // count), None

    def start(first: int) -> tuple[torch.Tensor, list[Wait]]:
        piece = shard_of(weight).new_empty(min(size, rows - first), width, device=device)
        return piece, fetch(piece.view(-1), first * width, shard_of(weight), shard_group(weight))

    for first in range(0, rows, size):
        piece, waits = coming or start(first)
        coming = start(first + size) if first + size < rows else None
        while waits:
            waits.pop()()
        yield first, piece
        del piece


def fetch(
    flat: torch.Tensor, start: int, shard: torch.Tensor, group: dist.ProcessGroup
) -> list[Wait]:
    """Start to fill `flat` from this element of the whole on. Each rank that holds a part of it sends that."""
    report_gather([flat], group.size())
    size, stop, waits = len(shard), start + len(flat), []
    for owner in range(start // size, -(-stop // size)):
        low, high = max(start, owner * size), min(stop, (owner + 1) * size)
        part = flat[low - start : high - start]
        if owner == group.rank():
            part.copy_(shard[low - owner * size : high - owner * size], non_blocking=True)
        if group.size() > 1:
            waits.append(
                dist.broadcast(
                    part.view(torch.uint8), group=group, group_src=owner, async_op=True
                ).wait
            )
    return waits
