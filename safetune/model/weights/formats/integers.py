"""What GPTQ, AWQ and compressed-tensors share: a weight is (code − zero point) × scale.

A group of one output's inputs has one scale and one zero point. The formats differ only in how they
pack their codes into words, and words are read as little-endian bytes.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from safetune.cluster.device import stands_for_a_gpu
from safetune.cluster.rehearsal import equal_rounds
from safetune.model.weights.formats.matrices import OUTPUT_STEP, MatrixLayout, Parts

# So many values are unpacked at one time, which bounds the scratch memory. A GPU needs enough to
# hide its launches. A CPU's kernels first copy each input into the widest dtype.
VALUES_AT_ONCE_ON_A_GPU = 2**25
VALUES_AT_ONCE_ON_A_CPU = 2**19
WORD_BITS = 32
WORD_BYTES = 4
NIBBLE_BITS = 4
LOW_NIBBLE = 0x0F


class Integers(NamedTuple):
    """A matrix's unpacked tensors. They may have any strides."""

    codes: torch.Tensor  # [..., outputs, in]
    scales: torch.Tensor  # [..., outputs, groups]
    zero_points: torch.Tensor | int  # as the scales, or one for all
    # [..., in]: each input's group, where activation order has scattered the groups.
    groups_of_inputs: torch.Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class IntegerLayout(MatrixLayout):
    """A subclass lists the parts, and unpacks them."""

    code_bits: int  # as stored
    group_size: int  # the last group may be shorter
    scale_dtype: torch.dtype = torch.float16
    reordered: bool = False  # whether a tensor gives each input's group

    # Whether the format stores [in, out]. The dense weight then lies in memory that way too,
    # which a matrix product takes as it is.
    input_major: ClassVar[bool] = False

    @abstractmethod
    def unpack(self, parts: Parts) -> Integers:
        """Return the parts with one element for each code and each zero point."""

    @property
    def bits(self) -> int:
        return self.code_bits

    @property
    def group_count(self) -> int:
        return math.ceil(self.in_features / self.group_size)

    @property
    def codes_per_word(self) -> int:
        return WORD_BITS // self.code_bits

    def word_count(self, code_count: int) -> int:
        """Return how many words hold so many codes."""
        return math.ceil(code_count / self.codes_per_word)

    def expand(self, parts: Parts, output_count: int) -> torch.Tensor:
        any_part = next(iter(parts.values()))
        expert_count = len(any_part)
        rows = self.fused * output_count
        if self.input_major:
            dense = any_part.new_empty(expert_count, self.in_features, rows, dtype=self.dtype).mT
        else:
            dense = any_part.new_empty(expert_count, rows, self.in_features, dtype=self.dtype)

        by_matrix = dense.unflatten(1, (self.fused, output_count))
        for outputs in equal_rounds(_output_ranges(by_matrix)):
            narrowed = {}
            for part in self.parts_in_order:
                narrowed[part.suffix] = part.narrow(parts[part.suffix], outputs)
            self._write(self.unpack(narrowed), by_matrix[:, :, outputs])
        return dense

    def _write(self, integers: Integers, dense: torch.Tensor) -> None:
        """Write the values into `dense`, [experts, fused, outputs, in]."""
        codes, scales, zero_points, groups_of_inputs = integers

        # code × scale − zero point × scale takes one pass over the weight, where subtracting first
        # takes two. Every step is exact in this dtype, so the only rounding is that into `dense`.
        exact_dtype = torch.float64 if scales.dtype == torch.float32 else torch.float32
        offsets = scales.to(exact_dtype).mul_(zero_points).neg_()

        if groups_of_inputs is not None:
            offsets = self._for_each_input(offsets, groups_of_inputs)
            scales = self._for_each_input(scales, groups_of_inputs)
            torch.addcmul(offsets, codes, scales, out=dense)
            return

        full_groups, left_over = divmod(self.in_features, self.group_size)
        end = self.in_features - left_over
        by_group = (full_groups, self.group_size)
        torch.addcmul(
            offsets[..., :full_groups, None],
            codes[..., :end].unflatten(-1, by_group),
            scales[..., :full_groups, None],
            out=dense[..., :end].unflatten(-1, by_group),
        )
        if left_over:
            torch.addcmul(
                offsets[..., -1:], codes[..., end:], scales[..., -1:], out=dense[..., end:]
            )

    def _for_each_input(self, by_group: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        """Turn [..., outputs, groups] into [..., outputs, in], in the dense weight's own order."""
        *leading, output_count, _ = by_group.shape
        index = groups.long()[..., None, :].expand(*leading, output_count, self.in_features)
        if self.input_major:
            return by_group.mT.gather(-2, index.mT).mT
        return by_group.gather(-1, index)


def _output_ranges(dense: torch.Tensor) -> list[slice]:
    """Cut the outputs of [experts, fused, outputs, in] into ranges that are expanded at once."""
    values_at_once = VALUES_AT_ONCE_ON_A_CPU
    if stands_for_a_gpu(dense.device):
        values_at_once = VALUES_AT_ONCE_ON_A_GPU
    output_count = dense.shape[2]
    range_count = max(math.ceil(dense.numel() / values_at_once), 1)
    length = math.ceil(output_count / range_count / OUTPUT_STEP) * OUTPUT_STEP
    starts = range(0, output_count, length)
    return [slice(start, min(start + length, output_count)) for start in starts]


def inputs_in_a_group(group_size: int | None, in_features: int) -> int:
    """Return the size of a group. In the settings, -1 or nothing means all of a row."""
    if group_size is None or group_size <= 0:
        return in_features
    return min(group_size, in_features)


def split_nibbles(packed: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> None:
    """Write the two halves of each byte into `low` and `high`, which have its shape."""
    torch.bitwise_and(packed, LOW_NIBBLE, out=low)
    torch.bitwise_right_shift(packed, NIBBLE_BITS, out=high)


def unpack_across(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Turn [..., rows, words] into uint8 [..., rows, codes], with a word's lowest bits first."""
    packed = words.view(torch.uint8)
    if bits > NIBBLE_BITS:
        return packed
    codes = packed.new_empty(*packed.shape, 2)
    split_nibbles(packed, codes[..., 0], codes[..., 1])
    return codes.flatten(-2)


def unpack_down(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Turn [..., words, columns] into uint8 [..., codes, columns], with the lowest bits first."""
    packed = words.view(torch.uint8).unflatten(-1, (-1, WORD_BYTES)).mT  # [..., words, 4, columns]
    if bits > NIBBLE_BITS:
        return packed.flatten(-3, -2)
    codes = packed.new_empty(*packed.shape[:-1], 2, packed.shape[-1])
    split_nibbles(packed, codes[..., 0, :], codes[..., 1, :])
    return codes.flatten(-4, -2)
