"""What the readers need to know about the job that they read for."""

from collections.abc import Callable
from dataclasses import dataclass

from safetune.recipe.versions import Rules


@dataclass(frozen=True)
class ReadOptions:
    """How to find the rows in a file. The readers themselves know nothing of roles."""

    # Whether a row with these column names can be used. It tells a header from a title, and a JSON
    # row from a wrapper around the rows.
    is_usable: Callable[[list[str]], bool]
    # A stored run must get the rows that it began with, so it keeps the rules of its version.
    rules: Rules
    # The plain names of the columns that become part of a prompt, such as `system`.
    prompt_parts: frozenset[str]
    # What makes one row of a plain text file: a `line`, a `paragraph` or the `file`.
    text_rows: str
