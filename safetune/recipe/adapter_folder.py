"""The recipe for an adapter that stands alone, with no run's folder around it."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.files import read_text
from safetune.recipe.load import default_recipe
from safetune.recipe.schema import Json, Recipe

# How the name of a classification or reward head's weight ends, in various model families.
HEAD_WEIGHTS = ("score.weight", ".classifier.weight", "classifier.out_proj.weight")

# This file holds the keys below. PEFT's config has no place for them, and without them the adapter
# gives another model or other answers.
SETTINGS_FILE = "safetune.json"
MODEL_KEYS = (
    "model.config",
    "model.processor",
    "objective.labels",
    "data.prompt_template",
    "data.max_pixels",
)
# These decide how the base's weights were rounded, so they are kept only after QLoRA.
QUANTIZATION_KEYS = (
    "model.quantize",
    "model.double_quant",
    "model.quantize_experts",
    "model.dtype",
    "adapter.init",
)


def settings_to_keep(recipe: Recipe) -> Json:
    """Return the content of `SETTINGS_FILE`. It may be published, so it names no data."""
    settings = {key: recipe.value(key) for key in MODEL_KEYS if recipe.value(key)}
    if recipe.model.quantize != "none":
        settings |= {key: recipe.value(key) for key in QUANTIZATION_KEYS}
    return {"format": 1, "settings": settings}


def trained_with(folder: Path) -> Json:
    """Return the dotted keys that an adapter's `SETTINGS_FILE` records, or {} if it has none.

    The folder may come from anyone, so keys that we never write there are ignored.
    """
    path = folder / SETTINGS_FILE
    if not path.is_file():
        return {}
    try:
        settings = dict(json.loads(path.read_bytes())["settings"])
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from None
    allowed = (*MODEL_KEYS, *QUANTIZATION_KEYS)
    return {key: value for key, value in settings.items() if key in allowed}


def is_adapter(path: str | Path) -> bool:
    """Whether `path` is the folder of a PEFT adapter."""
    return Path(path, "adapter_config.json").expanduser().is_file()


def recipe_of_adapter(folder: Path, overrides: Sequence[str]) -> Recipe:
    """Return a recipe that loads the PEFT adapter in `folder` on the base that it names."""
    config_path = folder / "adapter_config.json"
    try:
        config = dict(json.loads(read_text(config_path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{config_path} is damaged ({error}). Copy it again.") from None
    base = config.get("base_model_name_or_path")
    base_is_overridden = any(text.startswith("model.path=") for text in overrides)
    if not base and not base_is_overridden:
        raise UserError(f"{folder} does not name its base. Add model.path=MODEL.")

    values: Json = {"adapter.init_from": str(folder), "model.revision": config.get("revision")}
    if config.get("peft_type") == "PREFIX_TUNING":
        values["memory.checkpointing"] = False
    if config.get("task_type") == "SEQ_CLS":
        values |= _objective_of_head(folder)
    return default_recipe(str(base), overrides, values | trained_with(folder))


def _objective_of_head(folder: Path) -> Json:
    """The head's weight gives the number of labels, but not their names."""
    num_outputs = _count_head_outputs(folder / "adapter_model.safetensors")
    if num_outputs is None:
        raise UserError(
            f"{folder} is for a model with a head, and has no adapter_model.safetensors with one."
        )
    if num_outputs <= 1:
        return {"objective.kind": "reward"}
    labels = [f"LABEL_{index}" for index in range(num_outputs)]
    return {"objective.kind": "classify", "objective.labels": labels}


def _count_head_outputs(weights: Path) -> int | None:
    """Return None if the file cannot be read, or holds no head."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(weights, "np") as file:
            names = list(file.keys())
            for name in names:
                if name.endswith(HEAD_WEIGHTS):
                    return file.get_slice(name).get_shape()[0]
    except (OSError, SafetensorError):
        return None
    return None
