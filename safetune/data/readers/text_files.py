"""Opening files as people save them: compressed or not, with or without a byte order mark, with any line ends."""

import codecs
import io
import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet
from xopen import xopen

from safetune.data.rows import MAX_ROW_CHARS, TOO_LARGE, Row
from safetune.errors import UserError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
HEAD_BYTES = 2**20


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


def read_head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(HEAD_BYTES)


def unicode_encoding(path: Path) -> str:
    """UTF-8, -16 or -32. A code page is never guessed: `Győr` in one is `Gyõr` in another, and both look like text."""
    head = read_head(path)
    encoding = json.detect_encoding(head)
    try:
        codecs.getincrementaldecoder(encoding)().decode(head, final=len(head) < HEAD_BYTES)
    except UnicodeDecodeError as error:
        raise UserError(_ask_for_encoding(path, error)) from None
    return encoding


def _ask_for_encoding(path: Path, error: UnicodeDecodeError) -> str:
    """Shows the first doubtful words in the likeliest encoding, so that the user can tell whether it is right."""
    line = error.object.count(b"\n", 0, error.start) + 1
    likeliest = chardet.detect(error.object, prefer_superset=True)["encoding"] or "cp1252"
    name = codecs.lookup(likeliest).name
    words = error.object[max(error.start - 20, 0) : error.start + 40].decode(name, errors="replace")
    return (
        f"{path} line {line}: is not {error.encoding.upper()}. Read as {name}, it has {words!r}. If that is right, "
        f"give the source as {{path: {path}, encoding: {name}}}. Else name its encoding, or save it as UTF-8."
    )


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
                raise UserError(
                    f"{path} line {number}: {TOO_LARGE}, with data.text_rows: paragraph."
                )
        if text := "".join(parts).lstrip("\n").rstrip():
            yield Row(number, {"text": text})
