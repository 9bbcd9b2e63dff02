"""The forms that an entry of `objective.rewards` can take."""

import re
from collections.abc import Sequence

from safetune.errors import did_you_mean
from safetune.recipe.user_code import is_reference

BUILT_IN = ("exact_match", "math", "json")
# These two are followed by a regular expression, and by a run's folder.
PATTERN = "pattern:"
MODEL = "model:"


def check_reward(entry: str) -> None:
    """Raise `ValueError` unless the entry names a reward. No file is opened."""
    if entry.startswith(PATTERN):
        try:
            re.compile(entry.removeprefix(PATTERN))
        except re.error as error:
            raise ValueError(f"{entry} is no regular expression: {error}") from None
    has_argument = entry.startswith((PATTERN, MODEL)) and entry not in (PATTERN, MODEL)
    if not (has_argument or entry in BUILT_IN or is_reference(entry)):
        raise ValueError(
            f"{entry} is no reward.{did_you_mean(entry, BUILT_IN)} Write FILE.py:function, "
            f"{', '.join(BUILT_IN)}, {PATTERN}REGEX or {MODEL}RUN"
        )


def reward_names(entries: Sequence[str]) -> list[str]:
    """Return each reward's name in the metrics. A name that is taken gets its place as a suffix."""
    names: list[str] = []
    for entry in entries:
        if entry.startswith((PATTERN, MODEL)):
            name = entry.partition(":")[0]
        else:
            name = entry.rpartition(":")[2]
        if name in names:
            name += f"_{len(names) + 1}"
        names.append(name)
    return names
