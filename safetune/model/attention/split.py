"""`zero.sequence_parallel`: which of a micro-batch's tokens each rank of a group holds, and what they exchange.

Keys and values travel, and not heads as in Ulysses. So any number of heads will do, and packs and windows need no care.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.autograd.function import FunctionCtx


@dataclass(frozen=True)
class SequenceGroup:
    size: int
    group: dist.ProcessGroup | None = (
        None  # None in the start-up proof, where one process plays every rank
    )

    def chunks(self, tokens: int) -> list[tuple[int, range]]:
        """With their owners. Each rank has an early one and a late one, so that all attend to as many keys."""
        edges = [tokens * index // (2 * self.size) for index in range(2 * self.size + 1)]
        owners = [*range(self.size), *reversed(range(self.size))]
        return sorted(
            zip(owners, (range(*pair) for pair in pairwise(edges)), strict=True),
            key=lambda own: own[0],
        )

    def held(self, tokens: int) -> list[range]:
        return [
            chunk
            for owner, chunk in self.chunks(tokens)
            if self.group is None or owner == self.group.rank()
        ]

    def exchange(self, whole: torch.Tensor, summed: bool = False) -> None:
        """In place, along the tokens: every rank gets each owner's chunks, or each owner the sum of everyone's."""
        if self.group is not None:
            parts = (
                (owner, whole[chunk.start : chunk.stop]) for owner, chunk in self.chunks(len(whole))
            )
            for work in [start(part, owner, self.group, summed) for owner, part in parts]:
                work.wait()

    def total(self, part: torch.Tensor) -> torch.Tensor:
        """The sum over the group. Every rank goes on with it, and takes the gradient back to its own tokens."""
        return part if self.group is None else _Total.apply(part, self.group)


def start(part: torch.Tensor, owner: int, group: dist.ProcessGroup, summed: bool) -> dist.Work:
    if summed:
        return dist.reduce(part, group=group, group_dst=owner, async_op=True)
    return dist.broadcast(part.view(torch.uint8), group=group, group_src=owner, async_op=True)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, part: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        dist.all_reduce(total := part.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


@cache
def sequence_group(size: int, world: dist.ProcessGroup) -> SequenceGroup | None:
    """Of neighbouring ranks, which share a node where they can. Call on every rank."""
    if size == 1:
        return None
    return SequenceGroup(size, world if size == world.size() else dist.new_subgroups(size)[0])
