"""One offline HTML file that shows a run, or compares several."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetune.disk import write_text
from safetune.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 2000
METRICS = {"loss": "Loss", "reward_accuracy": "Reward accuracy", "reward_margin": "Reward margin"}
METRICS |= {"accuracy": "Accuracy", "macro_f1": "Macro F1"}
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; margin: 2rem auto; max-width: 1100px; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1rem; margin: 0 0 .3rem }
table { border-collapse: collapse; margin-bottom: 1.5rem } td, th { padding: .25rem .8rem; text-align: right }
th { border-bottom: 1px solid #b8c0cc } td:first-child, th:first-child { text-align: left; padding-left: 0 }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 1.2rem }
svg { width: 100%; height: auto } footer { color: #5b6675; margin-top: 1.5rem; font-size: .85rem }
"""


def write_report(runs: Sequence[Run], path: Path) -> None:
    folders = [run.folder.resolve() for run in runs]
    unique = len({folder.name for folder in folders}) == len(folders)
    shown: list[dict] = [
        {"name": folder.name if unique else str(folder), "lines": run.metrics(), "memory": run.read("memory.json")}
        for run, folder in zip(runs, folders, strict=True)
    ]
    charts: dict[str, Callable] = {title: partial(_with_eval, key) for key, title in METRICS.items()}
    charts |= {"Gradient norm, before clipping": _norm, "Tokens a second": _speed}
    charts |= {"Memory by step and rank, MiB": _memory, "Plan against measurement, MiB": _phases}
    drawn = {title: _chart(draw, shown) for title, draw in charts.items()}
    sections = [f"<section><h2>{title}</h2>{svg}</section>" for title, svg in drawn.items() if svg]
    title = escape(", ".join(run["name"] for run in shown))
    versions = {", ".join(map(" ".join, run["memory"].get("versions", {}).items())) for run in shown}
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    body = f"<h1>{title}</h1>{_table(shown)}<main>{''.join(sections)}</main>"
    footer = f"<footer>{escape('; '.join(sorted(versions)))}</footer>"
    write_text(path, f"{head}<title>{title}</title><style>{STYLE}</style>{body}{footer}</html>")


def _table(runs: list[dict]) -> str:
    rows = [["Run", "Device", "Ranks", "Steps", "Last loss", "Best eval loss", "Peak MiB", "Planned MiB"]]
    others = [key for key in list(METRICS)[1:] if any(_having(run, f"eval_{key}") for run in runs)]
    rows[0][6:6] = [f"Last eval {key.replace('_', ' ').replace('f1', 'F1')}" for key in others]
    for run in runs:
        memory = run["memory"]
        losses, evals = ([line[key] for line in _having(run, key)] for key in ("loss", "eval_loss"))
        figures = [losses[-1:], sorted(evals)[:1], *(_series(run, f"eval_{key}")[1][-1:] for key in others)]
        peaks = memory.get("peak_mib"), memory.get("plan", {}).get("peak_mib")
        row = [run["name"], memory.get("device", "–"), str(len(memory.get("ranks", ())) or "–"), str(len(run["lines"]))]
        row += [f"{found[0]:.4f}" if found else "–" for found in figures]
        rows.append(row + [f"{peak:,.0f}" if peak else "–" for peak in peaks])
    tags = ["th", *("td" for _ in runs)]
    cells = ["".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True)]
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _chart(draw: Callable, runs: list[dict]) -> str:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    # Text stays text: no formulas, and no outlines in its place.
    style = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):  # type: ignore[arg-type, unused-ignore]
        figure = Figure(figsize=(6, 3.1), layout="constrained")
        axes = figure.subplots()
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        for index, run in enumerate(runs):
            draw(axes, run, f"C{index}", f" {run['name'][-40:]}: " if len(runs) > 1 else "", (index, len(runs)))
        if not axes.has_data():
            return ""
        axes.set_ylim(min(1.1 * axes.dataLim.ymin, 0), 1.3 * max(axes.dataLim.ymax, 0) or 1)
        axes.grid(axis="y", alpha=0.25)
        axes.legend(frameon=False, fontsize=8, ncols=min(3, 4 // len(runs) + 1), loc="upper right")
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _having(run: dict, *keys: str) -> list[dict]:
    return [line for line in run["lines"] if all(isinstance(line.get(key), int | float | list) for key in keys)]


def _series(run: dict, key: str, *with_keys: str) -> tuple[list[int], list]:
    """Thinned for drawing."""
    lines = _having(run, key, *with_keys)
    lines = lines[:: -max(len(lines) // MOST_POINTS, 1)][::-1]
    return [line["step"] for line in lines], [line[key] for line in lines]


def _plot(axes: "Axes", steps: list[int], values: list, **style: Any) -> None:
    if steps:
        usual: dict = {"linestyle": "-", "linewidth": 1.3, "marker": "." if len(steps) < 15 else ""}
        axes.plot(steps, values, **usual | style)


def _with_eval(key: str, axes: "Axes", run: dict, colour: str, name: str, place: tuple[int, int]) -> None:
    _plot(axes, *_series(run, key), color=colour, label=f"{name}train")
    _plot(axes, *_series(run, f"eval_{key}"), color=colour, label=f"{name}eval", marker="o", linestyle="--")


def _norm(axes: "Axes", run: dict, colour: str, name: str, place: tuple[int, int]) -> None:
    _plot(axes, *_series(run, "grad_norm"), color=colour, label=f"{name}norm")


def _speed(axes: "Axes", run: dict, colour: str, name: str, place: tuple[int, int]) -> None:
    (steps, tokens), seconds = _series(run, "total_tokens", "seconds"), _series(run, "seconds", "total_tokens")[1]
    speeds = [count / max(time, 1e-9) for count, time in zip(tokens, seconds, strict=True)]
    _plot(axes, steps, speeds, color=colour, label=f"{name}all ranks")


def _memory(axes: "Axes", run: dict, colour: str, name: str, place: tuple[int, int]) -> None:
    for kind, line in ("peak", "-"), ("resting", ":"):
        steps, by_step = _series(run, f"rank_{kind}_mib")
        for rank, values in enumerate(zip(*by_step, strict=False)):
            label = None if rank else f"{name}{kind}, a line a rank"
            _plot(axes, steps, list(values), color=colour, linestyle=line, alpha=0.5 if rank else 1, label=label)
    _plot(axes, *_series(run, "reserved_mib"), color=colour, linestyle="-.", label=f"{name}reserved")
    if planned := run["memory"].get("plan", {}).get("peak_mib"):
        axes.axhline(planned, color="grey" if place[1] == 1 else colour, linestyle="--", lw=1, label=f"{name}plan")


def _phases(axes: "Axes", run: dict, colour: str, name: str, place: tuple[int, int]) -> None:
    phases, width = ["load", "forward", "backward", "optimizer", "save"], 0.4 / place[1]
    sides = {"measured": run["memory"].get("phases"), "planned": run["memory"].get("plan", {}).get("phases")}
    for side, (label, peaks) in enumerate(sides.items()):
        if peaks:
            at = [index - 0.4 + (2 * place[0] + side + 0.5) * width for index in range(len(phases))]
            sizes = [peaks.get(phase, 0) for phase in phases]
            axes.bar(at, sizes, width, color=colour, alpha=1 - 0.6 * side, label=name + label)
    axes.set_xticks(range(len(phases)), phases)
    axes.set_xlabel("")
