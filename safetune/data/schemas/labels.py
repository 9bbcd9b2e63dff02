"""The `label` of a row: a verdict on an answer, or the name of a class."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from safetune.data.rows import BadRow, filled_text
from safetune.errors import UserError, did_you_mean
from safetune.recipe.versions import Rules

MOST_LABELS = 10_000
VERDICTS = dict.fromkeys(["true", "1", "yes", "good", "desirable", "chosen"], "true")
VERDICTS |= dict.fromkeys(["false", "0", "-1", "no", "bad", "undesirable", "rejected"], "false")
_WHOLE_WITH_A_COMMA = re.compile(r"-?\d+,0+")
_WITH_AN_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d?")
_LIST_IN_A_CELL = re.compile(r"""\[\s*(["'\d].*)?\]|[({]\s*(["'].*|\d+\s*,.*)[)}]""")


def read_label(
    value: object, column: str, listed: Sequence[str] = (), rules: Rules = Rules.CURRENT
) -> str:
    """Spreadsheets write TRUE for true, and data frames 1.0 for 1. A name that is `listed` stays as it is."""
    if isinstance(value, list):
        raise BadRow(f"field {column}: is a list, and a row has one label. Keep one")
    name = filled_text(str(value) if isinstance(value, bool) else value, column)
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if rules is Rules.CURRENT:
        if name in listed or _WHOLE_WITH_A_COMMA.fullmatch(
            name
        ):  # only the other rows can tell what 3,0 is
            return name
        if _LIST_IN_A_CELL.fullmatch(name):
            raise BadRow(f"field {column}: is a list, and a row has one label. Keep one")
        if name.isdecimal():
            return unicodedata.normalize("NFKC", name)
        if _WITH_AN_EXPONENT.fullmatch(name):
            name = f"{float(name):f}"
    number = re.fullmatch(r"(-?\d+)[.,](\d+)", name)
    if number and int(number[2]):
        cause = f"{name[:40]} is a fraction or two labels, and a row has one label, the name of its class"
        raise BadRow(
            f"field {column}: {cause}. If this is a name, list them all in objective.labels"
        )
    if number:
        return number[1]
    return name.lower() if name.lower() in ("true", "false") else name


def read_verdict(value: object, column: str) -> str:
    name = _plain_spelling(re.sub(",0+$", "", read_label(value, column)))
    if name not in VERDICTS:
        raise BadRow(
            f"field {column}: {name[:40]!r} does not say whether the answer is desirable. Write true or false"
        )
    return VERDICTS[name]


def single_labels(found: Sequence[str], listed: Sequence[str], key: str) -> list[str]:
    """All the labels that some rows have. One that joins others, such as `billing, login`, is refused."""
    if not set(found) & set(listed) and all(_WHOLE_WITH_A_COMMA.fullmatch(name) for name in found):
        return [name.partition(",")[0] for name in found]  # whole numbers, with a decimal comma
    known = {name.casefold() for name in found}
    for name in found:
        parts = [part.strip().casefold() for part in re.split("[,;|]", name)]
        if (
            len(parts) > 1
            and name not in listed
            and (set(parts) <= known or all(map(str.isdecimal, parts)))
        ):
            cure = "Keep one. If this is one class's name, list them all in objective.labels."
            raise UserError(
                f"{key}: has the label {name[:40]}, which is a list, and a row has one label. {cure}"
            )
    # A full stop after a name, or full-width letters, make no other class.
    plain = {name.casefold(): name for name in reversed([*listed, *found])}
    return [name if name in listed else plain.get(_plain_spelling(name), name) for name in found]


def _plain_spelling(name: str) -> str:
    return unicodedata.normalize("NFKC", name).removesuffix(".").casefold()


def in_order(names: Iterable[str], head_labels: Sequence[str] = ()) -> list[str]:
    """Whole numbers by value, else alphabetically. Of two spellings that differ in case, the first is kept."""
    distinct = {name.casefold(): name for name in reversed(list(names))}
    of_head = [label.casefold() for label in head_labels]
    if sorted(of_head) == sorted(distinct):  # a head that has learnt these classes keeps its order
        return [distinct[key] for key in of_head]
    return [distinct[key] for key in sorted(distinct, key=lambda key: (_number(key), key))]


def _number(name: str) -> float:
    return int(name) if re.fullmatch(r"-?\d{1,15}", name) else float("inf")


def are_places(found: Iterable[str], labels: Sequence[str]) -> bool:
    """Whether rows give their classes by number, while `labels` gives their names."""
    return all(name.isdecimal() for name in found) and not any(
        re.fullmatch(r"[-+]?[\d.,]+", name) for name in labels
    )


def class_numbers(
    found: Sequence[str], labels: Sequence[str], key: str, by_place: bool
) -> list[int]:
    """The place in `labels` of each name that was found. With `by_place`, a number may be that place."""
    places = {label.strip().casefold(): place for place, label in enumerate(labels)}
    if by_place and all(_number(label) == float("inf") for label in labels):
        places |= {str(place): place for place in range(len(labels))}
    for name in found:
        if name.casefold() not in places:
            listed = ", ".join(label[:40] for label in labels[:20])
            cure = (
                did_you_mean(name, labels) or " Correct it, or list them all in objective.labels."
            )
            raise UserError(
                f"{key}: has the label {name[:40]}, and the classifier's labels are: {listed}.{cure}"
            )
    return [places[name.casefold()] for name in found]
