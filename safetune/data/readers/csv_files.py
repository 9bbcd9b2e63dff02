"""Reads CSV and TSV files. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from safetune.data.readers.headers import (
    HEADER_WITHIN_LINES,
    Header,
    TableBody,
    choose_header,
    names_in,
)
from safetune.data.readers.options import ReadOptions
from safetune.data.readers.text_files import read_lines
from safetune.data.rows import MAX_ROW_CHARS, Row
from safetune.errors import UserError
from safetune.recipe.versions import Rules

DELIMITERS = ",\t;|"
HOW_TO_QUOTE = 'Quote the whole cell, and write " in it as ""'
HOW_TO_UNQUOTE = (
    "If quotes are ordinary characters in this file, give it as {path: FILE, quotes: false}."
)


@dataclass(slots=True)
class _Record:
    first_line: int
    cells: list[str] | None  # None for a line that is not CSV


def read_csv(path: Path, encoding: str, quotes: bool | None, options: ReadOptions) -> Iterator[Row]:
    """Yield the rows below the header, which also decides the delimiter.

    `quotes` is the source's key: whether a cell may be quoted, or None if the user did not say.
    """
    if options.rules < Rules.VERSION_1:
        quotes = True
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    header = _find_header(head, options)
    if header is None:
        return
    body = TableBody(header, f"{path} line", options.rules)
    width = len(header.names)
    lines_below = itertools.chain(head[header.line :], lines)
    for record in _read_records(path, lines_below, header, quotes):
        if record.cells is None:
            yield Row(record.first_line, {}, f"text follows a closing quote. {HOW_TO_QUOTE}")
        elif any(cell.strip() for cell in record.cells[width:]):
            problem = (
                f"has {len(record.cells)} cells, but the header has {width}. "
                f"Put cells that hold {header.delimiter!r} in double quotes"
            )
            yield Row(record.first_line, {}, problem)
        else:
            row = body.row(record.first_line, record.cells)
            if row is not None:
                yield row


def _find_header(head: list[str], options: ReadOptions) -> Header | None:
    candidates = list(_header_candidates(head))
    if options.rules is Rules.CURRENT:
        # A quoted cell may hold a table of its own, whose header is not the file's.
        first = next((header for header in candidates if options.is_usable(header.names)), None)
        if first is not None:
            inside_cells = _continuation_lines(head, first)
            candidates = [header for header in candidates if header.line not in inside_cells]
    return choose_header(candidates, options)


def _header_candidates(head: list[str]) -> Iterator[Header]:
    """Yield each of the first lines as each delimiter would split it."""
    for number, line in enumerate(head, 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = names_in(cells)
            if names:
                yield Header(number, names, delimiter, _is_padded(line, delimiter))


def _is_padded(line: str, delimiter: str) -> bool:
    if line.startswith(" "):
        return False  # Spaces on both sides of a name are strays, and say nothing of the rows.
    later_cells = line.strip().rstrip(delimiter).split(delimiter)[1:]
    return bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)


def _continuation_lines(head: list[str], header: Header) -> set[int]:
    """Return the numbers of the lines below `header` that begin inside a quoted cell."""
    reader = csv.reader(
        head[header.line :], delimiter=header.delimiter, skipinitialspace=header.padded
    )
    continued: set[int] = set()
    first_line = header.line + 1
    for _ in reader:
        last_line = header.line + reader.line_num
        continued.update(range(first_line + 1, last_line + 1))
        first_line = last_line + 1
    return continued


def _read_records(
    path: Path, lines: Iterable[str], header: Header, quotes: bool | None
) -> Iterator[_Record]:
    """Yield each record with its first line's number, and with no cells if it is misquoted.

    `quotes` is the source's key of that name, and None if the user has not set it.
    """
    record_lines: list[str] = []

    def remembering_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = csv.reader(
        remembering_lines(),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
        strict=True,
    )
    # Many programs write TSV with no quoting, where a quote is an ordinary character.
    is_tsv = header.delimiter == "\t"
    while True:
        first_line = header.line + reader.line_num + 1
        record_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(record_lines) > 1 or "expected after" not in str(error):
                # Later rows were swallowed, so skipping this one would lose them uncounted.
                raise UserError(
                    f"{path} line {first_line}: a quote opens a cell and is not closed where the "
                    f"cell ends. {HOW_TO_QUOTE}. {HOW_TO_UNQUOTE}"
                ) from None
            if is_tsv:
                yield _Record(first_line, record_lines[0].rstrip("\n").split("\t"))
            else:
                yield _Record(first_line, None)
            continue
        if is_tsv and quotes is None and _could_be_several_rows(record_lines, len(cells)):
            last_line = first_line + len(record_lines) - 1
            raise UserError(
                f"{path} lines {first_line} to {last_line}: these are one row with a quoted cell, "
                f"or {len(record_lines)} rows that have a quote in them. {HOW_TO_UNQUOTE} "
                "Else give quotes: true."
            )
        yield _Record(first_line, cells)


def _could_be_several_rows(lines: list[str], cell_count: int) -> bool:
    """Return whether each line of one TSV record has the tabs of a whole row."""
    if len(lines) < 2 or cell_count < 2:
        return False
    return all(line.count("\t") == cell_count - 1 for line in lines)
