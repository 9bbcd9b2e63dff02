"""A row as a reader hands it over, and the ways to get at its fields."""

import datetime
import decimal
import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from safetune.recipe.schema import Json

MAX_ROW_CHARS = 2**24
MAX_DEPTH = 64
TOO_LARGE = f"over {MAX_ROW_CHARS:,} characters, the limit for one row. Split it into several rows"
TOO_DEEP = f"nested over {MAX_DEPTH} levels deep, which is the limit. Flatten it"


class BadRow(Exception):
    """One row cannot be used. The message has field, cause and cure; the catcher adds file and line."""


@dataclass(slots=True)
class Row:
    number: int  # its first line, or its place in a file that has no lines. From 1
    values: Json
    problem: str = ""  # why it could not be read. Readers do not raise it, so that the next row can still be read


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """Column names match whatever their case, and the spaces and separators in them."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", column).strip().casefold()


def field(values: Json, column: str) -> Any:
    if column in values:
        return values[column]
    matches = [name for name in values if plain_name(name) == plain_name(column)]
    if len(matches) > 1:
        raise BadRow(
            f"field {column}: could be {matches[0]!r} or {matches[1]!r}. Rename one of them"
        )
    return values[matches[0]] if matches else None


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    return is_null(value) or value in ([], {})


def on_purpose(name: str) -> str:
    return f"To train without it, add {name} to data.ignore"


def as_text(value: object, name: str) -> str:
    """Text, or a number or date as it was written. Nothing else is turned into text."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARS:
            raise BadRow(f"field {name}: {TOO_LARGE}")
        if "\0" in value:
            raise BadRow(f"field {name}: holds bytes that are not text. Save the file as UTF-8")
        refuse_surrogates(value, f"field {name}")
        return value
    if is_null(value):
        raise BadRow(f"field {name}: is missing or null. Fill it in")
    if isinstance(value, int | float | decimal.Decimal | datetime.date) and not isinstance(
        value, bool
    ):
        return str(value)
    raise BadRow(
        f"field {name}: is a {type(value).__name__}, where text is needed. Write it as a string"
    )


def refuse_surrogates(text: str, name: str) -> None:
    """Half of a character, as when an emoji is cut in two. No tokenizer takes it, and no UTF-8 file holds it."""
    found = None if text.isascii() else re.search("[\ud800-\udfff]", text)
    if found:
        cause = f"holds bytes that are not text (the lone surrogate {ascii(found[0])[1:-1]})"
        raise BadRow(f"{name}: {cause}. Remove it, or save the file as UTF-8")


def filled_text(value: object, name: str) -> str:
    text = as_text(value, name)
    if not text.strip():
        raise BadRow(f"field {name}: is empty. Fill it in")
    return text


def as_list(value: object, name: str) -> list:
    """A list, which a spreadsheet's cell holds as JSON."""
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except ValueError as error:
            raise BadRow(f"field {name}: is not a JSON list ({error}). Write it as one") from None
    if is_null(value):
        raise BadRow(f"field {name}: is missing or null. Fill it in")
    if not isinstance(value, list):
        raise BadRow(f"field {name}: is not a list. Write it as one")
    return value


class _Number(float):
    """A JSON number that remembers its spelling: 1.50 is not the same text as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def _object(pairs: list[tuple[str, object]]) -> Json:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise BadRow(f"field {name}: is given twice. Keep one")
    return values


JSON_DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_object, strict=False)


def parse_json(text: str) -> object:
    try:
        value = JSON_DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    check_depth(value, text)
    return value


def check_depth(value: object, text: str) -> None:
    """`text` is the JSON of `value`. Most rows have too few brackets to need the walk."""
    if not isinstance(value, dict | list) or text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH):
        items = (
            item for node in level for item in (node.values() if isinstance(node, dict) else node)
        )
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise BadRow(TOO_DEEP)
