"""The files that `--output` names. A command replaces only what it wrote, and never an input."""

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
    """Return the path to write to, or raise `UserError` if writing there could lose something.

    `is_ours` recognises an earlier output of the command. `inputs` are files, folders or globs.
    """
    path = Path(output).expanduser()
    remedy = "Give a new file's name."
    if path.is_dir():
        raise UserError(f"--output: {output} is a folder. {remedy}")
    if path.is_file() and any(_is_among(path, given) for given in inputs):
        raise UserError(f"--output: {output} is the input. {remedy}")
    # An empty file, as mktemp makes one, has nothing to lose.
    is_replaceable = path.is_file() and (path.stat().st_size == 0 or is_ours(path))
    if path.exists() and not is_replaceable:
        raise UserError(
            f"--output: {output} exists, and is not as this command wrote it. "
            f"{remedy} Or remove it."
        )

    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"--output: {output} cannot be written. Give another.")
    return path


def _is_among(path: Path, given: str) -> bool:
    """Whether the path is the file, lies in the folder or matches the glob that is `given`."""
    for name in [given, *glob.glob(given, recursive=True)]:
        if not os.path.exists(name):
            continue
        if path.samefile(name) or path.resolve().is_relative_to(Path(name).resolve()):
            return True
    return False


def write_answers(path: Path, records: list[Json]) -> None:
    """Write JSON lines. They look like any other rows, so a receipt in the cache marks them."""
    write_text(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    with suppress(SafetuneError):  # without a receipt, the file is just never replaced
        write_text(_receipt_path(path), file_digest(path))


def are_our_answers(path: Path) -> bool:
    """Whether `write_answers` wrote this file, and nobody has changed it since."""
    receipt = _receipt_path(path)
    with suppress(OSError):
        return receipt.read_text() == file_digest(path)
    return False


def _receipt_path(path: Path) -> Path:
    return cache_folder("outputs") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
