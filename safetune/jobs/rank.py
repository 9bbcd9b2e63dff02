"""A rank's life under any launcher: join the others, do the work, and end all if it fails."""

import pkgutil
import traceback
from collections.abc import Mapping
from itertools import count
from typing import Any, TypedDict

from safetune.cluster.environment import configure, importing_libraries, quieten
from safetune.errors import SafetuneError
from safetune.recipe.schema import Json, Recipe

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


class Request(TypedDict):
    """What a launcher asks each rank to do."""

    verb: str  # one of `VERBS`, or `module:function`
    recipe: Json
    cpu: bool
    options: Mapping[str, object]


def run_as_rank(request: Request) -> Any:
    """Do the request as one of its ranks, and return the result. A failure ends every rank."""
    configure(request["cpu"])
    quieten()
    # torch reads the environment when it is imported, so that comes only now.
    import torch.distributed as dist

    from safetune.cluster.ranks import join, open_store
    from safetune.cluster.watchdog import Watchdog

    recipe = Recipe.model_validate(request["recipe"])
    store = dist.PrefixStore(f"job{next(_job_numbers)}", open_store(STORE_TIMEOUT_SECONDS))
    watchdog = Watchdog(store, recipe.train.timeout)
    try:
        with importing_libraries():
            verb = pkgutil.resolve_name(VERBS.get(request["verb"], request["verb"]))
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
