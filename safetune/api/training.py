"""The verbs that train."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from safetune.api.arguments import Overrides, PathLike, RecipeLike, as_recipe, as_texts
from safetune.api.launch import launch, train_on_nodes
from safetune.api.results import report
from safetune.cluster.environment import configure
from safetune.cluster.topology import tell, topology
from safetune.data.in_memory import with_rows_kept, with_rows_written
from safetune.errors import UserError
from safetune.jobs.relay import serving_callbacks
from safetune.recipe.files import find_recipe
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Json, Recipe
from safetune.training.callbacks import checked_callback

if TYPE_CHECKING:
    from safetune.training.prepared import Prepared


def train(
    recipe: RecipeLike,
    overrides: Overrides = (),
    num_gpus: int | None = None,
    hostfile: PathLike | None = None,
    fresh: bool = False,
    cpu: bool = False,
    callbacks: Sequence[object] = (),
) -> Path:
    """Train a recipe, or resume the run in its output folder, and return that folder.

    It starts `num_gpus` ranks, on each node of a `hostfile` if one is given. Under a launcher, this
    process is one of the ranks instead. `fresh` moves an old run aside and starts again.

    `callbacks` are objects with any of `on_step`, `on_eval` and `on_save`, which run in this
    process. One that is given as `FILE.py:name` joins the recipe's, and runs on every rank.
    """
    if not isinstance(callbacks, list | tuple):
        callbacks = [callbacks]
    named = [name for name in callbacks if isinstance(name, str)]
    objects = [
        checked_callback(given, repr(given)) for given in callbacks if not isinstance(given, str)
    ]
    if hostfile and callbacks:
        raise UserError("With a hostfile, name the callbacks in the recipe, each as FILE.py:name.")
    if hostfile and isinstance(recipe, Mapping):
        raise UserError("With a hostfile each node reads the recipe, so give it as a file.")
    loaded = with_rows_kept(as_recipe(recipe, overrides))
    if named:
        located = as_recipe(recipe, [*as_texts(overrides), f"callbacks={json.dumps(named)}"])
        loaded = loaded.changed({"callbacks": loaded.callbacks + located.callbacks})
    if hostfile:
        arguments = [str(find_recipe(str(recipe))), *as_texts(overrides)]
        if fresh:
            arguments.append("--fresh")
        if cpu:
            arguments.append("--cpu")
        train_on_nodes(hostfile, num_gpus, arguments)
    elif objects and not topology().launched:
        with serving_callbacks(objects, loaded) as address:
            launch("train", loaded, num_gpus, cpu, fresh=fresh, relay=address)
    else:
        launch("train", loaded, num_gpus, cpu, fresh=fresh, callbacks=objects)
    return Path(loaded.output)


def prepare(recipe: RecipeLike, overrides: Overrides = ()) -> "Prepared":
    """Return the sharded model with its data and its step, for a training loop of your own.

    Call it on every rank.
    """
    loaded = as_recipe(recipe, overrides)
    configure()
    from safetune.jobs.prepare import prepare_here

    return prepare_here(loaded)


def sweep(
    recipe: RecipeLike, grid: Overrides, num_gpus: int | None = None, cpu: bool = False
) -> list[Json]:
    """Train or resume a run for each combination of values. Returns their records, the best first.

    `grid` is `["train.lr=1e-4,2e-4"]` or `{"train.lr": [1e-4, 2e-4]}`. The record of a run that
    failed has its `error`.
    """
    from safetune.api.sweeps import report_of, run_sweep

    if topology().launched:
        raise UserError("A sweep starts the ranks of each run itself, so run it with no launcher.")
    if isinstance(recipe, Mapping):
        recipe = with_rows_written(recipe)

    def train_one(point: Recipe) -> None:
        launch("train", with_rows_kept(point), num_gpus, cpu, fresh=False)

    folder, records = run_sweep(partial(load_recipe, recipe), grid, train_one)
    finished = [record["run"] for record in records if "error" not in record]
    if finished:
        tell(f"\nThe report is {report(finished, report_of(folder))}.")
    return records
