"""The recipe by which a teacher is loaded. This file imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.adapter_folder import is_adapter, recipe_of_adapter
from safetune.recipe.load import load_stored_recipe
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Changes, Json, Recipe
from safetune.run import RESULT_FOLDERS, is_checkpoint, open_run

NO_ADAPTER = {"r": 1}  # a new LoRA changes nothing, and is the least that an engine can be built on
# What a stored run says of its base. It may come from anyone, so it gives no consent to run code.
KEYS_FROM_A_RUN = {
    "path",
    "revision",
    "quantize",
    "quantize_experts",
    "double_quant",
    "new_tokens",
    "config",
}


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
    named_code = teacher.model.named_code()
    if named_code and not recipe.model.trust_remote_code:
        raise UserError(
            f"{objective.teacher} names code to fetch and run: {named_code}. "
            "Read it, then set model.trust_remote_code=true."
        )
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
    folder = Path(name)
    stored = None
    if is_checkpoint(folder):
        raise UserError(f"{folder} is a checkpoint. Give its run's folder, or that run's best/.")
    is_in_run = folder.name in RESULT_FOLDERS and (folder.parent / "recipe.yaml").is_file()
    is_run = (folder / "recipe.yaml").is_file() and not (folder / "config.json").exists()
    if is_run or is_in_run:
        run, named_folder = open_run(folder)
        stored = load_stored_recipe(run.folder / "recipe.yaml")
        folder = named_folder or run.result(stored)
        if not any(folder.glob("*.safetensors")):
            raise UserError(f"{run.folder} has no result yet. Finish that run first.")
    elif is_adapter(folder):
        stored = recipe_of_adapter(folder, overrides=())

    if stored and stored.objective.has_head:
        raise UserError(f"{name} is a reward model or a classifier, and predicts no tokens.")
    if stored and stored.model.encoder:
        raise UserError(f"{name} captions images, and such a model cannot be a teacher.")
    if stored is None:
        return {"path": name}, NO_ADAPTER
    if not is_adapter(folder):  # the run has trained the whole model
        return {"path": str(folder)}, NO_ADAPTER
    model = stored.model.model_dump(include=KEYS_FROM_A_RUN)
    if Path(model["path"]).is_dir():
        model["revision"] = None
    return model, {"init_from": str(folder), "init": stored.adapter.init}
