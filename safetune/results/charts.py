"""The report's charts, as SVG."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from safetune.results.summary import Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 2000
METRICS = {"loss": "Loss", "reward_accuracy": "Reward accuracy", "reward_margin": "Reward margin"}
METRICS |= {"accuracy": "Accuracy", "macro_f1": "Macro F1"}


def charts(runs: Sequence[Summary], names: Sequence[str]) -> dict[str, dict[str, str]]:
    """By heading and title, those that have something to show."""
    training: dict[str, Callable] = {
        title: partial(_with_eval, key) for key, title in METRICS.items()
    }
    training |= {
        "Learning rate": _rate,
        "Gradient norm, before clipping": _norm,
        "Tokens a second": _speed,
    }
    memory: dict[str, Callable] = {
        "By step and rank, MiB": _memory,
        "Plan against measurement, MiB": _phases,
    }
    groups = {"Training": training, "Memory": memory}
    return {
        heading: {title: svg for title, draw in group.items() if (svg := _chart(draw, runs, names))}
        for heading, group in groups.items()
    }


def _chart(draw: Callable, runs: Sequence[Summary], names: Sequence[str]) -> str:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    # Text stays text: no formulas, and no outlines in its place.
    style = {
        "text.parse_math": False,
        "svg.fonttype": "none",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(style):  # type: ignore[arg-type, unused-ignore]
        figure = Figure(figsize=(6, 3.1), layout="constrained")
        axes = figure.subplots()
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        for index, run in enumerate(runs):
            draw(
                axes,
                run,
                f"C{index}",
                f" {names[index][-40:]}: " if len(runs) > 1 else "",
                (index, len(runs)),
            )
        if not axes.has_data():
            return ""
        axes.set_ylim(min(1.1 * axes.dataLim.ymin, 0), 1.3 * max(axes.dataLim.ymax, 0) or 1)
        axes.grid(axis="y", alpha=0.25)
        axes.legend(frameon=False, fontsize=8, ncols=min(3, 4 // len(runs) + 1), loc="upper right")
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def _having(run: Summary, *keys: str) -> list[dict]:
    return [
        line
        for line in run.lines
        if all(isinstance(line.get(key), int | float | list) for key in keys)
    ]


def _series(run: Summary, key: str, *with_keys: str) -> tuple[list[int], list]:
    """Thinned for drawing."""
    lines = _having(run, key, *with_keys)
    lines = lines[:: -max(len(lines) // MOST_POINTS, 1)][::-1]
    return [line["step"] for line in lines], [line[key] for line in lines]


def _plot(axes: "Axes", steps: list[int], values: list, **style: Any) -> None:
    if steps:
        usual: dict = {"linestyle": "-", "linewidth": 1.3, "marker": "." if len(steps) < 15 else ""}
        axes.plot(steps, values, **usual | style)


def _with_eval(
    key: str, axes: "Axes", run: Summary, colour: str, name: str, place: tuple[int, int]
) -> None:
    _plot(axes, *_series(run, key), color=colour, label=f"{name}train")
    steps, values = _series(run, f"eval_{key}")
    before = run.values(f"base_eval_{key}")[:1]
    _plot(
        axes,
        [0] * len(before) + steps,
        before + values,
        color=colour,
        label=f"{name}eval",
        marker="o",
        linestyle="--",
    )


def _rate(axes: "Axes", run: Summary, colour: str, name: str, place: tuple[int, int]) -> None:
    _plot(axes, *_series(run, "lr"), color=colour, label=f"{name}rate")


def _norm(axes: "Axes", run: Summary, colour: str, name: str, place: tuple[int, int]) -> None:
    _plot(axes, *_series(run, "grad_norm"), color=colour, label=f"{name}norm")


def _speed(axes: "Axes", run: Summary, colour: str, name: str, place: tuple[int, int]) -> None:
    (steps, tokens), seconds = (
        _series(run, "total_tokens", "seconds"),
        _series(run, "seconds", "total_tokens")[1],
    )
    speeds = [count / max(time, 1e-9) for count, time in zip(tokens, seconds, strict=True)]
    _plot(axes, steps, speeds, color=colour, label=f"{name}all ranks")


def _memory(axes: "Axes", run: Summary, colour: str, name: str, place: tuple[int, int]) -> None:
    for kind, line in ("peak", "-"), ("resting", ":"):
        steps, by_step = _series(run, f"rank_{kind}_mib")
        for rank, values in enumerate(zip(*by_step, strict=False)):
            label = None if rank else f"{name}{kind}, a line a rank"
            _plot(
                axes,
                steps,
                list(values),
                color=colour,
                linestyle=line,
                alpha=0.5 if rank else 1,
                label=label,
            )
    _plot(
        axes, *_series(run, "reserved_mib"), color=colour, linestyle="-.", label=f"{name}reserved"
    )
    if planned := run.memory.get("plan", {}).get("peak_mib"):
        axes.axhline(
            planned,
            color="grey" if place[1] == 1 else colour,
            linestyle="--",
            lw=1,
            label=f"{name}plan",
        )


def _phases(axes: "Axes", run: Summary, colour: str, name: str, place: tuple[int, int]) -> None:
    phases, width = ["load", "forward", "backward", "optimizer", "save"], 0.4 / place[1]
    sides = {
        "measured": run.memory.get("phases"),
        "planned": run.memory.get("plan", {}).get("phases"),
    }
    for side, (label, peaks) in enumerate(sides.items()):
        if peaks:
            at = [index - 0.4 + (2 * place[0] + side + 0.5) * width for index in range(len(phases))]
            sizes = [peaks.get(phase, 0) for phase in phases]
            axes.bar(at, sizes, width, color=colour, alpha=1 - 0.6 * side, label=name + label)
    axes.set_xticks(range(len(phases)), phases)
    axes.set_xlabel("")
