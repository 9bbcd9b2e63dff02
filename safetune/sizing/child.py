"""The child process in which plans and rehearsals run, with GPUs hidden and a fake process group."""

import json
import os
import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetune.cluster.environment import configure, importing_libraries, quieten
from safetune.cluster.launch import die_with_parent, leave_outcome, run_children
from safetune.errors import SafetuneError
from safetune.recipe.schema import Recipe
from safetune.sizing.cards import Target


def in_child(verb: str, recipe: Recipe, target: Target, **options: Any) -> dict[str, Any]:
    request = {"verb": verb, "recipe": recipe.model_dump(), "target": asdict(target), "options": options}
    # Huge pages would turn each small write into 2 MiB of RAM.
    return run_children("safetune.sizing.child", request, 1, {"THP_MEM_ALLOC_ENABLE": "0", "OMP_NUM_THREADS": "1"})


def within_budget(recipe: Recipe, target: Target) -> Recipe:
    """The recipe with the settings that its budget, if it has one, chooses."""
    return recipe.changed(in_child("plan", recipe, target, limits=False)["chosen"]) if recipe.memory.budget else recipe


def _main(request: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    die_with_parent()
    configure(cpu=True)
    quieten()

    with importing_libraries():
        from safetune.cluster.device import CPU, set_up
        from safetune.sizing.plan import plan
        from safetune.sizing.rehearsal import rehearse

    set_up(CPU)
    recipe, target = Recipe.model_validate(request["recipe"]), Target(**request["target"])
    os.environ["WORLD_SIZE"] = str(target.ranks)
    try:
        leave_outcome(
            {"result": (plan if request["verb"] == "plan" else rehearse)(recipe, target, **request["options"])}
        )
    except SafetuneError as error:
        leave_outcome({"error": str(error), "code": error.exit_code})
    except Exception:
        leave_outcome({"error": f"The {request['verb']} failed.\n{traceback.format_exc().rstrip()}", "code": 1})
    os._exit(0)  # tearing the libraries down takes seconds


if __name__ == "__main__":
    _main(json.loads(Path(sys.argv[1]).read_text()))
