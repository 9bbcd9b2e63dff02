"""The report's charts, as SVG."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from safetune.recipe.best_by import EVAL, OF_A_SOURCE
from safetune.recipe.rewards import reward_names
from safetune.recipe.schema import Json
from safetune.results.scores import TITLES
from safetune.results.summary import Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_POINTS = 2000  # a longer series is thinned
MAX_MARKED_POINTS = 14  # a shorter series gets a dot at each point
MAX_NAME_LENGTH = 40
METRICS = {
    "reward": "Reward",
    "loss": "Loss",
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "kl": "KL divergence",
    "agreement": "Agreement with the teacher",
    "label_loss": "Label loss",
}
# What a run that draws its own answers also logs.
OF_ROLLOUTS = {
    "reward_std": "Spread of the rewards",
    "frac_reward_zero_std": "Share of groups with no signal",
    "completion_length": "Completion length",
    "frac_truncated": "Share of completions cut off",
    "entropy": "Entropy",
    "clip_ratio": "Share of tokens clipped",
    "sampler_kl": "KL between sampler and trainer",
}
# One for each run of a report, as far apart as eight colours on white can be.
COLOURS = "#1f6fd6", "#f28500", "#179c44", "#d81e3a", "#111111", "#e060e0", "#17becf", "#8a6d00"
GREY = "#808080"
LEGEND_ROW_INCHES = 0.18
LEGEND_ROW_CHARACTERS = 80
PHASES = "load", "forward", "backward", "optimizer", "save"
STYLE: dict[Any, Any] = {
    # Users' text stays text: no formulas, and no outlines in its place.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Pen:
    """How one run is drawn among the others."""

    index: int
    run_count: int

    @property
    def colour(self) -> str:
        return COLOURS[self.index]


Draw = Callable[["Axes", Summary, Pen], None]


def titles_of_metrics(runs: Sequence[Summary]) -> dict[str, str]:
    """Return `METRICS`, with each run's `train.best_by` and the losses of its sources."""
    titles = dict(METRICS)
    for run in runs:
        name = run.criterion.name
        titles.setdefault(name, TITLES.get(name, name))
        for key in run.lines[0] if run.lines else ():
            _, is_of_a_source, source = key.partition(f"base_{EVAL}{OF_A_SOURCE}")
            if is_of_a_source:
                titles[OF_A_SOURCE + source] = f"Loss on {source}"
        names = reward_names(run.settings.get("objective.rewards") or [])
        if len(names) > 1:
            titles |= {f"rewards/{name}/mean": f"Reward: {name}" for name in names}
    return titles


def charts(runs: Sequence[Summary], names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the SVG of each chart that has something to show, by heading and title."""
    training: dict[str, Draw] = {
        title: partial(_metric, key) for key, title in titles_of_metrics(runs).items()
    }
    if any(run.values("completion_length") for run in runs):
        training |= {title: partial(_metric, key) for key, title in OF_ROLLOUTS.items()}
    if all(run.has_rewards for run in runs):
        training["Loss"] = partial(_one_line, "loss", "train")  # the held-out one is minus a reward
    training["Learning rate"] = partial(_one_line, "lr", "rate")
    training["Gradient norm, before clipping"] = partial(_one_line, "grad_norm", "norm")
    training["Tokens a second"] = _speed
    memory: dict[str, Draw] = {
        "By step and rank, MiB": _memory_by_step,
        "Plan against measurement, MiB": _memory_by_phase,
    }
    return {
        "Training": _charts_by_title(training, runs, names),
        "Memory": _charts_by_title(memory, runs, names),
    }


def _charts_by_title(
    draws: dict[str, Draw], runs: Sequence[Summary], names: Sequence[str]
) -> dict[str, str]:
    svgs = {title: _chart(draw, runs, names) for title, draw in draws.items()}
    return {title: svg for title, svg in svgs.items() if svg}


def _chart(draw: Draw, runs: Sequence[Summary], names: Sequence[str]) -> str:
    """Return one chart of all the runs, or "" if none has such figures."""
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6, 2.9), layout="constrained")
        axes = figure.subplots()
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        for index, run in enumerate(runs):
            draw(axes, run, Pen(index, len(runs)))
        if not axes.has_data():
            return ""

        bottom = min(1.1 * axes.dataLim.ymin, 0)
        top = 1.1 * max(axes.dataLim.ymax, 0)
        axes.set_ylim(bottom, top or 1)
        axes.grid(axis="y", alpha=0.25)
        _add_legend(figure, axes, names[: len(runs)])
        text = io.StringIO()
        no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=no_metadata)
    svg = text.getvalue()
    return svg[svg.index("<svg") :]


def _add_legend(figure: "Figure", axes: "Axes", names: Sequence[str]) -> None:
    """Below the chart, name each kind of line once. With several runs, name each colour too."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    drawn, kinds = axes.get_legend_handles_labels()
    entries: dict[str, Any] = dict(zip(kinds, drawn, strict=True))
    if len(names) > 1:
        for kind, handle in entries.items():
            if isinstance(handle, Line2D):
                style: Json = {"linestyle": handle.get_linestyle(), "marker": handle.get_marker()}
                entries[kind] = Line2D([], [], color=GREY, **style)
            else:  # bars
                entries[kind] = Patch(color=GREY, alpha=handle[0].get_alpha())
        for index, name in enumerate(names):
            entries[f"{index + 1}. {name[-MAX_NAME_LENGTH:]}"] = Patch(color=COLOURS[index])

    columns = LEGEND_ROW_CHARACTERS // (max(map(len, entries)) + len("handle"))
    rows = math.ceil(len(entries) / columns)
    figure.set_figheight(figure.get_figheight() + rows * LEGEND_ROW_INCHES)
    figure.legend(
        entries.values(),
        entries.keys(),
        frameon=False,
        fontsize=8,
        ncols=columns,
        loc="outside lower center",
    )


def _lines_with(run: Summary, *keys: str) -> list[Json]:
    """Return the lines of metrics that have all these keys, thinned but always with the last."""

    def has_all(line: Json) -> bool:
        return all(isinstance(line.get(key), int | float | list) for key in keys)

    lines = [line for line in run.lines if has_all(line)]
    stride = max(len(lines) // MAX_POINTS, 1)
    return lines[(len(lines) - 1) % stride :: stride]


def _series(run: Summary, key: str) -> tuple[list[int], list]:
    lines = _lines_with(run, key)
    return [line["step"] for line in lines], [line[key] for line in lines]


def _plot(axes: "Axes", pen: Pen, steps: list[int], values: list, **style: Any) -> None:
    if not steps:
        return
    marker = "." if len(steps) <= MAX_MARKED_POINTS else ""
    usual: Json = {"color": pen.colour, "linestyle": "-", "linewidth": 1.3, "marker": marker}
    axes.plot(steps, values, **(usual | style))


def _one_line(key: str, name: str, axes: "Axes", run: Summary, pen: Pen) -> None:
    _plot(axes, pen, *_series(run, key), label=name)


def _metric(key: str, axes: "Axes", run: Summary, pen: Pen) -> None:
    """Draw a metric in training and in evaluation, where the base's value stands at step 0."""
    _one_line(key, "train", axes, run, pen)
    steps, values = _series(run, f"eval_{key}")
    of_base = run.values(f"base_eval_{key}")
    if of_base:
        steps.insert(0, 0)
        values.insert(0, of_base[0])
    _plot(axes, pen, steps, values, label="eval", marker="o", linestyle="--")


def _speed(axes: "Axes", run: Summary, pen: Pen) -> None:
    lines = _lines_with(run, "total_tokens", "seconds")
    steps = [line["step"] for line in lines]
    speeds = [line["total_tokens"] / max(line["seconds"], 1e-9) for line in lines]
    _plot(axes, pen, steps, speeds, label="all ranks")


def _memory_by_step(axes: "Axes", run: Summary, pen: Pen) -> None:
    """Draw each rank's peak and resting memory over the steps, and the plan as a level line."""
    for kind, linestyle in {"peak": "-", "resting": ":"}.items():
        steps, by_step = _series(run, f"rank_{kind}_mib")
        for rank, values in enumerate(zip(*by_step, strict=False)):
            if rank == 0:
                label = f"{kind}, a line a rank"
                _plot(axes, pen, steps, list(values), linestyle=linestyle, label=label)
            else:
                _plot(axes, pen, steps, list(values), linestyle=linestyle, alpha=0.5)
    _plot(axes, pen, *_series(run, "reserved_mib"), linestyle="-.", label="reserved")

    planned = run.memory.get("plan", {}).get("peak_mib")
    if planned:
        colour = GREY if pen.run_count == 1 else pen.colour
        axes.axhline(planned, color=colour, linestyle="--", lw=1, label="plan")


def _memory_by_phase(axes: "Axes", run: Summary, pen: Pen) -> None:
    """Each phase has a group of bars 0.8 wide, with two bars for each run."""
    width = 0.4 / pen.run_count
    phases = list(PHASES)
    if "teacher" in run.memory.get("phases", {}):
        phases.append("teacher")

    def draw_bars(peaks: Json | None, name: str, slot: int, alpha: float) -> None:
        if not peaks:
            return
        offset = -0.4 + (slot + 0.5) * width
        positions = [index + offset for index in range(len(phases))]
        sizes = [peaks.get(phase, 0) for phase in phases]
        axes.bar(positions, sizes, width, color=pen.colour, alpha=alpha, label=name)

    draw_bars(run.memory.get("phases"), "measured", 2 * pen.index, alpha=1)
    draw_bars(run.memory.get("plan", {}).get("phases"), "planned", 2 * pen.index + 1, alpha=0.4)
    if pen.index == 0 or len(phases) > len(PHASES):  # the last label stays for the other runs
        axes.set_xticks(range(len(phases)), phases)
    axes.set_xlabel("")
