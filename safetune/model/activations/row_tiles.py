"""Layer-major execution: a block takes many rows a few at a time, and is gathered once for all.

This takes the place of the block's checkpoint. It too keeps only the block's input.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from safetune.compat.torch import pytree
from safetune.model.activations.checkpointing import has_kv_cache
from safetune.model.activations.offload import InputOffload
from safetune.model.activations.tiling import Tile, TileIndex, Tiling
from safetune.model.attention.metadata import AttentionMetadata
from safetune.model.context import current_context


class BlockCall:
    """One call of a block, which can be run on any tile of its hidden states.

    It holds the block's other inputs. It lives as long as the graph, so it holds no hidden states.
    """

    def __init__(self, forward: Callable, shape: torch.Size, args: tuple, kwargs: dict) -> None:
        self.block_forward = forward
        self.shape = shape  # of the hidden states: [sequences, tokens, width]
        self.leaves, self.layout = pytree.tree_flatten((args, kwargs))
        # If the block returns a tuple, how many outputs follow the hidden states.
        self.extra_outputs: int | None = None
        if any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in self.leaves):
            raise RuntimeError("a block has a second input that learns")

    def run_tile(
        self,
        index: TileIndex,
        hidden: Tensor,
        narrow_metadata: Callable[[AttentionMetadata], AttentionMetadata],
    ) -> Tensor:
        """Return the block's hidden states for one tile, with its other inputs cut to that tile."""
        leaves = []
        for leaf in self.leaves:
            if isinstance(leaf, AttentionMetadata):
                leaves.append(narrow_metadata(leaf))
            else:
                leaves.append(self._cut(leaf, index))
        args, kwargs = pytree.tree_unflatten(leaves, self.layout)
        context = current_context()
        with replace(context, real_tokens=self._cut(context.real_tokens, index)).active():
            output = self.block_forward(hidden, *args, **kwargs)
        if torch.is_tensor(output):
            return output
        self.extra_outputs = len(output) - 1
        return output[0]

    def as_block_output(self, hidden: Tensor) -> Tensor | tuple:
        """Return the hidden states of all tiles in the form in which the block returns its own."""
        if self.extra_outputs is None:
            return hidden
        return (hidden, *[None] * self.extra_outputs)

    def _cut(self, value: Any, index: TileIndex) -> Any:
        """Cut a tensor along the dimensions that match the hidden states' sequences and tokens.

        The start-up proof shows whether a family's inputs are as this assumes.
        """
        if not isinstance(value, Tensor):
            return value
        sequence_count, length = self.shape[:2]
        first_token_dim = 0
        if value.dim() > 1 and len(value) in (1, sequence_count):
            first_token_dim = 1
            if len(value) > 1:
                value = value[index.sequences]
        tile_length = index.tokens.stop - index.tokens.start
        if tile_length == length:
            return value
        for dim in range(first_token_dim, value.dim()):
            if value.shape[dim] == length:
                return value.narrow(dim, index.tokens.start, tile_length)
        return value


def whole_rows(arguments: Sequence[object]) -> AttentionMetadata | None:
    """Return the metadata among a block's arguments that has the fewest rows, if there is any.

    The others are for chunked attention, which takes each chunk of a row for a row.
    """
    candidates = [argument for argument in arguments if isinstance(argument, AttentionMetadata)]
    return min(candidates, key=lambda metadata: metadata.row_count, default=None)


@dataclass
class RowTiledForward:
    """A block's forward, in tiles of whole rows. It takes and returns what the block does."""

    tiling: Tiling
    forward: Callable
    offload: InputOffload
    tile_tokens: int

    def __call__(self, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        arguments = pytree.tree_leaves((args, kwargs))
        if has_kv_cache(arguments):
            return self.forward(hidden, *args, **kwargs)
        call = BlockCall(self.forward, hidden.shape, args, kwargs)
        metadata = whole_rows(arguments)
        cu_seqlens = metadata.cu_seqlens if metadata else [0, hidden.shape[1]]
        tiles = [
            Tile(index, partial(_run_rows, call, index))
            for index in _row_tiles(hidden.shape, cu_seqlens, self.tile_tokens)
        ]
        with self.offload.saving(hidden):
            output = self.tiling.run(tiles, hidden)
        return call.as_block_output(output)


def _run_rows(call: BlockCall, index: TileIndex, hidden: Tensor) -> Tensor:
    length = call.shape[1]
    start = index.sequences.start * length + index.tokens.start
    stop = (index.sequences.stop - 1) * length + index.tokens.stop
    return call.run_tile(index, hidden, partial(replace, queries=range(start, stop)))


def _row_tiles(shape: torch.Size, cu_seqlens: Sequence[int], tokens: int) -> Iterator[TileIndex]:
    """Yield tiles of as many whole rows as fit in `tokens`, and of at least one row."""
    sequence_count, length = shape[:2]
    if sequence_count > 1:
        step = max(tokens // length, 1)
        for first in range(0, sequence_count, step):
            yield TileIndex(slice(first, min(first + step, sequence_count)), slice(0, length))
        return
    tile_start = 0
    for row_start, row_stop in pairwise(cu_seqlens):
        if row_start > tile_start and row_stop - tile_start > tokens:
            yield TileIndex(slice(0, 1), slice(tile_start, row_start))
            tile_start = row_start
    yield TileIndex(slice(0, 1), slice(tile_start, length))
