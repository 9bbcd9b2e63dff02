"""From another tool's YAML file to a recipe with the same meaning."""

import re
from collections.abc import Sequence
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.convert.axolotl import from_axolotl
from safetune.recipe.convert.conversion import SourceFile
from safetune.recipe.convert.llama_factory import from_llama_factory
from safetune.recipe.convert.trl import from_trl
from safetune.recipe.files import map_text, read_recipe_file, to_yaml
from safetune.recipe.load import KEYS, as_literal, load_recipe, parse_override
from safetune.recipe.schema import Json

LLAMA_FACTORYS = {"finetuning_type", "stage", "template", "dataset", "cutoff_len", "lora_rank", "lora_target"}


def convert_file(path: Path, overrides: Sequence[str], num_gpus: int | None) -> str:
    given = read_recipe_file(path)
    if "base_model" in given:
        tool, convert = "Axolotl", from_axolotl
    elif "model_name_or_path" in given:
        tool, convert = ("LLaMA-Factory", from_llama_factory) if LLAMA_FACTORYS & given.keys() else ("TRL", from_trl)
    else:
        raise UserError(
            f"{path} has neither base_model nor model_name_or_path, so it is no file that can be converted."
        )
    conversion = SourceFile(
        path, given, num_gpus, {key: value for text in overrides for key, value in parse_override(text).items()}
    )
    try:
        convert(conversion)
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise UserError(f"{path}: {conversion.last} has a value that {tool} would not take ({error}).") from None
    conversion.account_for_the_rest()
    values = conversion.recipe | conversion.overrides
    if not conversion.faults:
        try:
            load_recipe(map_text(values, as_literal))
        except UserError as error:
            conversion.faults.append(str(error).replace("recipe: ", ""))
    if conversion.faults:
        lines = [f"{path} cannot be converted:", *(f"  {fault}" for fault in conversion.faults)]
        raise UserError("\n".join([*lines, *_notes(conversion)]))
    lines = [f"Converted from {path.name}, a file for {tool}.", *conversion.remarks, *_notes(conversion)]
    comments = "".join(
        f"# {re.sub(r'[^ -~]', '?', line)}\n" for line in lines
    )  # so that a value cannot end its comment
    return comments + to_yaml(_nested(values))


def _notes(conversion: SourceFile) -> list[str]:
    lines = []
    for heading, notes in ("Not carried over:", conversion.lost), ("Not needed here:", conversion.needless):
        lines += [heading, *(f"  {', '.join(keys)}: {why}." for why, keys in notes.items())] if notes else []
    return lines


def _nested(values: Json) -> Json:
    nested: Json = {}
    for key in sorted(values, key=lambda key: [*KEYS, key].index(key)):
        section, _, name = key.partition(".")
        (nested.setdefault(section, {}) if name else nested)[name or key] = values[key]
    return nested
