"""Opening files as people save them: compressed or not, in any usual encoding, with any line ends."""

import io
import itertools
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from safetune.data.rows import MAX_ROW_CHARS, TOO_LARGE, Row
from safetune.errors import UserError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content, decompressed."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
            if len(names) != 1:
                raise UserError(f"{path}: is a zip of {len(names)} files, not of one. Unpack it.")
            with archive.open(names[0]) as file:
                yield file
    else:  # with no name to go by, xopen goes by the content: browsers unpack a file and keep its name
        with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as unpacked:
            yield unpacked


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARS:
                raise UserError(f"{path} line {number}: {TOO_LARGE}.")
            # Joined files have byte order marks inside, and DOS programs end a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")


def read_plain_text(path: Path, encoding: str, unit: str) -> Iterator[Row]:
    """A row for each `unit`: line, paragraph or file."""
    lines = enumerate(read_lines(path, encoding), 1)
    same_row = {
        "line": lambda numbered: numbered[0],
        "paragraph": lambda numbered: not numbered[1].strip(),
        "file": lambda numbered: 0,
    }
    for _, group in itertools.groupby(lines, same_row[unit]):
        number, first = next(group)
        parts, size = [first], len(first)
        for _, line in group:  # noqa: B031 (the rest of the group)
            parts.append(line)
            size += len(line)
            if size > MAX_ROW_CHARS:
                raise UserError(f"{path} line {number}: {TOO_LARGE}, with data.text_rows: paragraph.")
        if text := "".join(parts).lstrip("\n").rstrip():
            yield Row(number, {"text": text})
