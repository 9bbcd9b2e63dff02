"""Decodes a JSON file one value at a time, so that memory does not grow with the file."""

import json
import re
from typing import TextIO

from safetune.data.rows import JSON_DECODER, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, BadRow, check_depth

CHUNK_CHARS = 2**16
# An error so near the window's end may only mean that a word such as `false` is cut in two.
MAX_WORD_CHARS = 16
# White space, commas, the byte order marks of joined files, and the Ctrl-Z of DOS programs.
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")


class ValueTooLarge(BadRow):
    """The next value is too large for a row. It may still be a wrapper around many rows."""


class JsonStream:
    """A window on a file, which grows until it holds one whole value."""

    def __init__(self, file: TextIO, line: int) -> None:
        self._file = file
        self._window = ""
        self._position = 0
        self.line = line  # the line of the position

    def peek(self) -> str:
        """Pass over separators, and return the next character, or "" at the end of the file."""
        while True:
            separators = _SEPARATORS.match(self._window, self._position)
            if separators:
                self._advance_to(separators.end())
            if self._position < len(self._window):
                return self._window[self._position]
            if not self._read_more():
                return ""

    def expect(self, character: str) -> None:
        """Pass over the next character, which must be this one."""
        if self.peek() != character:
            raise json.JSONDecodeError(f"Expecting {character!r}", self._window, self._position)
        self._advance_to(self._position + 1)

    def next_value(self) -> object:
        """Decode the value that `peek` stopped at. After an error the position stays before it."""
        while True:
            try:
                value, end = JSON_DECODER.raw_decode(self._window, self._position)
            except RecursionError:
                raise BadRow(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if self._widen_after(error):
                    continue
                raise
            may_be_cut = end == len(self._window) and isinstance(value, int | float)
            if may_be_cut and self._read_more():
                continue
            if end - self._position > MAX_ROW_CHARS:
                raise ValueTooLarge(TOO_LARGE)
            check_depth(value, self._window[self._position : end])
            self._advance_to(end)
            return value

    def skip_line(self) -> bool:
        """Go to the next line. Return False if it seems to go on with the value of this one."""
        while True:
            end = self._window.find("\n", self._position)
            if end >= 0:
                self._advance_to(end)
                return self.peek() not in ('"', "}", "]")
            self._advance_to(len(self._window))
            if not self._read_more():
                return True

    def line_of(self, error: Exception) -> int:
        """Return the line of an error that this stream has just raised."""
        if isinstance(error, json.JSONDecodeError):
            return self.line + self._window.count("\n", self._position, error.pos)
        return self.line

    def _widen_after(self, error: json.JSONDecodeError) -> bool:
        """Read more if the end of the window may have caused the error, and say whether it did."""
        is_near_the_end = error.pos > len(self._window) - MAX_WORD_CHARS
        if not (is_near_the_end or error.msg.startswith("Unterminated")):
            return False
        if len(self._window) - self._position > MAX_ROW_CHARS:
            raise ValueTooLarge(TOO_LARGE) from None
        return self._read_more()

    def _advance_to(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling the window keeps the time to decode a large value linear.
        unread = len(self._window) - self._position
        more = self._file.read(max(CHUNK_CHARS, unread))
        if not more:
            return False
        self._window = self._window[self._position :] + more
        self._position = 0
        return True
