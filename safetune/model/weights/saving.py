"""Writes a tuned model as its base's files with other values in them, one tensor at a time."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path

import torch

from safetune.cluster.device import DTYPES
from safetune.disk import LazyTensor, TensorFiles, write_json, write_tensors
from safetune.model.base import Base
from safetune.model.weights.conversion import Conversion
from safetune.model.weights.files import files_by_key
from safetune.model.weights.formats.protocol import QuantizedTensor
from safetune.model.weights.formats.supported import released_format
from safetune.model.weights.matching import tied_names
from safetune.model.weights.sources import open_weights
from safetune.model.weights.stored import Stored

SINGLE_FILE = "model.safetensors"
BYTES_PER_FILE = 5 * 10**9

# A function that computes the tensor, or a `Stored` for a stack of experts, which is too large
# to be computed at once.
NewValue = Callable[[], torch.Tensor] | Stored


class TunedWeights:
    """The tensors of a tuned model, under the keys and in the files of its base.

    `changed` gives the new values by the model's names, under each name of a tied tensor.
    `untied` says that training gave the ends of a tie different values.

    Every other tensor is copied, also those that the model has no place for, and quantized ones
    are written dense. A changed tensor keeps its stored dtype unless training's was wider, since
    rounding would lose much of a small update.
    """

    def __init__(self, base: Base, changed: Mapping[str, NewValue], untied: bool) -> None:
        self.model = base.skeleton()
        self.changed = changed
        self.untied = untied
        self.training_dtype = DTYPES[base.section.dtype]
        self.new_dtype: torch.dtype | None = None  # for the config, if the base's no longer holds
        self.base_files: dict[str, str] = {}  # by key
        self.checkpoint_format = released_format(self.model.config)
        if base.is_one_checkpoint:
            self.conversion = open_weights(base.section, self.model)
            keeps_files = self.checkpoint_format is None or self.checkpoint_format.keeps_files
            if base.folder and keeps_files:
                self.base_files = files_by_key(base.folder)
        else:
            self.conversion = Conversion(self.model, {})
            self.new_dtype = self.training_dtype
        self.stored = self.conversion.under_model_names()
        self._revert_cached = lru_cache(maxsize=1)(self._revert)

        # What will be written, by key.
        self.entries = {key: self._copy(stored) for key, stored in self.conversion.tensors.items()}
        is_wider = self.training_dtype.itemsize > (base.config.dtype or torch.float32).itemsize
        if self.checkpoint_format and is_wider:  # loading would round the dequantized weights
            self.new_dtype = self.training_dtype
        if self.model.config.problem_type:
            self._drop_language_head()
        self._replace_renamed()
        for group in self.conversion.groups:
            self._replace_group(group)
        self._add_what_the_base_lacks()

    def files(self) -> TensorFiles:
        """Return the tensors to write, by file name and key."""
        if self.base_files:
            return self._in_base_files()
        return self._in_new_files()

    def write(self, folder: Path) -> None:
        """Write the safetensors files into `folder`, with an index if there are several."""
        files = self.files()
        write_tensors(folder, files)
        if list(files) == [SINGLE_FILE]:
            return
        weight_map: dict[str, str] = {}
        for file, tensors in files.items():
            weight_map |= dict.fromkeys(tensors, file)
        total_size = sum(_nbytes(tensor) for tensor in self.entries.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_json(folder / f"{SINGLE_FILE}.index.json", index)

    def _in_base_files(self) -> TensorFiles:
        """Keep each tensor in the base's file for it. A new one goes with the one before it."""
        files: dict[str, dict[str, LazyTensor]] = {}
        file = next(iter(self.base_files.values()))
        for key, tensor in self.entries.items():
            if key in self.base_files:
                file = self.base_files[key]
            elif self.checkpoint_format:
                file = self.base_files.get(self.checkpoint_format.key_in_file(key), file)
            files.setdefault(file, {})[key] = tensor
        return files

    def _in_new_files(self) -> TensorFiles:
        """Put the tensors in one file, or in several of about 5 GB."""
        parts: dict[int, dict[str, LazyTensor]] = {}
        offset = 0
        for key, tensor in self.entries.items():
            parts.setdefault(offset // BYTES_PER_FILE, {})[key] = tensor
            offset += _nbytes(tensor)
        if len(parts) == 1:
            return {SINGLE_FILE: parts[0]}
        return {
            f"model-{number:05}-of-{len(parts):05}.safetensors": part
            for number, part in enumerate(parts.values(), start=1)
        }

    def _copy(self, stored: Stored) -> LazyTensor:
        if isinstance(stored, QuantizedTensor):
            read = partial(stored.dense_for_merge, self.training_dtype)
            return LazyTensor(stored.shape, self.training_dtype, read)
        return LazyTensor(stored.shape, stored.dtype, stored.whole)

    def _drop_language_head(self) -> None:
        """A model that gives scores has no place for it, and loading would take it for a fault."""
        for key, name in self.conversion.renamed.items():
            if name not in self.conversion.expected:
                del self.entries[key]

    def _widen_dtype(self, key: str) -> torch.dtype:
        """Return the dtype for a changed tensor, and note for the config if it was widened."""
        dtype = self.entries[key].dtype
        if dtype.is_floating_point and dtype.itemsize < self.training_dtype.itemsize:
            self.new_dtype = self.training_dtype
            return self.training_dtype
        return dtype

    def _read(self, name: str) -> torch.Tensor:
        """Return the tuned model's tensor of this name, whether it was changed or not."""
        value = self.changed.get(name) or self.stored[name]
        if isinstance(value, Stored):
            return value.whole_as(torch.float32)
        return value().cpu()

    def _replace_renamed(self) -> None:
        """Put in the new values of the tensors that are stored in the model's own shape."""
        for key, name in self.conversion.renamed.items():
            if name not in self.changed:
                continue
            dtype = self._widen_dtype(key)
            value = self.changed[name]
            if isinstance(value, Stored):
                value = partial(value.whole_as, dtype)
            self.entries[key] = LazyTensor(self.conversion.expected[name].shape, dtype, value)

    def _replace_group(self, group: str) -> None:
        """Put in the new values of tensors that are stored fused, split or transposed."""
        shapes = self.conversion.shapes(group)
        if not any(name in self.changed for name in shapes):
            return
        keys = [member.key for member in self.conversion.groups[group]]
        stack = self.changed.get(group)
        if isinstance(stack, Stored) and self.conversion.expert_keys(group):
            start = 0
            for key in self.conversion.expert_keys(group):
                stop = start + math.prod(self.entries[key].shape)
                self._replace(key, partial(stack.read, start, stop))
                start = stop
        elif self.conversion.reverted(group, shapes):
            for key in keys:
                self._replace(key, partial(self._read_reverted, group, key))
        else:  # the conversion cannot be undone, but the model's own names and shapes load too
            dtype = self._widen_dtype(keys[0])
            for key in keys:
                del self.entries[key]
            for name, tensor in shapes.items():
                self.entries[name] = LazyTensor(tensor.shape, dtype, partial(self._read, name))

    def _replace(self, key: str, read: Callable[[], torch.Tensor]) -> None:
        self.entries[key] = LazyTensor(self.entries[key].shape, self._widen_dtype(key), read)

    def _revert(self, group: str) -> dict[str, torch.Tensor]:
        values = {name: self._read(name).float() for name in self.conversion.shapes(group)}
        return self.conversion.reverted(group, values) or {}

    def _read_reverted(self, group: str, key: str) -> torch.Tensor:
        return self._revert_cached(group)[key]

    def _add_what_the_base_lacks(self) -> None:
        """Add the other end of a tie that training parted, and what had no pretrained weights."""
        lacking = []
        for names in tied_names(self.model):
            present = [name for name in names if name in self.stored]
            absent = [name for name in names if name not in self.stored]
            if present:
                self.stored |= dict.fromkeys(absent, self.stored[present[0]])
            if self.untied:
                lacking += absent
            elif not present:
                lacking.append(absent[0])
        lacking = [name for name in lacking if name in self.changed or name in self.stored]
        if lacking:
            self._prefix_bare_keys()
        for name, key in self.conversion.new_keys(lacking).items():
            tensor = self.conversion.expected[name]
            self.entries[key] = LazyTensor(tensor.shape, tensor.dtype, partial(self._read, name))

    def _prefix_bare_keys(self) -> None:
        """GPT-2's checkpoint is of the bare body. Beside a head, its keys need the body's name."""
        prefix = f"{self.model.base_model_prefix}."
        if any(key.startswith(prefix) for key in self.entries):
            return
        entries = {}
        for key, tensor in self.entries.items():
            is_bare = self.conversion.renamed.get(key) == prefix + key
            entries[prefix + key if is_bare else key] = tensor
        self.entries = entries


def _nbytes(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize
