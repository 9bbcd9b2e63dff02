"""Reads JSON lines, arrays, indented objects, and wrappers such as `{"data": [...]}`.

Each of these is a series of JSON values, so one loop reads them all, whatever the file's name.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from safetune.data.readers.bookmarks import Bookmark
from safetune.data.readers.json_stream import JsonStream, ValueTooLarge
from safetune.data.readers.options import ReadOptions
from safetune.data.readers.text_files import open_text
from safetune.data.rows import (
    MAX_ROW_CHARS,
    TOO_LARGE,
    BadRow,
    Row,
    how_to_ignore,
    is_blank,
    plain_name,
)
from safetune.errors import UserError
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

CHARS_SHOWN = 20  # of the text at a syntax error


def is_json_lines(path: Path, encoding: str) -> bool:
    """Return whether the first line is a whole object. Reading can then begin at any row's line."""
    with open_text(path, encoding) as file:
        line = file.readline(MAX_ROW_CHARS)
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def read_json_rows(
    path: Path, encoding: str, options: ReadOptions, start: Bookmark
) -> Iterator[Row]:
    """Yield the rows, each numbered by the line on which it or its wrapper begins."""
    with open_text(path, encoding, start) as file:
        for row in _read_values(path, JsonStream(file, start.line), options):
            wrapped = _wrapped_rows(row.values, options)
            if wrapped is None:
                yield row
                continue
            try:
                for name, value in row.values.items():
                    if value is not wrapped:
                        _refuse_prompt_part(name, value, options)
            except BadRow as problem:
                raise UserError(f"{path} line {row.number}: {problem}.") from None
            for value in wrapped:
                yield _as_row(row.number, value)


def _wrapped_rows(values: Json, options: ReadOptions) -> list | None:
    """Return the list of rows in an object that only wraps them, or None if it is no wrapper."""
    lists = [value for value in values.values() if _is_list_of_objects(value)]
    if not lists or options.is_usable(list(values)):
        return None
    if len(lists) > 1 and options.rules < Rules.CURRENT:
        return None
    usable = [rows for rows in lists if options.is_usable(list(rows[0]))]
    return usable[0] if len(usable) == 1 else None


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _refuse_prompt_part(name: str, value: object, options: ReadOptions) -> None:
    """A wrapper's other members are dropped, which must not happen to a system prompt."""
    if plain_name(name) in options.prompt_parts and not is_blank(value):
        raise BadRow(
            f"field {name}: stands beside the list of rows, so no prompt would have it. "
            f"Put it in each row. {how_to_ignore(name)}"
        )


def _as_row(number: int, value: object) -> Row:
    if isinstance(value, dict):
        return Row(number, value)
    return Row(number, {}, 'is not a JSON object. Write each row as {"column": value, ...}')


def _read_values(path: Path, stream: JsonStream, options: ReadOptions) -> Iterator[Row]:
    """Yield the file's top-level values, or the items of its top-level arrays."""
    in_array = False
    has_lone_rows = False  # Among these, a list is a bad row, and not an array of rows.
    while True:
        character = stream.peek()
        if not character:
            break
        if character == "[" and not in_array and not has_lone_rows:
            stream.expect("[")
            in_array = True
        elif character == "]" and in_array:
            stream.expect("]")
            in_array = False
        else:
            if not in_array:
                has_lone_rows = True
            yield from _read_value(path, stream, options, in_array)
    if in_array:
        raise UserError(
            f"{path} line {stream.line}: the array has no closing ]. Is the file cut short?"
        )


def _read_value(
    path: Path, stream: JsonStream, options: ReadOptions, in_array: bool
) -> Iterator[Row]:
    """Yield the next value as a row, as a bad row, or as the rows of a large wrapper."""
    line = stream.line
    try:
        value = stream.next_value()
    except ValueTooLarge:
        if in_array or stream.peek() != "{":
            raise UserError(f"{path} line {line}: {TOO_LARGE}.") from None
        try:
            yield from _read_large_wrapper(stream, options)
        except (BadRow, ValueError) as error:
            raise UserError(f"{path} line {stream.line_of(error)}: {_explain(error)}.") from None
    except (BadRow, ValueError) as error:
        error_line = stream.line_of(error)
        # Only a row with a line to itself can be skipped. After any other, the next is not found.
        if in_array or not stream.skip_line():
            raise UserError(f"{path} line {error_line}: {_explain(error)}.") from None
        yield Row(line, {}, _explain(error))
    else:
        yield _as_row(line, value)


def _read_large_wrapper(stream: JsonStream, options: ReadOptions) -> Iterator[Row]:
    """Read an object that is too large for a row a member at a time, and yield its rows."""
    has_rows = False
    stream.expect("{")
    while stream.peek() != "}":
        name = str(stream.next_value())
        stream.expect(":")
        if stream.peek() != "[":
            _refuse_prompt_part(name, stream.next_value(), options)
            continue
        is_the_list_of_rows = False
        for position, row in enumerate(_read_array(stream)):
            if position == 0 and not row.problem and options.is_usable(list(row.values)):
                if has_rows:
                    raise BadRow("holds several lists of rows. Put each in a file of its own")
                has_rows = True
                is_the_list_of_rows = True
            if is_the_list_of_rows:
                yield row
            else:
                _refuse_prompt_part(name, row, options)
    stream.expect("}")
    if not has_rows:
        raise BadRow(TOO_LARGE)


def _read_array(stream: JsonStream) -> Iterator[Row]:
    stream.expect("[")
    while stream.peek() != "]":
        line = stream.line
        yield _as_row(line, stream.next_value())
    stream.expect("]")


def _explain(error: BadRow | ValueError) -> str:
    """Return what is wrong with a value and how to mend it, to follow a file and a line."""
    if isinstance(error, BadRow):
        return str(error)
    if not isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON ({error}). Correct it"
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos : error.pos + CHARS_SHOWN]
    if after.startswith(("```", "//", "/*", "#")):
        return "has a comment or a Markdown fence, which JSON does not allow. Remove it"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "has a comma before a closing bracket, which JSON does not allow. Remove it"
    place = repr(after) if after else "its end"
    cause = error.msg.removesuffix(" at")
    return f"is not valid JSON ({cause} at {place}). Check its quotes and brackets"
