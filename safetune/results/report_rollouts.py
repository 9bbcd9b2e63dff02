"""The report's section on the answers that a run has drawn."""

from safetune.recipe.schema import Json
from safetune.results.report_html import heading, show_figure, table
from safetune.results.report_sections import CUT, show_prompt
from safetune.results.summary import Summary

SHOWN = 3  # of the best answers, and of the worst


def best_and_worst(run: Summary, suffix: str) -> str:
    """The answers with the highest and the lowest rewards, of the first and the last step."""
    drawing_steps = [line["step"] for line in run.lines if "reward" in line]
    if not drawing_steps:
        return ""
    by_step: dict[int, list[Json]] = {drawing_steps[-1]: [], drawing_steps[0]: []}
    for line in run.run.rollouts(by_step):
        if isinstance(line.get("reward"), int | float):
            by_step[line["step"]].append(line)

    html = ""
    for step, lines in by_step.items():
        if lines:
            html += f"<h3>At step {step:,}</h3>"
            html += table(["Reward", "Prompt", "Answer"], map(_row, _extremes(lines)), "texts")
    if not html:
        return ""
    return heading(f"Best and worst answers{suffix}") + html


def _extremes(lines: list[Json]) -> list[Json]:
    distinct = {(line["row"], line["completion"]): line for line in lines}
    best_first = sorted(distinct.values(), key=lambda line: -line["reward"])
    return best_first[:SHOWN] + best_first[SHOWN:][-SHOWN:]


def _row(line: Json) -> list[str]:
    answer = line["completion"]
    if not line["ended"]:
        answer += CUT
    return [show_figure(float(line["reward"])), show_prompt(line["prompt"]), answer]
