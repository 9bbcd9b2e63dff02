"""The `quantization_config` of compressed-tensors: its schemes, and the layers that each is for."""

import re
from collections.abc import Sequence

from pydantic import BaseModel, PositiveInt, model_validator

from safetune.model.weights.formats.compressed_layouts import NVFP4_GROUP_SIZE
from safetune.recipe.schema import Json

REGEX_PREFIX = "re:"
LINEAR_CLASS = "Linear"  # a target may name a class of modules
PACKED = "pack-quantized"
# What each format can be read with: the type and bits of its values, and how they share scales.
READABLE = {
    PACKED: ({"int4", "int8"}, {"tensor", "channel", "group"}),
    "int-quantized": ({"int4", "int8"}, {"tensor", "channel", "group"}),
    "float-quantized": ({"float8"}, {"tensor", "channel", "group", "block"}),
    "naive-quantized": ({"int4", "int8", "float8"}, {"tensor", "channel", "group"}),
    "nvfp4-pack-quantized": ({"float4"}, {"tensor_group"}),
}


class WeightSettings(BaseModel):
    """How one scheme quantizes weights."""

    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None

    @model_validator(mode="after")
    def _infer_strategy(self) -> "WeightSettings":
        if self.strategy is None:
            if self.group_size is None:
                self.strategy = "tensor"
            else:
                self.strategy = "group" if self.group_size > 0 else "channel"
        if self.strategy == "block" and self.block_structure is None:
            raise ValueError("block_structure is missing")
        return self

    @property
    def value_type(self) -> str:
        """Such as int4 or float8."""
        return f"{self.type.lower()}{self.num_bits}"

    @property
    def scatters_groups(self) -> bool:
        """Whether layers have `weight_g_idx`. The order "weight" leaves no trace in the files."""
        return self.actorder in (True, "group", "dynamic")


class Scheme(BaseModel):
    """One of `config_groups`."""

    targets: list[str]
    weights: WeightSettings | None = None
    input_activations: Json | None = None
    output_activations: Json | None = None
    format: str | None = None


class CompressedSettings(BaseModel):
    """All that safetune reads of a `quantization_config`."""

    config_groups: dict[str, Scheme] | None = None
    format: str = "dense"
    ignore: list[str] | None = None
    kv_cache_scheme: Json | None = None
    sparsity_config: Json | None = None
    moe_sparsity_config: Json | None = None
    transform_config: Json | None = None

    @model_validator(mode="after")
    def _complete_schemes(self) -> "CompressedSettings":
        patterns = list(self.ignore or ())
        for scheme in self.schemes:
            scheme.format = scheme.format or self.format
            patterns += scheme.targets
        for pattern in patterns:
            _matches(pattern, [""])  # so that a damaged one is found now
        return self

    @property
    def schemes(self) -> list[Scheme]:
        return list((self.config_groups or {}).values())

    @property
    def quantizes_activations(self) -> bool:
        """Whether a server also rounds activations, or the keys and values in its cache."""
        if self.kv_cache_scheme:
            return True
        return any(scheme.input_activations or scheme.output_activations for scheme in self.schemes)

    def scheme_of(self, paths: Sequence[str]) -> Scheme | None:
        """Return the scheme of the linear layer whose path has these spellings, if it has one.

        As in the library, an exact name counts before a pattern, and a pattern before the class.
        """
        if any(_matches(name, paths) for name in self.ignore or ()):
            return None
        by_target: dict[str, Scheme] = {}
        for scheme in self.schemes:
            by_target |= dict.fromkeys(scheme.targets, scheme)
        for target in sorted(by_target, key=lambda name: (name.startswith(REGEX_PREFIX), name)):
            if _matches(target, paths):
                return by_target[target]
        return by_target.get(LINEAR_CLASS)

    def unreadable(self) -> str | None:
        """Return a name for what cannot be read in these settings, if anything."""
        sparse_format = (self.sparsity_config or {}).get("format", "dense")
        if sparse_format != "dense":
            return f"the sparse format {sparse_format}"
        if self.moe_sparsity_config:
            return "pruned experts (moe_sparsity_config)"
        for transform in (self.transform_config or {}).get("config_groups", {}).values():
            locations = [place.get("location", "") for place in transform.get("apply", ())]
            if not all(location.startswith("weight_") for location in locations):
                return f"a {transform.get('type')} transform of activations (transform_config)"
        for scheme in self.schemes:
            if scheme.weights:
                name = _unreadable_weights(str(scheme.format), scheme.weights)
                if name:
                    return name
        return None


def _unreadable_weights(format_name: str, weights: WeightSettings) -> str | None:
    if format_name not in READABLE:
        return f"the format {format_name}"
    value_types, strategies = READABLE[format_name]
    if weights.value_type not in value_types:
        return f"{weights.type} values of {weights.num_bits} bits as {format_name}"
    if weights.strategy not in strategies:
        return f"{weights.value_type} scaled by {weights.strategy}"
    if weights.type == "float" and (not weights.symmetric or weights.scatters_groups):
        return f"{weights.value_type} that is asymmetric or reordered"
    if weights.value_type == "float4" and weights.group_size != NVFP4_GROUP_SIZE:
        return f"float4 in groups of {weights.group_size}"
    return None


def _matches(target: str, paths: Sequence[str]) -> bool:
    if target.startswith(REGEX_PREFIX):
        return any(re.match(target.removeprefix(REGEX_PREFIX), path) for path in paths)
    return target in paths
