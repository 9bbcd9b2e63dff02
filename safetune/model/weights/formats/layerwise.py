"""What the formats share that store each linear layer, and each expert's matrix, by itself.

A layer at `PATH` has a few tensors `PATH.SUFFIX` in the place of `PATH.weight`. Their shapes say
whether and how it is quantized. Only a plan, which reads no tensor, has to go by the settings.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import ClassVar

import torch
from pydantic import ValidationError
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from safetune.errors import UserError
from safetune.model.quantization_files import NOT_IN_CONFIG
from safetune.model.towers import is_within, towers
from safetune.model.weights.conversion import Conversion
from safetune.model.weights.formats.matrices import MatrixLayout, join_matrix
from safetune.model.weights.formats.protocol import CheckpointFormat, QuantizedTensor
from safetune.model.weights.loose_experts import stack_loose_experts
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import AdapterSection, Recipe

Layer = Mapping[str, Stored]  # one layer's tensors by their suffixes
Join = Callable[[Layer], QuantizedTensor]

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")
BLOCK_NUMBER = re.compile(r"(?:layers|\bh)\b[^a-z\d]*(\d+)")  # also in a pattern
# What checkpoints call an expert's first matrix in each of the model's stacks.
MATRICES_OF_STACKS = {
    "gate_up_proj": ("gate_proj", "w1"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj", "w2"),
}


class LayerwiseFormat(CheckpointFormat):
    """A subclass reads its settings, and says how one layer's tensors are joined."""

    suffixes: ClassVar[frozenset[str]]  # of all the tensors that together stand for a weight
    keeps_files = False  # they would grow to four times their size
    quantizes_only_language_blocks: ClassVar[bool] = True

    @abstractmethod
    def unsupported_settings(self) -> str | None:
        """Do as `unsupported_variant`, where reading damaged settings may also raise an error."""

    @abstractmethod
    def stored_bits(self) -> set[int]:
        """Return the bits that a value takes in the checkpoint, for each kind of layer."""

    @abstractmethod
    def find_join(self, path: str, layer: Layer) -> Join | None:
        """Return how to join the tensors of this layer, or None if it is not quantized."""

    @abstractmethod
    def zero_layer(
        self, paths: Sequence[str], out_features: int, in_features: int
    ) -> QuantizedTensor | None:
        """Return zeros for a plan, or None if the settings leave this layer dense.

        `paths` are the ways to spell the layer's path: the model's, and the checkpoint's.
        """

    @abstractmethod
    def named_layers(self) -> list[list[str]]:
        """Return the settings' lists of layers, as paths or patterns: one for each treatment."""

    def unsupported_variant(self) -> str | None:
        try:
            return self.unsupported_settings()
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            return f"{self.name} with a damaged setting ({key}: {fault['msg']})"
        except re.error as error:
            return f"{self.name} with the damaged pattern {error.pattern!r}"

    def adopt(self, recipe: Recipe) -> Recipe:
        if recipe.model.quantize != "none" and self.is_in_four_bits():
            raise UserError(
                f"model.quantize is {recipe.model.quantize}, but {recipe.model.path} is in 4 bits "
                f"already, in {self.name}, and is trained as it is. Set model.quantize=none."
            )
        return super().adopt(recipe)

    def is_in_four_bits(self) -> bool:
        return self.stored_bits() == {4}

    def differs_by_block(self, depths: Collection[int]) -> bool:
        return any(_names_only_some_blocks(names, depths) for names in self.named_layers())

    def takes_adapter(self, adapter: AdapterSection) -> bool:
        if NOT_IN_CONFIG in self.settings:  # transformers does not know that it is quantized
            return False
        trained_whole = set(adapter.modules_to_save) - {"lm_head", "embed_tokens"}
        return adapter.method == "lora" and not (adapter.expert_r or trained_whole)

    def join_tensors(
        self, tensors: Mapping[str, Stored], model: PreTrainedModel
    ) -> dict[str, Stored]:
        names = Conversion(model, {})
        has_conv1d = any(isinstance(module, Conv1D) for module in model.modules())
        joined: dict[str, Stored] = {}
        # A model can have 50,000 experts, so only one of those that are alike is looked into.
        joins: dict[tuple, Join | None] = {}
        for path, layer in _by_layer(tensors).items():
            shapes = sorted((suffix, stored.shape) for suffix, stored in layer.items())
            kind = (EXPERT_NUMBER.sub("", path), *shapes)
            is_first_of_its_kind = kind not in joins
            if is_first_of_its_kind:
                joins[kind] = self.find_join(path, layer)

            join = joins[kind]
            if join:
                weight: Stored = join(layer)
                if has_conv1d and _is_conv1d(model, names.name_of(f"{path}.weight")):
                    weight = _transposed(weight)
                others = {key: stored for key, stored in layer.items() if key not in self.suffixes}
                layer = {"weight": weight} | others
                if "bias" in layer and not names.name_of(f"{path}.bias"):
                    bias = layer.pop("bias")
                    if is_first_of_its_kind:
                        _check_placeholder_bias(path, bias)
            for suffix, stored in layer.items():
                joined[f"{path}.{suffix}".removeprefix(".")] = stored

        if self.stored_bits() and not any(joins.values()):
            raise UserError(
                f"The checkpoint's settings say that it is quantized with {self.quant_method}, "
                "but none of its tensors is. If it is dense, remove quantization_config from its "
                "config.json, and any quantize_config.json or quant_config.json."
            )
        return stack_loose_experts(joined, names)

    def zeros(self, path: str, shape: tuple[int, ...]) -> QuantizedTensor | None:
        return self.zero_layer([path], *shape)

    def zeros_by_name(
        self, model: PreTrainedModel, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, QuantizedTensor | None]:
        names = Conversion(model, {})
        keys = names.new_keys(list(shapes))
        tower_paths = towers(model)
        planned: dict[str, QuantizedTensor | None] = {}
        for name, shape in shapes.items():
            is_in_a_block = any(word.isdigit() for word in name.split("."))
            is_in_a_language_block = is_in_a_block and not is_within(name, tower_paths)
            if self.quantizes_only_language_blocks and not is_in_a_language_block:
                continue
            paths = [spelling.rpartition(".")[0] for spelling in (name, keys[name])]
            if len(shape) == 3:
                planned[name] = self._zero_stack(names, paths, name.rpartition(".")[2], shape)
            else:
                planned[name] = self.zero_layer(paths, *shape)
        return planned

    def _zero_stack(
        self, names: Conversion, paths: list[str], stack_name: str, shape: tuple[int, ...]
    ) -> QuantizedTensor | None:
        """Return zeros for the stack of the experts at `paths`, as its first expert is stored."""
        module = names.model.get_submodule(paths[0])
        if stack_name not in MATRICES_OF_STACKS or getattr(module, "is_transposed", False):
            return None
        candidates = MATRICES_OF_STACKS[stack_name]
        known = [name for name in candidates if names.name_of(f"{paths[-1]}.0.{name}.weight")]
        matrix_name = (known or candidates)[0]

        expert_count, rows, in_features = shape
        fused = 2 if stack_name == "gate_up_proj" else 1
        matrix_paths = [f"{path}.0.{matrix_name}" for path in paths]
        matrix = self.zero_layer(matrix_paths, rows // fused, in_features)
        if matrix is None:
            return None
        stack = matrix.stack([matrix] * expert_count * fused, shape)
        assert isinstance(stack, QuantizedTensor)
        return stack


def _names_only_some_blocks(names: list[str], depths: Collection[int]) -> bool:
    """Return whether a layer is named with the numbers of some blocks, but not of all."""
    numbers_by_layer: dict[str, set[str]] = {}
    for name in names:
        number = BLOCK_NUMBER.search(name)
        if number:
            layer = name[: number.start(1)] + name[number.end(1) :]
            numbers_by_layer.setdefault(layer, set()).add(number[1])
    return any(len(numbers) not in depths for numbers in numbers_by_layer.values())


def _by_layer(tensors: Mapping[str, Stored]) -> dict[str, dict[str, Stored]]:
    layers: dict[str, dict[str, Stored]] = {}
    for key, stored in tensors.items():
        path, _, suffix = key.rpartition(".")
        layers.setdefault(path, {})[suffix] = stored
    return layers


def _is_conv1d(model: PreTrainedModel, weight_name: str | None) -> bool:
    if weight_name is None:
        return False
    return isinstance(model.get_submodule(weight_name.removesuffix(".weight")), Conv1D)


def _transposed(matrix: Stored) -> Stored:
    """Present [out, in] as the dense [in, out] that a Conv1D holds."""

    def read(start: int, stop: int) -> torch.Tensor:
        return matrix.whole().T.reshape(-1)[start:stop]

    return Stored(matrix.shape[::-1], read)


def _check_placeholder_bias(path: str, bias: Stored) -> None:
    """AutoGPTQ saves a bias of zeros for a layer that has none. Any other would be lost."""
    if bias.whole().any():
        raise UserError(
            f"The checkpoint's {path}.bias is not zero, but by its config that layer has no bias."
        )


def required(path: str, layer: Layer, suffix: str, dims: int | None = None) -> Stored:
    """Return one of a quantized layer's tensors, if it is there and has so many dimensions."""
    if suffix not in layer:
        raise UserError(f"The checkpoint's {path} is quantized, and has no {path}.{suffix}.")
    shape = layer[suffix].shape
    if dims is not None and len(shape) != dims:
        raise UserError(f"The checkpoint's {path}.{suffix} is {list(shape)}, and not a matrix.")
    return layer[suffix]


def scale_dtype_of(path: str, layer: Layer, suffix: str) -> torch.dtype:
    """Return the dtype of a layer's scales."""
    dtype = required(path, layer, suffix).dtype
    if dtype not in SCALE_DTYPES:
        raise UserError(f"The checkpoint's {path}.{suffix} is in {dtype}, which cannot be read.")
    return dtype


def read_groups(path: str, layer: Layer, suffix: str, group_count: int) -> torch.Tensor:
    """Read [in], the group of each input. A GPU could not name one that is out of range."""
    groups = layer[suffix].whole()
    if groups.min() < 0 or groups.max() >= group_count:
        raise UserError(f"The checkpoint's {path}.{suffix} names groups that have no scales.")
    return groups


def first_that_fits(path: str, layer: Layer, layouts: Sequence[MatrixLayout]) -> Join:
    """Return the join for the first layout whose parts the layer has. With none it is refused."""
    faults = []
    for layout in layouts:
        fault = _misfit(path, layer, layout)
        if fault is None:
            return partial(join_matrix, layout)
        faults.append(fault)
    raise UserError(f"The checkpoint does not fit its quantization settings: {faults[0]}.")


def _misfit(path: str, layer: Layer, layout: MatrixLayout) -> str | None:
    for part in layout.parts():
        key = f"{path}.{part.suffix}"
        stored = layer.get(part.suffix)
        if stored is None:
            return f"{key} is missing"
        if _squeezed(stored.shape) != _squeezed(part.shape):
            return f"{key} is {list(stored.shape)}, not {list(part.shape)}"
        if stored.dtype != part.dtype:
            return f"{key} is in {stored.dtype}, not {part.dtype}"
    return None


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
