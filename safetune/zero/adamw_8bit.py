"""AdamW with its moments in 8 bits, by bitsandbytes' kernels, on ZeRO's flat shards.

bitsandbytes quantizes a parameter's moments in blocks of 256 values, and leaves those of a small
parameter in fp32. Its own optimizer class would take a rank's whole flat shard for one parameter.
A block could then span a LoRA A and a B, whose gradients differ by orders of magnitude, and the
smaller ones' second moments would round to zero. Here the blocks are those of the whole parameter,
on any number of ranks, and a block that two ranks share stays in fp32.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from safetune.compat.deepspeed import MasterPart
from safetune.recipe.schema import Json

MOMENTS = "exp_avg", "exp_avg_sq"
BLOCK = 256  # values that share a scale
LEAST_QUANTIZED = 4096  # values of a parameter, as in bitsandbytes
MOST_AT_ONCE = 2**20  # values in one call: on a CPU, the kernel takes several fp32 copies


def _bnb() -> ModuleType:
    return import_module("bitsandbytes.functional")  # slow to import


@dataclass(frozen=True)
class Segment:
    """Adjacent values of a stepped tensor, whose moments are all in 8 bits or all in fp32."""

    start: int  # in the stepped tensor
    stop: int
    is_quantized: bool
    offset: int = 0  # where its moments begin among those of its kind


class AdamW8bit(torch.optim.Optimizer):
    """Call `allocate` for each tensor that ZeRO gives it, before the first step.

    A tensor's state has its `step`, and three flat tensors for each of the `MOMENTS`: `_codes` in
    uint8, their blocks' `_scales`, and the values that stay `_fp32`.
    """

    def __init__(self, groups: list[Json], **defaults: object) -> None:
        super().__init__(groups, defaults)
        self.segments: dict[int, list[Segment]] = {}  # by the id of the stepped tensor

    def allocate(self, stepped: torch.Tensor, parts: Iterable[tuple[MasterPart, int]]) -> None:
        """Make zero moments for a flat tensor. Each part comes with its parameter's size."""
        segments = []
        for part, parameter_size in sorted(parts, key=lambda pair: pair[0].span.start):
            segments += _segments_of(part, parameter_size)
        placed = []
        sizes = {True: 0, False: 0}  # so far, by `is_quantized`
        for segment in _joined(segments):
            placed.append(replace(segment, offset=sizes[segment.is_quantized]))
            sizes[segment.is_quantized] += segment.stop - segment.start
        self.segments[id(stepped)] = placed

        state = self.state[stepped]
        state.clear()
        for moment in MOMENTS:
            zero = int(_levels(moment, torch.device("cpu")).abs().argmin())
            state[f"{moment}_codes"] = stepped.new_full([sizes[True]], zero, dtype=torch.uint8)
            state[f"{moment}_scales"] = stepped.new_zeros(sizes[True] // BLOCK)
            state[f"{moment}_fp32"] = stepped.new_zeros(sizes[False])
            _levels(moment, stepped.device)  # so that no step copies them to the device

    @torch.no_grad()
    def step(self) -> None:
        """Update the tensors that have a gradient. Unlike bitsandbytes, it waits for no device."""
        for group in self.param_groups:
            for stepped in group["params"]:
                # DeepSpeed may take a step on zeros as it starts, before `allocate`.
                if stepped.grad is None or id(stepped) not in self.segments:
                    continue
                self.state[stepped]["step"] += 1
                count = int(self.state[stepped]["step"])
                for segment in self.segments[id(stepped)]:
                    self._update(stepped, segment, group, count)

    def read(self, part: MasterPart, moment: str) -> torch.Tensor:
        """Return a moment of one parameter's part, in fp32. `write` takes it back without loss."""
        values = part.stepped.new_zeros(part.span.stop - part.span.start)
        for segment, in_part in self._segments_in(part):
            stored, scales = self._moment(part.stepped, segment, moment)
            if scales is not None:
                blocks = _exact_levels(moment, stored.device)[stored.int()].view(-1, BLOCK)
                stored = (blocks * scales[:, None]).view(-1)
            values[in_part] = stored
        return values

    def write(self, part: MasterPart, moment: str, values: torch.Tensor) -> None:
        """Set a moment of one parameter's part to the nearest that it can hold to `values`."""
        for segment, in_part in self._segments_in(part):
            stored, scales = self._moment(part.stepped, segment, moment)
            if scales is None:
                stored.copy_(values[in_part])
                continue
            blocks = values[in_part].to(stored.device).view(-1, BLOCK)
            scales.copy_(blocks.abs().amax(dim=1))
            scaled = (blocks / scales[:, None]).nan_to_num_(0)
            levels = _exact_levels(moment, stored.device)
            midpoints = (levels[1:] + levels[:-1]) / 2
            stored.copy_(torch.bucketize(scaled, midpoints, out_int32=True).view(-1))

    def _update(self, stepped: torch.Tensor, segment: Segment, group: Json, count: int) -> None:
        span = slice(segment.start, segment.stop)
        first, first_scales = self._moment(stepped, segment, MOMENTS[0])
        second, second_scales = self._moment(stepped, segment, MOMENTS[1])
        beta1, beta2 = group["betas"]
        arguments = {
            "g": stepped.grad.view(-1)[span],
            "p": stepped.view(-1)[span],
            "state1": first,
            "state2": second,
            "beta1": beta1,
            "beta2": beta2,
            "beta3": 0.0,
            "alpha": 0.0,
            "eps": group["eps"],
            "step": count,
            "lr": group["lr"],
            "weight_decay": group["weight_decay"],
        }
        if not segment.is_quantized:
            _bnb().optimizer_update_32bit("adam", **arguments)
            return
        _bnb().optimizer_update_8bit_blockwise(
            "adam",
            qmap1=_levels(MOMENTS[0], stepped.device),
            qmap2=_levels(MOMENTS[1], stepped.device),
            absmax1=first_scales,
            absmax2=second_scales,
            **arguments,
        )

    def _moment(
        self, stepped: torch.Tensor, segment: Segment, moment: str
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return views of a segment's codes and their scales, or of its fp32 values and None."""
        state = self.state[stepped]
        start = segment.offset
        stop = start + segment.stop - segment.start
        if not segment.is_quantized:
            return state[f"{moment}_fp32"][start:stop], None
        scales = state[f"{moment}_scales"][start // BLOCK : stop // BLOCK]
        return state[f"{moment}_codes"][start:stop], scales

    def _segments_in(self, part: MasterPart) -> Iterator[tuple[Segment, slice]]:
        """Yield what lies in the part of each segment, and where in the part that is."""
        for segment in self.segments[id(part.stepped)]:
            start = max(segment.start, part.span.start)
            stop = min(segment.stop, part.span.stop)
            if start < stop:
                offset = segment.offset + start - segment.start
                in_part = slice(start - part.span.start, stop - part.span.start)
                yield Segment(start, stop, segment.is_quantized, offset), in_part


def _segments_of(part: MasterPart, parameter_size: int) -> list[Segment]:
    """Split a parameter's part into its whole blocks, and the values before and after them."""
    start = part.span.start
    stop = part.span.stop
    first_block = min(start + -part.start % BLOCK, stop)
    after_blocks = first_block
    if parameter_size >= LEAST_QUANTIZED:
        after_blocks += (stop - first_block) // BLOCK * BLOCK
    segments = [Segment(start, first_block, is_quantized=False)]
    for piece in range(first_block, after_blocks, MOST_AT_ONCE):
        segments.append(Segment(piece, min(piece + MOST_AT_ONCE, after_blocks), is_quantized=True))
    segments.append(Segment(after_blocks, stop, is_quantized=False))
    return [segment for segment in segments if segment.start < segment.stop]


def _joined(segments: list[Segment]) -> list[Segment]:
    """Join neighbours of one kind, so that a step launches few kernels."""
    joined = segments[:1]
    for segment in segments[1:]:
        last = joined[-1]
        continues = last.stop == segment.start and last.is_quantized == segment.is_quantized
        if continues and segment.stop - last.start <= MOST_AT_ONCE:
            joined[-1] = replace(last, stop=segment.stop)
        else:
            joined.append(segment)
    return joined


@cache
def _levels(moment: str, device: torch.device) -> torch.Tensor:
    """Return [256]: the fraction of a block's scale that each code stands for, rising."""
    return _bnb().create_dynamic_map(signed=moment == MOMENTS[0]).to(device)


def _exact_levels(moment: str, device: torch.device) -> torch.Tensor:
    """Return the levels by which a checkpoint holds a moment.

    A block's scale is its largest magnitude, but bitsandbytes' lowest level is -0.993. With -1 in
    its place, each block's values show its scale, and so its codes.
    """
    levels = _levels(moment, device)
    return torch.cat([levels[:1].floor(), levels[1:]])
