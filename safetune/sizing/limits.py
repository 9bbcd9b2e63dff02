"""How far a job could grow on its hardware, and how few GPUs would do."""

import math
from collections.abc import Callable
from typing import Any

from safetune.data.batches import largest_hand
from safetune.model.skeleton import position_limit
from safetune.recipe.schema import Recipe
from safetune.sizing.budget import MARGIN
from safetune.sizing.cards import Target
from safetune.sizing.footprint import Footprint, Scale

MOST_GPUS = 1024
MOST_ROWS = 256


def find_limits(recipe: Recipe, target: Target, scale: Scale, room: float) -> dict[str, Any]:
    rows, length, footprint = (largest_hand(recipe, target.ranks), recipe.data.max_length, scale.footprint(recipe))
    base = scale.job.base
    longest = position_limit(base.config) or getattr(base.text_config, "max_position_embeddings", 2**15)
    return {
        "max_micro_batch": _largest(lambda n: scale.resized(recipe, n, length), rows, MOST_ROWS, footprint, room),
        "max_length": _largest(
            lambda n: scale.resized(recipe, rows, n) if n > 1 else math.inf, length, longest, footprint, room
        ),
        "min_gpus": _fewest_gpus(recipe, target, footprint, room),
    }


def _largest(peak_at: Callable[[int], float], now: int, most: int, footprint: Footprint, room: float) -> int:
    """The largest size that fits, or a little less, in at most two more rehearsals.

    The peak is convex in the size, so between a size that fits and one that does not, the straight line
    lies above it: where that line crosses the room, the job fits.
    """
    fits, aim = footprint.peak_mib <= room, MARGIN * room
    activations = (
        max(footprint.figures["backward"] - footprint.figures["resting"] - footprint.figures["backward gathered"], 1)
        / 2**20
    )
    low, high = ((now, footprint.peak_mib), None) if fits else (None, (now, footprint.peak_mib))
    # Aim a little past the limit at first, or at the least size when even this one is too large.
    size = (
        min(int(now * (1 + 1.5 * (room - footprint.peak_mib) / activations)) + 1, most) if fits else max(now // 16, 1)
    )
    for _ in range(2):
        if (low and size <= low[0]) or (high and size >= high[0]):
            break
        peak = peak_at(size)
        low, high = ((size, peak), high) if peak <= aim else (low, (size, peak))
        if low is None:
            return 0
        size = int(low[0] + (aim - low[1]) / (high[1] - low[1]) * (high[0] - low[0])) if high else min(4 * size, most)
    return max(low[0], size if high else 0) if low else 0


def _fewest_gpus(recipe: Recipe, target: Target, footprint: Footprint, room: float) -> int | None:
    """At this micro-batch. Shards shrink with the number of ranks, and the working set does not."""
    zero, figures = recipe.zero, footprint.figures
    sharded = figures["whole"] * (zero.stage == 3 and not zero.offload_params)
    sharded += figures["trainable"] * (16 if zero.stage >= 2 else 12) * (zero.stage > 0 and not zero.offload_optimizer)
    working = footprint.peak_mib - sharded / 2**20 / target.ranks
    if target.ranks == 1 and zero.stage == 3 and footprint.peak_mib > room:  # one rank gathers nothing; several do
        working += figures["window"] / 2**20
    if working >= room or (count := max(math.ceil(sharded / 2**20 / (room - working)), 1)) > MOST_GPUS:
        return None
    return count
