"""A grid of runs in one folder."""

import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from safetune.cluster.topology import tell
from safetune.errors import SafetuneError, UserError
from safetune.recipe.schema import Json, Recipe
from safetune.results.output_files import checked_output
from safetune.results.report import is_report
from safetune.results.summary import Summary, group_names, ranked
from safetune.run import Run

MOST_RUNS = 1000
Grid = Sequence[str] | Mapping[str, object]


def choices(grid: Grid) -> dict[str, list[str]]:
    """Each key's values, as an override spells them."""
    if isinstance(grid, Mapping):
        listed = {
            key: values if isinstance(values, list | tuple) else [values]
            for key, values in grid.items()
        }
        return {
            key: [v if isinstance(v, str) else json.dumps(v) for v in values]
            for key, values in listed.items()
        }
    found: dict[str, list[str]] = {}
    for key, equals, values in (text.partition("=") for text in grid):
        if not equals or key.strip() in found:
            raise UserError(
                f"sweep: {key} is given twice." if equals else f"sweep: {key!r} is not key=a,b,c."
            )
        found[key.strip()] = list(dict.fromkeys(_split(values)))
    return found


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    parts, depth = [""], 0
    for piece in re.findall(r"\"(?:\\.|[^\"])*\"|'[^']*'|.", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts if part.strip()] or [""]


def run_sweep(
    load: Callable[[list[str]], Recipe], grid: Grid, train: Callable[[Recipe], object]
) -> tuple[Path, list[Json]]:
    """Its folder, and a record for each run, the best first. Each run that fails has its `error`."""
    values = choices(grid)
    varied = {key: own for key, own in values.items() if len(own) != 1}
    fixed = [f"{key}={own[0]}" for key, own in values.items() if len(own) == 1]
    count = math.prod(map(len, varied.values()))
    if not varied or "output" in varied or not 0 < count <= MOST_RUNS:
        raise UserError(
            f"sweep: give keys other than output several values, as in train.lr=1e-4,2e-4. At most {MOST_RUNS:,} runs."
        )
    points = [
        dict(zip(varied, chosen, strict=True)) for chosen in itertools.product(*varied.values())
    ]
    recipes, errors = {}, {}
    for name, point in zip(_names(points), points, strict=True):
        try:
            recipes[name] = load([*fixed, *(f"{key}={value}" for key, value in point.items())])
        except UserError as error:
            errors[name] = str(error)
    if not recipes:
        raise UserError(next(iter(errors.values())))
    folder = Path(_own_output(load, fixed, recipes))
    checked_output(report_of(folder), is_report)
    for number, (name, recipe) in enumerate(recipes.items(), 1):
        tell(f"\nRun {number} of {len(recipes)}: {name}")
        try:
            train(recipe.changed({"output": str(folder / name)}))
        except SafetuneError as error:
            if error.exit_code >= 128:  # a signal is for the whole sweep
                raise
            errors[name] = str(error)
            tell(f"{name} failed, and the sweep goes on: {error}")
    settings = dict(zip(_names(points), points, strict=True))
    done = ranked([Summary.of(Run(folder / name)) for name in recipes if name not in errors])
    groups = group_names(done)
    records = [
        {
            "run": str(each.run.folder),
            **{key: _value(recipes[each.run.folder.name], key) for key in varied},
            **each.figures,
            **({"group": group} if group else {}),
        }
        for each, group in zip(done, groups, strict=True)
    ]
    return folder, records + [
        {"run": str(folder / name), **settings[name], "error": error}
        for name, error in errors.items()
    ]


def report_of(folder: Path) -> Path:
    if Run(folder).is_begun():  # a run's own report stays
        return folder / "sweep.html"
    return folder / "report.html"


def _own_output(
    load: Callable[[list[str]], Recipe], fixed: list[str], recipes: dict[str, Recipe]
) -> str:
    """The recipe's own, which may interpolate a key that varies."""
    try:
        return load(fixed).output
    except UserError:  # a key that it needs is among those that vary
        return next(iter(recipes.values())).output


def _value(recipe: Recipe, key: str) -> object:
    section, _, rest = key.partition(".")
    value = recipe.model_dump()[section]
    for name in rest.split(".") if rest else ():
        value = value[name]
    return value


def _names(points: list[dict[str, str]]) -> list[str]:
    """Each follows from its own values alone, so that a larger grid resumes the runs of a smaller one."""

    def word(key: str, value: str) -> str:
        safe = re.sub(r"[^\w.+-]+", "_", value).strip("_")[-40:]
        return f"{key.rpartition('.')[2]}={safe}" + (
            f"-{zlib.crc32(value.encode()):08x}" if safe != value else ""
        )

    return [",".join(word(key, point[key]) for key in sorted(point)) for point in points]
