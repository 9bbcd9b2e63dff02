"""One offline HTML file that says whether a run worked, or ranks several."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from safetune.disk import write_text
from safetune.recipe.best_by import Criterion
from safetune.results import report_sections as sections
from safetune.results.charts import charts
from safetune.results.report_html import HEAD, heading, page
from safetune.results.report_rollouts import best_and_worst
from safetune.results.scores import rows_scored
from safetune.results.summary import Summary, differing, group_names, ranked
from safetune.run import Run

MAX_CHARTED_RUNS = 8
SIGNATURE_BYTES = 2**14  # a report's verdict begins within these


def write_report(runs: Sequence[Run], path: Path) -> None:
    """Write the report of one run, or of several with the best first."""
    summaries = ranked([Summary.of(run) for run in runs])
    names = _names(summaries)
    best = summaries[0]

    if len(summaries) == 1:
        title = names[0]
        subject = "The"
        suffix = ""
        body = ""
    else:
        title = f"{len(summaries)} runs"
        subject = _names_the_best(names[0], group_names(summaries)[0])
        suffix = f", in {names[0]}"
        body = sections.ranking(summaries, names)
    body += sections.settings(best, differing(summaries))
    body += sections.base_against_tuned(best, suffix)
    body += sections.scores(best, suffix)
    body += sections.samples(best, suffix)
    body += best_and_worst(best, suffix)
    body += _chart_sections(summaries, names)
    write_text(path, page(title, _verdict(best, subject), body, _library_versions(summaries)))


def is_report(path: Path) -> bool:
    """Whether `write_report` wrote this file, which may then be replaced."""
    with path.open("rb") as file:
        start = file.read(SIGNATURE_BYTES)
    return start.startswith(HEAD.encode()) and b"<p class=verdict>" in start


def _names(summaries: Sequence[Summary]) -> list[str]:
    """Return the names of the runs' folders, or their whole paths if two names are the same."""
    folders = [summary.run.folder.resolve() for summary in summaries]
    names = [folder.name for folder in folders]
    if len(set(names)) == len(names):
        return names
    return [str(folder) for folder in folders]


def _names_the_best(name: str, group: str) -> str:
    if group:
        return f"{name} is best in {group.lower()}. Its"
    return f"{name} is best. Its"


def _main_figure(run: Summary) -> Criterion:
    return Criterion("reward" if run.has_rewards else "loss")


def _verdict(run: Summary, subject: str) -> str:
    """Say in a few sentences whether the run worked. They begin with `subject`."""
    figure = _main_figure(run)
    after = run.of_result(figure.key)
    if after is None:
        return _verdict_without_evaluation(run, subject)

    before = run.figures.get(f"base_{figure.key}")
    improved = "fell" if figure.is_lower_better else "rose"
    improve = "fall" if figure.is_lower_better else "rise"
    if before is None:
        change = f"is {after:.4f}"
    elif figure.as_loss(after) < figure.as_loss(before):
        change = f"{improved} from {before:.4f} to {after:.4f}"
    else:
        change = f"did not {improve}: it went from {before:.4f} to {after:.4f}"
    sentences = [
        f"{subject} {run.eval_title.lower()} {figure.name} {change} in {run.result_step:,} steps."
    ]

    held_out = run.evaluations.get("held_out")
    if not held_out:  # a run of version 1 has only the count
        held_out = {"rows": run.run.read("identity.json").get("rows", {}).get("eval")}
    if held_out.get("rows"):
        sentences.append(rows_scored(held_out))
    if run.eval_rows_trained_on:
        sentences.append(
            "So it reflects what was learnt by heart, not how the model does on new rows."
        )

    last_step = run.figures["step"]
    best = run.figures.get("best_eval_loss")
    if run.best_by != "eval_loss" and run.best_value is not None:
        sentences.append(
            f"Its best {run.criterion.name} is {run.best_value:.4f}, and best/ holds step "
            f"{run.best_step:,}."
        )
    elif run.result_step < last_step:
        sentences.append(
            f"It got no lower by step {last_step:,}, so the result is that earlier step."
        )
    elif best != after:
        sentences.append(f"It was lower before, at {best:.4f}, and best/ holds that step.")
    return " ".join(sentences)


def _verdict_without_evaluation(run: Summary, subject: str) -> str:
    sentences = []
    name = _main_figure(run).name
    values = run.values(name)
    if values:
        sentences.append(
            f"{subject} training {name} went from {values[0]:.4f} to {values[-1]:.4f}."
        )
    if run.settings:  # else it is a rehearsal
        sentences.append("With no evaluation on data.eval, nothing shows how it does on new rows.")
    return " ".join(sentences)


def _chart_sections(summaries: Sequence[Summary], names: Sequence[str]) -> str:
    html = ""
    for title, svgs in charts(summaries[:MAX_CHARTED_RUNS], names).items():
        table = sections.memory(summaries, names) if title == "Memory" else ""
        if not (svgs or table):
            continue
        if len(summaries) > MAX_CHARTED_RUNS:
            title += f", of the best {MAX_CHARTED_RUNS}"
        grid = "".join(
            f"<section><h3>{escape(name)}</h3>{svg}</section>" for name, svg in svgs.items()
        )
        html += f"{heading(title)}{table}<div class=charts>{grid}</div>"
    return html


def _library_versions(summaries: Sequence[Summary]) -> str:
    lines = set()
    for summary in summaries:
        versions = summary.memory.get("versions", {})
        lines.add(", ".join(f"{library} {version}" for library, version in versions.items()))
    return "; ".join(sorted(lines))
