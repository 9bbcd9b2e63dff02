"""Writes keys.md from the schema: `python docs/keys.py`. A test checks that it is current."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from safetune.recipe.load import KEYS


def default_of(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if key == "output":
        return "`runs/<recipe name>`"
    default = json.dumps(field.default).strip('"')
    return f"`{default}`"


def meaning_of(field: FieldInfo) -> str:
    description = " ".join(field.description.split())
    if get_origin(field.annotation) is not Literal:
        return description
    choices = ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    return f"{description} One of {choices}."


def page() -> str:
    lines = ["# Every key", "", "Generated from the schema by `python docs/keys.py`."]
    previous_section = None
    for key, field in KEYS.items():
        section = key.rpartition(".")[0] or "Top level"
        if section != previous_section:
            lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
            previous_section = section
        lines.append(f"| `{key}` | {default_of(key, field)} | {meaning_of(field)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
