"""Runs the start-up proof in the test's own process."""

from safetune.model.base import open_base
from safetune.proof.prove import prove
from safetune.recipe.load import default_recipe


def verdict(model, *overrides):
    """Return the proof's `Verdict` on the model in this folder, under the default recipe."""
    recipe = default_recipe(str(model), overrides)
    return prove(recipe, open_base(recipe.model))
