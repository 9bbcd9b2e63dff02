"""Gives each adapted layer the forward pass and the first values of its method."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from peft.tuners.lora import Linear
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from safetune.errors import UserError
from safetune.model.adapters import dora, lora, pissa, token_rows
from safetune.model.adapters.inject import adapted_layers
from safetune.model.adapters.lora import DEFAULT
from safetune.model.experts.forward import all_stacks
from safetune.model.weights.dense import WeightFormat
from safetune.model.weights.stored import Stored


def use_lean_forwards(model: nn.Module) -> None:
    """They compute what PEFT's do. Each reads its children's weights without calling them, so it is gathered as one."""
    for layer in adapted_layers(model):
        has_format = isinstance(layer.get_base_layer(), WeightFormat)
        if isinstance(layer, TrainableTokensLayer):
            layer.forward = partial(_unless_disabled, layer, token_rows.forward)
        elif _is_dora(layer) and not has_format:
            raise UserError(
                "adapter.method: dora works on linear layers only. Remove embeddings from targets."
            )
        elif _is_dora(layer):
            layer.forward = partial(_unless_disabled, layer, dora.forward)
        elif (
            type(layer) is Linear
            and has_format
            and not (layer.lora_variant or layer.lora_bias[DEFAULT])
        ):
            layer.forward = partial(_unless_disabled, layer, lora.forward)
    # Grouped experts apply their adapters themselves, so PEFT's wrappers only hand the call on.
    for stack in all_stacks(model):
        if stack.adapter:
            stack.adapter.forward = stack.adapter.base_layer.__call__


def move_prompt_tokens(model: nn.Module, device: torch.device) -> None:
    """PEFT keeps a learnt prompt's indices on the host, and would wait to send them in each pass."""
    indices = vars(model).get("prompt_tokens", {})
    for name in indices:
        indices[name] = indices[name].to(device)


def _is_dora(layer: BaseTunerLayer) -> bool:
    return getattr(layer, "use_dora", {}).get(DEFAULT, False)


def _unless_disabled(layer: BaseTunerLayer, forward: Callable, x: torch.Tensor) -> torch.Tensor:
    if not layer.disable_adapters:
        return forward(layer, x)
    return pissa.base_output(layer, x) if "pissa" in vars(layer) else layer.base_layer(x)


def first_values(
    model: nn.Module, sources: Mapping[torch.Tensor, Stored]
) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    """Those that depend on the base's weights, which PEFT has seen only as placeholders."""
    yield from pissa.first_values(model).items()
    for layer in adapted_layers(model):
        if isinstance(layer, TrainableTokensLayer) and not layer.tied_adapter:
            yield (
                token_rows.trained_rows(layer),
                token_rows.first_values(layer, sources[layer.base_layer.weight]),
            )
        elif _is_dora(layer):
            yield dora.first_values(layer)
