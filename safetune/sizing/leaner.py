"""The search for settings that take less memory, for a job that does not fit as it is."""

import math
from collections.abc import Iterator
from itertools import chain

from safetune.model.activations.mlp_tiles import MIN_TILE_TOKENS
from safetune.recipe.schema import Changes, Recipe
from safetune.resolve.execution import host_bytes_per_token, why_no_context_parallel
from safetune.sizing.records import MIB
from safetune.sizing.search import Search
from safetune.sizing.variants import may_change

LEAST_SAVING_MIB = 1
SHORTEST_SHARED_ROW = 4096  # tokens. Context parallelism is not tried on shorter rows
SMALL_MLP_TILE = 128  # tokens
SMALL_TOKEN_TILE = 1024
OFFLOADED_TEACHER_HEAD: Changes = {"memory.offload_teacher_head": True}
# The keys of savings that are small beside that of offloading the weights.
SMALL_SAVING_KEYS = (
    "memory.tile_tokens",
    "memory.dequantize_once",
    "zero.resident_adapters",
    "zero.offload_optimizer",
)


def settings_that_fit(search: Search) -> Changes:
    """Add savings, the cheapest in time first, until the job fits.

    Returns the changes to the recipe. If nothing fits, they are those of the leanest job.
    """
    changes: Changes = {}
    for saving in chain(_smaller_micro_batches(search), _other_savings(search)):
        if search.fits(changes):
            break
        if _is_leaner(search, changes | saving, changes):
            changes |= saving

    if changes.get("zero.offload_params"):
        # It saves so much that the small savings before it may only cost time.
        fewer = {key: value for key, value in changes.items() if key not in SMALL_SAVING_KEYS}
        if search.fits(fewer):
            return fewer
    return changes


def leaner_defaults(search: Search) -> Changes:
    """Return the fewest changes that make the job fit, among keys that the recipe leaves open.

    If even all of them are not enough, nothing is changed.
    """
    if search.fits({}, margin=1):
        return {}
    recipe = search.recipe
    candidates: list[Changes] = []
    if recipe.train.micro_batch == "auto":
        candidates += _smaller_micro_batches(search)
    if recipe.objective.needs_teacher_head and not recipe.offloads_teacher_head:
        candidates.append(OFFLOADED_TEACHER_HEAD)
    if recipe.zero.stage == 3:
        candidates.append({"zero.prefetch": 0.5})
    if recipe.memory.checkpointing:
        candidates.append({"memory.tile_tokens": MIN_TILE_TOKENS, "memory.dequantize_once": False})
    savings = [saving for saving in candidates if _may_make(recipe, saving)]

    leanest: Changes = {}
    for saving in savings:
        leanest |= saving
    if not savings or not search.fits(leanest, margin=1):
        return {}

    changes: Changes = {}
    for saving in savings:
        changes |= saving
        if search.fits(changes):
            break
    return changes


def context_parallel_settings(search: Search) -> Iterator[Changes]:
    """Yield changes that share each row among more and more ranks, if the job allows that."""
    if search.estimator.length < SHORTEST_SHARED_ROW:
        return
    if why_no_context_parallel(search.recipe, search.job.model_facts):
        return
    ranks = search.target.ranks
    current_size = search.job.execution.batching.context_parallel_size
    for size in range(current_size + 1, ranks + 1):
        if ranks % size == 0:
            yield {
                "zero.sequence_parallel": size,
                "memory.checkpointing": True,
                "memory.plain_blocks": 0,
            }


def _may_make(recipe: Recipe, changes: Changes) -> bool:
    # The host's budget is a limit, which a smaller one keeps.
    return all(may_change(recipe, key) for key in changes if key != "memory.host_budget")


def _is_leaner(search: Search, changes: Changes, than: Changes) -> bool:
    # A smaller micro-batch is taken even if it saves nothing yet, as the peak may lie elsewhere.
    if search.micro_batch_tokens(changes) < search.micro_batch_tokens(than):
        return True
    return search.peak_mib(changes) < search.peak_mib(than) - LEAST_SAVING_MIB


def _smaller_micro_batches(search: Search) -> Iterator[Changes]:
    """Yield changes that halve the micro-batch down to one row, and then to one side of a pair."""
    recipe = search.recipe
    sequences = search.job.execution.batching.sequences
    row_tokens = search.estimator.length * sequences
    changes: Changes = {}
    while search.micro_batch_tokens(changes) > row_tokens:
        changes = changes | _halved_micro_batch(search, changes, row_tokens)
        yield changes

    if sequences > 1 and recipe.memory.pairs_apart is None:
        changes = changes | {"memory.pairs_apart": True, "train.micro_batch_tokens": None}
        if recipe.zero.weights_on_disk:
            changes["memory.tokens_per_read"] = search.estimator.length
        elif recipe.memory.offload_activations:
            changes |= _host_budget_for(search, tokens=0)
        yield changes


def _halved_micro_batch(search: Search, changes: Changes, row_tokens: int) -> Changes:
    """Return the further changes that halve the micro-batch, by whichever key now sets its size."""
    batching = search.batching(changes)
    tokens = search.micro_batch_tokens(changes)
    rows = tokens // row_tokens
    if batching.rows:
        return {"train.micro_batch": math.ceil(rows / 2)}

    half_tokens = max(rows // 2, 1) * row_tokens
    if search.recipe.zero.weights_on_disk:
        return {"memory.tokens_per_read": half_tokens}
    if batching.row_tile and tokens > batching.row_tile:  # layer-major: the host's memory sets it
        return _host_budget_for(search, half_tokens)
    halved: Changes = {"train.micro_batch_tokens": half_tokens}
    if search.recipe.memory.offload_activations:
        halved |= _host_budget_for(search, half_tokens)
    return halved


def _host_budget_for(search: Search, tokens: int) -> Changes:
    """Return the change that leaves host memory for the offloaded inputs of so many tokens."""
    bytes_per_token = host_bytes_per_token(search.recipe, search.job.checkpointed_values)
    size_mib = math.ceil(tokens * bytes_per_token) / MIB
    number = f"{size_mib:f}".rstrip("0").rstrip(".")
    return {"memory.host_budget": f"{number}MiB"}


def _other_savings(search: Search) -> Iterator[Changes]:
    """Yield savings, from those that cost the least time to those that cost the most."""
    zero = search.recipe.zero
    on_gpu = search.target.gpu is not None  # on a CPU the host is the device: offloading is no use
    yield {"zero.prefetch": min(zero.prefetch, 1.0), "zero.reuse_distance": 0}
    if on_gpu and search.recipe.objective.needs_teacher_head:
        yield OFFLOADED_TEACHER_HEAD
    if search.recipe.adapter.method != "prefix":  # which cannot be checkpointed
        yield from _activation_savings(search, on_gpu)
    yield {"zero.prefetch": min(zero.prefetch, 0.5)}
    yield {"zero.resident_adapters": False}
    if on_gpu and zero.stage > 0:
        yield {"zero.offload_optimizer": True}
    if on_gpu and zero.stage == 3 and not zero.weights_on_disk:
        yield {"zero.offload_params": True}


def _activation_savings(search: Search, on_gpu: bool) -> Iterator[Changes]:
    checkpointed: Changes = {"memory.checkpointing": True}
    yield checkpointed | {"memory.plain_blocks": 0, "memory.tile_tokens": None}
    yield {"memory.keep_attention": False}
    if on_gpu:
        yield checkpointed | {"memory.offload_activations": True, "memory.host_budget": "0MiB"}
    yield from context_parallel_settings(search)
    yield checkpointed | {"memory.tile_tokens": SMALL_MLP_TILE, "memory.dequantize_once": False}
    if search.estimator.length > 2 * SMALL_TOKEN_TILE:
        yield checkpointed | {"memory.attention_tile_tokens": SMALL_TOKEN_TILE}
