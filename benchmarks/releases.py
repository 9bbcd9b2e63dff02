"""Has each format's own library write a small Llama, and compares safetune's reading with its own.

    pip install auto-round && pip install --no-deps autoawq
    python benchmarks/releases.py FOLDER

AutoRound writes GPTQ and AWQ. Its own layer reads GPTQ back, and AutoAWQ's function reads AWQ.
compressed-tensors writes and reads its formats. What a library reads must equal safetune's values
bit for bit, in the library's dtype. The release and a dense twin then train on three ranks.
"""

import importlib.util
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import torch
import transformers as hf
from models import LLAMA, byte_tokenizer, token_rows, write_rows
from safetensors.torch import load_file, save_file
from support import forks, jobs, releases

from safetune.model.base import open_base
from safetune.model.weights.formats.protocol import QuantizedTensor
from safetune.model.weights.sources import open_weights
from safetune.recipe.schema import ModelSection

BY_AUTO_ROUND = {
    "GPTQ, 4 bits": ("auto_gptq", {"bits": 4, "group_size": 32, "sym": True}),
    "GPTQ, 4 bits, asymmetric": ("auto_gptq", {"bits": 4, "group_size": 32, "sym": False}),
    "GPTQ, 8 bits, no groups": ("auto_gptq", {"bits": 8, "group_size": -1, "sym": True}),
    "AWQ": ("auto_awq", {"bits": 4, "group_size": 32, "sym": False}),
}
PRESETS = ["W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16"]  # of compressed-tensors


def write_with_auto_round(folder: Path) -> None:
    """Run this in a process of its own, since importing AutoRound changes transformers."""
    from auto_round import AutoRound

    for name, (layout, settings) in BY_AUTO_ROUND.items():
        quantizer = AutoRound(str(folder / "dense"), iters=0, disable_opt_rtn=True, **settings)
        quantizer.quantize_and_save(str(folder / "saved"), format=layout)
        next((folder / "saved").rglob("config.json")).parent.rename(folder / name)
        shutil.rmtree(folder / "saved", ignore_errors=True)

        tensors = load_file(folder / name / "model.safetensors")
        read = read_awq if layout == "auto_awq" else read_gptq
        paths = [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]
        for dtype in torch.float16, torch.float32:
            weights = {}
            for path in paths:
                parts = [tensors[f"{path}.{suffix}"] for suffix in ("qweight", "qzeros", "scales")]
                weights[f"{path}.weight"] = read(*parts[:2], parts[2].to(dtype), settings)
            save_file(weights, folder / f"{name}.{dtype}")


def read_gptq(qweight, qzeros, scales, settings: dict) -> torch.Tensor:
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    bits = settings["bits"]
    in_features = len(qweight) * 32 // bits
    layer = QuantLinear(bits, settings["group_size"], in_features, qweight.shape[1], bias=False)
    layer.qweight = qweight
    layer.qzeros = qzeros
    layer.scales = scales
    return layer(torch.eye(in_features, dtype=scales.dtype)).T.contiguous()


def read_awq(qweight, qzeros, scales, settings: dict) -> torch.Tensor:
    # The package itself cannot be imported beside transformers 5.
    package = Path(importlib.util.find_spec("awq").origin).parent
    dequantize = runpy.run_path(str(package / "utils/packing_utils.py"))["dequantize_gemm"]
    return dequantize(qweight, qzeros, scales, 4, settings["group_size"]).T.contiguous()


def write_with_compressed_tensors(folder: Path, preset: str) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = hf.AutoModelForCausalLM.from_pretrained(folder / "dense", dtype=torch.bfloat16)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config, show_progress=False)
    layers = {}
    for path, module in model.named_modules():
        if hasattr(module, "quantization_scheme"):
            layers[f"{path}.weight"] = module
            found = releases.scales_for(module.weight.data, module.quantization_scheme.weights)
            for name, values in found.items():
                getattr(module, name).data.copy_(values)
    compressor = ModelCompressor.from_pretrained_model(model)
    exact = {}
    for key, module in layers.items():
        _, values = releases.compress(module.weight.data, module.quantization_scheme)
        exact[key] = values.contiguous()
    save_file(exact, folder / f"{preset}.{torch.float32}")

    compressor.compress_model(model)
    model.save_pretrained(folder / preset)
    compressor.update_config(folder / preset)
    byte_tokenizer().save_pretrained(folder / preset)
    compressor.decompress_model(model)
    as_read = {key: module.weight.data.contiguous() for key, module in layers.items()}
    save_file(as_read, folder / f"{preset}.{torch.bfloat16}")


def count_differences(folder: Path, name: str, dtype: torch.dtype) -> int:
    """Return how many values safetune reads differently from the library, in `dtype`."""
    base = open_base(ModelSection(path=str(folder / name), dtype="fp32"))
    tensors = open_weights(base.section, base.skeleton()).tensors
    expected = load_file(folder / f"{name}.{dtype}")
    quantized = {key for key, stored in tensors.items() if isinstance(stored, QuantizedTensor)}
    assert quantized == expected.keys()
    return sum(
        int((tensors[key].dense_for_merge(dtype) != expected[key]).sum()) for key in expected
    )


def write_twin(folder: Path, name: str) -> Path:
    twin = shutil.copytree(folder / "dense", folder / f"{name} twin")
    tensors = load_file(twin / "model.safetensors") | load_file(folder / f"{name}.{torch.float32}")
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    return twin


def largest_error(run: Path, twin_run: Path, key: str) -> float:
    pairs = zip(jobs.metrics(run), jobs.metrics(twin_run), strict=True)
    return max(abs(line[key] / twin_line[key] - 1) for line, twin_line in pairs)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    config = hf.LlamaConfig(**LLAMA | {"hidden_size": 128, "intermediate_size": 256})
    hf.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "dense")
    byte_tokenizer().save_pretrained(folder / "dense")
    subprocess.run([sys.executable, __file__, str(folder), "auto-round"], check=True)
    for preset in PRESETS:
        write_with_compressed_tensors(folder, preset)

    dtypes = dict.fromkeys(BY_AUTO_ROUND, torch.float16) | dict.fromkeys(PRESETS, torch.bfloat16)
    rows = write_rows(folder / "rows.jsonl", token_rows(10))
    small = {"train": {"steps": 3}, "memory": {"meter": False}}
    calls = {}
    for name in dtypes:
        for base in folder / name, write_twin(folder, name):
            calls[base] = jobs.train, jobs.write_recipe(f"{base} run.yaml", base, rows, **small)
    forks.stand_in_for_processes()
    jobs.on_ranks(3, folder, calls)

    for name, dtype in dtypes.items():
        runs = folder / f"{name} run", folder / f"{name} twin run"
        result = {
            "release": name,
            "differing values": count_differences(folder, name, dtype),
            "in fp32": count_differences(folder, name, torch.float32),
            "loss error": largest_error(*runs, "loss"),
            "gradient norm error": largest_error(*runs, "grad_norm"),
        }
        print(json.dumps(result))


if __name__ == "__main__":
    if sys.argv[2:] == ["auto-round"]:
        write_with_auto_round(Path(sys.argv[1]))
    else:
        main(Path(sys.argv[1]).resolve())
