"""The errors that are shown as a message with no traceback, and helpers for wording them."""

import difflib
from collections.abc import Iterable

SIGNAL_EXIT_BASE = 128  # a process that a signal ends exits with this plus the signal's number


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


def first_line(error: BaseException) -> str:
    """Return an error's type and the first line of its message, for use inside a sentence."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0].rstrip('.')}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun in the right number, such as "1 row" or "1,200 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
