"""The values of dequantized weights, and the bytes that it takes to make them."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from support.expert_layers import quantized_stack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from safetune.model.weights.formats.fp8 import Fp8Layout
from safetune.model.weights.formats.mxfp4 import Mxfp4Layout
from safetune.model.weights.four_bit import FourBitLayout, _packed_product_is_right, quantize_into
from safetune.model.weights.linear import LowRankUpdate, ShardedLinear
from safetune.model.weights.quantized_linear import QuantizedLinear
from safetune.model.weights.stored import in_memory

DTYPES = torch.float32, torch.bfloat16, torch.float16
EVERY_BYTE = torch.arange(256, dtype=torch.uint8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_byte_of_mxfp4_under_each_scale_has_transformers_value(dtype):
    scales = EVERY_BYTE[:255, None].expand(255, 16).contiguous()[None]  # the last one means NaN
    values = EVERY_BYTE.view(16, 16).expand(1, 255, 16, 16).contiguous()
    expected = convert_moe_packed_tensors(values, scales, dtype=torch.float32).to(dtype)
    layout = Mxfp4Layout(tuple(scales.shape), dtype=dtype)
    assert torch.equal(layout.dequantize(torch.cat([scales.view(-1), values.view(-1)])), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_columns", [128, 96, 6])
def test_each_byte_of_fp8_is_scaled_and_rounded_once(dtype, block_columns):
    codes = EVERY_BYTE[EVERY_BYTE % 128 < 127].repeat(768).view(-1, 384)  # the other two are NaN
    scales = torch.rand(2, 384 // block_columns, generator=torch.manual_seed(0)) ** 8
    by_value = scales.repeat_interleave(254, 0).repeat_interleave(block_columns, 1)
    expected = (codes.view(torch.float8_e4m3fn).float() * by_value).to(dtype)
    layout = Fp8Layout(tuple(codes.shape), tuple(scales.shape), dtype=dtype)
    data = torch.cat([scales.view(-1).view(torch.uint8), codes.view(-1)])
    assert torch.equal(layout.dequantize(data), expected)


@pytest.mark.parametrize(
    ("held_as", "shape"),
    [
        ("mxfp4", (5, 64, 24)),
        ("fp8", (5, 128, 64)),
        ("nf4", (5, 128, 128)),  # each expert has its own scales of scales
        ("nf4", (5, 96, 128)),  # they share those
        ("nf4", (5, 35, 40)),  # they share blocks
    ],
)
def test_experts_in_any_order_dequantize_as_in_the_whole(held_as, shape):
    layout, data = quantized_stack(held_as, shape)
    experts = torch.tensor([4, 0, 3, 3])
    assert torch.equal(layout.dequantize(data, experts), layout.dequantize(data)[experts])


@pytest.mark.parametrize(("quant_type", "double_quant"), [("nf4", True), ("fp4", False)])
def test_decoding_multiplies_a_linear_layer_in_its_four_bits(quant_type, double_quant):
    torch.manual_seed(0)
    layer = ShardedLinear(192, 100).eval()
    layout = FourBitLayout((100, 192), quant_type, double_quant)
    data = torch.empty(layout.nbytes, dtype=torch.uint8)
    quantize_into(data, layout, in_memory(layer.weight.data), data.device)
    QuantizedLinear.convert(layer, layout)
    layer.weight = torch.nn.Parameter(data, requires_grad=False)

    x = torch.randn(3, 192)
    update = LowRankUpdate(torch.randn(3, 2), torch.randn(100, 2), 0.5, None)
    expected = x @ layout.dequantize(data).T + layer.bias
    assert layout.can_multiply(data, x)
    with torch.no_grad(), patch.object(FourBitLayout, "dequantize", side_effect=AssertionError):
        torch.testing.assert_close(layer(x[:, None]), expected[:, None])
        adapted = layer.with_update(x, update)
    torch.testing.assert_close(adapted, expected + 0.5 * update.low_rank @ update.b.T)


def test_a_wrong_four_bit_product_steps_aside(capsys):
    layout = FourBitLayout((64, 64), "fp4", True, dtype=torch.float16)
    data = torch.zeros(layout.nbytes, dtype=torch.uint8)
    x = torch.zeros(1, 64, dtype=torch.float16)
    _packed_product_is_right.cache_clear()
    with patch.object(FourBitLayout, "multiply", return_value=torch.zeros(())):
        assert not layout.can_multiply(data, x)
    _packed_product_is_right.cache_clear()
    assert "so decoding dequantizes" in "".join(capsys.readouterr())
    assert layout.can_multiply(data, x)


class BytesMoved(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            tensors = filter(torch.is_tensor, tree_leaves((args, result)))
            self.total += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        return result


@pytest.mark.parametrize(("held_as", "most"), [("mxfp4", 4.8), ("fp8", 3.3)])
def test_dequantizing_writes_each_dense_value_once(held_as, most):
    layout, data = quantized_stack(held_as, (4, 256, 256))
    layout = replace(layout, dtype=torch.bfloat16)
    layout.dequantize(data)  # which makes its table
    with BytesMoved() as moved:
        dense = layout.dequantize(data)
    assert 2.5 < moved.total / dense.numel() <= most
