"""The facts for a model card, as its run's records have them now."""

from pathlib import Path

from safetune.export.model_card import (
    facts_in,
    facts_of,
    model_card,
    read_card,
    training_facts,
    with_facts,
)
from safetune.recipe.load import load_stored_recipe
from safetune.recipe.schema import Recipe
from safetune.results.charts import METRICS
from safetune.results.report_html import show_figure
from safetune.results.saved_step import step_of, summary_of
from safetune.results.scores import TITLES, rows_scored
from safetune.results.summary import Summary


def current_card(recipe: Recipe, folder: Path) -> str:
    """Return the folder's model card, with its facts brought up to date."""
    facts = current_facts(recipe, folder)
    card = read_card(folder)
    if card:
        return with_facts(card, facts)
    return model_card(recipe, facts)


def current_facts(recipe: Recipe, folder: Path) -> str:
    """Return a card's facts from the folder's run. Without a run, they are those of its card."""
    run = summary_of(folder)
    if run is None:
        facts = facts_in(read_card(folder))
        is_its_own_base = recipe.adapter.method == "none"
        if facts or is_its_own_base:
            return facts
        return facts_of(recipe.model, {})
    step = step_of(folder, run)
    # The user's overrides say where things are now, and not how they were trained.
    as_trained = load_stored_recipe(run.run.folder / "recipe.yaml")
    return training_facts(as_trained, step, _scores_section(run, step))


def _scores_section(run: Summary, step: int) -> str:
    """Return a model card's table of what was measured at this step, in Markdown."""
    first_line = next(iter(run.lines), {})
    line = next((line for line in run.lines if line["step"] == step), {})
    rows = {}
    titles = METRICS | TITLES
    titles.setdefault(run.criterion.name, run.criterion.name)  # such as a function of the user's
    for key, title in titles.items():
        if line.get(f"eval_{key}") is not None:
            rows[title] = first_line.get(f"base_eval_{key}"), line[f"eval_{key}"]
    measured_on = run.evaluations.get("held_out", {})

    stored = run.evaluations.get("scores")
    if stored and step == run.result_step:
        measured_on = stored
        for key, title in TITLES.items():
            if key in stored:
                rows[title] = stored.get(f"base_{key}"), stored[key]
    if not rows:
        return "## Scores\n\nThese weights were not evaluated on held-out rows.\n\n"

    lines = ["## Scores", "", "| Measure | Before | After |", "| --- | ---: | ---: |"]
    for title, (before, after) in rows.items():
        lines.append(f"| {title} | {show_figure(before)} | {show_figure(after)} |")
    if measured_on.get("rows"):
        lines += ["", rows_scored(measured_on)]
    return "\n".join(lines) + "\n\n"
