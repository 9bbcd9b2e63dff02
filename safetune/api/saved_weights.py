"""Finds the weights that a user means by RUN: a run, a folder in it, an adapter or a model."""

from pathlib import Path

from safetune.api.arguments import Overrides, PathLike, as_texts
from safetune.api.consent import with_consent
from safetune.cluster.topology import tell
from safetune.disk import is_empty
from safetune.errors import UserError
from safetune.recipe.adapter_folder import (
    is_adapter,
    is_whole_model,
    recipe_of_adapter,
    recipe_of_model,
)
from safetune.recipe.load import load_stored_recipe
from safetune.recipe.objective import without_server
from safetune.recipe.schema import ANSWER_TOKENS, Recipe
from safetune.results.saved_step import which_weights
from safetune.run import EVALUATIONS, Run, is_checkpoint, open_run


def find_saved_weights(
    path: PathLike, overrides: Overrides, announce: bool = False, finished_only: bool = False
) -> tuple[Recipe, Path]:
    """Return a run's recipe, and the folder with its weights.

    That is the folder named, else the run's result, else its newest checkpoint, which
    `finished_only` refuses. With `announce`, the user is told which step the weights are from.
    """
    given = Path(path).expanduser().absolute()
    if _is_lone_model(given):
        recipe = recipe_of_model(given, as_texts(overrides), {"adapter.method": "none"})
        folder = given
    elif is_adapter(given) and not _is_in_a_run(given):
        recipe = recipe_of_adapter(given, as_texts(overrides))
        folder = given
    else:
        recipe, folder = _weights_of_run(path, overrides, finished_only)
    if announce:
        tell(which_weights(folder))
    return recipe, folder


def recipe_for_inference(
    path: PathLike, overrides: Overrides, trust_remote_code: bool, announce: bool = False
) -> tuple[Recipe, str | None]:
    """Return a recipe that loads a run's weights, and a checkpoint to load on top, if any."""
    is_trusted = trust_remote_code or "model.trust_remote_code=true" in as_texts(overrides)
    given = Path(path).expanduser().absolute()
    if _is_lone_model(given):
        # A new LoRA changes nothing, and spares the engine a trainable copy of every weight.
        recipe = recipe_of_model(given, as_texts(overrides), {"adapter.r": 1})
        if announce:
            tell(f"Using {given}.")
        return with_consent(recipe, given, is_trusted), None

    recipe, folder = find_saved_weights(path, overrides, announce)
    recipe = recipe.changed({"data.packing": False} | without_server())
    checkpoint = None
    if is_checkpoint(folder):
        checkpoint = str(folder)
    elif recipe.adapter.method == "none":
        model = recipe.model.model_dump(include={"dtype", "trust_remote_code"})
        recipe = recipe.changed({"model": model | {"path": str(folder)}})
    else:
        recipe = recipe.changed({"adapter.init_from": str(folder)})
    return with_consent(recipe, folder, is_trusted), checkpoint


def answer_length(path: PathLike) -> int:
    """Return enough new tokens for any answer that the run was trained on."""
    longest_row = 0
    if _is_in_a_run(Path(path)):
        run, _ = open_run(path)
        longest_row = run.read(EVALUATIONS).get("longest_row", 0)
    return max(ANSWER_TOKENS, longest_row)


def _is_in_a_run(folder: Path) -> bool:
    try:
        open_run(folder)
    except UserError:
        return False
    return True


def _is_lone_model(folder: Path) -> bool:
    return is_whole_model(folder) and not _is_in_a_run(folder)


def _weights_of_run(
    path: PathLike, overrides: Overrides, finished_only: bool
) -> tuple[Recipe, Path]:
    run, named_folder = open_run(path)
    recipe = load_stored_recipe(run.folder / "recipe.yaml", as_texts(overrides))
    if Path(recipe.model.path).is_dir():  # a copy of a hub model is compared by its content
        recipe = recipe.changed({"model.revision": None})
    if named_folder is None:
        return recipe, _newest_weights(run, recipe, finished_only)
    if not named_folder.is_dir():
        raise UserError(f"{run.folder} has saved nothing yet.")
    return recipe, named_folder


def _newest_weights(run: Run, recipe: Recipe, finished_only: bool) -> Path:
    """Return a finished run's result, or an unfinished run's newest checkpoint."""
    # A run whose upload failed has its result, but no finished.json.
    is_finished = run.read("finished.json") or "result_step" in run.read(EVALUATIONS)
    if is_finished:
        candidates = [run.result(recipe), *run.checkpoints()]
    elif finished_only:
        raise UserError(
            f"{run.folder} is not finished. Train it to its end, or name its best/ or a checkpoint."
        )
    else:
        candidates = [*run.checkpoints(), run.result(recipe)]
    for folder in candidates:
        if folder.is_dir() and not is_empty(folder):
            if not is_finished:
                tell(f"{run.folder} is not finished, so this uses {folder}.")
            return folder
    raise UserError(f"{run.folder} has saved nothing yet.")
