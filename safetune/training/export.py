"""Writes what was learnt in the plain formats of PEFT and transformers, one tensor at a time."""

import copy
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import deepspeed
import peft
import torch

from safetune.cluster.device import DTYPES
from safetune.disk import new_folder, write_model_files, write_safetensors
from safetune.errors import UserError
from safetune.model.adapters import ADAPTER_FILE
from safetune.training.card import model_card
from safetune.zero.internals import full_shape, is_resident

if TYPE_CHECKING:
    from safetune.training.tuner import Tuner


def export(tuner: "Tuner", target: Path | None) -> None:
    """All ranks take part, and the first writes. With no target, as in a rehearsal, none does."""
    adapted = isinstance(tuner.model, peft.PeftModel)
    if target and tuner.ranks.from_first(_is_something_else(target, adapted, tuner.base.folder)):
        raise UserError(f"{target} holds other files, which saving would replace. Give a new folder.")
    with new_folder(target) if target and tuner.ranks.first else nullcontext() as folder:
        (_write_adapter if adapted else _write_model)(tuner, folder)
        if folder and target:
            tuner.tokenizer.save_pretrained(folder)
            tuner.workload.save(folder)
            (folder / "README.md").write_text(model_card(tuner.recipe, tuner.steps), encoding="utf-8")
            _keep_other_files(target, folder)
    tuner.ranks.gather(None)  # so that the folder exists when any rank returns


def _is_something_else(target: Path, adapted: bool, base: Path | None) -> bool:
    """Only an earlier result of the same kind may be replaced."""
    if not any(target.glob("*")):
        return False
    earlier = any(target.glob(ADAPTER_FILE if adapted else "model*.safetensors"))
    return not earlier or (base is not None and target.samefile(base))


def _keep_other_files(old: Path, new: Path) -> None:
    """What the user put beside an earlier result stays. Its weights and its template would be stale."""
    for path in old.glob("*"):
        if not ((new / path.name).exists() or path.match("model*.safetensors*") or path.name == "chat_template.jinja"):
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, new / path.name)


def saved_config(tuner: "Tuner") -> Any:
    config = copy.deepcopy(tuner.model.active_peft_config)
    model = tuner.recipe.model
    config.base_model_name_or_path, config.revision, config.inference_mode = model.path, model.revision, True
    return config


def _write_adapter(tuner: "Tuner", folder: Path | None) -> None:
    state, start, config = tuner.sharded.state, tuner.sharded.pissa_start, saved_config(tuner)
    shapes = {name: list(shape) for name, shape in state.shapes.items()}

    def read(name: str) -> torch.Tensor:
        tensor = state.read(name)
        if name not in start:
            return tensor
        # PiSSA took B0·A0 out of the base. B·A − B0·A0, of twice the rank, belongs on the original.
        first = start[name].to(tensor.device)
        return torch.cat([tensor, first]) if ".lora_A." in name else torch.cat([tensor, -first], dim=1)

    for name in start:
        shapes[name][0 if ".lora_A." in name else 1] *= 2
    if start:
        config.r, config.lora_alpha = 2 * config.r, config.lora_alpha * (2**0.5 if config.use_rslora else 2)
    path = folder / ADAPTER_FILE if folder else None
    if isinstance(config, peft.PromptEncoderConfig):  # PEFT keeps the prompt and drops the encoder
        with tuner.aside("save"):
            prompt = tuner.engine(lambda: tuner.model.get_prompt(1)[0])
        write_safetensors(path, {"prompt_embeddings": (prompt.shape, torch.float32)}, lambda name: prompt)
    else:
        write_safetensors(path, {name: (shape, torch.float32) for name, shape in shapes.items()}, read)
    if folder:
        config.save_pretrained(str(folder))


def _write_model(tuner: "Tuner", folder: Path | None) -> None:
    model, state = tuner.model, tuner.sharded.state
    parameters, every = dict(model.named_parameters()), dict(model.named_parameters(remove_duplicate=False))
    # A tied weight is stored once.
    tensors = {
        name: t for name, t in model.state_dict(keep_vars=True).items() if name in parameters or name not in every
    }

    def read(name: str) -> torch.Tensor:
        if name in state.parameters:
            return state.read(name)
        with deepspeed.zero.GatheredParameters([tensors[name]], enabled=not is_resident(tensors[name])):
            return tensors[name].detach().clone()

    write_model_files(folder, {name: (full_shape(t), t.dtype) for name, t in tensors.items()}, read)
    if folder:
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], DTYPES[tuner.recipe.model.dtype]
        config.save_pretrained(folder)
        generation = copy.deepcopy(model.generation_config)
        generation.eos_token_id = tuner.end_tokens
        generation.save_pretrained(folder)
