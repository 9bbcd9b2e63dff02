"""From another tool's YAML file to a recipe with the same meaning.

A converter for each tool takes keys out of a `SourceFile`, and fills in the recipe. Then
`leftovers.py` goes through the keys that remain, and refuses any that may change what is learnt.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.convert.axolotl import from_axolotl
from safetune.recipe.convert.base_model import look_up
from safetune.recipe.convert.leftovers import account_for_the_rest
from safetune.recipe.convert.llama_factory import from_llama_factory
from safetune.recipe.convert.source_file import SourceFile
from safetune.recipe.convert.trl import from_trl
from safetune.recipe.files import map_text, read_recipe_file, to_yaml
from safetune.recipe.keys import KEYS, nest
from safetune.recipe.load import as_literal, load_recipe, parse_override
from safetune.recipe.schema import Json

CONVERTERS = {"Axolotl": from_axolotl, "LLaMA-Factory": from_llama_factory, "TRL": from_trl}
# TRL and LLaMA-Factory name the model with the same key. Only LLaMA-Factory has these.
LLAMA_FACTORY_KEYS = {
    "finetuning_type",
    "stage",
    "template",
    "dataset",
    "cutoff_len",
    "lora_rank",
    "lora_target",
}


def convert_file(path: Path, overrides: Sequence[str], num_gpus: int | None) -> str:
    """Return the YAML text of a recipe that learns what the file at `path` would.

    `num_gpus` is the number of GPUs that the file was run on. If the file cannot be converted, one
    `UserError` gives all the reasons.
    """
    file = _open(path, overrides, num_gpus)
    file.carry("model.path", "base_model model_name_or_path", str)
    model = look_up(str(file.overrides.get("model.path", file.recipe["model.path"])))
    try:
        CONVERTERS[file.tool](file, model)
    except (TypeError, ValueError, AttributeError, KeyError, ZeroDivisionError) as error:
        # `take` checks a key's own value. These errors come from what is nested inside one.
        raise UserError(
            f"{path}: holds a value that {file.tool} would not take ({error})."
        ) from None
    account_for_the_rest(file)

    values = _final_values(file)
    if not file.refusals:
        try:
            load_recipe(map_text(values, as_literal))
        except UserError as error:
            file.refusals.append(str(error).replace("recipe: ", ""))
    if file.refusals:
        reasons = dict.fromkeys(file.refusals)
        raise UserError("\n  ".join([f"{path} cannot be converted:", *reasons]))
    return _header_comment(file) + to_yaml(nest(values))


def _open(path: Path, overrides: Sequence[str], num_gpus: int | None) -> SourceFile:
    """An override changes the recipe, or the file itself if it names one of the tool's keys."""
    given = {str(key): value for key, value in read_recipe_file(path).items()}
    recipe_overrides = {}
    for text in overrides:
        for key, value in parse_override(text).items():
            if key in KEYS or "." in key:
                recipe_overrides[key] = value
            else:
                given[key] = value
    return SourceFile(path, _tool_of(path, given), given, num_gpus, recipe_overrides)


def _tool_of(path: Path, given: Json) -> str:
    if given.get("base_model"):
        return "Axolotl"
    if not given.get("model_name_or_path"):
        raise UserError(
            f"{path} has neither base_model nor model_name_or_path, so it cannot be converted."
        )
    if LLAMA_FACTORY_KEYS & given.keys():
        return "LLaMA-Factory"
    return "TRL"


def _final_values(file: SourceFile) -> Json:
    """Return the recipe's dotted keys in the schema's order, with the user's overrides applied."""
    values = {key: value for key, value in file.recipe.items() if value is not None}
    if "train.epochs" in file.overrides:
        values.pop("train.steps", None)
    values |= file.overrides
    in_schema_order = {key: values[key] for key in KEYS if key in values}
    return in_schema_order | values


def _header_comment(file: SourceFile) -> str:
    lines = [f"Converted from {file.path.name}, a file for {file.tool}."]
    lines += dict.fromkeys(file.remarks)
    if file.needless:
        lines.append("Not needed here:")
    for reason, keys in file.needless.items():
        lines.append(f"  {', '.join(keys)}: {reason}.")
    # Only printable ASCII is kept, so that a value from the file cannot end its comment.
    printable_lines = [re.sub(r"[^ -~]", "?", line) for line in lines]
    return "".join(f"# {line}\n" for line in printable_lines)
