"""Refuses a job that cannot fit, before anything is downloaded or loaded."""

import shutil
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import constants

from safetune.cluster.gpus import PROCESS_MIB, Target, free_host_mib
from safetune.cluster.ranks import Ranks, target_of
from safetune.cluster.topology import tell
from safetune.disk import cache_folder
from safetune.errors import SIGNAL_EXIT_BASE, SafetuneError, UserError
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Recipe
from safetune.sizing.free_memory import plan_for_free_memory, steady
from safetune.sizing.records import MIB, Plan

OVERRULE = "To start it anyway, set memory.preflight=false."
# Beside the checkpoints that are kept: one while it is written, and the room of another for the
# result and best/, which each take a third of that.
EXTRA_CHECKPOINTS = 2


def steady_target_of(ranks: Ranks) -> Target:
    """Return the ranks' hardware to resolve a job for, so that its plan is found in the cache."""
    target = target_of(ranks)
    return Target(**ranks.first_only(lambda: asdict(steady(target))))


def plan_or_refuse(
    recipe: Recipe, ranks: Ranks, prompt_tokens: int = 0, longest: int | None = None
) -> Plan | None:
    """Return the job's plan on every rank, or raise a `UserError` if the job does not fit.

    With the check off, it returns None for `min`, and for an unset budget if the planner fails.
    `prompt_tokens` and `longest` are the tokens of the longest prompt in `samples` and of the
    longest row, where they are known.
    """
    if not recipe.memory.preflight and recipe.memory.budget == LEAN:
        return None
    target = target_of(ranks)
    options = {"prompt_tokens": prompt_tokens, "longest": longest}
    try:
        plan = ranks.first_only(lambda: plan_for_free_memory(recipe, target, **options))
    except SafetuneError as error:
        needs_plan = recipe.memory.preflight or recipe.memory.has_limit
        if needs_plan or error.exit_code > SIGNAL_EXIT_BASE:
            raise
        cause = str(error).splitlines()[-1].rstrip(".")  # of a traceback, the exception
        tell(f"Planning failed ({cause}), so the run goes on as with memory.budget={LEAN}.")
        return None
    if recipe.memory.preflight:
        _check_device_memory(recipe, target, plan)
        if target.gpu:
            _check_host_memory(plan, ranks.on_node)
    return plan


def check_disk(recipe: Recipe, plan: Plan, download_bytes: int) -> None:
    """Raise a `UserError` unless there is disk space for the weights and all that a run writes."""
    output = Path(recipe.output)
    checkpoints = recipe.train.keep_checkpoints + EXTRA_CHECKPOINTS
    already_written = sum(path.stat().st_size for path in output.glob("checkpoints/step-*/*"))
    output_bytes = checkpoints * plan["checkpoint_mib"] * MIB - already_written

    needs = [(output, output_bytes), (Path(constants.HF_HUB_CACHE), download_bytes)]
    if recipe.zero.weights_on_disk:
        needs.append((cache_folder("activations"), plan["spill_mib_per_node"] * MIB))
    # A model that is here already may be in the cache too. Loading checks the space for the rest.
    if recipe.zero.weights_on_disk and download_bytes:
        needs.append((cache_folder("weights"), plan["weight_cache_mib"] * MIB))

    if "teacher" in plan and download_bytes:
        needs.append((cache_folder("weights"), plan["teacher"]["weight_cache_mib"] * MIB))

    by_disk: dict[int, tuple[Path, float]] = {}
    for path, size in needs:
        folder = _nearest_existing(path)
        first_folder, total = by_disk.get(folder.stat().st_dev, (folder, 0))
        by_disk[folder.stat().st_dev] = (first_folder, total + size)
    for folder, total in by_disk.values():
        _check_free_space(folder, total)


def _check_device_memory(recipe: Recipe, target: Target, plan: Plan) -> None:
    if plan["fits"]:
        return
    limit = str(target)
    if recipe.memory.has_limit:
        limit = f"memory.budget ({recipe.memory.budget}), even at its leanest"
    advice = "".join(f"  {line}\n" for line in plan["advice"])
    raise UserError(
        f"This job does not fit {limit}: a rank peaks at {plan['peak_mib']:,.0f} MiB, "
        f"{-plan['headroom_mib']:,} too many.\n{advice}{OVERRULE}"
    )


def _check_host_memory(plan: Plan, ranks_on_node: int) -> None:
    already_held_mib = PROCESS_MIB["gpu"] / 2  # by a rank that has imported its libraries
    needed_mib = ranks_on_node * (plan["host_mib_per_rank"] - already_held_mib)
    free_mib = free_host_mib()
    if needed_mib > free_mib:
        advice = "".join(f"  {line}\n" for line in plan["advice"])
        raise UserError(
            f"This job needs {needed_mib:,.0f} MiB more RAM on each node, "
            f"and {free_mib:,.0f} are free. Offload less.\n{advice}{OVERRULE}"
        )


def _nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else the nearest folder above it that does."""
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _check_free_space(folder: Path, needed_bytes: float) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise UserError(
            f"This job needs {needed_bytes / MIB:,.0f} MiB of disk at {folder}, "
            f"and {free_bytes / MIB:,.0f} are free. {OVERRULE}"
        )
