"""Finds a model's files: in a folder, in the hub's cache, or by downloading them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from safetune.errors import UserError
from safetune.recipe.schema import ModelSection

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# In order of preference: a repository often holds the same weights several times.
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin"]


def model_folder(model: ModelSection, weights: bool = False) -> Path:
    """The folder with the model's config and tokenizer, and its weights if asked for.

    The hub's cache locks each file, so ranks that share a disk download it once.
    """
    if Path(model.path).is_dir():
        if model.revision:
            raise UserError(f"model.revision is for hub models, and {model.path} is a folder.")
        return Path(model.path)
    if Path(model.path).is_file():
        raise UserError(f"model.path: {model.path} is a file. Give the folder that holds config.json.")
    if model.path.startswith(("/", ".", "~")) or model.path.count("/") > 1:
        raise UserError(f"model.path: there is no folder {model.path}.")
    patterns = SMALL_FILES + (["*.py"] if model.trust_remote_code else [])
    with _explained(model):
        files = _remote_files(model)
        if files is None:
            return _cached_folder(model)
        wanted = [name for name in files if "/" not in name and any(fnmatch(name, p) for p in patterns)]
        with disable_progress_bars():  # it would draw one for cached files too
            folder = Path(snapshot_download(model.path, revision=model.revision, allow_patterns=wanted))
        if missing := [name for name in _weight_files(files) if weights and not (folder / name).exists()]:
            snapshot_download(model.path, revision=folder.name, allow_patterns=missing)
        return folder


def revision_of(model: ModelSection, folder: Path) -> str | None:
    """The commit that a hub model resolved to. The cache names each snapshot after its commit."""
    return None if Path(model.path).is_dir() else folder.name


def bytes_to_download(model: ModelSection, folder: Path) -> int:
    if Path(model.path).is_dir():
        return 0
    with _explained(model):
        files = _remote_files(model) or {}
    return sum(files[name] for name in _weight_files(files) if not (folder / name).exists())


def _weight_files(files: dict[str, int]) -> list[str]:
    by_kind = ([name for name in files if fnmatch(name, pattern)] for pattern in WEIGHT_FILES)
    return next((names for names in by_kind if names), [])


def _remote_files(model: ModelSection) -> dict[str, int] | None:
    """Each file's size, or None when the hub cannot be reached."""
    if constants.HF_HUB_OFFLINE:
        return None
    try:
        info = HfApi().model_info(model.path, revision=model.revision, files_metadata=True, timeout=20)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):
            raise
        return None
    except Exception:  # the HTTP client's many kinds of failing to connect
        return None
    return {file.rfilename: file.size or 0 for file in info.siblings or []}


def _cached_folder(model: ModelSection) -> Path:
    cached = snapshot_download(model.path, revision=model.revision, local_files_only=True, allow_patterns="config.json")
    return Path(cached)


@contextmanager
def _explained(model: ModelSection) -> Iterator[None]:
    name = f"model.path: {model.path}"
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{model.path}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision {model.revision}. Check model.revision.") from None
    except errors.LocalEntryNotFoundError:
        cause = "HF_HUB_OFFLINE is set" if os.environ.get("HF_HUB_OFFLINE") else "the hub cannot be reached"
        raise UserError(f"{name} is not in the cache, and {cause}. Connect once, or give a folder.") from None
    except (errors.HfHubHTTPError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model that the hub will serve. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
