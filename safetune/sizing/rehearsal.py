"""`safetune rehearse`: the real training loop as rank 0 of N. Only a child process may run it."""

from safetune.cluster.device import CPU
from safetune.cluster.gpus import Target
from safetune.memory.meter import Meter, memory_record
from safetune.recipe.schema import Json, Recipe
from safetune.sizing.blank import blank_run, shape_only_job
from safetune.sizing.fake.cluster import fake_cluster
from safetune.sizing.fake.counts import Counts


def rehearse(recipe: Recipe, target: Target) -> Json:
    """Run a few steps of a recipe at full depth without arithmetic, and measure its memory.

    Returns the content of memory.json, whose `traffic` is that of a step of one micro-batch, and
    under `metrics` the lines of metrics.jsonl.
    """
    job = shape_only_job(recipe, target)
    meter = Meter(CPU)
    after_steps: list[Counts] = []
    with fake_cluster(target) as cluster:
        lines, memory = blank_run(
            job, cluster.ranks, meter, after_step=lambda: after_steps.append(cluster.counts.copy())
        )
    second_step = after_steps[1] - after_steps[0]
    return {
        **memory_record([memory], f"cpu, as rank 0 of {target}"),
        "rehearsal": True,
        "metrics": lines,
        "traffic": traffic_record(second_step),
    }


def traffic_record(counts: Counts) -> dict[str, int]:
    """Return the counts of a step as memory.json stores them."""
    return {
        "bytes": round(counts.bytes_sent),
        "collectives": round(counts.collectives),
        "operations": round(counts.operations),
    }
