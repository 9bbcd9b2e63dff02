"""Chooses the fastest settings that fit a budget. The global batch, and so the results, stay the same."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, chain
from operator import or_

from safetune.cluster.cards import PROCESS_MIB, Target
from safetune.cluster.topology import tell
from safetune.execution.batching import Batching
from safetune.model.activations.tiling import MIN_TILE_TOKENS
from safetune.recipe.deepspeed_json import passed_on
from safetune.recipe.schema import Changes, Recipe, as_overrides, size_in_bytes
from safetune.resolve.execution import why_no_context_parallel
from safetune.sizing.footprint import Estimator
from safetune.sizing.timing import Timing, timing

MARGIN = 0.97  # for the plan's own error
PINNED = 1.5  # before torch 2.14.1, pinned blocks round up to a power of two: half more on average
LEAST_GAIN = 0.02
LEAST_SPLIT_ROW, SMALL_TOKEN_TILE = 4096, 1024
QUIET_SECONDS = 3  # a longer search shows each try


def room_mib(recipe: Recipe, target: Target) -> float:
    """The tensor bytes that a rank may hold."""
    budget = recipe.memory.budget
    if budget in (None, "auto"):
        return target.tensor_room_mib(target.capacity_mib)
    given = size_in_bytes(str(budget)) / 2**20
    return min(
        target.tensor_room_mib(given) if target.gpu else given,
        target.tensor_room_mib(target.capacity_mib),
    )


class Search:
    """Tries changes to a recipe."""

    def __init__(self, recipe: Recipe, target: Target, estimator: Estimator) -> None:
        self.recipe, self.target, self.estimator = recipe, target, estimator
        self.room, self.began, self.seen = room_mib(recipe, target), time.monotonic(), set[str]()

    def peak(self, changes: Changes) -> float:
        """MiB. On a CPU, what is offloaded takes the same memory as the rest."""
        footprint = self.estimator.footprint(self.recipe.changed(changes))
        size = footprint.peak_mib + (0 if self.target.gpu else footprint.figures["host"] / 2**20)
        tried = as_overrides(new_in(changes, self.recipe))
        if (
            self.recipe.memory.budget
            and tried not in self.seen
            and time.monotonic() - self.began > QUIET_SECONDS
        ):
            tell(f"Fitting {MARGIN * self.room:,.0f} MiB: {size:,.0f} with {tried}.")
        self.seen.add(tried)
        return size

    def fits(self, changes: Changes, margin: float = MARGIN) -> bool:
        host = self.estimator.footprint(self.recipe.changed(changes)).figures["host"] / 2**20
        free = self.target.host_mib if self.target.gpu and self.target.host_mib else math.inf
        return (
            self.peak(changes) <= margin * self.room
            and PINNED * host + PROCESS_MIB["gpu"] / 2 <= free
        )

    def timing(self, changes: Changes) -> Timing:
        recipe = self.recipe.changed(changes)
        return timing(recipe, self.target, self.estimator.footprint(recipe))

    def tokens(self, changes: Changes) -> int:
        """Of the largest micro-batch."""
        return (
            sum(self.estimator.worst_lengths(self.recipe.changed(changes)))
            * self.recipe.objective.sequences
        )

    def batching(self, changes: Changes) -> Batching:
        return replace(self.estimator.job, recipe=self.recipe.changed(changes)).execution.batching


def new_in(changes: Changes, recipe: Recipe) -> Changes:
    return {key: value for key, value in changes.items() if recipe.value(key) != value}


def choose(search: Search) -> Changes:
    """Changes to the recipe. If nothing fits a budget, they are those of the leanest job."""
    if not search.recipe.memory.budget:
        return {} if search.fits({}, 1) else _leaner_defaults(search)
    if search.fits({}):
        return fastest(search)
    changes: Changes = {}
    for saving in chain(_smaller_micro_batches(search), _savings(search)):
        tried = changes | saving
        if (
            search.tokens(tried) < search.tokens(changes)
            or search.peak(tried) < search.peak(changes) - 1
        ):
            changes |= saving
        if search.fits(changes):
            break
    if changes.get(
        "zero.offload_params"
    ):  # it saves so much that the small savings before it may only cost time
        small = (
            "memory.tile_tokens",
            "memory.dequantize_once",
            "zero.resident_adapters",
            "zero.offload_optimizer",
        )
        fewer = {key: value for key, value in changes.items() if key not in small}
        return fewer if search.fits(fewer) else changes
    return changes


def _leaner_defaults(search: Search) -> Changes:
    """Without a budget, only what the recipe leaves at its default gives way, and only if the job then fits."""
    recipe = search.recipe
    by_default = recipe.train.micro_batch == "auto" and not recipe.train.micro_batch_tokens
    savings = list(_smaller_micro_batches(search)) if by_default else []
    if recipe.zero.prefetch == 1 and recipe.zero.stage == 3:
        savings.append({"zero.prefetch": 0.5})
    if recipe.memory.checkpointing and recipe.memory.tile_tokens is None:
        savings.append({"memory.tile_tokens": MIN_TILE_TOKENS, "memory.dequantize_once": False})
    tries = list(accumulate(savings, or_))
    if not tries or not search.fits(tries[-1], 1):
        return {}
    return next(filter(search.fits, tries), tries[-1])


def _smaller_micro_batches(search: Search) -> Iterator[Changes]:
    """Halved until one row is left, and then one side of a pair."""
    changes: Changes = {}
    while (tokens := search.tokens(changes)) > (
        length := search.estimator.length * search.recipe.objective.sequences
    ):
        batching, half = search.batching(changes), max(tokens // length // 2, 1) * length
        if batching.rows:
            changes = {"train.micro_batch": (tokens // length + 1) // 2}
        elif batching.row_tile and tokens > batching.row_tile:
            changes = changes | _host_budget_for(search, half)
        else:
            changes = changes | {"train.micro_batch_tokens": half}
            changes |= (
                _host_budget_for(search, half) if search.recipe.memory.offload_activations else {}
            )
        yield changes
    if search.recipe.objective.sequences > 1 and search.recipe.memory.pairs_apart is None:
        changes = changes | {"memory.pairs_apart": True, "train.micro_batch_tokens": None}
        yield changes | (
            _host_budget_for(search, 0) if search.recipe.memory.offload_activations else {}
        )


def _host_budget_for(search: Search, tokens: int) -> Changes:
    size = math.ceil(tokens * search.estimator.host_bytes_a_token(search.recipe))
    return {"memory.host_budget": f"{size / 2**20:f}".rstrip("0").rstrip(".") + "MiB"}


def splits(search: Search) -> Iterator[Changes]:
    """Among more and more ranks, where rows are long and the model allows it."""
    recipe, ranks = search.recipe, search.target.ranks
    if search.estimator.length >= LEAST_SPLIT_ROW and not why_no_context_parallel(
        recipe, search.estimator.job.model_facts
    ):
        for size in [
            size
            for size in range(recipe.zero.sequence_parallel + 1, ranks + 1)
            if ranks % size == 0
        ]:
            yield {
                "zero.sequence_parallel": size,
                "memory.checkpointing": True,
                "memory.plain_blocks": 0,
            }


def _savings(search: Search) -> Iterator[Changes]:
    """From those that cost the least time to those that cost the most."""
    recipe, target, zero = search.recipe, search.target, search.recipe.zero
    yield {"zero.prefetch": min(zero.prefetch, 1.0), "zero.reuse_distance": 0}
    if recipe.adapter.method != "prefix":
        yield {"memory.checkpointing": True, "memory.plain_blocks": 0, "memory.tile_tokens": None}
        if target.gpu:  # on a CPU, the host is the device
            yield {
                "memory.checkpointing": True,
                "memory.offload_activations": True,
                "memory.host_budget": "0MiB",
            }
        yield from splits(search)
        yield {
            "memory.checkpointing": True,
            "memory.tile_tokens": 128,
            "memory.dequantize_once": False,
        }
        if search.estimator.length > 2 * SMALL_TOKEN_TILE:
            yield {"memory.checkpointing": True, "memory.attention_tile_tokens": SMALL_TOKEN_TILE}
    yield {"zero.prefetch": min(zero.prefetch, 0.5)}
    yield {"zero.resident_adapters": False}
    if target.gpu and zero.stage > 0:
        yield {"zero.offload_optimizer": True}
    if target.gpu and zero.stage == 3:
        yield {"zero.offload_params": True}


def fastest(search: Search) -> Changes:
    """For a job that fits: the best of the weights kept whole, as they are, and with many rows a gather."""
    recipe, target, found = search.recipe, search.target, []
    footprint, zero, memory = search.estimator.footprint(recipe), recipe.zero, recipe.memory
    whole: Changes = {"zero.stage": 2, "zero.shard_within": "world"}
    more = (
        footprint.figures["whole"]
        - footprint.figures["weights"]
        - footprint.figures["backward gathered"]
    )
    is_sharded = (
        zero.stage == 3 and target.ranks > 1 and not (zero.offload_params or passed_on(recipe))
    )
    if is_sharded and footprint.peak_mib + more / 2**20 < search.room and search.fits(whole):
        found.append(_spend(search, whole))
    if not found or found[0].get("memory.plain_blocks", _depth(search) - 1) != _depth(search):
        found.append(_spend(search, {}))
    best = min(found, key=lambda changes: search.timing(changes).seconds)
    offload: Changes = {"memory.offload_activations": True}
    waits = target.gpu and memory.checkpointing and search.timing(best).bound_by == "link"
    if waits and search.tokens(offload) > search.tokens(best) and search.fits(offload):
        best = min(
            best, _spend(search, offload), key=lambda changes: search.timing(changes).seconds
        )
    return new_in(best, recipe)


def _depth(search: Search) -> int:
    return getattr(search.estimator.job.base.text_config, "num_hidden_layers", 0)


def _spend(search: Search, start: Changes) -> Changes:
    """Room goes to what binds: more tokens share a micro-batch's gathers and Python, plain blocks save arithmetic."""
    recipe, changes = search.recipe, dict(start)

    def take(more: Changes, gain: float = 0.0) -> bool:
        tried = changes | more
        better = (
            search.fits(tried)
            and search.timing(tried).seconds <= (1 - gain) * search.timing(changes).seconds
        )
        changes.update(more if better else {})
        return better

    def take_more_tokens() -> bool:
        more: Changes = {"train.micro_batch_tokens": 2 * search.tokens(changes)}
        by_tokens = recipe.train.micro_batch == "auto" and not search.batching(changes).row_tile
        return (
            by_tokens
            and search.tokens(changes | more) > search.tokens(changes)
            and take(more, LEAST_GAIN)
        )

    while search.timing(changes).bound_by != "arithmetic" and take_more_tokens():
        pass
    if recipe.memory.checkpointing:
        is_split = recipe.zero.sequence_parallel > 1
        low, high = (
            recipe.memory.plain_blocks,
            0 if search.batching(changes).row_tile or is_split else _depth(search),
        )
        if search.fits(
            changes | {"memory.plain_blocks": max(low, high)}
        ):  # the usual case, in one try
            low = max(low, high)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (
                (middle, high)
                if search.fits(changes | {"memory.plain_blocks": middle})
                else (low, middle - 1)
            )
        changes["memory.plain_blocks"] = low
        untiled: Changes = {"memory.tile_tokens": 0}
        is_tiled = low < _depth(search)
        if (
            is_tiled
            and search.timing(changes | untiled).parts["host"]
            < search.timing(changes).parts["host"]
        ):
            take(untiled)
    while search.timing(changes).bound_by != "arithmetic" and take_more_tokens():
        pass
    if (
        search.timing(changes).parts["link"]
        and recipe.changed(changes).zero.stage == 3
        and recipe.zero.prefetch < 2
    ):
        take({"zero.prefetch": 2.0})
    return changes
