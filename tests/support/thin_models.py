"""Models with the architecture of a shipped recipe's, but 256 wide.

They are quick to run, yet large enough for a plan to be judged.
"""

import json
from pathlib import Path

import torch
import transformers as hf
from models import byte_tokenizer

from safetune.recipe.load import load_recipe
from support import mixtures, seeing

WIDTH = 256
HEADS = 8
BLOCKS = 3
VOCABULARY = 2003
SIZES = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "out_hidden_size"], WIDTH),
    **dict.fromkeys(["intermediate_size", "d_ff"], 704),
    **dict.fromkeys(["num_attention_heads", "n_head", "num_heads"], HEADS),
    **dict.fromkeys(
        ["num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers", "depth"], BLOCKS
    ),
    **dict.fromkeys(["head_dim", "d_kv"], WIDTH // HEADS),
    **dict.fromkeys(["num_experts", "num_local_experts"], 8),
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "sliding_window": 48,
    "vocab_size": VOCABULARY,
    "mrope_section": [4, 6, 6],
    "image_size": 56,
}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
GPT2 = {"n_embd": WIDTH, "n_layer": BLOCKS, "n_head": HEADS, "vocab_size": VOCABULARY}
DEEPSEEK = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
VIT = {
    "hidden_size": WIDTH,
    "intermediate_size": 704,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": HEADS,
}


def _thin(shape):
    thin = {}
    for key, value in shape.items():
        if isinstance(value, dict):
            thin[key] = _thin(value)
        else:
            thin[key] = SIZES.get(key, value)
    if "num_key_value_heads" in shape:
        is_grouped = shape["num_key_value_heads"] < shape["num_attention_heads"]
        thin["num_key_value_heads"] = 2 if is_grouped else HEADS
    return thin


def thin_shape(recipe_name):
    """Return the thin `model.shape`. Recipes that differ only in size give the same one."""
    shape = _thin(load_recipe(recipe_name).model.shape)
    del shape["of"]
    if shape["model_type"] == "gpt2":
        shape |= GPT2
    if shape["model_type"] == "gemma3":
        shape["text_config"]["layer_types"] = [
            "sliding_attention",
            "full_attention",
            "sliding_attention",
        ]
        shape["mm_tokens_per_image"] = 4
    if shape["model_type"] == "deepseek_v3":
        shape |= DEEPSEEK
    if shape["model_type"] == "qwen2_5_vl":
        shape["vision_config"]["fullatt_block_indexes"] = [1]
    if shape["model_type"] == "vision-encoder-decoder":
        shape["encoder"] |= VIT | {"image_size": 64}
        shape["decoder"] |= GPT2 | TOKENS
        shape |= {"decoder_start_token_id": 1, "pad_token_id": 2}
    return shape


def write_thin_model(shape, folder):
    """Write a model of this shape with random weights, and return its folder."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    shape = json.loads(json.dumps(shape))  # a deep copy
    is_mxfp4 = shape.pop("quantization_config", None)
    family = shape.pop("model_type")
    config = hf.AutoConfig.for_model(family, **shape)
    config.get_text_config(decoder=True).update(TOKENS)
    torch.manual_seed(0)
    if family in ("gemma3", "qwen2_5_vl"):
        seeing.write_processor(config, folder)
        model = hf.AutoModelForImageTextToText.from_config(config)
    elif family == "vision-encoder-decoder":
        processor = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": 64, "width": 64},
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        byte_tokenizer().save_pretrained(folder)
        model = hf.VisionEncoderDecoderModel(config)
    else:
        byte_tokenizer(closes=family == "t5").save_pretrained(folder)
        auto_class = hf.AutoModelForSeq2SeqLM if family == "t5" else hf.AutoModelForCausalLM
        model = auto_class.from_config(config)
    model.save_pretrained(folder)
    if is_mxfp4:
        mixtures.in_mxfp4(folder)
    return str(folder)
