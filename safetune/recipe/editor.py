"""The JSON Schema with which editors complete and check a recipe file."""

from safetune.recipe.load import SECTIONS
from safetune.recipe.schema import Json, Recipe

_INTERPOLATION = {"type": "string", "pattern": r"\$\{"}


def json_schema() -> Json:
    """Unlike a resolved recipe, a file may leave any key to the recipe that it extends, or interpolate it."""
    schema = Recipe.model_json_schema()
    for section in schema, *(schema["$defs"][f"{name.title()}Section"] for name in SECTIONS):
        section.pop("required", None)
        for key, field in section["properties"].items():
            field.pop("title", None)
            if section is not schema or key not in SECTIONS:
                notes = {
                    name: field.pop(name) for name in ("description", "default") if name in field
                }
                section["properties"][key] = notes | {"anyOf": [field, _INTERPOLATION]}
    extends = {
        "type": ["string", "null"],
        "description": "A file beside this one, or a shipped recipe's name.",
    }
    schema["properties"]["extends"] = extends
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
