"""QLoRA's 4 bits, which `model.quantize` asks for: their layout, and quantizing a rank's shard.

The bytes are those of bitsandbytes, and do not depend on the number of ranks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.rehearsal import equal_rounds
from safetune.cluster.topology import tell
from safetune.compat.deepspeed import is_sharded, local_part, shard_group
from safetune.model.weights.formats.protocol import (
    ALL_EXPERTS,
    Experts,
    QuantizedTensor,
    QuantLayout,
    expert_spans,
    is_stored_as,
)
from safetune.model.weights.stored import Stored, by_rows, in_memory

BLOCK = 64  # values that share a scale
SCALE_BLOCK = 256  # scales that share a scale of their own, under double quantization
NESTED_BLOCK = BLOCK * SCALE_BLOCK  # the values under one such scale
VALUES_PER_BYTE = 2
ALIGNMENT = 16  # bytes, so that the scales can be viewed as floats where they lie
DECODING_ROWS = 64  # up to so many, a product that reads the 4 bits may beat dequantizing them
PRODUCT_TOLERANCE = 0.02  # relative: a few roundings in bf16
QUANTIZED_AT_ONCE = 2**21  # values: bitsandbytes takes up to 14 times their size on a CPU


def _bnb() -> ModuleType:
    return import_module("bitsandbytes.functional")  # slow to import, and only QLoRA needs it


@cache
def _scale_code(device: torch.device) -> torch.Tensor:
    """Return [256]: the value that each byte stands for in a quantized scale."""
    return _bnb().create_dynamic_map().to(device)


def _scales_state(nested_scales: torch.Tensor) -> object:
    """Return what bitsandbytes needs to know of quantized scales, given their own fp32 scales."""
    code = _scale_code(nested_scales.device)
    return _bnb().QuantState(nested_scales, code=code, blocksize=SCALE_BLOCK, dtype=torch.float32)


def _decoded_scales(
    codes: torch.Tensor, nested_scales: torch.Tensor, mean: torch.Tensor
) -> torch.Tensor:
    """Turn the [blocks] bytes of quantized scales into fp32."""
    return _bnb().dequantize_blockwise(codes, _scales_state(nested_scales)).add_(mean)


@dataclass(frozen=True)
class FourBitLayout(QuantLayout):
    """The bytes are the values, two in each, and then a scale in fp32 for each block.

    With `double_quant` the scales are quantized too. After the values then come the scales' own
    fp32 scales, their fp32 mean, and a byte of code for each block.
    """

    shape: tuple[int, ...]  # a stack of experts is quantized as one tensor
    quant_type: str  # "nf4" or "fp4"
    double_quant: bool

    bits = 4

    @property
    def name(self) -> str:
        return self.quant_type

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def block_count(self) -> int:
        return math.ceil(self.numel / BLOCK)

    @property
    def scales_offset(self) -> int:
        return math.ceil(self.numel / VALUES_PER_BYTE / ALIGNMENT) * ALIGNMENT

    @property
    def codes_offset(self) -> int:
        """Where the floats end, and under double quantization the codes begin."""
        float_count = self.block_count
        if self.double_quant:
            float_count = math.ceil(self.block_count / SCALE_BLOCK) + 1
        return self.scales_offset + float_count * torch.float32.itemsize

    @property
    def nbytes(self) -> int:
        if self.double_quant:
            return self.codes_offset + self.block_count
        return self.codes_offset

    def dequantize(self, data: torch.Tensor, experts: Experts = ALL_EXPERTS) -> torch.Tensor:
        if isinstance(experts, slice):
            return self._dequantize_neighbours(data, experts)
        return self._dequantize_any(data, experts)

    def of_experts(self, experts: Sequence[int]) -> tuple[QuantLayout, list[range]] | None:
        expert_count = self.shape[0]
        shared_values = NESTED_BLOCK if self.double_quant else BLOCK
        if self.numel // expert_count % shared_values:  # neighbours then share a scale
            return None
        spans_in = partial(expert_spans, expert_count=expert_count, experts=experts)
        spans = spans_in(range(self.scales_offset))
        if self.double_quant:
            mean = range(self.codes_offset - torch.float32.itemsize, self.codes_offset)
            spans += spans_in(range(self.scales_offset, mean.start))
            spans.append(mean)
            spans += spans_in(range(self.codes_offset, self.nbytes))
        else:
            spans += spans_in(range(self.scales_offset, self.nbytes))
        return replace(self, shape=(len(experts), *self.shape[1:])), spans

    def _dequantize_neighbours(self, data: torch.Tensor, experts: slice) -> torch.Tensor:
        first_expert, stop_expert, _ = experts.indices(self.shape[0])
        expert_size = self.numel // self.shape[0]
        start = first_expert * expert_size
        stop = stop_expert * expert_size

        # Whole blocks are dequantized, and then cut to the values that were asked for.
        blocks = range(start // BLOCK, math.ceil(stop / BLOCK))
        count = min(blocks.stop * BLOCK, self.numel) - blocks.start * BLOCK
        # Each row is one block, because the CPU kernel is wrong when a block spans two rows.
        shape = (len(blocks), BLOCK) if count % BLOCK == 0 else (1, count)
        state = self._state(self._scales(data, blocks), shape)
        first_byte = blocks.start * BLOCK // VALUES_PER_BYTE
        packed = data[first_byte : first_byte + math.ceil(count / VALUES_PER_BYTE)]
        values = _bnb().dequantize_4bit(packed.view(-1, 1), state).view(-1)
        skipped = start % BLOCK
        return values[skipped : skipped + stop - start].view(-1, *self.shape[1:])

    def _dequantize_any(self, data: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """Copy these experts' bytes side by side, so that one kernel dequantizes them."""
        expert_count = self.shape[0]
        expert_size = self.numel // expert_count
        if expert_size % BLOCK:  # experts then share blocks, which takes a width not divisible by 8
            return self._dequantize_neighbours(data, ALL_EXPERTS)[experts]

        def of_experts(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.view(expert_count, -1).index_select(0, experts).view(-1)

        if self.double_quant and expert_size % NESTED_BLOCK == 0:
            floats = self._floats(data)
            codes = data[self.codes_offset : self.nbytes]
            scales = _decoded_scales(of_experts(codes), of_experts(floats[:-1]), mean=floats[-1])
        else:
            scales = of_experts(self._scales(data, range(self.block_count)))
        packed = of_experts(data[: self.numel // VALUES_PER_BYTE])
        values = _bnb().dequantize_4bit(
            packed.view(-1, 1), self._state(scales, (len(scales), BLOCK))
        )
        return values.view(-1, *self.shape[1:])

    def can_multiply(self, data: torch.Tensor, x: torch.Tensor) -> bool:
        """Whether `multiply` takes `x`, [..., in], and is worth it for so few rows."""
        out_features, in_features = self.shape[-2:]
        is_one_matrix = len(self.shape) == 2
        has_own_scales = is_one_matrix or out_features * in_features % NESTED_BLOCK == 0
        is_aligned = in_features % BLOCK == 0 and data.storage_offset() % ALIGNMENT == 0
        has_few_rows = x.shape[:-1].numel() <= DECODING_ROWS
        if not (has_own_scales and is_aligned and has_few_rows and x.dtype == self.dtype):
            return False
        return _packed_product_is_right(self.quant_type, self.double_quant, self.dtype, x.device)

    def multiply(self, data: torch.Tensor, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        """Multiply `x` by the [out, in] weight or by one expert's: [..., in] -> [..., out].

        On a GPU bitsandbytes does that in one kernel, with no dense copy of the weight.
        """
        shape = self.shape[-2:]
        size = math.prod(shape)
        values = slice(expert * size, (expert + 1) * size)
        blocks = slice(values.start // BLOCK, values.stop // BLOCK)
        packed = data[values.start // VALUES_PER_BYTE : values.stop // VALUES_PER_BYTE]
        floats = self._floats(data)
        if self.double_quant:
            nested = floats[values.start // NESTED_BLOCK : math.ceil(values.stop / NESTED_BLOCK)]
            codes = data[self.codes_offset :][blocks]
            state = self._state(codes, shape, offset=floats[-1], state2=_scales_state(nested))
        else:
            state = self._state(floats[blocks], shape)
        return import_module("bitsandbytes").matmul_4bit(x, packed, state)

    def _state(self, scales: torch.Tensor, shape: tuple[int, ...], **nested: object) -> object:
        """Return what bitsandbytes needs to know of some packed values."""
        return _bnb().QuantState(
            scales, shape, blocksize=BLOCK, quant_type=self.quant_type, dtype=self.dtype, **nested
        )

    def _floats(self, data: torch.Tensor) -> torch.Tensor:
        return data[self.scales_offset : self.codes_offset].view(torch.float32)

    def _scales(self, data: torch.Tensor, blocks: range) -> torch.Tensor:
        """Return the fp32 scale of each of these blocks."""
        floats = self._floats(data)
        if not self.double_quant:
            return floats[blocks.start : blocks.stop]
        first_group = blocks.start // SCALE_BLOCK
        stop_group = math.ceil(blocks.stop / SCALE_BLOCK)
        codes = data[self.codes_offset :][first_group * SCALE_BLOCK : blocks.stop]
        scales = _decoded_scales(codes, floats[first_group:stop_group], mean=floats[-1])
        return scales[blocks.start % SCALE_BLOCK :]

    def encode_scales(self, scales: torch.Tensor) -> torch.Tensor:
        """Turn the fp32 scales of all blocks into the bytes that follow the values."""
        if not self.double_quant:
            return scales.view(torch.uint8)
        mean = scales.mean()
        codes, state = _bnb().quantize_blockwise(scales - mean, blocksize=SCALE_BLOCK)
        floats = torch.cat([state.absmax, mean[None]])
        return torch.cat([floats.view(torch.uint8), codes])


@cache
def _packed_product_is_right(
    quant_type: str, double_quant: bool, dtype: torch.dtype, device: torch.device
) -> bool:
    """Try `multiply` on a random weight, with one row and with many, as each has its own kernel."""
    layout = FourBitLayout((2 * BLOCK, 2 * BLOCK), quant_type, double_quant, dtype=dtype)
    weight = torch.randn(layout.shape, generator=torch.Generator().manual_seed(0))
    data = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
    quantize_into(data, layout, in_memory(weight), device)
    for row_count in 1, DECODING_ROWS:
        x = weight[:row_count].to(device, dtype)
        expected = x.float() @ layout.dequantize(data).float().T
        error = (layout.multiply(data, x) - expected).norm()
        if not error <= PRODUCT_TOLERANCE * expected.norm():
            tell("bitsandbytes' 4-bit product is wrong on this device, so decoding dequantizes.")
            return False
    return True


def quantize_into(
    weight: nn.Parameter, layout: FourBitLayout, source: Stored, device: torch.device
) -> None:
    """Fill this rank's shard of the byte tensor `weight` from the dense `source`.

    Only the blocks that reach into the shard are read. Every rank that shares the weight must
    call this, because they exchange their scales.
    """
    shard_start, shard = local_part(weight)
    shard.zero_()
    scales = torch.zeros(layout.block_count, device=device)
    first_block = shard_start * VALUES_PER_BYTE // BLOCK
    stop_block = math.ceil((shard_start + shard.numel()) * VALUES_PER_BYTE / BLOCK)
    stop = min(stop_block * BLOCK, layout.numel)
    for offset, packed in _packed_values(layout, source, range(first_block * BLOCK, stop), scales):
        copy_overlap(shard, shard_start, packed, offset)
    if is_sharded(weight):  # double quantization subtracts the mean of all the scales
        dist.all_reduce(scales, dist.ReduceOp.MAX, shard_group(weight))
    copy_overlap(shard, shard_start, layout.encode_scales(scales), layout.scales_offset)


def quantized_bytes(
    layout: FourBitLayout, source: Stored, device: torch.device
) -> Iterator[torch.Tensor]:
    """Yield all of the layout's bytes in order, a part at a time, with no other rank's help."""
    scales = torch.zeros(layout.block_count, device=device)
    for _, packed in _packed_values(layout, source, range(layout.numel), scales):
        yield packed
    value_bytes = math.ceil(layout.numel / VALUES_PER_BYTE)
    yield torch.zeros(layout.scales_offset - value_bytes, dtype=torch.uint8)
    yield layout.encode_scales(scales)


def _packed_values(
    layout: FourBitLayout, source: Stored, span: range, scales: torch.Tensor
) -> Iterator[tuple[int, torch.Tensor]]:
    """Quantize the values in `span`, which begins with a block, and enter their `scales`.

    Yields a part at a time: its offset in the layout, and its bytes on the device of `scales`.
    """
    for start in equal_rounds(span[::QUANTIZED_AT_ONCE]):
        stop = min(start + QUANTIZED_AT_ONCE, span.stop)
        values = source.read(start, stop).to(scales.device, layout.dtype)
        packed, state = _bnb().quantize_4bit(values, blocksize=BLOCK, quant_type=layout.quant_type)
        scales[start // BLOCK :][: state.absmax.numel()] = state.absmax
        yield start // VALUES_PER_BYTE, packed.view(-1)


def rounded(source: Stored, layout: FourBitLayout, device: torch.device) -> Stored:
    """Return the values that training computes with when it holds `source` in this layout."""
    if is_stored_as(source, layout):  # rounding it again would move its scales
        assert isinstance(source, QuantizedTensor)
        data = source.layout_bytes().whole().to(device)
    else:
        data = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
        quantize_into(data, layout, source, device)
    return by_rows(layout.shape, partial(layout.dequantize, data))


def round_trip(matrix: torch.Tensor, quant_type: str, double_quant: bool) -> torch.Tensor:
    """Quantize an [out, in] matrix on its own device, and return it dequantized."""
    layout = FourBitLayout(tuple(matrix.shape), quant_type, double_quant, dtype=matrix.dtype)
    return rounded(in_memory(matrix.contiguous()), layout, matrix.device).whole()


def copy_overlap(
    target: torch.Tensor, target_offset: int, source: torch.Tensor, source_offset: int
) -> None:
    """Copy the bytes that two windows onto one byte tensor share. Each begins at its offset."""
    start = max(target_offset, source_offset)
    stop = min(target_offset + target.numel(), source_offset + source.numel())
    if start < stop:
        shared = source[start - source_offset : stop - source_offset]
        target[start - target_offset : stop - target_offset].copy_(shared)
