"""What a format of quantized weights must provide.

- A `CheckpointFormat` accepts a `quantization_config`, and finds the quantized weights among a
  checkpoint's tensors.
- A `QuantizedTensor` is one such weight in the checkpoint, together with its scales.
- A `QuantLayout` says how that weight lies in one byte tensor in memory, and dequantizes it.

Linear layers and experts compute from the layout alone, so adapters, gathers, plans and merges
need no change for a new format.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from safetune.errors import UserError
from safetune.model.weights.stored import Stored, concatenated, transposed_stack
from safetune.recipe.schema import AdapterSection, Json, Recipe

# Some of a stack's experts: neighbours, or [experts] indices on the device, in any order.
Experts: TypeAlias = slice | torch.Tensor
ALL_EXPERTS = slice(None)


@dataclass(frozen=True, kw_only=True)
class QuantLayout(ABC):
    """How the values and the scales of one quantized weight lie in a flat uint8 tensor.

    With both in one tensor, ZeRO shards and gathers them as one and never casts them.
    """

    dtype: torch.dtype = torch.float32  # of the dequantized weight

    @property
    @abstractmethod
    def bits(self) -> int:
        """The bits for each value."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call this format."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The length of the byte tensor, scales included."""

    @abstractmethod
    def dequantize(self, data: torch.Tensor, experts: Experts = ALL_EXPERTS) -> torch.Tensor:
        """Turn the gathered bytes, [nbytes], into a dense weight of `dtype` on their device.

        A linear layer's is [out, in]. Of a stack of experts only `experts` are dequantized, in
        the model's own order of dimensions: `values[experts]` picks them in either form. A plan
        runs this on tensors that have no values, so it must not read one back to the host.
        """

    def of_experts(self, experts: Sequence[int]) -> "tuple[QuantLayout, list[range]] | None":
        """Return the layout of a stack of only these experts, and which bytes make that up.

        With it, experts on disk go to the device a few at a time. None means that they cannot.
        """
        return None


def expert_spans(section: range, expert_count: int, experts: Sequence[int]) -> list[range]:
    """Return these experts' bytes in a section that has as many for each expert, in order."""
    size = len(section) // expert_count
    return [section[expert * size : (expert + 1) * size] for expert in experts]


@dataclass(frozen=True)
class QuantizedTensor(Stored, ABC):
    """A weight that the checkpoint holds quantized. `read` gives its dequantized values."""

    layout: QuantLayout

    @abstractmethod
    def layout_bytes(self) -> Stored:
        """Return the [layout.nbytes] bytes in the layout's order. Each rank reads its own slice."""

    def layout_for_training(
        self, dtype: torch.dtype, requested: QuantLayout | None
    ) -> QuantLayout | None:
        """Return the layout in which training holds this weight, or None to hold it dense.

        `requested` is the layout that `model.quantize` asks for. It is used only if it is smaller.
        """
        if requested is not None and requested.bits < self.layout.bits:
            return requested
        return replace(self.layout, dtype=dtype)

    def dense_for_merge(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the whole weight as a merged model's file holds it."""
        return self.whole_as(dtype)

    @classmethod
    def stack(cls, parts: Sequence["QuantizedTensor"], shape: tuple[int, ...]) -> Stored:
        """Join the experts' own matrices, which all have one layout, into a stack of `shape`.

        By default the stack is dense. Return a `QuantizedTensor` to keep it quantized.
        """
        return concatenated(parts, shape)

    def transposed_stack(self) -> Stored:
        """Present a stack [experts, a, b] as [experts, b, a], for models that hold it so.

        By default the result is dense. Return a `QuantizedTensor` to keep it quantized.
        """
        return transposed_stack(self)


def is_stored_as(source: Stored, layout: QuantLayout) -> bool:
    """Return whether the checkpoint's own bytes serve for `layout`, with no need to quantize."""
    return isinstance(source, QuantizedTensor) and type(source.layout) is type(layout)


def quantization_settings(config: PreTrainedConfig) -> Json:
    """Return the `quantization_config` of a model or of its language model. It may be empty."""
    for part in config, config.get_text_config(decoder=True):
        settings = getattr(part, "quantization_config", None)
        if settings:
            return settings
    return {}


class CheckpointFormat(ABC):
    """One kind of quantized checkpoint. An instance belongs to one model's config."""

    quant_method: ClassVar[str]  # the value in `quantization_config` that this format accepts
    name: ClassVar[str]  # what messages call it
    keeps_files: ClassVar[bool] = True  # whether a merge puts each tensor in the base's file for it

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.settings = quantization_settings(config)

    def unsupported_variant(self) -> str | None:
        """Return a name for these settings if they cannot be read. The job is then refused."""
        return None

    def adopt(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the keys that the checkpoint decides, or refuse it."""
        if recipe.adapter.init == "pissa":
            raise UserError(
                f"adapter.init: pissa rewrites weights, and {recipe.model.path} has them in "
                f"{self.name}. Set adapter.init=default, or model.path to a release in 16 bits."
            )
        return recipe

    @abstractmethod
    def join_tensors(
        self, tensors: Mapping[str, Stored], model: PreTrainedModel
    ) -> dict[str, Stored]:
        """Return the checkpoint's tensors with each weight and its scales as one `QuantizedTensor`.

        Its key and its shape are those that the weight would have in a dense checkpoint. All
        other tensors are passed on as they are.
        """

    @abstractmethod
    def zeros(self, path: str, shape: tuple[int, ...]) -> QuantizedTensor | None:
        """Return zeros for the weight of the module at `path`, for a plan, which reads no file.

        `shape` is [out, in] for a linear layer, and has three dimensions for a stack of experts.
        None means that such a checkpoint holds this weight dense.
        """

    def zeros_by_name(
        self, model: PreTrainedModel, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, QuantizedTensor | None]:
        """Return `zeros` for these weights. Override it if a path and a shape are not enough."""
        return {name: self.zeros(name.rpartition(".")[0], shape) for name, shape in shapes.items()}

    def is_in_four_bits(self) -> bool:
        """Return whether `model.quantize` is refused, since the linear layers are as small."""
        return False

    def differs_by_block(self, depths: Collection[int]) -> bool:
        """Return whether the settings single out some blocks, so that a plan must rehearse all.

        `depths` are the numbers of blocks in the language model and in any towers.
        """
        return False

    def takes_adapter(self, adapter: AdapterSection) -> bool:
        """Return whether transformers and PEFT can put such an adapter on this checkpoint."""
        return True

    def notes(self) -> list[str]:
        """Return sentences that a run tells the user."""
        return []

    def key_in_file(self, key: str) -> str:
        """Return the key of a joined weight's values. A merge writes it to the file that has it."""
        return key

    def is_quantized(self, path: str) -> bool:
        """Return False for a module that the settings list as left dense."""
        skipped = self.settings.get("modules_to_not_convert") or self.settings.get("ignored_layers")
        return should_convert_module(path, skipped)
