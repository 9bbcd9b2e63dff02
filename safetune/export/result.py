"""Writes what was learnt in the plain formats of PEFT and transformers, one tensor at a time."""

import copy
import shutil
from functools import partial
from pathlib import Path

import deepspeed
import peft
import torch
from transformers import PreTrainedTokenizerBase

from safetune.compat.deepspeed import full_shape, is_resident
from safetune.disk import (
    LazyTensor,
    TensorFiles,
    contents,
    is_empty,
    new_folder,
    read_tensors,
    write_json,
    write_tensors,
)
from safetune.errors import UserError
from safetune.export import side_files
from safetune.export.card import model_card
from safetune.model.adapters import pissa
from safetune.model.adapters.tensors import ADAPTER_FILE
from safetune.model.weights.saving import TunedWeights
from safetune.recipe.adapter_folder import SETTINGS_FILE, settings_to_keep
from safetune.training.tuner import Tuner


def export(tuner: Tuner, target: Path, ours: bool) -> None:
    """All ranks take part, and the first writes."""
    job, adapted = tuner.job, tuner.recipe.adapter.method != "none"
    if not ours and tuner.ranks.from_first(_is_something_else(target, adapted, job.base.folder)):
        raise UserError(
            f"{target} holds other files, which saving would replace. Give a new folder."
        )
    if tuner.ranks.first:
        with new_folder(target) as folder:
            if adapted:
                config, files = _adapter(tuner)
                write_tensors(folder, files)
                config.save_pretrained(str(folder))
                write_json(folder / SETTINGS_FILE, settings_to_keep(tuner.recipe))
            else:
                side_files.write_model(job.base, _whole_model(tuner), folder)
            side_files.write_serving_files(job.base, job.modality, job.tokenizer, folder)
            (folder / "README.md").write_text(
                model_card(tuner.recipe, tuner.steps), encoding="utf-8"
            )
            _keep_other_files(target, folder)
    else:
        gather_result(tuner)
    tuner.ranks.gather(None)  # so that the folder exists when any rank returns


def export_best(best: Path, target: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make a run's best evaluation its result."""
    if not any(best.glob("*.safetensors")):
        cure = "Put it back, use a checkpoint, or pass --fresh to train again."
        raise UserError(
            f"This run stopped for want of progress, so its result is {best}, which is gone. {cure}"
        )
    with new_folder(target) as folder:
        side_files.copy_files(best, side_files.files_of_result(best, tokenizer), folder)
        _keep_other_files(target, folder)


def gather_result(tuner: Tuner) -> None:
    """The part of a rank that writes nothing."""
    read_tensors(
        _adapter(tuner)[1] if tuner.recipe.adapter.method != "none" else _whole_model(tuner).files()
    )


def _adapter(tuner: Tuner) -> tuple[peft.PeftConfig, TensorFiles]:
    config, state, model = (
        copy.deepcopy(tuner.model.active_peft_config),
        tuner.sharded.state,
        tuner.recipe.model,
    )
    config.base_model_name_or_path, config.revision, config.inference_mode = (
        model.path,
        model.revision,
        True,
    )
    tensors = state.lazy()
    for name, frozen in tuner.sharded.carried.items():
        tensors[name] = LazyTensor(full_shape(frozen), torch.float32, partial(_gathered, frozen))
    if first := pissa.first_values(tuner.model):
        pissa.as_plain_lora(
            config, tensors, {name: first[p] for name, p in state.parameters.items() if p in first}
        )
    if isinstance(config, peft.PromptEncoderConfig):  # PEFT keeps the prompt and drops the encoder
        with tuner.inference("save"):
            prompt = tuner.engine(lambda: tuner.model.get_prompt(1)[0])
        tensors = {"prompt_embeddings": LazyTensor(prompt.shape, torch.float32, lambda: prompt)}
    return config, {ADAPTER_FILE: tensors}


def _whole_model(tuner: Tuner) -> TunedWeights:
    state, base = tuner.sharded.state, tuner.job.base
    trained = {parameter: name for name, parameter in state.parameters.items()}
    changed = {
        name: partial(state.read, trained[tensor])
        if tensor in trained
        else partial(_gathered, tensor)
        for name, tensor in tuner.model.state_dict(keep_vars=True).items()
        if tensor in trained or not base.is_one_checkpoint
    }
    return TunedWeights(base, changed, untied=False)


def _is_something_else(target: Path, adapted: bool, base: Path | None) -> bool:
    """Only an earlier result of the same kind may be replaced."""
    if is_empty(target):
        return False
    earlier = any(target.glob(ADAPTER_FILE if adapted else "model*.safetensors"))
    return not earlier or (base is not None and target.samefile(base))


def _keep_other_files(old: Path, new: Path) -> None:
    """What the user put beside an earlier result stays. Its weights and its template would be stale."""
    for path in contents(old):
        if not (
            (new / path.name).exists()
            or path.match("model*.safetensors*")
            or path.name == "chat_template.jinja"
        ):
            copy_one = partial(shutil.copytree, symlinks=True) if path.is_dir() else shutil.copy2
            (new / path.name).symlink_to(path.readlink()) if path.is_symlink() else copy_one(
                path, new / path.name
            )


def _gathered(frozen: torch.Tensor) -> torch.Tensor:
    with deepspeed.zero.GatheredParameters([frozen], enabled=not is_resident(frozen)):
        return frozen.detach().clone()
