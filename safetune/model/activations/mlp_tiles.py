"""Chooses which MLPs and RMS norms run a few tokens at a time, and how large their tiles are."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from safetune.model.activations.recompute import Recompute
from safetune.model.activations.tiling import Tile, TileIndex, Tiling
from safetune.model.experts.stacks import has_interface
from safetune.model.kernels.norms import fused_rms_norm
from safetune.model.weights.linear import linear_layers
from safetune.model.weights.quantized_linear import QuantizedLinear
from safetune.recipe.schema import MemorySection

MIN_TILE_TOKENS = 256  # fewer rows than this leave a GPU's matrix products waiting for memory
TILE_ELEMENTS = 2**23
MAX_TILES = 8  # with more, attention's activations set the peak and tiles only cost time
# What families call a norm of the MLP's output. The start-up proof checks that it is one.
OUTPUT_NORM_NAMES = ("post_feedforward_layernorm", "post_mlp_layernorm")

Forward = Callable[[Tensor], Tensor]


@dataclass
class TiledForward:
    """The forward of a module that treats each token alone, in equal tiles of tokens.

    Ranks may differ in their number of tiles.
    """

    tiling: Tiling
    forward: Forward
    max_untiled_tokens: int
    tile_tokens: int
    max_tiles: int | None = None  # tiles grow beyond `tile_tokens` to stay within this

    def __call__(self, x: Tensor) -> Tensor:
        """Map [..., width] to [..., any width]."""
        tokens = x.shape[:-1].numel()
        # ZeRO reduces gradients in the order in which they arrive. So if the module learns, a rank
        # with one tile must take the same path as a rank with several.
        learns = self.tiling.module.training and self.tiling.trained
        if tokens <= self.max_untiled_tokens and not learns:
            return self.forward(x)
        tile_count = math.ceil(tokens / self.tile_tokens)
        if self.max_tiles:
            tile_count = min(tile_count, self.max_tiles)
        bounds = [tokens * index // tile_count for index in range(tile_count + 1)]
        tiles = [
            Tile(TileIndex(slice(None), slice(start, stop)), self.forward)
            for start, stop in pairwise(bounds)
        ]
        return self.tiling.run(tiles, x.reshape(1, tokens, -1)).view(*x.shape[:-1], -1)


def tiled_parts(
    block: nn.Module, memory: MemorySection, max_tokens: int, *, skip_unneeded: bool
) -> dict[nn.Module, Forward]:
    """Return a tiled forward for each of a block's MLPs and RMS norms.

    `max_tokens` is the most that the block computes at once. If it is small, nothing is tiled.
    """
    parts = [module for module in block.children() if _is_position_wise(module)]
    layers = []
    for part in parts:
        layers += linear_layers(part)
    widths = [layer.out_features for layer in layers] or [1]
    dequantized_once = []
    if memory.dequantize_once:
        dequantized_once = [layer for layer in layers if isinstance(layer, QuantizedLinear)]

    tile_tokens = memory.tile_tokens or max(MIN_TILE_TOKENS, TILE_ELEMENTS // max(widths))
    tiles_pay_above = tile_tokens
    if dequantized_once and not memory.tile_tokens:
        # An MLP's dequantized weights take about as much memory as its activations do for half as
        # many tokens as the model is wide.
        tiles_pay_above = max(tile_tokens, min(widths) // 2)
    if max_tokens <= tiles_pay_above:
        return {}

    output_norm = _output_norm(block, parts)
    forwards: dict[nn.Module, Forward] = {}
    for part in parts:
        if part is output_norm:
            forwards[part] = _unchanged
            continue
        own_layers = [layer for layer in linear_layers(part) if layer in dequantized_once]
        tiling = Tiling(part, Recompute(skip_unneeded=skip_unneeded), own_layers)
        compute_tile = part.forward
        if output_norm is not None and part is block.mlp:
            compute_tile = partial(_normed, output_norm.forward, part.forward)
        forward = TiledForward(tiling, compute_tile, tile_tokens, tile_tokens)
        if _is_fused_norm(part):
            # Its kernel makes no temporaries, so more tiles would only copy its output. One tile
            # still spares a CPU, which has no such kernel, from keeping an fp32 copy.
            forward.max_tiles = 1
        elif not memory.tile_tokens:  # a size that the user has set is used as it is
            forward.max_tiles = MAX_TILES
            if _is_norm(part):  # it is narrower than the MLP, so as much memory holds more tokens
                forward.tile_tokens = tile_tokens * max(widths) // min(widths)
        forwards[part] = forward
    return forwards


def tiled_final_norms(
    model: nn.Module, blocks: Sequence[nn.Module], tile_tokens: int
) -> dict[nn.Module, TiledForward]:
    """Return a tiled forward for each norm beside the list of blocks, which no checkpoint covers.

    A fused norm is left out, since it keeps only its input anyway.
    """
    forwards = {}
    for module in model.modules():
        children = list(module.children())
        if not any(blocks[-1] in set(child.children()) for child in children):
            continue
        for child in children:
            if _is_position_wise(child) and _is_norm(child) and not _is_fused_norm(child):
                tiling = Tiling(child, Recompute(skip_unneeded=False))
                forwards[child] = TiledForward(tiling, child.forward, tile_tokens, tile_tokens)
    return forwards


def _output_norm(block: nn.Module, parts: Sequence[nn.Module]) -> nn.Module | None:
    """Return the frozen norm that follows the block's MLP, as in Gemma, if there is one.

    It runs within the MLP's tiles. Outside them its backward would need the MLP's whole output, and
    a block's recompute would run the MLP for that alone.
    """
    norms = [part for name, part in block.named_children() if name.startswith(OUTPUT_NORM_NAMES)]
    if len(norms) != 1 or getattr(block, "mlp", None) not in parts:
        return None
    (norm,) = norms
    if norm not in parts or any(weight.requires_grad for weight in norm.parameters()):
        return None
    return norm


def _normed(norm: Forward, mlp: Forward, x: Tensor) -> Tensor:
    return norm(mlp(x))


def _unchanged(x: Tensor) -> Tensor:
    return x


def _is_norm(position_wise: nn.Module) -> bool:
    return not list(position_wise.children())


def _is_fused_norm(position_wise: nn.Module) -> bool:
    """Gemma's norm does not count, since it makes fp32 temporaries unless it is compiled."""
    return getattr(position_wise.forward, "func", None) is fused_rms_norm


def _is_position_wise(module: nn.Module) -> bool:
    """Accept plain MLPs and RMS norms only: no experts, convolutions or second inputs."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    class_name = type(module).__name__
    if class_name.endswith("RMSNorm"):  # written in Python, these keep an fp32 copy of their input
        return True
    if not class_name.endswith("MLP"):
        return False
    for layer in module.modules():
        if isinstance(layer, nn.Conv1d | nn.ModuleList) or has_interface(layer):
            return False
    return all(parameter.dim() <= 2 for parameter in module.parameters())
