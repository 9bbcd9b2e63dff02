"""Gives an assembled model its weights. Each rank reads only its own slice of each tensor."""

from collections.abc import Callable
from functools import partial

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from safetune.cluster.device import synchronize
from safetune.cluster.progress import progress_bar
from safetune.cluster.rehearsal import current_rehearsal
from safetune.compat.deepspeed import is_sharded, shard_of
from safetune.execution.layout import ZeroLayout
from safetune.memory.meter import Meter
from safetune.model.adapters import methods, pissa
from safetune.model.assemble import Assembled
from safetune.model.base import Base
from safetune.model.experts.forward import all_stacks
from safetune.model.on_disk import attach_files, choose_disk_weights
from safetune.model.skeleton import find_blocks
from safetune.model.weights.linear import fill_shard, linear_layers
from safetune.model.weights.quantized_linear import fill_quantized
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import Json, Recipe
from safetune.zero.read_ahead import ReadAhead
from safetune.zero.storage import give_storage, node_group

SLOW_TO_LOAD_BYTES = 2**30

# Writes this rank's part of a weight, from the checkpoint's tensor.
Fill = Callable[[Stored, torch.device], None]


def load_base_weights(
    recipe: Recipe,
    base: Base,
    layout: ZeroLayout,
    parts: Assembled,
    resident: set[nn.Parameter],
    deepspeed_config: Json,
    meter: Meter,
) -> ReadAhead | None:
    """Allocate and fill the parameters one at a time, so that no rank holds the whole model.

    If the layout leaves weights on disk, this returns what reads them ahead.
    """
    model = parts.model
    device = meter.device
    if layout.offload_params:
        meter.host_sources.append(lambda: map(shard_of, filter(is_sharded, model.parameters())))
    pissa_layers = {}
    if recipe.adapter.init == "pissa":
        pissa_layers = _lora_layers_by_weight(model)
        meter.host_sources.append(lambda: pissa.first_values(model).values())

    # The embedding, the blocks and the head each have a peak of their own, which a plan scales.
    blocks = find_blocks(parts.inner)
    ends_of_blocks = {next(blocks[0].parameters()), list(blocks[-1].parameters())[-1]}

    on_disk = {}
    if layout.weights_on_disk:
        on_disk = choose_disk_weights(parts, resident, stream_experts=layout.streams_experts)
    fills = _fills(model)
    group = node_group(device) if layout.shard_within == "node" else None
    parameters = list(model.parameters())
    with_storage = give_storage(parameters, resident, deepspeed_config, device, group, on_disk)
    is_real = current_rehearsal() is None
    is_large = sum(parameter.nbytes for parameter in parameters) > SLOW_TO_LOAD_BYTES
    with_progress = progress_bar(
        "Loading the weights",
        "tensors",
        with_storage,
        len(parameters),
        is_shown=is_real,
        is_always_slow=is_large,
    )
    for parameter in with_progress:
        source = parts.sources.get(parameter)  # an adapter has none: it has its values already
        if source and parameter not in on_disk:
            if parameter in pissa_layers:
                source = pissa.take_out(pissa_layers[parameter], source, device)
            if parameter in fills:
                fills[parameter](source, device)
            else:
                fill_shard(parameter, source)
        if parameter in ends_of_blocks:
            meter.enter("load")

    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
        if buffer in parts.sources:
            buffer.copy_(parts.sources[buffer].whole())
    methods.move_prompt_tokens(model, device)
    read_ahead = None
    if on_disk:
        read_ahead = attach_files(on_disk, base, parts, meter)
    # Gathers run on a stream of their own, which does not wait for these writes.
    synchronize(device)
    meter.enter("load")
    return read_ahead


def _fills(model: nn.Module) -> dict[nn.Parameter, Fill]:
    """Return the `Fill` of each weight that has a format of its own."""
    fills: dict[nn.Parameter, Fill] = {layer.weight: layer.fill for layer in linear_layers(model)}
    for stack in all_stacks(model):
        if stack.quant_layout:
            fills[stack.weight] = partial(fill_quantized, stack.weight, stack.quant_layout)
    return fills


def _lora_layers_by_weight(model: nn.Module) -> dict[nn.Parameter, LoraLayer]:
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    return {layer.base_layer.weight: layer for layer in layers}
