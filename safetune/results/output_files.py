"""The files that `--output` names. A command replaces only what it wrote itself, and never one of its inputs."""

import glob
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from safetune.disk import cache_folder, file_digest, write_text
from safetune.errors import SafetuneError, UserError
from safetune.recipe.schema import Json


def checked_output(
    output: str | Path, is_ours: Callable[[Path], bool], inputs: Iterable[str] = ()
) -> Path:
    """Where to write. `is_ours` knows an earlier output of the command. `inputs` are files, folders or globs."""
    path = Path(output).expanduser()
    cure = "Give a new file's name."
    if path.is_dir():
        raise UserError(f"--output: {output} is a folder. {cure}")
    if path.is_file() and any(_is_among(path, given) for given in inputs):
        raise UserError(f"--output: {output} is the input. {cure}")
    # An empty file, as mktemp makes one, has nothing to lose.
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
        raise UserError(
            f"--output: {output} exists, and is not as this command wrote it. {cure} Or remove it."
        )
    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"--output: {output} cannot be written. Give another.")
    return path


def _is_among(path: Path, given: str) -> bool:
    for name in [given, *glob.glob(given, recursive=True)]:
        if os.path.exists(name) and (
            path.samefile(name) or path.resolve().is_relative_to(Path(name).resolve())
        ):
            return True
    return False


def write_answers(path: Path, records: list[Json]) -> None:
    """As JSON lines. They look like any other rows, so the cache keeps their digest to know them by."""
    write_text(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    with suppress(SafetuneError):  # without a cache, the file is only never replaced
        write_text(_receipt(path), file_digest(path))


def are_our_answers(path: Path) -> bool:
    """Whether `write_answers` wrote this file, and nobody has changed it since."""
    receipt = _receipt(path)
    with suppress(OSError):
        return receipt.read_text() == file_digest(path)
    return False


def _receipt(path: Path) -> Path:
    return cache_folder("outputs") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
