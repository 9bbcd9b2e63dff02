"""The recipe for an adapter that stands alone, with no run's folder around it."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.files import read_text
from safetune.recipe.load import default_recipe
from safetune.recipe.schema import Json, Recipe

HEADS = "score.weight", ".classifier.weight", "classifier.out_proj.weight"

# PEFT's config has no place for these, and without them the adapter gives another model or other answers.
SETTINGS_FILE = "safetune.json"
OF_THE_ROUNDING = (
    "model.quantize",
    "model.double_quant",
    "model.quantize_experts",
    "model.dtype",
    "adapter.init",
)
OF_THE_MODEL = (
    "model.config",
    "model.processor",
    "objective.labels",
    "data.prompt_template",
    "data.max_pixels",
)


def settings_to_keep(recipe: Recipe) -> Json:
    """The content of `SETTINGS_FILE`. It may be published, so it names no data."""
    settings = {key: recipe.value(key) for key in OF_THE_MODEL if recipe.value(key)}
    if recipe.model.quantize != "none":
        settings |= {key: recipe.value(key) for key in OF_THE_ROUNDING}
    return {"format": 1, "settings": settings}


def trained_with(folder: Path) -> Json:
    """The recipe's keys that an adapter's folder records. It may come from anyone, so it sets no others."""
    path = folder / SETTINGS_FILE
    if not path.is_file():
        return {}
    try:
        settings = dict(json.loads(path.read_bytes())["settings"])
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from None
    return {
        key: value for key, value in settings.items() if key in (*OF_THE_ROUNDING, *OF_THE_MODEL)
    }


def is_adapter(path: str | Path) -> bool:
    return Path(path, "adapter_config.json").expanduser().is_file()


def recipe_of_adapter(folder: Path, overrides: Sequence[str]) -> Recipe:
    try:
        config = dict(json.loads(read_text(folder / "adapter_config.json")))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{folder / 'adapter_config.json'} is damaged ({error}). Copy it again."
        ) from None
    base = config.get("base_model_name_or_path")
    if not (base or any(text.startswith("model.path=") for text in overrides)):
        raise UserError(f"{folder} does not name its base. Add model.path=MODEL.")
    values: Json = {"adapter.init_from": str(folder), "model.revision": config.get("revision")}
    values |= {"memory.checkpointing": False} if config.get("peft_type") == "PREFIX_TUNING" else {}
    values |= _head(folder) if config.get("task_type") == "SEQ_CLS" else {}
    return default_recipe(str(base), overrides, values | trained_with(folder))


def _head(folder: Path) -> Json:
    """Its file gives the number of outputs, and not their names."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(folder / "adapter_model.safetensors", "np") as file:
            names = list(file.keys())
            outputs = file.get_slice(
                next(name for name in names if name.endswith(HEADS))
            ).get_shape()[0]
    except (OSError, SafetensorError, StopIteration):
        raise UserError(
            f"{folder} is for a model with a head, and has no adapter_model.safetensors with one."
        ) from None
    labels = [f"LABEL_{number}" for number in range(outputs)]
    return (
        {"objective.kind": "classify", "objective.labels": labels}
        if labels[1:]
        else {"objective.kind": "reward"}
    )
