"""Writes what was learnt in the plain formats of PEFT and transformers, one tensor at a time."""

import copy
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peft
import torch
from transformers import PreTrainedTokenizerBase

from safetune.cluster.ranks import Ranks
from safetune.compat.deepspeed import full_shape
from safetune.disk import (
    LazyTensor,
    TensorFiles,
    contents,
    is_empty,
    new_folder,
    read_tensors,
    write_tensors,
)
from safetune.errors import UserError
from safetune.export.file_lists import copy_files, files_of_result
from safetune.export.model_card import CARD_FILE, model_card, training_facts
from safetune.export.side_files import write_model, write_serving_files, write_settings
from safetune.model.adapters import pissa
from safetune.model.adapters.tensors import ADAPTER_FILE
from safetune.model.build import ShardedModel
from safetune.model.weights.saving import TunedWeights
from safetune.resolve.job import Job
from safetune.zero.units import gathered


@dataclass
class ResultWriter:
    """Exports a sharded model: its adapter, or after full fine-tuning the whole model."""

    job: Job
    sharded: ShardedModel
    ranks: Ranks
    inference: Callable[[str], AbstractContextManager]  # `Tuner.inference`

    @property
    def has_adapter(self) -> bool:
        return self.job.recipe.adapter.method != "none"

    def export(self, target: Path, steps: int, ours: bool) -> None:
        """Write the result after so many `steps`. All ranks take part, and the first writes.

        Unless the folder is `ours`, it must be empty or hold an earlier result.
        """
        if not ours and not self.ranks.from_first(self._may_replace(target)):
            raise UserError(
                f"{target} holds other files, which saving would replace. Give a new folder."
            )
        if self.ranks.first:
            with new_folder(target) as folder:
                self._write(folder, steps)
                _keep_users_files(target, folder)
        else:
            self.gather()
        self.ranks.gather(None)  # so that the folder exists when any rank returns

    def gather(self) -> None:
        """Take part in each tensor's gather and write nothing, as all ranks but the first do."""
        if self.has_adapter:
            _, files = self.adapter()
        else:
            files = self._whole_model().files()
        read_tensors(files)

    def adapter(self) -> tuple[peft.PeftConfig, TensorFiles]:
        """Return the adapter's config and its lazy tensors, as PEFT would save them."""
        model = self.sharded.model
        state = self.sharded.state
        config = copy.deepcopy(model.active_peft_config)
        config.base_model_name_or_path = self.job.recipe.model.path
        config.revision = self.job.recipe.model.revision
        config.inference_mode = True

        tensors = state.lazy()
        for name, frozen in self.sharded.carried.items():
            read = partial(_gathered, frozen, self.ranks.device)
            tensors[name] = LazyTensor(full_shape(frozen), torch.float32, read)

        pissa_start = pissa.first_values(model)
        if pissa_start:
            start_by_name = {
                name: pissa_start[parameter]
                for name, parameter in state.parameters.items()
                if parameter in pissa_start
            }
            pissa.as_plain_lora(config, tensors, start_by_name)

        if isinstance(config, peft.PromptEncoderConfig):
            # PEFT saves the prompt that the encoder gives, and not the encoder.
            with self.inference("save"):
                prompt = self.sharded.engine(lambda: model.get_prompt(1)[0])
            tensors = {"prompt_embeddings": LazyTensor(prompt.shape, torch.float32, lambda: prompt)}
        return config, {ADAPTER_FILE: tensors}

    def _write(self, folder: Path, steps: int) -> None:
        job = self.job
        if self.has_adapter:
            config, files = self.adapter()
            write_tensors(folder, files)
            config.save_pretrained(str(folder))
        else:
            write_model(job.base, self._whole_model(), folder)
        write_serving_files(job.base, job.modality, job.tokenizer, folder)
        write_settings(job, folder, self.has_adapter)
        card = model_card(job.recipe, training_facts(job.recipe, steps))
        (folder / CARD_FILE).write_text(card, encoding="utf-8")

    def _whole_model(self) -> TunedWeights:
        state = self.sharded.state
        base = self.job.base
        trained_names = {parameter: name for name, parameter in state.parameters.items()}
        readers: dict[str, Callable[[], torch.Tensor]] = {}
        for name, tensor in self.sharded.model.state_dict(keep_vars=True).items():
            if tensor in trained_names:
                readers[name] = partial(state.read, trained_names[tensor])
            elif not base.is_one_checkpoint:  # else a frozen tensor is copied from the base's files
                readers[name] = partial(_gathered, tensor, self.ranks.device)
        return TunedWeights(base, readers, untied=False)

    def _may_replace(self, target: Path) -> bool:
        """Only an earlier result of the same kind may be replaced, and never the base."""
        if is_empty(target):
            return True
        base_folder = self.job.base.folder
        if base_folder is not None and target.samefile(base_folder):
            return False
        weights = ADAPTER_FILE if self.has_adapter else "model*.safetensors"
        return any(target.glob(weights))


def export_best(best: Path, target: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make a run's best evaluation its result."""
    if not any(best.glob("*.safetensors")):
        raise UserError(
            f"This run stopped for want of progress, so its result is {best}, which is gone. "
            "Put it back, use a checkpoint, or pass --fresh to train again."
        )
    with new_folder(target) as folder:
        copy_files(best, files_of_result(best, tokenizer), folder)
        _keep_users_files(target, folder)


def _keep_users_files(old: Path, new: Path) -> None:
    """Carry over what the user put beside an earlier result."""
    for path in contents(old):
        target = new / path.name
        is_stale = path.match("model*.safetensors*") or path.name == "chat_template.jinja"
        if target.exists() or is_stale:
            continue
        if path.is_symlink():
            target.symlink_to(path.readlink())
        elif path.is_dir():
            shutil.copytree(path, target, symlinks=True)
        else:
            shutil.copy2(path, target)


def _gathered(frozen: torch.Tensor, device: torch.device) -> torch.Tensor:
    with gathered([frozen], device):
        return frozen.detach().clone()
