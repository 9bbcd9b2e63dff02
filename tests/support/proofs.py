"""Runs the start-up proof in the test's own process."""

from safetune.model.base import open_base
from safetune.proof.prove import prove
from safetune.recipe.load import default_recipe


def verdict(model, *overrides):
    recipe = default_recipe(str(model), overrides)
    return prove(recipe, open_base(recipe.model))
