"""A frozen linear layer whose weight is held quantized, and is dequantized for each product."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from safetune.model.weights.formats.protocol import QuantizedTensor, QuantLayout, is_stored_as
from safetune.model.weights.four_bit import FourBitLayout, quantize_into
from safetune.model.weights.linear import LinearLayer, LowRankUpdate, ShardedLinear, fill_shard
from safetune.model.weights.stored import Stored, in_memory


class QuantizedLinear(ShardedLinear):
    """Its `weight` is [quant_layout.nbytes] in uint8."""

    quant_layout: QuantLayout
    # Within `dequantize_once`, the dense weight is kept from one product to the next.
    keeps_dense = False
    dense_weight: torch.Tensor | None = None

    @classmethod
    def convert(cls, layer: LinearLayer, layout: QuantLayout) -> None:
        """Make a dense layer one of this class, in place. The caller then replaces its weight."""
        out_features, in_features = layer.matrix().shape
        transposed = layer.transposed  # a Conv1D has this from the class that it is about to lose
        layer.__class__ = cls
        layer.transposed = transposed
        layer.out_features = out_features
        layer.in_features = in_features
        layer.quant_layout = layout

    def matrix(self) -> torch.Tensor:
        if not self.keeps_dense:
            return self.quant_layout.dequantize(self.weight.data)
        if self.dense_weight is None:
            self.dense_weight = self.quant_layout.dequantize(self.weight.data)
        return self.dense_weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = self._packed_product(x)
        if output is None:
            return super().forward(x)
        return output

    def with_update(self, x: torch.Tensor, update: LowRankUpdate) -> torch.Tensor:
        output = self._packed_product(x)
        if output is None:
            return super().with_update(x, update)
        return output.addmm_(update.low_rank, update.b.T, alpha=update.scaling)

    def _packed_product(self, x: torch.Tensor) -> torch.Tensor | None:
        """Compute the layer straight from its 4 bits, as suits decoding, or else return None."""
        layout = self.quant_layout
        if self.training or torch.is_grad_enabled() or not isinstance(layout, FourBitLayout):
            return None
        if not layout.can_multiply(self.weight.data, x):
            return None
        output = layout.multiply(self.weight.data, x)
        if self.bias is not None:
            output += self.bias
        return output

    def fill(self, source: Stored, device: torch.device) -> None:
        # bitsandbytes holds a Conv1D as [out, in] too.
        if self.transposed and not is_stored_as(source, self.quant_layout):
            source = in_memory(source.whole().T.contiguous())
        fill_quantized(self.weight, self.quant_layout, source, device)


@contextmanager
def dequantize_once(layers: Sequence[QuantizedLinear]) -> Iterator[None]:
    """Within this, each layer keeps its dense weight after its first product, for later tiles."""
    for layer in layers:
        layer.keeps_dense = True
    try:
        yield
    finally:
        for layer in layers:
            layer.keeps_dense = False
            layer.dense_weight = None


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
