"""JSON lines, arrays and indented objects. Each is a series of values, which `json` decodes one at a time."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from safetune.data.readers.text_files import open_text
from safetune.data.rows import (
    JSON_DECODER,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Row,
    check_depth,
)
from safetune.errors import UserError

CHUNK_CHARS = 2**16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def read_json_rows(path: Path, encoding: str, usable: Callable[[list[str]], bool]) -> Iterator[Row]:
    """`usable` tells a row from a wrapper around the rows, such as `{"data": [...]}`."""
    with open_text(path, encoding) as file:
        for row in _read_values(path, _Stream(file), usable):
            tables = [value for value in row.values.values() if _is_table(value)]
            if len(tables) == 1 and not usable(list(row.values)) and usable(list(tables[0][0])):
                yield from (_row(row.number, value) for value in tables[0])
            else:
                yield row


def _is_table(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _row(number: int, value: object) -> Row:
    if isinstance(value, dict):
        return Row(number, value)
    return Row(number, {}, 'is not a JSON object. Write each row as {"column": value, ...}')


def _problem(error: BadRow | ValueError) -> str:
    if isinstance(error, BadRow):
        return str(error)
    if not isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON ({error}). Correct it"
    if error.doc.startswith(("```", "//", "/*", "#"), error.pos):
        return "has a comment or a Markdown fence, which JSON does not allow. Remove it"
    if error.doc[: error.pos].rstrip().endswith(",") and error.doc.startswith(
        ("}", "]"), error.pos
    ):
        return "has a comma before a closing bracket, which JSON does not allow. Remove it"
    near = error.doc[error.pos : error.pos + 20]
    place = repr(near) if near else "its end"
    return f"is not valid JSON ({error.msg.removesuffix(' at')} at {place}). Check its quotes and brackets"


def _read_values(
    path: Path, stream: "_Stream", usable: Callable[[list[str]], bool]
) -> Iterator[Row]:
    in_array = False
    has_lone_rows = False  # among which a list is a bad row, and no array of rows
    while first := stream.next_character():
        line = stream.line
        if in_array and first == "]":
            stream.expect("]")
            in_array = False
            continue
        if first == "[" and not in_array and not has_lone_rows:
            stream.expect("[")
            in_array = True
            continue
        has_lone_rows = has_lone_rows or not in_array
        try:
            yield _row(line, stream.next_value())
        except _TooLarge:
            if in_array or first != "{":
                raise UserError(f"{path} line {line}: {TOO_LARGE}.") from None
            try:
                yield from _rows_in_wrapper(stream, usable)
            except (BadRow, ValueError) as error:
                raise UserError(f"{path} {_describe(error, stream)}.") from None
        except (BadRow, ValueError) as error:
            description = _describe(error, stream)
            # Only a row that has a line to itself can be skipped. After any other, the next row cannot be found.
            if in_array or not stream.skip_lone_line():
                raise UserError(f"{path} {description}.") from None
            yield Row(line, {}, _problem(error))
    if in_array:
        raise UserError(
            f"{path} line {stream.line}: the array has no closing ]. Is the file cut short?"
        )


def _describe(error: BadRow | ValueError, stream: "_Stream") -> str:
    line = stream.line
    if isinstance(error, json.JSONDecodeError):
        line += stream.text.count("\n", stream.at, error.pos)
    return f"line {line}: {_problem(error)}"


class _TooLarge(BadRow):
    pass


def _rows_in_wrapper(stream: "_Stream", usable: Callable[[list[str]], bool]) -> Iterator[Row]:
    """An object that is too large for one row is read a member at a time, and its list of rows a row at a time."""
    found = 0
    stream.expect("{")
    while stream.next_character() != "}":
        stream.next_value()
        stream.expect(":")
        if stream.next_character() != "[":
            stream.next_value()
            continue
        stream.expect("[")
        are_rows = None
        while stream.next_character() != "]":
            line, value = stream.line, stream.next_value()
            if are_rows is None:
                are_rows = isinstance(value, dict) and usable(list(value))
                found += are_rows
            if found > 1:
                raise BadRow("holds several lists of rows. Put each in a file of its own")
            if are_rows:
                yield _row(line, value)
        stream.expect("]")
    stream.expect("}")
    if not found:
        raise BadRow(TOO_LARGE)


class _Stream:
    """A window on a file that is wide enough for one value."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.at = 0
        self.line = 1

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def expect(self, character: str) -> None:
        if self.next_character() != character:
            raise json.JSONDecodeError(f"Expecting {character!r}", self.text, self.at)
        self.advance(self.at + 1)

    def read_more(self) -> bool:
        more = self.file.read(max(CHUNK_CHARS, len(self.text) - self.at))
        if more:
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)

    def skip_lone_line(self) -> bool:
        """Goes to the next line, and tells whether that one begins anew, rather than going on with this one."""
        while (end := self.text.find("\n", self.at)) < 0:
            self.advance(len(self.text))
            if not self.read_more():
                return True
        self.advance(end)
        return self.next_character() not in ('"', "}", "]")

    def next_character(self) -> str:
        while True:
            if gap := _BETWEEN_ROWS.match(self.text, self.at):
                self.advance(gap.end())
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def next_value(self) -> object:
        while True:
            try:
                value, end = JSON_DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise BadRow(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # The window may end inside a string, or inside a word such as `false`.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.at > MAX_ROW_CHARS:
                    raise _TooLarge(TOO_LARGE) from None
                if not (cut_short and self.read_more()):
                    raise
            else:
                if end == len(self.text) and isinstance(value, int | float) and self.read_more():
                    continue  # the window may end inside a number
                if end - self.at > MAX_ROW_CHARS:
                    raise _TooLarge(TOO_LARGE)
                check_depth(value, self.text[self.at : end])
                self.advance(end)
                return value
