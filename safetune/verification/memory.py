"""Compares the plan with what a job of realistic size really takes."""

from dataclasses import dataclass

from safetune.cluster.gpus import FRAGMENTATION
from safetune.cluster.ranks import Ranks, target_of
from safetune.memory.meter import Meter
from safetune.memory.process import process_peak, workspaces_mib
from safetune.recipe.schema import Json, Recipe
from safetune.sizing.blank import blank_run, shape_only_job
from safetune.verification.full_size import full_size_job
from safetune.verification.results import NO_ROOM, CheckResult, judged

TOLERANCE = 0.05


@dataclass(frozen=True)
class _Comparison:
    """A measured size beside the plan's, in words, and whether it is within its limit."""

    text: str
    holds: bool

    def __str__(self) -> str:
        if self.holds:
            return self.text
        return f"{self.text} is OFF"


def check_plan(
    name: str, quantize: str, small: Recipe, ranks: Ranks, used_before: dict[str, float]
) -> CheckResult:
    """Check a rank's tensors, its allocator's reserve and its whole process against the plan.

    `used_before` is the MiB that each GPU held before the ranks started.
    """
    sized = full_size_job(small, ranks, quantize, beside_plain_peft=False)
    if sized is None:
        return CheckResult(name, "skip", NO_ROOM)
    # The allocator holds the libraries' workspaces, which a plan has in its allowance.
    workspaces = workspaces_mib(ranks.device)
    job = shape_only_job(sized.recipe, target_of(ranks))
    meter = Meter(ranks.device)
    with process_peak(meter, used_before) as process:
        _, measured = blank_run(job, ranks, meter, micro_batches=2)  # as a plan assumes

    planned = sized.plan["peak_mib"]
    tensors = measured["peak_mib"] - workspaces
    allowed = planned + sized.plan["allowance_mib"]
    figures: Json = {
        "shape": sized.recipe.model.shape,
        "planned_mib": planned,
        "tensors_mib": round(tensors, 1),
        "workspaces_mib": workspaces,
        "process_mib": round(process.total_mib),
        "allowed_mib": round(allowed),
        "planned_phases": sized.plan["phases"],
        "phases": measured["phases"],
    }
    text = f"allocated {tensors:,.0f} MiB (plan {planned:,.0f})"
    comparisons = [_Comparison(text, holds=abs(planned / tensors - 1) <= TOLERANCE)]

    if process.reserved_mib is not None:  # a CPU has no reserve
        reserved = process.reserved_mib - workspaces
        figures["reserved_mib"] = round(reserved)
        figures["fragmentation"] = round(reserved / tensors - 1, 4)
        figures["context_mib"] = round(process.total_mib - reserved)
        most_reserved = planned * (1 + TOLERANCE + FRAGMENTATION)
        text = f"reserved {reserved:,.0f} (allowed {most_reserved:,.0f})"
        comparisons.append(_Comparison(text, holds=reserved <= most_reserved))

    text = f"process {process.total_mib:,.0f} (allowed {allowed:,.0f})"
    comparisons.append(_Comparison(text, holds=process.total_mib <= allowed))

    holds = all(comparison.holds for comparison in comparisons)
    summary = f"{sized.name}: {', '.join(map(str, comparisons))}"
    return judged(name, holds, summary, **figures)
