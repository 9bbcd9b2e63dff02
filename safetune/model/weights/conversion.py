"""Between a checkpoint's names and layout and the model's: prefixes, renames, and fusing or splitting of tensors."""

import copy
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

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
from safetune.model.weights.scaled import Scaled, scaled
from safetune.model.weights.stored import Stored, by_rows, joined

Tensors = dict[str, torch.Tensor]


class Conversion:
    """What `from_pretrained` would do with these tensors. A key is the checkpoint's, and a name the model's."""

    def __init__(self, model: PreTrainedModel, tensors: Mapping[str, Stored]) -> None:
        self.model, self.tensors, self.expected = model, tensors, model.state_dict()
        self.mappings = get_model_conversion_mapping(model)
        self.converters = [
            mapping for mapping in self.mappings if isinstance(mapping, WeightConverter)
        ]
        self.renames = [mapping for mapping in self.mappings if isinstance(mapping, WeightRenaming)]
        self.renamed: dict[str, str] = {}  # the name of each tensor that is used as it is stored
        # The others, as the keys and patterns that are converted together, by the first name that they give.
        self.groups: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self._name_of(key)
            if pattern is None:
                self.renamed[key] = name
            else:
                self.groups.setdefault(name, []).append((key, pattern))
        if self.groups:  # a converter may ask the model for a shape, long after its weights were sharded or wrapped
            shapes = {
                id(p): torch.nn.Parameter(p.to("meta"), requires_grad=False)
                for p in model.parameters()
            }
            self.model = copy.deepcopy(model, shapes)  # a placeholder's own copy would have storage

    def _name_of(self, key: str) -> tuple[str, str | None]:
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self.renames, self.converters, prefix, self.expected)
        if name in self.expected:
            return name, pattern
        return key if key in self.expected else name, None

    def _converter(self, group: str) -> WeightConverter:
        return next(c for c in self.converters if self.groups[group][0][1] in c.source_patterns)

    def _convert(self, group: str, read: Callable[[Stored], torch.Tensor]) -> Tensors:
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

    def shapes(self, group: str) -> Tensors:
        """The model's tensors that a group gives, with no values."""
        return self._convert(group, lambda stored: torch.empty(stored.shape, device="meta"))

    def under_model_names(self) -> dict[str, Stored]:
        named = {name: self.tensors[key] for key, name in self.renamed.items()}
        latest = lru_cache(maxsize=1)(partial(self._convert, read=Stored.whole))

        def read(group: str, name: str, start: int, stop: int) -> torch.Tensor:
            return latest(group)[name].reshape(-1)[start:stop]

        for group in self.groups:
            for name, tensor in self.shapes(group).items():
                shape = tuple(tensor.shape)
                named[name] = self._stack(group, name, shape) or Stored(
                    shape, partial(read, group, name)
                )
        return named

    def expert_keys(self, group: str) -> list[str]:
        """Where a stack is stored as a tensor for each expert: those keys, in the order in which they lie in it."""
        converter = self._converter(group)
        if _steps(converter) not in (
            [(MergeModulelist, 0)],
            [(MergeModulelist, 0), (Concatenate, 1)],
        ):
            return []
        by_pattern = [
            [key for key, own in self.groups[group] if own == each]
            for each in converter.source_patterns
        ]
        return [key for expert in zip(*filter(None, by_pattern), strict=True) for key in expert]

    def _stack(self, group: str, name: str, shape: tuple[int, ...]) -> Stored | None:
        """A stack of experts, which is never read whole: one layer's can take gigabytes on each rank."""
        parts, steps = (
            [self.tensors[key] for key, _ in self.groups[group]],
            _steps(self._converter(group)),
        )
        in_fp8 = [part for part in parts if isinstance(part, Scaled)]
        if keys := self.expert_keys(group):
            parts = [self.tensors[key] for key in keys]
            if len(in_fp8) < len(parts) or len({part.packing for part in in_fp8}) > 1:
                return joined(parts, shape)
            in_fp8, grid = (
                [part for part in parts if isinstance(part, Scaled)],
                in_fp8[0].scales.shape,
            )
            scales = joined(
                [part.scales for part in in_fp8],
                (shape[0], len(parts) // shape[0] * grid[0], grid[1]),
            )
            return scaled("fp8", joined([part.values for part in in_fp8], shape), scales)
        if (
            len(shape) != 3
            or not all(dim for _, dim in steps)
            or any(part.shape[0] != shape[0] for part in parts)
        ):
            return None
        if (
            steps == [(Transpose, 1)]
            and self._converter(group).operations[0].check_dims
            and parts[0].shape == shape
        ):
            return parts[0]
        if steps == [(Transpose, 1)] and in_fp8:
            return scaled("fp8", _transposed(in_fp8[0].values), _transposed(in_fp8[0].scales))
        return by_rows(
            shape, lambda experts: self._convert(group, lambda part: part.rows(experts))[name]
        )

    def reverted(self, group: str, values: Tensors) -> Tensors | None:
        """A group's stored tensors from the model's. None where transformers cannot undo its own conversion."""
        converter = self._converter(group)
        try:
            results = unconverted(self.model, values, [converter])
        except (NotImplementedError, ValueError):
            return None
        # These names lack the checkpoint's renames, but match the same patterns in the same order.
        waiting: dict[str | None, list[torch.Tensor]] = {}
        for name in sorted(results, key=dot_natural_key):
            waiting.setdefault(converter.rename_source_key(name)[1], []).append(results[name])
        stored = {
            key: waiting[pattern].pop(0)
            for key, pattern in self.groups[group]
            if waiting.get(pattern)
        }
        fits = len(stored) == len(results) == len(self.groups[group])
        return (
            stored
            if fits and all(t.shape == self.tensors[key].shape for key, t in stored.items())
            else None
        )

    def new_keys(self, names: list[str]) -> dict[str, str]:
        """A key for each of these tensors that the checkpoint lacks, in the manner of its other keys."""
        if self.tensors and not any(rename.was_used() for rename in self.renames):
            return {name: name for name in names}
        marks = {name: torch.empty(0, device="meta") for name in names}
        usual = get_model_conversion_mapping(self.model, add_legacy=False)
        renames = [m for m in usual if type(m) is WeightRenaming]
        keys = {id(mark): key for key, mark in unconverted(self.model, marks, renames).items()}
        found = {name: keys.get(id(mark), name) for name, mark in marks.items()}
        return {
            name: key if self._name_of(key) == (name, None) else name for name, key in found.items()
        }


def _steps(converter: WeightConverter) -> list[tuple[type, int | None]]:
    """Each operation's kind, and the first dimension that it touches, if it says."""
    dims = (
        [vars(step)[key] for key in ("dim", "dim0", "dim1") if key in vars(step)]
        for step in converter.operations
    )
    return [
        (type(step), min(own, default=None))
        for step, own in zip(converter.operations, dims, strict=True)
    ]


def _transposed(stack: Stored) -> Stored:
    return by_rows(
        (stack.shape[0], stack.shape[2], stack.shape[1]), lambda experts: stack.rows(experts).mT
    )
