"""Puts PEFT's adapters on a skeleton."""

import re

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from safetune.compat.peft import without_bitsandbytes_layers
from safetune.errors import UserError


class _NotKept(nn.Module):
    """Replaces the original of a module that is trained whole, which would double its storage."""

    def forward(self, *inputs: object, **options: object) -> None:
        raise UserError(
            "The adapter cannot be switched off: "
            "of adapter.modules_to_save, only trained copies are held."
        )


def add_adapters(
    model: PreTrainedModel, config: peft.PeftConfig
) -> tuple[nn.Module, dict[nn.Parameter, nn.Parameter]]:
    """Add the adapters to `model` in place.

    Returns PEFT's model around it, and the original of each parameter that PEFT copied in order
    to train it whole.
    """
    try:
        with without_bitsandbytes_layers():
            adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except (ValueError, TypeError) as error:
        raise UserError(f"adapter: {_one_line(error)}") from None
    wrappers = [module for module in adapted.modules() if isinstance(module, ModulesToSaveWrapper)]
    originals: dict[nn.Parameter, nn.Parameter] = {}
    for wrapper in wrappers:
        copies = wrapper.modules_to_save["default"].parameters()
        originals.update(zip(copies, wrapper.original_module.parameters(), strict=True))
        wrapper.original_module = _NotKept()
    return adapted, originals


def _one_line(error: Exception) -> str:
    """Shorten PEFT's message, which prints a module that it cannot adapt over many lines."""
    return re.sub(r"(?s)\(\n.*?\n\)", "", str(error)).splitlines()[0]


def freeze_idle_poolers(model: nn.Module) -> None:
    """Freeze a pooler that has no head after it, since no loss depends on it."""
    if model.config.problem_type:
        return
    for name, parameter in model.named_parameters():
        if ".pooler." in name:
            parameter.requires_grad = False


def adapted_layers(model: nn.Module) -> list[nn.Module]:
    """Return PEFT's wrappers, each of which holds a base layer and its adapter."""
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
