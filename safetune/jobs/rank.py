"""A rank's life, under any launcher: join the others, do the work, and end them all if it fails."""

import traceback
from itertools import count
from typing import Any

from safetune.cluster.environment import configure, importing_libraries, quieten
from safetune.errors import SafetuneError
from safetune.recipe.schema import Recipe

_jobs = count()  # a program may run several in a row, on one store


def run_as_rank(request: dict[str, Any]) -> Any:
    """`request` has a verb (train, eval, generate or measure), a recipe, `cpu`, and the verb's options."""
    configure(request["cpu"])
    quieten()
    import torch.distributed as dist

    from safetune.cluster.ranks import join, open_store
    from safetune.cluster.watchdog import Watchdog

    recipe = Recipe.model_validate(request["recipe"])
    store = dist.PrefixStore(f"job{next(_jobs)}", open_store(600))
    watchdog = Watchdog(store, recipe.train.timeout)
    try:
        with importing_libraries():
            from safetune.jobs import infer, measure, train

        ranks = join(recipe.train.timeout, store)
        verb: Any = {
            "train": train.train,
            "eval": infer.evaluate,
            "generate": infer.generate,
            "measure": measure.measure,
        }[request["verb"]]
        result = verb(recipe, ranks, watchdog, **request["options"])
        ranks.gather(None)
    except SafetuneError as error:
        watchdog.fail(str(error), error.exit_code)
    except Exception:
        cause = traceback.format_exc().rstrip()
        try:
            watchdog.fail_if_one_died()
        finally:
            watchdog.fail(f"Rank {watchdog.rank} failed.\n{cause}", 1)
    watchdog.close()
    return result
