"""Decides which frozen weights are held quantized, and puts byte tensors in their place.

A weight is quantized because the recipe asks for 4 bits, or because the checkpoint has it so.
"""

from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from safetune.compat.transformers import never_quantized
from safetune.model.base import new_parts
from safetune.model.experts.forward import all_stacks
from safetune.model.experts.stacks import has_interface
from safetune.model.skeleton import head_of
from safetune.model.weights.formats.protocol import (
    QuantizedTensor,
    QuantLayout,
    quantization_settings,
)
from safetune.model.weights.four_bit import FourBitLayout
from safetune.model.weights.linear import LinearLayer, linear_layers
from safetune.model.weights.quantized_linear import QuantizedLinear
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import ModelSection
from safetune.zero.storage import placeholder


def modules_to_quantize(model: PreTrainedModel, section: ModelSection) -> dict[str, nn.Module]:
    """Return, by path, the linear layers and experts that `model.quantize` puts in 4 bits.

    Linear layers are chosen as transformers chooses them: without the head, and without those
    that must stay in fp32.
    """
    if section.quantize == "none":
        return {}
    skipped = list(quantization_settings(model.config).get("llm_int8_skip_modules") or ())
    skipped += never_quantized(model)
    in_head = set(head_of(model).modules())
    for part in new_parts(model).values():
        in_head.update(part.modules())

    chosen = {}
    for path, module in model.named_modules():
        if module in in_head:
            continue
        is_linear = isinstance(module, LinearLayer)
        is_wanted_experts = section.quantize_experts and has_interface(module)
        if (is_linear or is_wanted_experts) and should_convert_module(path, skipped):
            chosen[path] = module
    return chosen


def choose_quant_layout(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    source: Stored | None,
    four_bits: ModelSection | None,
) -> QuantLayout | None:
    """Return the layout in which training holds a frozen weight, or None if it is held dense.

    `four_bits` is the recipe's section if that asks for this weight in 4 bits.
    """
    requested = None
    if four_bits is not None:
        requested = FourBitLayout(shape, four_bits.quantize, four_bits.double_quant, dtype=dtype)
    if isinstance(source, QuantizedTensor):
        return source.layout_for_training(dtype, requested)
    return requested


def use_quantized_weights(
    model: PreTrainedModel,
    in_four_bits: Collection[nn.Module],
    section: ModelSection,
    sources: dict[torch.Tensor, Stored],
) -> None:
    """Give each of a skeleton's quantized weights a byte tensor, and enter that in `sources`.

    Call this after PEFT has read the dense shapes. The head and trained weights stay dense.
    """
    in_head = set(head_of(model).modules())
    for layer in linear_layers(model):
        if layer.weight.requires_grad or layer in in_head:
            continue
        dense = layer.matrix()
        four_bits = section if layer in in_four_bits else None
        # A released layout of a Conv1D would dequantize to [in, out], so it is never kept.
        source = None if layer.transposed else sources.get(layer.weight)
        layout = choose_quant_layout(tuple(dense.shape), dense.dtype, source, four_bits)
        if layout is not None:
            QuantizedLinear.convert(layer, layout)
            _replace_by_bytes(layer, "weight", layout, sources)

    for stack in all_stacks(model):
        if stack.weight.requires_grad:
            continue
        four_bits = section if stack.module in in_four_bits else None
        layout = choose_quant_layout(stack.shape, stack.dtype, sources.get(stack.weight), four_bits)
        if layout is not None:
            stack.quant_layout = layout
            _replace_by_bytes(stack.module, stack.name, layout, sources)


def _replace_by_bytes(
    module: nn.Module, name: str, layout: QuantLayout, sources: dict[torch.Tensor, Stored]
) -> None:
    dense = getattr(module, name)
    quantized = nn.Parameter(placeholder([layout.nbytes], torch.uint8), requires_grad=False)
    setattr(module, name, quantized)
    if dense in sources:
        sources[quantized] = sources[dense]
