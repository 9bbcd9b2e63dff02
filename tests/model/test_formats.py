"""A format of quantized checkpoints needs its own three classes and a place in one list."""

from dataclasses import dataclass

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from safetune.errors import UserError
from safetune.model.base import open_base
from safetune.model.weights.formats import supported
from safetune.model.weights.formats.protocol import (
    ALL_EXPERTS,
    CheckpointFormat,
    QuantizedTensor,
    QuantLayout,
)
from safetune.model.weights.linear import linear_layers, use_sharded_linears
from safetune.model.weights.quantize import use_quantized_weights
from safetune.model.weights.saving import TunedWeights
from safetune.model.weights.sources import find_sources
from safetune.model.weights.stored import Stored, as_bytes, by_rows, concatenated, zeros
from safetune.recipe.schema import Recipe


@dataclass(frozen=True)
class Int8Layout(QuantLayout):
    """An fp32 scale for each row, and then the values."""

    rows: int
    columns: int

    bits = 8
    name = "int8"

    @property
    def nbytes(self):
        return self.rows * (4 + self.columns)

    def dequantize(self, data, experts=ALL_EXPERTS):
        scales = data[: 4 * self.rows].view(torch.float32)
        values = data[4 * self.rows :].view(torch.int8).view(self.rows, self.columns)
        return (values * scales[:, None]).to(self.dtype)


@dataclass(frozen=True)
class Int8Tensor(QuantizedTensor):
    values: Stored
    scales: Stored

    def layout_bytes(self):
        parts = [as_bytes(self.scales, torch.float32), as_bytes(self.values, torch.int8)]
        return concatenated(parts, (self.layout.nbytes,))


def int8_tensor(values, scales):
    dense = by_rows(values.shape, lambda rows: values.rows(rows) * scales.rows(rows)[:, None])
    return Int8Tensor(values.shape, dense.read, Int8Layout(*values.shape), values, scales)


class Int8Format(CheckpointFormat):
    quant_method = "rowwise_int8"
    name = Int8Layout.name

    def join_tensors(self, tensors, model):
        joined = dict(tensors)
        for key in tensors:
            if key.endswith(".qweight"):
                path = key.removesuffix(".qweight")
                scales = joined.pop(f"{path}.scales")
                joined[f"{path}.weight"] = int8_tensor(joined.pop(key), scales)
        return joined

    def zeros(self, path, shape):
        return int8_tensor(zeros(shape, torch.int8), zeros(shape[:1], torch.float32))


@pytest.fixture
def checkpoint(tmp_path):
    """A recipe for a Llama in that format, and the dense tensors that it stands for."""
    config = hf.LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=5,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    dense = hf.LlamaForCausalLM(config).state_dict()
    stored = dict(dense)
    for name in [name for name in dense if name.endswith("_proj.weight")]:
        path = name.removesuffix(".weight")
        values = torch.randint(-128, 128, stored.pop(name).shape, dtype=torch.int8)
        scales = torch.rand(len(values))
        stored |= {f"{path}.qweight": values, f"{path}.scales": scales}
        dense[name] = torch.diag(scales) @ values.float()
    config.quantization_config = {"quant_method": "rowwise_int8"}
    config.save_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    model = {"path": str(tmp_path), "dtype": "fp32"}
    return Recipe.model_validate({"model": model, "data": {"train": "rows.jsonl"}}), dense


def test_a_format_that_is_not_listed_is_refused_by_name(checkpoint):
    recipe, _ = checkpoint
    with pytest.raises(UserError, match=r"quantized with rowwise_int8.*16 bits") as refusal:
        supported.adopt_quantization(recipe, open_base(recipe.model).config)
    for listed in supported.RELEASED_FORMATS:
        assert listed.name in str(refusal.value)


def test_a_listed_format_is_loaded_planned_and_written(checkpoint, monkeypatch, tmp_path):
    recipe, dense = checkpoint
    monkeypatch.setattr(supported, "RELEASED_FORMATS", [*supported.RELEASED_FORMATS, Int8Format])
    base = open_base(recipe.model)
    assert supported.adopt_quantization(recipe, base.config) == recipe
    with pytest.raises(UserError, match=r"pissa rewrites weights.* in int8"):
        supported.adopt_quantization(recipe.changed({"adapter.init": "pissa"}), base.config)

    model = base.skeleton().requires_grad_(False)
    planned = supported.zeros_for_plan(model)
    by_name = find_sources(base, model, seed=0)
    sources = {parameter: by_name[name] for name, parameter in model.named_parameters()}
    use_sharded_linears(model)
    use_quantized_weights(model, (), recipe.model, sources)
    names = {parameter: name for name, parameter in model.named_parameters()}
    layers = linear_layers(model.model)
    assert len(layers) == 7
    for layer in layers:
        name = names[layer.weight]
        assert layer.weight.dtype == torch.uint8
        assert layer.weight.numel() == planned[name].layout.nbytes
        layer.weight.data = layer.weight.data.contiguous()
        layer.fill(sources[layer.weight], torch.device("cpu"))
        x = torch.randn(3, layer.in_features)
        torch.testing.assert_close(layer(x), x @ dense[name].T)

    merged = tmp_path / "merged"
    merged.mkdir()
    TunedWeights(base, changed={}, untied=False).write(merged)
    torch.testing.assert_close(load_file(merged / "model.safetensors"), dict(dense))
