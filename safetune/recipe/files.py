"""Finding recipe files, and reading and writing their YAML."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from safetune.errors import UserError, did_you_mean
from safetune.recipe.schema import Json

MAX_BYTES = 2**20
MAX_VALUES = 100_000
NO_BREAK_SPACE = "\xa0"
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def shipped_recipes() -> list[Path]:
    return sorted(SHIPPED.glob("*.yaml"))


def find_recipe(name: str, extender: Path | None = None) -> Path:
    """The file for a path or a shipped name. `extender` is the recipe whose `extends` names it."""
    given = Path(name).expanduser()
    folders = [extender.parent] if extender else [Path()]
    candidates = [
        folder / f"{given}{suffix}" for folder in folders for suffix in ("", ".yaml", ".yml")
    ]
    candidates += [
        SHIPPED / f"{str(given).removeprefix('recipes/')}{suffix}" for suffix in ("", ".yaml")
    ]
    found = [path for path in candidates if path.is_file()]
    # A user's quickstart.yaml may extend the shipped quickstart.
    others = [path for path in found if not (extender and path.samefile(extender))]
    if found:
        return (others or found)[0]
    where = f"{extender}: extends: " if extender else ""
    beside = [
        str(given.with_name(path.name))
        for path in (folders[0] / given).parent.glob("*.y*ml")
        if given.name
    ]
    hint = did_you_mean(str(given), beside) or did_you_mean(
        given.stem, [path.stem for path in shipped_recipes()]
    )
    raise UserError(
        f"{where}there is no recipe {name}.{hint} `safetune ls` lists the shipped ones."
    )


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """YAML 1.2's numbers (1e-4 is one, 010 is ten, dates stay text), and no key twice.

    libyaml's parser takes a tab between tokens, as YAML allows. Python's composer stops at deep nesting, where C's
    would overflow the stack.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, value in node.value:
            if key.value in ("labels", "objective.labels") and isinstance(value, yaml.SequenceNode):
                for label in value.value:  # names, such as yes, no and 1
                    label.tag = _TAG + "str" if isinstance(label, yaml.ScalarNode) else label.tag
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


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers = {
    first: [
        pair for pair in pairs if pair[0].removeprefix(_TAG) not in ("int", "float", "timestamp")
    ]
    for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in ("int", r"\d+(_\d+)*"), ("float", r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"):
    for _side in _Loader, _Dumper:
        _side.add_implicit_resolver(
            _TAG + _kind, re.compile(f"^[-+]?{_pattern}$"), list("-+.0123456789")
        )
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def parse_yaml(text: str, where: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
        _count_values(value, [0], where)
        return value
    except RecursionError:
        raise UserError(f"{where}: nested too deeply to be a recipe.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if mark:
            where += f" line {mark.line + 1}"
            if re.match(r" *\t", "".join(text.splitlines()[mark.line : mark.line + 1])):
                problem = "a tab; YAML is indented with spaces"
        raise UserError(f"{where}: {problem}.{_about_pasted_spaces(text)}") from None


def _about_pasted_spaces(text: str) -> str:
    """Text that was copied from a web page has spaces that look like any other, and that YAML takes for letters."""
    for number, line in enumerate(text.splitlines(), 1):
        if re.match(rf" *(-|[\w.]+:)?{NO_BREAK_SPACE}", line):
            return (
                f" Line {number} has a no-break space where YAML needs a plain one. Type it again."
            )
    return ""


def _count_values(value: object, count: list[int], where: str) -> None:
    """Aliases let a few lines stand for billions of values."""
    count[0] += 1
    if count[0] > MAX_VALUES:
        raise UserError(f"{where}: a recipe may hold at most {MAX_VALUES:,} values.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _count_values(item, count, where)


def read_text(path: Path) -> str:
    """A settings file as editors save it."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(
                f"{path}: over {MAX_BYTES // 2**20} MiB, too large to be a file of settings."
            )
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    try:
        return raw.decode(json.detect_encoding(raw)).rstrip(
            "\x1a"
        )  # DOS programs end a file with Ctrl-Z
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path} line {line}: its encoding is not Unicode. Save the file as UTF-8."
        ) from None


def read_recipe_file(path: Path) -> Json:
    text = read_text(path)
    values = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        cure = _about_pasted_spaces(text) or " `safetune cp` makes one to edit."
        raise UserError(f"{path}: a recipe is a set of `key: value` lines.{cure}")
    return values


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested dicts and lists, with each string in them changed."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def to_yaml(values: Json, ascii_only: bool = False) -> str:
    """Text that reads back as these very values: nothing in it interpolates."""
    escaped = map_text(values, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))
    return yaml.dump(
        escaped, Dumper=_Dumper, sort_keys=False, allow_unicode=not ascii_only, width=110
    )
