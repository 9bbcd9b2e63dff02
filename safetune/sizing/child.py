"""Runs plans and rehearsals in a child process, whose entry point is `__main__.py`.

They need a process of their own, with the GPUs hidden and a fake process group. This file imports
no torch, so that the parent starts quickly.
"""

from dataclasses import asdict
from typing import Any

from safetune.cluster.gpus import Target
from safetune.cluster.launch import run_children
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Json, Recipe
from safetune.resolve.cache import cached, teacher_files
from safetune.sizing.records import Plan

CHILD_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "0",  # huge pages would turn each small write into 2 MiB of RAM
    "OMP_NUM_THREADS": "1",
}


def plan_in_child(
    recipe: Recipe,
    target: Target,
    limits: bool = False,
    prompt_tokens: int = 0,
    longest: int | None = None,
) -> Plan:
    """Return the plan of a recipe on `target`, or the cached one. plan.py explains the options."""
    options = {"limits": limits, "prompt_tokens": prompt_tokens, "longest": longest}
    inputs: Json = {"plan for": asdict(target), "options": options}
    if recipe.objective.loads_teacher:
        inputs["teacher"] = teacher_files(recipe)
    return cached(recipe, inputs, lambda: _run_child("plan", recipe, target, options))


def rehearse_in_child(recipe: Recipe, target: Target) -> Json:
    """Return what `rehearse` in rehearsal.py measures for a recipe on `target`."""
    return _run_child("rehearse", recipe, target, options={})


def within_budget(recipe: Recipe, target: Target) -> Recipe:
    """Return the recipe with the settings that its budget chooses on `target`."""
    if recipe.memory.budget_on(target.gpu) == LEAN:
        return recipe
    return recipe.changed(plan_in_child(recipe, target)["chosen"])


def _run_child(verb: str, recipe: Recipe, target: Target, options: Json) -> Any:
    request = {
        "verb": verb,
        "recipe": recipe.given_values(),
        "target": asdict(target),
        "options": options,
    }
    return run_children("safetune.sizing", request, 1, CHILD_ENVIRONMENT)
