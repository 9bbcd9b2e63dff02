"""Uploads a result to the hub, when the recipe asks for it."""

import glob
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from safetune.cluster.topology import tell
from safetune.errors import SafetuneError, UserError, first_line
from safetune.recipe.schema import Recipe


def check_can_publish(recipe: Recipe) -> None:
    """Refuse an upload that could not succeed or would go astray, before any training."""
    if recipe.push_to_hub is None:
        return
    try:
        validate_repo_id(recipe.push_to_hub)
    except HFValidationError:
        raise UserError(
            f"push_to_hub: {recipe.push_to_hub!r} is not a repository such as name/model."
        ) from None
    if not get_token():
        raise UserError("push_to_hub needs a token. Run `hf auth login` or set HF_TOKEN.")
    try:
        name = recipe.push_to_hub
        if "/" not in name:  # the hub would look such a name up as someone else's
            name = f"{HfApi().whoami()['name']}/{name}"
        _check_visibility(name, recipe.push_to_hub_public)
    except UserError:
        raise
    except Exception as error:
        # The hub may be back by the end of the run, and nothing is uploaded without this check.
        tell(
            f"push_to_hub: the hub could not be asked ({first_line(error)}). "
            "It is asked again before the upload."
        )


def publish(recipe: Recipe, folder: Path, files: list[Path] | None = None) -> None:
    """Upload these `files` of the folder, by default all."""
    if recipe.push_to_hub is None:
        return
    names = None
    if files is not None:
        names = [glob.escape(file.relative_to(folder).as_posix()) for file in files]
    try:
        repository = HfApi().create_repo(
            recipe.push_to_hub, private=not recipe.push_to_hub_public, exist_ok=True
        )
        # It may have changed during the run.
        _check_visibility(repository.repo_id, recipe.push_to_hub_public)
        HfApi().upload_folder(repo_id=repository.repo_id, folder_path=folder, allow_patterns=names)
    except UserError as error:
        raise UserError(f"{folder} is saved, and was not pushed. {error}") from None
    except Exception as error:  # whatever went wrong, the result is safe on disk
        cause = first_line(error)
        raise SafetuneError(
            f"{folder} is saved, but pushing failed ({cause}). The same command tries again."
        ) from None
    print(f"Pushed to {repository.url}.")


def _check_visibility(name: str, wanted_public: bool) -> None:
    """Creating a repository that exists leaves it as it is, whatever was asked for."""
    try:
        is_public = not HfApi().model_info(name, timeout=20).private
    except RepositoryNotFoundError:
        return
    if is_public and not wanted_public:
        raise UserError(
            f"push_to_hub: {name} is public, so anyone could download the result. "
            "Make it private, name another, or set push_to_hub_public=true."
        )
    if wanted_public and not is_public:
        raise UserError(
            f"push_to_hub: {name} is private. Make it public, or remove push_to_hub_public."
        )
