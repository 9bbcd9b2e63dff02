"""A place in a file from which its rows can be read again."""

from typing import NamedTuple


class Bookmark(NamedTuple):
    """Where a row is. Reading goes to `offset` at once, and from there to the row by parsing."""

    number: int = 1  # the row's
    # A line of a text file on which this row or an earlier one begins, and its `tell()`.
    line: int = 1
    offset: int = 0


START = Bookmark()
