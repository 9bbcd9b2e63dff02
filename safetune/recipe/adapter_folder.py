"""The recipe for a plain PEFT adapter, which no run of ours wrote."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.files import read_text
from safetune.recipe.load import default_recipe
from safetune.recipe.schema import Json, Recipe

HEADS = "score.weight", ".classifier.weight", "classifier.out_proj.weight"


def is_adapter(path: str | Path) -> bool:
    return Path(path, "adapter_config.json").expanduser().is_file()


def recipe_of_adapter(folder: Path, overrides: Sequence[str]) -> Recipe:
    try:
        config = dict(json.loads(read_text(folder / "adapter_config.json")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / 'adapter_config.json'} is damaged ({error}). Copy it again.") from None
    base = config.get("base_model_name_or_path")
    if not (base or any(text.startswith("model.path=") for text in overrides)):
        raise UserError(f"{folder} does not name its base. Add model.path=MODEL.")
    values: Json = {"adapter.init_from": str(folder), "model.revision": config.get("revision")}
    values |= {"memory.checkpointing": False} if config.get("peft_type") == "PREFIX_TUNING" else {}
    values |= _head(folder) if config.get("task_type") == "SEQ_CLS" else {}
    return default_recipe(str(base), overrides, values)


def _head(folder: Path) -> Json:
    """Its file gives the number of outputs, and not their names."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(folder / "adapter_model.safetensors", "np") as file:
            names = list(file.keys())
            outputs = file.get_slice(next(name for name in names if name.endswith(HEADS))).get_shape()[0]
    except (OSError, SafetensorError, StopIteration):
        raise UserError(
            f"{folder} is for a model with a head, and has no adapter_model.safetensors with one."
        ) from None
    labels = [f"LABEL_{number}" for number in range(outputs)]
    return {"objective.kind": "classify", "objective.labels": labels} if labels[1:] else {"objective.kind": "reward"}
