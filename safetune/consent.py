"""A run's folder may come from anyone, so its word is no consent to run the code that comes with a model."""

import filecmp
from pathlib import Path

from safetune.disk import read_json
from safetune.errors import UserError
from safetune.recipe.schema import Recipe

LOADERS: tuple[str, ...] = (
    "AutoConfig",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoTokenizer",
)
LOADERS += (
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoProcessor",
    "AutoImageProcessor",
)
CURE = "Read it, then pass --trust-remote-code."


def with_consent(recipe: Recipe, saved: Path, given: bool) -> Recipe:
    """The recipe of a run whose weights are in `saved`. Code runs if `given`, or if this user has run it before."""
    model = recipe.model
    if given:
        return recipe.changed({"model.trust_remote_code": True})
    for key, value in {"attn_implementation": model.attn_implementation, **model.config}.items():
        if key == "auto_map" or ("implementation" in key and "/" in str(value)):
            raise UserError(
                f"This run's recipe names code to fetch and run: {key} is {value}. {CURE}"
            )
    if not model.trust_remote_code:
        return recipe
    from safetune.model.base import encoder_section
    from safetune.model.hub import model_folder

    folders = {saved, model_folder(model), model_folder(encoder_section(model))}
    files = [file for folder in folders for file in _code_in(folder)]
    if new := [file for file in files if not _ran_before(file)]:
        raise UserError(
            f"This run's model comes with code that you have not run before: {new[0]}. {CURE}"
        )
    return recipe.changed({"model.trust_remote_code": bool(files)})


def _code_in(folder: Path) -> list[Path]:
    """The files that transformers would import for this folder's config, model, tokenizer and processor."""
    from transformers.dynamic_module_utils import get_relative_import_files

    files = []
    for name in (
        "config.json",
        "tokenizer_config.json",
        "processor_config.json",
        "preprocessor_config.json",
    ):
        classes = read_json(folder / name).get("auto_map") or {}
        named = (
            [classes.get(loader) for loader in LOADERS] if isinstance(classes, dict) else [classes]
        )
        for reference in [
            each for item in named for each in (item if isinstance(item, list) else [item]) if each
        ]:
            file = folder / f"{reference.rpartition('.')[0]}.py"
            if "--" in reference or not file.is_file():
                raise UserError(
                    f"This run's model names code that lies elsewhere: {reference}. {CURE}"
                )
            files += [file, *map(Path, get_relative_import_files(file))]
    return files


def _ran_before(file: Path) -> bool:
    """transformers copies each file into its cache before it imports it, and only once it is trusted."""
    from transformers.utils import HF_MODULES_CACHE

    return any(
        filecmp.cmp(file, copy, shallow=False) for copy in Path(HF_MODULES_CACHE).rglob(file.name)
    )
