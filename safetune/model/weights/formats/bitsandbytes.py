"""Checkpoints that bitsandbytes saved in 4 bits.

Their layout is in `weights/four_bit.py`, because `model.quantize` puts dense weights in it too.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from safetune.errors import UserError
from safetune.model.weights.formats.protocol import CheckpointFormat, QuantizedTensor, QuantLayout
from safetune.model.weights.four_bit import BLOCK, SCALE_BLOCK, FourBitLayout, copy_overlap
from safetune.model.weights.stored import Stored, in_memory
from safetune.recipe.schema import Json, Recipe


@dataclass(frozen=True)
class _SavedWeight:
    """What bitsandbytes saves for one weight."""

    values: Stored
    absmax: Stored  # the scales, or under double quantization their codes
    nested_absmax: Stored | None  # the scales of those codes
    state: Json

    @property
    def layout(self) -> FourBitLayout:
        return FourBitLayout(
            shape=tuple(self.state["shape"]),
            quant_type=self.state["quant_type"],
            double_quant="nested_offset" in self.state,
            dtype=getattr(torch, self.state["dtype"]),
        )

    def read_bytes(self) -> torch.Tensor:
        """Return all of it as [layout.nbytes] bytes."""
        layout = self.layout
        data = torch.zeros(layout.nbytes, dtype=torch.uint8)
        copy_overlap(data, 0, self.values.whole().reshape(-1).view(torch.uint8), 0)
        scales = self.absmax.whole().view(torch.uint8)
        if layout.double_quant:
            assert self.nested_absmax is not None
            mean = torch.tensor([self.state["nested_offset"]])
            floats = torch.cat([self.nested_absmax.whole(), mean])
            scales = torch.cat([floats.view(torch.uint8), scales])
        data[layout.scales_offset :] = scales
        return data


@dataclass(frozen=True)
class BitsandbytesTensor(QuantizedTensor):
    """A weight in nf4 or fp4. Each read dequantizes all of it."""

    saved: _SavedWeight

    def layout_bytes(self) -> Stored:
        return in_memory(self.saved.read_bytes())

    def layout_for_training(
        self, dtype: torch.dtype, requested: QuantLayout | None
    ) -> QuantLayout | None:
        return requested  # `adopt` has set the recipe's keys to the checkpoint's

    def dense_for_merge(self, dtype: torch.dtype) -> torch.Tensor:
        return self.whole()  # in one read; the writer casts it


class BitsandbytesFormat(CheckpointFormat):
    """A checkpoint that has `KEY.absmax` and `KEY.quant_state.…` beside each weight `KEY`."""

    quant_method = "bitsandbytes"
    name = "bitsandbytes"

    def unsupported_variant(self) -> str | None:
        if not self.settings.get("load_in_4bit"):
            return "bitsandbytes 8-bit"
        return None

    def adopt(self, recipe: Recipe) -> Recipe:
        quant_type = self.settings.get("bnb_4bit_quant_type", "fp4")
        if recipe.model.quantize not in ("none", quant_type):
            raise UserError(
                f"{recipe.model.path} is stored as {quant_type}, "
                f"but model.quantize is {recipe.model.quantize}."
            )
        double_quant = bool(self.settings.get("bnb_4bit_use_double_quant"))
        return recipe.changed({"model.quantize": quant_type, "model.double_quant": double_quant})

    def join_tensors(
        self, tensors: Mapping[str, Stored], model: PreTrainedModel
    ) -> dict[str, Stored]:
        # bitsandbytes holds a Conv1D as [out, in], where the model has [in, out].
        transposed = any(isinstance(module, Conv1D) for module in model.modules())
        joined = dict(tensors)
        for state_key in tensors:
            if ".quant_state.bitsandbytes__" in state_key:
                key = state_key.partition(".quant_state.")[0]
                joined[key] = _join(_pop_weight(joined, key, state_key), transposed=transposed)
        return joined

    def zeros(self, path: str, shape: tuple[int, ...]) -> QuantizedTensor | None:
        return None  # a plan quantizes dense zeros, as `model.quantize` says


def _pop_weight(tensors: dict[str, Stored], key: str, state_key: str) -> _SavedWeight:
    """Take all that belongs to the weight `key` out of `tensors`."""
    state = json.loads(tensors.pop(state_key).whole().numpy().tobytes())
    values = tensors.pop(key, None)
    absmax = tensors.pop(f"{key}.absmax", None)
    nested_absmax = tensors.pop(f"{key}.nested_absmax", None)
    # These tables of codes are constants of bitsandbytes.
    tensors.pop(f"{key}.quant_map", None)
    tensors.pop(f"{key}.nested_quant_map", None)
    lacks_nested_scales = "nested_offset" in state and nested_absmax is None
    if values is None or absmax is None or lacks_nested_scales:
        raise UserError(f"The checkpoint lacks the packed values or the scales of {key}.")
    if state["blocksize"] != BLOCK or state.get("nested_blocksize", SCALE_BLOCK) != SCALE_BLOCK:
        raise UserError(
            f"The checkpoint's 4-bit blocks have {state['blocksize']} values, not {BLOCK}."
        )
    return _SavedWeight(values, absmax, nested_absmax, state)


def _join(saved: _SavedWeight, *, transposed: bool) -> BitsandbytesTensor:
    layout = saved.layout

    def read(start: int, stop: int) -> torch.Tensor:
        matrix = layout.dequantize(saved.read_bytes())
        if transposed:
            matrix = matrix.T
        return matrix.reshape(-1)[start:stop]

    shape = layout.shape[::-1] if transposed else layout.shape
    return BitsandbytesTensor(shape, read, layout, saved)
