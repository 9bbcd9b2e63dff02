"""From a recipe file, its `extends` chain and `key=value` overrides to a checked `Recipe`."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import is_jinja
from safetune.recipe.deepspeed_json import read_deepspeed_json, recipe_values
from safetune.recipe.files import find_recipe, map_text, parse_yaml, read_recipe_file
from safetune.recipe.foreign import INSTEAD, OTHER_TOOLS_MODELS
from safetune.recipe.objective import default_rate
from safetune.recipe.schema import Json, Recipe
from safetune.recipe.section import Section
from safetune.recipe.versions import BEFORE_THEY_EXISTED, OLD_DEFAULTS

COMMAND_LINE, MAPPING = "command line", Path("recipe")
INPUT_PATHS = "model.path model.encoder adapter.init_from data.train data.eval data.test data.template zero.config"
INPUT_PATHS += " data.image_folder"


@dataclass(frozen=True)
class Setting:
    value: Any
    file: Path | None  # None for an override

    @property
    def where(self) -> str:
        return str(self.file or COMMAND_LINE)


def recipe_keys(
    section: type[Section] = Recipe, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key that takes a value, in the schema's order."""
    for name, field in section.model_fields.items():
        kinds = get_args(field.annotation) or [field.annotation]
        if not prefix and isinstance(kinds[0], type) and issubclass(kinds[0], Section):
            yield from recipe_keys(kinds[0], f"{name}.")
        else:
            yield prefix + name, field


KEYS = dict(recipe_keys())
SECTIONS = {key.split(".")[0] for key in KEYS if "." in key}


def load_recipe(name: str | Path | Json, overrides: Sequence[str] = ()) -> Recipe:
    """Load a recipe by path or shipped name, or from its values. Its faults raise one `UserError`."""
    if isinstance(name, dict):
        return _resolve(MAPPING, _with_bases(MAPPING, dict(name), []), overrides)
    path = find_recipe(str(name))
    return _resolve(path, _chain(path, []), overrides)


def load_stored_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """A run's own. It may come from anyone, so its values are plain: none reads the environment or another file."""
    values = read_recipe_file(path)
    if "extends" in values:
        raise UserError(f"{path}: a run's recipe has every key resolved, and extends no other.")
    return _resolve(
        path,
        [(path, BEFORE_THEY_EXISTED | OLD_DEFAULTS), (path, map_text(values, as_literal))],
        overrides,
    )


def as_literal(text: str) -> str:
    """Escapes each `${` that is not escaped yet."""
    return re.sub(r"(?<!\\)((?:\\\\)*)\$\{", r"\1\\${", text)


def default_recipe(model: str, overrides: Sequence[str] = (), values: Json | None = None) -> Recipe:
    """Every default, for a plan of a model that has no recipe yet. A plan reads no data."""
    return _resolve(
        Path(COMMAND_LINE),
        [
            (
                None,
                {"model.path": as_literal(model), "data.train": "none"}
                | map_text(values or {}, as_literal),
            )
        ],
        overrides,
    )


def _resolve(
    path: Path, layers: Sequence[tuple[Path | None, Json]], overrides: Sequence[str]
) -> Recipe:
    settings = {"output": Setting(f"runs/{path.stem}", path)}
    faults: list[str] = []
    for file, values in [*layers, *((None, parse_override(text)) for text in overrides)]:
        _apply(settings, values, file, faults)
    values = _interpolate(settings)
    shape = values.get("model.shape")
    if isinstance(shape, dict) and shape.get("of", values.get("model.path")) != values.get(
        "model.path"
    ):
        del values["model.shape"]
    for key in INPUT_PATHS.split():
        if key in values:
            values[key] = _locate(values[key], settings[key].file)
    if isinstance(values.get("output"), str):
        values["output"] = os.path.expanduser(values["output"])
    if values.get("zero.config"):
        _apply_deepspeed_json(values, settings, path)
    try:
        recipe = Recipe.model_validate(_nest(values))
    except ValidationError as error:
        keys = dict.fromkeys(_key_of(fault) for fault in error.errors())
        faults += [
            _explain([each for each in error.errors() if _key_of(each) == key], settings, path)
            for key in keys
        ]
    if any(key in values for _, values in layers for key in OTHER_TOOLS_MODELS):
        faults.append(
            f"This is another tool's file. `safetune convert {path}` makes a recipe of it."
        )
    if faults:
        raise UserError(
            f"There are {len(faults)} mistakes:\n  " + "\n  ".join(faults)
            if faults[1:]
            else faults[0]
        )
    return recipe


def _chain(path: Path, below: list[Path]) -> list[tuple[Path, Json]]:
    """The files that make up a recipe, its furthest base first."""
    if any(path.samefile(other) for other in below):
        raise UserError(
            f"{below[-1]}: extends makes a cycle: {' -> '.join(map(str, [*below, path]))}."
        )
    return _with_bases(path, read_recipe_file(path), [*below, path])


def _with_bases(path: Path, values: Json, below: list[Path]) -> list[tuple[Path, Json]]:
    base = values.pop("extends", None)
    if base is None:
        return [(path, values)]
    if not isinstance(base, str):
        raise UserError(f"{path}: extends takes one file or shipped recipe's name, not {base!r}.")
    return [*_chain(find_recipe(base, path if below else None), below), (path, values)]


def parse_override(override: str) -> Json:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{COMMAND_LINE}: {override!r} is not key=value, such as train.lr=1e-4.")
    key = key.strip()
    if key in KEYS and KEYS[key].annotation in (str, str | None) and text[:1] not in ("'", '"'):
        return {key: None if text == "null" else text}  # output=007 names a folder
    if key == "objective.labels":  # the reader knows by this key that yes and no are names
        return parse_yaml(f"{key}: {text}", COMMAND_LINE)
    return {key: parse_yaml(text, f"{COMMAND_LINE}: {key}")}


def _apply(
    settings: dict[str, Setting], values: Json, file: Path | None, faults: list[str]
) -> None:
    """Lay one file or override over the settings so far. Sections merge; other values are replaced."""
    flat = dict(_flatten(values, "", str(file or COMMAND_LINE), faults))
    if (before := settings.get("model.path")) and flat.get(
        "model.path", before.value
    ) != before.value:
        settings.pop("model.revision", None)  # it was the other model's
    if "train.epochs" in flat:
        settings.pop("train.steps", None)  # or the earlier length would win
    for key, value in flat.items():
        owner, _, entry = key.rpartition(".")
        if key in SECTIONS:
            for gone in [name for name in settings if name.startswith(f"{key}.")]:
                del settings[gone]
        elif key in KEYS:
            settings[key] = Setting(value, file)
        else:  # one entry of a mapping, such as data.columns.prompt
            old = settings[owner].value if owner in settings else None
            if isinstance(old, str):
                raise UserError(
                    f"{file or COMMAND_LINE}: {key} cannot be set, since {owner} is a file. Edit {old}."
                )
            settings[owner] = Setting(
                {**(old if isinstance(old, dict) else {}), entry: value}, file
            )


def _flatten(values: Json, prefix: str, where: str, faults: list[str]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        owner = KEYS.get(key.rpartition(".")[0])
        if key in SECTIONS and isinstance(value, dict):
            yield from _flatten(value, f"{key}.", where, faults)
        elif key in SECTIONS and value is None:
            if Recipe.model_fields[key].default is None:  # else a heading with nothing under it
                yield key, None
        elif key in SECTIONS:
            names = ", ".join(name for name in KEYS if name.startswith(f"{key}."))
            faults.append(f"{where}: {key} is a section, not a value. Its keys are {names}.")
        elif key in KEYS or (owner and "dict[" in str(owner.annotation)):
            yield key, value
        else:
            faults.append(f"{where}: unknown key {key}.{_advice(key)}")


def _advice(key: str) -> str:
    name = key.rpartition(".")[2]
    if name in INSTEAD:
        return f" That is another tool's key; {INSTEAD[name]}."
    siblings = [other for other in KEYS if other.rpartition(".")[0] == key.rpartition(".")[0]]
    elsewhere = [other for other in KEYS if other.rpartition(".")[2] == name]
    if elsewhere:
        return f" Did you mean {' or '.join(elsewhere)}?"
    return did_you_mean(key, [*siblings, *SECTIONS, "extends"]) or did_you_mean(key, KEYS)


def _nest(flat: Json) -> Json:
    nested: Json = {"model": {}, "data": {}}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _interpolate(settings: dict[str, Setting]) -> Json:
    defaults = {key: field.default for key, field in KEYS.items() if not field.is_required()}
    values = {key: setting.value for key, setting in settings.items()}
    defaults["train.lr"] = default_rate(values.get("objective.kind"), values.get("adapter.method"))
    try:
        config = OmegaConf.create(_nest(defaults | values))
        for key, value in values.items():
            if "${" in str(value):
                found = OmegaConf.select(config, key)
                values[key] = OmegaConf.to_object(found) if OmegaConf.is_config(found) else found
    except OmegaConfBaseException as error:
        key = next((key for key in settings if str(error.full_key).startswith(key)), "output")
        cause = str(error).splitlines()[0]
        raise UserError(
            f"{settings[key].where}: {key}: {cause}. Write \\${{ for a plain ${{."
        ) from None
    return {key: value for key, value in values.items() if value != "???"}


def _locate(value: object, file: Path | None) -> Any:
    """Make input paths absolute: from the working folder, else from beside their recipe."""
    if isinstance(value, list):
        return [_locate(item, file) for item in value]
    if isinstance(value, dict) and "path" in value:
        return {**value, "path": _locate(value["path"], file)}
    if not isinstance(value, str) or value in ("", "auto", "none", "chat") or is_jinja(value):
        return value
    for folder in [Path.cwd(), *([file.parent.absolute()] if file else [])]:
        path = folder / Path(value).expanduser()
        if path.exists() or glob.glob(str(path), recursive=True):
            return str(path)
    return value


def _apply_deepspeed_json(values: Json, settings: dict[str, Setting], path: Path) -> None:
    """The JSON beats what is inherited. Against the recipe itself or an override, it is a clash."""
    if isinstance(values["zero.config"], str):
        values["zero.config"] = read_deepspeed_json(values["zero.config"])
    if not isinstance(config := values["zero.config"], dict):
        return  # the schema will refuse it
    own = {key for key, setting in settings.items() if setting.file in (None, path)}
    if settings["zero.config"].file is None:  # given on the command line, it beats the recipe too
        own = {key for key in own if settings[key].file is None}
    for key, (name, value) in recipe_values(config).items():
        if key in own and values[key] not in (value, "auto"):
            raise UserError(
                f"{settings[key].where}: {key} is {values[key]}, but {name} in zero.config makes it {value}. "
                'Remove one, or write "auto" in the JSON.'
            )
        values[key], settings[key] = value, Setting(value, Path(f"zero.config ({name})"))
    # A resolved recipe spells out every default, so in a file a default is no choice.
    chosen = {
        key for key in own if settings[key].file is None or values.get(key) != KEYS[key].default
    }
    if (
        "train.global_batch" in chosen
        and config.get("gradient_accumulation_steps", "auto") != "auto"
    ):
        config["train_batch_size"] = values[
            "train.global_batch"
        ]  # checked once the ranks are known
    if "scheduler" in config and "train.schedule" in chosen:
        raise UserError(
            f"{settings['train.schedule'].where}: train.schedule clashes with zero.config's scheduler."
        )
    if "scheduler" in config:
        values.pop("train.schedule", None)


def _key_of(fault: ErrorDetails) -> str:
    names = [str(part) for part in fault["loc"]]
    return ".".join(names[: 2 if names and names[0] in SECTIONS else 1])


def _explain(faults: list[ErrorDetails], settings: dict[str, Setting], path: Path) -> str:
    """Those of one key. A union reports once for each of its members; the deepest report is the one that was meant."""
    fault = max(faults, key=lambda fault: (fault["type"] == "extra_forbidden", len(fault["loc"])))
    names, key = [str(part) for part in fault["loc"]], _key_of(fault)
    where = settings[key].where if key in settings else str(path)
    if fault["type"] == "missing":
        return f"{where}: {key} {'is required' if len(names) <= 2 else f'needs {names[-1]}'}."
    if fault["type"] == "extra_forbidden":
        return f"{where}: {key} has the unknown key {names[-1]}."
    if fault["type"] == "value_error":
        return f"{where}: {key}{': ' if key else ''}{fault['ctx']['error']}."
    wanted = [
        other["msg"].removeprefix("Input ") for other in faults if len(other["loc"]) == len(names)
    ]
    choices = str(fault.get("ctx", {}).get("expected", "")).split("'")[1::2]
    hint = did_you_mean(str(fault["input"]), choices)
    return f"{where}: {key} {', or '.join(dict.fromkeys(wanted))}, but is {fault['input']!r}.{hint}"
