"""The ways in which a job may spend memory on speed, as changes to its recipe."""

import math
from itertools import product

from safetune.execution.optimizations import Optimization
from safetune.execution.plan import ExecutionPlan
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.keys import KEYS
from safetune.recipe.schema import Changes, Recipe
from safetune.sizing.search import Search

WHOLE_WEIGHTS: Changes = {"zero.stage": 2}
WITHIN_NODE: Changes = {"zero.shard_within": "node"}
DEEP_PREFETCH: Changes = {"zero.prefetch": 2.0}
OFFLOADED_WEIGHTS: Changes = {"zero.offload_params": True}
OFFLOADED_OPTIMIZER: Changes = {"zero.offload_optimizer": True}
OFFLOADED_ACTIVATIONS: Changes = {"memory.offload_activations": True}
KEPT_ATTENTION: Changes = {"memory.keep_attention": True}
UNTILED: Changes = {"memory.tile_tokens": 0}

# A user who sets one of these wants sharded weights, since it would mean nothing without them.
SHARDING_KEYS = (
    "zero.stage",
    "zero.offload_params",
    "zero.shard_within",
    "zero.prefetch",
    "zero.reuse_distance",
    "zero.resident_adapters",
)
MOST_DOUBLINGS = 6  # of the micro-batch. By then its fixed costs are spread thin


def may_change(recipe: Recipe, key: str) -> bool:
    """Return whether the planner may choose this key's value in order to gain speed.

    An unset budget keeps every key that the recipe sets. A budget that the user gave keeps those
    that differ from their defaults, so that it also works on a recipe that spells out every key.
    """
    if recipe.memory.budget is None:
        return not recipe.is_set(key)
    return recipe.value(key) == KEYS[key].default


def may_have_plain_blocks(search: Search) -> bool:
    """Return whether the planner may take the checkpoints off some blocks."""
    recipe = search.recipe
    execution = search.job.execution
    if not execution.uses(Optimization.CHECKPOINTING):
        return False
    if execution.batching.context_parallel_size > 1:
        return False
    # These ask for something that only a checkpointed block does.
    memory = recipe.memory
    if memory.offload_activations or memory.keep_attention or memory.tile_tokens:
        return False
    keys = ("memory.checkpointing", "memory.plain_blocks", "memory.attention_tile_tokens")
    return all(may_change(recipe, key) for key in keys)


def may_untile(search: Search) -> bool:
    """Return whether the planner may turn tiling off. Rows that need token tiles keep it."""
    execution = search.job.execution
    if not execution.uses(Optimization.MLP_TILES):
        return False
    if execution.batching.context_parallel_size > 1:
        return False
    token_tile = execution.batching.token_tile
    if token_tile and search.estimator.length > token_tile:
        return False
    keys = ("memory.tile_tokens", "memory.attention_tile_tokens", "memory.dequantize_once")
    return all(may_change(search.recipe, key) for key in keys)


def may_offload_weights(search: Search) -> bool:
    """Return whether an unset budget may move frozen weights to the host, to use their room."""
    recipe = search.recipe
    if recipe.memory.budget is not None or recipe.adapter.method == "none":
        return False
    if recipe.objective.samples_answers:  # they would be copied again for each token
        return False
    return recipe.zero.stage == 3 and may_change(recipe, "zero.offload_params")


def variants(search: Search, anchor: Changes, is_short_of_room: bool) -> list[Changes]:
    """Return every combination of the planner's choices, other than the number of plain blocks.

    The first changes nothing, and no two run alike. `anchor` is empty or `UNTILED`. Choices that
    only pay by the room that they leave are made only if the job `is_short_of_room`.
    """
    tilings = [anchor]
    # Tiles change much more in a layer of experts than the cost model knows.
    if anchor and not search.job.model_facts.verdict.has_experts:
        tilings.append({})
    optimizers: list[Changes] = [{}]
    if is_short_of_room and _may_offload_optimizer(search):
        optimizers.append(OFFLOADED_OPTIMIZER)
    sizes = [{}, *micro_batch_sizes(search, smaller_too=is_short_of_room)]

    by_execution: dict[ExecutionPlan, Changes] = {search.job.execution: {}}
    for choices in product(_weights(search), optimizers, sizes, _activations(search), tilings):
        combination: Changes = {}
        for choice in choices:
            combination |= choice
        by_execution.setdefault(search.job.changed(combination).execution, combination)
    return list(by_execution.values())


def micro_batch_sizes(search: Search, smaller_too: bool) -> list[Changes]:
    """Return other sizes of the micro-batch, each twice or half the one before.

    The larger ones come first, up to the rank's whole share of a step. The smaller end at one row.
    """
    recipe = search.recipe
    batching = search.job.execution.batching
    if batching.rows or not may_change(recipe, "train.micro_batch_tokens"):
        return []

    row_tokens = search.estimator.length * batching.sequences
    groups = search.target.ranks // batching.context_parallel_size
    most_rows = math.ceil(recipe.samples_per_step / groups)
    default_rows = min(max((batching.row_tile or batching.tokens) // row_tokens, 1), most_rows)
    most_rows = min(most_rows, default_rows * 2**MOST_DOUBLINGS)

    row_counts = []
    rows = default_rows
    while rows < most_rows:
        rows = min(2 * rows, most_rows)
        row_counts.append(rows)
    rows = default_rows
    while smaller_too and rows > 1:
        rows = math.ceil(rows / 2)
        row_counts.append(rows)
    return [{"train.micro_batch_tokens": rows * row_tokens} for rows in row_counts]


def _weights(search: Search) -> list[Changes]:
    """Return the places where the weights may be, and how far ahead they may be gathered."""
    recipe = search.recipe
    target = search.target
    layout = search.job.execution.layout
    if not layout.gathers_weights or passed_on(recipe).get("zero_optimization"):
        return [{}]

    choices: list[Changes] = [{}]
    has_frozen_weights = recipe.adapter.method != "none"
    spans_nodes = target.ranks > target.per_node and target.ranks % target.per_node == 0
    if spans_nodes and has_frozen_weights and may_change(recipe, "zero.shard_within"):
        choices.append(WITHIN_NODE)
    if target.gpu and may_change(recipe, "zero.prefetch"):  # a CPU overlaps nothing
        choices += [choice | DEEP_PREFETCH for choice in choices]
    if all(may_change(recipe, key) for key in SHARDING_KEYS):
        choices.append(WHOLE_WEIGHTS)
    return choices


def _may_offload_optimizer(search: Search) -> bool:
    """Only an adapter's is tried. A whole model's gradients would cross the link in every pass."""
    recipe = search.recipe
    if not search.target.gpu or recipe.adapter.method == "none" or recipe.zero.stage == 0:
        return False
    return may_change(recipe, "zero.offload_optimizer")


def _activations(search: Search) -> list[Changes]:
    """Return what checkpointed blocks may keep for backward, and where."""
    recipe = search.recipe
    choices: list[Changes] = [{}]
    if not search.job.execution.uses(Optimization.CHECKPOINTING):
        return choices
    # On a CPU the host is the device, so offloading would free nothing.
    may_offload = search.target.gpu and may_change(recipe, "memory.offload_activations")
    if may_offload and not recipe.memory.plain_blocks:
        choices.append(OFFLOADED_ACTIVATIONS)
    can_keep_attention = search.job.changed(KEPT_ATTENTION).execution.activations.keep_attention
    if can_keep_attention and may_change(recipe, "memory.keep_attention"):
        choices += [choice | KEPT_ATTENTION for choice in choices]
    return choices
