"""Excel workbooks. A cell gives the text that it shows."""

import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from openpyxl import Workbook, load_workbook
from openpyxl.cell import Cell
from openpyxl.utils import escape, get_column_letter
from openpyxl.worksheet.worksheet import Worksheet

from safetune.data.readers.headers import (
    HEADER_WITHIN_LINES,
    Header,
    Usable,
    choose_header,
    names_in,
)
from safetune.data.rows import Row
from safetune.errors import UserError, did_you_mean


def _open(path: Path) -> closing[Workbook]:
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # about styles and extensions that it does not read
            return closing(load_workbook(path, read_only=True, data_only=True))
    except Exception as error:  # the zip, the XML and the workbook each have errors of their own
        raise UserError(
            f"{path}: is not a whole workbook, or has a password ({error}). Save it again."
        ) from None


def choose_sheet(path: Path, wanted: str | int | None, usable: Usable) -> tuple[str, list[str]]:
    """The sheet to read, and the others that hold anything."""
    with _open(path) as book:
        headers = {sheet.title: _header(sheet, usable) for sheet in book.worksheets}
        visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    names = list(headers)
    if wanted is None:
        fit = [name for name in visible if (header := headers[name]) and usable(header.names)]
        if len(fit) > 1:
            cure = f"Name one, or list each as a source: {{path: {path.name}, sheet: {fit[0]}}}."
            raise UserError(f"{path}: the sheets {', '.join(fit)} all have the columns. {cure}")
        chosen = [*fit, *(name for name in visible if headers[name]), *names][0]
    elif same := [
        name for name in names if name.strip().casefold() == str(wanted).strip().casefold()
    ]:
        chosen = same[0]
    elif isinstance(wanted, int) and 1 <= wanted <= len(names):
        chosen = names[wanted - 1]
    else:
        raise UserError(
            f"{path}: has no sheet {wanted}.{did_you_mean(str(wanted), names)} It has: {', '.join(names)}."
        )
    return chosen, [name for name in names if headers[name] and name != chosen]


def read_sheet(path: Path, name: str, usable: Usable) -> Iterator[Row]:
    with _open(path) as book:
        if (header := _header(book[name], usable)) is None:
            return
        header.refuse_twins(f"{path} row")
        for number, cells in itertools.islice(_texts(book[name]), header.line, None):
            if row := header.row(number, cells):
                places = enumerate(itertools.zip_longest(header.names, cells), 1)
                row.values |= {
                    f"column {get_column_letter(at)}": cell
                    for at, (of, cell) in places
                    if cell and not of
                }
                yield row


def _header(sheet: Worksheet, usable: Usable) -> Header | None:
    head = itertools.islice(_texts(sheet), HEADER_WITHIN_LINES)
    lines = ((number, names_in([cell or "" for cell in cells])) for number, cells in head)
    return choose_header([Header(number, names) for number, names in lines if names], usable)


def _texts(sheet: Worksheet) -> Iterator[tuple[int, list[str | None]]]:
    sheet.reset_dimensions()  # some programs write a size that is too small
    return ((number, list(map(_shown, cells))) for number, cells in enumerate(sheet.iter_rows(), 1))


def _shown(cell: Cell) -> str | None:
    """None for an error such as #N/A. A formula gives the result that was saved with it."""
    value = cell.value
    if value is None or isinstance(value, str):
        return None if cell.data_type == "e" else escape.unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if not (plain := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format)):
        return f"{value:.15g}"  # all that Excel keeps
    grouped, digits, decimals, percent = plain.groups("")
    width = len(digits) + len(decimals) + bool(decimals)
    return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
