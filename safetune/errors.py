"""The errors that are shown as a message with no traceback, and helpers for wording them."""

import difflib
import re
from collections.abc import Iterable

SIGNAL_EXIT_BASE = 128  # a process that a signal ends exits with this plus the signal's number
MISSPELT = 0.75  # the least likeness of a word to itself with a letter or two wrong
MOST_HINTS = 3


class SafetuneError(Exception):
    """A job failed, and the message explains it in full."""

    exit_code = 1

    @staticmethod
    def of(message: str, exit_code: int) -> "SafetuneError":
        """Rebuild the error of another process from its message and its exit code."""
        if exit_code == UserError.exit_code:
            return UserError(message)
        error = SafetuneError(message)
        error.exit_code = exit_code
        return error


class UserError(SafetuneError):
    """The user made a mistake. The message names its cause and how to correct it."""

    exit_code = 2


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known name nearest to `word`, or "" if none is near."""
    names_by_lowercase = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), names_by_lowercase, n=1)
    if not nearest:
        return ""
    return f" Did you mean {names_by_lowercase[nearest[0]]}?"


def did_you_mean_key(key: str, known: Iterable[str]) -> str:
    """Like `did_you_mean`, for dotted keys: each part must be a slip for the known key's part.

    Keys share so many words that plain likeness would offer one for nearly anything.
    """
    parts = key.lower().split(".")
    candidates = []
    for other in known:
        other_parts = other.lower().split(".")
        if len(parts) == len(other_parts) and all(map(_is_slip_for, parts, other_parts)):
            candidates.append(other)
    if not candidates:
        return ""
    nearest = max(candidates, key=lambda other: _likeness(key, other))
    if _likeness(parts[-1], nearest.lower().rpartition(".")[2]) >= MISSPELT:
        return f" Did you mean {nearest}?"
    return f" Did you mean {' or '.join(candidates[:MOST_HINTS])}?"  # it has a word of each


def _is_slip_for(typed: str, name: str) -> bool:
    """Whether `typed` has only words of `name`, in any order, and perhaps misspelt."""
    typed_words = re.split("[_-]", typed)
    words = name.split("_")
    if "".join(typed_words) == "".join(words):
        return True
    for typed_word in typed_words:
        if all(_likeness(typed_word, word) < MISSPELT for word in words):
            return False
    return True


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


def first_line(error: BaseException) -> str:
    """Return an error's type and the first line of its message, for use inside a sentence."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0].rstrip('.')}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun in the right number, such as "1 row" or "1,200 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
