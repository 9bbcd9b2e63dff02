"""The recipe by which a teacher is loaded. This file imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from safetune.errors import UserError
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Changes, Json, Recipe
from safetune.resolve.second_model import open_stored, refuse_named_code, weight_sections


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    """Have the errors inside, which take the teacher for `model.path`, name its own key."""
    try:
        yield
    except UserError as error:
        cause = str(error).removeprefix("model.path: ")
        raise UserError(f"objective.teacher: {cause}") from None


def teacher_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe of a job whose model is this one's teacher, and takes the same rows."""
    objective = recipe.objective
    model, adapter = _weights(str(objective.teacher))
    model |= recipe.model.model_dump(include={"dtype", "trust_remote_code", "processor"})
    model["kernels"] = "torch"
    if objective.teacher_quantize != "none":
        model["quantize"] = objective.teacher_quantize
    if objective.teacher_revision:
        model["revision"] = objective.teacher_revision
    if objective.teacher_shape:
        model["shape"] = objective.teacher_shape

    data = recipe.data.model_dump(include={"max_length", "max_pixels", "packing"})
    teacher = Recipe.model_validate(
        {
            "model": model,
            "adapter": adapter,
            "data": data | {"train": "none"},
            "train": recipe.train.model_dump(include={"global_batch", "timeout", "tf32"}),
            "zero": {"shard_within": recipe.zero.shard_within},
            # The start-up proof then covers every layout that `teacher_layout` may give.
            "memory": {"budget": "auto", "meter": recipe.memory.meter},
        }
    )
    refuse_named_code(str(objective.teacher), teacher)
    return teacher


def teacher_layout(recipe: Recipe, ranks: int) -> Changes:
    """Return the changes to `teacher_recipe` that say how it runs, by the student's `recipe`."""
    place = recipe.zero.teacher_place
    changes: Changes = {
        "zero.offload_params": place,
        "train.global_batch": max(recipe.samples_per_step, ranks),  # so that no rank idles
        "train.micro_batch_tokens": None,
        "memory.budget": LEAN,
    }
    if place == "disk":
        changes["memory.offload_activations"] = True  # for layer-major execution
        changes["memory.tokens_per_read"] = recipe.memory.teacher_tokens
    else:
        changes["train.micro_batch_tokens"] = recipe.memory.teacher_tokens
    return changes


def _weights(name: str) -> tuple[Json, Json]:
    """Return the `model` and `adapter` sections for a model, an adapter or a run's result."""
    stored, folder = open_stored(name)
    if stored and stored.objective.has_head:
        raise UserError(f"{name} is a reward model or a classifier, and predicts no tokens.")
    if stored and stored.model.encoder:
        raise UserError(f"{name} captions images, and such a model cannot be a teacher.")
    return weight_sections(name, stored, folder)
