"""Leaves out the last line of a spreadsheet if it sums the columns, since that is no example."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from safetune.data.rows import Row, is_blank

_TOTAL = re.compile(r"(?i)\s*(grand )?(totals?|sum):?\s*")
MIN_SUMMED_ROWS = 2


def without_the_total(rows: Iterator[Row]) -> Iterator[Row]:
    """Yield the rows, but not a last one that says `Total` and sums the numbers above it."""
    held_back = next(rows, None)
    if held_back is None:
        return
    sums: defaultdict[str, float] = defaultdict(float)  # NaN for a column that holds text
    rows_above = 0
    for row in rows:
        for name, value in held_back.values.items():
            if not math.isnan(sums[name]) and not is_blank(value):
                sums[name] += _as_number(value)
        rows_above += 1
        yield held_back
        held_back = row
    if rows_above < MIN_SUMMED_ROWS or not _is_total(held_back, sums):
        yield held_back


def _is_total(row: Row, sums: dict[str, float]) -> bool:
    numbers = {name: _as_number(value) for name, value in row.values.items() if not is_blank(value)}
    texts = [str(row.values[name]) for name, number in numbers.items() if math.isnan(number)]
    # A row that has other words too is an example, such as a question whose answer is "sum".
    words = [text for text in texts if any(map(str.isalpha, text))]
    if not words or not all(_TOTAL.fullmatch(text) for text in words):
        return False
    return any(math.isclose(number, sums[name]) for name, number in numbers.items())


def _as_number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan
