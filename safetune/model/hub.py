"""Finds a model's files: in a folder, in the hub's cache, or by downloading them."""

import json
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cache, partial
from http import HTTPStatus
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
from safetune.model.quantization_files import gptq_weight_files
from safetune.recipe.schema import ModelSection

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*", "NOTICE*"]
# A mirror may leave out what lies beside a model, such as a trainer's logs. Without one of these
# files, though, it would be another model.
NEEDED = re.compile(
    r"config|token|vocab|merges|template|index|\.(model|tiktoken|py|safetensors|bin)$"
)
DOWNLOAD_THREADS = 8
LISTING_TIMEOUT_SECONDS = 20


def model_folder(model: ModelSection, weights: bool = False) -> Path:
    """Return the folder with the model's config and tokenizer, and its weights if asked for.

    A hub model is downloaded. The hub's cache locks each file, so ranks that share a disk
    download it once. If the hub cannot be reached, a complete copy in the cache serves.
    """
    if _is_folder(model):
        if model.revision:
            raise UserError(f"model.revision is for hub models, and {model.path} is a folder.")
        return Path(model.path)
    if Path(model.path).is_file():
        raise UserError(
            f"model.path: {model.path} is a file. Give the folder that holds config.json."
        )
    if model.path.startswith(("/", ".", "~")) or model.path.count("/") > 1:
        raise UserError(f"model.path: there is no folder {model.path}.")
    with _explain_errors(model):
        try:
            return _download(model, weights=weights)
        except Exception as error:  # the HTTP client has no one exception for failing to connect
            if _is_outage(error):
                folder = _cached_folder(model, weights=weights)
                if folder:
                    return folder
            raise


def revision_of(model: ModelSection, folder: Path) -> str | None:
    """Return the commit that a hub model resolved to, or None for a local folder."""
    if _is_folder(model):
        return None
    return folder.name  # the cache names each snapshot after its commit


def bytes_to_download(model: ModelSection, folder: Path) -> int:
    """Return the size of the weight files that are not yet in the model's `folder`."""
    if _has_local_weights(model):
        return 0
    with _explain_errors(model):
        files = _listing(model.path, model.revision)
    total = 0
    for name in weight_files(folder, listed=files):
        if name in files and not (folder / name).exists():
            total += files[name].size or 0
    return total


def listed_digests(model: ModelSection) -> dict[str, str]:
    """Return the hub's SHA-256 of each weight file, by its name.

    The result is empty if the weights are at hand, or if the hub does not give all of them.
    """
    if _has_local_weights(model):
        return {}
    folder = model_folder(model)
    with _explain_errors(model):
        files = _listing(model.path, model.revision)
    digests = {name: file.lfs.sha256 for name, file in files.items() if file.lfs}
    names = weight_files(folder, listed=files)
    if any(name not in digests for name in names):
        return {}
    return {name: digests[name] for name in names}


def weight_files(folder: Path, listed: Collection[str] | None = None) -> list[str]:
    """Return the names of one set of weight files, of the several that a repository may hold.

    `listed` are the repository's files, where those are not all in `folder` yet. The index of a
    sharded checkpoint must be there, because only it knows the shards' names.
    """
    for name in "model.safetensors", "pytorch_model.bin", *gptq_weight_files(folder):
        exists = (folder / name).is_file() if listed is None else name in listed
        if exists:
            return [name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            try:
                return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise UserError(f"{index} is damaged. Copy or download it again.") from None
    return []


def _is_folder(model: ModelSection) -> bool:
    return Path(model.path).is_dir()


def _has_local_weights(model: ModelSection) -> bool:
    return _is_folder(model) or _cached_folder(model, weights=True) is not None


def _download(model: ModelSection, *, weights: bool) -> Path:
    files = _listing(model.path, model.revision)
    if "config.json" not in files:
        message = f"model.path: {model.path} has no config.json."
        if "adapter_config.json" in files:
            message += " It is an adapter: download it, and give it as adapter.init_from."
        raise UserError(message)
    with disable_progress_bars():
        folder = Path(hf_hub_download(model.path, "config.json", revision=model.revision)).parent
        _fetch_missing(model, folder, [name for name in files if _is_side_file(name, model)])
    if weights:
        names = weight_files(folder, listed=files)
        for name in names:
            if name not in files:
                raise UserError(
                    f"model.path: the index of {model.path} names {name}, "
                    "which is not in the repository."
                )
        _fetch_missing(model, folder, names)
    return folder


def _is_side_file(name: str, model: ModelSection) -> bool:
    """Return whether a file of the repository is downloaded even when the weights are not."""
    if "/" in name:
        return False
    if name.endswith(".py") and model.trust_remote_code:
        return True
    return any(fnmatch(name, pattern) for pattern in SMALL_FILES)


def _fetch_missing(model: ModelSection, folder: Path, names: Collection[str]) -> None:
    missing = [name for name in names if not (folder / name).exists()]
    with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
        list(pool.map(partial(_fetch, model, folder.name), missing))  # to raise their errors


def _fetch(model: ModelSection, commit: str, name: str) -> None:
    """Download one file. One that the hub lists but does not serve is skipped, if not `NEEDED`."""
    try:
        hf_hub_download(model.path, name, revision=commit)
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        status = _http_status(error)
        is_gated = isinstance(_http_error(error), errors.GatedRepoError)
        if is_gated or status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        if NEEDED.search(name):
            raise SafetuneError(
                f"model.path: {model.path}: the hub lists {name}, and does not serve it "
                f"(HTTP {status})."
            ) from None


@cache  # a job asks several times, and the hub limits requests
def _listing(path: str, revision: str | None) -> dict[str, RepoSibling]:
    """Return the repository's files by name.

    `HfApi.model_info` makes the same request, but does not wait for a busy hub.
    """
    validate_repo_id(path)
    url = f"{constants.ENDPOINT}/api/models/{path}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    response = http_backoff(
        "GET",
        url,
        params={"blobs": True},  # with sizes
        headers=build_hf_headers(),
        timeout=LISTING_TIMEOUT_SECONDS,
        retry_on_exceptions=(),  # with no network, the cache should serve at once
    )
    hf_raise_for_status(response)
    info = ModelInfo(**response.json())
    return {file.rfilename: file for file in info.siblings or []}


def _cached_folder(model: ModelSection, *, weights: bool) -> Path | None:
    """Return the model's folder in the hub's cache, if it has the config and any wanted weights."""
    try:
        config_path = hf_hub_download(
            model.path, "config.json", revision=model.revision, local_files_only=True
        )
    except errors.LocalEntryNotFoundError:
        return None
    folder = Path(config_path).parent
    names = weight_files(folder) if weights else ["config.json"]
    if names and all((folder / name).exists() for name in names):
        return folder
    return None


def _http_error(error: BaseException | None) -> errors.HfHubHTTPError | None:
    """Return the hub's answer behind an error. The library wraps some as "not in the cache"."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _http_status(error: BaseException) -> int | None:
    http_error = _http_error(error)
    if http_error is None:
        return None
    return http_error.response.status_code


def _is_outage(error: BaseException) -> bool:
    """Return whether the fault is in reaching the hub, and not in what was asked of it."""
    status = _http_status(error)
    if status is not None:
        is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return is_busy or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    unreachable = (
        errors.OfflineModeIsEnabled,
        errors.LocalEntryNotFoundError,
        ConnectionError,
        TimeoutError,
    )
    return isinstance(error, unreachable) or type(error).__module__.startswith("http")


@contextmanager
def _explain_errors(model: ModelSection) -> Iterator[None]:
    """Turn the errors of the hub's library into messages that say what to do."""
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"model.path: {model.path} is gated. "
            f"Accept its terms at https://huggingface.co/{model.path}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"model.path: {model.path} has no revision {model.revision}. Check model.revision."
        ) from None
    except Exception as error:
        if _is_outage(error):
            raise _outage_error(model, _http_status(error)) from None
        if _http_error(error) or isinstance(error, errors.HFValidationError):
            raise UserError(
                f"model.path: {model.path} is neither a folder nor a model that the hub will "
                "serve. Check the spelling; for a private model, run `hf auth login` or set "
                "HF_TOKEN."
            ) from None
        raise


def _outage_error(model: ModelSection, status: int | None) -> SafetuneError:
    """Return the error for a hub that answered with `status`, or with None did not answer."""
    if status is None:
        cause = "the hub cannot be reached"
        if constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE is set"
        return UserError(
            f"model.path: {model.path} is not in the cache, and {cause}. "
            "Connect once, or give a folder."
        )
    cause = "is failing"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        cause = "is limiting requests. A token (HF_TOKEN) raises the limit"
    return SafetuneError(
        f"model.path: {model.path} is not all in the cache, and the hub (HTTP {status}) {cause}. "
        "Try again later: what has arrived is kept."
    )
