"""Rewrites tiny models as quantized releases, each with a dense twin that has the same values.

GPTQ and AWQ are packed by plain arithmetic, since their tools need a GPU or patch transformers.
benchmarks/releases.py compares with those. compressed-tensors is written by its own library.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

PROJECTIONS = r"^(?!.*visual).*(_proj|\.w[123]|\.c_\w+)$"
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble of a word


def twin_of(release):
    return Path(f"{release}-twin")


def write_release(dense, release, quantize, settings, layers=PROJECTIONS):
    """Copy the folder `dense` twice: as a release with these settings, and as its twin.

    `quantize(path, weight)` returns a layer's tensors by their suffixes and the values that they
    stand for, or None to leave the layer dense.
    """
    torch.manual_seed(1)
    twin_tensors = load_file(Path(dense, "model.safetensors"))
    tensors = dict(twin_tensors)
    for key, weight in list(tensors.items()):
        path = key.removesuffix(".weight")
        quantized = weight.dim() == 2 and re.search(layers, path) and quantize(path, weight)
        if quantized:
            parts, values = quantized
            twin_tensors[key] = values.contiguous()
            del tensors[key]
            tensors |= {f"{path}.{suffix}": part.contiguous() for suffix, part in parts.items()}
    for folder, content in (release, tensors), (twin_of(release), twin_tensors):
        shutil.copytree(dense, folder)
        save_file(content, folder / "model.safetensors", {"format": "pt"})
    change_config(release, quantization_config=settings)
    return release


def change_config(folder, **changes):
    """Set keys of config.json, and remove those that are given as None."""
    values = json.loads((folder / "config.json").read_text()) | changes
    removed = [key for key, value in changes.items() if value is None]
    kept = {key: value for key, value in values.items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(kept))


@dataclass
class RandomIntegers:
    codes: torch.Tensor  # [out, in]
    zero_points: torch.Tensor  # [out, groups]
    scales: torch.Tensor  # [out, groups], in fp16
    groups: torch.Tensor  # [in]

    @property
    def values(self):
        steps = self.codes - self.zero_points[:, self.groups]
        return steps * self.scales[:, self.groups].float()


def random_integers(shape, bits, group_size, *, symmetric=False, reordered=False):
    """Draw every code, and unless `symmetric` every zero point, 0 and the largest included."""
    out_features, in_features = shape
    groups = torch.arange(in_features) // (in_features if group_size == -1 else group_size)
    by_group = (out_features, int(groups[-1]) + 1)
    if reordered:
        groups = groups[torch.randperm(in_features)]
    zero_points = torch.randint(2**bits, by_group)
    if symmetric:
        zero_points.fill_(2 ** (bits - 1))
    scales = (0.1 + 0.2 * torch.rand(by_group)) / 2**bits
    return RandomIntegers(torch.randint(2**bits, shape), zero_points, scales.half(), groups)


def packed(codes, bits, order=None):
    """Pack [rows, columns] into int32 along the columns, with the first in the lowest bits."""
    per_word = 32 // bits
    words = np.zeros((len(codes), codes.shape[1] // per_word), dtype=np.int64)
    for place, column in enumerate(order or range(per_word)):
        words += codes.numpy()[:, column::per_word] * 2 ** (bits * place)
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


def in_gptq(dense, release, layers=PROJECTIONS, **changes):
    """Write GPTQ with these settings, and with AutoGPTQ's biases of zeros."""
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False} | changes
    has_bias = load_file(Path(dense, "model.safetensors")).keys()

    def quantize(path, weight):
        own = dict(settings)
        for pattern, exception in settings.get("dynamic", {}).items():
            if re.match(pattern[2:], path):
                if pattern.startswith("-:"):
                    return None
                own |= exception
                break
        bits = own["bits"]
        is_conv1d = ".c_" in path
        shape = weight.shape[::-1] if is_conv1d else weight.shape
        drawn = random_integers(
            shape, bits, own["group_size"], symmetric=own["sym"], reordered=own.get("desc_act")
        )
        zero_points = drawn.zero_points.T
        if own.get("checkpoint_format") == "gptq_v2":
            qzeros = packed(zero_points, bits)
        elif "meta" in own:  # GPTQModel subtracts from whole words
            qzeros = packed(zero_points, bits) - packed(torch.ones_like(zero_points), bits)
        else:
            qzeros = packed((zero_points - 1) % 2**bits, bits)
        parts = {
            "qweight": packed(drawn.codes, bits).T,
            "qzeros": qzeros,
            "scales": drawn.scales.T,
            "g_idx": drawn.groups.int(),
        }
        if f"{path}.bias" not in has_bias:
            parts["bias"] = torch.zeros(shape[0], dtype=torch.float16)
        return parts, drawn.values.T if is_conv1d else drawn.values

    return write_release(dense, release, quantize, settings, layers)


def as_autogptq_saved_it(release):
    """Move the settings to quantize_config.json, and give the weights AutoGPTQ's file name."""
    settings = json.loads((release / "config.json").read_text())["quantization_config"]
    del settings["quant_method"]
    (release / "quantize_config.json").write_text(json.dumps(settings))
    change_config(release, quantization_config=None)
    name = f"gptq_model-{settings['bits']}bit-{settings['group_size']}g.safetensors"
    (release / "model.safetensors").rename(release / name)
    return release


def in_awq(dense, release, layers=PROJECTIONS, **changes):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM"} | changes

    def quantize(path, weight):
        if any(name in path for name in settings.get("modules_to_not_convert", ())):
            return None
        drawn = random_integers(weight.shape, 4, settings["group_size"])
        parts = {
            "qweight": packed(drawn.codes.T, 4, AWQ_ORDER),
            "qzeros": packed(drawn.zero_points.T, 4, AWQ_ORDER),
            "scales": drawn.scales.T,
        }
        return parts, drawn.values

    return write_release(dense, release, quantize, settings, layers)


def as_first_autoawq_saved_it(release):
    settings = json.loads((release / "config.json").read_text())["quantization_config"]
    older = {"zero_point": True, "q_group_size": settings["group_size"], "w_bit": 4}
    (release / "quant_config.json").write_text(json.dumps(older))
    change_config(release, quantization_config=None)
    return release


def in_reordered_compressed(dense, release):
    """Write what compressed-tensors wrote for `actorder: group`, which it has since dropped."""
    weights = {"num_bits": 4, "group_size": 16, "symmetric": False, "actorder": "group"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }

    def quantize(path, weight):
        drawn = random_integers(weight.shape, 4, 16, reordered=True)
        parts = {
            "weight_packed": packed(drawn.codes, 4),
            "weight_zero_point": packed(drawn.zero_points.T, 4).T,
            "weight_scale": drawn.scales.float(),
            "weight_g_idx": drawn.groups.int(),
            "weight_shape": torch.tensor(weight.shape),
        }
        return parts, drawn.values

    return write_release(dense, release, quantize, settings)


def scheme(format_name, targets=("Linear",), activations=None, **weights):
    """Return one of compressed-tensors' `config_groups`."""
    return {
        "targets": list(targets),
        "format": format_name,
        "weights": weights,
        "input_activations": activations,
    }


def in_compressed(dense, release, *schemes, ignore=("lm_head",), dtype=torch.float32):
    """Have compressed-tensors quantize the model in `dtype`, and match layers to schemes."""
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match, match_targets

    config = QuantizationConfig(
        config_groups={f"group_{index}": values for index, values in enumerate(schemes)},
        format=schemes[0]["format"] if len(schemes) == 1 else "mixed-precision",
        ignore=list(ignore),
        quantization_status="compressed",
    )
    by_target = {}
    for group in config.config_groups.values():
        by_target |= dict.fromkeys(group.targets, group)
    any_linear = torch.nn.Linear(1, 1)

    def quantize(path, weight):
        if not is_match(path, any_linear, by_target, ignore):
            return None
        return compress(weight.to(dtype), by_target[match_targets(path, any_linear, by_target)[0]])

    settings = config.model_dump(mode="json")
    return write_release(dense, release, quantize, settings, f"{PROJECTIONS}|lm_head")


def compress(weight, group):
    """Return the library's tensors for a weight, and the values that it reads from them in fp32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    compressor = BaseCompressor.get_value_from_registry(group.format)
    parts = compressor.compress({"weight": weight} | scales_for(weight, group.weights), group)
    in_fp32 = parts | {"weight_scale": parts["weight_scale"].float()}
    if "weight_global_scale" in parts:  # its decompressor always rounds NVFP4 to bf16
        values = dequantize(
            unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, dtype=torch.float32),
            in_fp32["weight_scale"],
            args=group.weights,
            global_scale=parts["weight_global_scale"],
        )
    else:
        values = compressor.decompress(in_fp32, group)["weight"]
    as_stored = compressor.decompress(parts, group)["weight"]
    assert torch.equal(as_stored, values.to(as_stored.dtype))
    if group.input_activations and not group.input_activations.dynamic:
        parts["input_scale"] = torch.ones(1)
    return parts, values


def scales_for(weight, settings):
    """Return the scales and zero points that the library takes from a weight's extremes."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rows, columns = weight.shape
    block_shape = {"tensor": (rows, columns), "channel": (1, columns)}.get(settings.strategy)
    block_shape = block_shape or settings.block_structure or (1, settings.group_size)

    def largest(values):
        return torch.nn.functional.max_pool2d(values[None], block_shape, ceil_mode=True)[0]

    found = {}
    if settings.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero_point = calculate_qparams(
        -largest(-weight), largest(weight), settings, found.get("weight_global_scale")
    )
    if settings.strategy == "tensor":
        scale = scale.view(1)
        zero_point = zero_point.view(1)
    return found | {"weight_scale": scale, "weight_zero_point": zero_point}


def take_experts_apart(folder, *, fused=False, transposed=False):
    """Store each expert's matrices by themselves, as quantizers do with a checkpoint's stacks."""
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if re.search(r"experts\.(gate_up|down)_proj$", key)]:
        path, _, name = key.rpartition(".")
        stack = tensors.pop(key)
        for number, matrix in enumerate(stack.mT if transposed else stack):
            matrices = {name: matrix}
            if name == "gate_up_proj" and not fused:
                matrices = dict(zip(("gate_proj", "up_proj"), matrix.chunk(2), strict=True))
            for matrix_name, values in matrices.items():
                tensors[f"{path}.{number}.{matrix_name}.weight"] = values.contiguous().clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
