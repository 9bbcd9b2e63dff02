"""MXFP4, in which gpt-oss's experts are released: 4-bit floats, with a power of two for each 32.

The values are only looked up and multiplied, so the GPU needs no arithmetic in this format.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from safetune.errors import UserError
from safetune.model.weights.formats.lookup import look_up_e2m1
from safetune.model.weights.formats.protocol import (
    ALL_EXPERTS,
    CheckpointFormat,
    Experts,
    QuantizedTensor,
    QuantLayout,
    expert_spans,
)
from safetune.model.weights.stored import Stored, by_rows, concatenated, zeros
from safetune.recipe.schema import Recipe

BLOCK_VALUES = 32  # share one scale
BLOCK_BYTES = BLOCK_VALUES // 2


@dataclass(frozen=True)
class Mxfp4Layout(QuantLayout):
    """The bytes are the blocks' exponents, and then the blocks' values."""

    scales_shape: tuple[int, ...]  # [experts, out, in / 32]

    bits = 4
    name = "MXFP4"

    @property
    def nbytes(self) -> int:
        return math.prod(self.scales_shape) * (1 + BLOCK_BYTES)

    def dequantize(self, data: torch.Tensor, experts: Experts = ALL_EXPERTS) -> torch.Tensor:
        values_offset = math.prod(self.scales_shape)
        scales = data[:values_offset].view(self.scales_shape)
        values = data[values_offset:].view(*self.scales_shape, BLOCK_BYTES)
        return _expand(values[experts], scales[experts], self.dtype)

    def of_experts(self, experts: Sequence[int]) -> tuple[QuantLayout, list[range]]:
        expert_count, *expert_shape = self.scales_shape
        values_offset = math.prod(self.scales_shape)
        spans = expert_spans(range(values_offset), expert_count, experts)
        spans += expert_spans(range(values_offset, self.nbytes), expert_count, experts)
        return replace(self, scales_shape=(len(experts), *expert_shape)), spans


def _expand(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Turn [experts, out, blocks, 16] bytes and their scales into gpt-oss's [experts, in, out]."""
    powers = scales.view(torch.float8_e8m0fnu).float()
    return look_up_e2m1(values.flatten(2), powers, dtype).mT


@dataclass(frozen=True)
class Mxfp4Tensor(QuantizedTensor):
    """A stack of experts, from the checkpoint's `_blocks` and `_scales`."""

    values: Stored
    scales: Stored

    def layout_bytes(self) -> Stored:
        return concatenated([self.scales, self.values], (self.layout.nbytes,))


def _join(values: Stored, scales: Stored) -> Mxfp4Tensor:
    layout = Mxfp4Layout(scales.shape)
    expert_count, out_features, blocks = scales.shape
    shape = (expert_count, blocks * BLOCK_VALUES, out_features)

    def dense_experts(experts: slice) -> torch.Tensor:
        return _expand(values.rows(experts), scales.rows(experts), layout.dtype)

    return Mxfp4Tensor(shape, by_rows(shape, dense_experts).read, layout, values, scales)


class Mxfp4Format(CheckpointFormat):
    """A checkpoint whose stacks of experts are in MXFP4, and whose other weights are dense."""

    quant_method = "mxfp4"
    name = Mxfp4Layout.name

    def adopt(self, recipe: Recipe) -> Recipe:
        return recipe  # PiSSA works too, since it rewrites no expert

    def join_tensors(
        self, tensors: Mapping[str, Stored], model: PreTrainedModel
    ) -> dict[str, Stored]:
        joined = dict(tensors)
        for key, values in tensors.items():
            if not key.endswith("_blocks"):
                continue
            name = key.removesuffix("_blocks")
            del joined[key]
            scales = joined.pop(f"{name}_scales", None)
            if not scales or len(scales.shape) != 3 or values.shape != (*scales.shape, BLOCK_BYTES):
                raise UserError(
                    f"The checkpoint's {name}_scales is missing, or does not fit {name}_blocks."
                )
            joined[name] = _join(values, scales)
        return joined

    def zeros(self, path: str, shape: tuple[int, ...]) -> QuantizedTensor | None:
        if len(shape) != 3 or not self.is_quantized(path):
            return None
        expert_count, in_features, out_features = shape
        scales_shape = (expert_count, out_features, in_features // BLOCK_VALUES)
        values = zeros((*scales_shape, BLOCK_BYTES), torch.uint8)
        return _join(values, zeros(scales_shape, torch.uint8))

    def key_in_file(self, key: str) -> str:
        return f"{key}_blocks"
