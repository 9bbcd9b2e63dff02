"""Uploads a result to the hub: when training ends, or for `safetune push`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from safetune.cluster.topology import tell
from safetune.errors import SafetuneError, UserError, first_line
from safetune.export.model_card import CARD_FILE
from safetune.recipe.schema import Recipe
from safetune.results.provenance import current_card


@dataclass(frozen=True)
class Upload:
    """Where a result goes, and the names of the options by which the user said so."""

    repository: str
    is_public: bool
    is_adapter: bool  # else it is a whole model
    option: str = "push_to_hub"
    public_option: str = "push_to_hub_public=true"


def check_can_publish(recipe: Recipe) -> None:
    """Refuse a recipe's upload that could not succeed or would go astray, before any training."""
    if recipe.push_to_hub:
        check_upload(_upload_of(recipe))


def publish(recipe: Recipe, folder: Path, files: list[Path]) -> None:
    """Upload these `files` of a run's result, if its recipe asks for that."""
    if recipe.push_to_hub:
        send(_upload_of(recipe), folder, files, current_card(recipe, folder), saved_in=folder)


def check_upload(upload: Upload) -> None:
    """Raise `UserError` for a bad name, a missing token, or a repository that does not suit."""
    name = upload.repository
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UserError(
            f"{upload.option}: {name!r} is not a repository such as name/model."
        ) from None
    if not get_token():
        raise UserError(f"{upload.option} needs a token. Run `hf auth login` or set HF_TOKEN.")
    try:
        if "/" not in name:  # the hub would look such a name up as someone else's
            name = f"{HfApi().whoami()['name']}/{name}"
        _check_repository(name, upload)
    except UserError:
        raise
    except Exception as error:
        # The hub may be back by the end of the run, and nothing is uploaded without this check.
        tell(
            f"{upload.option}: the hub could not be asked ({first_line(error)}). "
            "It is asked again before the upload."
        )


def send(upload: Upload, folder: Path, files: list[Path], card: str, saved_in: Path) -> None:
    """Upload these `files` of the folder, with `card` as the README.md."""
    try:
        repository = HfApi().create_repo(
            upload.repository, private=not upload.is_public, exist_ok=True
        )
        _check_repository(repository.repo_id, upload)  # it may have changed in the meantime
        # Links, since the folder may be read-only, and holds files that must stay here.
        with tempfile.TemporaryDirectory(prefix="safetune-") as links:
            Path(links, CARD_FILE).write_text(card, encoding="utf-8")
            for file in files:
                link = Path(links, file.relative_to(folder))
                link.parent.mkdir(parents=True, exist_ok=True)
                if not link.exists():
                    link.symlink_to(file.absolute())
            HfApi().upload_folder(repo_id=repository.repo_id, folder_path=links)
    except UserError as error:
        raise UserError(f"{saved_in} is saved, and was not pushed. {error}") from None
    except Exception as error:  # whatever went wrong, the result is safe on disk
        cause = first_line(error)
        raise SafetuneError(
            f"{saved_in} is saved, but pushing failed ({cause}). The same command tries again."
        ) from None
    visibility = "public" if upload.is_public else "private"
    print(f"Pushed to {repository.url}, which is {visibility}.")


def _upload_of(recipe: Recipe) -> Upload:
    is_adapter = recipe.adapter.method != "none"
    return Upload(str(recipe.push_to_hub), recipe.push_to_hub_public, is_adapter)


def _check_repository(name: str, upload: Upload) -> None:
    """Creating a repository that exists leaves it as it is, whatever was asked for."""
    try:
        repository = HfApi().model_info(name, timeout=20)
    except RepositoryNotFoundError:
        return
    is_public = not repository.private
    if is_public and not upload.is_public:
        raise UserError(
            f"{upload.option}: {name} is public, so anyone could download the result. "
            f"Make it private, name another, or add {upload.public_option}."
        )
    if upload.is_public and not is_public:
        raise UserError(
            f"{upload.option}: {name} is private. Make it public, or remove {upload.public_option}."
        )

    # From a repository with both, transformers may load the adapter on top of the merged model.
    present = {file.rfilename for file in repository.siblings or ()}
    if upload.is_adapter and {"model.safetensors", "model.safetensors.index.json"} & present:
        raise UserError(f"{upload.option}: {name} holds a whole model. Name another.")
    if not upload.is_adapter and "adapter_config.json" in present:
        raise UserError(f"{upload.option}: {name} holds an adapter. Name another.")
