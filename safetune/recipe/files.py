"""Finding recipe files, and reading and writing their YAML."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from safetune.errors import UserError, did_you_mean
from safetune.recipe.section import Json

MAX_BYTES = 2**20
MAX_VALUES = 100_000
NO_BREAK_SPACE = "\xa0"
CTRL_Z = "\x1a"  # DOS programs end a file with it
_TAG = "tag:yaml.org,2002:"
_YAML_1_2_NUMBERS = {
    "int": re.compile(r"^[-+]?\d+(_\d+)*$"),
    "float": re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"),
}


def _shipped_folder() -> Path:
    """A wheel has the recipes inside the package, and a checkout has them beside it."""
    package = Path(__file__).resolve().parent.parent
    if (package / "recipes").is_dir():
        return package / "recipes"
    return package.parent / "recipes"


SHIPPED = _shipped_folder()


def shipped_recipes() -> list[Path]:
    """Return the files of the recipes that come with safetune, sorted by name."""
    return sorted(SHIPPED.glob("*.yaml"))


def find_recipe(name: str, extender: Path | None = None) -> Path:
    """Return the file for a path or a shipped recipe's name.

    `extender` is the recipe whose `extends` gives the name. A relative path starts from its folder.
    """
    given = Path(name).expanduser()
    folder = Path()
    if extender is not None:
        folder = extender.parent
    shipped_name = str(given).removeprefix("recipes/")
    candidates = [folder / f"{given}{suffix}" for suffix in ("", ".yaml", ".yml")]
    candidates += [SHIPPED / f"{shipped_name}{suffix}" for suffix in ("", ".yaml")]
    existing = [path for path in candidates if path.is_file()]

    for path in existing:
        # A user's quickstart.yaml may extend the shipped quickstart.
        if extender is None or not path.samefile(extender):
            return path
    if existing:
        return existing[0]  # it extends itself, which the loader reports as a cycle

    message = (
        f"there is no recipe {name}.{_suggest_recipe(given, folder)} "
        "`safetune ls` lists the shipped ones."
    )
    if extender is not None:
        raise UserError(f"{extender}: extends: {message}")
    raise UserError(message)


def _suggest_recipe(given: Path, folder: Path) -> str:
    neighbours = []
    if given.name:
        files = (folder / given).parent.glob("*.y*ml")
        neighbours = [str(given.with_name(file.name)) for file in files]
    shipped_names = [path.stem for path in shipped_recipes()]
    return did_you_mean(str(given), neighbours) or did_you_mean(given.stem, shipped_names)


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """Reads numbers as YAML 1.2 does, and refuses a key that is given twice.

    So `1e-4` is a number, `010` is ten, and a date stays text. The parser is libyaml's, which
    accepts a tab between tokens, as YAML allows. The composer is Python's, which stops at deep
    nesting where the one in C would overflow the stack.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, value in node.value:
            if key.value in ("labels", "objective.labels") and isinstance(value, yaml.SequenceNode):
                _read_items_as_text(value)  # yes, no and 1 are names of labels
            if isinstance(key.value, str) and key.value.startswith(NO_BREAK_SPACE):
                raise yaml.MarkedYAMLError(
                    problem="an indent that is not spaces", problem_mark=key.start_mark
                )
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_items_as_text(sequence: yaml.SequenceNode) -> None:
    for item in sequence.value:
        if isinstance(item, yaml.ScalarNode):
            item.tag = _TAG + "str"


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


def _use_yaml_1_2_numbers() -> None:
    replaced_tags = [_TAG + name for name in ("int", "float", "timestamp")]
    _Loader.yaml_implicit_resolvers = {}
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items():
        kept = [(tag, pattern) for tag, pattern in resolvers if tag not in replaced_tags]
        _Loader.yaml_implicit_resolvers[first_character] = kept
    first_characters = list("-+.0123456789")
    for name, pattern in _YAML_1_2_NUMBERS.items():
        _Loader.add_implicit_resolver(_TAG + name, pattern, first_characters)
        _Dumper.add_implicit_resolver(_TAG + name, pattern, first_characters)
    _Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


_use_yaml_1_2_numbers()


def parse_yaml(text: str, where: str) -> Any:
    """Parse YAML text. A mistake raises a `UserError` that names `where` and the line."""
    try:
        value = yaml.load(text, _Loader)
        _count_values(value, 0, where)
    except RecursionError:
        raise UserError(f"{where}: nested too deeply to be a recipe.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(_explain_yaml_error(error, text, where)) from None
    return value


def _explain_yaml_error(error: Exception, text: str, where: str) -> str:
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    mark = getattr(error, "problem_mark", None)
    if mark is not None:
        where = f"{where} line {mark.line + 1}"
        lines = text.splitlines()
        if mark.line < len(lines) and re.match(r" *\t", lines[mark.line]):
            problem = "a tab; YAML is indented with spaces"
    return f"{where}: {problem}.{_no_break_space_hint(text)}"


def _no_break_space_hint(text: str) -> str:
    """Text from a web page may have no-break spaces. They look like spaces, but not to YAML."""
    for number, line in enumerate(text.splitlines(), start=1):
        if re.match(rf" *(-|[\w.]+:)?{NO_BREAK_SPACE}", line):
            return (
                f" Line {number} has a no-break space where YAML needs a plain one. Type it again."
            )
    return ""


def _count_values(value: object, count: int, where: str) -> int:
    """Return `count` plus the number of values in `value`, and refuse too many.

    YAML's aliases let a few lines stand for billions of values.
    """
    count += 1
    if count > MAX_VALUES:
        raise UserError(f"{where}: a recipe may hold at most {MAX_VALUES:,} values.")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            count = _count_values(item, count, where)
    return count


def read_text(path: Path) -> str:
    """Read a settings file in any of the Unicode encodings that editors save."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(
                f"{path}: over {MAX_BYTES // 2**20} MiB, too large to be a file of settings."
            )
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path} line {line}: its encoding is not Unicode. Save the file as UTF-8."
        ) from None
    return text.rstrip(CTRL_Z)


def read_recipe_file(path: Path) -> Json:
    """Return the mapping in one YAML file, without following `extends` or checking its keys."""
    text = read_text(path)
    values = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        hint = _no_break_space_hint(text) or " `safetune cp` makes one to edit."
        raise UserError(f"{path}: a recipe is a set of `key: value` lines.{hint}")
    return values


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of nested dicts and lists, with `change` applied to each string value."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    if isinstance(value, str):
        return change(value)
    return value


def to_yaml(values: Json, ascii_only: bool = False) -> str:
    """Return YAML that loads as exactly these values. Nothing in it is interpolated."""
    escaped = map_text(values, _escape_interpolation)
    return yaml.dump(
        escaped, Dumper=_Dumper, sort_keys=False, allow_unicode=not ascii_only, width=110
    )


def _escape_interpolation(text: str) -> str:
    """Escape each `${`, and double the backslashes before it so that they stay backslashes."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
