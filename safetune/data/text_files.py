"""Opening files as people save them: compressed or not, in any usual encoding, with any line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from safetune.data.rows import MAX_ROW_CHARS, TOO_LARGE, Row
from safetune.errors import UserError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def open_bytes(path: Path) -> Any:
    """The file's content, decompressed. Its first bytes tell how, because names can be wrong."""
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P)", magic):
        return bz2.open(path)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.open(path)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.input_stream(str(path), compression="zstd")
    if magic.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
            if len(names) != 1:
                raise UserError(f"{path}: a workbook, or a zip of several files. Save as CSV, or unpack it.")
            return archive.open(names[0])
    return path.open("rb")


def guess_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(2**20)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:200:2].count(0), head[1:200:2].count(0)
    if abs(even - odd) > len(head[:200]) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    # Western text has its accents few at a time. Longer runs of bytes that are not UTF-8 are another
    # script, and beside good UTF-8 they are damage: both are refused row by row, rather than guessed.
    if re.search("[\udc80-\udcff]", text) and not re.search("[\udc80-\udcff]{4}|[\x80-\ud7ff]", text):
        return "cp1252"
    return "utf-8"


def open_text(path: Path, encoding: str) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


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
