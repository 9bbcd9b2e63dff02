"""CSV and TSV files. Every cell stays text."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from safetune.data.rows import MAX_ROW_CHARS, Row
from safetune.data.text_files import read_lines
from safetune.errors import UserError

HEADER_WITHIN_LINES = 30


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    padded: bool
    """Typed as `a, b`: the space belongs to the delimiter, in the rows too."""

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def read_csv(path: Path, encoding: str, usable: Callable[[list[str]], bool]) -> Iterator[Row]:
    """`usable` tells whether a line has the columns that are looked for, and so is the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    header = _find_header(head, usable)
    if header is None:
        return
    names = header.names
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{path} line {header.line}: two columns are named {name}. Rename one.")
    for number, cells in _records(path, itertools.chain(head[header.line :], lines), header):
        if cells is None:
            yield Row(number, {}, 'text follows a closing quote. Quote the whole cell, and write " in it as ""')
        elif any(cell.strip() for cell in cells[len(names) :]):
            cure = f"Put cells that hold {header.delimiter!r} in double quotes"
            yield Row(number, {}, f"has {len(cells)} cells, but the header has {len(names)}. {cure}")
        elif not _is_filler(cells, names):
            yield Row(number, {name: cell for name, cell in itertools.zip_longest(names, cells) if name})


def _is_filler(cells: list[str], names: list[str]) -> bool:
    """A blank row, a Markdown fence, or the header of a joined export. One column may hold its own name."""
    trimmed = [cell.strip() for cell in cells]
    return not any(trimmed) or trimmed == ["```"] or (len(names) > 1 and trimmed[: len(names)] == names)


def _find_header(head: list[str], usable: Callable[[list[str]], bool]) -> _Header | None:
    """The first of the widest usable lines, so that titles are passed over. Else a guess, for messages."""
    candidates = []
    for number, line in enumerate(head, 1):
        for delimiter in ",\t;|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            while names and not names[-1]:
                names.pop()
            if names:
                gaps = line.strip().rstrip(delimiter).split(delimiter)[1:]
                padded = bool(gaps) and all(gap.startswith(" ") for gap in gaps)
                # Spaces on both sides of a name are strays in the header, and say nothing of the rows.
                padded = padded and not line.startswith(" ")
                candidates.append(_Header(number, names, delimiter, padded))

    def is_data(header: _Header) -> bool:
        """One cell that happens to say `text` does not make a header of a row further down a table."""
        above = [other.width for other in candidates if other.line < header.line]
        return max(above, default=0) >= max(2, header.width) and any(usable([name]) for name in header.names)

    found = [header for header in candidates if usable(header.names) and not is_data(header)]
    guesses = [header for header in candidates if header.line == candidates[0].line]
    return max(found or guesses, key=lambda header: header.width, default=None)


def _records(path: Path, lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line and its cells, or None for a line that is not CSV."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        number = header.line + reader.line_num + 1
        taken.clear()
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "expected after" not in str(error):
                # Rows after this one were swallowed, so skipping it would lose them uncounted.
                raise UserError(
                    f"{path} line {number}: a quote opens a cell and is not closed where the cell ends. "
                    'Quote the whole cell, and write " in it as "".'
                ) from None
            # Many programs write TSV with no quoting, where a quote is an ordinary character.
            yield number, taken[0].rstrip("\n").split("\t") if header.delimiter == "\t" else None
