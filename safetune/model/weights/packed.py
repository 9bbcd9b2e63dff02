"""Frozen weights that are held packed, and dequantized for each product.

A weight's values and its scales lie in one byte tensor, so ZeRO shards and gathers them as one and never casts them.
"""

from dataclasses import replace

import torch
from torch import nn

from safetune.model.weights.dense import ShardedLinear, WeightFormat, fill_shard
from safetune.model.weights.four_bit import Prepacked, QuantLayout, quantize_into
from safetune.model.weights.scaled import Scaled, ScaledLayout
from safetune.model.weights.stored import Stored, in_memory
from safetune.recipe.schema import ModelSection
from safetune.zero.storage import placeholder

AnyQuantLayout = QuantLayout | ScaledLayout


class PackedLinear(ShardedLinear):
    packing: AnyQuantLayout
    packed = True

    def matrix(self) -> torch.Tensor:
        kept = [] if self.kept is None else self.kept
        if not kept:
            kept.append(self.packing.dequantize(self.weight.data))
        return kept[0]

    def fill(self, source: Stored, device: torch.device) -> None:
        if self.transposed and not isinstance(
            source, Prepacked
        ):  # bitsandbytes holds a Conv1D as [out, in] too
            source = in_memory(source.whole().T.contiguous())
        fill_packed(self.weight, self.packing, source, device)


def packing_for(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    source: Stored | None,
    four_bits: ModelSection | None,
) -> AnyQuantLayout | None:
    """As the checkpoint has it, unless 4 bits are asked for and it has more."""
    released = source.packing if isinstance(source, Scaled) else None
    if four_bits and not (released and released.kind == "mxfp4"):
        return QuantLayout(shape, four_bits.quantize, four_bits.double_quant, dtype)
    return released and replace(released, dtype=dtype)


def pack(
    module: nn.Module, name: str, packing: AnyQuantLayout, sources: dict[torch.Tensor, Stored]
) -> None:
    """Put bytes in the place of a skeleton's frozen weight. Call after PEFT has read its dense shape."""
    dense, packed = (
        getattr(module, name),
        nn.Parameter(placeholder([packing.size], torch.uint8), requires_grad=False),
    )
    setattr(module, name, packed)
    if dense in sources:
        sources[packed] = sources[dense]


def pack_linear(
    layer: WeightFormat, packing: AnyQuantLayout, sources: dict[torch.Tensor, Stored]
) -> None:
    rows, columns = layer.matrix().shape
    layer.transposed = (
        layer.transposed
    )  # from a Conv1D's class to the instance, since the class changes
    layer.__class__, layer.out_features, layer.in_features, layer.packing = (
        PackedLinear,
        rows,
        columns,
        packing,
    )
    pack(layer, "weight", packing, sources)


def fill_packed(
    parameter: nn.Parameter, packing: AnyQuantLayout, source: Stored, device: torch.device
) -> None:
    """This rank's part of the bytes."""
    if isinstance(packing, QuantLayout) and not isinstance(source, Prepacked):
        return quantize_into(parameter, packing, source, device)
    assert isinstance(source, Prepacked | Scaled)
    fill_shard(parameter, source.packed())
