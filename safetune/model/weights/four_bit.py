"""QLoRA's 4 bits, which `model.quantize` asks for: their layout, and quantizing a rank's shard.

The bytes are those of bitsandbytes, and do not depend on the number of ranks.
"""

import math
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.rehearsal import equal_rounds
from safetune.compat.deepspeed import is_sharded, local_part, shard_group
from safetune.model.weights.formats.protocol import (
    ALL_EXPERTS,
    QuantizedTensor,
    QuantLayout,
    is_stored_as,
)
from safetune.model.weights.stored import Stored, by_rows, in_memory

BLOCK = 64  # values that share a scale
SCALE_BLOCK = 256  # scales that share a scale of their own, under double quantization
VALUES_PER_BYTE = 2
ALIGNMENT = 16  # bytes, so that the scales can be viewed as floats where they lie
QUANTIZED_AT_ONCE = 2**21  # values: bitsandbytes takes up to 14 times their size on a CPU


def _bnb() -> ModuleType:
    return import_module("bitsandbytes.functional")  # slow to import, and only QLoRA needs it


@cache
def _scale_code(device: torch.device) -> torch.Tensor:
    """Return [256]: the value that each byte stands for in a quantized scale."""
    return _bnb().create_dynamic_map().to(device)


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

    def dequantize(self, data: torch.Tensor, experts: slice = ALL_EXPERTS) -> torch.Tensor:
        first_expert, stop_expert, _ = experts.indices(self.shape[0])
        expert_size = self.numel // self.shape[0]
        start = first_expert * expert_size
        stop = stop_expert * expert_size

        # Whole blocks are dequantized, and then cut to the values that were asked for.
        blocks = range(start // BLOCK, math.ceil(stop / BLOCK))
        count = min(blocks.stop * BLOCK, self.numel) - blocks.start * BLOCK
        # Each row is one block, because the CPU kernel is wrong when a block spans two rows.
        shape = (len(blocks), BLOCK) if count % BLOCK == 0 else (1, count)
        state = _bnb().QuantState(
            self._scales(data, blocks),
            shape,
            blocksize=BLOCK,
            quant_type=self.quant_type,
            dtype=self.dtype,
        )
        first_byte = blocks.start * BLOCK // VALUES_PER_BYTE
        packed = data[first_byte : first_byte + math.ceil(count / VALUES_PER_BYTE)]
        values = _bnb().dequantize_4bit(packed.view(-1, 1), state).view(-1)
        skipped = start % BLOCK
        return values[skipped : skipped + stop - start].view(-1, *self.shape[1:])

    def _scales(self, data: torch.Tensor, blocks: range) -> torch.Tensor:
        """Return the fp32 scale of each of these blocks."""
        floats = data[self.scales_offset : self.codes_offset].view(torch.float32)
        if not self.double_quant:
            return floats[blocks.start : blocks.stop]
        first_group = blocks.start // SCALE_BLOCK
        stop_group = math.ceil(blocks.stop / SCALE_BLOCK)
        state = _bnb().QuantState(
            floats[first_group:stop_group], code=_scale_code(data.device), blocksize=SCALE_BLOCK
        )
        state.dtype = torch.float32
        codes = data[self.codes_offset :][first_group * SCALE_BLOCK : blocks.stop]
        mean = floats[-1]
        scales = _bnb().dequantize_blockwise(codes, state).add_(mean)
        return scales[blocks.start % SCALE_BLOCK :]

    def encode_scales(self, scales: torch.Tensor) -> torch.Tensor:
        """Turn the fp32 scales of all blocks into the bytes that follow the values."""
        if not self.double_quant:
            return scales.view(torch.uint8)
        mean = scales.mean()
        codes, state = _bnb().quantize_blockwise(scales - mean, blocksize=SCALE_BLOCK)
        floats = torch.cat([state.absmax, mean[None]])
        return torch.cat([floats.view(torch.uint8), codes])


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
    for start in equal_rounds(range(first_block * BLOCK, stop, QUANTIZED_AT_ONCE)):
        values = source.read(start, min(start + QUANTIZED_AT_ONCE, stop)).to(device, layout.dtype)
        packed, state = _bnb().quantize_4bit(values, blocksize=BLOCK, quant_type=layout.quant_type)
        copy_overlap(shard, shard_start, packed.view(-1), start // VALUES_PER_BYTE)
        scales[start // BLOCK :][: state.absmax.numel()] = state.absmax
    if is_sharded(weight):  # double quantization subtracts the mean of all the scales
        dist.all_reduce(scales, dist.ReduceOp.MAX, shard_group(weight))
    copy_overlap(shard, shard_start, layout.encode_scales(scales), layout.scales_offset)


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
