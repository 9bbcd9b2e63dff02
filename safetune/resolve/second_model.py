"""The recipes of models that serve the one in training: a teacher's weights, and a reward model.

This file imports no torch.
"""

from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.adapter_folder import is_adapter, recipe_of_adapter
from safetune.recipe.load import load_stored_recipe
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Json, Recipe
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


def open_stored(name: str) -> tuple[Recipe | None, Path]:
    """Return the recipe of a run or an adapter, and its weights' folder. A model has no recipe."""
    folder = Path(name)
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
        return stored, folder
    if is_adapter(folder):
        return recipe_of_adapter(folder, overrides=()), folder
    return None, folder


def weight_sections(name: str, stored: Recipe | None, folder: Path) -> tuple[Json, Json]:
    """Return the sections `model` and `adapter` that load what `open_stored(name)` has found."""
    if stored is None:
        return {"path": name}, NO_ADAPTER
    if not is_adapter(folder):  # the run has trained the whole model
        return {"path": str(folder)}, NO_ADAPTER
    model = stored.model.model_dump(include=KEYS_FROM_A_RUN)
    if Path(model["path"]).is_dir():
        model["revision"] = None
    return model, {"init_from": str(folder), "init": stored.adapter.init}


def refuse_named_code(name: str, second: Recipe) -> None:
    """Refuse a model that names code, unless the job in training has `trust_remote_code`."""
    named_code = second.model.named_code()
    if named_code and not second.model.trust_remote_code:
        raise UserError(
            f"{name} names code to fetch and run: {named_code}. "
            "Read it, then set model.trust_remote_code=true."
        )


def reward_model_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe of a job whose model is this one's reward model, in the lean layout."""
    name = str(recipe.objective.reward_model)
    stored, folder = open_stored(name)
    if stored is None or stored.objective.kind != "reward":
        raise UserError(
            f"objective.rewards: {name} is not a run with objective.kind: reward, or its adapter."
        )
    model, adapter = weight_sections(name, stored, folder)
    model |= recipe.model.model_dump(include={"dtype", "trust_remote_code"})
    data = stored.data.model_dump(include={"prompt_template", "special_tokens"})
    data["max_length"] = max(stored.data.max_length, recipe.data.max_length)
    train = recipe.train.model_dump(include={"timeout", "tf32"})
    reward_model = Recipe.model_validate(
        {
            "model": model | {"kernels": "torch"},
            "adapter": adapter,
            "objective": {"kind": "reward"},
            "data": data | {"train": "none", "too_long": "truncate"},
            "train": train | {"global_batch": recipe.samples_per_step},
            "zero": {
                "shard_within": recipe.zero.shard_within,
                "offload_params": bool(recipe.zero.offload_params),
            },
            "memory": {"budget": LEAN, "meter": recipe.memory.meter},
        }
    )
    refuse_named_code(name, reward_model)
    return reward_model
