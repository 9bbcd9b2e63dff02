"""The layouts of compressed-tensors' integers and of NVFP4. Both store a weight as [out, in]."""

from dataclasses import dataclass
from enum import Enum, auto

import torch

from safetune.model.weights.formats.integers import (
    IntegerLayout,
    Integers,
    unpack_across,
    unpack_down,
)
from safetune.model.weights.formats.lookup import look_up_e2m1
from safetune.model.weights.formats.matrices import MatrixLayout, Part, Parts

NVFP4_GROUP_SIZE = 16


class StoredZeroPoints(Enum):
    """Whether and how a layer has `weight_zero_point`."""

    NONE = auto()
    INT8 = auto()
    PACKED = auto()  # as the codes are, but along the outputs


@dataclass(frozen=True, kw_only=True)
class CompressedIntegerLayout(IntegerLayout):
    """The codes are signed bytes in `weight`, or else unsigned ones packed in `weight_packed`."""

    packed: bool
    one_scale: bool  # for the whole matrix
    zero_points: StoredZeroPoints

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    def parts(self) -> list[Part]:
        if self.packed:
            words = self.word_count(self.in_features)
            codes = Part("weight_packed", torch.int32, (self.out_features, words), output_dim=0)
        else:
            codes = Part("weight", torch.int8, (self.out_features, self.in_features), output_dim=0)
        scales = Part("weight_scale", self.scale_dtype, (self.out_features, self.group_count), 0)
        if self.one_scale:
            scales = Part("weight_scale", self.scale_dtype, (1, 1))
        parts = [codes, scales]

        if self.zero_points is StoredZeroPoints.INT8:
            parts.append(Part("weight_zero_point", torch.int8, scales.shape, scales.output_dim))
        elif self.zero_points is StoredZeroPoints.PACKED:
            shape = (self.word_count(self.out_features), self.group_count)
            parts.append(Part("weight_zero_point", torch.int32, shape, 0, self.codes_per_word))
        if self.reordered:
            parts.append(Part("weight_g_idx", torch.int32, (self.in_features,)))
        return parts

    def unpack(self, parts: Parts) -> Integers:
        scales = parts["weight_scale"]
        if self.packed:
            codes = unpack_across(parts["weight_packed"], self.bits)[..., : self.in_features]
            code_of_zero = 2 ** (self.bits - 1)
        else:
            codes = parts["weight"]
            code_of_zero = 0

        zero_points = code_of_zero
        if self.zero_points is StoredZeroPoints.INT8:
            zero_points = parts["weight_zero_point"].short() + code_of_zero
        elif self.zero_points is StoredZeroPoints.PACKED:
            output_count = scales.shape[-2]
            zero_points = unpack_down(parts["weight_zero_point"], self.bits)[..., :output_count, :]
        return Integers(codes, scales, zero_points, parts.get("weight_g_idx"))


@dataclass(frozen=True, kw_only=True)
class Nvfp4Layout(MatrixLayout):
    """4-bit floats, with a scale in FP8 for each 16, which a scale for the whole matrix divides."""

    bits = 4
    name = "NVFP4"

    def parts(self) -> list[Part]:
        values_shape = (self.out_features, self.in_features // 2)
        scales_shape = (self.out_features, self.in_features // NVFP4_GROUP_SIZE)
        return [
            Part("weight_packed", torch.uint8, values_shape, output_dim=0),
            Part("weight_scale", torch.float8_e4m3fn, scales_shape, output_dim=0),
            Part("weight_global_scale", torch.float32, (1, 1)),
        ]

    def expand(self, parts: Parts, output_count: int) -> torch.Tensor:
        scales = parts["weight_scale"].float().div_(parts["weight_global_scale"])
        return look_up_e2m1(parts["weight_packed"], scales, self.dtype).flatten(1, 2)
