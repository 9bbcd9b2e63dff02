"""Which of a model's weights are held packed: in 4 bits by the recipe, or as the checkpoint has them."""

from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from safetune.compat.transformers import never_quantized
from safetune.errors import UserError
from safetune.model.base import new_parts
from safetune.model.experts.forward import all_stacks
from safetune.model.experts.stacks import has_interface
from safetune.model.skeleton import head_of
from safetune.model.weights.dense import WeightFormat, weight_formats
from safetune.model.weights.packed import pack, pack_linear, packing_for
from safetune.model.weights.scaled import stored_quantization
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import ModelSection, Recipe


def adopt_quantization(recipe: Recipe, config: PreTrainedConfig) -> Recipe:
    """A checkpoint that is already in bitsandbytes' 4 bits sets the recipe's keys. Most other formats are refused."""
    stored, path = stored_quantization(config), recipe.model.path
    method = stored.get("quant_method", "bitsandbytes")
    if (
        method == "fp8"
        and stored.get("expert_dtype", getattr(config, "expert_dtype", "fp8")) != "fp8"
    ):
        method = "FP8 and experts in FP4"
    if method == "fp8" and recipe.adapter.init == "pissa" and recipe.model.quantize == "none":
        raise UserError(
            f"adapter.init: pissa rewrites weights, and {path} has them in FP8. Set model.quantize=nf4."
        )
    if not stored or method in ("fp8", "mxfp4"):
        return recipe
    if method != "bitsandbytes" or not stored.get("load_in_4bit"):
        name = "bitsandbytes 8-bit" if method == "bitsandbytes" else method
        cure = "Set model.path to its release in 16 bits, FP8 or MXFP4, and model.quantize=nf4 to hold that in 4 bits."
        raise UserError(f"{path} is quantized with {name}, which cannot be sharded. {cure}")
    kind = stored.get("bnb_4bit_quant_type", "fp4")
    if recipe.model.quantize not in ("none", kind):
        raise UserError(
            f"{path} is stored as {kind}, but model.quantize is {recipe.model.quantize}."
        )
    double = bool(stored.get("bnb_4bit_use_double_quant"))
    return recipe.changed({"model.quantize": kind, "model.double_quant": double})


def modules_to_quantize(model: PreTrainedModel, section: ModelSection) -> dict[str, nn.Module]:
    """Linear layers as transformers chooses them, without the head and those that must stay in fp32, and experts."""
    skipped = [
        *(stored_quantization(model.config).get("llm_int8_skip_modules") or ()),
        *never_quantized(model),
    ]
    head = {
        module for part in (head_of(model), *new_parts(model).values()) for module in part.modules()
    }
    return {
        name: module
        for name, module in (model.named_modules() if section.quantize != "none" else ())
        if (
            isinstance(module, WeightFormat) or (section.quantize_experts and has_interface(module))
        )
        and module not in head
        and should_convert_module(name, skipped)
    }


def pack_weights(
    model: PreTrainedModel,
    in_four_bits: Collection[nn.Module],
    section: ModelSection,
    sources: dict[torch.Tensor, Stored],
) -> None:
    head = set(head_of(model).modules())
    for layer in [
        layer
        for layer in weight_formats(model)
        if not layer.weight.requires_grad and layer not in head
    ]:
        dense, four_bits = layer.matrix(), section if layer in in_four_bits else None
        if packing := packing_for(
            tuple(dense.shape), dense.dtype, sources.get(layer.weight), four_bits
        ):
            pack_linear(layer, packing, sources)
    for stack in [stack for stack in all_stacks(model) if not stack.weight.requires_grad]:
        four_bits = section if stack.module in in_four_bits else None
        if packing := packing_for(stack.shape, stack.dtype, sources.get(stack.weight), four_bits):
            stack.packing = packing
            pack(stack.module, stack.name, packing, sources)
