"""Checkpoints that are released in MXFP4 or in block-scaled FP8. They stay so in the shard.

Both are only cast and multiplied by their scales, which needs no card with arithmetic in those formats.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig
from transformers.quantizers.quantizers_utils import should_convert_module

from safetune.errors import UserError
from safetune.model.skeleton import head_of
from safetune.model.weights.stored import Stored, by_rows, joined, zeros
from safetune.recipe.schema import Json

FP8 = torch.float8_e4m3fn
MX_BLOCK = 32
FORMATS = {"fp8": "FP8", "mxfp4": "MXFP4"}


@dataclass(frozen=True)
class ScaledLayout:
    """The bytes are the scales, then the values. The shapes are those that `expand` takes."""

    kind: Literal["fp8", "mxfp4"]
    values: tuple[int, ...]
    scales: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    @property
    def values_at(self) -> int:
        return math.prod(self.scales) * (4 if self.kind == "fp8" else 1)

    @property
    def size(self) -> int:
        return self.values_at + math.prod(self.values)

    def dequantize(self, data: torch.Tensor, experts: slice = slice(None)) -> torch.Tensor:
        values, scales = data[self.values_at :], data[: self.values_at]
        if self.kind == "fp8":
            values, scales = values.view(FP8), scales.view(torch.float32)
        return self.expand(values.view(self.values)[experts], scales.view(self.scales)[experts])

    def expand(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """FP8: [..., rows, columns], on a grid that divides both.

        MXFP4: [experts, out, blocks, 16] bytes with an exponent for each block, to gpt-oss's [experts, in, out].
        """
        if self.kind == "fp8":
            blocks = (
                values.to(self.dtype)
                .unflatten(-1, (scales.shape[-1], -1))
                .unflatten(-3, (scales.shape[-2], -1))
            )
            return blocks.mul_(scales[..., :, None, :, None]).view(values.shape)
        powers = scales.to(self.dtype).sub_(127).exp2_()
        pairs = F.embedding(values.int(), _pairs(self.dtype, values.device))
        return pairs.mul_(powers[..., None, None]).flatten(2).mT


@cache
def _pairs(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[256, 2]: the two E2M1 values in a byte, the low four bits first."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=dtype, device=device)
    signed = torch.cat([sizes, -sizes])
    return torch.stack([signed.repeat(16), signed.repeat_interleave(16)], dim=1)


@dataclass(frozen=True)
class Scaled(Stored):
    """Reading it gives the dequantized values."""

    packing: ScaledLayout
    values: Stored
    scales: Stored

    def packed(self) -> Stored:
        def scale_bytes(start: int, stop: int) -> torch.Tensor:
            width = self.packing.values_at // math.prod(self.scales.shape)
            covering = self.scales.read(start // width, -(-stop // width))
            return covering.view(torch.uint8)[start % width :][: stop - start]

        values = Stored(
            self.values.shape, lambda start, stop: self.values.read(start, stop).view(torch.uint8)
        )
        return joined(
            [Stored((self.packing.values_at,), scale_bytes), values], (self.packing.size,)
        )


def scaled(kind: Literal["fp8", "mxfp4"], values: Stored, scales: Stored) -> Scaled:
    packing, step = (
        ScaledLayout(kind, values.shape, scales.shape),
        values.shape[0] // scales.shape[0],
    )
    shape = (
        values.shape
        if kind == "fp8"
        else (values.shape[0], MX_BLOCK * values.shape[2], values.shape[1])
    )

    def expanded(rows: slice) -> torch.Tensor:
        return packing.expand(
            values.rows(rows), scales.rows(slice(rows.start // step, rows.stop // step))
        )

    return Scaled(shape, by_rows(shape, expanded, step).read, packing, values, scales)


def stored_quantization(config: PreTrainedConfig) -> Json:
    found = (
        getattr(part, "quantization_config", None)
        for part in (config, config.get_text_config(decoder=True))
    )
    return next(filter(None, found), {})


def join_scaled(tensors: Mapping[str, Stored], config: PreTrainedConfig) -> dict[str, Stored]:
    """Present each such weight, with its scales, as one tensor."""
    settings, found = stored_quantization(config), dict(tensors)
    if settings.get("quant_method") == "mxfp4":
        for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
            values, scales = found.pop(f"{name}_blocks"), found.pop(f"{name}_scales", None)
            if (
                not scales
                or values.shape != (*scales.shape, MX_BLOCK // 2)
                or len(scales.shape) != 3
            ):
                raise UserError(
                    f"The checkpoint's {name}_scales is missing, or does not fit {name}_blocks."
                )
            found[name] = scaled("mxfp4", values, scales)
    if settings.get("quant_method") == "fp8":
        for key, values in tensors.items():
            if f"{key}_scale_inv" in tensors:
                scales = _on_even_grid(
                    key, values.shape, found.pop(f"{key}_scale_inv"), _block(settings)
                )
                found[key] = scaled("fp8", Stored(values.shape, _only_fp8(key, values)), scales)
            elif key.endswith("activation_scale"):  # activations are never quantized here
                del found[key]
            elif (
                not key.endswith("_scale_inv")
                and values.dtype.is_floating_point
                and values.dtype.itemsize == 1
            ):
                raise UserError(f"The checkpoint's {key} is in FP8, and has no {key}_scale_inv.")
    return found


def _only_fp8(key: str, values: Stored) -> Callable[[int, int], torch.Tensor]:
    def read(start: int, stop: int) -> torch.Tensor:
        if (part := values.read(start, stop)).dtype != FP8:
            raise UserError(
                f"The checkpoint's {key} has FP8's scales, but is {part.dtype} and not {FP8}."
            )
        return part

    return read


def _block(settings: Json) -> list[int]:
    """A checkpoint with no size of block has one scale for each matrix."""
    return settings.get("weight_block_size", [128, 128]) or [2**31, 2**31]


def _grid(shape: tuple[int, ...], block: list[int]) -> list[range]:
    """Where the blocks begin, down and across. Where the last is short, all are cut so that they are of one size."""
    return [
        range(0, n, math.gcd(n, size) if n > size else n)
        for n, size in zip(shape[-2:], block, strict=True)
    ]


def _on_even_grid(key: str, shape: tuple[int, ...], scales: Stored, block: list[int]) -> Stored:
    """In fp32, whatever they were stored in."""
    stored = (*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], block, strict=False)))
    if len(shape) < 2 or math.prod(scales.shape) != math.prod(stored):
        raise UserError(
            f"The checkpoint's {key}_scale_inv is {list(scales.shape)}, not {list(stored)}."
        )
    down, across = _grid(shape, block)

    def read(start: int, stop: int) -> torch.Tensor:
        whole = scales.whole().view(stored)
        whole = (whole.float() - 127).exp2() if whole.dtype == torch.uint8 else whole.float()
        rows, columns = torch.tensor(down) // block[0], torch.tensor(across) // block[1]
        return whole[..., rows[:, None], columns].reshape(-1)[start:stop]

    return Stored((*shape[:-2], len(down), len(across)), read)


def as_released(model: nn.Module, name: str, like: Stored) -> Stored:
    """For a plan, which reads no checkpoint: zeros in the format that the config gives this tensor."""
    settings, (path, _, _), shape = (
        stored_quantization(model.config),
        name.rpartition("."),
        like.shape,
    )
    module = model.get_submodule(path)
    skipped = settings.get("modules_to_not_convert") or settings.get("ignored_layers")
    is_stack = len(shape) == 3 and path.endswith("experts")
    is_linear = len(shape) == 2 and type(module) is nn.Linear and module is not head_of(model)
    if (
        settings.get("quant_method") == "mxfp4"
        and is_stack
        and should_convert_module(path, skipped)
    ):
        blocks = shape[0], shape[2], shape[1] // MX_BLOCK
        return scaled(
            "mxfp4", zeros((*blocks, MX_BLOCK // 2), torch.uint8), zeros(blocks, torch.uint8)
        )
    if (
        settings.get("quant_method") == "fp8"
        and (is_stack or is_linear)
        and should_convert_module(path, skipped)
    ):
        return scaled(
            "fp8",
            zeros(shape, FP8),
            zeros((*shape[:-2], *map(len, _grid(shape, _block(settings)))), torch.float32),
        )
    return like
