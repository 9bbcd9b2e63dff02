"""The `label` of a row: a verdict on an answer, or the name of a class."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from safetune.data.rows import BadRow, filled_text
from safetune.errors import UserError, did_you_mean

MOST_LABELS = 10_000
VERDICTS = dict.fromkeys(["true", "1", "yes", "good", "desirable", "chosen"], "true")
VERDICTS |= dict.fromkeys(["false", "0", "-1", "no", "bad", "undesirable", "rejected"], "false")


def read_label(value: object, column: str) -> str:
    """Spreadsheets write TRUE for true, and data frames 1.0 for 1."""
    if isinstance(value, list):
        raise BadRow(f"field {column}: is a list, and a row has one label. Keep one")
    name = filled_text(str(value) if isinstance(value, bool) else value, column)
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if number := re.fullmatch(r"(-?\d+)[.,](\d+)", name):
        if int(number[2]):
            raise BadRow(f"field {column}: {name[:40]} is a fraction, and labels are classes. Round it, or name them")
        return number[1]
    return name.lower() if name.lower() in ("true", "false") else name


def read_verdict(value: object, column: str) -> str:
    name = read_label(value, column)
    if name.casefold() not in VERDICTS:
        raise BadRow(f"field {column}: {name[:40]!r} does not say whether the answer is desirable. Write true or false")
    return VERDICTS[name.casefold()]


def in_order(names: Iterable[str], head_labels: Sequence[str] = ()) -> list[str]:
    """Whole numbers by value, else alphabetically. Of two spellings that differ in case, the first is kept."""
    distinct = {name.casefold(): name for name in reversed(list(names))}
    of_head = [label.casefold() for label in head_labels]
    if sorted(of_head) == sorted(distinct):  # a head that has learnt these classes keeps its order
        return [distinct[key] for key in of_head]
    return [distinct[key] for key in sorted(distinct, key=lambda key: (_number(key), key))]


def _number(name: str) -> float:
    return int(name) if re.fullmatch(r"-?\d{1,15}", name) else float("inf")


def class_numbers(found: Sequence[str], labels: Sequence[str], key: str) -> list[int]:
    """The place in `labels` of each name that was found. Where the labels are no numbers, a number is a place."""
    places = {label.strip().casefold(): place for place, label in enumerate(labels)}
    if all(_number(label) == float("inf") for label in labels):
        places |= {str(place): place for place in range(len(labels))}
    for name in found:
        if name.casefold() not in places:
            listed = ", ".join(label[:40] for label in labels[:20])
            cure = did_you_mean(name, labels) or " Correct it, or list them all in objective.labels."
            raise UserError(f"{key}: has the label {name[:40]}, and the classifier's labels are: {listed}.{cure}")
    return [places[name.casefold()] for name in found]
