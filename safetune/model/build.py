"""From a base model and an execution plan to a sharded model under a DeepSpeed engine."""

from dataclasses import dataclass
from functools import partial

import torch
from deepspeed import DeepSpeedEngine
from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.device import is_gpu
from safetune.cluster.offload import HostSlot, host_slots
from safetune.cluster.spill import spill_slots
from safetune.compat.deepspeed import copy_when_gathered, gather_together, host_tensors, is_sharded
from safetune.execution.layout import ZeroLayout
from safetune.execution.optimizations import Optimization
from safetune.execution.plan import Activations, ExecutionPlan
from safetune.memory.meter import Meter
from safetune.model.adapters import methods
from safetune.model.adapters.init_from import place_adapter
from safetune.model.adapters.tensors import Placed, trainable_by_name
from safetune.model.assemble import Assembled, FindWeights, assemble
from safetune.model.base import Base
from safetune.model.experts.forward import routed_experts
from safetune.model.experts.load import ExpertLoad, check_balancing
from safetune.model.forwards import wrap_blocks, wrap_head
from safetune.model.loading import load_base_weights
from safetune.model.skeleton import find_blocks
from safetune.model.towers import towers
from safetune.model.units import create_gathers, gather_outside_blocks, resident_parameters
from safetune.recipe.schema import Json, Recipe
from safetune.zero.engine import start_engine
from safetune.zero.gathers import Gathers
from safetune.zero.settings import deepspeed_config
from safetune.zero.state import TrainableState


@dataclass
class ShardedModel:
    """A model whose weights are sharded over the ranks, with all that trains it."""

    model: nn.Module  # PEFT's, or for full fine-tuning the same as `inner`
    inner: PreTrainedModel  # transformers'
    engine: DeepSpeedEngine
    state: TrainableState
    gathers: Gathers
    resident: list[nn.Parameter]  # sharded, but gathered once a step and then kept whole
    adapter_bytes: int
    # The frozen tensors that came with `adapter.init_from`, by their names in its file.
    carried: dict[str, torch.Tensor]
    expert_load: ExpertLoad | None  # None without routed experts
    notes: list[str]  # for the user

    def gather_resident(self) -> None:
        gather_together(self.resident)


def build_model(
    recipe: Recipe, base: Base, execution: ExecutionPlan, find: FindWeights, meter: Meter
) -> ShardedModel:
    """Build, load and shard the model. Every rank calls this together."""
    layout = execution.layout
    device = meter.device

    # 1. All that needs the weights' full shapes, which sharding takes away.
    parts = assemble(recipe, base, execution, find)
    model = parts.model
    inner = parts.inner
    trainable = trainable_by_name(model)
    balancing_coefficient = recipe.train.router_aux_loss_coef
    if balancing_coefficient:
        check_balancing(inner)
    saved_adapter: Placed = {}
    if recipe.adapter.init_from and not base.shape_only:
        saved_adapter = place_adapter(recipe, base, model)
    carried = {}
    for name, (tensor, source) in saved_adapter.items():
        if name not in trainable:
            carried[name] = tensor
            parts.sources[tensor] = source
    adapter_bytes = sum(parameter.nbytes for parameter in parts.adapters)
    resident = _resident_parameters(execution, parts)
    config = deepspeed_config(recipe, layout, find_blocks(inner), pin_memory=is_gpu(device))

    # 2. The shards.
    read_ahead = load_base_weights(recipe, base, layout, parts, resident, config, meter)

    # 3. What happens around each block: gather, offload, checkpoint and tiles.
    expert_load = None
    if routed_experts(inner):
        expert_load = ExpertLoad(inner, balancing_coefficient, device)
    gathers = create_gathers(layout, inner, device, read_ahead)
    block_tokens = execution.batching.max_block_tokens(recipe.data.max_length)
    new_host_slots = partial(_metered_host_slots, meter, execution.activations)
    wrap_blocks(inner, execution, recipe.memory, block_tokens, gathers, new_host_slots)

    # 4. DeepSpeed's engine, and then the gathers that take the place of its hooks.
    state = _start_zero(recipe, layout, model, trainable, config, meter)
    if layout.gathers_weights:
        gather_outside_blocks(gathers, state.engine.module, inner, device)
        gathers.reduce_between_gathers(state.engine)
    wrap_head(inner)

    # 5. Trained weights whose first values come from the base or from a saved adapter.
    _set_first_values(parts, state, saved_adapter)
    sharded = ShardedModel(
        model=model,
        inner=inner,
        engine=state.engine,
        state=state,
        gathers=gathers,
        resident=[p for p in model.parameters() if p in resident and is_sharded(p)],
        adapter_bytes=adapter_bytes,
        carried=carried,
        expert_load=expert_load,
        notes=parts.notes,
    )
    sharded.gather_resident()
    return sharded


def _resident_parameters(execution: ExecutionPlan, parts: Assembled) -> set[nn.Parameter]:
    """Return the parameters that stay whole on every rank."""
    resident = resident_parameters(execution.layout, parts.model, parts.adapters)
    if not execution.uses(Optimization.SHARDED_TOWERS):
        for name in towers(parts.inner):
            resident.update(parts.inner.get_submodule(name).parameters())
    return resident


def _metered_host_slots(meter: Meter, activations: Activations, count: int) -> list[HostSlot]:
    new_slots = spill_slots if activations.spill else host_slots
    slots = new_slots(meter.device, count)
    meter.host_sources.append(lambda: (slot.buffer for slot in slots))
    return slots


def _start_zero(
    recipe: Recipe,
    layout: ZeroLayout,
    model: nn.Module,
    trainable: dict[str, nn.Parameter],
    config: Json,
    meter: Meter,
) -> TrainableState:
    """Start DeepSpeed's engine and its optimizer, and return the state that they train."""
    state = TrainableState(start_engine(recipe, model, config), trainable)
    if layout.offload_params and layout.ranks == 1 and not is_gpu(meter.device):
        copy_when_gathered(model.parameters())  # so that a CPU rank holds what a GPU rank would
    state.reset_optimizer()
    if layout.offload_optimizer:
        meter.host_sources.append(lambda: host_tensors(state.engine))
    return state


def _set_first_values(parts: Assembled, state: TrainableState, saved_adapter: Placed) -> None:
    names = {parameter: name for name, parameter in state.parameters.items()}
    state.finish_writes()
    for parameter, values in methods.first_values(parts.inner, parts.sources, state.engine.device):
        state.write(names[parameter], values)
    for name, (_, source) in saved_adapter.items():
        if name in state.parameters:
            state.write(name, source.whole())
    state.finish_writes()
