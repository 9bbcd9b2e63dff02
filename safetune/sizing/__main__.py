"""The child process that child.py starts for a plan or a rehearsal."""

import os
import time
import traceback
from dataclasses import replace
from pathlib import Path

from safetune.cluster.environment import configure, importing_libraries, quieten
from safetune.cluster.gpus import Target
from safetune.cluster.launch import POLL_SECONDS, leave_outcome, start_as_child
from safetune.cluster.topology import Topology
from safetune.disk import read_json
from safetune.errors import SafetuneError
from safetune.recipe.schema import Json, Recipe


def answer(request: Json) -> Json:
    """Run the request's verb as rank 0 of its target. Returns its result, or its error.

    A child that was started early is told only the file in which its request will come.
    """
    configure(cpu=True)  # before torch is imported, so that it sees no GPU
    quieten()
    with importing_libraries():
        from safetune.cluster.device import CPU, set_up
        from safetune.sizing.plan import plan
        from safetune.sizing.rehearsal import rehearse
    set_up(CPU)
    if "comes in" in request:
        request = _wait_for(Path(request["comes in"]))
    if not request:  # no plan was needed after all
        return {}

    verb = request["verb"]
    recipe = Recipe.model_validate(request["recipe"])
    target = Target(**request["target"])
    if target.host_mib is None:  # the hardware is only named, and is not this machine's
        target = replace(target, per_node=recipe.hardware.gpus_per_node)
    topology = Topology(size=target.ranks, local_size=min(target.per_node, target.ranks))
    os.environ.update(topology.variables())

    try:
        if verb == "plan":
            return {"result": plan(recipe, target, **request["options"])}
        return {"result": rehearse(recipe, target)}
    except SafetuneError as error:
        return {"error": str(error), "code": error.exit_code}
    except Exception:
        return {"error": f"The {verb} failed.\n{traceback.format_exc().rstrip()}", "code": 1}


def _wait_for(file: Path) -> Json:
    while not file.exists():
        time.sleep(POLL_SECONDS)
    return read_json(file)


if __name__ == "__main__":
    leave_outcome(answer(start_as_child()))
    os._exit(0)  # tearing the libraries down takes seconds
