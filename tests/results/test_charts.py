"""Runs can be told apart in a report's charts."""

import re
from itertools import combinations

import matplotlib
import numpy as np
from matplotlib.colors import to_rgb

from safetune.results.charts import charts
from safetune.results.report import MAX_CHARTED_RUNS
from safetune.results.summary import Summary
from safetune.run import Run


def test_each_run_has_a_colour_unlike_the_others_whatever_the_users_style(tmp_path):
    runs = []
    for number in range(MAX_CHARTED_RUNS):
        lines = [{"step": step, "loss": number + step} for step in (1, 2)]
        runs.append(Summary(Run(tmp_path), {}, lines, {}, {}))
    names = [f"run{number}" for number in range(len(runs))]
    with matplotlib.rc_context({"axes.prop_cycle": matplotlib.cycler(color=["red", "blue"])}):
        svg = charts(runs, names)["Training"]["Loss"]

    lines = re.findall(
        r'clip-path="[^"]*" style="fill: none; stroke: (#\w+); stroke-width: 1.3', svg
    )
    colours = [np.array(to_rgb(colour)) for colour in lines]
    assert len(colours) == len(runs)
    assert min(np.linalg.norm(one - other) for one, other in combinations(colours, 2)) > 0.3
    assert [svg.count(name) for name in names] == [1] * len(runs)  # in the legend
