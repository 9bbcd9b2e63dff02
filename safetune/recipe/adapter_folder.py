"""The recipe for an adapter or a whole model that stands alone, with no run's folder around it."""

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
PROMPT_KEYS = "data.prompt_template", "data.max_pixels"
MODEL_KEYS = "model.config", "model.processor", "objective.labels", *PROMPT_KEYS
HAS_REASONING = "has_reasoning"  # stands beside those settings, and only where it is false
# These decide how the base's weights were rounded, so they are kept only after QLoRA.
QUANTIZATION_KEYS = (
    "model.quantize",
    "model.double_quant",
    "model.quantize_experts",
    "model.dtype",
    "adapter.init",
)


def settings_to_keep(recipe: Recipe, is_adapter: bool) -> Json:
    """Return the dotted keys for `SETTINGS_FILE`. It may be published, so they name no data."""
    keys = MODEL_KEYS if is_adapter else PROMPT_KEYS  # a whole model's own files have the rest
    settings = {key: recipe.value(key) for key in keys if recipe.value(key)}
    if is_adapter and recipe.model.quantize != "none":
        settings |= {key: recipe.value(key) for key in QUANTIZATION_KEYS}
    return settings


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
    config = _read_config(folder / "adapter_config.json")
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


def is_whole_model(path: str | Path) -> bool:
    """Whether `path` is the folder of a transformers model, such as a merged one."""
    return Path(path, "config.json").expanduser().is_file() and not is_adapter(path)


def recipe_of_model(folder: Path, overrides: Sequence[str], adapter: Json) -> Recipe:
    """Return a recipe that loads the whole model in `folder`, with these dotted `adapter` keys."""
    config = _read_config(folder / "config.json")
    values = adapter | trained_with(folder)
    classes = config.get("architectures") or ()
    if any(name.endswith("ForSequenceClassification") for name in classes):
        by_index = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        values |= _objective_for([by_index[index] for index in sorted(by_index, key=int)])
    return default_recipe(str(folder), overrides, values)


def _read_config(path: Path) -> Json:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from None


def _objective_for(labels: list[str]) -> Json:
    if len(labels) <= 1:
        return {"objective.kind": "reward"}
    return {"objective.kind": "classify", "objective.labels": labels}


def _objective_of_head(folder: Path) -> Json:
    """The head's weight gives the number of labels, but not their names."""
    num_outputs = _count_head_outputs(folder / "adapter_model.safetensors")
    if num_outputs is None:
        raise UserError(
            f"{folder} is for a model with a head, and has no adapter_model.safetensors with one."
        )
    return _objective_for([f"LABEL_{index}" for index in range(num_outputs)])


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
