"""Opens files as people save them: compressed or not, with any byte order mark and line ends."""

import codecs
import io
import itertools
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet
from xopen import xopen

from safetune.data.readers.bookmarks import START, Bookmark
from safetune.data.rows import MAX_ROW_CHARS, TOO_LARGE, Row
from safetune.errors import UserError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
HEAD_BYTES = 2**20  # The encoding is checked on so many bytes.
BYTE_ORDER_MARK = "\ufeff"
CTRL_Z = "\x1a"
# How much of a file an error shows around the first byte that is not Unicode.
BYTES_SHOWN_BEFORE = 20
BYTES_SHOWN_AFTER = 40


def is_compressed(path: Path) -> bool:
    """Return whether the file's name says that it is compressed."""
    return path.suffix.lower() in COMPRESSED


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open the file's content as a binary stream, decompressed."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(_only_member(archive, path)) as file:
            yield file
        return
    # Browsers unpack a file and keep its name. Given no name, xopen goes by the content.
    with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
        yield file


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [
        name
        for name in archive.namelist()
        if not name.startswith("__MACOSX/") and not name.endswith("/")
    ]
    if len(names) != 1:
        raise UserError(f"{path}: is a zip of {len(names)} files, not of one. Unpack it.")
    return names[0]


def read_head(path: Path) -> bytes:
    """Return the first `HEAD_BYTES` of the file's content."""
    with open_bytes(path) as file:
        return file.read(HEAD_BYTES)


def unicode_encoding(path: Path) -> str:
    """Return which of UTF-8, -16 and -32 the file is in, and refuse any other file.

    A code page is never guessed. `Győr` in one is `Gyõr` in another, both look like text, and
    among English rows a detector is as confident of the wrong one as of the right one.
    """
    head = read_head(path)
    encoding = json.detect_encoding(head)
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        decoder.decode(head, final=len(head) < HEAD_BYTES)
    except UnicodeDecodeError as error:
        raise UserError(_ask_for_encoding(path, error)) from None
    return encoding


def _ask_for_encoding(path: Path, error: UnicodeDecodeError) -> str:
    """Show the first doubtful words in the likeliest encoding, so that the user can judge it."""
    line = error.object.count(b"\n", 0, error.start) + 1
    likeliest = chardet.detect(error.object, prefer_superset=True)["encoding"] or "cp1252"
    name = codecs.lookup(likeliest).name
    start = max(error.start - BYTES_SHOWN_BEFORE, 0)
    words = error.object[start : error.start + BYTES_SHOWN_AFTER].decode(name, errors="replace")
    return (
        f"{path} line {line}: is not {error.encoding.upper()}. Read as {name}, it has {words!r}. "
        f"If that is right, give the source as {{path: {path}, encoding: {name}}}. "
        "Else name its encoding, or save it as UTF-8."
    )


@contextmanager
def open_text(path: Path, encoding: str, start: Bookmark = START) -> Iterator[TextIO]:
    """Open the file as text, at the line of `start`.

    A wrong byte becomes a lone surrogate, which makes its row bad.
    """
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        if start.offset:
            text.seek(start.offset)
        yield text


def bookmark_of_line(path: Path, encoding: str, line: int, earlier: Bookmark) -> Bookmark | None:
    """Return the bookmark of a line that follows `earlier`, or None if the file cannot seek."""
    with open_text(path, encoding, earlier) as file:
        if is_compressed(path) or not file.seekable():
            return None
        for _ in range(line - earlier.line):
            file.readline()
        return Bookmark(line, line, file.tell())


def read_lines(path: Path, encoding: str, start: Bookmark = START) -> Iterator[str]:
    """Yield each line with its line break, which is always `\\n`."""
    with open_text(path, encoding, start) as file:
        for number in itertools.count(start.line):
            line = file.readline(MAX_ROW_CHARS + 1)
            if not line:
                return
            if len(line) > MAX_ROW_CHARS:
                raise UserError(f"{path} line {number}: {TOO_LARGE}.")
            # Joined files have byte order marks inside, and DOS programs end a file with Ctrl-Z.
            yield line.lstrip(BYTE_ORDER_MARK).rstrip(CTRL_Z)


def read_plain_text(path: Path, encoding: str, unit: str, start: Bookmark) -> Iterator[Row]:
    """Yield a row with the column `text` for each `unit`: a line, a paragraph or the file."""
    first_line = start.line
    lines: list[str] = []
    size = 0
    for number, line in enumerate(read_lines(path, encoding, start), start.line):
        lines.append(line)
        size += len(line)
        if size > MAX_ROW_CHARS:
            raise UserError(
                f"{path} line {first_line}: {TOO_LARGE}, with data.text_rows: paragraph."
            )
        if unit == "line" or (unit == "paragraph" and not line.strip()):
            yield from _text_row(first_line, lines)
            first_line = number + 1
            lines = []
            size = 0
    yield from _text_row(first_line, lines)


def _text_row(number: int, lines: list[str]) -> Iterator[Row]:
    """Yield the lines as one row, unless they are blank."""
    text = "".join(lines).lstrip("\n").rstrip()
    if text:
        yield Row(number, {"text": text})
