"""Block-scaled FP8, as DeepSeek and Qwen release it: a byte a value, and a scale for each block.

The values are only looked up and multiplied, so the GPU needs no arithmetic in this format.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from safetune.errors import UserError
from safetune.model.weights.formats.lookup import look_up_e4m3
from safetune.model.weights.formats.protocol import (
    ALL_EXPERTS,
    CheckpointFormat,
    Experts,
    QuantizedTensor,
    QuantLayout,
    expert_spans,
)
from safetune.model.weights.stored import (
    Stored,
    as_bytes,
    by_rows,
    concatenated,
    transposed_stack,
    zeros,
)
from safetune.recipe.schema import Recipe

FP8 = torch.float8_e4m3fn
FP8_IN_FILES = "F8_E4M3"
EXPONENT_BIAS = 127  # of scales that are stored as a byte, which is a power of two
LARGER_THAN_ANY_MATRIX = 2**31


class BlockSize(NamedTuple):
    """The part of a matrix that shares one scale."""

    rows: int
    columns: int


@dataclass(frozen=True)
class Fp8Layout(QuantLayout):
    """The bytes are the scales in fp32, and then the values."""

    shape: tuple[int, ...]  # [..., rows, columns]
    scales_shape: tuple[int, ...]  # [..., blocks down, blocks across], which divide those

    bits = 8
    name = "FP8"

    @property
    def values_offset(self) -> int:
        return math.prod(self.scales_shape) * torch.float32.itemsize

    @property
    def nbytes(self) -> int:
        return self.values_offset + math.prod(self.shape)

    def dequantize(self, data: torch.Tensor, experts: Experts = ALL_EXPERTS) -> torch.Tensor:
        scales = data[: self.values_offset].view(torch.float32).view(self.scales_shape)
        values = data[self.values_offset :].view(self.shape)
        return _expand(values[experts], scales[experts], self.dtype)

    def of_experts(self, experts: Sequence[int]) -> tuple[QuantLayout, list[range]]:
        spans = expert_spans(range(self.values_offset), self.shape[0], experts)
        spans += expert_spans(range(self.values_offset, self.nbytes), self.shape[0], experts)
        shape = (len(experts), *self.shape[1:])
        scales_shape = (len(experts), *self.scales_shape[1:])
        return replace(self, shape=shape, scales_shape=scales_shape), spans


def _expand(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Multiply [..., rows, columns] by the [..., blocks down, blocks across] scales."""
    scales_by_row = scales.repeat_interleave(values.shape[-2] // scales.shape[-2], dim=-2)
    return look_up_e4m3(values.view(torch.uint8), scales_by_row, dtype)


@dataclass(frozen=True)
class Fp8Tensor(QuantizedTensor):
    """A matrix or a stack of experts, with its fp32 scales."""

    values: Stored
    scales: Stored

    def layout_bytes(self) -> Stored:
        parts = [as_bytes(self.scales, torch.float32), as_bytes(self.values, FP8)]
        return concatenated(parts, (self.layout.nbytes,))

    @classmethod
    def stack(cls, parts: Sequence[QuantizedTensor], shape: tuple[int, ...]) -> Stored:
        matrices = [part for part in parts if isinstance(part, Fp8Tensor)]
        expert_count = shape[0]
        matrices_per_expert = len(matrices) // expert_count  # two where gate and up are fused
        blocks_down, blocks_across = matrices[0].scales.shape
        scales_shape = (expert_count, matrices_per_expert * blocks_down, blocks_across)
        values = concatenated([matrix.values for matrix in matrices], shape)
        scales = concatenated([matrix.scales for matrix in matrices], scales_shape)
        return _join(values, scales)

    def transposed_stack(self) -> Stored:
        return _join(transposed_stack(self.values), transposed_stack(self.scales))


def _join(values: Stored, scales: Stored) -> Fp8Tensor:
    layout = Fp8Layout(values.shape, scales.shape)
    rows_per_scale = values.shape[0] // scales.shape[0]

    def dense_rows(rows: slice) -> torch.Tensor:
        scale_rows = slice(rows.start // rows_per_scale, rows.stop // rows_per_scale)
        return _expand(values.rows(rows), scales.rows(scale_rows), layout.dtype)

    dense = by_rows(values.shape, dense_rows, step=rows_per_scale)
    return Fp8Tensor(values.shape, dense.read, layout, values, scales)


class Fp8Format(CheckpointFormat):
    """A checkpoint that has a tensor `KEY_scale_inv` beside each weight `KEY` that is in FP8."""

    quant_method = "fp8"
    name = Fp8Layout.name

    @property
    def block_size(self) -> BlockSize:
        sizes = self.settings.get("weight_block_size", [128, 128])
        if not sizes:  # there is one scale for each matrix
            return BlockSize(LARGER_THAN_ANY_MATRIX, LARGER_THAN_ANY_MATRIX)
        return BlockSize(*sizes)

    def unsupported_variant(self) -> str | None:
        in_config = getattr(self.config, "expert_dtype", "fp8")
        if self.settings.get("expert_dtype", in_config) != "fp8":
            return "FP8 and experts in FP4"
        return None

    def adopt(self, recipe: Recipe) -> Recipe:
        if recipe.adapter.init == "pissa" and recipe.model.quantize == "none":
            raise UserError(
                f"adapter.init: pissa rewrites weights, and {recipe.model.path} has them in FP8. "
                "Set model.quantize=nf4."
            )
        return recipe

    def join_tensors(
        self, tensors: Mapping[str, Stored], model: PreTrainedModel
    ) -> dict[str, Stored]:
        joined = dict(tensors)
        for key, stored in tensors.items():
            if f"{key}_scale_inv" in tensors:
                stored_scales = joined.pop(f"{key}_scale_inv")
                joined[key] = join_fp8(key, stored, stored_scales, self.block_size)
            elif key.endswith("activation_scale"):  # activations are never quantized here
                del joined[key]
            elif not key.endswith("_scale_inv") and _is_8_bit_float(stored.dtype):
                raise UserError(f"The checkpoint's {key} is in FP8, and has no {key}_scale_inv.")
        return joined

    def zeros(self, path: str, shape: tuple[int, ...]) -> QuantizedTensor | None:
        if not self.is_quantized(path):
            return None
        return zero_fp8(shape, self.block_size)


def join_fp8(key: str, values: Stored, scales: Stored, block: BlockSize) -> Fp8Tensor:
    """Return the checkpoint's weight `key`, from its values and a scale for each block."""
    even_scales = _scales_on_even_grid(key, values.shape, scales, block)
    return _join(_checked_values(key, values), even_scales)


def zero_fp8(shape: tuple[int, ...], block: BlockSize) -> Fp8Tensor:
    """Return a matrix or a stack of zeros, for a plan."""
    *experts, rows, columns = shape
    blocks_down = len(_even_block_starts(rows, block.rows))
    blocks_across = len(_even_block_starts(columns, block.columns))
    scales = zeros((*experts, blocks_down, blocks_across), torch.float32)
    return _join(zeros(shape, FP8), scales)


def _is_8_bit_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _checked_values(key: str, values: Stored) -> Stored:
    """Return the same tensor, which is refused when it is read if it is not in FP8."""

    def read(start: int, stop: int) -> torch.Tensor:
        part = values.read(start, stop)
        if part.dtype != FP8:
            raise UserError(
                f"The checkpoint's {key} has FP8's scales, but is {part.dtype} and not {FP8}."
            )
        return part

    if values.extents and values.extents[0].dtype == FP8_IN_FILES:
        return values
    return Stored(values.shape, read)


def _even_block_starts(length: int, block_length: int) -> range:
    """Return where blocks begin along one side of a matrix.

    Where the last block would be short, all are cut smaller so that they are of one size.
    """
    if length <= block_length:
        return range(0, length, length)
    return range(0, length, math.gcd(length, block_length))


def _scales_on_even_grid(
    key: str, shape: tuple[int, ...], scales: Stored, block: BlockSize
) -> Stored:
    """Return a weight's scales in fp32, with one for each block of `_even_block_starts`."""
    stored_grid = [math.ceil(side / size) for side, size in zip(shape[-2:], block, strict=False)]
    stored_shape = [*shape[:-2], *stored_grid]
    if len(shape) < 2 or scales.numel != math.prod(stored_shape):
        raise UserError(
            f"The checkpoint's {key}_scale_inv is {list(scales.shape)}, not {stored_shape}."
        )
    row_starts = _even_block_starts(shape[-2], block.rows)
    column_starts = _even_block_starts(shape[-1], block.columns)

    even_shape = (*shape[:-2], len(row_starts), len(column_starts))
    is_fp32_in_file = bool(scales.extents) and scales.extents[0].dtype == "F32"
    if is_fp32_in_file and scales.shape == even_shape:  # then they can be read where they lie
        return scales

    def read(start: int, stop: int) -> torch.Tensor:
        grid = scales.whole().view(stored_shape)
        if grid.dtype == torch.uint8:
            grid = (grid.float() - EXPONENT_BIAS).exp2()
        grid = grid.float()
        rows = torch.tensor(row_starts) // block.rows
        columns = torch.tensor(column_starts) // block.columns
        return grid[..., rows[:, None], columns].reshape(-1)[start:stop]

    return Stored(even_shape, read)
