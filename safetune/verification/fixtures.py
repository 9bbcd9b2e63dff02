"""The small job of the checks: two models, their first adapters and rows, all made on the spot."""

import json
import random
from pathlib import Path

import peft
import torch
from tokenizers import Tokenizer, models
from transformers import (
    MinistralConfig,
    MinistralForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

from safetune.data.sample import IGNORE
from safetune.recipe.schema import Recipe

TokenRow = dict[str, list[int]]  # `input_ids` and `labels`

VOCABULARY = 263  # odd, so that shards need padding
SPECIAL_TOKENS = 3  # the first ids, which no row holds
# Its heads are grouped and 32 wide, which a GPU's flash kernel takes.
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
}
MIXTURE = SMALL | {
    "num_experts": 9,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "vocab_size": 2003,
}
IDLE_EXPERT = 3
INITIALIZER_RANGE = 0.08
# A DeepSpeed config with which fp16 skips no step while it searches for its loss scale.
LOW_LOSS_SCALE = {"fp16": {"initial_scale_power": 8}}


def small_rows(count: int = 15) -> list[TokenRow]:
    """Return rows of random tokens and of unequal length, each with an unsupervised start."""
    generator = random.Random(0)
    rows = []
    for _ in range(count):
        length = generator.randint(6, 40)
        ids = [generator.randrange(SPECIAL_TOKENS, VOCABULARY) for _ in range(length)]
        prompt_length = generator.randint(1, length - 3)
        rows.append({"input_ids": ids, "labels": [IGNORE] * prompt_length + ids[prompt_length:]})
    return rows


def first_adapter(recipe: Recipe) -> Path:
    """Return the folder of the adapter from which training on the recipe's model starts."""
    return Path(f"{recipe.model.path}-adapter")


def on_the_mixture(small: Recipe) -> Recipe:
    """Return the small job's recipe with the mixture of experts as its model."""
    return small.changed({"model.path": f"{small.model.path}-mixture"})


def write_small_job(recipe: Recipe) -> None:
    """Write the models, the adapters and the rows where the small job's recipe names them."""
    torch.manual_seed(0)
    _write_model(_dense_model(), recipe)
    _write_model(_mixture(), on_the_mixture(recipe))
    lines = [f"{json.dumps(row)}\n" for row in small_rows()]
    Path(str(recipe.data.train)).write_text("".join(lines))


def _dense_model() -> PreTrainedModel:
    config = MinistralConfig(
        **SMALL, head_dim=32, sliding_window=64, initializer_range=INITIALIZER_RANGE
    )
    return MinistralForCausalLM(config)


@torch.no_grad()
def _mixture() -> PreTrainedModel:
    """Return a mixture in which rounding cannot tip a router's choice, and one expert idles.

    The first channels of the hidden state, one for each expert, hold a token's ranking of the
    experts. Only the embedding writes these router channels, and the routers read only them.
    """
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**MIXTURE, initializer_range=INITIALIZER_RANGE))
    experts = model.config.num_experts
    embedding = model.get_input_embeddings().weight
    vocabulary, width = embedding.shape

    preferences = torch.rand(vocabulary, experts)
    preferences[:, IDLE_EXPERT] = -1
    rankings = preferences.argsort().argsort()
    embedding[:, :experts] = 0.5 * rankings
    for block in model.model.layers:
        block.mlp.gate.weight.copy_(0.25 * torch.eye(experts, width))
        block.self_attn.o_proj.weight[:experts] = 0
        block.mlp.experts.down_proj[:, :experts] = 0
    return model


def _write_model(model: PreTrainedModel, recipe: Recipe) -> None:
    """Write a model with its tokenizer and its first adapter."""
    router_channels = getattr(model.config, "num_experts", 0)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms, which would all be ones
            others = parameter.data[router_channels:]
            others += 0.1 * torch.randn_like(others)
        parameter.data = parameter.data.bfloat16().half().float()  # exact in every precision
    model.save_pretrained(recipe.model.path)

    vocabulary = {f"w{index}": index for index in range(VOCABULARY)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.save_pretrained(recipe.model.path)

    adapted = peft.get_peft_model(model, _lora_config(has_experts=router_channels > 0))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:  # it starts away from zero, so that A learns at once
            parameter.data.normal_(std=0.03)
            parameter.data[:router_channels] = 0
    adapted.save_pretrained(str(first_adapter(recipe)))


def _lora_config(has_experts: bool) -> peft.LoraConfig:
    if not has_experts:
        return peft.LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    return peft.LoraConfig(
        r=4,
        lora_alpha=4,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
