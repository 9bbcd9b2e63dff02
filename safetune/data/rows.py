"""A row as a reader hands it over, and the checked ways to get at its fields."""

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
    """One row cannot be used.

    The message names the field, the cause and the fix, and has no final full stop. Whoever catches
    it adds the file and the line, or skips the row under `data.bad_rows: skip`.
    """


@dataclass(slots=True)
class Row:
    """One row of a file, with its values by column name."""

    # Its first line, or its position where lines do not tell rows apart. It counts from 1.
    number: int
    values: Json
    # Why it could not be read. Readers do not raise this, so that the next row can still be read.
    problem: str = ""


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """Return the spelling in which column names are compared: `Input_IDs` gives `input ids`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", column).strip().casefold()


def field(values: Json, column: str) -> Any:
    """Return a row's value in `column`, however that is spelt, or None if the row lacks it."""
    if column in values:
        return values[column]
    matches = [name for name in values if plain_name(name) == plain_name(column)]
    if not matches:
        return None
    if len(matches) > 1:
        raise BadRow(
            f"field {column}: could be {matches[0]!r} or {matches[1]!r}. Rename one of them"
        )
    return values[matches[0]]


def is_null(value: object) -> bool:
    """Return whether a value is missing. Data frames write NaN for that."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: object) -> bool:
    """Return whether a value is missing, white space, or an empty list or mapping."""
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    return is_null(value) or value in ([], {})


def how_to_ignore(name: str) -> str:
    """Return the sentence that tells the user how to leave a column or key out."""
    return f"To train without it, add {name} to data.ignore"


def as_text(value: object, name: str) -> str:
    """Return a string as it is, and a number or date as it was written. Refuse anything else.

    Here and below, `name` is the field that an error names.
    """
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARS:
            raise BadRow(f"field {name}: {TOO_LARGE}")
        if "\0" in value:
            raise BadRow(f"field {name}: holds bytes that are not text. Save the file as UTF-8")
        refuse_surrogates(value, f"field {name}")
        return value
    if is_null(value):
        raise BadRow(f"field {name}: is missing or null. Fill it in")
    is_number = isinstance(value, int | float | decimal.Decimal) and not isinstance(value, bool)
    if is_number or isinstance(value, datetime.date):
        return str(value)
    raise BadRow(
        f"field {name}: is a {type(value).__name__}, where text is needed. Write it as a string"
    )


def refuse_surrogates(text: str, name: str) -> None:
    """Refuse text that has half of a character, as when an emoji is cut in two.

    No tokenizer takes such text, and no UTF-8 file holds it.
    """
    if text.isascii():
        return
    surrogate = re.search("[\ud800-\udfff]", text)
    if surrogate:
        escaped = ascii(surrogate[0]).strip("'")
        raise BadRow(
            f"{name}: holds bytes that are not text (the lone surrogate {escaped}). "
            "Remove it, or save the file as UTF-8"
        )


def filled_text(value: object, name: str) -> str:
    """Return `as_text(value)`, and refuse it if it is only white space."""
    text = as_text(value, name)
    if not text.strip():
        raise BadRow(f"field {name}: is empty. Fill it in")
    return text


def as_list(value: object, name: str) -> list:
    """Return a list, decoding it first if it is JSON text, as in a spreadsheet's cell."""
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


class _SpeltFloat(float):
    """A JSON number that remembers its spelling: 1.50 is not the same text as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def _object_with_unique_keys(pairs: list[tuple[str, object]]) -> Json:
    values = dict(pairs)
    if len(values) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        repeated = max(counts, key=counts.__getitem__)
        raise BadRow(f"field {repeated}: is given twice. Keep one")
    return values


# Without `strict`, a string may hold a tab or a line break as it was typed.
JSON_DECODER = json.JSONDecoder(
    parse_float=_SpeltFloat, object_pairs_hook=_object_with_unique_keys, strict=False
)


def parse_json(text: str) -> object:
    """Decode one JSON value. Raise ValueError if it is not JSON, and BadRow if it is too deep."""
    try:
        value = JSON_DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    check_depth(value, text)
    return value


def check_depth(value: object, text: str) -> None:
    """Refuse a value that is nested deeper than `MAX_DEPTH`. `text` is its JSON."""
    if not isinstance(value, dict | list):
        return
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return  # Most rows have too few brackets to need the walk.
    containers = [value]
    for _ in range(MAX_DEPTH):
        containers = _containers_inside(containers)
    if containers:
        raise BadRow(TOO_DEEP)


def _containers_inside(containers: list[dict | list]) -> list[dict | list]:
    inner = []
    for container in containers:
        items = container.values() if isinstance(container, dict) else container
        inner += [item for item in items if isinstance(item, dict | list)]
    return inner
