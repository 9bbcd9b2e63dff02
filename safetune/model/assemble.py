"""Builds the model that will be trained, as a list of passes over a skeleton with no weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import peft
import torch
from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.device import CPU, DTYPES, seeded
from safetune.compat.transformers import use_checked_grouped_mm
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import ExecutionPlan
from safetune.model.adapters import lora, methods, pissa
from safetune.model.adapters.config import adapter_config, save_seeded_parts
from safetune.model.adapters.inject import add_adapters, freeze_idle_poolers
from safetune.model.attention.interface import use_mask_free_attention
from safetune.model.base import Base
from safetune.model.dropout import turn_dropout_off
from safetune.model.experts.forward import use_grouped_experts
from safetune.model.experts.notes import notes_on_experts
from safetune.model.experts.stacks import expert_modules
from safetune.model.forwards import use_fused_gates, use_fused_norms, use_lean_rotary
from safetune.model.skeleton import build_skeleton
from safetune.model.towers import frozen_towers, is_within, projectors
from safetune.model.units import resident_parameters
from safetune.model.weights.formats.supported import notes_on_release
from safetune.model.weights.linear import use_sharded_linears
from safetune.model.weights.quantize import modules_to_quantize, use_quantized_weights
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import AdapterSection, Recipe
from safetune.zero.storage import placeholder

# Given a skeleton, returns where each of its tensors comes from, by name.
FindWeights = Callable[[PreTrainedModel], Mapping[str, Stored]]


@dataclass
class Assembled:
    """The model that will be trained, before its base has any storage."""

    model: nn.Module  # PEFT's, or for full fine-tuning the same as `inner`
    inner: PreTrainedModel  # transformers', which PEFT has changed in place
    sources: dict[torch.Tensor, Stored]  # where each tensor's values come from
    checkpoint: Mapping[str, Stored]  # the base's own sources, by their names in `inner` at first
    # What PEFT added, without the modules that it copied in order to train them whole.
    adapters: list[nn.Parameter] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the user


def assemble(recipe: Recipe, base: Base, execution: ExecutionPlan, find: FindWeights) -> Assembled:
    """Return the model with its adapters, its weight formats and its optimized forwards."""
    inner = build_skeleton(recipe.model, copy.deepcopy(base.config), DTYPES[recipe.model.dtype])
    # An adapter that cannot work is refused before `find` downloads any weight.
    peft_config = None
    if recipe.adapter.method != "none":
        peft_config = adapter_config(recipe.adapter, base, inner)
    tensors = inner.state_dict(keep_vars=True)
    sources = find(inner)
    by_tensor = {tensors[name]: stored for name, stored in sources.items()}
    parts = Assembled(inner, inner, by_tensor, checkpoint=sources)

    # 1. The base's own layers. Those to quantize are chosen now, while they have their own names.
    use_sharded_linears(inner)
    if execution.uses(Optimization.MASK_FREE_ATTENTION):
        use_mask_free_attention(inner)
    to_quantize = set(modules_to_quantize(inner, recipe.model).values())
    experts = expert_modules(inner)

    # 2. The adapters, which PEFT sizes from the dense shapes.
    if peft_config:
        save_seeded_parts(peft_config, inner, sources)
        _add_adapters(recipe, parts, peft_config)
    _freeze_unreached(recipe.adapter, parts)
    if recipe.objective.without_dropout:
        turn_dropout_off(parts.model)
    if recipe.adapter.init == "pissa":
        pissa.check_targets(parts.model)

    # 3. The formats of the weights. Only experts that run grouped can be quantized.
    use_checked_grouped_mm()
    if execution.uses(Optimization.GROUPED_EXPERTS):
        skip_unneeded = execution.uses(Optimization.RECOMPUTE_SKIPPING)
        use_grouped_experts(inner, recipe.memory, skip_unneeded)
    use_quantized_weights(inner, to_quantize, recipe.model, parts.sources)
    parts.notes = notes_on_experts(recipe, inner, experts.values())
    parts.notes += notes_on_release(base.config)

    # 4. The forwards of adapters, norms and attention, which take those formats as given.
    methods.use_lean_forwards(inner)
    if execution.uses(Optimization.FUSED_LAYERS):
        use_fused_norms(inner)
        use_lean_rotary(inner)
        use_fused_gates(inner)
        lora.share_inputs(inner, resident_parameters(execution.layout, parts.model, parts.adapters))
    return parts


def _add_adapters(recipe: Recipe, parts: Assembled, config: peft.PeftConfig) -> None:
    base_parameters = set(parts.inner.parameters())
    with seeded(CPU, recipe.train.seed):
        parts.model, original_of = add_adapters(parts.inner, config)

    # A module that is trained whole is a copy, which starts from the same checkpoint tensor.
    for copied, original in original_of.items():
        copied.data = placeholder(copied.shape, copied.dtype)
        if original in parts.sources:
            parts.sources[copied] = parts.sources[original]

    for parameter in parts.model.parameters():
        if parameter not in base_parameters and parameter not in original_of:
            parameter.data = parameter.data.to(DTYPES[recipe.model.dtype])
            parts.adapters.append(parameter)


def _freeze_unreached(adapter: AdapterSection, parts: Assembled) -> None:
    """Freeze what no gradient reaches: idle poolers, and towers that the recipe does not train."""
    freeze_idle_poolers(parts.model)
    if parts.model is not parts.inner:  # PEFT has frozen the base already
        return
    frozen = frozen_towers(parts.inner, adapter)
    trained = projectors(parts.inner) if adapter.train_projector else []
    for name, parameter in parts.model.named_parameters():
        if is_within(name, frozen) and not is_within(name, trained):
            parameter.requires_grad = False
