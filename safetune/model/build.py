"""From a base model and a recipe to a sharded model under a DeepSpeed engine, in a list of passes."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import peft
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.device import CPU, DTYPES, computes_on_a_gpu, is_gpu, seeded, synchronize
from safetune.cluster.offload import HostSlot, host_slots
from safetune.compat.deepspeed import (
    copy_when_gathered,
    gather_together,
    host_tensors,
    is_sharded,
    shard_of,
)
from safetune.compat.transformers import use_checked_grouped_mm
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import ExecutionPlan
from safetune.memory.meter import Meter
from safetune.model.adapters import lora, methods, pissa
from safetune.model.adapters.config import adapter_config, save_seeded_parts
from safetune.model.adapters.init_from import place_adapter
from safetune.model.adapters.inject import add_adapters, freeze_idle_poolers
from safetune.model.adapters.tensors import Placed, trainable_by_name
from safetune.model.attention.interface import use_mask_free_attention
from safetune.model.base import Base
from safetune.model.dropout import turn_dropout_off
from safetune.model.experts.forward import all_stacks, routed_experts, use_grouped_experts
from safetune.model.experts.load import ExpertLoad, check_balancing
from safetune.model.experts.notes import notes_on_experts
from safetune.model.experts.stacks import expert_modules
from safetune.model.forwards import use_fused_norms, use_liger_kernels, wrap_blocks, wrap_head
from safetune.model.kernels import liger_is_installed
from safetune.model.loss.head import TokenLoss, cross_entropy
from safetune.model.skeleton import build_skeleton, find_blocks
from safetune.model.towers import frozen_towers, is_within, projectors, towers
from safetune.model.units import create_gathers, gather_outside_blocks, resident_parameters
from safetune.model.weights.linear import fill_shard, linear_layers, use_sharded_linears
from safetune.model.weights.quantize import modules_to_quantize, use_quantized_weights
from safetune.model.weights.quantized_linear import fill_quantized
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import AdapterSection, Json, Recipe
from safetune.zero.engine import start_engine
from safetune.zero.gathers import Gathers
from safetune.zero.settings import deepspeed_config
from safetune.zero.state import TrainableState
from safetune.zero.storage import give_storage, node_group, placeholder

FindWeights = Callable[[PreTrainedModel], Mapping[str, Stored]]


@dataclass
class Assembled:
    """The model that will be trained, before its base has any storage."""

    model: nn.Module  # PEFT's, or for full fine-tuning the same as `inner`
    inner: PreTrainedModel  # transformers', which PEFT has changed in place
    sources: dict[torch.Tensor, Stored]
    adapters: list[
        nn.Parameter
    ]  # what PEFT added, without the modules that it copied to train whole
    notes: list[str] = field(default_factory=list)


@dataclass
class ShardedModel:
    model: nn.Module
    inner: PreTrainedModel
    engine: DeepSpeedEngine
    state: TrainableState
    resident: list[nn.Parameter]
    adapter_bytes: int
    carried: dict[
        str, torch.Tensor
    ]  # frozen tensors that came with `adapter.init_from`, by their names in its file
    gathers: Gathers
    cross_entropy: TokenLoss
    expert_load: ExpertLoad | None
    notes: list[str]

    def gather_resident(self) -> None:
        gather_together(self.resident)


def assemble(recipe: Recipe, base: Base, execution: ExecutionPlan, find: FindWeights) -> Assembled:
    """Refuses an adapter that cannot work before `find` is asked for any weight."""
    inner = build_skeleton(recipe.model, copy.deepcopy(base.config), DTYPES[recipe.model.dtype])
    config = (
        adapter_config(recipe.adapter, base, inner) if recipe.adapter.method != "none" else None
    )
    tensors = inner.state_dict(keep_vars=True)
    sources = find(inner)
    parts = Assembled(inner, inner, {tensors[name]: stored for name, stored in sources.items()}, [])
    use_sharded_linears(inner)
    if execution.uses(Optimization.MASK_FREE_ATTENTION):
        use_mask_free_attention(inner)
    in_four_bits, stacked = (
        set(modules_to_quantize(inner, recipe.model).values()),
        expert_modules(inner),
    )
    if config:
        save_seeded_parts(config, inner, sources)
        _add_adapters(recipe, parts, config)
    _freeze_unreached(recipe.adapter, parts)
    if recipe.objective.without_dropout:
        turn_dropout_off(parts.model)
    if recipe.adapter.init == "pissa":
        pissa.check_targets(parts.model)
    use_checked_grouped_mm()
    if execution.uses(Optimization.GROUPED_EXPERTS):
        use_grouped_experts(
            inner, recipe.memory.tile_tokens, execution.uses(Optimization.RECOMPUTE_SKIPPING)
        )
    use_quantized_weights(inner, in_four_bits, recipe.model, parts.sources)
    parts.notes = notes_on_experts(recipe, inner, stacked.values())
    methods.use_lean_forwards(inner)
    if execution.uses(Optimization.FUSED_LAYERS):
        use_fused_norms(inner)
        lora.share_inputs(inner, resident_parameters(execution.layout, parts.model, parts.adapters))
    return parts


def build_model(
    recipe: Recipe, base: Base, execution: ExecutionPlan, find: FindWeights, meter: Meter
) -> ShardedModel:
    parts = assemble(recipe, base, execution, find)
    batching = execution.batching
    model, inner, trainable = parts.model, parts.inner, trainable_by_name(parts.model)
    if balancing := recipe.train.router_aux_loss_coef:
        check_balancing(inner)
    saved: Placed = {}
    if recipe.adapter.init_from and not base.shape_only:
        saved = place_adapter(recipe, base, model)
    carried = {name: tensor for name, (tensor, _) in saved.items() if name not in trainable}
    parts.sources.update(saved[name] for name in carried)
    adapter_bytes = sum(parameter.nbytes for parameter in parts.adapters)
    resident = resident_parameters(execution.layout, model, parts.adapters)
    if not execution.uses(Optimization.SHARDED_TOWERS):
        resident |= {
            parameter
            for name in towers(inner)
            for parameter in inner.get_submodule(name).parameters()
        }
    token_loss = (
        cross_entropy
        if not execution.uses(Optimization.FUSED_LAYERS)
        else _choose_kernels(recipe, inner, meter.device)
    )
    blocks = find_blocks(inner)
    config = deepspeed_config(recipe, execution.layout, blocks, pin_memory=is_gpu(meter.device))
    _load_weights(recipe, parts, resident, config, meter)
    load = ExpertLoad(inner, balancing, meter.device) if routed_experts(inner) else None
    gathers = create_gathers(execution.layout, inner, meter.device)
    block_tokens = batching.max_block_tokens(recipe.data.max_length)
    new_host_slots = partial(_metered_slots, meter)
    wrap_blocks(inner, execution, recipe.memory, block_tokens, gathers, new_host_slots)
    state = _start_zero(recipe, parts, trainable, config, meter)
    if execution.layout.gathers_weights:
        gather_outside_blocks(gathers, state.engine.module, inner, meter.device)
    wrap_head(inner)
    _set_first_values(parts, state, saved)
    whole = [
        parameter
        for parameter in model.parameters()
        if parameter in resident and is_sharded(parameter)
    ]
    gather_together(whole)
    return ShardedModel(
        model,
        inner,
        state.engine,
        state,
        whole,
        adapter_bytes,
        carried,
        gathers,
        token_loss,
        load,
        parts.notes,
    )


def _choose_kernels(recipe: Recipe, model: PreTrainedModel, device: torch.device) -> TokenLoss:
    available = liger_is_installed() and computes_on_a_gpu(device)
    wanted = recipe.model.kernels == "liger" or (recipe.model.kernels == "auto" and available)
    return (
        use_liger_kernels(model, device, DTYPES[recipe.model.dtype])
        if wanted and is_gpu(device)
        else cross_entropy
    )


def _add_adapters(recipe: Recipe, parts: Assembled, config: peft.PeftConfig) -> None:
    before = set(parts.inner.parameters())
    with seeded(CPU, recipe.train.seed):
        parts.model, originals = add_adapters(parts.inner, config)
    for copied, original in originals.items():
        copied.data = placeholder(copied.shape, copied.dtype)
        if original in parts.sources:
            parts.sources[copied] = parts.sources[original]
    parts.adapters = [p for p in parts.model.parameters() if p not in before and p not in originals]
    for parameter in parts.adapters:
        parameter.data = parameter.data.to(DTYPES[recipe.model.dtype])


def _freeze_unreached(adapter: AdapterSection, parts: Assembled) -> None:
    """Towers too, unless the recipe trains them."""
    freeze_idle_poolers(parts.model)
    frozen = frozen_towers(parts.inner, adapter) if parts.model is parts.inner else []
    whole = projectors(parts.inner) if frozen and adapter.train_projector else []
    for name, parameter in parts.model.named_parameters():
        parameter.requires_grad &= is_within(name, whole) or not is_within(name, frozen)


def _load_weights(
    recipe: Recipe, parts: Assembled, resident: set[nn.Parameter], config: Json, meter: Meter
) -> None:
    """Each rank reads its own slice of each tensor."""
    model, device, blocks = parts.model, meter.device, find_blocks(parts.inner)
    if recipe.zero.offload_params:
        meter.host_sources.append(lambda: map(shard_of, filter(is_sharded, model.parameters())))
    fills = {layer.weight: layer.fill for layer in linear_layers(model)}
    fills |= {
        s.weight: partial(fill_quantized, s.weight, s.quant_layout)
        for s in all_stacks(model)
        if s.quant_layout
    }
    split = recipe.adapter.init == "pissa"
    split_by = {
        layer.base_layer.weight: layer
        for layer in model.modules()
        if split and isinstance(layer, LoraLayer)
    }
    if split:
        meter.host_sources.append(lambda: pissa.first_values(model).values())
    edges = {next(blocks[0].parameters()), list(blocks[-1].parameters())[-1]}
    group = node_group(device) if recipe.zero.shard_within == "node" else None
    for parameter in give_storage(list(model.parameters()), resident, config, device, group):
        if source := parts.sources.get(parameter):
            source = (
                pissa.take_out(split_by[parameter], source, device)
                if parameter in split_by
                else source
            )
            fills[parameter](source, device) if parameter in fills else fill_shard(
                parameter, source
            )
        if (
            parameter in edges
        ):  # the embedding, the blocks and the head each have a peak of their own
            meter.enter("load")
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
        if buffer in parts.sources:
            buffer.copy_(parts.sources[buffer].whole())
    methods.move_prompt_tokens(model, device)
    synchronize(
        device
    )  # gathers run on a stream of their own, which does not wait for these writes
    meter.enter("load")


def _metered_slots(meter: Meter, count: int) -> list[HostSlot]:
    slots = host_slots(meter.device, count)
    meter.host_sources.append(lambda: (slot.buffer for slot in slots))
    return slots


def _start_zero(
    recipe: Recipe, parts: Assembled, trainable: dict, config: Json, meter: Meter
) -> TrainableState:
    state = TrainableState(start_engine(recipe, parts.model, config), trainable)
    if recipe.zero.offload_params and not is_gpu(meter.device) and dist.get_world_size() == 1:
        copy_when_gathered(parts.model.parameters())
    state.reset_optimizer()
    if recipe.zero.offload_optimizer:
        meter.host_sources.append(lambda: host_tensors(state.engine))
    return state


def _set_first_values(parts: Assembled, state: TrainableState, saved: Placed) -> None:
    names = {parameter: name for name, parameter in state.parameters.items()}
    state.finish_writes()
    for parameter, values in methods.first_values(parts.inner, parts.sources):
        state.write(names[parameter], values)
    for name in saved.keys() & state.parameters.keys():
        state.write(name, saved[name][1].whole())
    state.finish_writes()
