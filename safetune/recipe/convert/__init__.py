"""From another tool's YAML file to a recipe with the same meaning."""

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
from safetune.recipe.load import KEYS, as_literal, load_recipe, parse_override
from safetune.recipe.schema import Json

CONVERTERS = {"Axolotl": from_axolotl, "LLaMA-Factory": from_llama_factory, "TRL": from_trl}
LLAMA_FACTORYS = {
    "finetuning_type",
    "stage",
    "template",
    "dataset",
    "cutoff_len",
    "lora_rank",
    "lora_target",
}


def convert_file(path: Path, overrides: Sequence[str], num_gpus: int | None) -> str:
    file = _open(path, overrides, num_gpus)
    file.recipe["model.path"] = file.take("base_model model_name_or_path", str)
    model = look_up(file.recipe["model.path"])
    try:
        CONVERTERS[file.tool](file, model)
    except (TypeError, ValueError, AttributeError, KeyError, ZeroDivisionError) as error:
        # `take` checks a key's own value. These come from what is nested in one.
        raise UserError(
            f"{path}: holds a value that {file.tool} would not take ({error})."
        ) from None
    account_for_the_rest(file)

    if "train.epochs" in file.overrides:
        file.recipe.pop("train.steps", None)
    values = {
        key: value for key, value in file.recipe.items() if value is not None
    } | file.overrides
    if not file.faults:
        try:
            load_recipe(map_text(values, as_literal))
        except UserError as error:
            file.faults.append(str(error).replace("recipe: ", ""))
    if file.faults:
        raise UserError("\n  ".join([f"{path} cannot be converted:", *dict.fromkeys(file.faults)]))
    return _comments(file) + to_yaml(_nested(values))


def _open(path: Path, overrides: Sequence[str], num_gpus: int | None) -> SourceFile:
    """An override changes the recipe, or the file itself if it names one of the tool's keys."""
    given = {str(key): value for key, value in read_recipe_file(path).items()}
    ours = {}
    for text in overrides:
        for key, value in parse_override(text).items():
            if key in KEYS or "." in key:
                ours[key] = value
            else:
                given[key] = value
    if given.get("base_model"):
        tool = "Axolotl"
    elif not given.get("model_name_or_path"):
        raise UserError(
            f"{path} has neither base_model nor model_name_or_path, so it cannot be converted."
        )
    elif LLAMA_FACTORYS & given.keys():
        tool = "LLaMA-Factory"
    else:
        tool = "TRL"
    return SourceFile(path, tool, given, num_gpus, ours)


def _comments(file: SourceFile) -> str:
    lines = [
        f"Converted from {file.path.name}, a file for {file.tool}.",
        *dict.fromkeys(file.remarks),
    ]
    if file.needless:
        lines.append("Not needed here:")
        lines += [f"  {', '.join(keys)}: {why}." for why, keys in file.needless.items()]
    # Only printable characters, so that a value cannot end its comment.
    return "".join(f"# {re.sub(r'[^ -~]', '?', line)}\n" for line in lines)


def _nested(values: Json) -> Json:
    """In the schema's order."""
    nested: Json = {}
    for key in sorted(values, key=lambda key: [*KEYS, key].index(key)):
        section, _, name = key.partition(".")
        if name:
            nested.setdefault(section, {})[name] = values[key]
        else:
            nested[key] = values[key]
    return nested
