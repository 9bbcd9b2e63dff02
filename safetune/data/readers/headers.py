"""Finding the header of a table that people laid out, and the rows below it. For CSV files and workbooks alike."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from safetune.data.rows import Row
from safetune.errors import UserError

HEADER_WITHIN_LINES = 30
Usable = Callable[[list[str]], bool]  # whether these are the columns that are looked for


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str = ""
    padded: bool = False  # typed as `a, b`: the space belongs to the delimiter, in the rows too

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def refuse_twins(self, where: str) -> None:
        for name in filter(None, self.names):
            if self.names.count(name) > 1:
                raise UserError(f"{where} {self.line}: two columns are named {name}. Rename one.")

    def row(self, number: int, cells: Sequence[str | None]) -> Row | None:
        """None for a blank row, a Markdown fence, or the header of a joined export."""
        trimmed = [(cell or "").strip() for cell in cells]
        repeated = (
            len(self.names) > 1 and trimmed[: len(self.names)] == self.names
        )  # one column may hold its own name
        if not any(trimmed) or trimmed == ["```"] or repeated:
            return None
        return Row(
            number, {name: cell for name, cell in itertools.zip_longest(self.names, cells) if name}
        )


def names_in(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def choose_header(candidates: list[Header], usable: Usable) -> Header | None:
    """The first of the widest usable lines, so that titles are passed over. Else a guess, for messages."""

    def is_data(header: Header) -> bool:
        """One cell that happens to say `text` does not make a header of a row further down a table."""
        above = [other.width for other in candidates if other.line < header.line]
        return max(above, default=0) >= max(2, header.width) and any(
            usable([name]) for name in header.names
        )

    found = [header for header in candidates if usable(header.names) and not is_data(header)]
    guesses = [header for header in candidates if header.line == candidates[0].line]
    return max(found or guesses, key=lambda header: header.width, default=None)
