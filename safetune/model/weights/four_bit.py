"""QLoRA's 4 bits. The bytes are those of bitsandbytes, and do not depend on the number of ranks."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.rehearsal import equal_rounds
from safetune.compat.deepspeed import is_sharded, local_part, shard_group
from safetune.errors import UserError
from safetune.model.weights.stored import Stored, by_rows, in_memory
from safetune.recipe.schema import Json

BLOCK = 64  # values that share a scale
SCALE_BLOCK = 256  # scales that share a scale, under double quantization
QUANTIZED_AT_ONCE = 2**21  # values: bitsandbytes takes up to 14 times their size on a CPU


def _bnb() -> ModuleType:
    return import_module("bitsandbytes.functional")  # slow to import, and only QLoRA needs it


@cache
def _scale_code(device: torch.device) -> torch.Tensor:
    return _bnb().create_dynamic_map().to(device)


@dataclass(frozen=True)
class QuantLayout:
    """The bytes are: packed values, then fp32 scales, or with `double` their fp32 scales, mean and codes."""

    shape: tuple[int, ...]  # a stack of experts is quantized as one tensor
    kind: str
    double: bool
    dtype: torch.dtype

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def blocks(self) -> int:
        return -(-self.values // BLOCK)

    @property
    def scales_at(self) -> int:
        return -(-self.values // 32) * 16  # aligned, so that the floats can be viewed in place

    @property
    def floats(self) -> int:
        return -(-self.blocks // SCALE_BLOCK) + 1 if self.double else self.blocks

    @property
    def size(self) -> int:
        return self.scales_at + 4 * self.floats + (self.blocks if self.double else 0)

    def dequantize(self, data: torch.Tensor, experts: slice = slice(None)) -> torch.Tensor:
        bnb, codes_at = _bnb(), self.scales_at + 4 * self.floats
        start, stop = (
            edge * self.values // self.shape[0] for edge in experts.indices(self.shape[0])[:2]
        )
        first, last = start // BLOCK, -(-stop // BLOCK)
        floats = data[self.scales_at : codes_at].view(torch.float32)
        if self.double:
            outer = slice(first // SCALE_BLOCK, -(-last // SCALE_BLOCK))
            nested = bnb.QuantState(
                floats[outer], code=_scale_code(data.device), blocksize=SCALE_BLOCK
            )
            nested.dtype = torch.float32
            codes = data[codes_at:][outer.start * SCALE_BLOCK : last]
            scales = bnb.dequantize_blockwise(codes, nested).add_(floats[-1])[first % SCALE_BLOCK :]
        else:
            scales = floats[first:last]
        count = min(last * BLOCK, self.values) - first * BLOCK
        # As rows of one block: the CPU kernel is right only when no block spans two rows.
        shape = (last - first, BLOCK) if count % BLOCK == 0 else (1, count)
        state = bnb.QuantState(
            scales, shape, blocksize=BLOCK, quant_type=self.kind, dtype=self.dtype
        )
        values = bnb.dequantize_4bit(
            data[first * BLOCK // 2 :][: (count + 1) // 2].view(-1, 1), state
        )
        return values.view(-1)[start % BLOCK :][: stop - start].view(-1, *self.shape[1:])

    def encode_scales(self, scales: torch.Tensor) -> torch.Tensor:
        if not self.double:
            return scales.view(torch.uint8)
        mean = scales.mean()
        codes, nested = _bnb().quantize_blockwise(scales - mean, blocksize=SCALE_BLOCK)
        return torch.cat([torch.cat([nested.absmax, mean[None]]).view(torch.uint8), codes])


def quantize_into(
    weight: nn.Parameter, packing: QuantLayout, source: Stored, device: torch.device
) -> None:
    """Fill this rank's part of a weight's bytes, quantizing only the values that belong in it."""
    start, part = local_part(weight)
    part.zero_()
    scales = torch.zeros(packing.blocks, device=device)
    stop = min(-(-2 * (start + part.numel()) // BLOCK) * BLOCK, packing.values)
    for at in equal_rounds(range(2 * start // BLOCK * BLOCK, stop, QUANTIZED_AT_ONCE)):
        values = source.read(at, min(at + QUANTIZED_AT_ONCE, stop)).to(device, packing.dtype)
        packed, state = _bnb().quantize_4bit(values, blocksize=BLOCK, quant_type=packing.kind)
        _place(part, start, packed.view(-1), at // 2)
        scales[at // BLOCK :][: state.absmax.numel()] = state.absmax
    if is_sharded(weight):  # double quantization subtracts the mean of all the scales
        dist.all_reduce(scales, dist.ReduceOp.MAX, shard_group(weight))
    _place(part, start, packing.encode_scales(scales), packing.scales_at)


def rounded(source: Stored, packing: QuantLayout, device: torch.device) -> Stored:
    """A weight as it is computed with in 4 bits."""
    if isinstance(source, Prepacked):  # rounding it again would move its scales
        data = source.packed().whole().to(device)
    else:
        data = torch.empty(packing.size, dtype=torch.uint8, device=device)
        quantize_into(data, packing, source, device)
    return by_rows(packing.shape, partial(packing.dequantize, data))


def round_trip(matrix: torch.Tensor, kind: str, double: bool) -> torch.Tensor:
    """The same, of an [out, in] weight in memory."""
    packing = QuantLayout(tuple(matrix.shape), kind, double, matrix.dtype)
    return rounded(in_memory(matrix.contiguous()), packing, matrix.device).whole()


def _place(part: torch.Tensor, start: int, data: torch.Tensor, at: int) -> None:
    """Copy what falls inside `part`, which begins at byte `start`, of `data`, which begins at byte `at`."""
    low, high = max(start, at), min(start + part.numel(), at + data.numel())
    if low < high:
        part[low - start : high - start].copy_(data[low - at : high - at])


@dataclass(frozen=True)
class Prepacked(Stored):
    """A weight that the checkpoint holds in 4 bits. Reading it gives the dequantized values."""

    pieces: Mapping[str, Stored]

    def packed(self) -> Stored:
        return in_memory(_assemble(self.pieces)[1])


def _assemble(pieces: Mapping[str, Stored]) -> tuple[QuantLayout, torch.Tensor]:
    packing, state = _describe(pieces)
    data = torch.zeros(packing.size, dtype=torch.uint8)
    _place(data, 0, pieces[""].whole().reshape(-1).view(torch.uint8), 0)
    scales = pieces[".absmax"].whole().view(torch.uint8)
    if packing.double:
        floats = torch.cat(
            [pieces[".nested_absmax"].whole(), torch.tensor([state["nested_offset"]])]
        )
        scales = torch.cat([floats.view(torch.uint8), scales])
    data[packing.scales_at :] = scales
    return packing, data


def _describe(pieces: Mapping[str, Stored]) -> tuple[QuantLayout, Json]:
    text = next(stored for suffix, stored in pieces.items() if suffix.startswith(".quant_state."))
    state = json.loads(text.whole().numpy().tobytes())
    if (state["blocksize"], state.get("nested_blocksize", SCALE_BLOCK)) != (BLOCK, SCALE_BLOCK):
        raise UserError(
            f"The checkpoint's 4-bit blocks have {state['blocksize']} values, not {BLOCK}."
        )
    dtype = getattr(torch, state["dtype"])
    return QuantLayout(
        tuple(state["shape"]), state["quant_type"], "nested_offset" in state, dtype
    ), state


def join_prepacked(tensors: Mapping[str, Stored], conv1d: bool) -> dict[str, Stored]:
    """Present each weight that bitsandbytes saved, with its scales and state, as one tensor."""
    joined = dict(tensors)
    for key in [key for key in tensors if ".quant_state.bitsandbytes__" in key]:
        name = key.partition(".quant_state.")[0]
        suffixes = (
            "",
            ".absmax",
            ".quant_map",
            ".nested_absmax",
            ".nested_quant_map",
            key[len(name) :],
        )
        pieces = {
            suffix: joined.pop(name + suffix) for suffix in suffixes if name + suffix in joined
        }
        if not {"", ".absmax"} <= pieces.keys():
            raise UserError(f"The checkpoint lacks the packed values or the scales of {name}.")

        def read(start: int, stop: int, pieces: Mapping[str, Stored] = pieces) -> torch.Tensor:
            packing, data = _assemble(pieces)
            matrix = packing.dequantize(data)
            return (matrix.T if conv1d else matrix).reshape(-1)[start:stop]

        shape = _describe(pieces)[0].shape
        joined[name] = Prepacked(shape[::-1] if conv1d else shape, read, pieces)
    return joined
