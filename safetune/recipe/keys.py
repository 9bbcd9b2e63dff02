"""A recipe as a flat table of dotted keys, such as `train.lr`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from safetune.recipe.schema import Json, Recipe
from safetune.recipe.section import Section

COMMAND_LINE = "command line"


@dataclass(frozen=True)
class Setting:
    """A key's value, and the file that set it. The file is None for a command-line override."""

    value: Any
    file: Path | None

    @property
    def where(self) -> str:
        """The place to name in a message about this value."""
        return str(self.file or COMMAND_LINE)


def _section_class(field: FieldInfo) -> type[Section] | None:
    """Return the class of a top-level field that is a section, which may be optional."""
    union_members = get_args(field.annotation) or [field.annotation]
    first = union_members[0]
    if isinstance(first, type) and issubclass(first, Section):
        return first
    return None


def _dotted_keys() -> Iterator[tuple[str, FieldInfo]]:
    for name, field in Recipe.model_fields.items():
        section = _section_class(field)
        if section is None:
            yield name, field
            continue
        for key, section_field in section.model_fields.items():
            yield f"{name}.{key}", section_field


# Every dotted key that takes a value, in the schema's order.
KEYS = dict(_dotted_keys())
SECTIONS = {key.split(".")[0] for key in KEYS if "." in key}


def nest(flat: Json) -> Json:
    """Turn `{"train.lr": 1}` into `{"train": {"lr": 1}}`, keeping the order of the keys."""
    nested: Json = {}
    for key, value in flat.items():
        section, dot, name = key.partition(".")
        if dot:
            nested.setdefault(section, {})[name] = value
        else:
            nested[key] = value
    return nested
