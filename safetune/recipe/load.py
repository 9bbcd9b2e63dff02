"""From a recipe file, its `extends` chain and `key=value` overrides to a checked `Recipe`.

The files and the overrides are layers, which are applied in order to one flat table of dotted
keys. Then `${...}` is interpolated, input paths are made absolute, a DeepSpeed JSON is merged in,
and the schema checks the result.
"""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from safetune.errors import UserError
from safetune.recipe.data import is_jinja
from safetune.recipe.deepspeed_json import read_deepspeed_json, recipe_values
from safetune.recipe.files import find_recipe, map_text, parse_yaml, read_recipe_file
from safetune.recipe.foreign import OTHER_TOOLS_MODELS
from safetune.recipe.keys import COMMAND_LINE, KEYS, SECTIONS, Setting, nest
from safetune.recipe.mistakes import advice_for_unknown, explain, report
from safetune.recipe.objective import DIVERGENCE_KEYS, TEACHER_KEYS, default_rate, traits_of
from safetune.recipe.rewards import MODEL, PATTERN
from safetune.recipe.schema import TEACHER_LAYOUT_KEYS, Json, Recipe
from safetune.recipe.user_code import CODE_KEYS, split_reference
from safetune.recipe.versions import BEFORE_THEY_EXISTED, OLD_DEFAULTS

# Stands for the file of a recipe that a program gives as a dict.
IN_MEMORY = Path("recipe")
INPUT_PATH_KEYS = (
    "model.path",
    "model.encoder",
    "adapter.init_from",
    "objective.teacher",
    "data.train",
    "data.eval",
    "data.test",
    "data.template",
    "data.image_folder",
    "zero.config",
)
# The keys that hold a copy of a config, each with the key that names its model.
SHAPE_KEYS = {"model.shape": "model.path", "objective.teacher_shape": "objective.teacher"}
# Values of the input path keys that are keywords, even where a file has the same name.
NOT_PATHS = ("", "auto", "none", "chat")
# OmegaConf's mark for a value that must still be given.
MISSING = "???"


@dataclass(frozen=True)
class Layer:
    """The values of one recipe file, or of one override, for which `file` is None."""

    file: Path | None
    values: Json

    @property
    def where(self) -> str:
        """The place to name in a message about these values."""
        return str(self.file or COMMAND_LINE)


def load_recipe(name: str | Path | Json, overrides: Sequence[str] = ()) -> Recipe:
    """Load a recipe from a path, a shipped recipe's name or a dict, and apply `key=value` texts.

    All of its mistakes are reported together, in one `UserError`.
    """
    if isinstance(name, dict):
        return _resolve(IN_MEMORY, _with_bases(IN_MEMORY, dict(name), []), overrides)
    path = find_recipe(str(name))
    return _resolve(path, _read_layers(path, []), overrides)


def load_stored_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Load the recipe.yaml in a run's folder.

    A run may come from anyone, so its values are taken literally: none can read the environment or
    another recipe.
    """
    values = read_recipe_file(path)
    if "extends" in values:
        raise UserError(f"{path}: a run's recipe has every key resolved, and extends no other.")
    layers = [
        Layer(path, BEFORE_THEY_EXISTED | OLD_DEFAULTS),
        Layer(path, map_text(values, as_literal)),
    ]
    return _resolve(path, layers, overrides)


def default_recipe(model: str, overrides: Sequence[str] = (), values: Json | None = None) -> Recipe:
    """Return a recipe for `model` with no data, and with defaults for all but the dotted `values`.

    It serves to plan a model that has no recipe yet, or to load an adapter that has no run.
    """
    given = {"model.path": model, "data.train": "none"} | (values or {})
    return _resolve(Path(COMMAND_LINE), [Layer(None, map_text(given, as_literal))], overrides)


def as_literal(text: str) -> str:
    """Escape each `${` that is not escaped yet, so that it is not interpolated."""
    return re.sub(r"(?<!\\)((?:\\\\)*)\$\{", r"\1\\${", text)


def parse_override(override: str) -> Json:
    """Turn `train.lr=1e-4` into `{"train.lr": 0.0001}`. The value is read as YAML."""
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{COMMAND_LINE}: {override!r} is not key=value, such as train.lr=1e-4.")
    key = key.strip()
    takes_text = key in KEYS and KEYS[key].annotation in (str, str | None)
    if takes_text and text == "null":
        return {key: None}
    if takes_text and not text.startswith(("'", '"')):
        return {key: text}  # so that output=007 names a folder
    if key == "objective.labels":
        # The YAML loader must see this key, to read `yes` and `no` as names.
        return parse_yaml(f"{key}: {text}", COMMAND_LINE)
    return {key: parse_yaml(text, f"{COMMAND_LINE}: {key}")}


def _read_layers(path: Path, extenders: list[Path]) -> list[Layer]:
    """Return a recipe file and its bases, the furthest base first.

    `extenders` are the files whose `extends` led here.
    """
    if any(path.samefile(extender) for extender in extenders):
        cycle = " -> ".join(str(file) for file in [*extenders, path])
        raise UserError(f"{extenders[-1]}: extends makes a cycle: {cycle}.")
    return _with_bases(path, read_recipe_file(path), [*extenders, path])


def _with_bases(path: Path, values: Json, extenders: list[Path]) -> list[Layer]:
    base = values.pop("extends", None)
    if base is None:
        return [Layer(path, values)]
    if not isinstance(base, str):
        raise UserError(f"{path}: extends takes one file or shipped recipe's name, not {base!r}.")
    extender = path if extenders else None  # a dict has no folder to look in
    base_path = find_recipe(base, extender)
    return [*_read_layers(base_path, extenders), Layer(path, values)]


def _resolve(path: Path, layers: Sequence[Layer], overrides: Sequence[str]) -> Recipe:
    """Apply the layers and then the overrides, and return the recipe or raise all its mistakes."""
    settings = {"output": Setting(f"runs/{path.stem}", path)}
    mistakes: list[str] = []
    override_layers = [Layer(None, parse_override(text)) for text in overrides]
    for layer in [*layers, *override_layers]:
        _apply_layer(settings, layer, mistakes)

    values = _interpolate(settings)
    values = {key: value for key, value in values.items() if str(value) != MISSING}
    _drop_shape_of_other_model(values)
    for key in INPUT_PATH_KEYS:
        if key in values:
            values[key] = _locate(values[key], settings[key].file)
    for key in CODE_KEYS:
        if key in values:
            values[key] = _locate_code(values[key], settings[key].file)
    for key in "output", "objective.sampler_folder":
        if isinstance(values.get(key), str):
            values[key] = os.path.expanduser(values[key])
    if values.get("zero.config"):
        _apply_deepspeed_json(values, settings, path)

    try:
        # With these sections present, a message can name the required key that is missing.
        recipe = Recipe.model_validate({"model": {}, "data": {}} | nest(values))
    except ValidationError as error:
        mistakes += explain(error, settings, path)
    if any(layer.values.keys() & OTHER_TOOLS_MODELS for layer in layers):
        mistakes.append(
            f"This is another tool's file. `safetune convert {path}` makes a recipe of it."
        )
    if mistakes:
        raise report(mistakes)
    return recipe


def _apply_layer(settings: dict[str, Setting], layer: Layer, mistakes: list[str]) -> None:
    """Lay one file or override over the settings so far. Sections merge, and values replace."""
    flat = dict(_flatten(layer.values, "", layer.where, mistakes))
    both_name_a_model = "model.path" in settings and "model.path" in flat
    if both_name_a_model and flat["model.path"] != settings["model.path"].value:
        settings.pop("model.revision", None)  # it was a revision of the other model
    if "objective.teacher" in settings and "objective.teacher" in flat:
        _drop_keys_of_old_teacher(settings, flat["objective.teacher"])
    if "train.epochs" in flat:
        settings.pop("train.steps", None)  # or else the inherited length would win

    for key, value in flat.items():
        if key in SECTIONS:  # an optional section that is set to null
            for name in list(settings):
                if name.startswith(f"{key}."):
                    del settings[name]
        elif key in KEYS:
            settings[key] = Setting(value, layer.file)
        else:
            _set_mapping_entry(settings, key, value, layer)


def _drop_keys_of_old_teacher(settings: dict[str, Setting], new_teacher: object) -> None:
    """Another teacher has other revisions. With none, all keys of distillation lose their sense."""
    if new_teacher != settings["objective.teacher"].value:
        settings.pop("objective.teacher_revision", None)
    if new_teacher is None:
        names = (*TEACHER_KEYS, *DIVERGENCE_KEYS, "disable_dropout")
        for key in (*(f"objective.{name}" for name in names), *TEACHER_LAYOUT_KEYS):
            settings.pop(key, None)


def _set_mapping_entry(settings: dict[str, Setting], key: str, value: object, layer: Layer) -> None:
    """Set one entry of a key that holds a mapping, such as `data.columns.prompt`."""
    mapping_key, _, entry = key.rpartition(".")
    mapping = {}
    if mapping_key in settings:
        inherited = settings[mapping_key].value
        if isinstance(inherited, str):
            raise UserError(
                f"{layer.where}: {key} cannot be set, since {mapping_key} is a file. "
                f"Edit {inherited}."
            )
        if isinstance(inherited, dict):
            mapping = inherited
    settings[mapping_key] = Setting({**mapping, entry: value}, layer.file)


def _flatten(
    values: Json, prefix: str, where: str, mistakes: list[str]
) -> Iterator[tuple[str, Any]]:
    """Yield dotted keys and their values. Unknown keys are added to `mistakes` instead."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in KEYS or _is_mapping_entry(key):
            yield key, value
        elif key not in SECTIONS:
            mistakes.append(f"{where}: unknown key {key}.{advice_for_unknown(key)}")
        elif isinstance(value, dict):
            yield from _flatten(value, f"{key}.", where, mistakes)
        elif value is None:
            # Null removes an optional section. For any other, it is a heading with no keys.
            if Recipe.model_fields[key].default is None:
                yield key, None
        else:
            names = ", ".join(other for other in KEYS if other.startswith(f"{key}."))
            mistakes.append(f"{where}: {key} is a section, not a value. Its keys are {names}.")


def _is_mapping_entry(key: str) -> bool:
    parent = key.rpartition(".")[0]
    return parent in KEYS and "dict[" in str(KEYS[parent].annotation)


def _interpolate(settings: dict[str, Setting]) -> Json:
    """Return the values by dotted key, with each `${...}` resolved. One may refer to a default."""
    values = {key: setting.value for key, setting in settings.items()}
    referring_keys = [key for key, value in values.items() if "${" in str(value)]
    if not referring_keys:
        return values  # OmegaConf would take most of the time that a recipe needs to load

    defaults = {key: field.default for key, field in KEYS.items() if not field.is_required()}
    defaults["train.lr"] = default_rate(values.get("objective.kind"), values.get("adapter.method"))
    defaults |= {
        f"objective.{name}": value
        for name, value in traits_of(values.get("objective.kind")).defaults.items()
    }
    try:
        config = OmegaConf.create(nest(defaults | values))
        for key in referring_keys:
            resolved = OmegaConf.select(config, key)
            if OmegaConf.is_config(resolved):
                resolved = OmegaConf.to_object(resolved)
            values[key] = resolved
    except OmegaConfBaseException as error:
        key = next((key for key in settings if str(error.full_key).startswith(key)), "output")
        cause = str(error).splitlines()[0]
        raise UserError(
            f"{settings[key].where}: {key}: {cause}. Write \\${{ for a plain ${{."
        ) from None
    return values


def _drop_shape_of_other_model(values: Json) -> None:
    """An inherited shape no longer applies once its key names another model."""
    for shape_key, path_key in SHAPE_KEYS.items():
        shape = values.get(shape_key)
        if isinstance(shape, dict) and "of" in shape and shape["of"] != values.get(path_key):
            del values[shape_key]


def _locate(value: object, recipe_file: Path | None) -> Any:
    """Make the input paths in a value absolute. Anything that is not found stays as it is.

    A path is looked for from the working folder, and then from beside the recipe that names it.
    """
    if isinstance(value, list):
        return [_locate(item, recipe_file) for item in value]
    if isinstance(value, dict) and "path" in value:
        return {**value, "path": _locate(value["path"], recipe_file)}
    if not isinstance(value, str) or value in NOT_PATHS or is_jinja(value):
        return value

    folders = [Path.cwd()]
    if recipe_file is not None:
        folders.append(recipe_file.parent.absolute())
    for folder in folders:
        path = folder / Path(value).expanduser()
        if path.exists() or glob.glob(str(path), recursive=True):
            return str(path)
    return value


def _locate_code(value: object, recipe_file: Path | None) -> Any:
    """Like `_locate`, for the paths within `FILE.py:name` and within a reward's `model:RUN`."""
    if isinstance(value, list):
        return [_locate_code(item, recipe_file) for item in value]
    if not isinstance(value, str) or value.startswith(PATTERN):
        return value
    if value.startswith(MODEL):
        return MODEL + _locate(value.removeprefix(MODEL), recipe_file)
    parts = split_reference(value)
    if parts is None:
        return value
    file, name = parts
    return f"{_locate(file, recipe_file)}:{name}"


def _apply_deepspeed_json(values: Json, settings: dict[str, Setting], path: Path) -> None:
    """Read `zero.config`, and set the recipe's keys that it has values for.

    The JSON replaces inherited values. A different value in the recipe at `path`, or in an
    override, is refused. A JSON that is given on the command line replaces the recipe's values too.
    """
    if isinstance(values["zero.config"], str):
        values["zero.config"] = read_deepspeed_json(values["zero.config"])
    config = values["zero.config"]
    if not isinstance(config, dict):
        return  # the schema will refuse it

    binding_files = [None, path]
    if settings["zero.config"].file is None:
        binding_files = [None]
    explicit_keys = {key for key, setting in settings.items() if setting.file in binding_files}
    for key, (json_key, value) in recipe_values(config).items():
        if key in explicit_keys and values[key] not in (value, "auto"):
            raise UserError(
                f"{settings[key].where}: {key} is {values[key]}, but {json_key} in zero.config "
                f'makes it {value}. Remove one, or write "auto" in the JSON.'
            )
        values[key] = value
        settings[key] = Setting(value, Path(f"zero.config ({json_key})"))

    def is_chosen(key: str) -> bool:
        # A resolved recipe spells out every default, so a default in a file is not a choice.
        if key not in explicit_keys:
            return False
        return settings[key].file is None or values.get(key) != KEYS[key].default

    fixes_accumulation = config.get("gradient_accumulation_steps", "auto") != "auto"
    if fixes_accumulation and is_chosen("train.global_batch"):
        # The two are checked against each other once the number of ranks is known.
        config["train_batch_size"] = values["train.global_batch"]
    if "scheduler" in config:
        if is_chosen("train.schedule"):
            raise UserError(
                f"{settings['train.schedule'].where}: train.schedule clashes with zero.config's "
                "scheduler. Remove one."
            )
        values.pop("train.schedule", None)
