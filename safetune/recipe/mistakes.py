"""The messages for mistakes in a recipe. Each names the file, the key and what is wrong."""

from collections import defaultdict
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from safetune.errors import UserError, did_you_mean, did_you_mean_key
from safetune.recipe.foreign import INSTEAD
from safetune.recipe.keys import KEYS, SECTIONS, Setting


def report(mistakes: list[str]) -> UserError:
    """Return one error that lists all the mistakes."""
    if len(mistakes) == 1:
        return UserError(mistakes[0])
    return UserError("\n  ".join([f"There are {len(mistakes)} mistakes:", *mistakes]))


def advice_for_unknown(key: str) -> str:
    """Return a sentence that says what to write instead of an unknown dotted key, or ""."""
    name = key.rpartition(".")[2]
    if name in INSTEAD:
        return f" That is another tool's key; {INSTEAD[name]}."
    in_other_sections = [other for other in KEYS if other.rpartition(".")[2] == name]
    if in_other_sections:
        return f" Did you mean {' or '.join(in_other_sections)}?"
    hint = did_you_mean_key(key, [*KEYS, *SECTIONS, "extends"])
    # It may be in the wrong section too. One shared word is then too little to go by.
    of_as_many_words = [other for other in KEYS if other.count("_") == name.count("_")]
    for section in sorted(SECTIONS):
        hint = hint or did_you_mean_key(f"{section}.{name}", of_as_many_words)
    return hint


def explain(error: ValidationError, settings: dict[str, Setting], path: Path) -> list[str]:
    """Return one message for each key that the schema rejected in the recipe at `path`."""
    details_by_key = defaultdict(list)
    for details in error.errors():
        details_by_key[_key_of(details)].append(details)

    messages = []
    for key, all_details in details_by_key.items():
        where = str(path)
        if key in settings:
            where = settings[key].where
        messages.append(f"{where}: {_explain_key(key, all_details)}")
    return messages


def _key_of(details: ErrorDetails) -> str:
    """Return the dotted key that an error is about, or "" if it is about the whole recipe."""
    location = [str(part) for part in details["loc"]]
    if not location:
        return ""
    if location[0] in SECTIONS:
        return ".".join(location[:2])
    return location[0]


def _specificity(details: ErrorDetails) -> tuple[bool, int]:
    return details["type"] == "extra_forbidden", len(details["loc"])


def _explain_key(key: str, all_details: list[ErrorDetails]) -> str:
    """Return one sentence for all of pydantic's errors about a key."""
    # A union fails once for each of its members. The deepest failure is in the member that the
    # user meant.
    details = max(all_details, key=_specificity)
    location = details["loc"]
    if details["type"] == "missing":
        if len(location) <= 2:
            return f"{key} is required."
        return f"{key} needs {location[-1]}."
    if details["type"] == "extra_forbidden":
        return f"{key} has the unknown key {location[-1]}."
    if details["type"] == "value_error":
        if not key:
            return f"{details['ctx']['error']}."
        return f"{key}: {details['ctx']['error']}."

    equally_deep = [other for other in all_details if len(other["loc"]) == len(location)]
    # pydantic words each as "Input should be ...".
    expectations = dict.fromkeys(other["msg"].removeprefix("Input ") for other in equally_deep)
    # It lists the choices of a Literal as "'a', 'b' or 'c'".
    expected = str(details.get("ctx", {}).get("expected", ""))
    choices = expected.split("'")[1::2]
    hint = did_you_mean(str(details["input"]), choices)
    return f"{key} {', or '.join(expectations)}, but is {details['input']!r}.{hint}"
