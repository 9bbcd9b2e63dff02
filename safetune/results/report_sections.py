"""The report's sections. Each function returns HTML, or "" if it has nothing to show.

`suffix` goes after a heading, to say which of several runs the section is about.
"""

import json
import math
from collections.abc import Sequence
from html import escape

from safetune.recipe.best_by import Criterion
from safetune.recipe.load import KEYS
from safetune.recipe.schema import Json
from safetune.results.charts import METRICS, titles_of_metrics
from safetune.results.report_html import MISSING, heading, show_figure, show_setting, table
from safetune.results.scores import TITLES, perplexity, rows_scored
from safetune.results.summary import GROUPS, Summary, differing, group_names, places

CUT = " … [cut]"  # after an answer that ran out of tokens
ALWAYS_SHOWN = (
    "model.path",
    "data.train",
    "data.eval",
    "objective.kind",
    "adapter.method",
    "train.global_batch",
    "train.lr",
)


def ranking(runs: Sequence[Summary], names: Sequence[str]) -> str:
    """Several runs in their order, with the settings in which they differ."""
    titles = {
        "step": "Steps",
        "loss": "Last loss",
        "base_eval_loss": "Base's eval loss",
        "best_eval_loss": "Best eval loss",
    }
    for run in runs:
        titles.setdefault(f"best_{run.best_by}", f"Best eval {run.criterion.name}")
    for key, title in METRICS.items():
        if key != "loss":
            titles[f"eval_{key}"] = f"Last eval {_lowercase_start(title)}"
    if all(run.has_rewards for run in runs):
        titles = {key: title for key, title in titles.items() if not key.endswith("loss")}
    figure_keys = [key for key in titles if any(key in run.figures for run in runs)]
    setting_keys = differing(runs)
    setting_columns = [_setting_column(runs, key) for key in setting_keys]

    groups = group_names(runs)
    rows = []
    for index, place in enumerate(places(groups)):
        row = [f"{place} {names[index]}"]
        row += [column[index] for column in setting_columns]
        row += [show_figure(runs[index].figures.get(key)) for key in figure_keys]
        rows.append(row)
    html = table(["Run", *setting_keys, *(titles[key] for key in figure_keys)], rows)
    if any(groups):
        html += f"<p>{GROUPS}</p>"
    return html


def settings(run: Summary, differing_keys: Sequence[str]) -> str:
    """The main settings, and all that are not at their defaults."""
    keys = list(ALWAYS_SHOWN)
    if run.settings.get("adapter.method") in ("lora", "dora"):
        keys.append("adapter.r")
    keys += [key for key, value in run.settings.items() if value != KEYS[key].default]

    items = ""
    for key in dict.fromkeys(keys):
        value = run.settings.get(key)
        if value is not None and key not in differing_keys:
            items += f"<div><dt>{key}</dt><dd>{escape(show_setting(value))}</dd></div>"
    if not items:
        return ""
    title = "Settings that they share" if differing_keys else "Model and settings"
    return f"{heading(title)}<dl>{items}</dl>"


def base_against_tuned(run: Summary, suffix: str) -> str:
    """Each evaluation metric before training, for the result, and at its best."""
    rows = []
    for key, title in titles_of_metrics([run]).items():
        values = run.values(f"eval_{key}")
        if not values or (key == "loss" and run.has_rewards):
            continue
        before = next(iter(run.values(f"base_eval_{key}")), None)
        best = min(values, key=Criterion(key).as_loss)
        figures = [before, run.of_result(f"eval_{key}"), best]
        rows.append([f"{run.eval_title} {_lowercase_start(title)}", *map(show_figure, figures)])
        if key == "loss" and run.settings.get("objective.kind") == "sft":
            rows.append(["Perplexity", *map(_show_perplexity, figures)])
    if not rows:
        return ""
    start = "At the start" if run.settings.get("adapter.init_from") else "Base"
    return heading(f"Base against tuned{suffix}") + table(["", start, "Tuned", "At its best"], rows)


def scores(run: Summary, suffix: str) -> str:
    """What `eval --metric` stored.

    It stands apart from the losses, since `eval --base` takes off every adapter, also one that the
    run started from.
    """
    stored = run.evaluations.get("scores")
    if not stored:
        return ""
    prefix_by_title = {}
    if "base_eval_loss" in stored:
        base_title = "Base, with no adapter" if run.settings.get("adapter.init_from") else "Base"
        prefix_by_title[base_title] = "base_"
    prefix_by_title["Tuned"] = ""

    rows = []
    for key, title in TITLES.items():
        if key in stored:
            figures = [stored.get(prefix + key) for prefix in prefix_by_title.values()]
            rows.append([title, *map(show_figure, figures)])
    html = heading(f"Scores at step {run.result_step:,}{suffix}")
    html += table(["", *prefix_by_title], rows)
    html += f"<p>{rows_scored(stored)}</p>"

    wrong_rows = [
        [show_prompt(record["prompt"]), record["references"][0], _show_answer(record)]
        for record in stored.get("wrong", ())
    ]
    if wrong_rows:
        html += "<h3>Some wrong answers</h3>"
        html += table(["Prompt", "Reference", "Answer"], wrong_rows, "texts")
    return html


def samples(run: Summary, suffix: str) -> str:
    """The answers to the recipe's `samples`, before and after training."""
    records = run.evaluations.get("samples")
    if not records:
        return ""
    answers: dict[str, dict[int, str]] = {}  # by the prompt as JSON, and by step
    for record in records:
        by_step = answers.setdefault(json.dumps(record["prompt"]), {})
        by_step[record["step"]] = _show_answer(record)
    steps = sorted({record["step"] for record in records})
    final_step = run.result_step if run.result_step in steps else steps[-1]

    before_and_after = []
    at_each_step = []
    for prompt_json, by_step in answers.items():
        prompt = show_prompt(json.loads(prompt_json))
        before_and_after.append([prompt, by_step.get(0, MISSING), by_step.get(final_step, MISSING)])
        at_each_step += [[prompt, f"{step:,}", answer] for step, answer in by_step.items()]

    html = heading(f"Samples{suffix}")
    html += table(["Prompt", "Before", f"After step {final_step:,}"], before_and_after, "texts")
    if len(steps) > 2:
        details = table(["Prompt", "Step", "Answer"], at_each_step, "texts")
        html += f"<details><summary>At each evaluation</summary>{details}</details>"
    return html


def memory(runs: Sequence[Summary], names: Sequence[str]) -> str:
    """Each run's measured peak beside its plan."""
    if not any(run.memory for run in runs):
        return ""
    rows = []
    for run, name in zip(runs, names, strict=True):
        device = str(run.memory.get("device", MISSING))
        ranks = str(len(run.memory.get("ranks", ())) or MISSING)
        peak = _show_mib(run.memory.get("peak_mib"))
        planned = _show_mib(run.memory.get("plan", {}).get("peak_mib"))
        rows.append([name, device, ranks, peak, planned])
    return table(["Run", "Device", "Ranks", "Peak MiB", "Planned MiB"], rows)


def _setting_column(runs: Sequence[Summary], key: str) -> list[str]:
    """Return each run's value in short, or whole if only that tells them apart."""
    values = [run.settings.get(key) for run in runs]
    short = [show_setting(value) for value in values]
    if len(set(short)) > 1:
        return short
    return [json.dumps(value, ensure_ascii=False) for value in values]


def _show_mib(size: float | None) -> str:
    return f"{size:,.0f}" if size else MISSING


def _show_perplexity(loss: float | None) -> str:
    if loss is None or not math.isfinite(loss):
        return MISSING
    return show_figure(perplexity(loss))


def _show_answer(record: Json) -> str:
    if record.get("answer_cut"):
        return record["answer"] + CUT
    return record["answer"]


def show_prompt(prompt: str | list | dict) -> str:
    """A prompt is text, a list of messages, or a row that has such a list."""
    if isinstance(prompt, str):
        return prompt
    messages = prompt["messages"] if isinstance(prompt, dict) else prompt
    lines = []
    for message in messages:
        role = message.get("role", message.get("from"))
        content = message.get("content", message.get("value"))
        lines.append(f"{role}: {show_setting(content)}")
    return "\n".join(lines)


def _lowercase_start(title: str) -> str:
    if title[:2].isupper():  # an abbreviation
        return title
    return title[0].lower() + title[1:]
