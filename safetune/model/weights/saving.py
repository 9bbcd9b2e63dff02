"""Writes a tuned model's weights as its base's files with other values in them, one tensor at a time."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path

import torch

from safetune.cluster.device import DTYPES
from safetune.disk import LazyTensor, TensorFiles, write_json, write_tensors
from safetune.model.base import Base, open_weights
from safetune.model.weights.conversion import Conversion
from safetune.model.weights.four_bit import Prepacked
from safetune.model.weights.scaled import Scaled
from safetune.model.weights.stored import Stored, files_by_tensor, tied_names

NewValue = Callable[[], torch.Tensor] | Stored  # a stack of experts is too large to be made at once


class TunedWeights:
    """`changed` gives the new values by the model's names, under each name of a tied tensor.

    Every other tensor is copied, also those that the model has no place for. A changed one keeps its stored dtype,
    unless training's was wider: rounding would lose much of a small update.
    """

    def __init__(self, base: Base, changed: Mapping[str, NewValue], untied: bool) -> None:
        self.model = model = base.skeleton()
        self.changed, self.untied, self.trained = changed, untied, DTYPES[base.section.dtype]
        self.conversion = (
            open_weights(base.section, model) if base.is_one_checkpoint else Conversion(model, {})
        )
        self.places = files_by_tensor(base.folder) if base.is_one_checkpoint and base.folder else {}
        self.stored = self.conversion.under_model_names()
        self.entries = {
            key: self._copied(stored) for key, stored in self.conversion.tensors.items()
        }
        if (
            model.config.problem_type
        ):  # the language model's head has no place, and would be taken for a fault
            idle = [
                key
                for key, name in self.conversion.renamed.items()
                if name not in self.conversion.expected
            ]
            self.entries = {key: entry for key, entry in self.entries.items() if key not in idle}
        # For the config, if the base's no longer holds.
        self.new_dtype = None if base.is_one_checkpoint else self.trained
        self._reverted = lru_cache(maxsize=1)(self._revert)
        for key, name in self.conversion.renamed.items():
            if name in changed:
                new, dtype = changed[name], self._wider(key)
                read = partial(new.whole_as, dtype) if isinstance(new, Stored) else new
                self.entries[key] = LazyTensor(self.conversion.expected[name].shape, dtype, read)
        for group in self.conversion.groups:
            self._replace_group(group)
        self._add_what_the_base_lacks(untied)

    def files(self) -> TensorFiles:
        """A tensor stays in its file, or goes with the one before. With no such files: one, or several of 5 GB."""
        parts: dict[str | int, dict[str, LazyTensor]] = {}
        total, place = 0, next(iter(self.places.values()), None)
        for key, tensor in self.entries.items():
            place = self.places.get(key) or self.places.get(
                f"{key}_blocks", place
            )  # MXFP4's name for it
            parts.setdefault(place or total // (5 * 10**9), {})[key] = tensor
            total += math.prod(tensor.shape) * tensor.dtype.itemsize
        numbered = [
            f"model-{number + 1:05}-of-{len(parts):05}.safetensors" for number in range(len(parts))
        ]
        names = (
            map(str, parts)
            if self.places
            else numbered
            if len(parts) > 1
            else ["model.safetensors"]
        )
        return dict(zip(names, parts.values(), strict=True))

    def write(self, folder: Path) -> None:
        write_tensors(folder, files := self.files())
        if list(files) != ["model.safetensors"]:
            total = sum(
                math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in self.entries.values()
            )
            index = {
                "metadata": {"total_size": total},
                "weight_map": {k: file for file in files for k in files[file]},
            }
            write_json(folder / "model.safetensors.index.json", index)

    def _copied(self, stored: Stored) -> LazyTensor:
        if isinstance(stored, Scaled):
            return LazyTensor(stored.shape, self.trained, partial(stored.whole_as, self.trained))
        return LazyTensor(
            stored.shape,
            self.trained if isinstance(stored, Prepacked) else stored.dtype,
            stored.whole,
        )

    def _wider(self, key: str) -> torch.dtype:
        dtype = self.entries[key].dtype
        if dtype.is_floating_point and dtype.itemsize < self.trained.itemsize:
            dtype = self.new_dtype = self.trained
        return dtype

    def _value(self, name: str) -> torch.Tensor:
        new = self.changed[name] if name in self.changed else self.stored[name]
        return new.whole_as(torch.float32) if isinstance(new, Stored) else new().cpu()

    def _revert(self, group: str) -> dict[str, torch.Tensor]:
        values = {name: self._value(name).float() for name in self.conversion.shapes(group)}
        return self.conversion.reverted(group, values) or {}

    def _part(self, group: str, key: str) -> torch.Tensor:
        return self._reverted(group)[key]

    def _replace_group(self, group: str) -> None:
        shapes, keys = (
            self.conversion.shapes(group),
            [key for key, _ in self.conversion.groups[group]],
        )
        if not self.changed.keys() & shapes:
            return
        if isinstance(new := self.changed.get(group), Stored) and (
            in_order := self.conversion.expert_keys(group)
        ):
            edges = accumulate((math.prod(self.entries[key].shape) for key in in_order), initial=0)
            for key, span in zip(in_order, pairwise(edges), strict=True):
                self.entries[key] = LazyTensor(
                    self.entries[key].shape, self._wider(key), partial(new.read, *span)
                )
            return
        if self.conversion.reverted(group, shapes):
            for key in keys:
                read = partial(self._part, group, key)
                self.entries[key] = LazyTensor(self.entries[key].shape, self._wider(key), read)
            return
        dtype = self._wider(keys[0])  # the model's own layout loads too
        self.entries = {key: entry for key, entry in self.entries.items() if key not in keys}
        self.entries |= {
            name: LazyTensor(shapes[name].shape, dtype, partial(self._value, name))
            for name in shapes
        }

    def _add_what_the_base_lacks(self, untied: bool) -> None:
        """The other end of a tie that training parted, and whatever never had pretrained weights."""
        lacking = []
        for _, names in tied_names(self.model):
            there, absent = (
                [name for name in names if (name in self.stored) == side] for side in (True, False)
            )
            self.stored |= {name: self.stored[there[0]] for name in absent if there}
            if untied or not there:
                lacking += absent if untied else absent[:1]
        lacking = [name for name in lacking if name in self.changed or name in self.stored]
        prefix = f"{self.model.base_model_prefix}."
        if lacking and self.entries and not any(key.startswith(prefix) for key in self.entries):
            # A checkpoint of the bare body, as GPT-2's is. With a head beside it, its keys need the body's name.
            bare = {key for key, name in self.conversion.renamed.items() if name == prefix + key}
            self.entries = {
                prefix + key if key in bare else key: entry for key, entry in self.entries.items()
            }
        for name, key in self.conversion.new_keys(lacking).items():
            like = self.conversion.expected[name]
            self.entries[key] = LazyTensor(like.shape, like.dtype, partial(self._value, name))
