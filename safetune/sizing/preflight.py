"""Refuses a job that cannot fit, before anything is downloaded or loaded."""

import shutil
from pathlib import Path

from huggingface_hub import constants

from safetune.cluster.cards import PROCESS_MIB, free_host_mib
from safetune.cluster.ranks import Ranks, target_of
from safetune.errors import UserError
from safetune.recipe.schema import Recipe
from safetune.sizing.child import Plan, plan_in_child

OVERRULE = "To start it anyway, set memory.preflight=false."


def plan_or_refuse(
    recipe: Recipe, ranks: Ranks, prompt_tokens: int = 0, longest: int | None = None
) -> Plan | None:
    """The plan, on every rank. None if the user wants neither a check nor a budget."""
    if not (recipe.memory.preflight or recipe.memory.budget):
        return None
    target = target_of(ranks)
    plan = ranks.first_only(
        lambda: plan_in_child(
            recipe, target, prompt_tokens=prompt_tokens, longest=longest, spare=True
        )
    )
    if not plan["fits"] and recipe.memory.preflight:
        limit = (
            f"memory.budget ({recipe.memory.budget}), even at its leanest"
            if recipe.memory.budget
            else str(target)
        )
        excess = f"a rank peaks at {plan['peak_mib']:,.0f} MiB, {-plan['headroom_mib']:,} too many"
        advice = "".join(f"  {line}\n" for line in plan["advice"])
        raise UserError(f"This job does not fit {limit}: {excess}.\n{advice}{OVERRULE}")
    needed = ranks.on_node * (plan["host_mib_per_rank"] - PROCESS_MIB["gpu"] / 2)
    if target.gpu and recipe.memory.preflight and needed > free_host_mib():
        short = f"{needed:,.0f} MiB more RAM on each node, and {free_host_mib():,.0f} are free"
        raise UserError(f"This job needs {short}. Offload less. {OVERRULE}")
    return plan


def check_disk(recipe: Recipe, plan: Plan, download_bytes: int) -> None:
    """For the weights in the hub's cache, and for the checkpoints and results that the run has yet to write."""
    output = Path(recipe.output)
    there = sum(path.stat().st_size for path in output.glob("checkpoints/step-*/*"))
    # One more checkpoint than is kept, while it is written. A result is a third of a checkpoint; so is best/.
    written = plan["checkpoint_mib"] * 2**20 * (recipe.train.keep_checkpoints + 2) - there
    needs: dict[int, list] = {}
    for path, size in (output, written), (Path(constants.HF_HUB_CACHE), download_bytes):
        existing = next(
            folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists()
        )
        needs.setdefault(existing.stat().st_dev, [existing, 0])[1] += size
    for folder, size in needs.values():
        if size > (free := shutil.disk_usage(folder).free):
            short = f"{size / 2**20:,.0f} MiB of disk at {folder}, and {free / 2**20:,.0f} are free"
            raise UserError(f"This job needs {short}. {OVERRULE}")
