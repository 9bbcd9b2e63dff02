"""The user's own functions and objects, as a recipe names them.

A reference is `FILE.py:name`, or `python:NAME` for an object that a program gave from memory.
Loading a file runs it. A stored run's recipe may come from anyone, so a verb that would load one of
its references asks `api/consent.py` first.
"""

import base64
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from safetune.errors import UserError, did_you_mean, first_line

# The keys whose values may be references, alone or in a list.
CODE_KEYS = ("objective.rewards", "callbacks", "train.best_by")
FROM_MEMORY = "python:"

# By reference. In a rank that a launcher started, they arrive packed, and are unpacked on demand.
_given_objects: dict[str, object] = {}
_packed_objects: dict[str, str] = {}


def split_reference(text: str) -> tuple[str, str] | None:
    """Return the file and the name in `FILE.py:name`, or None if the text has another form."""
    file, _, name = text.rpartition(":")
    if file.endswith(".py") and name.isidentifier():
        return file, name
    return None


def is_reference(text: str) -> bool:
    """Return whether a key's value names the user's code, in a file or in memory."""
    return text.startswith(FROM_MEMORY) or split_reference(text) is not None


def references_of(value: object) -> list[str]:
    """Return the references in the value of one of `CODE_KEYS`."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and is_reference(item)]


def without_folder(text: str) -> str:
    """Return `FILE.py:name` with only the file's own name. Any other text stays as it is."""
    parts = split_reference(text)
    if parts is None:
        return text
    file, name = parts
    return f"{Path(file).name}:{name}"


def load_user_object(reference: str, key: str) -> Any:
    """Return what a reference names, or raise `UserError`. `key` is the recipe's, for messages."""
    if reference.startswith(FROM_MEMORY):
        return _object_from_memory(reference, key)
    parts = split_reference(reference)
    if parts is None:
        raise UserError(f"{key}: {reference} is not of the form FILE.py:name.")
    file, name = parts
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"{key}: there is no file {file}.")
    try:
        module = _run_file(path)
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: {file} cannot be loaded: {describe_failure(error)}.") from None
    if not hasattr(module, name):
        raise UserError(f"{key}: {file} defines no {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def describe_failure(error: BaseException) -> str:
    """Return an error from the user's code in one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    package = str(Path(__file__).parents[1])
    theirs = [frame for frame in frames if not frame.filename.startswith((package, "<frozen"))]
    if not theirs:
        return first_line(error)
    return f"{first_line(error)} ({Path(theirs[-1].filename).name} line {theirs[-1].lineno})"


def name_objects(values: Iterable[object]) -> list[str]:
    """Return a reference for each of a key's values. Texts stay as they are.

    The same objects in the same order get the same names, so that a program can resume its run.
    """
    references: list[str] = []
    for value in values:
        if isinstance(value, str):
            references.append(value)
            continue
        reference = FROM_MEMORY + _name_of(value)
        if reference in references:
            reference += f"_{len(references) + 1}"
        _given_objects[reference] = value
        references.append(reference)
    return references


def pack_objects(references: Iterable[str]) -> dict[str, str]:
    """Return those of the objects that are in this process's memory, as text for its children.

    The text goes only to them, and never into a run's folder or a cache.
    """
    packed = {}
    for reference in references:
        if reference not in _given_objects:
            continue
        try:
            content = cloudpickle.dumps(_given_objects[reference])
        except Exception as error:  # an object's own `__reduce__` may raise anything
            raise UserError(
                f"{reference} cannot be sent to the ranks ({first_line(error)}). "
                "Define it in a file, and name it as FILE.py:name."
            ) from None
        # It may import modules that only this program's path leads to.
        packed[reference] = base64.b64encode(cloudpickle.dumps((sys.path, content))).decode()
    return packed


def receive_objects(packed: Mapping[str, str]) -> None:
    """Keep what the launcher's `pack_objects` gave, for `load_user_object`."""
    _packed_objects.update(packed)


def _object_from_memory(reference: str, key: str) -> object:
    if reference in _packed_objects:
        paths, content = cloudpickle.loads(base64.b64decode(_packed_objects.pop(reference)))
        sys.path += [path for path in paths if path not in sys.path]
        _given_objects[reference] = cloudpickle.loads(content)
    if reference not in _given_objects:
        raise UserError(
            f"{key}: {reference} was an object in a Python program. Give it again from Python, "
            "on one node or under a launcher, or name it as FILE.py:name."
        )
    return _given_objects[reference]


def _name_of(value: object) -> str:
    while isinstance(value, partial):
        value = value.func
    return getattr(value, "__name__", type(value).__name__).strip("<>")


@cache
def _run_file(path: Path) -> ModuleType:
    """Run a file once, as a module that may import its neighbours."""
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"  # it must not replace a library's module
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # dataclasses look their module up there
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
