"""An adapter's tensors, under the names that they have in its file."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import peft
import torch
from peft.utils import get_peft_model_state_dict
from torch import nn

from safetune.compat.peft import as_peft_loads
from safetune.errors import UserError, first_line
from safetune.model.towers import is_within, on_whole_model
from safetune.model.weights.stored import Stored, in_memory, open_file

ADAPTER_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."  # before a layer's path, in the name of a saved tensor

Placed = dict[str, tuple[torch.Tensor, Stored]]


def saved_tensors(folder: Path) -> dict[str, Stored]:
    older = folder / "adapter_model.bin"
    return open_file(
        older if older.exists() and not (folder / ADAPTER_FILE).exists() else folder / ADAPTER_FILE
    )


def trainable_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Trainable parameters under the names that they have in the saved file."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not isinstance(model, peft.PeftModel) or isinstance(
        model.active_peft_config, peft.PromptEncoderConfig
    ):
        return trainable
    if model.active_peft_config.is_prompt_learning:
        return {"prompt_embeddings": model.prompt_encoder["default"].embedding.weight}
    every = dict(model.named_parameters(remove_duplicate=False))
    saved = get_peft_model_state_dict(model, every, save_embedding_layers=False)
    if len({id(p) for p in saved.values() if p.requires_grad}) != len(trainable):
        raise UserError("adapter: PEFT would not save all that these settings train.")
    return {name: p for name, p in saved.items() if p.requires_grad}


def place_saved(
    saved: Mapping[str, Stored], model: nn.Module, where: str, optional: Iterable[str] = ()
) -> Placed:
    """For each tensor of an adapter's file or a checkpoint, its place in the model. Each must have one.

    Besides what is trained, PEFT saves the frozen embeddings beside an adapter on them, and a copied module's buffers.
    The file may lack the modules whose paths are `optional`.
    """
    trainable = trainable_by_name(model)
    frozen = {
        name: t for name, t in model.state_dict(keep_vars=True).items() if not t.requires_grad
    }
    frozen |= {name.replace(".modules_to_save.default.", "."): t for name, t in frozen.items()}
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    saved = on_whole_model(saved, [*trainable, *frozen], inner)
    if any(re.search(r"experts\.\d+\..*lora_", name) for name in saved.keys() - trainable.keys()):
        saved = _with_stacked_experts(saved, model, where)
    places = {name: tensor for name, tensor in frozen.items() if name in saved} | trainable
    new = [PREFIX + path for path in optional]
    places = {
        name: tensor for name, tensor in places.items() if name in saved or not is_within(name, new)
    }
    for name in sorted(places.keys() | saved.keys()):
        there, here = (
            list(side[name].shape) if name in side else "absent" for side in (saved, places)
        )
        if there != here:
            raise UserError(f"{where}: {name} is {there} in the file, but {here} in this model.")
    return {name: (tensor, saved[name]) for name, tensor in places.items()}


def _with_stacked_experts(
    saved: Mapping[str, Stored], model: nn.Module, where: str
) -> dict[str, Stored]:
    """Before transformers 5, each expert was a module with adapters of its own."""
    try:
        converted = as_peft_loads(model, {name: stored.whole() for name, stored in saved.items()})
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{where}: PEFT cannot stack its adapters on single experts ({first_line(error)})."
        ) from None
    return {name: in_memory(tensor.contiguous()) for name, tensor in converted.items()}


def adapted_paths(names: Iterable[str]) -> frozenset[str]:
    """The layers that saved tensors of these names are adapters of."""
    found = (re.match(rf"{re.escape(PREFIX)}(.+?)\.(lora_|ia3_)", name) for name in names)
    return frozenset(match[1] for match in found if match)
