"""Converts the LoRA and QLoRA examples in checkouts of Axolotl and LLaMA-Factory, and checks each against its source.

    python benchmarks/conversions.py AXOLOTL LLAMA_FACTORY

It reports on all of them, and on 30 that are drawn at random. In those, each key must be named in the recipe's
comments, or change the recipe.
"""

import json
import random
import re
import sys
from pathlib import Path

import yaml

import safetune
from safetune.recipe.load import load_recipe


def meant(given: dict, checkout: Path) -> dict:
    """By each tool's own documentation, on one GPU."""
    if "base_model" in given:
        rows = given.get("batch_size") or given["micro_batch_size"] * given.get("gradient_accumulation_steps", 1)
        targets = "all-linear" if given.get("lora_target_linear") else given.get("lora_target_modules")
        data = [each["path"] for each in given["datasets"]]
        own = given["base_model"], data, given["lora_r"], given["lora_alpha"], targets
    else:
        defaults = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "learning_rate": 5e-5}
        given = defaults | given  # those of transformers' TrainingArguments
        info = json.loads((checkout / "data/dataset_info.json").read_text())
        entries = [info[name.strip()] for name in given["dataset"].split(",")]
        data = [each.get("hf_hub_url") or str(checkout / "data" / each["file_name"]) for each in entries]
        rows, rank = (
            given["per_device_train_batch_size"] * given["gradient_accumulation_steps"],
            given.get("lora_rank", 8),
        )
        targets = "all-linear" if given.get("lora_target", "all") == "all" else given["lora_target"].split(",")
        own = given["model_name_or_path"], data, rank, given.get("lora_alpha", 2 * rank), targets
    names = "model", "data", "rank", "alpha", "targets", "rate", "batch"
    return dict(zip(names, (*own, float(given["learning_rate"]), rows), strict=True))


def outcome(path: Path, checkout: Path, by_key: bool) -> str:
    given = yaml.safe_load(path.read_text())
    try:
        text = safetune.convert(path)
    except safetune.UserError as error:
        return "refused:" + str(error).splitlines()[1]
    recipe, expected = load_recipe(yaml.safe_load(text)), meant(given, checkout)
    adapter, train = recipe.adapter, recipe.train
    data = [getattr(each, "path", each) for each in recipe.data.train]
    found = recipe.model.path, data, adapter.r, adapter.alpha, adapter.target_pattern or adapter.targets
    for (name, wanted), value in zip(expected.items(), (*found, train.lr, train.global_batch), strict=True):
        if wanted is not None and value != wanted:
            return f"WRONG {name}: {value} for {wanted}"
    if given.pop("load_in_4bit", False) and recipe.model.quantize == "none":  # `adapter: qlora` says so too
        return "WRONG bits"
    given = given if by_key else {}
    unsaid = [
        key for key in given if not re.search(rf"(?m)^#.*\b{key}\b", text) and not _counts(key, given, path, text)
    ]
    return f"UNSAID {unsaid}" if unsaid else "converted"


def _counts(key: str, given: dict, path: Path, text: str) -> bool:
    """Whether it is read: with a value that is not off, some other value gives another result."""
    from safetune.recipe import convert

    value, read = given[key], convert.read_recipe_file
    others = [not value] if isinstance(value, bool) else [None, 3, 8, "other", ["other"]]
    try:
        for other in others:
            convert.read_recipe_file = lambda _, other=other: read(path) | {key: other}
            if safetune.convert(path) != text:
                return True
    except safetune.UserError:
        return True
    finally:
        convert.read_recipe_file = read
    return not value


def main(checkouts: list[Path]) -> None:
    def adapts(path: Path) -> bool:
        given = yaml.safe_load(path.read_text())
        return isinstance(given, dict) and bool(
            {given.get("adapter"), given.get("finetuning_type")} & {"lora", "qlora"}
        )

    files = {path: each for each in checkouts for path in sorted(each.glob("examples/**/*.y*ml")) if adapts(path)}
    drawn = random.Random(0).sample(list(files), 30)
    found = {path: outcome(path, checkout, path in drawn) for path, checkout in files.items()}
    for path in (path for path in files if found[path] != "converted"):
        print(f"{path.relative_to(files[path])}: {found[path]}")
    for name, paths in ("All", found), ("Drawn", drawn):
        print(f"{name}: {sum(found[path] == 'converted' for path in paths)} of {len(paths)} convert.")
    sys.exit(any(result.startswith(("WRONG", "UNSAID")) for result in found.values()))


if __name__ == "__main__":
    main([Path(each).absolute() for each in sys.argv[1:]])
