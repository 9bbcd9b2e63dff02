"""JSON lines, arrays and indented objects, told apart by content and read a row at a time."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from safetune.data.readers.text_files import open_text, read_lines
from safetune.data.rows import JSON_DECODER, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, BadRow, Row, check_depth, parse_json
from safetune.errors import UserError

CHUNK_CHARS = 2**16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def read_json_rows(path: Path, encoding: str, usable: Callable[[list[str]], bool]) -> Iterator[Row]:
    """`usable` tells a row from a wrapper around the rows, such as `{"data": [...]}`."""
    with open_text(path, encoding) as file:
        head = file.read(CHUNK_CHARS)
        one_long_line = "\n" not in head.strip() and len(head + file.readline(MAX_ROW_CHARS)) > MAX_ROW_CHARS
    # An array, or an object whose second line is indented or follows a lone brace, spans lines.
    spans_lines = re.match(r'\s*(\[|\{\s*\n|\{.*[,\[{] *\n\s*("|[ \t]\{))', head)
    for row in _read_stream(path, encoding, usable) if spans_lines or one_long_line else _read_lines(path, encoding):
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


def _not_json(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON ({error}). Correct it"
    if error.doc.startswith(("```", "//", "/*", "#"), error.pos):
        return "has a comment or a Markdown fence, which JSON does not allow. Remove it"
    if error.doc[: error.pos].rstrip().endswith(",") and error.doc.startswith(("}", "]"), error.pos):
        return "has a comma before a closing bracket, which JSON does not allow. Remove it"
    near = error.doc[error.pos : error.pos + 20]
    place = repr(near) if near else "its end"
    return f"is not valid JSON ({error.msg.removesuffix(' at')} at {place}). Check its quotes and brackets"


def _read_lines(path: Path, encoding: str) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if text := line.rstrip().removesuffix(","):
            try:
                yield _row(number, parse_json(text))
            except BadRow as problem:
                yield Row(number, {}, str(problem))
            except ValueError as error:
                yield Row(number, {}, _not_json(error))


def _read_stream(path: Path, encoding: str, usable: Callable[[list[str]], bool]) -> Iterator[Row]:
    """After broken JSON nobody can tell where the next row begins, so here it is never skipped."""
    with open_text(path, encoding) as file:
        stream, in_array = _Stream(file), False
        while first := stream.next_character():
            line = stream.line
            if first == ("]" if in_array else "["):
                in_array = not in_array
                stream.advance(stream.at + 1)
                continue
            try:
                try:
                    yield _row(line, stream.next_value())
                except _TooLarge:
                    if in_array or first != "{":
                        raise
                    yield from _rows_in_wrapper(stream, usable)
            except RecursionError:
                raise UserError(f"{path} line {line}: {TOO_DEEP}.") from None
            except BadRow as problem:
                raise UserError(f"{path} line {line}: {problem}.") from None
            except ValueError as error:
                line += stream.text.count("\n", stream.at, getattr(error, "pos", stream.at))
                raise UserError(f"{path} line {line}: {_not_json(error)}.") from None
        if in_array:
            raise UserError(f"{path} line {stream.line}: the array has no closing ]. Is the file cut short?")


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
        self.file, self.text, self.at, self.line = file, "", 0, 1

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
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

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
                check_depth(value, self.text[self.at : end])
                self.advance(end)
                return value
