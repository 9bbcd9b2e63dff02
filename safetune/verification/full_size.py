"""The job on which memory and speed are measured.

It has Llama 3 8B's shape, with as many of its blocks as the GPU holds.
"""

from dataclasses import dataclass

from safetune.cluster.device import computes_on_a_gpu
from safetune.cluster.gpus import Target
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
# The job where a CPU does the arithmetic, as it does for a simulated GPU too.
SMALL_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_hidden_layers": 6,
    "vocab_size": 2000,
}
SMALL_TOKENS = 256

# These rough sizes only choose the number of blocks. The plan then says whether those fit.
EMBEDDING_AND_HEAD_MIB = 2004
BLOCK_MIB = {"none": 416, "nf4": 108}  # by `model.quantize`
BESIDE_EACH_BLOCK_MIB = 40  # its adapters with their optimizer state, and its checkpointed input
WORKING_SET_MIB = 1500
PLAIN_PEFT_WORKING_SET_MIB = 4500  # mostly the whole logits in fp32, and their gradients

_plans: dict[str, Plan] = {}  # by recipe. Memory and speed are often measured on the same job


@dataclass(frozen=True)
class FullSizeJob:
    """A job that fits the ranks, with its plan."""

    recipe: Recipe  # with the settings that the plan chose
    plan: Plan
    name: str  # for a check's summary


def full_size_job(
    small: Recipe, ranks: Ranks, quantize: str, beside_plain_peft: bool
) -> FullSizeJob | None:
    """Return the job at the default settings, with one full row for each rank.

    With `beside_plain_peft`, it is small enough for plain PEFT too. Returns None if too little of
    the device is free.
    """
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
        "memory": {"preflight": False},  # with no other key, so that the budget is the default
        "zero.config": LOW_LOSS_SCALE,
    }
    recipe = small.changed(changes)
    plan = _plan_once(recipe, target, ranks)
    if not plan["fits"]:
        return None
    return FullSizeJob(recipe.changed(plan["chosen"]), plan, name)


def blocks_that_fit(target: Target, quantize: str, beside_plain_peft: bool) -> int:
    """Return roughly how many of Llama 3 8B's blocks a rank of `target` can train."""
    if beside_plain_peft:  # it shards nothing and needs more memory, so it decides
        shards = 1
        working_set_mib = PLAIN_PEFT_WORKING_SET_MIB
    else:
        shards = target.ranks
        working_set_mib = WORKING_SET_MIB
    room_mib = target.tensor_room_mib(target.capacity_mib)
    room_for_blocks_mib = room_mib - working_set_mib - EMBEDDING_AND_HEAD_MIB / shards
    block_mib = BLOCK_MIB[quantize] / shards + BESIDE_EACH_BLOCK_MIB
    return min(int(room_for_blocks_mib / block_mib), LLAMA_3_8B["num_hidden_layers"])


def _plan_once(recipe: Recipe, target: Target, ranks: Ranks) -> Plan:
    key = recipe.model_dump_json()
    if key not in _plans:
        _plans[key] = ranks.first_only(lambda: plan_in_child(recipe, target))
    return _plans[key]
