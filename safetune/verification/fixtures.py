"""The models and rows that the checks make for themselves."""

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

from safetune.recipe.schema import Recipe

TokenRow = dict[str, list[int]]
VOCABULARY = 263  # odd, so that shards need padding
# Its heads are grouped and 32 wide, which a GPU's flash kernel takes.
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SMALL |= {"num_hidden_layers": 2, "vocab_size": VOCABULARY}
MIXTURE = {
    "num_experts": 9,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "vocab_size": 2003,
}
LOW_LOSS_SCALE = {
    "fp16": {"initial_scale_power": 8}
}  # so that fp16 skips no step while it searches for its scale


def small_rows(count: int = 15) -> list[TokenRow]:
    """Of unequal length, each with an unsupervised start."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        ids = [draw.randrange(3, VOCABULARY) for _ in range(draw.randint(6, 40))]
        prompt = draw.randint(1, len(ids) - 3)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def first_adapter(recipe: Recipe) -> Path:
    return Path(f"{recipe.model.path}-adapter")


def on_the_mixture(small: Recipe) -> Recipe:
    return small.changed({"model.path": f"{small.model.path}-mixture"})


def write_small_job(recipe: Recipe) -> None:
    """The models and the rows that the checks use."""
    torch.manual_seed(0)
    _write(
        MinistralForCausalLM(
            MinistralConfig(**SMALL, head_dim=32, sliding_window=64, initializer_range=0.08)
        ),
        recipe,
    )
    _write(_mixture(), on_the_mixture(recipe))
    Path(str(recipe.data.train)).write_text("".join(json.dumps(row) + "\n" for row in small_rows()))


@torch.no_grad()
def _mixture() -> PreTrainedModel:
    """Its routers read places that only the embedding writes, so that rounding tips no choice. One expert idles."""
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SMALL | MIXTURE, initializer_range=0.08))
    table, count = model.get_input_embeddings().weight, model.config.num_experts
    table[:, :count] = (
        torch.rand(len(table), count).index_fill(1, torch.tensor(3), -1).argsort().argsort() * 0.5
    )
    for block in model.model.layers:
        block.mlp.gate.weight.copy_(0.25 * torch.eye(count, table.shape[1]))
        block.self_attn.o_proj.weight[:count] = block.mlp.experts.down_proj[:, :count] = 0
    return model


def _write(model: PreTrainedModel, recipe: Recipe) -> None:
    """With an adapter whose B is not zero, so that A learns at once."""
    routed = getattr(model.config, "num_experts", 0)
    for parameter in model.parameters():  # values that every precision holds exactly
        if parameter.dim() == 1:
            parameter.data[routed:] += 0.1 * torch.randn_like(parameter[routed:])
        parameter.data = parameter.data.bfloat16().half().float()
    model.save_pretrained(recipe.model.path)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(
        recipe.model.path
    )

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    if routed:
        config.r, config.lora_alpha, config.target_modules = 4, 4, {"q_proj", "v_proj"}
        config.target_parameters = ["experts.gate_up_proj", "experts.down_proj"]
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.03)[:routed] = 0
    adapted.save_pretrained(str(first_adapter(recipe)))
