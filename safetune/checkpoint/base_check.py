"""Refuses to put a run's result on another base model than the one that it was trained on."""

from pathlib import Path

from safetune.checkpoint.files import Identity
from safetune.checkpoint.identity import BASE_KEYS, FOLDER_NAME, base_identity, changed_weights
from safetune.errors import SafetuneError, UserError
from safetune.model.base import encoder_section
from safetune.model.fingerprint import digests_of
from safetune.recipe.schema import ModelSection, Recipe


def check_same_base(recipe: Recipe, saved: Identity, result: Path) -> None:
    """Raise `UserError` if the recipe's base is not the one that `saved` records."""
    if "settings" not in saved:
        return
    now = base_identity(recipe)
    changes = []
    for key in BASE_KEYS:
        changes += _differences(key, saved, now, recipe.model, result)
    if changes:
        lines = [
            f"{recipe.model.path} is not the base that {result} was trained on. It differs in:",
            *changes,
            "Put that base back, or say where it is with model.path=…",
        ]
        raise UserError("\n".join(lines))


def base_differences(one: Recipe, other: Recipe, result: Path) -> list[str]:
    """Return a line for each way in which two resolved recipes' bases differ.

    `result` is the first one's, and is named in an error.
    """
    identity = base_identity(one)
    identity["settings"]["model.revision"] = one.model.revision
    other_identity = base_identity(other)
    lines = []
    for key in BASE_KEYS:
        lines += _differences(key, identity, other_identity, other.model, result)
    return lines


def _differences(
    key: str, saved: Identity, now: Identity, model: ModelSection, result: Path
) -> list[str]:
    """Return a line for each way in which the model that this key names has changed."""
    saved_name = saved["settings"].get(key)
    name = now["settings"][key]
    saved_digests = saved.get("weights", {}).get(key)
    was_folder = str(saved_name).startswith(FOLDER_NAME)
    is_folder = str(name).startswith(FOLDER_NAME)
    renamed = []
    if name != saved_name:
        renamed = [f"  {key}: {saved_name} -> {name}"]

    if not (saved_name and name) or (was_folder and not saved_digests):
        return renamed  # there are no weights to compare
    if was_folder and is_folder:
        assert saved_digests
        return changed_weights(Identity(weights={key: saved_digests}), now) or renamed

    # A hub model may have been copied to a folder, or a folder uploaded.
    if key == "model.path":
        saved_revision = saved["settings"].get("model.revision")
    else:
        saved_revision = None
        model = encoder_section(model)
    if not renamed and saved_revision == model.revision:
        return []
    if not saved_digests:
        try:
            saved_digests = digests_of(ModelSection(path=saved_name, revision=saved_revision))
        except SafetuneError as error:
            raise UserError(
                f"{model.path} cannot be compared with the run's base. {error} "
                f"A copy of {result} outside its run is taken on trust."
            ) from None
    if sorted(saved_digests.values()) == sorted(digests_of(model).values()):
        return []
    return [f"  {key}: the weights are not those of {saved_name}"]
