"""Finds a model's files: in a folder, in the hub's cache, or by downloading them."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import ModelInfo, constants, errors, hf_hub_download
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import (
    build_hf_headers,
    disable_progress_bars,
    hf_raise_for_status,
    http_backoff,
    validate_repo_id,
)

from safetune.errors import SafetuneError, UserError
from safetune.recipe.schema import ModelSection

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*", "NOTICE*"]
# A mirror may leave out what lies beside a model, such as a trainer's logs. Without one of these it would be another.
NEEDED = re.compile(
    r"config|token|vocab|merges|template|index|\.(model|tiktoken|py|safetensors|bin)$"
)


def model_folder(model: ModelSection, weights: bool = False) -> Path:
    """The folder with the model's config and tokenizer, and its weights if asked for.

    The hub's cache locks each file, so ranks that share a disk download it once.
    """
    if Path(model.path).is_dir():
        if model.revision:
            raise UserError(f"model.revision is for hub models, and {model.path} is a folder.")
        return Path(model.path)
    if Path(model.path).is_file():
        raise UserError(
            f"model.path: {model.path} is a file. Give the folder that holds config.json."
        )
    if model.path.startswith(("/", ".", "~")) or model.path.count("/") > 1:
        raise UserError(f"model.path: there is no folder {model.path}.")
    with _explained(model):
        try:
            return _download(model, weights)
        except Exception as error:  # the HTTP client has no one kind for failing to connect
            if _is_outage(error) and (folder := _cached_folder(model, weights)):
                return folder
            raise


def revision_of(model: ModelSection, folder: Path) -> str | None:
    """The commit that a hub model resolved to. The cache names each snapshot after its commit."""
    return None if Path(model.path).is_dir() else folder.name


def bytes_to_download(model: ModelSection, folder: Path) -> int:
    if Path(model.path).is_dir() or _cached_folder(model, weights=True):
        return 0
    with _explained(model):
        files = _listing(model.path, model.revision)
    absent = [
        name for name in weight_files(folder, files.__contains__) if not (folder / name).exists()
    ]
    return sum(files[name].size or 0 for name in absent if name in files)


def listed_digests(model: ModelSection) -> dict[str, str]:
    """The hub's SHA-256 of each weight file. Empty if the weights are at hand, or the hub does not give them all."""
    if Path(model.path).is_dir() or _cached_folder(model, weights=True):
        return {}
    folder = model_folder(model)
    with _explained(model):
        files = _listing(model.path, model.revision)
    digests = {name: file.lfs.sha256 for name, file in files.items() if file.lfs}
    names = weight_files(folder, files.__contains__)
    if not digests.keys() >= set(names):
        return {}
    return {name: digests[name] for name in names}


def weight_files(folder: Path, exists: Callable[[str], bool]) -> list[str]:
    """One set, since a repository often holds the same weights several times. Only its index knows a shard's name."""
    for name in "model.safetensors", "pytorch_model.bin":
        if exists(name):
            return [name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise UserError(f"{index} is damaged. Copy or download it again.") from None
    return []


def _download(model: ModelSection, weights: bool) -> Path:
    files = _listing(model.path, model.revision)
    if "config.json" not in files:
        hint = " It is an adapter: download it, and give it as adapter.init_from."
        raise UserError(
            f"model.path: {model.path} has no config.json.{hint if 'adapter_config.json' in files else ''}"
        )
    patterns = SMALL_FILES + (["*.py"] if model.trust_remote_code else [])
    with disable_progress_bars():
        folder = Path(hf_hub_download(model.path, "config.json", revision=model.revision)).parent
        _fetch(
            model,
            folder,
            [name for name in files if "/" not in name and any(fnmatch(name, p) for p in patterns)],
        )
    if weights:
        names = weight_files(folder, files.__contains__)
        if absent := [name for name in names if name not in files]:
            raise UserError(
                f"model.path: the index of {model.path} names {absent[0]}, which is not in the repository."
            )
        _fetch(model, folder, names)
    return folder


def _fetch(model: ModelSection, folder: Path, names: Collection[str]) -> None:
    def fetch(name: str) -> None:
        try:
            hf_hub_download(model.path, name, revision=folder.name)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            refusal = _refusal(error)
            status = refusal.response.status_code if refusal else None
            if status not in (403, 404) or isinstance(refusal, errors.GatedRepoError):
                raise
            if NEEDED.search(name):
                cause = f"the hub lists {name}, and does not serve it (HTTP {status})"
                raise SafetuneError(f"model.path: {model.path}: {cause}.") from None

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, [name for name in names if not (folder / name).exists()]))


@cache  # a job asks several times, and the hub limits requests
def _listing(path: str, revision: str | None) -> dict[str, RepoSibling]:
    """Each file by its name. `HfApi.model_info` makes the same request, but does not wait for a busy hub."""
    validate_repo_id(path)
    url = f"{constants.ENDPOINT}/api/models/{path}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    response = http_backoff(
        "GET",
        url,
        params={"blobs": True},  # with sizes
        headers=build_hf_headers(),
        timeout=20,
        retry_on_exceptions=(),  # with no network, the cache should serve at once
    )
    hf_raise_for_status(response)
    info = ModelInfo(**response.json())
    return {file.rfilename: file for file in info.siblings or []}


def _cached_folder(model: ModelSection, weights: bool) -> Path | None:
    with suppress(errors.LocalEntryNotFoundError):
        folder = Path(
            hf_hub_download(
                model.path, "config.json", revision=model.revision, local_files_only=True
            )
        ).parent
        names = (
            weight_files(folder, lambda name: (folder / name).exists())
            if weights
            else ["config.json"]
        )
        if names and all((folder / name).exists() for name in names):
            return folder
    return None


def _refusal(error: BaseException | None) -> errors.HfHubHTTPError | None:
    """The hub's answer behind an error. The library wraps some in "not in the cache"."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _is_busy(error: BaseException) -> bool:
    refusal = _refusal(error)
    return refusal is not None and (
        refusal.response.status_code in (408, 429) or refusal.response.status_code >= 500
    )


def _is_outage(error: BaseException) -> bool:
    """Whether the fault is in reaching the hub, and not in what was asked of it."""
    if _refusal(error):
        return _is_busy(error)
    unreachable = (
        errors.OfflineModeIsEnabled,
        errors.LocalEntryNotFoundError,
        ConnectionError,
        TimeoutError,
    )
    return isinstance(error, unreachable) or type(error).__module__.startswith("http")


@contextmanager
def _explained(model: ModelSection) -> Iterator[None]:
    name = f"model.path: {model.path}"
    try:
        yield
    except errors.GatedRepoError:
        cure = f"Accept its terms at https://huggingface.co/{model.path}, then run `hf auth login` or set HF_TOKEN."
        raise UserError(f"{name} is gated. {cure}") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision {model.revision}. Check model.revision.") from None
    except Exception as error:
        if (refusal := _refusal(error)) and _is_busy(error):
            status = refusal.response.status_code
            cause = (
                "is limiting requests. A token (HF_TOKEN) raises the limit"
                if status == 429
                else "is failing"
            )
            raise SafetuneError(
                f"{name} is not all in the cache, and the hub (HTTP {status}) {cause}. "
                "Try again later: what has arrived is kept."
            ) from None
        if _is_outage(error):
            cause = (
                "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the hub cannot be reached"
            )
            raise UserError(
                f"{name} is not in the cache, and {cause}. Connect once, or give a folder."
            ) from None
        if refusal or isinstance(error, errors.HFValidationError):
            cure = "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            raise UserError(
                f"{name} is neither a folder nor a model that the hub will serve. {cure}"
            ) from None
        raise
