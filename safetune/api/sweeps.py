"""A grid of runs in one folder."""

import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from safetune.cluster.topology import tell
from safetune.errors import SIGNAL_EXIT_BASE, SafetuneError, UserError
from safetune.recipe.schema import Json, Recipe
from safetune.results.output_files import checked_output
from safetune.results.report import is_report
from safetune.results.summary import Summary, group_names, ranked
from safetune.run import Run

MAX_RUNS = 1000
MAX_NAME_LENGTH = 40  # of one value in a run's name
QUOTED_OR_CHARACTER = re.compile(r"\"(?:\\.|[^\"])*\"|'[^']*'|.", re.DOTALL)

Grid = Sequence[str] | Mapping[str, object]
Point = dict[str, str]  # one value for each key that varies
Load = Callable[[list[str]], Recipe]  # given overrides


def run_sweep(load: Load, grid: Grid, train: Callable[[Recipe], object]) -> tuple[Path, list[Json]]:
    """Train each point of the grid. Returns the sweep's folder and its records, the best first.

    A run that is refused or fails does not stop the others, and its record has the `error`.
    """
    values = choices(grid)
    varied = {key: options for key, options in values.items() if len(options) != 1}
    fixed = [f"{key}={options[0]}" for key, options in values.items() if len(options) == 1]
    points = _points(varied)

    recipes: dict[str, Recipe] = {}
    errors: dict[str, str] = {}
    for name, point in points.items():
        try:
            recipes[name] = load(fixed + [f"{key}={value}" for key, value in point.items()])
        except UserError as error:
            errors[name] = str(error)
    if not recipes:
        raise UserError(next(iter(errors.values())))

    folder = Path(_sweep_output(load, fixed, recipes))
    checked_output(report_of(folder), is_report)
    for number, (name, recipe) in enumerate(recipes.items(), 1):
        tell(f"\nRun {number} of {len(recipes)}: {name}")
        try:
            train(recipe.changed({"output": str(folder / name)}))
        except SafetuneError as error:
            if error.exit_code >= SIGNAL_EXIT_BASE:  # a signal is meant for the whole sweep
                raise
            errors[name] = str(error)
            tell(f"{name} failed, and the sweep goes on: {error}")

    finished = {name: recipe for name, recipe in recipes.items() if name not in errors}
    records = _ranked_records(folder, finished, list(varied))
    for name, message in errors.items():
        records.append({"run": str(folder / name), **points[name], "error": message})
    return folder, records


def choices(grid: Grid) -> dict[str, list[str]]:
    """Return each key's values, as an override spells them."""
    if isinstance(grid, Mapping):
        return {key: _as_texts(values) for key, values in grid.items()}

    values_by_key: dict[str, list[str]] = {}
    for text in grid:
        key, equals, values = text.partition("=")
        if not equals:
            raise UserError(f"sweep: {key!r} is not key=a,b,c.")
        if key.strip() in values_by_key:
            raise UserError(f"sweep: {key} is given twice.")
        values_by_key[key.strip()] = list(dict.fromkeys(_split_at_commas(values)))
    return values_by_key


def report_of(folder: Path) -> Path:
    """Return where a sweep's report goes."""
    if Run(folder).is_begun():  # the folder is also a run's, whose own report stays
        return folder / "sweep.html"
    return folder / "report.html"


def _as_texts(values: object) -> list[str]:
    listed = values if isinstance(values, list | tuple) else [values]
    return [value if isinstance(value, str) else json.dumps(value) for value in listed]


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes."""
    parts = [""]
    depth = 0
    for piece in QUOTED_OR_CHARACTER.findall(text):
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts if part.strip()] or [""]


def _points(varied: dict[str, list[str]]) -> dict[str, Point]:
    """Return each combination of the values, by the name of its run."""
    count = math.prod(map(len, varied.values()))
    if not varied or "output" in varied or not 0 < count <= MAX_RUNS:
        raise UserError(
            "sweep: give keys other than output several values, as in train.lr=1e-4,2e-4. "
            f"At most {MAX_RUNS:,} runs."
        )
    points = {}
    for values in itertools.product(*varied.values()):
        point = dict(zip(varied, values, strict=True))
        points[_run_name(point)] = point
    return points


def _run_name(point: Point) -> str:
    """A name follows from its own values alone, so a larger grid resumes a smaller one's runs."""
    words = []
    for key, value in sorted(point.items()):
        safe_value = re.sub(r"[^\w.+-]+", "_", value).strip("_")[-MAX_NAME_LENGTH:]
        if safe_value != value:  # two values must not get one name
            safe_value += f"-{zlib.crc32(value.encode()):08x}"
        words.append(f"{key.rpartition('.')[2]}={safe_value}")
    return ",".join(words)


def _sweep_output(load: Load, fixed: list[str], recipes: dict[str, Recipe]) -> str:
    """Return the recipe's own `output`, before any key that varies is interpolated into it."""
    try:
        return load(fixed).output
    except UserError:  # a key that the recipe needs is among those that vary
        return next(iter(recipes.values())).output


def _ranked_records(folder: Path, recipes: dict[str, Recipe], keys: list[str]) -> list[Json]:
    summaries = ranked([Summary.of(Run(folder / name)) for name in recipes])
    records = []
    for summary, group in zip(summaries, group_names(summaries), strict=True):
        recipe = recipes[summary.run.folder.name]
        record: Json = {"run": str(summary.run.folder)}
        record |= {key: _value(recipe, key) for key in keys}
        record |= summary.figures
        if group:
            record["group"] = group
        records.append(record)
    return records


def _value(recipe: Recipe, key: str) -> object:
    """Return the value of a dotted key of any depth, such as model.config.rope_theta."""
    value = recipe.model_dump()
    for name in key.split("."):
        value = value[name]
    return value
