"""Runs a module on one tile of its input at a time, so that its inner activations are never whole.

`mlp_tiles.py` uses this for the parts of a block, and `row_tiles.py` for whole blocks.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from safetune.cluster.device import seeded
from safetune.cluster.rehearsal import equal_rounds
from safetune.model.activations.recompute import (
    GradientSums,
    Recompute,
    is_skipped,
    recompute_gradients,
)
from safetune.model.context import current_context
from safetune.model.dropout import draw_seed
from safetune.model.weights.quantized_linear import QuantizedLinear, dequantize_once


class TileIndex(NamedTuple):
    """Selects a tile of a tensor that is [sequences, tokens, ...]."""

    sequences: slice
    tokens: slice


@dataclass(frozen=True)
class Tile:
    """One part of a module's input, and how to compute it."""

    index: TileIndex
    forward: Callable[[Tensor], Tensor]  # computes the module on `x[index]`


class TiledTensor:
    """Puts the results of tiles together, as [sequences, tokens, any width]."""

    def __init__(self, input_shape: torch.Size, tile_count: int) -> None:
        self.input_shape = input_shape
        self.tile_count = tile_count
        self.whole: Tensor = None

    def write(self, index: TileIndex, part: Tensor) -> None:
        if self.tile_count == 1:
            # Were it a view, autograd would let nothing be added to it in place.
            self.whole = part.detach()
            return
        if self.whole is None:
            self.whole = part.new_empty(*self.input_shape[:-1], part.shape[-1])
        self.whole[index] = part


@dataclass
class Tiling:
    """A module that runs in tiles, with what its earlier calls have shown."""

    module: nn.Module
    recompute: Recompute
    dequantized_once: Sequence[QuantizedLinear] = ()  # layers whose dense weight all tiles share
    # These describe the zeros to return when a recompute skips the whole module.
    output_width: int | None = None
    output_dtype: torch.dtype | None = None

    @cached_property
    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def run(self, tiles: list[Tile], x: Tensor) -> Tensor:
        """Map [sequences, tokens, width] to [sequences, tokens, any width], keeping only `x`."""
        return _Tiled.apply(self, tiles, x, *self.trained)

    def sharing_weights(self, tiles: list[Tile]) -> AbstractContextManager:
        """Keep the dequantized weights inside, if more than one tile will use them."""
        return dequantize_once(self.dequantized_once if len(tiles) > 1 else ())


class _Tiled(torch.autograd.Function):
    """Backward runs each tile again, with the same dropout, and sums the parameters' gradients."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, tiling: Tiling, tiles: list[Tile], x: Tensor, *trained: Tensor
    ) -> Tensor:
        ctx.skippable = tiling.module
        ctx.tiling = tiling
        ctx.tiles = tiles
        ctx.forward_context = current_context().for_recompute()
        # With a random stream of its own, later dropout draws the same even if this is skipped.
        ctx.seed = draw_seed()
        ctx.save_for_backward(x)
        if is_skipped(tiling.module) and tiling.output_width is not None:
            zero = x.new_zeros((), dtype=tiling.output_dtype)
            return zero.expand(*x.shape[:-1], tiling.output_width)

        output = TiledTensor(x.shape, len(tiles))
        with seeded(x.device, ctx.seed), tiling.sharing_weights(tiles):
            for tile in equal_rounds(tiles):
                tile_output = tile.forward(x[tile.index])
                output.write(tile.index, tile_output)
        tiling.output_width = output.whole.shape[-1]
        tiling.output_dtype = output.whole.dtype
        return output.whole

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        tiling: Tiling = ctx.tiling
        tiles: list[Tile] = ctx.tiles
        (x,) = ctx.saved_tensors
        grad_x = TiledTensor(x.shape, len(tiles))
        sums = GradientSums(tiling.trained, several_tiles=len(tiles) > 1)
        with (
            ctx.forward_context.active(),
            seeded(x.device, ctx.seed),
            tiling.sharing_weights(tiles),
        ):
            for tile in equal_rounds(tiles):
                forward = partial(tiling.recompute.run, tile.forward)
                (grad_tile,) = recompute_gradients(forward, [x[tile.index]], grad[tile.index], sums)
                grad_x.write(tile.index, grad_tile)
                del grad_tile
        return None, None, grad_x.whole, *sums.totals()
