"""PEFT's private rules."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import peft
import torch
from peft.tuners.lora import model as lora_model
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)
from transformers import PreTrainedModel


@contextmanager
def without_bitsandbytes_layers() -> Iterator[None]:
    """Inside the block, PEFT's LoRA does not look for layers of bitsandbytes, which we never build.

    To look, it would import bitsandbytes and so Inductor, which takes over a second.
    """
    checks = lora_model.is_bnb_available, lora_model.is_bnb_4bit_available
    lora_model.is_bnb_available = lambda: False
    lora_model.is_bnb_4bit_available = lambda: False
    try:
        yield
    finally:
        lora_model.is_bnb_available, lora_model.is_bnb_4bit_available = checks


def peft_refuses(model: PreTrainedModel, layer: str) -> bool:
    """Whether PEFT refuses LoRA on layers of this name.

    It does for those whose weights Mamba's kernels read directly.
    """
    try:
        _check_lora_target_modules_mamba(SimpleNamespace(peft_type="LORA"), model, layer)
    except ValueError:
        return True
    return False


def peft_loses(model: PreTrainedModel, layers: list[str]) -> set[str]:
    """Return those of the `layers` whose LoRA PEFT would save and then not load.

    That happens because it applies the renames of the base's checkpoint to adapters too.
    """
    layer_by_key = {f"base_model.model.{layer}.lora_A.weight": layer for layer in layers}
    saved = {key: torch.empty(1, 1, device="meta") for key in layer_by_key}
    loaded = convert_peft_adapter_state_dict_for_transformers(model, peft.LoraConfig(), saved)
    return {layer for key, layer in layer_by_key.items() if key not in loaded}


def as_peft_loads(
    model: peft.PeftModel, tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return an adapter's tensors after the conversions that transformers applies to the base's."""
    return convert_peft_adapter_state_dict_for_transformers(
        model, model.active_peft_config, tensors
    )
