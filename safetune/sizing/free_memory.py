"""Keeps a plan in the cache useful, although free memory differs a little at each launch."""

import math
from dataclasses import asdict, replace
from typing import Any

from safetune.cluster.gpus import Target
from safetune.recipe.schema import Recipe
from safetune.resolve.cache import read_entry, write_entry
from safetune.sizing.child import plan_in_child
from safetune.sizing.records import Plan

# Free memory counts as unchanged within these shares of it.
GPU_TOLERANCE = 0.01
HOST_TOLERANCE = 0.1


def steady(target: Target) -> Target:
    """Return this machine's ranks as an earlier launch found them, if about as much is free now."""
    hardware = asdict(replace(target, capacity_mib=0, host_mib=None))
    key = {"free memory of": hardware, "with the host's": target.host_mib is not None}
    stored = read_entry(key)
    if stored and _is_near(Target(**stored), target):
        return Target(**stored)
    write_entry(key, asdict(target))
    return target


def plan_for_free_memory(recipe: Recipe, target: Target, **options: Any) -> Plan:
    """Return `plan_in_child` for this machine's ranks. Whether it fits is true of `target`."""
    earlier = steady(target)
    plan = plan_in_child(recipe, earlier, **options)
    lost_mib = earlier.capacity_mib - target.capacity_mib
    if earlier == target or (plan["fits"] and lost_mib < plan["headroom_mib"]):
        return plan
    return plan_in_child(recipe, target, **options)


def _is_near(earlier: Target, now: Target) -> bool:
    tolerance = GPU_TOLERANCE if now.gpu else HOST_TOLERANCE
    if not math.isclose(earlier.capacity_mib, now.capacity_mib, rel_tol=tolerance):
        return False
    return math.isclose(earlier.host_mib or 0, now.host_mib or 0, rel_tol=HOST_TOLERANCE)
