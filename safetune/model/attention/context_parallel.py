"""Context parallelism (`zero.sequence_parallel`): several ranks share the tokens of each row.

The ranks exchange keys and values, and not heads as in Ulysses. So any number of heads will do, and
packs and sliding windows need no special care.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx

# Each rank holds an early chunk of the tokens and a late one, so that all attend to as many keys.
CHUNKS_PER_RANK = 2


class TokenChunk(NamedTuple):
    """A run of a micro-batch's tokens, and the rank that computes them."""

    owner: int  # its rank within the group
    tokens: range


@dataclass(frozen=True)
class ContextParallelGroup:
    """The ranks that share one micro-batch."""

    size: int
    # None in the start-up proof, where one process plays every rank.
    group: dist.ProcessGroup | None = None

    @property
    def chunk_count(self) -> int:
        return CHUNKS_PER_RANK * self.size

    def chunks(self, token_count: int) -> list[TokenChunk]:
        """Return all chunks of a micro-batch of so many tokens, ordered by their owners."""
        bounds = [token_count * index // self.chunk_count for index in range(self.chunk_count + 1)]
        ranges = [range(start, stop) for start, stop in pairwise(bounds)]
        chunks = []
        for owner in range(self.size):
            chunks += [TokenChunk(owner, ranges[owner]), TokenChunk(owner, ranges[-1 - owner])]
        return chunks

    def local_chunks(self, token_count: int) -> list[range]:
        """Return the tokens that this rank holds, in the order in which it holds them."""
        return [
            chunk.tokens
            for chunk in self.chunks(token_count)
            if self.group is None or chunk.owner == self.group.rank()
        ]

    def broadcast_chunks(self, whole: Tensor) -> None:
        """Fill `whole` [tokens, ...] in place, each chunk from the rank that owns it."""
        if self.group is None:
            return
        works = []
        for owner, tokens in self.chunks(len(whole)):
            part = whole[tokens.start : tokens.stop].view(torch.uint8)
            works.append(dist.broadcast(part, group=self.group, group_src=owner, async_op=True))
        for work in works:
            work.wait()

    def reduce_chunks(self, whole: Tensor) -> None:
        """Sum `whole` [tokens, ...] over the ranks in place, each chunk on its owner."""
        if self.group is None:
            return
        works = []
        for owner, tokens in self.chunks(len(whole)):
            part = whole[tokens.start : tokens.stop]
            works.append(dist.reduce(part, group=self.group, group_dst=owner, async_op=True))
        for work in works:
            work.wait()

    def sum(self, part: Tensor) -> Tensor:
        """Return the sum over the group. Each rank takes its gradient back to its own tokens."""
        if self.group is None:
            return part
        return _GroupSum.apply(part, self.group)


class _GroupSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = part.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@cache
def context_parallel_group(size: int, world: dist.ProcessGroup) -> ContextParallelGroup | None:
    """Return this rank's group, or None if `size` is 1. Call it on every rank.

    A group is made of neighbouring ranks, which share a node where they can.
    """
    if size == 1:
        return None
    if size == world.size():
        return ContextParallelGroup(size, world)
    own_group, _ = dist.new_subgroups(size)
    return ContextParallelGroup(size, own_group)
