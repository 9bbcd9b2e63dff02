"""Tiny mixtures of experts, in the layouts and formats that they are released in, and plain references for them."""

import json

import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from support import plain
from support.models import LLAMA, byte_tokenizer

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
    """Low tokens go to the first experts and high ones to the last, so that ranks with unlike rows route apart."""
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
    """Each row keeps to the low tokens or to the high ones."""
    moved = [
        {t: t if t < 0 else 3 + t % 40 + 200 * (at % 2) for t in (*row["input_ids"], -100)}
        for at, row in enumerate(rows)
    ]
    return [
        {key: [to[t] for t in row[key]] for key in row} for row, to in zip(rows, moved, strict=True)
    ]


def _rewrite(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def in_mxfp4(folder):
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
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
        *experts, rows, columns = tensors[name].shape
        scales = 0.002 + 0.004 * torch.rand(*experts, -(-rows // block[0]), -(-columns // block[1]))
        each = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[
            ..., :rows, :columns
        ]
        tensors[name], tensors[f"{name}_scale_inv"] = (
            (tensors[name] / each).to(torch.float8_e4m3fn),
            scales,
        )
    return _rewrite(
        folder,
        tensors,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block},
    )


def reference(folder, model=None):
    """Through transformers' own loop over experts. `model` is that section of a recipe."""
    model, options = model or {}, {"dtype": torch.float32, "experts_implementation": "eager"}
    method = getattr(hf.AutoConfig.from_pretrained(folder), "quantization_config", {}).get(
        "quant_method"
    )
    if method:
        options["quantization_config"] = {"fp8": hf.FineGrainedFP8Config, "mxfp4": hf.Mxfp4Config}[
            method
        ](dequantize=True)
    base = hf.AutoModelForCausalLM.from_pretrained(folder, **options).float()
    if kind := model.get("quantize"):
        import bitsandbytes.functional as bnb

        linear = [module for module in base.model.modules() if isinstance(module, torch.nn.Linear)]
        plain.round_to_four_bits(linear, kind, double := model.get("double_quant", True))
        for stack in (
            base.parameters() if model.get("quantize_experts", True) and method != "mxfp4" else ()
        ):
            if stack.dim() == 3:
                packed = bnb.quantize_4bit(
                    stack.data.view(1, -1), quant_type=kind, compress_statistics=double
                )
                stack.data = bnb.dequantize_4bit(*packed).view(stack.shape)
    return base


def like_the_run(base, adapter):
    config = peft.PeftConfig.from_pretrained(adapter)
    config.inference_mode = False
    return plain.adapted(base, config)
