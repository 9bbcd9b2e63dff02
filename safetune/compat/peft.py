"""PEFT's private rules."""

from types import SimpleNamespace

import peft
import torch
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers as convert,
)
from transformers import PreTrainedModel


def peft_refuses(model: PreTrainedModel, layer: str) -> bool:
    """Whether PEFT refuses LoRA on layers of this name, as it does for those that Mamba's kernels read directly."""
    try:
        _check_lora_target_modules_mamba(SimpleNamespace(peft_type="LORA"), model, layer)
    except ValueError:
        return True
    return False


def peft_loses(model: PreTrainedModel, layers: list[str]) -> set[str]:
    """Those whose LoRA PEFT saves and then does not load: it applies the checkpoint's renames to adapters too."""
    keys = {f"base_model.model.{layer}.lora_A.weight": layer for layer in layers}
    loaded = convert(
        model, peft.LoraConfig(), {key: torch.empty(1, 1, device="meta") for key in keys}
    )
    return {layer for key, layer in keys.items() if key not in loaded}


def as_peft_loads(
    model: peft.PeftModel, tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """An adapter's tensors after the conversions that transformers applies to the base's."""
    return convert(model, model.active_peft_config, tensors)
