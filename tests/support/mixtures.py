"""Tiny mixtures of experts in the formats that they are released in, and plain references."""

import json
import math

import peft
import torch
import transformers as hf
from models import LLAMA, byte_tokenizer
from safetensors.torch import load_file, save_file

from support import plain

# Neither 2 nor 3 ranks divide the experts, and with 11 they are dequantized two at a time.
SIZES = LLAMA | {"hidden_size": 64, "intermediate_size": 32, "num_experts_per_tok": 2}
QWEN = SIZES | {"moe_intermediate_size": 32, "num_experts": 11}
CONFIGS = {
    "mixtral": lambda: hf.MixtralConfig(
        **SIZES | {"intermediate_size": 35, "hidden_size": 40}, num_local_experts=5
    ),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**QWEN, norm_topk_prob=True),
    "qwen2_moe": lambda: hf.Qwen2MoeConfig(**QWEN, shared_expert_intermediate_size=48),
    "gpt_oss": lambda: hf.GptOssConfig(
        **SIZES, num_local_experts=11, head_dim=16, sliding_window=7
    ),
}


def write_mixture(family, folder, **options):
    """Write a tiny mixture that routes low tokens to its first experts and high ones to its last.

    Ranks that are given `rows_apart` then use different experts.
    """
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[family]())
    for name, parameter in model.named_parameters():
        if "bias" in name or parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif name.endswith(("mlp.gate.weight", "router.weight")):
            parameter.data[:, 0] = torch.linspace(-0.6, 0.6, len(parameter))
    model.get_input_embeddings().weight.data[:, 0] = torch.linspace(-3, 3, model.config.vocab_size)
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def rows_apart(rows):
    """Return the rows with the even ones moved to low tokens, and the odd ones to high tokens."""
    moved = []
    for index, row in enumerate(rows):
        lowest = 203 if index % 2 else 3
        moved.append({key: _moved(tokens, lowest) for key, tokens in row.items()})
    return moved


def _moved(tokens, lowest):
    return [token if token < 0 else lowest + token % 40 for token in tokens]


def _rewrite(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def in_mxfp4(folder):
    """Replace the folder's experts by random ones in MXFP4."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        tensors[f"{name}_scales"] = torch.randint(
            120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8
        )
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return _rewrite(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def in_fp8(folder, block=(8, 16)):
    """Rewrite the folder's projections in FP8, with a random scale for each block."""
    tensors = load_file(folder / "model.safetensors")
    block_rows, block_columns = block
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
        *experts, rows, columns = tensors[name].shape
        grid = math.ceil(rows / block_rows), math.ceil(columns / block_columns)
        scales = 0.002 + 0.004 * torch.rand(*experts, *grid)
        by_element = scales.repeat_interleave(block_rows, -2).repeat_interleave(block_columns, -1)
        tensors[name] = (tensors[name] / by_element[..., :rows, :columns]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return _rewrite(folder, tensors, settings)


def reference(folder, model=None):
    """Load the model with transformers' own loop over experts.

    `model` is that section of a recipe. The weights are rounded as it would quantize them.
    """
    model = model or {}
    config = hf.AutoConfig.from_pretrained(folder)
    stored_as = getattr(config, "quantization_config", {}).get("quant_method")
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    if stored_as:
        config_class = {"fp8": hf.FineGrainedFP8Config, "mxfp4": hf.Mxfp4Config}[stored_as]
        options["quantization_config"] = config_class(dequantize=True)
    base = hf.AutoModelForCausalLM.from_pretrained(folder, **options).float()

    quant_type = model.get("quantize")
    if not quant_type:
        return base
    double_quant = model.get("double_quant", True)
    linear = [module for module in base.model.modules() if isinstance(module, torch.nn.Linear)]
    plain.round_to_four_bits(linear, quant_type, double_quant)
    if model.get("quantize_experts", True) and stored_as != "mxfp4":
        for parameter in base.parameters():
            if parameter.dim() == 3:  # a stack of experts
                parameter.data = plain.in_four_bits(parameter.data, quant_type, double_quant)
    return base


def like_the_run(base, adapter):
    """Return `base` with a new adapter that has the settings of the one in this folder."""
    config = peft.PeftConfig.from_pretrained(adapter)
    config.inference_mode = False
    return plain.adapted(base, config)
