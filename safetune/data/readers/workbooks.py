"""Reads Excel workbooks. A cell gives the text that it shows."""

import datetime
import decimal
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from openpyxl import Workbook, load_workbook
from openpyxl.cell import Cell
from openpyxl.utils import escape, get_column_letter
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.worksheet import Worksheet

from safetune.compat.openpyxl import merged_ranges
from safetune.data.readers.headers import (
    HEADER_WITHIN_LINES,
    Header,
    TableBody,
    choose_header,
    names_in,
)
from safetune.data.readers.options import ReadOptions
from safetune.data.rows import Row
from safetune.errors import UserError, did_you_mean
from safetune.recipe.versions import Rules

EXCEL_DIGITS = 15  # all that Excel keeps of a number
# The number formats that are followed, such as `000`, `#,##0.00` and `0%`.
_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_Line = tuple[int, list[str | None]]  # a row's number and its cells


def choose_sheet(
    path: Path, wanted: str | int | None, options: ReadOptions
) -> tuple[str, list[str]]:
    """Return the sheet to read, and the other sheets that are not empty.

    `wanted` is a name or a position from 1. Without it, the only visible sheet that has the
    columns is chosen.
    """
    with _open_workbook(path) as book:
        headers = {sheet.title: _find_header(sheet, options) for sheet in book.worksheets}
        visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if wanted is None:
        chosen = _default_sheet(path, headers, visible, options)
    else:
        chosen = _named_sheet(path, list(headers), wanted)
    others = [name for name, header in headers.items() if header and name != chosen]
    return chosen, others


def _default_sheet(
    path: Path, headers: dict[str, Header | None], visible: list[str], options: ReadOptions
) -> str:
    """Return the one visible sheet that has usable columns, for a source that names none."""
    filled = {name: header for name, header in headers.items() if header and name in visible}
    usable = [name for name, header in filled.items() if options.is_usable(header.names)]
    if len(usable) > 1:
        raise UserError(
            f"{path}: the sheets {', '.join(usable)} all have the columns. Name one, or list each "
            f"as a source: {{path: {path.name}, sheet: {usable[0]}}}."
        )
    # If none is usable, the error will list the columns of the likeliest one.
    by_preference = [*usable, *filled, *headers]
    return by_preference[0]


def _named_sheet(path: Path, names: list[str], wanted: str | int) -> str:
    for name in names:
        if name.strip().casefold() == str(wanted).strip().casefold():
            return name
    if isinstance(wanted, int) and 1 <= wanted <= len(names):
        return names[wanted - 1]
    raise UserError(
        f"{path}: has no sheet {wanted}.{did_you_mean(str(wanted), names)} "
        f"It has: {', '.join(names)}."
    )


def read_sheet(path: Path, name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield the rows below a sheet's header. A cell under no name gets one such as `column D`."""
    with _open_workbook(path) as book:
        header = _find_header(book[name], options)
        if header is None:
            return
        body = TableBody(header, f"{path} row", options.rules)
        all_lines = enumerate(_read_cells(book[name], options.rules), 1)
        lines: Iterator[_Line] = itertools.islice(all_lines, header.line, None)
        if options.rules is Rules.CURRENT:
            lines = _with_merged_cells(lines, merged_ranges(book[name]))
        for number, cells in lines:
            row = body.row(number, cells)
            if row is None:
                continue
            named_cells = itertools.zip_longest(header.names, cells)
            for position, (column, cell) in enumerate(named_cells, 1):
                if cell and not column:
                    row.values[f"column {get_column_letter(position)}"] = cell
            yield row


def _with_merged_cells(lines: Iterator[_Line], merged: list[CellRange]) -> Iterator[_Line]:
    """Give every row that a merged cell spans its text, which is stored in the first row only."""
    ranges_by_first_row = defaultdict(list)
    for cell_range in merged:
        ranges_by_first_row[cell_range.min_row].append(cell_range)
    texts: dict[int, str | None] = {}  # by column index: of the last merged cell that began there
    last_rows: dict[int, int] = {}
    for number, cells in lines:
        if any(cells):  # A blank row stays blank.
            for column, text in texts.items():
                if number <= last_rows[column]:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
        for cell_range in ranges_by_first_row.get(number, ()):
            column = cell_range.min_col - 1
            if column < len(cells):
                texts[column] = cells[column]
                last_rows[column] = cell_range.max_row
        yield number, cells


def _open_workbook(path: Path) -> closing[Workbook]:
    try:
        # openpyxl warns about the styles and extensions that it does not read.
        with warnings.catch_warnings(action="ignore"):
            return closing(load_workbook(path, read_only=True, data_only=True))
    except Exception as error:  # The zip, the XML and the workbook each have errors of their own.
        raise UserError(
            f"{path}: is not a whole workbook, or has a password ({error}). Save it again."
        ) from None


def _find_header(sheet: Worksheet, options: ReadOptions) -> Header | None:
    head = itertools.islice(_read_cells(sheet, options.rules), HEADER_WITHIN_LINES)
    candidates = []
    for number, cells in enumerate(head, 1):
        names = names_in([cell or "" for cell in cells])
        if names:
            candidates.append(Header(number, names))
    return choose_header(candidates, options)


def _read_cells(sheet: Worksheet, rules: Rules) -> Iterator[list[str | None]]:
    sheet.reset_dimensions()  # Some programs write a size that is too small.
    for cells in sheet.iter_rows():
        yield [_cell_text(cell, rules) for cell in cells]


def _cell_text(cell: Cell, rules: Rules) -> str | None:
    """Return None for an error such as #N/A. A formula gives the result that was saved with it."""
    value = cell.value
    if value is None or isinstance(value, str):
        if cell.data_type == "e":
            return None
        return escape.unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format, rules)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number_text(value: float, number_format: str, rules: Rules) -> str:
    """Return a cell's number as Excel shows it in this format."""
    kept_digits = f"{value:.{EXCEL_DIGITS}g}"
    parts = _NUMBER_FORMAT.fullmatch(number_format)
    if parts is None:
        return kept_digits
    thousands, digits, decimals, percent = parts.groups("")
    scale = 100 if percent else 1
    grouping = "," if thousands else ""
    width = len(digits)
    if decimals:
        width += len(f".{decimals}")
    specification = f"0{width}{grouping}.{len(decimals)}f"
    if rules < Rules.CURRENT:
        return format(value * scale, specification) + percent

    # Excel rounds the decimal digits half away from zero, and pads them without the sign.
    number = decimal.Decimal(kept_digits) * scale
    sign = "-" if number < 0 else ""
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        return sign + format(abs(number), specification) + percent
