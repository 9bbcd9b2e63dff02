"""The settings of a job whose weights stay on disk: the tokens for each read, and its experts."""

import math

from safetune.execution.optimizations import Optimization
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Changes
from safetune.sizing.fastest import default_room_mib
from safetune.sizing.search import MARGIN, Search, new_in
from safetune.sizing.variants import may_change

TRIES = 4  # numbers of micro-batches that are rehearsed, after the one that arithmetic predicts


def settings_for_disk(search: Search) -> Changes:
    """Return the changes with which a job on disk reads its weights least often, and fits.

    There are none if nothing here makes it fit.
    """
    for margin in _margins(search):
        fitting = []
        for experts in _places_for_experts(search):
            changes = _fewest_reads(search, experts, margin)
            if changes is not None:
                fitting.append(changes)
            if changes == experts:  # all rows share each read, so no later place is faster
                break
        if fitting:
            return min(fitting, key=lambda changes: search.timing(changes).seconds)
    return {}


def _margins(search: Search) -> list[float]:
    """Return the shares of the room to fill. Each is for a job that those before cannot hold."""
    if search.recipe.memory.budget is None and search.target.gpu:
        return [default_room_mib(search.target) / search.room_mib, MARGIN, 1]
    return [MARGIN, 1]


def _places_for_experts(search: Search) -> list[Changes]:
    """Return the ways to hold a layer's experts, in the order in which to try them.

    A whole layer is much faster, since streamed experts cross the link again for each tile of rows.
    """
    execution = search.job.execution
    has_experts = execution.uses(Optimization.GROUPED_EXPERTS)
    if not has_experts or not may_change(search.recipe, "memory.stream_experts"):
        return [{}]
    if not execution.layout.streams_experts:
        return [{}, {"memory.stream_experts": True}]
    if search.recipe.memory.budget == LEAN or not search.target.gpu:
        return [{}]
    return [{"memory.stream_experts": False}, {}]


def way_to_disk(search: Search) -> Changes | None:
    """Return the changes with which a job would fit from disk, or None if it cannot go there."""
    recipe = search.recipe
    rewrites_weights = recipe.adapter.method == "none" or recipe.adapter.init == "pissa"
    if recipe.zero.weights_on_disk or rewrites_weights:
        return None
    changes: Changes = {"zero.stage": 3, "zero.offload_params": "disk"}
    if recipe.memory.checkpointing:
        changes["memory.offload_activations"] = True
    on_disk = Search(search.job.changed(changes), search.target, search.estimator)
    changes |= settings_for_disk(on_disk)
    if not search.fits(changes, margin=1):
        return None
    return new_in(changes, recipe)


def _fewest_reads(search: Search, changes: Changes, margin: float) -> Changes | None:
    """Add the limit on tokens that cuts a step into the fewest micro-batches that fit.

    They may fill the share `margin` of the room. Returns None if none fit.
    """
    if search.fits(changes, margin):
        return changes
    batching = search.batching(changes)
    row_tokens = search.estimator.length * batching.sequences
    all_rows = search.micro_batch_tokens(changes) // row_tokens
    if batching.rows or all_rows < 2 or not may_change(search.recipe, "memory.tokens_per_read"):
        return None

    def with_rows(rows: int) -> Changes:
        return changes | {"memory.tokens_per_read": rows * row_tokens}

    if not search.fits(with_rows(1), margin):
        return None
    # The peak grows with the rows in nearly a straight line.
    least_mib = search.peak_mib(with_rows(1))
    row_mib = max(search.peak_mib(changes) - least_mib, 1) / (all_rows - 1)
    rows = min(1 + int((margin * search.room_mib - least_mib) / row_mib), all_rows - 1)
    for _ in range(TRIES):
        micro_batches = math.ceil(all_rows / rows)
        rows = math.ceil(all_rows / micro_batches)  # as many micro-batches, of equal size
        if search.fits(with_rows(rows), margin):
            return with_rows(rows)
        rows = math.ceil(rows / 2)
    return with_rows(1)
