"""Reads a row's `label`, which is a verdict on an answer or the name of a class.

`listed` is always the recipe's `objective.labels`. A name that is listed there stays as it is.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from safetune.data.rows import BadRow, filled_text
from safetune.errors import UserError, did_you_mean
from safetune.recipe.versions import Rules

MOST_LABELS = 10_000
VERDICTS = {
    **dict.fromkeys(["true", "1", "yes", "good", "desirable", "chosen"], "true"),
    **dict.fromkeys(["false", "0", "-1", "no", "bad", "undesirable", "rejected"], "false"),
}
_WHOLE_WITH_A_COMMA = re.compile(r"-?\d+,0+")
_WITH_AN_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d?")
_WITH_DECIMALS = re.compile(r"(-?\d+)[.,](\d+)")
_LIST_IN_A_CELL = re.compile(r"""\[\s*(["'\d].*)?\]|[({]\s*(["'].*|\d+\s*,.*)[)}]""")
_IS_A_LIST = "is a list, and a row has one label"


def read_label(
    value: object, column: str, listed: Sequence[str] = (), rules: Rules = Rules.CURRENT
) -> str:
    """Return a class's name in one spelling: spreadsheets write TRUE, and data frames 1.0 for 1."""
    if isinstance(value, list):
        raise BadRow(f"field {column}: {_IS_A_LIST}. Keep one")
    if isinstance(value, bool):
        value = str(value)
    name = " ".join(unicodedata.normalize("NFC", filled_text(value, column)).split())
    if rules is Rules.CURRENT:
        if name in listed:
            return name
        if _WHOLE_WITH_A_COMMA.fullmatch(name):
            return name  # Only the other rows can tell whether 3,0 is one number or two.
        if _LIST_IN_A_CELL.fullmatch(name):
            raise BadRow(f"field {column}: {_IS_A_LIST}. Keep one")
        if name.isdecimal():
            return unicodedata.normalize("NFKC", name)
        if _WITH_AN_EXPONENT.fullmatch(name):
            name = f"{float(name):f}"

    number = _WITH_DECIMALS.fullmatch(name)
    if number:
        whole, decimals = number.groups()
        if int(decimals) != 0:
            raise BadRow(
                f"field {column}: {name[:40]} is a fraction or two labels, and a row has one "
                "label, the name of its class. If this is a name, list them all in objective.labels"
            )
        return whole
    if name.lower() in ("true", "false"):
        return name.lower()
    return name


def read_verdict(value: object, column: str) -> str:
    """Return `true` if a KTO row's answer is desirable, and `false` if it is not."""
    without_decimals = re.sub(",0+$", "", read_label(value, column))
    name = _plain_spelling(without_decimals)
    if name not in VERDICTS:
        raise BadRow(
            f"field {column}: {name[:40]!r} does not say whether the answer is desirable. "
            "Write true or false"
        )
    return VERDICTS[name]


def single_labels(row_labels: Sequence[str], listed: Sequence[str], key: str) -> list[str]:
    """Return the class's name for each distinct label of the rows, judging them all together.

    A label that joins others, such as `billing, login`, is refused. `key` begins the error.
    """
    have_decimal_commas = all(_WHOLE_WITH_A_COMMA.fullmatch(name) for name in row_labels)
    if have_decimal_commas and not set(row_labels) & set(listed):
        return [name.partition(",")[0] for name in row_labels]

    known = {name.casefold() for name in row_labels}
    # A full stop after a name, or full-width letters, make no other class.
    first_spellings = _first_spellings([*listed, *row_labels])
    names = []
    for name in row_labels:
        if name in listed:
            names.append(name)
        elif _joins_labels(name, known):
            raise UserError(
                f"{key}: has the label {name[:40]}, which {_IS_A_LIST}. Keep one. "
                "If this is one class's name, list them all in objective.labels."
            )
        else:
            names.append(first_spellings.get(_plain_spelling(name), name))
    return names


def _joins_labels(name: str, known: set[str]) -> bool:
    parts = [part.strip().casefold() for part in re.split("[,;|]", name)]
    if len(parts) < 2:
        return False
    return set(parts) <= known or all(part.isdecimal() for part in parts)


def _plain_spelling(name: str) -> str:
    return unicodedata.normalize("NFKC", name).removesuffix(".").casefold()


def _first_spellings(names: Iterable[str]) -> dict[str, str]:
    """Return the first of the names that differ only in case, by its case-folded form."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name.casefold(), name)
    return spellings


def ordered_classes(names: Iterable[str], head_labels: Sequence[str] = ()) -> list[str]:
    """Return the distinct classes in order: whole numbers by value, then names alphabetically.

    A head that has learnt the same classes, which are its `head_labels`, keeps its own order.
    """
    spellings = _first_spellings(names)
    order = [label.casefold() for label in head_labels]
    if sorted(order) != sorted(spellings):
        order = sorted(spellings, key=_sort_key)
    return [spellings[name] for name in order]


def _sort_key(name: str) -> tuple[float, str]:
    number = int(name) if _is_whole_number(name) else math.inf
    return number, name


def _is_whole_number(name: str) -> bool:
    return re.fullmatch(r"-?\d{1,15}", name) is not None


def are_places(row_labels: Iterable[str], labels: Sequence[str]) -> bool:
    """Return whether the rows give their classes by number, while `labels` gives their names."""
    if any(re.fullmatch(r"[-+]?[\d.,]+", label) for label in labels):
        return False
    return all(name.isdecimal() for name in row_labels)


def class_numbers(
    row_labels: Sequence[str], labels: Sequence[str], key: str, by_place: bool
) -> list[int]:
    """Return the index in `labels` of each of `row_labels`.

    With `by_place`, a row's label may be that index itself. `key` begins the error for a label
    that is no class.
    """
    numbers = {label.strip().casefold(): number for number, label in enumerate(labels)}
    if by_place and not any(_is_whole_number(label) for label in labels):
        numbers |= {str(number): number for number in range(len(labels))}
    for name in row_labels:
        if name.casefold() not in numbers:
            listed = ", ".join(label[:40] for label in labels[:20])
            hint = did_you_mean(name, labels)
            raise UserError(
                f"{key}: has the label {name[:40]}, and the classifier's labels are: {listed}."
                f"{hint or ' Correct it, or list them all in objective.labels.'}"
            )
    return [numbers[name.casefold()] for name in row_labels]
