"""A rank's life under any launcher: join the others, do the work, and end all if it fails."""

import pkgutil
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any, TypedDict

from safetune.cluster.environment import configure, importing_libraries, quieten
from safetune.cluster.machine import choose_ranks
from safetune.cluster.topology import is_first_rank, topology
from safetune.errors import SafetuneError
from safetune.recipe.schema import Json, Recipe
from safetune.sizing.child import planner_started_early

VERBS = {
    "train": "safetune.jobs.train:train",
    "eval": "safetune.jobs.judge:evaluate",
    "generate": "safetune.jobs.infer:generate",
    "chat": "safetune.jobs.talk:chat",
    "serve": "safetune.jobs.talk:serve",
    "measure": "safetune.jobs.measure:measure",
}
STORE_TIMEOUT_SECONDS = 600
_job_numbers = count()  # a program may run several jobs in a row, on one store


class RankRequest(TypedDict):
    """What a launcher asks each rank to do."""

    verb: str  # one of `VERBS`, or `module:function`
    recipe: Json
    cpu: bool
    options: Mapping[str, object]


def run_as_rank(request: RankRequest) -> Any:
    """Do the request as one of its ranks, and return the result. A failure ends every rank."""
    configure(request["cpu"])
    quieten()
    recipe = Recipe.model_validate(request["recipe"])
    planner = ExitStack()
    if request["verb"] == "train" and is_first_rank():
        planner.enter_context(planner_started_early(recipe, topology().size, request["cpu"]))
    # torch reads the environment when it is imported, so that comes only now.
    with importing_libraries():
        import torch.distributed as dist

        from safetune.cluster.device import current_device, is_gpu
        from safetune.cluster.ranks import join, open_store
        from safetune.cluster.watchdog import Watchdog

    store = dist.PrefixStore(f"job{next(_job_numbers)}", open_store(STORE_TIMEOUT_SECONDS))
    watchdog = Watchdog(store, recipe.train.timeout)
    try:
        with planner:
            with importing_libraries():
                verb = pkgutil.resolve_name(VERBS.get(request["verb"], request["verb"]))
            if not (request["cpu"] or is_gpu(current_device())):
                # The launcher may have gone by the GPUs that it remembers. This names the fault.
                choose_ranks(None, None, None, cpu=False)
            ranks = join(recipe.train.timeout, store, watchdog.fail)
            watchdog.note_joined()
            result = verb(recipe, ranks, watchdog, **request["options"])
        ranks.gather(None)
    except SafetuneError as error:
        watchdog.fail(str(error), error.exit_code)
    except Exception:
        cause = traceback.format_exc().rstrip()
        try:  # if another rank has died, that is the cause to report
            watchdog.fail_if_one_died()
        finally:
            watchdog.fail(f"Rank {watchdog.rank} failed.\n{cause}", 1)
    watchdog.close()
    return result
