"""Relates an adapter's tensors in the model to the names that they have in its file."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import peft
import torch
from peft.utils import get_peft_model_state_dict
from torch import nn

from safetune.compat.peft import as_peft_loads
from safetune.errors import UserError, first_line
from safetune.model.towers import is_within, on_whole_model
from safetune.model.weights.files import open_file
from safetune.model.weights.stored import Stored, in_memory

ADAPTER_FILE = "adapter_model.safetensors"
OLDER_ADAPTER_FILE = "adapter_model.bin"
PREFIX = "base_model.model."  # before a layer's path, in the name of a saved tensor
ADAPTED_PATH = re.compile(rf"{re.escape(PREFIX)}(.+?)\.(lora_|ia3_)")
ON_A_SINGLE_EXPERT = re.compile(r"experts\.\d+\..*lora_")


class Placement(NamedTuple):
    """A tensor of the model, and the saved values that belong in it."""

    tensor: torch.Tensor
    source: Stored


Placed = dict[str, Placement]  # by the name in the file


def saved_tensors(folder: Path) -> dict[str, Stored]:
    """Return the tensors of the adapter in `folder`, by their names in its file."""
    if (folder / OLDER_ADAPTER_FILE).exists() and not (folder / ADAPTER_FILE).exists():
        return open_file(folder / OLDER_ADAPTER_FILE)
    return open_file(folder / ADAPTER_FILE)


def trainable_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the trainable parameters under the names that they have in the saved file."""
    trainable = _only_trainable(dict(model.named_parameters()))
    if not isinstance(model, peft.PeftModel):
        return trainable
    config = model.active_peft_config
    if isinstance(config, peft.PromptEncoderConfig):
        return trainable  # PEFT would save the prompt, and not the encoder that is trained
    if config.is_prompt_learning:
        return {"prompt_embeddings": model.prompt_encoder["default"].embedding.weight}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    saved = get_peft_model_state_dict(model, parameters, save_embedding_layers=False)
    saved = _only_trainable(saved)
    if len(set(saved.values())) != len(trainable):
        raise UserError("adapter: PEFT would not save all that these settings train.")
    return saved


def _only_trainable(parameters: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}


def place_saved(
    saved: Mapping[str, Stored], model: nn.Module, where: str, optional: Iterable[str] = ()
) -> Placed:
    """Find the place in the model of each tensor of an adapter's file or of a checkpoint.

    A tensor that has no place is refused, and so is a trainable one that the file lacks, unless
    it lies in a module whose path is in `optional`. `where` names the file in messages.
    """
    trainable = trainable_by_name(model)
    frozen = _frozen_by_name(model)
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    saved = on_whole_model(saved, [*trainable, *frozen], inner)
    if any(ON_A_SINGLE_EXPERT.search(name) for name in saved if name not in trainable):
        saved = _with_stacked_experts(saved, model, where)

    optional_names = [PREFIX + path for path in optional]
    places = {name: tensor for name, tensor in frozen.items() if name in saved}
    for name, parameter in trainable.items():
        if name in saved or not is_within(name, optional_names):
            places[name] = parameter
    for name in sorted(places.keys() | saved.keys()):
        in_file = _describe_shape(saved.get(name))
        in_model = _describe_shape(places.get(name))
        if in_file != in_model:
            raise UserError(
                f"{where}: {name} is {in_file} in the file, but {in_model} in this model."
            )
    return {name: Placement(tensor, saved[name]) for name, tensor in places.items()}


def _frozen_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the frozen tensors under any name that PEFT may save them by.

    It saves the frozen embeddings beside an adapter on them, and a copied module's buffers.
    """
    tensors = model.state_dict(keep_vars=True)
    frozen = {name: tensor for name, tensor in tensors.items() if not tensor.requires_grad}
    for name, tensor in list(frozen.items()):
        frozen[name.replace(".modules_to_save.default.", ".")] = tensor
    return frozen


def _describe_shape(tensor: torch.Tensor | Stored | None) -> str:
    if tensor is None:
        return "absent"
    return str(list(tensor.shape))


def _with_stacked_experts(
    saved: Mapping[str, Stored], model: nn.Module, where: str
) -> dict[str, Stored]:
    """Convert an adapter from before transformers 5, when each expert had adapters of its own."""
    try:
        converted = as_peft_loads(model, {name: stored.whole() for name, stored in saved.items()})
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{where}: PEFT cannot stack its adapters on single experts ({first_line(error)})."
        ) from None
    return {name: in_memory(tensor.contiguous()) for name, tensor in converted.items()}


def adapted_paths(names: Iterable[str]) -> frozenset[str]:
    """Return the paths of the layers that saved tensors of these names are adapters of."""
    matches = [ADAPTED_PATH.match(name) for name in names]
    return frozenset(match[1] for match in matches if match)
