"""Converts between a checkpoint's tensors and the model's: prefixes, renames, fusing and splitting.

In this file a *key* is what the checkpoint calls a tensor, and a *name* is what the model calls it.
"""

import copy
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from safetune.compat.transformers import unconverted
from safetune.errors import UserError
from safetune.model.weights.formats.protocol import QuantizedTensor
from safetune.model.weights.stored import Stored, by_rows, concatenated

Tensors = dict[str, torch.Tensor]


class GroupMember(NamedTuple):
    """A stored tensor that is converted together with others."""

    key: str
    pattern: str  # the one of the converter's source patterns that the key matches


class ConversionStep(NamedTuple):
    """One operation of a converter."""

    kind: type
    first_dim: int | None  # the lowest dimension that it touches, if it says


STACK_EXPERTS = [ConversionStep(MergeModulelist, 0)]
STACK_AND_FUSE_EXPERTS = [*STACK_EXPERTS, ConversionStep(Concatenate, 1)]
TRANSPOSE_EXPERTS = [ConversionStep(Transpose, 1)]


class Conversion:
    """What `from_pretrained` would do with a checkpoint's tensors, done only when they are read.

    `renamed` gives the name of each key that is used as it is stored. `groups` holds the other
    keys. A group is converted together, and goes by the first name that it gives.
    """

    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, Stored]) -> None:
        self.model = model
        self.tensors = tensors
        self.expected = model.state_dict()
        mappings = get_model_conversion_mapping(model)
        self.converters = [item for item in mappings if isinstance(item, WeightConverter)]
        self.renames = [item for item in mappings if isinstance(item, WeightRenaming)]
        self.renamed: dict[str, str] = {}
        self.groups: dict[str, list[GroupMember]] = {}
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self._name_and_pattern(key)
            if pattern is None:
                self.renamed[key] = name
            else:
                self.groups.setdefault(name, []).append(GroupMember(key, pattern))
        if self.groups:
            # A converter may ask the model for a shape, long after it was sharded or wrapped.
            self.model = _copy_without_storage(model)

    def under_model_names(self) -> dict[str, Stored]:
        """Return the checkpoint's tensors under the model's names, and in the model's shapes."""
        named = {name: self.tensors[key] for key, name in self.renamed.items()}
        convert_whole = lru_cache(maxsize=1)(partial(self._convert, read=Stored.whole))

        def read(group: str, name: str, start: int, stop: int) -> torch.Tensor:
            return convert_whole(group)[name].reshape(-1)[start:stop]

        for group in self.groups:
            for name, tensor in self.shapes(group).items():
                shape = tuple(tensor.shape)
                stack = self._as_stack(group, name, shape)
                named[name] = stack or Stored(shape, partial(read, group, name))
        return named

    def shapes(self, group: str) -> Tensors:
        """Return the model's tensors that a group gives, by name, on the meta device."""
        return self._convert(group, lambda stored: torch.empty(stored.shape, device="meta"))

    def expert_keys(self, group: str) -> list[str]:
        """Return the keys of a stack that is stored as a tensor for each expert, or else none.

        They are in the order in which the tensors lie in the stack.
        """
        converter = self._converter(group)
        if _steps(converter) not in (STACK_EXPERTS, STACK_AND_FUSE_EXPERTS):
            return []
        keys_by_pattern = []
        for pattern in converter.source_patterns:
            keys = [member.key for member in self.groups[group] if member.pattern == pattern]
            if keys:
                keys_by_pattern.append(keys)
        keys_by_expert = zip(*keys_by_pattern, strict=True)
        return list(chain.from_iterable(keys_by_expert))

    def reverted(self, group: str, values: Tensors) -> Tensors | None:
        """Turn the model's tensors of a group, by name, back into the stored ones, by key.

        Returns None where transformers cannot undo its own conversion.
        """
        converter = self._converter(group)
        try:
            results = unconverted(self.model, values, [converter])
        except (NotImplementedError, ValueError):
            return None
        members = self.groups[group]
        if len(results) != len(members):
            return None

        # The results lack the checkpoint's renames, but match the same patterns in the same order.
        by_pattern: dict[str | None, list[torch.Tensor]] = {}
        for name in sorted(results, key=dot_natural_key):
            _, pattern = converter.rename_source_key(name)
            by_pattern.setdefault(pattern, []).append(results[name])
        stored = {}
        for member in members:
            if not by_pattern.get(member.pattern):
                return None
            tensor = by_pattern[member.pattern].pop(0)
            if tensor.shape != self.tensors[member.key].shape:
                return None
            stored[member.key] = tensor
        return stored

    def new_keys(self, names: list[str]) -> dict[str, str]:
        """Return a key in the checkpoint's own style for each of these names, which it lacks."""
        if self.tensors and not any(rename.was_used() for rename in self.renames):
            return {name: name for name in names}
        mappings = get_model_conversion_mapping(self.model, add_legacy=False)
        renames = [item for item in mappings if type(item) is WeightRenaming]
        # transformers renames only tensors, so each name is followed by an empty one's identity.
        markers = {name: torch.empty(0, device="meta") for name in names}
        reverted = unconverted(self.model, markers, renames)
        keys_by_id = {id(marker): key for key, marker in reverted.items()}
        keys = {}
        for name, marker in markers.items():
            key = keys_by_id.get(id(marker), name)
            loads_back = self._name_and_pattern(key) == (name, None)
            keys[name] = key if loads_back else name
        return keys

    def name_of(self, key: str) -> str | None:
        """Return the name of the tensor that a key would go into, or None if there is none."""
        name, _ = self._name_and_pattern(key)
        if name not in self.expected:
            return None
        return name

    def _name_and_pattern(self, key: str) -> tuple[str, str | None]:
        """Return a key's name, and the pattern of its converter if it needs more than a rename."""
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self.renames, self.converters, prefix, self.expected)
        if name in self.expected:
            return name, pattern
        if key in self.expected:
            return key, None
        return name, None

    def _converter(self, group: str) -> WeightConverter:
        pattern = self.groups[group][0].pattern
        return next(item for item in self.converters if pattern in item.source_patterns)

    def _convert(self, group: str, read: Callable[[Stored], torch.Tensor]) -> Tensors:
        """Run a group's converter on what `read` takes from each of its stored tensors."""
        converter = copy.deepcopy(self._converter(group))
        for key, pattern in self.groups[group]:
            converter.add_tensor(group, key, pattern, partial(read, self.tensors[key]))
        try:
            results = converter.convert(group, model=self.model, config=self.model.config)
        except RuntimeError as error:
            raise UserError(
                f"The checkpoint's tensors for {group} do not fit together: {error}"
            ) from None
        return {
            name: value[0] if isinstance(value, list) else value for name, value in results.items()
        }

    def _as_stack(self, group: str, name: str, shape: tuple[int, ...]) -> Stored | None:
        """Return a stack that is converted a few experts at a time, or None for any other tensor.

        A stack is never read whole, because one layer's can take gigabytes on each rank.
        """
        expert_keys = self.expert_keys(group)
        if expert_keys:
            return stack_experts([self.tensors[key] for key in expert_keys], shape)

        converter = self._converter(group)
        steps = _steps(converter)
        parts = [self.tensors[member.key] for member in self.groups[group]]
        if len(shape) != 3 or any(part.shape[0] != shape[0] for part in parts):
            return None
        may_mix_experts = any(step.first_dim in (0, None) for step in steps)
        if may_mix_experts:
            return None
        if steps == TRANSPOSE_EXPERTS:
            stack = parts[0]
            if converter.operations[0].check_dims and stack.shape == shape:
                return stack  # such a converter transposes only what does not fit already
            if isinstance(stack, QuantizedTensor):
                return stack.transposed_stack()

        def convert_experts(experts: slice) -> torch.Tensor:
            return self._convert(group, lambda part: part.rows(experts))[name]

        return by_rows(shape, convert_experts)


def stack_experts(parts: list[Stored], shape: tuple[int, ...]) -> Stored:
    """Join the experts' own tensors. Their format may keep them quantized if they are all alike."""
    quantized = [part for part in parts if isinstance(part, QuantizedTensor)]
    layouts = {part.layout for part in quantized}
    if len(quantized) == len(parts) and len(layouts) == 1:
        return quantized[0].stack(quantized, shape)
    return concatenated(parts, shape)


def _steps(converter: WeightConverter) -> list[ConversionStep]:
    steps = []
    for operation in converter.operations:
        attributes = vars(operation)
        dims = [attributes[key] for key in ("dim", "dim0", "dim1") if key in attributes]
        steps.append(ConversionStep(type(operation), min(dims, default=None)))
    return steps


def _copy_without_storage(model: PreTrainedModel) -> PreTrainedModel:
    """Copy a skeleton onto the meta device. A plain copy of a placeholder would have storage."""
    copies = {
        id(parameter): torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        for parameter in model.parameters()
    }
    return copy.deepcopy(model, memo=copies)
