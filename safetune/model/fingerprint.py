"""Tells a model's folder from another by what it holds."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from safetune.cluster.topology import tell
from safetune.disk import cache_folder, file_digest, write_text
from safetune.errors import SafetuneError, UserError
from safetune.model.hub import listed_digests, model_folder, weight_files
from safetune.recipe.schema import ModelSection

LARGE = 2**28


def ends_fingerprint(folder: Path) -> str:
    """Of the config, and of both ends of each weight file. Every checkpoint has this one."""
    digest = hashlib.sha256()
    for path in sorted(
        p
        for name in ("config.json", "*.safetensors", "pytorch_model*.bin")
        for p in folder.glob(name)
    ):
        with path.open("rb") as file:
            digest.update(file.read(2**20))
            file.seek(max(path.stat().st_size - 2**20, 0))
            digest.update(file.read())
    return digest.hexdigest()[:12]


def weight_digests(folder: Path) -> dict[str, str]:
    """The SHA-256 of each weight file. Two merges of one base may differ in a few rows, so no sample would do."""
    names = weight_files(folder, lambda name: (folder / name).is_file())
    try:
        unread = sum(
            path.stat().st_size
            for path in map(folder.joinpath, names)
            if not _note_of(path).exists()
        )
        if unread > 20 * 2**30:
            tell(
                f"Reading the {unread / 2**30:,.0f} GiB in {folder} once, to recognise these weights later."
            )
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(names, pool.map(_digest, map(folder.joinpath, names)), strict=True))
    except OSError as error:
        raise UserError(
            f"{error.filename} is missing or damaged ({error.strerror}). Copy it again."
        ) from None


def digests_of(model: ModelSection) -> dict[str, str]:
    """The same for a folder or a hub model, which is downloaded only if the hub does not list them."""
    return listed_digests(model) or weight_digests(model_folder(model, weights=True))


def _note_of(path: Path) -> Path:
    stat = path.stat()
    version = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return (
        cache_folder("digests") / hashlib.sha256(version.encode(errors="replace")).hexdigest()[:32]
    )


def _digest(path: Path) -> str:
    if (note := _note_of(path)).exists():
        return note.read_text()
    digest = file_digest(path)
    if path.stat().st_size > LARGE:
        with suppress(SafetuneError):  # without a cache it only takes longer
            write_text(note, digest)
    return digest
