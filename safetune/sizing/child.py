"""The child process in which plans and rehearsals run, with GPUs hidden and a fake process group."""

import os
import traceback
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypedDict

from safetune.cluster.cards import Target
from safetune.cluster.environment import configure, importing_libraries, quieten
from safetune.cluster.launch import leave_outcome, run_children, start_as_child
from safetune.cluster.topology import Topology
from safetune.errors import SafetuneError
from safetune.recipe.schema import Changes, Json, Recipe


class Limits(TypedDict, total=False):
    max_micro_batch: int
    max_length: int
    min_gpus: int | None


class Spare(TypedDict, total=False):
    spare: str  # what a budget would gain


class Plan(Limits, Spare):
    """What `safetune plan --json` prints. Sizes are of one rank, unless they say otherwise."""

    peak_mib: float
    fits: bool
    parts: dict[str, float]
    phase: str
    phases: dict[str, float]
    allowance_mib: int
    headroom_mib: int
    target: Json
    micro_batch: int
    micro_batch_tokens: int
    length: int
    dtype: str
    chosen: Changes
    execution: Json  # the `ExecutionPlan`
    offloaded_mib: float
    host_mib_per_rank: int
    host_mib_per_node: int
    checkpoint_mib: float
    sent_mib_per_step: float
    collectives_per_step: int
    sent_across_nodes_mib_per_step: float
    operations_per_step: int
    seconds_per_step: float  # an estimate, as are the next three
    seconds_by_part: dict[str, float]
    bound_by: str
    hours_per_run: float | None
    rates: dict[str, float]
    quadratic: bool
    advice: list[str]


def plan_in_child(
    recipe: Recipe,
    target: Target,
    limits: bool = False,
    prompt_tokens: int = 0,
    longest: int | None = None,
    spare: bool = False,
) -> Plan:
    return in_child(
        "plan",
        recipe,
        target,
        limits=limits,
        prompt_tokens=prompt_tokens,
        longest=longest,
        spare=spare,
    )


def in_child(verb: str, recipe: Recipe, target: Target, **options: object) -> Any:
    request = {
        "verb": verb,
        "recipe": recipe.model_dump(),
        "target": asdict(target),
        "options": options,
    }
    # Huge pages would turn each small write into 2 MiB of RAM.
    return run_children(
        "safetune.sizing.child", request, 1, {"THP_MEM_ALLOC_ENABLE": "0", "OMP_NUM_THREADS": "1"}
    )


def within_budget(recipe: Recipe, target: Target) -> Recipe:
    """The recipe with the settings that its budget, if it has one, chooses."""
    return (
        recipe.changed(plan_in_child(recipe, target)["chosen"]) if recipe.memory.budget else recipe
    )


def _main(request: Json) -> None:
    configure(cpu=True)
    quieten()

    with importing_libraries():
        from safetune.cluster.device import CPU, set_up
        from safetune.sizing.plan import plan
        from safetune.sizing.rehearsal import rehearse

    set_up(CPU)
    recipe, target = Recipe.model_validate(request["recipe"]), Target(**request["target"])
    if target.host_mib is None:  # else it is the hardware that the job runs on
        target = replace(target, per_node=recipe.hardware.gpus_per_node)
    os.environ.update(
        Topology(size=target.ranks, local_size=min(target.per_node, target.ranks)).variables()
    )
    try:
        verb: Callable = plan if request["verb"] == "plan" else rehearse
        leave_outcome({"result": verb(recipe, target, **request["options"])})
    except SafetuneError as error:
        leave_outcome({"error": str(error), "code": error.exit_code})
    except Exception:
        leave_outcome(
            {
                "error": f"The {request['verb']} failed.\n{traceback.format_exc().rstrip()}",
                "code": 1,
            }
        )
    os._exit(0)  # tearing the libraries down takes seconds


if __name__ == "__main__":
    _main(start_as_child())
