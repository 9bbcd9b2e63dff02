"""The plan against what a job of realistic size really takes: its tensors, its reserve and its whole process."""

from safetune.cluster.cards import FRAGMENTATION
from safetune.cluster.ranks import Ranks, target_of
from safetune.memory.meter import Meter
from safetune.memory.process import process_peak, workspaces_mib
from safetune.recipe.schema import Json, Recipe
from safetune.sizing.blank import blank_run, shape_only_job
from safetune.verification.full_size import full_size_job
from safetune.verification.results import NO_ROOM, Result, judged

TOLERANCE = 0.05


def check_plan(
    name: str, quantize: str, small: Recipe, ranks: Ranks, used_before: dict[str, float]
) -> Result:
    """`used_before` is what each GPU held before the ranks started."""
    job = full_size_job(small, ranks, quantize, beside_plain_peft=False)
    if job is None:
        return Result(name, "skip", NO_ROOM)
    workspaces = workspaces_mib(
        ranks.device
    )  # the allocator holds them, and a plan has them in its allowance
    resolved = shape_only_job(job.recipe, target_of(ranks))
    meter = Meter(ranks.device)
    with process_peak(meter, used_before) as process:
        _, measured = blank_run(resolved, ranks, meter, micro_batches=2)  # as a plan assumes

    planned = job.plan["peak_mib"]
    tensors = measured["peak_mib"] - workspaces
    allowed = planned + job.plan["allowance_mib"]
    figures: Json = {
        "shape": job.recipe.model.shape,
        "planned_mib": planned,
        "tensors_mib": round(tensors, 1),
        "workspaces_mib": workspaces,
        "process_mib": round(process.total_mib),
        "allowed_mib": round(allowed),
        "planned_phases": job.plan["phases"],
        "phases": measured["phases"],
    }
    parts = {
        f"allocated {tensors:,.0f} MiB (plan {planned:,.0f})": abs(planned / tensors - 1)
        <= TOLERANCE
    }
    if process.reserved_mib is not None:
        reserved = process.reserved_mib - workspaces
        figures["reserved_mib"] = round(reserved)
        figures["fragmentation"] = round(reserved / tensors - 1, 4)
        figures["context_mib"] = round(process.total_mib - reserved)
        most = planned * (1 + TOLERANCE + FRAGMENTATION)
        parts[f"reserved {reserved:,.0f} (allowed {most:,.0f})"] = reserved <= most
    parts[f"process {process.total_mib:,.0f} (allowed {allowed:,.0f})"] = (
        process.total_mib <= allowed
    )
    summary = ", ".join(text if holds else f"{text} is OFF" for text, holds in parts.items())
    return judged(name, all(parts.values()), f"{job.name}: {summary}", **figures)
