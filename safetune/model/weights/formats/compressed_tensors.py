"""compressed-tensors, as llm-compressor writes it: int4, int8, FP8 and NVFP4, also side by side.

Only the weights are quantized in training. What a checkpoint has for quantizing activations is
left out.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from transformers import PreTrainedModel

from safetune.errors import UserError
from safetune.model.weights.conversion import Conversion
from safetune.model.weights.formats.compressed_layouts import (
    NVFP4_GROUP_SIZE,
    CompressedIntegerLayout,
    Nvfp4Layout,
    StoredZeroPoints,
)
from safetune.model.weights.formats.compressed_schemes import (
    PACKED,
    CompressedSettings,
    Scheme,
    WeightSettings,
)
from safetune.model.weights.formats.fp8 import (
    FP8,
    LARGER_THAN_ANY_MATRIX,
    BlockSize,
    join_fp8,
    zero_fp8,
)
from safetune.model.weights.formats.integers import inputs_in_a_group
from safetune.model.weights.formats.layerwise import (
    Join,
    Layer,
    LayerwiseFormat,
    first_that_fits,
    read_groups,
    required,
    scale_dtype_of,
)
from safetune.model.weights.formats.matrices import zero_matrix
from safetune.model.weights.formats.protocol import QuantizedTensor
from safetune.model.weights.stored import Stored

WEIGHT_SUFFIXES = frozenset(
    {
        "weight",
        "weight_packed",
        "weight_shape",
        "weight_scale",
        "weight_global_scale",
        "weight_zero_point",
        "weight_g_idx",
    }
)
ACTIVATION_SUFFIXES = frozenset(
    f"{activation}_{kind}"
    for activation in ("input", "output", "q", "k", "v")
    for kind in ("scale", "global_scale", "zero_point")
)
UNSET_GROUP = -1  # fills `weight_g_idx` where the groups are in order


class CompressedTensorsFormat(LayerwiseFormat):
    """A checkpoint that has `weight_scale` beside each layer's `weight` or `weight_packed`."""

    quant_method = "compressed-tensors"
    name = quant_method
    suffixes = WEIGHT_SUFFIXES | ACTIVATION_SUFFIXES
    quantizes_only_language_blocks = False  # the settings list all that is left dense

    @cached_property
    def _settings(self) -> CompressedSettings:
        return CompressedSettings.model_validate(self.settings)

    def unsupported_settings(self) -> str | None:
        unreadable = self._settings.unreadable()
        if unreadable:
            return f"{self.name} in {unreadable}"
        return None

    def stored_bits(self) -> set[int]:
        schemes = self._settings.schemes
        return {_stored_bits(scheme, scheme.weights) for scheme in schemes if scheme.weights}

    def named_layers(self) -> list[list[str]]:
        return [self._settings.ignore or [], *(scheme.targets for scheme in self._settings.schemes)]

    def notes(self) -> list[str]:
        if not self._settings.quantizes_activations:
            return []
        return [
            "The checkpoint's weights are used as they are, but its activations are not quantized "
            "here, as they are in a server. `safetune merge` gives the model that is trained."
        ]

    def join_tensors(
        self, tensors: Mapping[str, Stored], model: PreTrainedModel
    ) -> dict[str, Stored]:
        joined = super().join_tensors(tensors, model)
        names = Conversion(model, {})
        for key in list(joined):  # such as the scales of a cache of keys and values
            if key.rpartition(".")[2] in ACTIVATION_SUFFIXES and not names.name_of(key):
                del joined[key]
        return joined

    def find_join(self, path: str, layer: Layer) -> Join | None:
        suffix = "weight_packed" if "weight_packed" in layer else "weight"
        if suffix not in layer:
            return None
        dtype = layer[suffix].dtype
        is_dense = dtype.is_floating_point and dtype.itemsize > 1
        if is_dense and "weight_scale" not in layer:
            return None
        rows, columns = required(path, layer, suffix, dims=2).shape
        if dtype == torch.uint8:
            nvfp4 = Nvfp4Layout(out_features=rows, in_features=2 * columns)
            return first_that_fits(path, layer, [nvfp4])
        if dtype == FP8:
            return self._join_for_fp8(path, layer)
        if suffix == "weight_packed":
            rows, columns = required(path, layer, "weight_shape").whole().tolist()
        layouts = []
        for scheme, weights in self._candidates(path, dtype, "int"):
            layout = _integer_layout(scheme, weights, rows, columns)
            layouts.append(_as_stored(layout, path, layer))
        return first_that_fits(path, layer, layouts)

    def _candidates(
        self, path: str, dtype: torch.dtype, value_type: str
    ) -> list[tuple[Scheme, WeightSettings]]:
        """Return the schemes of this type, with the layer's own first.

        The others count too, since the settings may spell the layer's path in another way.
        """
        candidates = []
        for scheme in [self._settings.scheme_of([path]), *self._settings.schemes]:
            if scheme and scheme.weights and scheme.weights.value_type.startswith(value_type):
                candidates.append((scheme, scheme.weights))
        if not candidates:
            raise UserError(
                f"The checkpoint's {path} is in {dtype}, which its settings do not say."
            )
        return candidates

    def _join_for_fp8(self, path: str, layer: Layer) -> Join:
        scale_dtype_of(path, layer, "weight_scale")
        scales = layer["weight_scale"]
        rows, columns = layer["weight"].shape
        for _, weights in self._candidates(path, FP8, "float8"):
            block = _block_of(weights)
            grid = (math.ceil(rows / block.rows), math.ceil(columns / block.columns))
            is_a_vector = len(scales.shape) < 2 and scales.numel == math.prod(grid)
            if scales.shape == grid or is_a_vector:
                return partial(_join_fp8_layer, path, block)
        raise UserError(
            "The checkpoint does not fit its quantization settings: "
            f"{path}.weight_scale is {list(scales.shape)}."
        )

    def zero_layer(
        self, paths: Sequence[str], out_features: int, in_features: int
    ) -> QuantizedTensor | None:
        scheme = self._settings.scheme_of(paths)
        if scheme is None or scheme.weights is None:
            return None
        weights = scheme.weights
        if weights.value_type == "float8":
            return zero_fp8((out_features, in_features), _block_of(weights))
        if weights.type == "int":
            layout = _integer_layout(scheme, weights, out_features, in_features)
            # Scales have the dtype that the model was quantized in. A plan takes training's for it.
            return zero_matrix(replace(layout, scale_dtype=self.config.dtype or torch.bfloat16))
        if in_features % NVFP4_GROUP_SIZE:
            return None
        return zero_matrix(Nvfp4Layout(out_features=out_features, in_features=in_features))


def _stored_bits(scheme: Scheme, weights: WeightSettings) -> int:
    is_a_byte_a_code = weights.type == "int" and scheme.format != PACKED
    return 8 if is_a_byte_a_code else weights.num_bits


def _integer_layout(
    scheme: Scheme, weights: WeightSettings, out_features: int, in_features: int
) -> CompressedIntegerLayout:
    """Return the layout that the library writes today for this scheme."""
    packed = scheme.format == PACKED
    one_scale = weights.strategy == "tensor"
    if weights.symmetric:
        zero_points = StoredZeroPoints.NONE
    elif packed and not one_scale:
        zero_points = StoredZeroPoints.PACKED
    else:
        zero_points = StoredZeroPoints.INT8
    return CompressedIntegerLayout(
        out_features=out_features,
        in_features=in_features,
        code_bits=_stored_bits(scheme, weights),
        group_size=inputs_in_a_group(weights.group_size, in_features),
        reordered=weights.scatters_groups,
        packed=packed,
        one_scale=one_scale,
        zero_points=zero_points,
    )


def _as_stored(layout: CompressedIntegerLayout, path: str, layer: Layer) -> CompressedIntegerLayout:
    """Return the layout with what only a layer's tensors tell, which varies between releases."""
    layout = replace(layout, scale_dtype=scale_dtype_of(path, layer, "weight_scale"))
    if "weight_zero_point" in layer:
        zero_points = StoredZeroPoints.INT8
        if layer["weight_zero_point"].dtype == torch.int32:
            zero_points = StoredZeroPoints.PACKED
        layout = replace(layout, zero_points=zero_points)
    if "weight_g_idx" in layer:
        reordered = bool((layer["weight_g_idx"].whole() != UNSET_GROUP).any())
        if reordered:
            read_groups(path, layer, "weight_g_idx", layer["weight_scale"].shape[-1])
        layout = replace(layout, reordered=reordered)
    return layout


def _block_of(weights: WeightSettings) -> BlockSize:
    if weights.block_structure:
        return BlockSize(*weights.block_structure)
    if weights.strategy == "tensor":
        return BlockSize(LARGER_THAN_ANY_MATRIX, LARGER_THAN_ANY_MATRIX)
    return BlockSize(1, inputs_in_a_group(weights.group_size, LARGER_THAN_ANY_MATRIX))


def _join_fp8_layer(path: str, block: BlockSize, layer: Layer) -> QuantizedTensor:
    return join_fp8(f"{path}.weight", layer["weight"], layer["weight_scale"], block)
