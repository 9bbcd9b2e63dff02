"""Finds the header of a table that people laid out, for CSV files and workbooks alike."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from safetune.data.readers.options import ReadOptions
from safetune.data.rows import Row
from safetune.errors import UserError
from safetune.recipe.versions import Rules

HEADER_WITHIN_LINES = 30
MARKDOWN_FENCE = "```"


@dataclass(frozen=True)
class Header:
    """A line that may name a table's columns. An unnamed column has the name ""."""

    line: int
    names: list[str]
    delimiter: str = ""
    # It was typed as `a, b`, so the space belongs to the delimiter, in the rows too.
    padded: bool = False

    @property
    def width(self) -> int:
        """The number of named columns."""
        return len(self.names) - self.names.count("")


class TableBody:
    """Turns the cells below a header into rows."""

    def __init__(self, header: Header, where: str, rules: Rules) -> None:
        """`where` begins an error, as in `train.csv line`."""
        for name in header.names:
            if name and header.names.count(name) > 1:
                raise UserError(f"{where} {header.line}: two columns are named {name}. Rename one.")
        self._names = header.names
        self._folded_names = [name.casefold() for name in header.names]
        self._where = where
        self._rules = rules

    def row(self, number: int, cells: Sequence[str | None]) -> Row | None:
        """Return the row, or None for a blank line, a Markdown fence or a repeated header."""
        texts = [(cell or "").strip() for cell in cells]
        if not any(texts) or texts == [MARKDOWN_FENCE]:
            return None
        if self._repeats_the_header(number, texts[: len(self._names)]):
            return None
        named_cells = itertools.zip_longest(self._names, cells)
        return Row(number, {name: cell for name, cell in named_cells if name})

    def _repeats_the_header(self, number: int, texts: list[str]) -> bool:
        """Exports that were joined into one file each keep their header."""
        if len(self._names) == 1:
            return False  # A single column may hold its own name as a value.
        if self._rules < Rules.CURRENT:
            return texts == self._names
        folded = [text.casefold() for text in texts]
        if folded == self._folded_names:
            return True
        if sorted(folded) == sorted(self._folded_names):
            raise UserError(
                f"{self._where} {number}: a second header has the columns in another order. "
                "Put the rows from there on in a file of their own."
            )
        return False


def names_in(cells: Sequence[str]) -> list[str]:
    """Return a line's cells as column names, without the empty ones at its end."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def choose_header(candidates: list[Header], options: ReadOptions) -> Header | None:
    """Return the first of the widest usable candidates, so that titles are passed over.

    If none is usable, return the first line, whose names an error can then list.
    """
    usable = []
    for header in candidates:
        if options.is_usable(header.names) and not _is_a_data_row(header, candidates, options):
            usable.append(header)
    if options.rules is Rules.CURRENT:
        usable = [header for header in usable if not _begins_a_second_table(header, usable)]
    if usable:
        return max(usable, key=lambda header: header.width)
    first_line = [header for header in candidates if header.line == candidates[0].line]
    return max(first_line, key=lambda header: header.width, default=None)


def _is_a_data_row(header: Header, candidates: list[Header], options: ReadOptions) -> bool:
    """One cell that happens to say `text` does not make a header of a row inside a table."""
    widths_above = [other.width for other in candidates if other.line < header.line]
    if max(widths_above, default=0) < max(2, header.width):
        return False
    return any(options.is_usable([name]) for name in header.names)


def _begins_a_second_table(header: Header, usable: list[Header]) -> bool:
    """Taking a later export's wider header would lose the rows of the export above it."""
    for earlier in usable:
        has_rows_between = earlier.line + 1 < header.line
        if has_rows_between and earlier.width > 1 and set(earlier.names) <= set(header.names):
            return True
    return False
