"""Runs plans and rehearsals in a child process, whose entry point is `__main__.py`.

They need a process of their own, with the GPUs hidden and a fake process group. This file imports
no torch, so that the parent starts quickly.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetune.cluster.gpus import Target
from safetune.cluster.launch import run_children
from safetune.disk import write_text
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Json, Recipe
from safetune.resolve.cache import (
    cached,
    code_version,
    read_entry,
    relevant_values,
    second_model_files,
    write_entry,
)
from safetune.sizing.records import Plan

CHILD_ENVIRONMENT = {
    "TORCHDYNAMO_DISABLE": "1",  # nothing is compiled, so bitsandbytes need not import Inductor
    "THP_MEM_ALLOC_ENABLE": "0",  # huge pages would turn each small write into 2 MiB of RAM
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class _EarlyChild:
    """A child that imports its libraries, and then waits for its request."""

    request_file: Path
    result: Future


_early_children: list[_EarlyChild] = []  # this process's one, until it has its request


@contextmanager
def planner_started_early(recipe: Recipe, ranks: int, cpu: bool) -> Iterator[None]:
    """Start the child for the block's first plan now, so that it imports while the caller does.

    If the same launch was made before, its plan should be in the cache, and none is started.
    """
    launch_key = {"launch": [relevant_values(recipe), ranks, cpu], "code": code_version()}
    budget = recipe.memory.budget
    is_lean = budget == LEAN or (budget is None and cpu)
    if (is_lean and not recipe.memory.preflight) or read_entry(launch_key):
        yield
        return
    write_entry(launch_key, "made")
    with tempfile.TemporaryDirectory(prefix="safetune-") as folder, ThreadPoolExecutor(1) as pool:
        request_file = Path(folder, "request")
        result = pool.submit(_start_child, {"comes in": str(request_file)})
        _early_children.append(_EarlyChild(request_file, result))
        try:
            yield
        finally:
            _dismiss_early_child()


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
    inputs["second model"] = second_model_files(recipe)
    plan = cached(recipe, inputs, lambda: _run_child("plan", recipe, target, options))
    _dismiss_early_child()
    return plan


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
    if not _early_children:
        return _start_child(request)
    child = _early_children.pop()
    write_text(child.request_file, json.dumps(request, default=os.fspath))
    return child.result.result()


def _start_child(request: Json) -> Any:
    return run_children("safetune.sizing", request, 1, CHILD_ENVIRONMENT)


def _dismiss_early_child() -> None:
    """Have a child that is still waiting end, so that it holds no memory during the run."""
    if _early_children:
        write_text(_early_children.pop().request_file, "{}")
