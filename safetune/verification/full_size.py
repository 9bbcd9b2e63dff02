"""The job on which memory and speed are measured: Llama 3 8B's shape, with as many of its blocks as the card holds."""

from dataclasses import dataclass

from safetune.cluster.cards import Target
from safetune.cluster.device import computes_on_a_gpu
from safetune.cluster.ranks import Ranks, target_of
from safetune.recipe.schema import Changes, Recipe
from safetune.sizing.child import plan_in_child
from safetune.sizing.records import Plan
from safetune.verification.fixtures import LOW_LOSS_SCALE

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128_256,
}
TOKENS = 2048
LEAST_BLOCKS = 2
# Where a CPU does the arithmetic, as it does for a simulated card too.
SMALL_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_hidden_layers": 6,
    "vocab_size": 2000,
}
SMALL_TOKENS = 256

# Rough sizes in MiB, which only choose the number of blocks. The plan then says whether those fit.
EMBEDDING_AND_HEAD = 2004
BLOCK = {"none": 416, "nf4": 108}
BESIDE_EACH_BLOCK = 40  # its adapters with their optimizer state, and its checkpointed input
WORKING_SET = 1500
PLAIN_PEFT_WORKING_SET = 4500  # mostly the whole logits in fp32, and their gradients

_plans: dict[str, Plan] = {}  # by recipe. Memory and speed are often measured on the same job


@dataclass(frozen=True)
class FullSizeJob:
    recipe: Recipe
    plan: Plan
    name: str


def full_size_job(
    small: Recipe, ranks: Ranks, quantize: str, beside_plain_peft: bool
) -> FullSizeJob | None:
    """At the defaults, with one full row for each rank. None if too little of the card is free."""
    target = target_of(ranks)
    if computes_on_a_gpu(ranks.device):
        blocks = blocks_that_fit(target, quantize, beside_plain_peft)
        if blocks < LEAST_BLOCKS:
            return None
        shape = LLAMA_3_8B | {"num_hidden_layers": blocks}
        tokens = TOKENS
        name = f"Llama 3 8B's shape, {blocks} of 32 blocks"
    else:
        shape = SMALL_LLAMA
        tokens = SMALL_TOKENS
        name = "a small Llama"

    changes: Changes = {
        "model": {
            "path": "full-size",
            "shape": {"model_type": "llama", **shape},
            "quantize": quantize,
        },
        "data.max_length": tokens,
        "train.global_batch": ranks.size,
        "train.micro_batch": "auto",
        "memory.tile_tokens": None,
        "zero.config": LOW_LOSS_SCALE,
    }
    recipe = small.changed(changes)
    key = recipe.model_dump_json()
    if key not in _plans:
        _plans[key] = ranks.first_only(lambda: plan_in_child(recipe, target))
    plan = _plans[key]
    if not plan["fits"]:
        return None
    return FullSizeJob(recipe.changed(plan["chosen"]), plan, name)


def blocks_that_fit(target: Target, quantize: str, beside_plain_peft: bool) -> int:
    """Of Llama 3 8B's. Plain PEFT shards nothing and needs the more, so where it runs too it decides."""
    shards = 1 if beside_plain_peft else target.ranks
    working_set = PLAIN_PEFT_WORKING_SET if beside_plain_peft else WORKING_SET
    for_blocks = (
        target.tensor_room_mib(target.capacity_mib) - working_set - EMBEDDING_AND_HEAD / shards
    )
    each = BLOCK[quantize] / shards + BESIDE_EACH_BLOCK
    return min(int(for_blocks / each), LLAMA_3_8B["num_hidden_layers"])
