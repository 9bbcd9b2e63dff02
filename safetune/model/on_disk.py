"""Leaves a model's frozen weights on disk, for `zero.offload_params: disk`.

A weight is read from the checkpoint's own files if they hold its very bytes. Any other is
converted or quantized once, into the cache of `weights/cache.py`.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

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
from safetune.zero.extents import Extent, StampedFile
from safetune.zero.read_ahead import ReadAhead
from safetune.zero.sources import leave_on_disk
from safetune.zero.streamed import stream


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

    def own_extents(self) -> tuple[Extent, ...]:
        """Return where the checkpoint's files hold it as it is. It is empty if they do not."""
        stored = self.stored
        if stored is None or not stored.extents or stored.dtype != self.dtype:
            return ()
        if sum(extent.nbytes for extent in stored.extents) != stored.numel * self.dtype.itemsize:
            return ()
        return stored.extents

    def converted(self, device: torch.device) -> Iterator[torch.Tensor]:
        """Yield its flattened values as they are held, a part at a time."""
        stored = self.stored
        if stored is not None:
            for span in equal_rounds(stored.spans(stored.numel)):
                yield stored.read(span.start, span.stop).to(self.dtype).contiguous()
            return
        assert isinstance(self.layout, FourBitLayout), "only `model.quantize` quantizes"
        source = self.source
        if self.transposed:
            source = in_memory(source.whole().T.contiguous())
        yield from quantized_bytes(self.layout, source, device)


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
) -> dict[nn.Parameter, tuple[Extent, ...]]:
    """Return where each weight's bytes lie, after filling the cache with those that need it."""
    files = _checkpoint_files(base)
    places = {parameter: weight.own_extents() for parameter, weight in weights.items()}
    entries = {}
    for parameter, weight in weights.items():
        if not places[parameter]:
            key = f"{weight.name} {weight.source.shape} {weight.dtype} {weight.layout}"
            convert = partial(weight.converted, device)
            entries[parameter] = CacheEntry(key, full_nbytes(parameter), convert)
    if not entries:
        return places

    settings = {
        "model_type": base.config.model_type,
        "quantization": quantization_settings(base.config),
        "device": device.type,  # a GPU may round a value to another 4 bits than a CPU does
    }
    extents = WeightCache(files, settings).locate(list(entries.values()), device)
    for parameter, extent in zip(entries, extents, strict=True):
        places[parameter] = (extent,)
    return places


def _rehearse_converting(
    weights: dict[nn.Parameter, DiskWeight], device: torch.device
) -> dict[nn.Parameter, tuple[Extent, ...]]:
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
