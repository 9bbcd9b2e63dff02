"""Shows the progress of slow work, such as planning or loading, on the first rank's stderr."""

import sys
import time
from collections.abc import Iterable

from tqdm import tqdm

from safetune.cluster.topology import is_first_rank

SECONDS_BEFORE_FIRST_LINE = 1
SECONDS_BETWEEN_LINES = 30


def progress_bar(
    title: str,
    unit: str,
    items: Iterable | None = None,
    total: int | None = None,
    *,
    is_shown: bool = True,
    is_always_slow: bool = False,
) -> tqdm:
    """Return a bar to iterate `items` through, or to `update`.

    On a terminal it is erased at its end. A log gets a line after a second, or at once if the work
    `is_always_slow`, and then one every half minute.
    """
    options = {
        "desc": title,
        "total": total,
        "unit": f" {unit}",
        "disable": not (is_shown and is_first_rank()),
        "leave": False,
        "miniters": 1,
    }
    if sys.stderr.isatty():
        return tqdm(items, **options)
    delay = 0 if is_always_slow else SECONDS_BEFORE_FIRST_LINE
    return _LogLines(items, delay=delay, ncols=0, **options)


class _LogLines(tqdm):
    """Writes a few whole lines, where a bar would redraw itself with carriage returns."""

    next_line_at = 0.0  # by `time.monotonic`

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        is_erasing = msg is not None
        if is_erasing or time.monotonic() < self.next_line_at:
            return False
        self.next_line_at = time.monotonic() + SECONDS_BETWEEN_LINES
        line = str(self) if self.n else f"{self.desc}..."
        print(line, file=sys.stderr, flush=True)
        return True
