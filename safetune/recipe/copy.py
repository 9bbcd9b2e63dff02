"""`safetune cp`: a copy of a recipe as one file that extends no other."""

import re
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.files import find_recipe, read_text, to_yaml
from safetune.recipe.load import load_recipe

# The comment in which a shipped recipe names the licences of its model and data.
TERMS_COMMENT = re.compile(r"(?m)^# Terms: .*\n(?:# .*\n)*")


def copy_recipe(name: str, target: Path) -> Path:
    """Copy a recipe to `target`, which is a new file or an existing folder. Returns the file."""
    source = find_recipe(name)
    if target.is_dir():
        target = target / source.name
    if target.exists():
        raise UserError(f"{target} exists already. Give another name.")

    # Without `output`, the copy's runs are named after the copy.
    values = load_recipe(name).model_dump(exclude_unset=True, exclude={"output"})
    heading = f"# Copied from {source.stem}. `safetune show` prints every key.\n"
    terms = "".join(TERMS_COMMENT.findall(read_text(source)))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(heading + terms + to_yaml(values), encoding="utf-8")
    except OSError as error:
        raise UserError(f"{target} cannot be written ({error.strerror}).") from None
    return target
