"""The JSON Schema with which editors complete and check a recipe file."""

from safetune.recipe.keys import SECTIONS
from safetune.recipe.schema import Json, Recipe

_INTERPOLATION = {"type": "string", "pattern": r"\$\{"}
_EXTENDS = {
    "type": ["string", "null"],
    "description": (
        "The recipe whose values this one inherits: a file beside this one, or the name of a "
        "shipped recipe."
    ),
}


def json_schema() -> Json:
    """Return the schema of a recipe file.

    It is looser than that of a `Recipe`, since a file may interpolate any value, and may leave any
    key to the recipe that it extends.
    """
    schema = Recipe.model_json_schema()
    _loosen(schema, except_keys=SECTIONS)
    for name in SECTIONS:
        _loosen(schema["$defs"][f"{name.title()}Section"], except_keys=set())
    schema["properties"]["extends"] = _EXTENDS
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _loosen(section: Json, except_keys: set[str]) -> None:
    """Make every key optional, and let all but `except_keys` hold an interpolation."""
    section.pop("required", None)
    for key, field in section["properties"].items():
        field.pop("title", None)
        if key in except_keys:
            continue
        # Editors show these two only if they stand outside the `anyOf`.
        shown = {name: field.pop(name) for name in ("description", "default") if name in field}
        section["properties"][key] = shown | {"anyOf": [field, _INTERPOLATION]}
