"""`safetune baseline` on real devices: a rehearsal's short run, with real arithmetic."""

from safetune.cluster.device import device_name
from safetune.cluster.ranks import Ranks, target_of
from safetune.cluster.watchdog import Watchdog
from safetune.memory.meter import MemoryRecord, Meter, memory_record
from safetune.recipe.schema import Recipe
from safetune.sizing.blank import blank_run, shape_only_job


def measure(recipe: Recipe, ranks: Ranks, watchdog: Watchdog) -> MemoryRecord:
    """Return the peak memory of a few steps on the longest rows, with zeros for weights."""
    job = shape_only_job(recipe, target_of(ranks))
    _, summary = blank_run(job, ranks, Meter(ranks.device))
    return memory_record(ranks.gather(summary), f"{ranks.size} × {device_name(ranks.device)}")
