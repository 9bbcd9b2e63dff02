"""The line with which a spreadsheet sums its columns is no row to learn."""

import math
import re
from collections.abc import Iterable, Iterator

from safetune.data.rows import Row

_TOTAL = re.compile(r"(?i)\s*(grand )?(totals?|sum):?\s*")


def without_the_total(rows: Iterable[Row]) -> Iterator[Row]:
    """It is the last row, says so, and has the sum of the numbers above it."""
    sums: dict[str, float] = {}
    last, count = None, 0
    for row in rows:
        if last is not None:
            for name, value in last.values.items():
                so_far = sums.get(name, 0)
                if not math.isnan(so_far):
                    sums[name] = so_far + _number(value)
            count += 1
            yield last
        last = row
    if last is None:
        return
    says_so = any(_TOTAL.fullmatch(str(value)) for value in last.values.values())
    adds_up = any(
        math.isclose(total, _number(last.values.get(name))) for name, total in sums.items()
    )
    if not (count > 1 and says_so and adds_up):
        yield last


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan
