"""One offline HTML file that says whether a run worked, or ranks several."""

import json
import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from safetune.disk import write_text
from safetune.recipe.load import KEYS
from safetune.recipe.schema import Json
from safetune.results.charts import METRICS, charts
from safetune.results.scores import TITLES, rows_scored
from safetune.results.summary import GROUPS, Summary, differing, group_names, places, ranked
from safetune.run import Run

MOST_CHARTED = 8
CUT = " … [cut]"  # after an answer that ran out of tokens
HEAD = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
ALWAYS = (
    "model.path",
    "data.train",
    "data.eval",
    "objective.kind",
    "adapter.method",
    "train.global_batch",
    "train.lr",
)
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; margin: 2rem auto; max-width: 1100px; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: .3rem } h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem }
h3 { font-size: .95rem; margin: 0 0 .3rem } h1, p, dd { overflow-wrap: anywhere }
.verdict { font-size: 1.1rem; margin-top: 0 }
dl { display: flex; flex-wrap: wrap; gap: .5rem 2rem; margin: 0 }
dt { color: #5b6675; font-size: .85rem } dd { margin: 0 }
.table { overflow-x: auto } table { border-collapse: collapse; margin-bottom: .8rem }
td, th { padding: .3rem .8rem; text-align: right; vertical-align: top; border-bottom: 1px solid #e3e7ed }
th { border-color: #b8c0cc } td:first-child, th:first-child { text-align: left; padding-left: 0 }
.texts table { width: 100%; table-layout: fixed }
.texts :is(td, th) { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 1.2rem }
svg { width: 100%; height: auto } footer, summary { color: #5b6675; font-size: .85rem } footer { margin-top: 1.5rem }
"""


def write_report(runs: Sequence[Run], path: Path) -> None:
    shown = ranked([Summary.of(run) for run in runs])
    folders = [each.run.folder.resolve() for each in shown]
    unique = len({folder.name for folder in folders}) == len(folders)
    names = [folder.name if unique else str(folder) for folder in folders]
    title, best = escape(names[0] if len(runs) == 1 else f"{len(runs)} runs"), shown[0]
    group = group_names(shown)[0].lower()
    who = "The"
    if runs[1:]:
        who = f"{names[0]} is best in {group}. Its" if group else f"{names[0]} is best. Its"
    body = f"<h1>{title}</h1><p class=verdict>{escape(_verdict(best, who))}</p>"
    body += _ranking(shown, names) if runs[1:] else ""
    of_best = f", in {escape(names[0])}" if runs[1:] else ""
    body += _settings(best, differing(shown)) + _against_the_base(best, of_best)
    body += _scores(best, of_best) + _samples(best, of_best)
    for heading, drawn in charts(shown[:MOST_CHARTED], names).items():
        sections = "".join(
            f"<section><h3>{name}</h3>{svg}</section>" for name, svg in drawn.items()
        )
        table = _memory(shown, names) if heading == "Memory" else ""
        some = f", of the best {MOST_CHARTED}" if shown[MOST_CHARTED:] else ""
        body += (
            f"<h2>{heading}{some}</h2>{table}<div class=charts>{sections}</div>"
            if sections or table
            else ""
        )
    versions = {", ".join(map(" ".join, each.memory.get("versions", {}).items())) for each in shown}
    footer = f"<footer>{escape('; '.join(sorted(versions)))}</footer>"
    write_text(path, f"{HEAD}<title>{title}</title><style>{STYLE}</style>{body}{footer}</html>")


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2**14)
    return start.startswith(HEAD.encode()) and b"<p class=verdict>" in start


def _verdict(run: Summary, who: str) -> str:
    before, best = run.figures.get("base_eval_loss"), run.figures.get("best_eval_loss")
    after = run.of_result("eval_loss")
    if after is None:
        losses = run.values("loss")
        went = (
            f"{who} training loss went from {losses[0]:.4f} to {losses[-1]:.4f}. " if losses else ""
        )
        return went + (
            "With no evaluation on data.eval, nothing shows how it does on new rows."
            if run.settings
            else ""
        )
    change = (
        f"is {after:.4f}"
        if before is None
        else f"{'fell' if after < before else 'did not fall: it went'} from {before:.4f} to {after:.4f}"
    )
    held_out = run.evaluations.get("held_out") or {
        "rows": run.run.read("identity.json").get("rows", {}).get("eval")
    }
    verdict = f"{who} {_eval_title(run).lower()} loss {change} in {run.result_step:,} steps."
    if held_out.get("rows"):
        verdict += f" {rows_scored(held_out)}"
    if run.eval_rows_trained_on:
        verdict += " So it reflects what was learnt by heart, not how the model does on new rows."
    if run.result_step < run.figures["step"]:
        verdict += (
            f" It got no lower by step {run.figures['step']:,}, so the result is that earlier step."
        )
    elif best != after:
        verdict += f" It was lower before, at {best:.4f}, and best/ holds that step."
    return verdict


def _eval_title(run: Summary) -> str:
    """Return what to call a run's evaluation figures, which are held out only with no overlap."""
    return "Evaluation" if run.eval_rows_trained_on else "Held-out"


def _ranking(runs: Sequence[Summary], names: Sequence[str]) -> str:
    keys, groups = differing(runs), group_names(runs)
    alike = [key for key in keys if len({_setting(run.settings.get(key)) for run in runs}) == 1]
    titles = {
        "step": "Steps",
        "loss": "Last loss",
        "base_eval_loss": "Base's eval loss",
        "best_eval_loss": "Best eval loss",
    }
    titles |= {
        f"eval_{key}": f"Last eval {_lower(title)}"
        for key, title in METRICS.items()
        if key != "loss"
    }
    titles = {
        key: title for key, title in titles.items() if any(key in each.figures for each in runs)
    }
    rows = (
        [
            f"{place} {name}",
            *(_setting(run.settings.get(key), key in alike) for key in keys),
            *(_figure(run.figures.get(key)) for key in titles),
        ]
        for place, run, name in zip(places(groups), runs, names, strict=True)
    )
    return _table(["Run", *keys, *titles.values()], rows) + (
        f"<p>{GROUPS}</p>" if any(groups) else ""
    )


def _settings(run: Summary, differ: Sequence[str]) -> str:
    """The usual ones, and all that are not at their defaults."""
    usual = (
        (*ALWAYS, "adapter.r") if run.settings.get("adapter.method") in ("lora", "dora") else ALWAYS
    )
    changed = [
        key
        for key, value in run.settings.items()
        if value is not None and value != KEYS[key].default
    ]
    keys = [
        key
        for key in dict.fromkeys([*usual, *changed])
        if key not in differ and run.settings.get(key) is not None
    ]
    items = "".join(
        f"<div><dt>{key}</dt><dd>{escape(_setting(run.settings[key]))}</dd></div>" for key in keys
    )
    return (
        f"<h2>{'Settings that they share' if differ else 'Model and settings'}</h2><dl>{items}</dl>"
        if items
        else ""
    )


def _against_the_base(run: Summary, of: str) -> str:
    rows: dict[str, list[float | None]] = {}
    for key, title in METRICS.items():
        if after := run.values(f"eval_{key}"):
            before = run.values(f"base_eval_{key}")
            rows[f"{_eval_title(run)} {_lower(title)}"] = [
                before[0] if before else None,
                run.of_result(f"eval_{key}"),
                (min if key == "loss" else max)(after),
            ]
            if key == "loss" and run.settings.get("objective.kind") == "sft":
                rows["Perplexity"] = [
                    loss and math.exp(min(loss, 700)) for loss in rows[f"{_eval_title(run)} loss"]
                ]
    cells = ([name, *map(_figure, figures)] for name, figures in rows.items())
    start = "At the start" if run.settings.get("adapter.init_from") else "Base"
    return (
        f"<h2>Base against tuned{of}</h2>" + _table(["", start, "Tuned", "At its best"], cells)
        if rows
        else ""
    )


def _scores(run: Summary, of: str) -> str:
    """Apart from the losses: `eval --base` takes every adapter off, also one that the run started from."""
    scores = run.evaluations.get("scores") or {}
    if not scores:
        return ""
    sides = {"Tuned": ""}
    if "base_eval_loss" in scores:
        sides = {
            "Base, with no adapter" if run.settings.get("adapter.init_from") else "Base": "base_"
        } | sides
    rows = [
        [title, *(_figure(scores.get(prefix + key)) for prefix in sides.values())]
        for key, title in TITLES.items()
        if key in scores
    ]
    page = f"<h2>Scores at step {run.result_step:,}{of}</h2>{_table(['', *sides], rows)}<p>{rows_scored(scores)}</p>"
    wrong = [
        [_prompt(each["prompt"]), each["references"][0], _answer(each)]
        for each in scores.get("wrong", ())
    ]
    if wrong:
        page += "<h3>Some wrong answers</h3>" + _table(
            ["Prompt", "Reference", "Answer"], wrong, "texts"
        )
    return page


def _answer(record: Json) -> str:
    return record["answer"] + (CUT if record.get("answer_cut") else "")


def _samples(run: Summary, of: str) -> str:
    answered = run.evaluations.get("samples") or []
    if not answered:
        return ""
    by_prompt: dict[str, dict[int, str]] = {json.dumps(each["prompt"]): {} for each in answered}
    for each in answered:
        by_prompt[json.dumps(each["prompt"])][each["step"]] = _answer(each)
    steps = sorted({each["step"] for each in answered})
    last = run.result_step if run.result_step in steps else steps[-1]
    prompts = {key: _prompt(json.loads(key)) for key in by_prompt}
    rows = ([prompts[key], own.get(0, "–"), own.get(last, "–")] for key, own in by_prompt.items())
    every = (
        [prompts[key], f"{step:,}", answer]
        for key, own in by_prompt.items()
        for step, answer in own.items()
    )
    more = (
        "<details><summary>At each evaluation</summary>"
        + _table(["Prompt", "Step", "Answer"], every, "texts")
        + "</details>"
    )
    return (
        f"<h2>Samples{of}</h2>"
        + _table(["Prompt", "Before", f"After step {last:,}"], rows, "texts")
        + (more if steps[2:] else "")
    )


def _prompt(given: str | list | dict) -> str:
    if isinstance(given, str):
        return given
    messages = given["messages"] if isinstance(given, dict) else given
    return "\n".join(
        f"{each.get('role', each.get('from'))}: {_setting(each.get('content', each.get('value')))}"
        for each in messages
    )


def _memory(runs: Sequence[Summary], names: Sequence[str]) -> str:
    def row(run: Summary, name: str) -> list[str]:
        memory = run.memory
        peaks = memory.get("peak_mib"), memory.get("plan", {}).get("peak_mib")
        ranks = str(len(memory.get("ranks", ())) or "–")
        return [
            name,
            str(memory.get("device", "–")),
            ranks,
            *(f"{peak:,.0f}" if peak else "–" for peak in peaks),
        ]

    known = any(run.memory for run in runs)
    return (
        _table(["Run", "Device", "Ranks", "Peak MiB", "Planned MiB"], map(row, runs, names))
        if known
        else ""
    )


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f'<div class="table {kind}"><table>{line("th", heads)}{"".join(line("td", row) for row in rows)}</table></div>'


def _figure(value: object) -> str:
    return (
        f"{value:,}" if type(value) is int else f"{value:.4f}" if isinstance(value, float) else "–"
    )


def _setting(value: object, whole: bool = False) -> str:
    """A file by its name, unless only its `whole` path tells it from another."""
    if whole:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return Path(value).name if value.startswith("/") and "\n" not in value else value
    if isinstance(value, list):
        return ", ".join(map(_setting, value))
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(
                f"{key}: {_setting(item)}" for key, item in value.items() if item not in (None, {})
            )
            + "}"
        )
    return "–" if value is None else json.dumps(value, default=str)


def _lower(title: str) -> str:
    return title[0].lower() + title[1:]
