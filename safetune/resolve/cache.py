"""The cache of what a start works out before it loads: the proof's verdict, and the plan.

An entry is a small JSON file, named by a digest of all that its value depends on. So none is ever
stale. One that is damaged, or cannot be written, only costs the time to work its value out again.
This file imports no torch, so that a plan from the cache is printed at once.
"""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetune.data.private import private_folder
from safetune.disk import cache_folder
from safetune.recipe.schema import Json, ModelSection, Recipe
from safetune.resolve.second_model import reward_model_recipe
from safetune.resolve.teacher_recipe import naming_the_teacher, teacher_recipe
from safetune.run import DATA_KEYS, paths_in

VERSION = 1  # of an entry's layout
PACKAGE = Path(__file__).parents[1]
# Neither a verdict nor a plan depends on these. Any other key counts, so a new one is safe.
IRRELEVANT_KEYS = (
    "output",
    "trackers",
    "callbacks",
    "push_to_hub",
    "push_to_hub_public",
    "data.shuffle",
    "train.lr",
    "train.schedule",
    "train.min_lr_ratio",
    "train.decay_ratio",
    "train.decay_steps",
    "train.decay_shape",
    "train.warmup_steps",
    "train.warmup_ratio",
    "train.seed",
    "train.save_every",
    "train.keep_checkpoints",
    "train.timeout",
)
KEYS_THAT_MAY_NAME_FILES = "adapter.init_from", "data.template", "zero.config"


def cached(recipe: Recipe, inputs: Json, work_out: Callable[[], Any]) -> Any:
    """Return the JSON that `work_out` gives, or gave before for the same recipe and `inputs`.

    `inputs` is all that it depends on besides the recipe, the files that it names, and the code.
    """
    key = _key_of(recipe, inputs)
    if key is None:
        return work_out()
    value = read_entry(key)
    if value is None:
        value = work_out()
        write_entry(key, value)
    return value


def _key_of(recipe: Recipe, inputs: Json) -> Json | None:
    """Return the key of a result for this recipe, or None if changes to it could go unnoticed."""
    if recipe.model.trust_remote_code:  # that code may come from anywhere
        return None
    files = _model_files(recipe.model)
    for key in KEYS_THAT_MAY_NAME_FILES:
        path = recipe.value(key)
        if isinstance(path, str):
            files += [Path(path), *Path(path).glob("*")]

    for key in DATA_KEYS:  # a plan may count the images in them
        for path in paths_in(recipe.value(key)):
            if "*" in path or Path(path).expanduser().is_dir():
                return None
            files.append(Path(path).expanduser())
    return {
        "code": code_version(),
        "recipe": relevant_values(recipe),
        "files": [_version_of(path) for path in sorted(files)],
        "inputs": inputs,
    }


def relevant_values(recipe: Recipe) -> Json:
    """Return the keys that can matter. A given default does, since the planner leaves it alone."""
    values = recipe.given_values()
    for key in IRRELEVANT_KEYS:
        section, _, name = key.rpartition(".")
        if section:
            values.setdefault(section, {}).pop(name, None)
        else:
            values.pop(name, None)
    return values


def code_version() -> list[object]:
    """Return a digest of our source, and the versions of Python and of all installed packages."""
    source = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        source.update(path.read_bytes())
    # These names hold the versions. Reading each package's metadata would take a second.
    packages = []
    for folder in sys.path:
        packages += sorted(path.name for path in Path(folder).glob("*-*.*-info"))
    return [source.hexdigest(), sys.version, packages]


def second_model_files(recipe: Recipe) -> list[object]:
    """Return the versions of the files that a plan reads of a teacher or a reward model."""
    if recipe.objective.reward_model:
        return _versions_of_model(reward_model_recipe(recipe))
    if not recipe.objective.loads_teacher:
        return []
    with naming_the_teacher():
        return _versions_of_model(teacher_recipe(recipe))


def _versions_of_model(second: Recipe) -> list[object]:
    files = _model_files(second.model)
    if second.adapter.init_from:
        files += Path(second.adapter.init_from).glob("*")
    return [second.model.model_dump(), *map(_version_of, sorted(files))]


def read_entry(key: Json) -> Any:
    """Return the value that is stored under this key, or None if there is none that is whole."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        entry = json.loads(_path_of(key).read_bytes())
        if entry["checksum"] == _digest([key, entry["value"]]):
            return entry["value"]
    return None


def write_entry(key: Json, value: object) -> None:
    """Store a JSON value under this key, if the cache can be written."""
    entry = {"checksum": _digest([key, value]), "value": value}
    with suppress(OSError):
        path = _path_of(key)
        # Each writer has a draft of its own, which only its owner can read.
        descriptor, draft = tempfile.mkstemp(prefix=".", dir=path.parent)
        try:
            with open(descriptor, "w") as file:
                json.dump(entry, file)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _path_of(key: Json) -> Path:
    """Raises `OSError` if the folder is another user's, whose entries are not to be trusted."""
    return private_folder(cache_folder("plans")) / f"v{VERSION}-{_digest(key)}.json"


def _digest(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _model_files(model: ModelSection) -> list[Path]:
    """Return the model's configs, tokenizer and templates. Its weights make no difference."""
    from safetune.model.hub import SMALL_FILES, model_folder  # slow to import

    folders = []
    if not model.shape:
        folders.append(model_folder(model))
    if model.encoder:
        folders.append(model_folder(ModelSection(path=model.encoder)))
    files: list[Path] = []
    for folder in folders:
        for pattern in (*SMALL_FILES, "*/*.jinja"):
            files += folder.glob(pattern)
    return files


def _version_of(path: Path) -> list[object] | None:
    """Return what changes whenever a file does, or None if there is no such file."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
