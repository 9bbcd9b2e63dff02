"""Leaves a model's frozen weights on disk, for `zero.offload_params: disk`.

Whatever part of a weight the checkpoint's own files hold byte for byte is read from them. The rest
is converted or quantized once, into the cache of `weights/cache.py`.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn

from safetune.cluster.rehearsal import equal_rounds
from safetune.compat.deepspeed import full_nbytes, shard_nbytes
from safetune.memory.meter import Meter
from safetune.model.assemble import Assembled
from safetune.model.base import Base, encoder_section, new_parts
from safetune.model.experts.forward import all_stacks
from safetune.model.hub import model_folder, weight_files
from safetune.model.skeleton import find_blocks, head_of
from safetune.model.weights.cache import CacheEntry, WeightCache
from safetune.model.weights.formats.protocol import (
    QuantizedTensor,
    QuantLayout,
    is_stored_as,
    quantization_settings,
)
from safetune.model.weights.four_bit import FourBitLayout, quantized_bytes
from safetune.model.weights.linear import linear_layers
from safetune.model.weights.quantized_linear import QuantizedLinear
from safetune.model.weights.seeded import Seeded
from safetune.model.weights.stored import Stored, in_memory
from safetune.zero.disk_reader import DiskReader
from safetune.zero.extents import Extent, StampedFile, cut
from safetune.zero.read_ahead import ReadAhead
from safetune.zero.sources import leave_on_disk
from safetune.zero.streamed import stream


@dataclass(frozen=True)
class WeightPart:
    """Consecutive values of a weight, such as all of it, or only its scales."""

    values: Stored
    own_extents: tuple[Extent, ...]  # in the checkpoint's files. Empty if it must be converted


@dataclass(frozen=True)
class DiskWeight:
    """A frozen weight of the checkpoint, and the form in which training holds it."""

    name: str  # in the model without its adapters
    source: Stored
    dtype: torch.dtype
    layout: QuantLayout | None = None
    transposed: bool = False  # whether it is quantized as the transpose of `source`
    is_streamed: bool = False  # whether it is a stack whose experts go to the device a few at once

    @property
    def stored(self) -> Stored | None:
        """The checkpoint's values in the order that is held. None if they must be quantized."""
        if self.layout is None:
            return self.source
        if isinstance(self.source, QuantizedTensor) and is_stored_as(self.source, self.layout):
            return self.source.layout_bytes()
        return None

    @cached_property
    def parts(self) -> list[WeightPart]:
        """Its parts in order. There are none if it must be quantized."""
        stored = self.stored
        if stored is None:
            return []
        return list(_parts(stored, self.dtype))

    @property
    def own_nbytes(self) -> int:
        """How many of its bytes the checkpoint's files hold as they are."""
        return sum(extent.nbytes for part in self.parts for extent in part.own_extents)

    def extents(self, cached: Sequence[Extent]) -> Sequence[Extent]:
        """Return where all of it lies, given where the cache has what `converted` yields."""
        if not self.parts:
            return cached
        extents: list[Extent] = []
        start = 0
        for part in self.parts:
            if part.own_extents:
                extents += part.own_extents
            else:
                stop = start + part.values.numel * self.dtype.itemsize
                extents += cut(cached, start, stop)
                start = stop
        return extents

    def converted(self, device: torch.device) -> Iterator[torch.Tensor]:
        """Yield the values that its files do not hold as they are, flat and a part at a time."""
        if not self.parts:
            yield from self._quantized(device)
        to_convert = [part.values for part in self.parts if not part.own_extents]
        for values in to_convert:
            for span in equal_rounds(values.spans(values.numel)):
                yield values.read(span.start, span.stop).to(self.dtype).contiguous()

    def _quantized(self, device: torch.device) -> Iterator[torch.Tensor]:
        assert isinstance(self.layout, FourBitLayout), "only `model.quantize` quantizes"
        source = self.source
        if self.transposed:
            source = in_memory(source.whole().T.contiguous())
        yield from quantized_bytes(self.layout, source, device)


def _parts(stored: Stored, dtype: torch.dtype) -> Iterator[WeightPart]:
    """Cut a tensor into what its files hold as it is in `dtype`, and what they do not."""
    if stored.extents:
        file_bytes = sum(extent.nbytes for extent in stored.extents)
        if stored.dtype == dtype and file_bytes == stored.numel * dtype.itemsize:
            yield WeightPart(stored, stored.extents)
            return
    if stored.extents or not stored.parts:
        yield WeightPart(stored, own_extents=())
        return
    for part in stored.parts:
        yield from _parts(part, dtype)


def choose_disk_weights(
    parts: Assembled, resident: Collection[nn.Parameter], *, stream_experts: bool
) -> dict[nn.Parameter, DiskWeight]:
    """Return the weights to leave on disk: the frozen, sharded ones that the checkpoint decides.

    The few others that are frozen, such as those that a saved adapter brings, stay in host memory.
    """
    names = {id(source): name for name, source in parts.checkpoint.items()}
    # A classifier's head may have been put in the order of this job's labels.
    in_new_parts = set(nn.ModuleList(new_parts(parts.inner).values()).parameters())
    layouts = {stack.weight: stack.quant_layout for stack in all_stacks(parts.model)}
    streamed = set()
    if stream_experts:
        streamed = {stack.weight for stack in all_stacks(parts.model) if stack.can_stream}
    transposed = set()
    for layer in linear_layers(parts.model):
        if isinstance(layer, QuantizedLinear):
            layouts[layer.weight] = layer.quant_layout
            if layer.transposed:
                transposed.add(layer.weight)

    weights = {}
    for parameter in parts.model.parameters():
        if parameter.requires_grad or parameter in resident or parameter in in_new_parts:
            continue
        source = parts.sources.get(parameter)
        if source is None or id(source) not in names or isinstance(source, Seeded):
            continue
        weights[parameter] = DiskWeight(
            name=names[id(source)],
            source=source,
            dtype=parameter.dtype,
            layout=layouts.get(parameter),
            transposed=parameter in transposed,
            is_streamed=parameter in streamed,
        )
    return weights


def attach_files(
    weights: dict[nn.Parameter, DiskWeight], base: Base, parts: Assembled, meter: Meter
) -> ReadAhead:
    """Give each of these sharded parameters its place on disk. Call this on every rank."""
    device = meter.device
    if base.shape_only:
        places = _rehearse_converting(weights, device)
    else:
        places = _places(weights, base, device)
    meter.enter("load")  # before the reader's buffers count as the host's

    groups = [_among(block, weights) for block in find_blocks(parts.inner)]
    if not any(groups):  # a DeepSpeed JSON's threshold can keep all of the blocks resident
        groups = [[parameter] for parameter in weights]
    reader = DiskReader([_sizes_to_buffer(group, weights) for group in groups], device)
    meter.host_sources.append(lambda: (buffer.tensor for buffer in reader.buffers))
    for parameter, extents in places.items():
        leave_on_disk(parameter, extents, reader)
        if weights[parameter].is_streamed:
            stream(parameter, extents, reader)
    embedding = _among(parts.inner.get_input_embeddings(), weights)
    return ReadAhead(reader, embedding, head=_among(head_of(parts.inner), weights))


def _sizes_to_buffer(
    parameters: list[nn.Parameter], weights: dict[nn.Parameter, DiskWeight]
) -> list[int]:
    """Return the bytes of each thing that the host must hold in order to read a block ahead."""
    sizes = []
    for parameter in parameters:
        if weights[parameter].is_streamed:  # the running block's stack is there too
            sizes += [full_nbytes(parameter)] * 2
        else:
            sizes.append(shard_nbytes(parameter))
    return sizes


def _among(module: nn.Module | None, weights: Collection[nn.Parameter]) -> list[nn.Parameter]:
    if module is None:
        return []
    return [parameter for parameter in module.parameters() if parameter in weights]


def _places(
    weights: dict[nn.Parameter, DiskWeight], base: Base, device: torch.device
) -> dict[nn.Parameter, Sequence[Extent]]:
    """Return where each weight's bytes lie, after filling the cache with those that need it."""
    entries = {}
    for parameter, weight in weights.items():
        missing_bytes = full_nbytes(parameter) - weight.own_nbytes
        if missing_bytes:
            key = f"{weight.name} {weight.source.shape} {weight.dtype} {weight.layout}"
            entries[parameter] = CacheEntry(key, missing_bytes, partial(weight.converted, device))

    cached: dict[nn.Parameter, list[Extent]] = {parameter: [] for parameter in weights}
    if entries:
        extents = _cache_of(base, device).locate(list(entries.values()), device)
        for parameter, extent in zip(entries, extents, strict=True):
            cached[parameter] = [extent]
    return {parameter: weight.extents(cached[parameter]) for parameter, weight in weights.items()}


def _cache_of(base: Base, device: torch.device) -> WeightCache:
    settings = {
        "model_type": base.config.model_type,
        "quantization": quantization_settings(base.config),
        "device": device.type,  # a GPU may round a value to another 4 bits than a CPU does
    }
    return WeightCache(_checkpoint_files(base), settings)


def _rehearse_converting(
    weights: dict[nn.Parameter, DiskWeight], device: torch.device
) -> dict[nn.Parameter, Sequence[Extent]]:
    """Take the memory that converting each kind of weight would. With no files, all are zeros."""
    by_kind = {(weight.source.shape, weight.layout): weight for weight in weights.values()}
    for weight in by_kind.values():
        for _ in weight.converted(device):
            pass
    return dict.fromkeys(weights, ())


def _checkpoint_files(base: Base) -> list[StampedFile]:
    """Return the present version of each of the base's weight files."""
    files = []
    for section in base.section, encoder_section(base.section):
        folder = model_folder(section, weights=True)
        files += [StampedFile.as_it_is(folder / name) for name in weight_files(folder)]
    return list(dict.fromkeys(files))
