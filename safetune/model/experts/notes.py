"""What a run tells the user about its experts, which hold most of such a model's weights."""

from collections.abc import Collection

from peft.tuners.lora import ParamWrapper
from torch import nn

from safetune.model.experts.forward import all_stacks
from safetune.recipe.schema import ModelSection, Recipe


def notes_on_experts(recipe: Recipe, model: nn.Module, experts: Collection[nn.Module]) -> list[str]:
    """Return sentences on the format of the frozen `experts`, and on their having no adapter."""
    # Experts that are trained whole need no note. PEFT replaces those in the model by copies.
    if recipe.adapter.method == "none" or set(experts).isdisjoint(model.modules()):
        return []
    notes = []
    format_note = _note_on_format(recipe.model, model)
    if format_note:
        notes.append(format_note)
    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    if not any(wrapper.get_base_layer() in experts for wrapper in wrappers):
        notes.append(
            "The routed experts stay frozen, with no adapter. "
            "In plain LoRA, adapter.expert_r adds one."
        )
    return notes


def _note_on_format(section: ModelSection, model: nn.Module) -> str | None:
    """Return a sentence on whether the routed experts are quantized, or None if nothing is."""
    formats = {stack.quant_layout.name for stack in all_stacks(model) if stack.quant_layout}
    if section.quantize in formats:
        return (
            f"The routed experts are in {section.quantize} too: "
            "model.quantize_experts=false turns that off."
        )
    if formats:
        return f"The routed experts stay in the checkpoint's {min(formats)}."
    if section.quantize == "none":
        return None
    if section.quantize_experts:
        return f"The routed experts are not held in {section.quantize}: this family's cannot be."
    return (
        f"The routed experts are not held in {section.quantize}: model.quantize_experts is false."
    )
