"""What a run says of its experts, which hold most of such a model's weights."""

from collections.abc import Collection

from peft.tuners.lora import ParamWrapper
from torch import nn

from safetune.model.experts.forward import all_stacks
from safetune.model.weights.scaled import FORMATS
from safetune.recipe.schema import Recipe


def notes_on_experts(recipe: Recipe, model: nn.Module, experts: Collection[nn.Module]) -> list[str]:
    if (
        not set(experts) & set(model.modules()) or recipe.adapter.method == "none"
    ):  # else they are trained whole
        return []
    section, notes = recipe.model, []
    kinds = {stack.packing.kind for stack in all_stacks(model) if stack.packing}
    if section.quantize in kinds:
        notes.append(
            f"The routed experts are in {section.quantize} too: model.quantize_experts=false turns that off."
        )
    elif kinds:
        notes.append(f"The routed experts stay in the checkpoint's {FORMATS[min(kinds)]}.")
    elif section.quantize != "none":
        cause = (
            "this family's cannot be"
            if section.quantize_experts
            else "model.quantize_experts is false"
        )
        notes.append(f"The routed experts are not held in {section.quantize}: {cause}.")
    if not any(
        isinstance(layer, ParamWrapper) and layer.get_base_layer() in experts
        for layer in model.modules()
    ):
        notes.append(
            "The routed experts stay frozen, with no adapter. In plain LoRA, adapter.expert_r adds one."
        )
    return notes
