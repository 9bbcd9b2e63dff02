"""CSV and TSV files. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetune.data.readers.headers import (
    HEADER_WITHIN_LINES,
    Header,
    Usable,
    choose_header,
    names_in,
)
from safetune.data.readers.text_files import read_lines
from safetune.data.rows import MAX_ROW_CHARS, Row
from safetune.errors import UserError
from safetune.recipe.schema import Json

UNQUOTED = "If quotes are ordinary characters in this file, give it as {path: FILE, quotes: false}."


def read_csv(path: Path, encoding: str, usable: Usable, quotes: bool | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    header = choose_header(list(_candidates(head)), usable)
    if header is None:
        return
    header.refuse_twins(f"{path} line")
    width = len(header.names)
    for number, cells in _records(
        path, itertools.chain(head[header.line :], lines), header, quotes
    ):
        if cells is None:
            yield Row(
                number,
                {},
                'text follows a closing quote. Quote the whole cell, and write " in it as ""',
            )
        elif any(cell.strip() for cell in cells[width:]):
            cure = f"Put cells that hold {header.delimiter!r} in double quotes"
            yield Row(number, {}, f"has {len(cells)} cells, but the header has {width}. {cure}")
        elif row := header.row(number, cells):
            yield row


def _candidates(head: list[str]) -> Iterator[Header]:
    for (number, line), delimiter in itertools.product(enumerate(head, 1), ",\t;|"):
        if names := names_in(
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ):
            gaps = line.strip().rstrip(delimiter).split(delimiter)[1:]
            padded = bool(gaps) and all(gap.startswith(" ") for gap in gaps)
            # Spaces on both sides of a name are strays in the header, and say nothing of the rows.
            yield Header(number, names, delimiter, padded and not line.startswith(" "))


def _records(
    path: Path, lines: Iterable[str], header: Header, quotes: bool | None
) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line and its cells, or None for a line that is not CSV."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    # Many programs write TSV with no quoting, where a quote is an ordinary character.
    tabs = header.delimiter == "\t"
    quoting = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    dialect: Json = {
        "delimiter": header.delimiter,
        "skipinitialspace": header.padded,
        "quoting": quoting,
    }
    reader = csv.reader(remembered(), strict=True, **dialect)
    while True:
        number = header.line + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "expected after" not in str(error):
                # Rows after this one were swallowed, so skipping it would lose them uncounted.
                raise UserError(
                    f"{path} line {number}: a quote opens a cell and is not closed where the cell ends. "
                    f'Quote the whole cell, and write " in it as "". {UNQUOTED}'
                ) from None
            yield number, taken[0].rstrip("\n").split("\t") if tabs else None
            continue
        if (
            tabs
            and quotes is None
            and taken[1:]
            and all(line.count("\t") == len(cells) - 1 > 0 for line in taken)
        ):
            raise UserError(
                f"{path} lines {number} to {number + len(taken) - 1}: these are one row with a quoted cell, or "
                f"{len(taken)} rows that have a quote in them. {UNQUOTED} Else give quotes: true."
            )
        yield number, cells
