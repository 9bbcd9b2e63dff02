"""Runs the start-up proof in the test's own process."""

from safetune.model.base import open_base
from safetune.proof.prove import prove
from safetune.recipe.load import default_recipe


def verdict(model, *overrides):
    """Return the proof's `Verdict` on the model in this folder, as a CPU runs it by default."""
    recipe = default_recipe(str(model), ["memory.budget=min", *overrides])
    return prove(recipe, open_base(recipe.model))
