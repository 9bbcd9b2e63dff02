"""How far a job could grow on its hardware, and how few GPUs would do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from safetune.cluster.cards import PROCESS_MIB, Target
from safetune.model.skeleton import position_limit
from safetune.recipe.schema import Recipe
from safetune.sizing.budget import MARGIN, PINNED
from safetune.sizing.child import Limits
from safetune.sizing.footprint import Estimator, Footprint

MOST_GPUS = 1024
MOST_ROWS = 256
WITH_MEDIA = 2  # times the job's size, at most


def find_limits(recipe: Recipe, target: Target, estimator: Estimator, room: float) -> Limits:
    if (
        recipe.train.micro_batch == "auto" and estimator.worst_lengths(recipe)[1:]
    ):  # it can go down to one row
        recipe = recipe.changed({"train.micro_batch": 1, "train.micro_batch_tokens": None})
    rows, length = len(estimator.worst_lengths(recipe)), estimator.length
    base, footprint, peak = (
        estimator.job.base,
        estimator.footprint(recipe),
        partial(estimator.resized, recipe),
    )
    longest = position_limit(base.config) or getattr(
        base.text_config, "max_position_embeddings", 2**15
    )
    most_rows = MOST_ROWS
    if (
        estimator.job.modality.most_media
    ):  # whose pixel values are really made, which takes time and RAM
        longest, most_rows = min(longest, WITH_MEDIA * length), WITH_MEDIA * rows
    most_rows = _largest(lambda n: peak(n, length), rows, most_rows, footprint, room)
    longest, on_host = max(longest, length), 0.0  # MiB a token of the row
    if recipe.memory.offload_activations:
        on_host = (
            rows
            * estimator.sequences_at_once(recipe)
            * estimator.host_bytes_a_token(recipe)
            / 2**20
        )
    if on_host and target.gpu and target.host_mib:
        free = (target.host_mib - PROCESS_MIB["gpu"] / 2) / PINNED - footprint.figures[
            "host"
        ] / 2**20
        longest = max(min(longest, length + int(free / on_host)), 0)

    def at_length(
        tokens: int,
    ) -> float:  # on a CPU, what is offloaded takes the same memory as the rest
        return (
            peak(rows, tokens) + (0 if target.gpu else tokens * on_host) if tokens > 1 else math.inf
        )

    at_longest = replace(estimator.job, recipe=recipe.changed({"data.max_length": max(longest, 2)}))
    tile = at_longest.execution.batching.token_tile
    bends = [size * recipe.zero.sequence_parallel for size in (3 * tile, tile)] if tile else []
    most = min(_largest(at_length, length, longest, footprint, room, bends), longest)
    return Limits(
        max_micro_batch=most_rows,
        max_length=most,
        min_gpus=_fewest_gpus(recipe, target, footprint, room),
    )


def _largest(
    peak_at: Callable[[int], float],
    now: int,
    most: int,
    footprint: Footprint,
    room: float,
    bends: Sequence[int] = (),
) -> int:
    """The largest size that fits, or a little less, in a few more rehearsals.

    Between `bends`, where tiles set in, the peak is convex in the size. So between a size that fits and one that does
    not, the straight line lies above it: where that line crosses the room, the job fits.
    """
    fits, aim = footprint.peak_mib <= room, MARGIN * room
    figures = footprint.figures
    activations = (
        max(figures["backward"] - figures["resting"] - figures["backward gathered"], 1) / 2**20
    )
    low, high = ((now, footprint.peak_mib), None) if fits else (None, (now, footprint.peak_mib))
    # Aim a little past the limit at first, or at the least size when even this one is too large.
    beyond = int(now * (1 + 1.5 * (room - footprint.peak_mib) / activations)) + 1
    size = min(beyond, most) if fits else max(now // 16, 1)
    if fits and bends and size > bends[-1]:  # past them the peak grows far more slowly
        size = most
    for tries in range(2 + len(bends)):
        if (low and size <= low[0]) or (high and size >= high[0]):
            break
        between = [bend for bend in bends if low and high and low[0] < bend < high[0]]
        if tries >= 2 and not between:
            break
        size = between[0] if between else size
        peak = peak_at(size)
        low, high = ((size, peak), high) if peak <= aim else (low, (size, peak))
        if low is None:
            return 0
        size = (
            int(low[0] + (aim - low[1]) / (high[1] - low[1]) * (high[0] - low[0]))
            if high
            else min(4 * size, most)
        )
    return max(low[0], size if high else 0) if low else 0


def _fewest_gpus(recipe: Recipe, target: Target, footprint: Footprint, room: float) -> int | None:
    """At this micro-batch. Shards shrink with the number of ranks, and the working set does not."""
    zero, figures = recipe.zero, footprint.figures
    sharded = figures["whole"] if zero.stage == 3 and not zero.offload_params else 0
    if zero.stage > 0 and not zero.offload_optimizer:
        sharded += figures["trainable"] * (16 if zero.stage >= 2 else 12)
    most = target.per_node if zero.shard_within == "node" else MOST_GPUS
    working = footprint.peak_mib - sharded / 2**20 / min(target.ranks, most)
    if (
        target.ranks == 1 and zero.stage == 3 and footprint.peak_mib > room
    ):  # one rank gathers nothing; several do
        working += figures["window"] / 2**20
    if working >= room or (count := max(math.ceil(sharded / 2**20 / (room - working)), 1)) > most:
        return None
    return -(-count // zero.sequence_parallel) * zero.sequence_parallel
