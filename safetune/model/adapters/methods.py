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
from safetune.model.weights.linear import LinearLayer
from safetune.model.weights.stored import Stored

LayerForward = Callable[[BaseTunerLayer, torch.Tensor], torch.Tensor]


def use_lean_forwards(model: nn.Module) -> None:
    """Replace PEFT's forward passes by ours, which compute the same in less memory.

    Ours read their children's weights without calling those children, so each adapted layer must
    be gathered as one.
    """
    for layer in adapted_layers(model):
        forward = _lean_forward_of(layer)
        if forward is not None:
            layer.forward = partial(_unless_disabled, layer, forward)
    # Grouped experts apply their adapters themselves, so PEFT's wrappers only hand the call on.
    for stack in all_stacks(model):
        if stack.adapter:
            stack.adapter.forward = stack.adapter.base_layer.__call__


def _lean_forward_of(layer: BaseTunerLayer) -> LayerForward | None:
    """Return our forward pass for this layer's method, or None if it keeps PEFT's."""
    if isinstance(layer, TrainableTokensLayer):
        return token_rows.forward
    is_on_linear = isinstance(layer.get_base_layer(), LinearLayer)
    if _is_dora(layer):
        if not is_on_linear:
            raise UserError(
                "adapter.method: dora works on linear layers only. Remove embeddings from targets."
            )
        return dora.forward
    if type(layer) is not Linear or not isinstance(layer.base_layer, LinearLayer):
        return None
    if layer.lora_variant or layer.lora_bias[DEFAULT]:
        return None
    return lora.forward


def _is_dora(layer: BaseTunerLayer) -> bool:
    return getattr(layer, "use_dora", {}).get(DEFAULT, False)


def _unless_disabled(layer: BaseTunerLayer, forward: LayerForward, x: torch.Tensor) -> torch.Tensor:
    """Run `forward`, or the original layer alone while the adapter is switched off."""
    if not layer.disable_adapters:
        return forward(layer, x)
    if pissa.first_factors(layer) is not None:
        return pissa.base_output(layer, x)
    return layer.base_layer(x)


def move_prompt_tokens(model: nn.Module, device: torch.device) -> None:
    """Move a learnt prompt's indices to the device. PEFT would wait to send them in every pass."""
    indices_by_adapter = vars(model).get("prompt_tokens", {})
    for name, indices in indices_by_adapter.items():
        indices_by_adapter[name] = indices.to(device)


def first_values(
    model: nn.Module, sources: Mapping[torch.Tensor, Stored], device: torch.device
) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    """Yield each trained parameter that starts from the base's weights, with its first value.

    PEFT could not compute these, because it saw those weights only as placeholders. Call this on
    every rank, once the weights are loaded.
    """
    yield from pissa.first_values(model).items()
    for layer in adapted_layers(model):
        if isinstance(layer, TrainableTokensLayer) and not layer.tied_adapter:
            table = sources[layer.base_layer.weight]
            yield token_rows.trained_rows(layer), token_rows.first_values(layer, table)
        elif _is_dora(layer):
            yield dora.first_values(layer, device)
