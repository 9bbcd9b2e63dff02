"""AWQ in AutoAWQ's GEMM layout: codes of 4 bits, packed along outputs in an interleaved order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from pydantic import AliasChoices, BaseModel, Field
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

from safetune.errors import UserError
from safetune.model.weights.formats.integers import (
    IntegerLayout,
    Integers,
    inputs_in_a_group,
    split_nibbles,
)
from safetune.model.weights.formats.layerwise import (
    Join,
    Layer,
    LayerwiseFormat,
    first_that_fits,
    required,
    scale_dtype_of,
)
from safetune.model.weights.formats.matrices import Part, Parts, zero_matrix
from safetune.model.weights.formats.protocol import QuantizedTensor

BITS = 4
CODES_PER_WORD = 8


@dataclass(frozen=True, kw_only=True)
class AwqLayout(IntegerLayout):
    """`qweight` and `qzeros` have eight consecutive outputs in a word."""

    name = "AWQ"
    input_major = True

    def parts(self) -> list[Part]:
        words = self.word_count(self.out_features)
        return [
            Part("qweight", torch.int32, (self.in_features, words), 1, CODES_PER_WORD),
            Part("qzeros", torch.int32, (self.group_count, words), 1, CODES_PER_WORD),
            Part("scales", self.scale_dtype, (self.group_count, self.out_features), output_dim=1),
        ]

    def unpack(self, parts: Parts) -> Integers:
        codes = _unpack(parts["qweight"])
        zero_points = _unpack(parts["qzeros"])
        return Integers(codes.mT, parts["scales"].mT, zero_points.mT)


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """Turn [..., words] into uint8 [..., outputs].

    A word's four bytes hold the outputs (0, 2), (4, 6), (1, 3) and (5, 7), low nibble first. So the
    output at [parity, half, nibble] in the word is 4 × half + 2 × nibble + parity.
    """
    packed = words.view(torch.uint8).unflatten(-1, (-1, 2, 2)).mT  # [..., words, half, parity]
    codes = packed.new_empty(*words.shape, 2, 2, 2)  # [..., words, half, nibble, parity]
    split_nibbles(packed, codes[..., 0, :], codes[..., 1, :])
    return codes.flatten(-4)


class AwqSettings(BaseModel):
    """All that safetune reads of a `quantization_config`, or of an older quant_config.json."""

    bits: int = Field(BITS, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: str = Field(
        "gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


class AwqFormat(LayerwiseFormat):
    """A checkpoint that has `qweight`, `qzeros` and `scales` for each layer."""

    quant_method = "awq"
    name = AwqLayout.name
    suffixes = frozenset({"qweight", "qzeros", "scales"})

    @cached_property
    def _settings(self) -> AwqSettings:
        return AwqSettings.model_validate(self.settings)

    def unsupported_settings(self) -> str | None:
        settings = self._settings
        if settings.version.lower() != "gemm":
            return f"AWQ in the {settings.version} layout (not GEMM)"
        if settings.backend == "llm-awq":
            return "AWQ in the llm-awq layout (not GEMM)"
        if settings.bits != BITS:
            return f"AWQ in {settings.bits} bits (not 4)"
        if self.config.model_type in AWQ_SCALES_MAPPINGS:
            return f"AWQ that rescales the activation function of {self.config.model_type}"
        return None

    def stored_bits(self) -> set[int]:
        return {BITS}

    def named_layers(self) -> list[list[str]]:
        return [self._settings.modules_to_not_convert or []]

    def find_join(self, path: str, layer: Layer) -> Join | None:
        if layer.keys() == {"scales"}:
            raise UserError(
                f"The checkpoint's {path}.scales is AWQ's rescaling of an activation function, "
                "which cannot be read."
            )
        if "qweight" not in layer:
            return None
        in_features, words = required(path, layer, "qweight", dims=2).shape
        layout = self._layout(words * CODES_PER_WORD, in_features)
        layout = replace(layout, scale_dtype=scale_dtype_of(path, layer, "scales"))
        return first_that_fits(path, layer, [layout])

    def zero_layer(
        self, paths: Sequence[str], out_features: int, in_features: int
    ) -> QuantizedTensor | None:
        if out_features % CODES_PER_WORD or any(map(self._is_left_dense, paths)):
            return None
        return zero_matrix(self._layout(out_features, in_features))

    def _is_left_dense(self, path: str) -> bool:
        """AutoAWQ's list names any part of a path, such as "self_attn" or "model.layers.0."."""
        names = self._settings.modules_to_not_convert or []
        return any(f".{name.strip('.')}." in f".{path}." for name in names)

    def _layout(self, out_features: int, in_features: int) -> AwqLayout:
        return AwqLayout(
            out_features=out_features,
            in_features=in_features,
            code_bits=BITS,
            group_size=inputs_in_a_group(self._settings.group_size, in_features),
        )
