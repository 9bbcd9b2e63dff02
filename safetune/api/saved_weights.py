"""Finds the weights that a user means by RUN: a run's folder, a folder inside it, or an adapter."""

from pathlib import Path

from safetune.api.arguments import Overrides, PathLike, as_texts
from safetune.api.consent import with_consent
from safetune.cluster.topology import tell
from safetune.disk import is_empty
from safetune.errors import UserError
from safetune.recipe.adapter_folder import is_adapter, recipe_of_adapter
from safetune.recipe.load import load_stored_recipe
from safetune.recipe.schema import Recipe
from safetune.run import EVALUATIONS, Run, is_checkpoint, open_run


def find_saved_weights(path: PathLike, overrides: Overrides) -> tuple[Recipe, Path]:
    """Return a run's recipe, and the folder with its weights.

    That is the folder named, else the run's result, else its newest checkpoint.
    """
    try:
        run, named_folder = open_run(path)
    except UserError:
        if not is_adapter(path):
            raise
        folder = Path(path).expanduser().absolute()
        return recipe_of_adapter(folder, as_texts(overrides)), folder

    recipe = load_stored_recipe(run.folder / "recipe.yaml", as_texts(overrides))
    if Path(recipe.model.path).is_dir():  # a copy of a hub model is compared by its content
        recipe = recipe.changed({"model.revision": None})
    if named_folder is None:
        return recipe, _newest_weights(run, recipe)
    if not named_folder.is_dir():
        raise UserError(f"{run.folder} has saved nothing yet.")
    return recipe, named_folder


def recipe_for_inference(
    path: PathLike, overrides: Overrides, trust_remote_code: bool
) -> tuple[Recipe, str | None]:
    """Return a recipe that loads a run's weights, and a checkpoint to load on top, if any."""
    recipe, folder = find_saved_weights(path, overrides)
    recipe = recipe.changed({"data.packing": False})
    checkpoint = None
    if is_checkpoint(folder):
        checkpoint = str(folder)
    elif recipe.adapter.method == "none":
        model = recipe.model.model_dump(include={"dtype", "trust_remote_code"})
        recipe = recipe.changed({"model": model | {"path": str(folder)}})
    else:
        recipe = recipe.changed({"adapter.init_from": str(folder)})

    is_trusted = trust_remote_code or "model.trust_remote_code=true" in as_texts(overrides)
    return with_consent(recipe, folder, is_trusted), checkpoint


def _newest_weights(run: Run, recipe: Recipe) -> Path:
    """Return a finished run's result, or an unfinished run's newest checkpoint."""
    # A run whose upload failed has its result, but no finished.json.
    is_finished = run.read("finished.json") or "result_step" in run.read(EVALUATIONS)
    if is_finished:
        candidates = [run.result(recipe), *run.checkpoints()]
    else:
        candidates = [*run.checkpoints(), run.result(recipe)]
    for folder in candidates:
        if folder.is_dir() and not is_empty(folder):
            if not is_finished:
                tell(f"{run.folder} is not finished, so this uses {folder}.")
            return folder
    raise UserError(f"{run.folder} has saved nothing yet.")
