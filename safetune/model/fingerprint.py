"""Tells one model's folder from another by what it holds."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from safetune.cluster.topology import tell
from safetune.cluster.watchdog import note_read_from_disk
from safetune.disk import cache_folder, file_digest, write_text
from safetune.errors import SafetuneError, UserError
from safetune.model.hub import listed_digests, model_folder, weight_files
from safetune.recipe.schema import ModelSection

GIB = 2**30
END_BYTES = 2**20
LARGE = 2**28  # bytes: the digest of a larger file is cached
ANNOUNCED_BYTES = 20 * GIB  # reading more than this takes long enough to tell the user
READING_THREADS = 8
SHA_256 = re.compile("[0-9a-f]{64}")


def ends_fingerprint(folder: Path) -> str:
    """Return a short digest of the config, and of the first and last MiB of each weight file.

    Checkpoints of every version store this one.
    """
    paths: list[Path] = []
    for pattern in "config.json", "*.safetensors", "pytorch_model*.bin":
        paths += folder.glob(pattern)
    digest = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            digest.update(file.read(END_BYTES))
            file.seek(max(path.stat().st_size - END_BYTES, 0))
            digest.update(file.read())
    return digest.hexdigest()[:12]


def weight_digests(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each weight file, by its name.

    Two merges of one base may differ in only a few rows, so no sample of the files would do.
    """
    names = weight_files(folder)
    paths = [folder / name for name in names]
    try:
        unread_bytes = sum(path.stat().st_size for path in paths if not _cache_entry(path).exists())
        if unread_bytes > ANNOUNCED_BYTES:
            tell(
                f"Reading the {unread_bytes / GIB:,.0f} GiB in {folder} once, "
                "to recognise these weights later."
            )
        with ThreadPoolExecutor(READING_THREADS) as pool:
            return dict(zip(names, pool.map(_digest, paths), strict=True))
    except OSError as error:
        raise UserError(
            f"{error.filename} is missing or damaged ({error.strerror}). Copy it again."
        ) from None


def digests_of(model: ModelSection) -> dict[str, str]:
    """Return `weight_digests` for a folder or a hub model.

    A hub model is downloaded only if the hub does not list its digests.
    """
    return listed_digests(model) or weight_digests(model_folder(model, weights=True))


def _cache_entry(path: Path) -> Path:
    """Return where the digest of this version of the file is cached."""
    stat = path.stat()
    version = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    name = hashlib.sha256(version.encode(errors="replace")).hexdigest()[:32]
    return cache_folder("digests") / name


def _digest(path: Path) -> str:
    entry = _cache_entry(path)
    if entry.exists():
        digest = entry.read_text(errors="replace")
        if SHA_256.fullmatch(digest):  # else the cache is damaged
            return digest
    digest = file_digest(path)
    note_read_from_disk()  # all of a large model's files may take longer than `train.timeout`
    if path.stat().st_size > LARGE:
        with suppress(SafetuneError):  # without a cache it only takes longer
            write_text(entry, digest)
    return digest
