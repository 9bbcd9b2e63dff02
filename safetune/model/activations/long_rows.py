"""Runs a whole block on a long row, one tile of tokens at a time.

Only keys and values are handed from tile to tile. This takes the place of the block's checkpoint,
and it too keeps only the block's input. Backward goes over the tiles three times:

1. from the input up to the keys and values, to have them all again;
2. through the whole block and back, summing the gradients of the keys and values on the side;
3. from those sums back to the input.

Ranks that share a row exchange the keys and values after the first, and the sums after the second.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from safetune.cluster.device import seeded
from safetune.cluster.rehearsal import growing_rounds
from safetune.compat.torch import pytree
from safetune.model.activations.recompute import GradientSums, recompute_gradients
from safetune.model.activations.row_tiles import BlockCall, RowTiledForward, whole_rows
from safetune.model.activations.tiling import TiledTensor, TileIndex, Tiling
from safetune.model.attention.metadata import AttentionMetadata, KeySource, VisibleKeys
from safetune.model.context import current_context
from safetune.model.dropout import draw_seed


@dataclass(frozen=True)
class TokenTile:
    """The tokens that a block computes at once, which may be a part of a row."""

    index: TileIndex  # into this rank's hidden states
    tokens: range  # numbered through the whole micro-batch
    linked: bool  # whether one of its rows goes on in another tile


@dataclass
class TokenTiledForward:
    """A block's forward, in tiles that may cut a row. It takes and returns what the block does."""

    by_rows: RowTiledForward  # for calls with no attention metadata
    tile_tokens: int

    def __call__(self, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        metadata = whole_rows(pytree.tree_leaves((args, kwargs)))
        if metadata is None:  # a recurrent block, or generation
            return self.by_rows(hidden, *args, **kwargs)
        tiling = self.by_rows.tiling
        call = BlockCall(self.by_rows.forward, hidden.shape, args, kwargs)
        tiles = list(token_tiles(metadata, hidden.shape, self.tile_tokens))
        tiled_call = _TiledCall(tiling, call, metadata, tiles, seed=draw_seed())
        with self.by_rows.offload.saving(hidden):
            output = _LongRows.apply(tiled_call, hidden, *tiling.trained)
        return call.as_block_output(output)


def token_tiles(metadata: AttentionMetadata, shape: torch.Size, size: int) -> Iterator[TokenTile]:
    """Cut this rank's hidden states, of `shape` [sequences, tokens, ...], into tiles.

    Each has at most `size` tokens, and holds whole rows where they are short enough.
    """
    sequence_count, length = shape[:2]
    if sequence_count > 1 and length <= size:
        step = size // length
        for first in range(0, sequence_count, step):
            stop = min(first + step, sequence_count)
            index = TileIndex(slice(first, stop), slice(0, length))
            yield TokenTile(index, range(first * length, stop * length), linked=False)
        return

    cu_seqlens = metadata.cu_seqlens
    group = metadata.context_parallel
    if group:
        stretches = group.local_chunks(metadata.token_count)
    else:
        starts = range(0, sequence_count * length, length)
        stretches = [range(start, start + length) for start in starts]
    local_offset = 0
    for stretch in stretches:
        for tokens in _cut_between_rows(stretch, metadata, size):
            sequence, start = divmod(local_offset, length)
            index = TileIndex(slice(sequence, sequence + 1), slice(start, start + len(tokens)))
            cuts_a_row = tokens.start not in cu_seqlens or tokens.stop not in cu_seqlens
            yield TokenTile(index, tokens, linked=group is not None or cuts_a_row)
            local_offset += len(tokens)


def _cut_between_rows(tokens: range, metadata: AttentionMetadata, size: int) -> Iterator[range]:
    """Yield parts of at most `size` tokens. Each ends with a row, if any row ends within it."""
    start = tokens.start
    while start < tokens.stop:
        stop = min(start + size, tokens.stop)
        last_row_start = metadata.cu_seqlens[bisect_right(metadata.cu_seqlens, stop) - 1]
        if stop < tokens.stop and last_row_start > start:
            stop = last_row_start
        yield range(start, stop)
        start = stop


def _each_tile(tiles: list[TokenTile]) -> Iterable[TokenTile]:
    """Return the tiles to loop over: all of them, or in a plan only two."""
    return growing_rounds(tiles, lambda tile: len(tile.tokens))


class _ReachedAttention(Exception):
    """Ends a tile's pass early. Its arguments are the tile's keys and values."""


def _stop_at_attention(metadata: AttentionMetadata, key: Tensor, value: Tensor) -> NoReturn:
    raise _ReachedAttention(key, value)


class _KeyStore:
    """One block's keys and values for the whole micro-batch, and the sums of their gradients.

    Both are [tokens, key heads, 2 × width], with a key and its value side by side.
    """

    def __init__(self, token_count: int) -> None:
        self.token_count = token_count
        self.states: Tensor = None
        self.grad_sums: Tensor | None = None
        self.is_complete = False

    def write(self, tokens: range, key: Tensor, value: Tensor) -> None:
        if self.states is None:
            self.states = key.new_empty(self.token_count, key.shape[1], 2 * key.shape[2])
        torch.cat([key, value], -1, out=self.states[tokens.start : tokens.stop])

    def visible_keys(self, metadata: AttentionMetadata, key: Tensor, value: Tensor) -> VisibleKeys:
        """Take a tile's own keys and values, and return all those that it attends to."""
        if not self.is_complete:
            self.write(metadata.queries, key, value)
        visible = slice(metadata.keys.start, metadata.keys.stop)
        key, value = self.states[visible].chunk(2, -1)
        if self.grad_sums is None:
            return VisibleKeys(key, value)
        return VisibleKeys(key, value, self.grad_sums[visible])


@dataclass(frozen=True)
class _TiledCall:
    """One call of a block, with its tiles."""

    tiling: Tiling
    call: BlockCall
    metadata: AttentionMetadata
    tiles: list[TokenTile]
    seed: int  # so that a tile has the same dropout each time that it runs

    @property
    def linked_tiles(self) -> list[TokenTile]:
        return [tile for tile in self.tiles if tile.linked]

    def run(self, tile: TokenTile, key_source: KeySource, hidden: Tensor) -> Tensor:
        """Return the block's output for one tile. A linked tile attends through `key_source`."""
        attention_calls = 0

        def counting_source(metadata: AttentionMetadata, key: Tensor, value: Tensor) -> VisibleKeys:
            nonlocal attention_calls
            attention_calls += 1
            return key_source(metadata, key, value)

        source = counting_source if tile.linked else None
        narrow_metadata: Callable = partial(replace, queries=tile.tokens, key_source=source)
        with seeded(hidden.device, self.seed + tile.tokens.start):
            output = self.call.run_tile(tile.index, hidden, narrow_metadata)
        if tile.linked and attention_calls != 1:
            raise RuntimeError("a block does not attend just once")
        return output

    def keys_and_values(self, tile: TokenTile, hidden: Tensor) -> tuple[Tensor, ...]:
        """Run a linked tile only as far as its attention, and return its keys and values."""
        try:
            self.run(tile, _stop_at_attention, hidden)
        except _ReachedAttention as reached:
            return reached.args
        raise AssertionError("a linked tile always reaches its attention")

    def complete_store(self, hidden: Tensor) -> _KeyStore:
        """Return the keys and values of every linked tile, those of other ranks included."""
        store = _KeyStore(self.metadata.token_count)
        for tile in _each_tile(self.linked_tiles):
            store.write(tile.tokens, *self.keys_and_values(tile, hidden[tile.index]))
        if self.metadata.context_parallel:
            self.metadata.context_parallel.broadcast_chunks(store.states)
        store.is_complete = True
        return store

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the block's output for all tiles, as [sequences, tokens, width]."""
        if self.metadata.context_parallel:
            store = self.complete_store(hidden)
        else:  # each tile adds its keys before a later one needs them
            store = _KeyStore(self.metadata.token_count)
        output = TiledTensor(hidden.shape, len(self.tiles))
        for tile in _each_tile(self.tiles):
            output.write(tile.index, self.run(tile, store.visible_keys, hidden[tile.index]))
        return output.whole

    def backward(self, hidden: Tensor, grad: Tensor, sums: GradientSums) -> Tensor:
        """Return the gradient of `hidden`, in the three passes that this module describes."""
        store = self.complete_store(hidden)
        if self.linked_tiles:
            store.grad_sums = torch.zeros_like(store.states, dtype=torch.float32)

        grad_hidden = TiledTensor(hidden.shape, len(self.tiles))
        for tile in _each_tile(self.tiles):
            run = partial(self.tiling.recompute.run, partial(self.run, tile, store.visible_keys))
            (grad_tile,) = recompute_gradients(run, [hidden[tile.index]], grad[tile.index], sums)
            grad_hidden.write(tile.index, grad_tile)
            del grad_tile
        if store.grad_sums is None:
            return grad_hidden.whole

        dtype = store.states.dtype
        store.states = None
        if self.metadata.context_parallel:
            self.metadata.context_parallel.reduce_chunks(store.grad_sums)
        for tile in _each_tile(self.linked_tiles):
            grad_keys = store.grad_sums[tile.tokens.start : tile.tokens.stop].to(dtype).chunk(2, -1)
            run = partial(self.keys_and_values, tile)
            (grad_tile,) = recompute_gradients(run, [hidden[tile.index]], grad_keys, sums)
            grad_hidden.whole[tile.index] += grad_tile
            del grad_tile
        return grad_hidden.whole


class _LongRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, call: _TiledCall, hidden: Tensor, *trained: Tensor) -> Tensor:
        ctx.call = call
        ctx.forward_context = current_context().for_recompute()
        ctx.save_for_backward(hidden)
        return call.forward(hidden)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        call: _TiledCall = ctx.call
        (hidden,) = ctx.saved_tensors
        sums = GradientSums(call.tiling.trained, several_tiles=len(call.tiles) > 1)
        with ctx.forward_context.active():
            grad_hidden = call.backward(hidden, grad, sums)
        return None, grad_hidden, *sums.totals()
