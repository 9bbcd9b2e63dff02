"""The buckets and the padding of one layer of experts on a GPU without a grouped kernel.

The routers are drawn at random. `spread` is the standard deviation of the logarithm of an expert's
popularity, so with 0 all are equally liked.

python benchmarks/experts.py [--tokens 2048]
"""

import argparse
from types import SimpleNamespace

import torch

from safetune.model.experts.buckets import bucket_limits, fill_buckets
from safetune.model.experts.forward import RoutedExperts
from safetune.model.experts.stacks import Stack
from safetune.recipe.load import load_recipe

RECIPES = "mixtral_qlora", "qwen3_30b_a3b_qlora", "qwen3_235b_qlora", "gpt_oss_20b_lora"
SPREADS = 0, 1, 2
DRAWS = 20


def layer_of(shape):
    """Return a frozen layer of experts that has this model's sizes, and no weights."""
    count = shape.get("num_experts") or shape["num_local_experts"]
    inner = shape.get("moe_intermediate_size") or shape["intermediate_size"]
    hidden = shape["hidden_size"]
    module = SimpleNamespace(weight=torch.empty(0), is_transposed=False)
    up = Stack(module, "weight", (count, 2 * inner, hidden), torch.bfloat16)
    down = Stack(module, "weight", (count, hidden, inner), torch.bfloat16)
    return RoutedExperts(module, up, down, recompute=None, tile_tokens=None, buffer_bytes=None)


def buckets_of(layer, tokens, top_k, spread):
    count = layer.up.expert_count
    popularity = (spread * torch.randn(count)).exp()
    chosen = popularity.expand(tokens, -1).multinomial(top_k)
    limits = bucket_limits(
        chosen.numel(), count, layer.tile_rows(chosen), layer.experts_in_buffer, decoding=False
    )
    return fill_buckets(chosen.view(-1).bincount(minlength=count).tolist(), limits)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=2048)
tokens = parser.parse_args().tokens
torch.manual_seed(0)
for name in RECIPES:
    shape = load_recipe(name).model.shape
    top_k = shape["num_experts_per_tok"]
    for spread in SPREADS:
        draws = [buckets_of(layer_of(shape), tokens, top_k, spread) for _ in range(DRAWS)]
        rows = sum(bucket.rows for buckets in draws for bucket in buckets) / DRAWS
        padding = rows / (tokens * top_k) - 1
        print(f"{name}, spread {spread}: {max(map(len, draws))} buckets, {padding:.0%} padding")
