"""The kinds of argument that the verbs share, and how they become a recipe."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetune.data.in_memory import with_rows_written
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Recipe

PathLike = str | Path
# A shipped recipe's name, a file, or a mapping, whose sources of data may be the rows themselves.
RecipeLike = PathLike | Mapping[str, Any]
# Either texts such as "train.lr=1e-4", or values by their dotted keys.
Overrides = Sequence[str] | Mapping[str, Any]


def as_recipe(recipe: RecipeLike, overrides: Overrides) -> Recipe:
    """Load and check a recipe. Rows that it has in memory are written to files first."""
    if isinstance(recipe, Mapping):
        recipe = with_rows_written(recipe)
    return load_recipe(recipe, as_texts(overrides))


def as_texts(overrides: Overrides) -> list[str]:
    """Return the overrides as the command line spells them."""
    if not isinstance(overrides, Mapping):
        return list(overrides)
    values = with_rows_written(overrides)
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
