"""Whether the code that a stored run names may run: its model's, or a file such as a reward's.

A run's folder may come from anyone, so what its recipe says is no consent.
"""

import filecmp
from pathlib import Path

from safetune.api.arguments import Overrides, as_texts
from safetune.disk import read_json
from safetune.errors import UserError
from safetune.recipe.load import parse_override
from safetune.recipe.schema import Recipe
from safetune.recipe.user_code import FROM_MEMORY, references_of
from safetune.resolve.teacher_recipe import teacher_recipe

# The classes that safetune loads. Code that `auto_map` names for any other is never imported.
LOADERS = (
    "AutoConfig",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoTokenizer",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoProcessor",
    "AutoImageProcessor",
)
REMEDY = "Read it, then pass --trust-remote-code."


def with_consent(recipe: Recipe, saved: Path, given: bool) -> Recipe:
    """Return the recipe of a run whose weights are in `saved`, with the trust that the user gives.

    Code may run if consent is `given`, or if this user has run the very same code before.
    """
    model = recipe.model
    if given:
        return recipe.changed({"model.trust_remote_code": True})
    named_code = model.named_code()
    if named_code:
        raise UserError(f"This run's recipe names code to fetch and run: {named_code}. {REMEDY}")
    if not model.trust_remote_code:
        return recipe

    from safetune.model.base import encoder_section
    from safetune.model.hub import model_folder

    folders = {saved, model_folder(model), model_folder(encoder_section(model))}
    if recipe.objective.loads_teacher:  # it would be loaded with the same trust
        untrusted = recipe.changed({"model.trust_remote_code": False})
        folders.add(model_folder(teacher_recipe(untrusted).model))
    files = []
    for folder in folders:
        files += _python_files_in(folder)
    for file in files:
        if not _ran_before(file):
            raise UserError(
                f"This run's model comes with code that you have not run before: {file}. {REMEDY}"
            )
    return recipe.changed({"model.trust_remote_code": bool(files)})


def refuse_code_of_run(recipe: Recipe, key: str, overrides: Overrides, given: bool) -> None:
    """Refuse the user code that a stored recipe has for `key`, unless consent is `given`.

    A value that the user has named in the `overrides` needs no other consent.
    """
    if any(key in parse_override(text) for text in as_texts(overrides)):
        return
    for reference in references_of(recipe.value(key)):
        if reference.startswith(FROM_MEMORY):
            raise UserError(
                f"This run's {key} has {reference}, an object of the program that trained it. "
                f"Give {key} again, as an override."
            )
        if not given:
            raise UserError(f"This run's {key} names code to run: {reference}. {REMEDY}")


def refuse_server_of_run(recipe: Recipe, overrides: Overrides) -> None:
    """Refuse to send rows to a teacher's address that only a stored recipe names."""
    objective = recipe.objective
    is_given = any("objective.teacher" in parse_override(text) for text in as_texts(overrides))
    if objective.teacher and not objective.loads_teacher and not is_given:
        raise UserError(
            f"This run's teacher is the server at {objective.teacher}, which would be sent the "
            "rows. Give objective.teacher again, as an override."
        )


def _python_files_in(folder: Path) -> list[Path]:
    """Return the files that transformers would import for what this folder holds."""
    from transformers.dynamic_module_utils import get_relative_import_files

    from safetune.export.file_lists import CONFIGS_THAT_NAME_CODE

    files = []
    for name in CONFIGS_THAT_NAME_CODE:
        for class_name in _classes_named_in(folder / name):
            module = class_name.rpartition(".")[0]
            file = folder / f"{module}.py"
            is_in_another_repository = "--" in class_name
            if is_in_another_repository or not file.is_file():
                raise UserError(
                    f"This run's model names code that lies elsewhere: {class_name}. {REMEDY}"
                )
            files.append(file)
            files += map(Path, get_relative_import_files(file))
    return files


def _classes_named_in(config: Path) -> list[str]:
    """Return the classes in a config's `auto_map`, each as "module.Class"."""
    auto_map = read_json(config).get("auto_map") or {}
    if isinstance(auto_map, dict):
        entries = [auto_map.get(loader) for loader in LOADERS]
    else:  # a tokenizer's older form
        entries = [auto_map]

    names = []
    for entry in entries:
        if isinstance(entry, list):  # a slow tokenizer and a fast one
            names += entry
        else:
            names.append(entry)
    return [name for name in names if name]


def _ran_before(file: Path) -> bool:
    """transformers copies a file into its cache to import it, and only once it is trusted."""
    from transformers.utils import HF_MODULES_CACHE

    copies = Path(HF_MODULES_CACHE).rglob(file.name)
    return any(filecmp.cmp(file, copy, shallow=False) for copy in copies)
