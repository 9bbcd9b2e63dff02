"""Runs a block on many rows, a few at a time, so that its weights are gathered once for them all.

This takes the place of the block's checkpoint: it too keeps only the input.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from safetune.compat.torch import pytree
from safetune.model.activations.tiling import Index, Tiling
from safetune.model.attention.metadata import AttentionMetadata


class BlockCall:
    """A block's other inputs, cut to each tile. It lives as long as the graph, and so keeps no hidden states."""

    def __init__(self, forward: Callable, shape: torch.Size, args: tuple, kwargs: dict) -> None:
        self.forward, self.shape = forward, shape
        self.leaves, self.layout = pytree.tree_flatten((args, kwargs))
        self.others: int | None = (
            None  # how many outputs follow the hidden states, in a block that returns a tuple
        )
        if any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in self.leaves):
            raise RuntimeError("a block has a second input that learns")

    def on(
        self,
        index: Index,
        tile: torch.Tensor,
        own: Callable[[AttentionMetadata], AttentionMetadata],
    ) -> torch.Tensor:
        leaves = [
            own(leaf) if isinstance(leaf, AttentionMetadata) else _part(leaf, index, self.shape)
            for leaf in self.leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self.layout)
        output = self.forward(tile, *args, **kwargs)
        self.others = None if torch.is_tensor(output) else len(output) - 1
        return output if torch.is_tensor(output) else output[0]

    def as_returned(self, output: torch.Tensor) -> object:
        return output if self.others is None else (output, *[None] * self.others)


def in_row_tiles(
    tiling: Tiling,
    forward: Callable,
    keep: Callable,
    tokens: int,
    x: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> object:
    leaves = pytree.tree_leaves((args, kwargs))
    if any(hasattr(leaf, "get_seq_length") for leaf in leaves):  # generation, with its cache
        return forward(x, *args, **kwargs)
    call, length = BlockCall(forward, x.shape, args, kwargs), x.shape[1]
    rows = min(
        (leaf.edges for leaf in leaves if isinstance(leaf, AttentionMetadata)),
        key=len,
        default=[0, length],
    )

    def run(index: Index, tile: torch.Tensor) -> torch.Tensor:
        own = range(
            index[0].start * length + index[1].start, (index[0].stop - 1) * length + index[1].stop
        )
        return call.on(index, tile, partial(replace, queries=own))

    with keep(x):
        output = tiling.run(
            [(index, partial(run, index)) for index in _indices(x.shape, list(rows), tokens)], x
        )
    return call.as_returned(output)


def _indices(shape: torch.Size, edges: list[int], tokens: int) -> Iterator[Index]:
    """Whole rows, as many as have at most `tokens`, and at least one."""
    count, length = shape[:2]
    if count > 1:
        step = max(tokens // length, 1)
        yield from (
            (slice(start, min(start + step, count)), slice(0, length))
            for start in range(0, count, step)
        )
        return
    start = 0
    for first, stop in pairwise(edges):
        if first > start and stop - start > tokens:
            yield slice(0, 1), slice(start, first)
            start = first
    yield slice(0, 1), slice(start, length)


def _part(value: Any, index: Index, shape: torch.Size) -> object:
    """One of a block's other inputs, for a tile. The start-up proof shows whether a family's are as assumed here."""
    (sequences, tokens), (count, length) = index, shape[:2]
    if not isinstance(value, torch.Tensor):
        return value
    by_sequence = value.dim() > 1 and len(value) in (1, count)
    value = value[sequences] if by_sequence and len(value) > 1 else value
    if tokens.stop - tokens.start == length:
        return value
    along = next(
        (dim for dim in range(by_sequence, value.dim()) if value.shape[dim] == length), None
    )
    return value if along is None else value.narrow(along, tokens.start, tokens.stop - tokens.start)
