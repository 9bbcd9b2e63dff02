"""Runs wide MLPs and norms a few tokens at a time, so that their inner activations are never whole."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import nn
from torch.autograd.function import FunctionCtx

from safetune.cluster.device import seeded
from safetune.cluster.rehearsal import equal_rounds
from safetune.model.activations.recompute import Recompute, is_skipped
from safetune.model.experts.stacks import has_interface
from safetune.model.weights.dense import WeightFormat, unpacked_once, weight_formats
from safetune.recipe.schema import MemorySection

MIN_TILE_TOKENS = 256  # fewer rows than this leave a GPU's matrix products waiting for memory
TILE_ELEMENTS = 2**23
MOST_TILES = 8  # with more, attention's activations set the peak and tiles only cost time

Index = tuple[slice, slice]  # into [sequences, tokens, ...]
Tile = tuple[Index, Callable[[torch.Tensor], torch.Tensor]]


def tile_block(
    block: nn.Module, memory: MemorySection, longest: int, skip: bool
) -> list[nn.Module]:
    """Tile a block's MLPs and RMS norms, if `longest` tokens need it. Ranks may differ in their number of tiles."""
    tiled = [module for module in block.children() if _is_position_wise(module)]
    layers = [layer for module in tiled for layer in weight_formats(module)]
    widths = [layer.out_features for layer in layers] or [1]
    size = memory.tile_tokens or max(MIN_TILE_TOKENS, TILE_ELEMENTS // max(widths))
    packed = [layer for layer in layers if layer.packed and memory.dequantize_once]
    # An MLP's unpacked weights take about what its activations do for half as many tokens as the model is wide.
    if longest <= (max(size, min(widths) // 2) if packed and not memory.tile_tokens else size):
        return []
    for module in tiled:
        own = [layer for layer in weight_formats(module) if layer in packed]
        is_norm = not list(module.children()) and not memory.tile_tokens
        tokens = size * max(widths) // min(widths) if is_norm else size
        most = None if memory.tile_tokens else MOST_TILES
        module.forward = partial(
            _forward, Tiling(module, Recompute(skip), own), module.forward, size, tokens, most
        )
    return tiled


def tile_last_norms(model: nn.Module, blocks: Sequence[nn.Module], size: int) -> list[nn.Module]:
    """Those beside the blocks, which no checkpoint covers. A fused one keeps only its input anyway."""
    owners = [
        module
        for module in model.modules()
        if any(blocks[-1] in set(c.children()) for c in module.children())
    ]
    norms = [child for owner in owners for child in owner.children() if _is_position_wise(child)]
    norms = [norm for norm in norms if not list(norm.children()) and "forward" not in vars(norm)]
    for norm in norms:
        norm.forward = partial(
            _forward, Tiling(norm, Recompute(False)), norm.forward, size, size, None
        )
    return norms


def _is_position_wise(module: nn.Module) -> bool:
    """Plain MLPs and RMS norms only: no experts, convolutions or second inputs."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    if type(module).__name__.endswith(
        "RMSNorm"
    ):  # written in Python, they keep an fp32 copy of their input
        return True
    mixes = any(
        isinstance(layer, nn.Conv1d | nn.ModuleList) or has_interface(layer)
        for layer in module.modules()
    )
    return (
        type(module).__name__.endswith("MLP")
        and not mixes
        and all(p.dim() <= 2 for p in module.parameters())
    )


def _forward(
    tiling: "Tiling", forward: Callable, untiled: int, size: int, most: int | None, x: torch.Tensor
) -> torch.Tensor:
    count = x.shape[:-1].numel()
    # ZeRO reduces gradients in the order that they arrive, so a rank with one tile must take the same
    # path as a rank with several.
    if count <= untiled and not (tiling.module.training and tiling.trained):
        return forward(x)
    number = min(-(-count // size), most or count)
    edges = [count * index // number for index in range(number + 1)]
    tiles = [((slice(None), slice(start, stop)), forward) for start, stop in pairwise(edges)]
    return tiling.run(tiles, x.reshape(1, count, -1)).view(*x.shape[:-1], -1)


@dataclass
class Tiling:
    module: nn.Module
    recompute: Recompute
    packed: Sequence[WeightFormat] = ()  # layers to unpack once for all tiles
    output: tuple[int, torch.dtype] | None = None  # its width and type, for when it is skipped

    @cached_property
    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def run(self, tiles: list[Tile], x: torch.Tensor) -> torch.Tensor:
        """[sequences, tokens, width] -> [sequences, tokens, any width]"""
        return _Tiled.apply(self, tiles, x, *self.trained)


class _Tiled(torch.autograd.Function):
    """Keeps only its input. Backward runs each tile again, with the same dropout, and sums the gradients."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, tiling: Tiling, tiles: list[Tile], x: torch.Tensor, *trained: torch.Tensor
    ) -> torch.Tensor:
        ctx.skippable, ctx.call = tiling.module, (tiling, tiles)
        ctx.save_for_backward(x)
        # A stream of its own, so that later dropout draws the same whether or not this is skipped.
        ctx.seed = int(torch.randint(2**62, (), device="cpu"))
        if is_skipped(tiling.module) and tiling.output:
            return x.new_zeros((), dtype=tiling.output[1]).expand(*x.shape[:-1], tiling.output[0])
        output = None
        with seeded(x.device, ctx.seed), unpacked_once(tiling.packed if tiles[1:] else ()):
            for index, forward in equal_rounds(tiles):
                result = forward(x[index])
                tiling.output = result.shape[-1], result.dtype
                output = placed(result, index, output, x, len(tiles))
        return output

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (tiling, tiles), (x,) = ctx.call, ctx.saved_tensors
        grad_x, sums = None, list[torch.Tensor]()
        with seeded(x.device, ctx.seed), unpacked_once(tiling.packed if tiles[1:] else ()):
            for index, forward in equal_rounds(tiles):
                tile = x[index].detach().requires_grad_()
                with torch.enable_grad():
                    output = tiling.recompute(partial(forward, tile))
                of_x, *parts = torch.autograd.grad(
                    output, [tile, *tiling.trained], grad[index], materialize_grads=True
                )
                grad_x = placed(of_x, index, grad_x, x, len(tiles))
                sums = add_gradients(sums, parts, len(tiles) > 1)
                del of_x, parts
        return (
            None,
            None,
            grad_x,
            *(total.to(p.dtype) for total, p in zip(sums, tiling.trained, strict=True)),
        )


def add_gradients(
    sums: list[torch.Tensor], parts: list[torch.Tensor], several: bool
) -> list[torch.Tensor]:
    """In fp32, if there are several tiles. `sums` is empty at the first."""
    for total, part in zip(sums, parts, strict=False):
        total += part
    return sums or [part.to(torch.float32, copy=True) if several else part for part in parts]


def placed(
    part: torch.Tensor, index: Index, whole: torch.Tensor | None, x: torch.Tensor, parts: int
) -> torch.Tensor:
    if parts == 1:
        return part.detach()  # were it a view, autograd would let nothing be added to it in place
    whole = part.new_empty(*x.shape[:-1], part.shape[-1]) if whole is None else whole
    whole[index] = part
    return whole
