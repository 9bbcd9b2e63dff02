"""The search for the fastest settings, for a job that fits with memory to spare."""

from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Changes
from safetune.sizing.estimator import depth_of
from safetune.sizing.records import MIB
from safetune.sizing.search import Search, new_in

WHOLE_WEIGHTS: Changes = {"zero.stage": 2, "zero.shard_within": "world"}
OFFLOADED_ACTIVATIONS: Changes = {"memory.offload_activations": True}
LEAST_GAIN = 0.02  # the share of a step's time that a larger micro-batch must save
DEEP_PREFETCH = 2.0


def fastest_settings(search: Search) -> Changes:
    """Return the changes to the recipe that give the fastest estimated step within the room.

    Up to three layouts are compared, each with its spare memory spent on speed: weights that stay
    whole, the recipe's own layout, and layer-major execution.
    """

    def seconds(changes: Changes) -> float:
        return search.timing(changes).seconds

    if _whole_weights_fit(search):
        best = _spend_spare_memory(search, WHOLE_WEIGHTS)
        # Sharding can only win by leaving room for more blocks without a recompute.
        if best.get("memory.plain_blocks") != depth_of(search.job):
            best = min(best, _spend_spare_memory(search, {}), key=seconds)
    else:
        best = _spend_spare_memory(search, {})

    if _layer_major_may_help(search, best):
        best = min(best, _spend_spare_memory(search, OFFLOADED_ACTIVATIONS), key=seconds)
    return new_in(best, search.recipe)


def _whole_weights_fit(search: Search) -> bool:
    """Return whether the weights are now sharded on the devices, and could stay whole there."""
    layout = search.job.execution.layout
    if not layout.gathers_weights or layout.offload_params or passed_on(search.recipe):
        return False
    # A rough sum comes first, which spares a rehearsal where they are far too large.
    footprint = search.footprint({})
    held_now = footprint.resting.weight_shard + footprint.peaks["backward"].gathered_weights
    extra_mib = (footprint.model.total_bytes - held_now) / MIB
    return footprint.peak_mib + extra_mib < search.room_mib and search.fits(WHOLE_WEIGHTS)


def _layer_major_may_help(search: Search, best: Changes) -> bool:
    """Return whether the job waits for gathers, and offloading would let more tokens share each."""
    if not (search.target.gpu and search.recipe.memory.checkpointing):
        return False
    if search.timing(best).bound_by != "link":
        return False
    if search.micro_batch_tokens(OFFLOADED_ACTIVATIONS) <= search.micro_batch_tokens(best):
        return False
    return search.fits(OFFLOADED_ACTIVATIONS)


def _spend_spare_memory(search: Search, layout: Changes) -> Changes:
    """Return the changes of a layout, with more that spend its spare memory on what binds.

    More tokens share a micro-batch's gathers and Python, and plain blocks save arithmetic.
    """
    changes = _with_more_tokens(search, layout)
    if search.recipe.memory.checkpointing:
        plain_blocks = _most_plain_blocks(search, changes)
        changes = changes | {"memory.plain_blocks": plain_blocks}
        if plain_blocks < depth_of(search.job):  # only checkpointed blocks are tiled
            changes = _without_mlp_tiles(search, changes)
    changes = _with_more_tokens(search, changes)  # with less arithmetic, the rest may bind again
    return _with_deeper_prefetch(search, changes)


def _is_faster(search: Search, changes: Changes, than: Changes, least_gain: float = 0.0) -> bool:
    """Return whether a variant fits, and saves at least this share of another's time."""
    if not search.fits(changes):
        return False
    return search.timing(changes).seconds <= (1 - least_gain) * search.timing(than).seconds


def _with_more_tokens(search: Search, changes: Changes) -> Changes:
    """Double the micro-batch's tokens for as long as that fits and gains."""
    if search.recipe.train.micro_batch != "auto":
        return changes
    while search.timing(changes).bound_by != "arithmetic":
        if search.batching(changes).row_tile:  # layer-major: the host's memory sets its size
            break
        tokens = search.micro_batch_tokens(changes)
        doubled = changes | {"train.micro_batch_tokens": 2 * tokens}
        if search.micro_batch_tokens(doubled) <= tokens:  # it takes the rank's whole share already
            break
        if not _is_faster(search, doubled, changes, LEAST_GAIN):
            break
        changes = doubled
    return changes


def _most_plain_blocks(search: Search, changes: Changes) -> int:
    """Return the most blocks that can go without checkpointing, by bisection."""

    def fits(plain_blocks: int) -> bool:
        return search.fits(changes | {"memory.plain_blocks": plain_blocks})

    low = search.recipe.memory.plain_blocks
    high = depth_of(search.job)
    batching = search.batching(changes)
    needs_all_checkpointed = batching.row_tile or batching.context_parallel_size > 1
    if needs_all_checkpointed or low >= high:
        return low
    if fits(high):  # the usual case, in one try
        return high
    while low < high:
        middle = (low + high + 1) // 2
        if fits(middle):
            low = middle
        else:
            high = middle - 1
    return low


def _without_mlp_tiles(search: Search, changes: Changes) -> Changes:
    """Turn tiling off if that saves operations, fits, and is no slower."""
    untiled = changes | {"memory.tile_tokens": 0}
    saves_operations = search.timing(untiled).host < search.timing(changes).host
    if saves_operations and _is_faster(search, untiled, changes):
        return untiled
    return changes


def _with_deeper_prefetch(search: Search, changes: Changes) -> Changes:
    """Gather further ahead if weights are gathered at all, and that fits."""
    zero = search.recipe.changed(changes).zero
    if zero.stage != 3 or zero.prefetch >= DEEP_PREFETCH or not search.timing(changes).link:
        return changes
    deeper = changes | {"zero.prefetch": DEEP_PREFETCH}
    if _is_faster(search, deeper, changes):
        return deeper
    return changes
