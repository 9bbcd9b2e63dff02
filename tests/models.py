"""Tiny checkpoints of real families, and rows for them.

Their sizes are odd, so that shards need padding on 2 and 3 ranks.
"""

import json
import random
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCABULARY = 263
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = TOKENS | {
    "hidden_size": 40,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
GPT2 = TOKENS | {
    "n_embd": 35,
    "n_layer": 2,
    "n_head": 5,
    "n_positions": 127,
    "initializer_range": 0.1,
}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
VIT = {"hidden_size": 28, "intermediate_size": 47, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": 16, "patch_size": 8}
T5 = TOKENS | {
    "d_model": 40,
    "d_ff": 67,
    "d_kv": 10,
    "num_heads": 4,
    "num_layers": 2,
    "dropout_rate": 0.0,
}
T5 |= {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**LLAMA),
    "gpt2": lambda: hf.GPT2Config(**GPT2),
    "gpt2 with dropout": lambda: hf.GPT2Config(
        **GPT2 | dict.fromkeys(["resid_pdrop", "attn_pdrop"], 0.2)
    ),
    "qwen2": lambda: hf.Qwen2Config(**LLAMA, tie_word_embeddings=True),
    "qwen3": lambda: hf.Qwen3Config(**LLAMA, head_dim=16),
    "gemma2": lambda: hf.Gemma2Config(
        **LLAMA, head_dim=10, final_logit_softcapping=1.5, sliding_window=9
    ),
    "mistral": lambda: hf.MistralConfig(**LLAMA, sliding_window=7),
    "mixtral": lambda: hf.MixtralConfig(**LLAMA | {"intermediate_size": 68}, num_local_experts=3),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(
        **LLAMA, moe_intermediate_size=12, num_experts=3, num_experts_per_tok=2
    ),
    "gpt_oss": lambda: hf.GptOssConfig(
        **LLAMA | {"intermediate_size": 12}, head_dim=10, num_local_experts=5
    ),
    "granite": lambda: hf.GraniteConfig(**LLAMA, logits_scaling=3.0, residual_multiplier=0.5),
    "neox": lambda: hf.GPTNeoXConfig(
        **LLAMA, rope_parameters={"partial_rotary_factor": 0.4, "rope_type": "default"}
    ),
    "bloom": lambda: hf.BloomConfig(**TOKENS, hidden_size=40, n_layer=2, n_head=4),
    "opt": lambda: hf.OPTConfig(**LLAMA, ffn_dim=67, word_embed_proj_dim=40, dropout=0.0),
    "wide vocabulary": lambda: hf.Qwen2Config(
        **LLAMA
        | {
            "hidden_size": 128,
            "intermediate_size": 512,
            "num_hidden_layers": 20,
            "vocab_size": 8000,
        },
        tie_word_embeddings=True,
    ),
    "deep": lambda: hf.LlamaConfig(
        **LLAMA | {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6}
    ),
}
BERT = LLAMA | {"pad_token_id": 0, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {"bert": lambda: hf.BertConfig(**BERT), "roberta": lambda: hf.RobertaConfig(**BERT)}


def byte_tokenizer(closes=False):
    """Return a tokenizer with a token for each byte. If it `closes`, it ends texts as T5's does."""
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if closes:
        core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def _random_model(family):
    if family == "vit":
        return hf.ViTModel(hf.ViTConfig(**VIT))
    if family in ENCODERS:
        return hf.AutoModelForMaskedLM.from_config(ENCODERS[family]())  # which has no pooler
    if family == "t5":
        model = hf.T5ForConditionalGeneration(hf.T5Config(**T5, tie_word_embeddings=False))
        # Flan-T5 has a head of its own.
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn(VOCABULARY, T5["d_model"]))
        return model
    if family == "captioner":
        config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            hf.ViTConfig(**VIT), hf.GPT2Config(**GPT2)
        )
        config.decoder_start_token_id = 1
        config.pad_token_id = 2
        return hf.VisionEncoderDecoderModel(config)
    return hf.AutoModelForCausalLM.from_config(CONFIGS[family]())


def write_model(family, folder, **options):
    """Write a model with its tokenizer, and return the folder. The options go to its saving."""
    torch.manual_seed(0)
    model = _random_model(family)
    for parameter in model.parameters():
        # Biases and norms start constant, which would hide a misplaced slice.
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    tokenizer = byte_tokenizer(closes=family == "t5")
    tokenizer.pad_token = "<unk>" if family in ENCODERS else None
    tokenizer.save_pretrained(folder)
    if family in ("vit", "captioner"):
        processor = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": 16, "width": 16},
        }
        Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


def token_rows(count=14, longest=33, seed=0):
    """Return rows of token ids of unequal length, each with an unsupervised start."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [draw.randrange(3, 250) for _ in range(draw.randint(5, longest))]
        hidden = draw.randint(1, len(ids) - 2)
        rows.append({"input_ids": ids, "labels": [-100] * hidden + ids[hidden:]})
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
