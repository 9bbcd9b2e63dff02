"""Chooses which of a model's weights are sharded, and in which units they are gathered."""

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.offload import copy_stream
from safetune.execution.layout import ZeroLayout
from safetune.model.adapters.inject import adapted_layers
from safetune.model.adapters.token_rows import trained_rows
from safetune.model.experts.forward import all_stacks
from safetune.model.forwards import use_vocabulary_pieces
from safetune.model.skeleton import head_of
from safetune.model.towers import tower_blocks
from safetune.model.weights.linear import linear_layers
from safetune.zero.gathers import Gathers
from safetune.zero.read_ahead import ReadAhead


def resident_parameters(
    layout: ZeroLayout, model: nn.Module, adapters: list[nn.Parameter]
) -> set[nn.Parameter]:
    """Return the parameters that stay whole on every rank: norms, biases and small adapters.

    Call this while the parameters still have their full shapes.
    """
    if not layout.gathers_weights:
        return set(model.parameters())

    resident = {parameter for parameter in model.parameters() if parameter.dim() < 2}
    # A packed weight is a vector of bytes, and no less sharded for that.
    for layer in linear_layers(model):
        resident.discard(layer.weight)
    resident.difference_update(stack.weight for stack in all_stacks(model))

    # New tokens' rows too, or the whole embedding would be gathered with them.
    for module in model.modules():
        if isinstance(module, TrainableTokensLayer):
            resident.add(trained_rows(module))
    if layout.keeps_adapters_whole(sum(adapter.nbytes for adapter in adapters)):
        resident.update(adapters)
    resident.update(p for p in model.parameters() if p.numel() <= layout.persistence_threshold)
    return resident


def create_gathers(
    layout: ZeroLayout, model: PreTrainedModel, device: torch.device, read_ahead: ReadAhead | None
) -> Gathers:
    """Return the gather engine for this model, with nothing attached to it yet."""
    stream = copy_stream(device) if layout.offload_params else None
    return Gathers(layout, device, stream, set(tower_blocks(model)), read_ahead)


def gather_outside_blocks(
    gathers: Gathers, engine_module: nn.Module, model: PreTrainedModel, device: torch.device
) -> None:
    """Have the embedding, the head and all other weights outside the blocks gathered.

    Call this once the blocks are attached and the engine is started.
    """
    in_pieces = use_vocabulary_pieces(model, device, gathers.stream)
    # These read their children's weights, or call them more often on one rank than on another.
    indivisible = {head_of(model), *adapted_layers(model)}
    indivisible.update(stack.module for stack in all_stacks(model))
    gathers.attach_other_modules(engine_module, indivisible, skipped=in_pieces)
    gathers.prefetch_head(head_of(model), skipped=in_pieces)
