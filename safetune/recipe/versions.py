"""The versions of a run's folder, and what each older one meant.

A run keeps the version that it began with. In this file, a `record` is the content of a run's
identity.json or of a checkpoint's state.json.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from safetune.errors import UserError
from safetune.recipe.schema import Json, Recipe


class Rules(IntEnum):
    """How rows become tokens, and which are held out. The number versions a run and its caches.

    Version 1 differs from the current one in these ways, which the code marks by comparing with
    `CURRENT`:

    - A typed special token became that token, and `data.too_long: auto` truncated rows.
    - Fractions were drawn by row, with `train.seed`, and held-out rows could be in training too.
    - `input`, `context` and `history` were read only beside `instruction`, and any JSON with a
      role was a message.
    - A system prompt or tools that the chat template cannot hold were left out.
    - An encoder got a prompt and its answer as one text, and a numeric label was an index.
    - The encoding of a file was guessed.
    """

    # The tokens and masks of version 0 as it was trained. They serve only to check that its data
    # has not been edited.
    FORMAT_1 = -1
    # Version 0, which recorded no raw rows. It continues with its own rows and version 1's masks.
    SAME_ROWS = 0
    VERSION_1 = 1
    CURRENT = 2


# What a key meant in the runs that were stored before it existed. Those runs keep this value,
# whatever their recipe says now.
BEFORE_THEY_EXISTED: Json = {"model.quantize_experts": False, "data.lossy_answers": "allow"}
# The defaults before version 2. They are `auto` now, and a recipe that says `auto` resumes an older
# run with the value that the run recorded.
OLD_DEFAULTS = {"data.special_tokens": "parse", "data.too_long": "auto"}
# The shipped recipes that version 2 changed to a value other than `auto`, each by the values that
# it gained. A recipe that has all of one entry's values resumes an older run with those that the
# run recorded. An entry includes a key that is new in version 2, so it matches the shipped recipe
# and those that extend it, but no value that a user gave to the older run.
CHANGED_RECIPES: dict[str, Json] = {
    "flan_t5_xxl_lora": {"data.too_long": "drop", "data.lossy_answers": "allow"},
}


def rules_of(record: Mapping[str, Any]) -> Rules:
    """Return a stored run's version. A version that is newer than this code is refused."""
    if "version" not in record:
        if record.get("rules") == "current":
            return Rules.VERSION_1
        return Rules.SAME_ROWS
    if record["version"] not in list(Rules):
        raise UserError(
            f"This run has version {record['version']}, and this safetune reads up to "
            f"{Rules.CURRENT.value}. Upgrade it."
        )
    return Rules(record["version"])


def stored_settings(record: Mapping[str, Any]) -> Json:
    """Return a stored run's settings by dotted key, including the keys it is too old to have."""
    settings = BEFORE_THEY_EXISTED | OLD_DEFAULTS | record["settings"]
    if "data.test" in settings:  # the one key whose sources are recorded whole
        settings["data.test"] = _with_newer_options(settings["data.test"])
    return settings


def _with_newer_options(sources: Any) -> Any:
    """Return stored sources with the options that a source has gained since, which are unset."""
    if isinstance(sources, list):
        return [_with_newer_options(source) for source in sources]
    if isinstance(sources, dict):
        return {"share": None} | sources
    return sources


def as_it_began(recipe: Recipe, record: Mapping[str, Any]) -> Recipe:
    """Return `recipe` as it resumes a stored run, so that the same command continues that run.

    Where a default or a shipped recipe has changed since the run began, the run's value is kept.
    """
    kept_keys = _keys_newer_than(record)
    if rules_of(record) < Rules.CURRENT:
        kept_keys.update(key for key in OLD_DEFAULTS if recipe.value(key) == "auto")
        for new_values in CHANGED_RECIPES.values():
            if all(recipe.value(key) == value for key, value in new_values.items()):
                kept_keys.update(new_values)
    stored = stored_settings(record)
    return recipe.changed({key: stored[key] for key in kept_keys})


def as_recorded_then(settings: Json, record: Mapping[str, Any]) -> Json:
    """Return a resumed run's settings without the keys that it never had.

    Recording those keys would stop the same command from resuming the run a second time.
    """
    newer_keys = _keys_newer_than(record)
    return {key: value for key, value in settings.items() if key not in newer_keys}


def _keys_newer_than(record: Mapping[str, Any]) -> set[str]:
    return BEFORE_THEY_EXISTED.keys() - record["settings"].keys()
