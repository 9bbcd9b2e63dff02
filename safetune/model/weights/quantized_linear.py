"""A frozen linear layer whose weight is held as quantized bytes, and dequantized for each product."""

import torch
from torch import nn

from safetune.model.weights.dense import ShardedLinear, WeightFormat, fill_shard
from safetune.model.weights.formats.protocol import QuantizedTensor, QuantLayout, is_stored_as
from safetune.model.weights.four_bit import FourBitLayout, quantize_into
from safetune.model.weights.stored import Stored, in_memory


class QuantizedLinear(ShardedLinear):
    """Its `weight` is [quant_layout.nbytes] in uint8."""

    quant_layout: QuantLayout
    packed = True

    @classmethod
    def convert(cls, layer: WeightFormat, layout: QuantLayout) -> None:
        """Make a dense layer one of this class, in place. The caller then replaces its weight."""
        out_features, in_features = layer.matrix().shape
        transposed = layer.transposed  # a Conv1D has this from the class that it is about to lose
        layer.__class__ = cls
        layer.transposed = transposed
        layer.out_features = out_features
        layer.in_features = in_features
        layer.quant_layout = layout

    def matrix(self) -> torch.Tensor:
        if self.kept is None:
            return self.quant_layout.dequantize(self.weight.data)
        if not self.kept:
            self.kept.append(self.quant_layout.dequantize(self.weight.data))
        return self.kept[0]

    def fill(self, source: Stored, device: torch.device) -> None:
        # bitsandbytes holds a Conv1D as [out, in] too.
        if self.transposed and not is_stored_as(source, self.quant_layout):
            source = in_memory(source.whole().T.contiguous())
        fill_quantized(self.weight, self.quant_layout, source, device)


def fill_quantized(
    parameter: nn.Parameter, layout: QuantLayout, source: Stored, device: torch.device
) -> None:
    """Fill this rank's shard of a byte tensor: with the checkpoint's bytes, or by quantizing."""
    if is_stored_as(source, layout):
        assert isinstance(source, QuantizedTensor)
        fill_shard(parameter, source.layout_bytes())
    else:
        assert isinstance(layout, FourBitLayout), "only `model.quantize` quantizes while loading"
        quantize_into(parameter, layout, source, device)
