"""Runs a whole block on a long row a tile of tokens at a time. Only the keys and values are handed from tile to tile.

This takes the place of the block's checkpoint: it too keeps only the input. Backward goes over the tiles three times:
up to the keys and values; through all of the block, summing their gradients; and from those sums back to the input.
Where ranks share the row, they exchange the keys and values after the first, and the sums after the second.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from safetune.cluster.device import seeded
from safetune.cluster.rehearsal import growing_rounds
from safetune.compat.torch import pytree
from safetune.model.activations.row_tiles import BlockCall, in_row_tiles
from safetune.model.activations.tiling import Index, Tiling, add_gradients, placed
from safetune.model.attention.metadata import AttentionMetadata, EarlierKeys


@dataclass(frozen=True)
class TokenTile:
    index: Index  # into this rank's hidden states
    tokens: range  # of the whole micro-batch
    linked: bool  # by a row that goes on in another tile


def in_token_tiles(
    tiling: Tiling,
    forward: Callable,
    keep: Callable,
    size: int,
    row_tile: int,
    x: Tensor,
    *args: Any,
    **kwargs: Any,
) -> object:
    masks = [
        leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, AttentionMetadata)
    ]
    if not masks:  # a recurrent block, or generation
        return in_row_tiles(tiling, forward, keep, row_tile, x, *args, **kwargs)
    call, rows = (
        BlockCall(forward, x.shape, args, kwargs),
        min(masks, key=lambda mask: len(mask.edges)),
    )
    with keep(x):
        output = _LongRows.apply(
            _Block(tiling, call, rows, list(token_tiles(rows, x.shape, size))), x, *tiling.trained
        )
    return call.as_returned(output)


def token_tiles(rows: AttentionMetadata, shape: torch.Size, size: int) -> Iterator[TokenTile]:
    """Each of at most `size` tokens, and of whole rows where they are short enough."""
    (count, length), edges, at = shape[:2], rows.edges, 0
    if count > 1 and length <= size:
        for first in range(0, count, size // length):
            stop = min(first + size // length, count)
            yield TokenTile(
                (slice(first, stop), slice(0, length)), range(first * length, stop * length), False
            )
        return
    sequences = [range(start, start + length) for start in range(0, count * length, length)]
    for held in rows.split.held(edges[-1]) if rows.split else sequences:
        start = held.start
        while start < held.stop:
            stop = min(start + size, held.stop)
            if stop < held.stop and (edge := edges[bisect_right(edges, stop) - 1]) > start:
                stop = edge
            sequence, place = divmod(at, length)
            linked = bool(rows.split) or start not in edges or stop not in edges
            yield TokenTile(
                (slice(sequence, sequence + 1), slice(place, place + stop - start)),
                range(start, stop),
                linked,
            )
            start, at = stop, at + stop - start


def each_tile(tiles: list[TokenTile]) -> Iterable[TokenTile]:
    """Return the tiles to loop over: all of them, or in a plan only two."""
    return growing_rounds(tiles, lambda tile: len(tile.tokens))


class _ReachedAttention(Exception):
    """Ends a tile's pass, with its keys and values."""


class _SharedKeys:
    """One block's keys and values side by side, for all of the micro-batch, and the sums of their gradients."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.states: Tensor = None
        self.sums: Tensor | None = None
        self.complete = False

    def put(self, tokens: range, key: Tensor, value: Tensor) -> None:
        if self.states is None:
            self.states = key.new_empty(self.tokens, key.shape[1], 2 * key.shape[2])
        torch.cat([key, value], -1, out=self.states[tokens.start : tokens.stop])

    def seen_by(
        self, visible: AttentionMetadata, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if not self.complete:
            self.put(visible.queries, key, value)
        seen = slice(visible.keys.start, visible.keys.stop)
        key, value = self.states[seen].chunk(2, -1)
        return key, value, None if self.sums is None else self.sums[seen]


@dataclass
class _Block:
    tiling: Tiling
    call: BlockCall
    rows: AttentionMetadata
    tiles: list[TokenTile]
    seed: int = 0

    @property
    def linked(self) -> list[TokenTile]:
        return [tile for tile in self.tiles if tile.linked]

    def run(
        self, tile: TokenTile, x: Tensor, earlier: Callable[[AttentionMetadata], EarlierKeys]
    ) -> Tensor:
        calls: list[None] = []

        def once(
            visible: AttentionMetadata, key: Tensor, value: Tensor
        ) -> tuple[Tensor, Tensor, Tensor | None]:
            calls.append(None)
            return earlier(visible)(key, value)

        def own(mask: AttentionMetadata) -> AttentionMetadata:
            mask = replace(mask, queries=tile.tokens)
            return replace(mask, earlier=partial(once, mask)) if tile.linked else mask

        with seeded(x.device, self.seed + tile.tokens.start):  # the same dropout each time
            output = self.call.on(tile.index, x, own)
        if len(calls) != tile.linked:
            raise RuntimeError("a block does not attend just once")
        return output

    def with_keys(self, tile: TokenTile, x: Tensor, keys: _SharedKeys) -> Tensor:
        return self.run(tile, x, lambda visible: partial(keys.seen_by, visible))

    def keys_of(self, tile: TokenTile, x: Tensor) -> tuple[Tensor, ...]:
        def stop(key: Tensor, value: Tensor) -> Any:
            raise _ReachedAttention(key, value)

        try:
            self.run(tile, x, lambda visible: stop)
        except _ReachedAttention as reached:
            return reached.args
        raise AssertionError

    def all_keys(self, x: Tensor) -> _SharedKeys:
        keys = _SharedKeys(self.rows.edges[-1])
        for tile in each_tile(self.linked):
            keys.put(tile.tokens, *self.keys_of(tile, x[tile.index]))
        if self.rows.split:
            self.rows.split.exchange(keys.states)
        keys.complete = True
        return keys


class _LongRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, block: _Block, x: Tensor, *trained: Tensor) -> Tensor:
        ctx.block, block.seed, output = block, int(torch.randint(2**62, (), device="cpu")), None
        ctx.save_for_backward(x)
        keys = block.all_keys(x) if block.rows.split else _SharedKeys(block.rows.edges[-1])
        for tile in each_tile(block.tiles):
            output = placed(
                block.with_keys(tile, x[tile.index], keys), tile.index, output, x, len(block.tiles)
            )
        return output

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, (x,) = ctx.block, ctx.saved_tensors
        keys, trained, grad_x, sums = block.all_keys(x), block.tiling.trained, None, list[Tensor]()
        keys.sums = torch.zeros_like(keys.states, dtype=torch.float32) if block.linked else None

        def to_input(function: Callable, tile: TokenTile, grads: object) -> Tensor:
            nonlocal sums
            own = x[tile.index].detach().requires_grad_()
            with torch.enable_grad():
                outputs = function(own)
            of_x, *parts = torch.autograd.grad(
                outputs, [own, *trained], grads, materialize_grads=True
            )
            sums = add_gradients(sums, parts, len(block.tiles) > 1)
            return of_x

        for tile in each_tile(block.tiles):
            whole_block = partial(_recomputed, block, tile, keys)
            grad_x = placed(
                to_input(whole_block, tile, grad[tile.index]),
                tile.index,
                grad_x,
                x,
                len(block.tiles),
            )
        if keys.sums is not None and grad_x is not None:
            dtype, keys.states = keys.states.dtype, None
            if block.rows.split:
                block.rows.split.exchange(keys.sums, summed=True)
            for tile in each_tile(block.linked):
                grads = keys.sums[tile.tokens.start : tile.tokens.stop].to(dtype).chunk(2, -1)
                grad_x[tile.index] += to_input(partial(block.keys_of, tile), tile, grads)
        return None, grad_x, *(total.to(p.dtype) for total, p in zip(sums, trained, strict=True))


def _recomputed(block: _Block, tile: TokenTile, keys: _SharedKeys, x: Tensor) -> Tensor:
    return block.tiling.recompute(partial(block.with_keys, tile, x, keys))
