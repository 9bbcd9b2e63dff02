"""Writes keys.md from the schema: `python docs/keys.py`. A test checks that it is current."""

import json
from pathlib import Path

from safetune.recipe.load import KEYS


def page() -> str:
    lines = ["# Every key", "", "Generated from the schema by `python docs/keys.py`."]
    section = None
    for key, field in KEYS.items():
        if section != (section := key.rpartition(".")[0]):
            lines += [
                "",
                f"## {section or 'Top level'}",
                "",
                "| Key | Default | Meaning |",
                "| --- | --- | --- |",
            ]
        default = (
            "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        )
        choices = (
            getattr(field.annotation, "__args__", ())
            if "Literal[" in str(field.annotation)[:16]
            else ()
        )
        meaning = " ".join(
            field.description.split()
        ) + f" One of {', '.join(f'`{c}`' for c in choices)}." * bool(choices)
        lines.append(
            f"| `{key}` | {'`runs/<recipe name>`' if key == 'output' else default} | {meaning} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
