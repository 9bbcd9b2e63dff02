"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it: 4 or 8 bits, packed along inputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import torch
from pydantic import AliasChoices, BaseModel, Field

from safetune.model.weights.formats.integers import (
    WORD_BITS,
    IntegerLayout,
    Integers,
    inputs_in_a_group,
    unpack_across,
    unpack_down,
)
from safetune.model.weights.formats.layerwise import (
    Join,
    Layer,
    LayerwiseFormat,
    first_that_fits,
    read_groups,
    required,
    scale_dtype_of,
)
from safetune.model.weights.formats.matrices import Part, Parts, zero_matrix
from safetune.model.weights.formats.protocol import QuantizedTensor
from safetune.recipe.schema import Json

READABLE_BITS = (4, 8)
ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}  # a word, by the bits of a code


class ZeroPoints(Enum):
    """How zero points are stored. The two kinds of version 1 differ only where one is 0."""

    AS_THEY_ARE = auto()  # version 2
    LESS_ONE = auto()  # version 1: each wraps around by itself
    LESS_ONE_BY_WORD = auto()  # version 1 by GPTQModel: a 0 borrows from its neighbour in the word


@dataclass(frozen=True, kw_only=True)
class GptqLayout(IntegerLayout):
    """`qweight` has consecutive inputs in a word, and `qzeros` consecutive outputs."""

    zero_points: ZeroPoints

    name = "GPTQ"
    input_major = True

    def parts(self) -> list[Part]:
        codes_shape = (self.word_count(self.in_features), self.out_features)
        zeros_shape = (self.group_count, self.word_count(self.out_features))
        parts = [
            Part("qweight", torch.int32, codes_shape, output_dim=1),
            Part("qzeros", torch.int32, zeros_shape, 1, outputs_per_index=self.codes_per_word),
            Part("scales", self.scale_dtype, (self.group_count, self.out_features), output_dim=1),
        ]
        if self.reordered:
            parts.append(Part("g_idx", torch.int32, (self.in_features,)))
        return parts

    def unpack(self, parts: Parts) -> Integers:
        scales = parts["scales"]
        zero_words = parts["qzeros"]
        if self.zero_points is ZeroPoints.LESS_ONE_BY_WORD:
            zero_words = zero_words + ONE_IN_EACH_CODE[self.bits]
        zero_points = unpack_across(zero_words, self.bits)[..., : scales.shape[-1]]
        if self.zero_points is ZeroPoints.LESS_ONE:
            zero_points = (zero_points + 1).bitwise_and_(2**self.bits - 1)
        codes = unpack_down(parts["qweight"], self.bits)
        return Integers(codes.mT, scales.mT, zero_points.mT, parts.get("g_idx"))


class GptqScheme(BaseModel):
    """The settings that may differ from layer to layer."""

    bits: int
    group_size: int = -1
    desc_act: bool = False


class GptqSettings(GptqScheme):
    """All that safetune reads of a `quantization_config`."""

    version: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str | None = None
    adapter: Json | None = None
    meta: Json | None = None
    # Other settings for the layers that match a pattern. After "-:" they are left dense.
    dynamic: dict[str, Json] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None


class GptqFormat(LayerwiseFormat):
    """A checkpoint that has `qweight`, `qzeros`, `scales` and mostly `g_idx` for each layer."""

    quant_method = "gptq"
    name = GptqLayout.name
    suffixes = frozenset({"qweight", "qzeros", "scales", "g_idx"})

    @cached_property
    def _settings(self) -> GptqSettings:
        return GptqSettings.model_validate(self.settings)

    @cached_property
    def _exceptions(self) -> list[tuple[re.Pattern, GptqScheme | None]]:
        """The patterns of `dynamic` in order, each with its scheme, or None for dense layers."""
        exceptions: list[tuple[re.Pattern, GptqScheme | None]] = []
        for pattern, changes in (self._settings.dynamic or {}).items():
            if pattern.startswith("-:"):
                exceptions.append((re.compile(pattern.removeprefix("-:")), None))
            else:
                scheme = GptqScheme.model_validate(self.settings | changes)
                exceptions.append((re.compile(pattern.removeprefix("+:")), scheme))
        return exceptions

    @property
    def _schemes(self) -> list[GptqScheme]:
        return [self._settings, *(scheme for _, scheme in self._exceptions if scheme)]

    def unsupported_settings(self) -> str | None:
        settings = self._settings
        if settings.is_marlin_format:
            return "GPTQ in the marlin layout"
        if settings.version.lower() not in ("gptq", "gptq_v2"):
            return f"GPTQ in the {settings.version} layout"
        for bits in self.stored_bits():
            if bits not in READABLE_BITS:
                return f"GPTQ in {bits} bits (not 4 or 8)"
        if settings.pack_dtype.removeprefix("torch.") != "int32":
            return f"GPTQ in words of {settings.pack_dtype}"
        if settings.rotation:
            return f"GPTQ after a {settings.rotation} rotation"
        if settings.adapter:
            return "GPTQ with an adapter that corrects it (EoRA)"
        return None

    def stored_bits(self) -> set[int]:
        return {scheme.bits for scheme in self._schemes}

    def named_layers(self) -> list[list[str]]:
        patterns_by_treatment: dict[str, list[str]] = {}
        for pattern, scheme in self._exceptions:
            patterns_by_treatment.setdefault(repr(scheme), []).append(pattern.pattern)
        return [*patterns_by_treatment.values(), self.settings.get("modules_to_not_convert") or []]

    def find_join(self, path: str, layer: Layer) -> Join | None:
        if "qweight" not in layer:
            return None
        word_rows, out_features = required(path, layer, "qweight", dims=2).shape
        group_count = required(path, layer, "scales", dims=2).shape[0]
        scale_dtype = scale_dtype_of(path, layer, "scales")
        groups = None
        if "g_idx" in layer:
            groups = read_groups(path, layer, "g_idx", group_count)

        layouts = []
        for scheme in [self._scheme_of([path]) or self._settings, *self._schemes]:
            layout = self._layout(scheme, out_features, word_rows * WORD_BITS // scheme.bits)
            if groups is not None:  # it counts even where the settings do not mention it
                in_order = torch.arange(len(groups)) // layout.group_size
                is_scattered = bool((groups != in_order).any())
                layout = replace(layout, reordered=layout.reordered or is_scattered)
            layouts.append(replace(layout, scale_dtype=scale_dtype))
        return first_that_fits(path, layer, layouts)

    def zero_layer(
        self, paths: Sequence[str], out_features: int, in_features: int
    ) -> QuantizedTensor | None:
        scheme = self._scheme_of(paths)
        if scheme is None or not all(map(self.is_quantized, paths)):
            return None
        listed = self._settings.modules_in_block_to_quantize
        if listed:
            endings = tuple(name for names in listed for name in names)
            if not any(path.endswith(endings) for path in paths):
                return None
        layout = self._layout(scheme, out_features, in_features)
        if in_features % layout.codes_per_word or out_features % layout.codes_per_word:
            return None
        return zero_matrix(layout)

    def _scheme_of(self, paths: Sequence[str]) -> GptqScheme | None:
        for pattern, scheme in self._exceptions:
            if any(map(pattern.match, paths)):
                return scheme
        return self._settings

    def _layout(self, scheme: GptqScheme, out_features: int, in_features: int) -> GptqLayout:
        group_size = inputs_in_a_group(scheme.group_size, in_features)
        return GptqLayout(
            out_features=out_features,
            in_features=in_features,
            code_bits=scheme.bits,
            group_size=group_size,
            reordered=scheme.desc_act and group_size < in_features,
            zero_points=self._zero_points,
        )

    @property
    def _zero_points(self) -> ZeroPoints:
        if self._settings.version.lower() == "gptq_v2":
            return ZeroPoints.AS_THEY_ARE
        written_by = str((self._settings.meta or {}).get("quantizer"))
        if "gptqmodel" in written_by.lower():
            return ZeroPoints.LESS_ONE_BY_WORD
        return ZeroPoints.LESS_ONE
