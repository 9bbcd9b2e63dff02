"""Chooses a file's reader by its name, and settles its encoding, sheet and row numbers."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from safetune.data.readers.bookmarks import START, Bookmark
from safetune.data.readers.columnar import read_columnar
from safetune.data.readers.csv_files import read_csv
from safetune.data.readers.json_files import is_json_lines, read_json_rows
from safetune.data.readers.options import ReadOptions
from safetune.data.readers.stored_runs import guessed_encoding
from safetune.data.readers.text_files import (
    bookmark_of_line,
    is_compressed,
    read_head,
    read_plain_text,
    unicode_encoding,
)
from safetune.data.readers.totals import without_the_total
from safetune.data.rows import Row
from safetune.disk import file_digest
from safetune.errors import UserError
from safetune.recipe.data import Source
from safetune.recipe.versions import Rules


class FileFormat(Enum):
    """The kinds of file that have a reader."""

    JSON = auto()
    CSV = auto()
    WORKBOOK = auto()
    COLUMNAR = auto()
    TEXT = auto()


FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], FileFormat.JSON),
    **dict.fromkeys([".csv", ".tsv", ".tab"], FileFormat.CSV),
    **dict.fromkeys([".xlsx", ".xlsm"], FileFormat.WORKBOOK),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], FileFormat.COLUMNAR),
    **dict.fromkeys([".txt", ".text", ".md"], FileFormat.TEXT),
}
# Hashing a larger file would slow every start, so its size and times stand for its content.
MAX_HASHED_BYTES = 2**28
# The first rows of a file decide its layout, and how its rows are numbered.
FIRST_ROWS = 100


def format_of(path: Path) -> FileFormat | None:
    """Return the format that a name such as `a.csv` or `a.csv.gz` tells, if it tells one."""
    if is_compressed(path):
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower())


def file_version(path: Path) -> str:
    """Return a string that changes whenever the file's content does."""
    stat = path.stat()
    if stat.st_size > MAX_HASHED_BYTES:
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return file_digest(path)


class DataFile:
    """One file of rows, which can be read any number of times.

    No two rows get the same number, because `eval` finds the held-out rows again by their numbers.
    """

    def __init__(self, path: Path, source: Source, options: ReadOptions) -> None:
        file_format = format_of(path)
        if file_format is None:
            raise UserError(
                f"{path}: its name does not tell a known format. "
                f"Save it as one of {', '.join(FORMATS)}."
            )
        self.path = path
        self.format = file_format
        self.encoding: str | None = None  # None for a binary format
        self.notes: list[str] = []
        self._source = source
        self._options = options
        self._sheet = ""
        with _explaining_read_errors(path):
            if self.format is FileFormat.WORKBOOK:
                self._sheet = self._choose_sheet()
            elif self.format is not FileFormat.COLUMNAR:
                self.encoding = self._choose_encoding()
            # What a row's number counts.
            self.unit = "line" if self._has_a_line_for_each_row() else "row"

    @property
    def in_cells(self) -> bool:
        """Whether the file is a spreadsheet, which can hold a list only as text."""
        return self.format in (FileFormat.CSV, FileFormat.WORKBOOK)

    @cached_property
    def version(self) -> str:
        """A string that changes whenever the rows do. Finding it may read the whole file."""
        with _explaining_read_errors(self.path):
            return f"{file_version(self.path)} {self._sheet} {self._source.quotes}"

    def read(self, start: Bookmark = START) -> Iterator[Row]:
        """Yield the rows from `start` on, holding only a few in memory."""
        with _explaining_read_errors(self.path):
            rows = self._read_format(start)
            if self.in_cells and self._options.rules is Rules.CURRENT:
                rows = without_the_total(rows)
            if self.format is FileFormat.JSON:
                rows = _with_unique_numbers(rows, by_line=self.unit == "line")
            yield from itertools.dropwhile(lambda row: row.number < start.number, rows)

    def bookmark(self, row: Row, earlier: Bookmark) -> Bookmark:
        """Return the bookmark of one of the rows, given that of a row before it."""
        by_parsing = earlier._replace(number=row.number)
        if self.encoding is None or not self._can_begin_at_any_row(self.encoding):
            return by_parsing
        with _explaining_read_errors(self.path):
            by_seeking = bookmark_of_line(self.path, self.encoding, row.number, earlier)
        if by_seeking is None:
            return by_parsing
        # Where rows share a line, a row's number is not its line.
        with suppress(UserError):
            if next(self.read(by_seeking), None) == row:
                return by_seeking
        return by_parsing

    def _can_begin_at_any_row(self, encoding: str) -> bool:
        """A CSV file cannot, since its header and its row of totals depend on the lines above."""
        if self.format is FileFormat.JSON:
            return self.unit == "line" and is_json_lines(self.path, encoding)
        return self.format is FileFormat.TEXT

    def _read_format(self, start: Bookmark = START) -> Iterator[Row]:
        if self.format is FileFormat.WORKBOOK:
            from safetune.data.readers.workbooks import read_sheet  # slow to import

            return read_sheet(self.path, self._sheet, self._options)
        if self.format is FileFormat.COLUMNAR:
            return read_columnar(self.path, self._options.rules, start.number)
        assert self.encoding is not None
        if self.format is FileFormat.TEXT:
            return read_plain_text(self.path, self.encoding, self._options.text_rows, start)
        if self.format is FileFormat.CSV:
            return read_csv(self.path, self.encoding, self._source.quotes, self._options)
        return read_json_rows(self.path, self.encoding, self._options, start)

    def _choose_sheet(self) -> str:
        from safetune.data.readers.workbooks import choose_sheet  # slow to import

        sheet, others = choose_sheet(self.path, self._source.sheet, self._options)
        if others and not self._source.sheet:
            self.notes.append(
                f"{self.path}: the sheet {sheet} is read, and not {', '.join(others)}."
            )
        return sheet

    def _choose_encoding(self) -> str:
        if self._source.encoding:
            return self._source.encoding
        if self._options.rules is Rules.CURRENT:
            return unicode_encoding(self.path)
        return guessed_encoding(read_head(self.path), self._options.rules)

    def _has_a_line_for_each_row(self) -> bool:
        if self.format is not FileFormat.JSON:
            return self.encoding is not None
        # `json.dump` writes a whole array on one line, and a wrapper's rows all have its line.
        lines = [row.number for row in itertools.islice(self._read_format(), FIRST_ROWS)]
        return len(set(lines)) == len(lines)


def _with_unique_numbers(rows: Iterator[Row], by_line: bool) -> Iterator[Row]:
    """Number rows by position, or by line. A row that shares a line then counts as the next."""
    previous = 0
    for row in rows:
        if not by_line or row.number <= previous:
            row.number = previous + 1
        previous = row.number
        yield row


@contextmanager
def _explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"{path}: cannot be read ({cause}). Check that the file is whole and readable."
        ) from None
