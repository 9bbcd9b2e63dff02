"""The versions of a run's folder, and what each older one meant. A run keeps the version that it began with."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from safetune.errors import UserError
from safetune.recipe.schema import Json, Recipe


class Rules(IntEnum):
    """How rows become tokens, and which of them are held out. The number is the version of a run and of its caches.

    Version 1 differs from the current one in these ways, which the code marks by comparing with `CURRENT`:

    - A typed special token became that token, and `data.too_long: auto` cut rows.
    - Fractions were drawn by row, with `train.seed`, and held-out rows could be in training too.
    - `input`, `context` and `history` were read only beside `instruction`, and any JSON with a role was a message.
    - A system prompt or tools that the chat template cannot hold were left out.
    - An encoder got a prompt and its answer as one text, and a number among the labels was a place.
    - The encoding of a file was guessed.
    """

    FORMAT_1 = -1  # the tokens and masks of version 0 as it was trained: only to check that its data is unedited
    SAME_ROWS = 0  # version 0, which recorded no raw rows. It goes on with its own rows and the masks of version 1
    VERSION_1 = 1
    CURRENT = 2


# What a key meant in the runs that were stored before it existed. They keep that, whatever their recipe says now.
BEFORE_THEY_EXISTED: Json = {"model.quantize_experts": False, "data.lossy_answers": "allow"}
# Since version 2 these are `auto`, by default and in the shipped recipes. An older run keeps the value that it had.
OLD_DEFAULTS = {"data.special_tokens": "parse", "data.too_long": "auto"}


def rules_of(record: Mapping[str, Any]) -> Rules:
    """`record` is a run's identity.json, or a checkpoint's state.json."""
    if "version" not in record:
        return Rules.VERSION_1 if record.get("rules") == "current" else Rules.SAME_ROWS
    if record["version"] not in list(Rules):
        cause = f"This run has version {record['version']}, and this safetune reads up to {Rules.CURRENT.value}"
        raise UserError(f"{cause}. Upgrade it.")
    return Rules(record["version"])


def stored_settings(record: Mapping[str, Any]) -> Json:
    """Those of a stored run, with the keys that it is too old to have."""
    return BEFORE_THEY_EXISTED | OLD_DEFAULTS | record["settings"]


def as_it_began(recipe: Recipe, record: Mapping[str, Any]) -> Recipe:
    """A recipe that resumes a stored run, with the defaults that the run began with."""
    changes: Json = {
        key: value for key, value in BEFORE_THEY_EXISTED.items() if key not in record["settings"]
    }
    if rules_of(record) < Rules.CURRENT:
        for key in OLD_DEFAULTS:
            if recipe.value(key) == "auto":
                changes[key] = stored_settings(record)[key]
    return recipe.changed(changes)


def as_recorded_then(settings: Json, record: Mapping[str, Any]) -> Json:
    """A resumed run's settings without the keys that it never had, so that the same command resumes it again."""
    never_had = BEFORE_THEY_EXISTED.keys() - record["settings"].keys()
    return {key: value for key, value in settings.items() if key not in never_had}
