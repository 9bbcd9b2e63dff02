"""Stored figures of a recipe's memory and of a step's work, which catch a costly upgrade.

They are kept in baselines/ beside the recipe.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from safetune.cluster.gpus import Target, cpu_ranks, gpu_ranks
from safetune.cluster.machine import visible_gpus
from safetune.compat.versions import library_versions
from safetune.disk import write_text
from safetune.errors import UserError
from safetune.recipe.files import find_recipe, shipped_recipes
from safetune.recipe.load import load_recipe
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Json, Recipe
from safetune.sizing.child import plan_in_child, rehearse_in_child

FORMAT = 1
TOLERANCE = 0.02
LEAST_RISE = 1  # MiB, or of a count. A smaller rise never fails
SAME_GPU_TOLERANCE = 0.05  # a GPU whose memory is this near to the recipe's is taken for it
MEMORY_KEYS = ("peak_mib", "host_mib", "phases", "device", "versions")
# The keys of a plan that a baseline stores, with their labels in the printed table.
COUNT_LABELS = {
    "sent_mib_per_step": "MiB sent",
    "collectives_per_step": "collectives",
    "operations_per_step": "operations",
    "moved_mib_per_step": "MiB moved",
}

MeasureOnGpus = Callable[[Recipe], Json]  # runs a recipe on real GPUs, and returns its memory.json


def baseline_file(recipe: Path) -> Path:
    """Return the place of a recipe file's baseline."""
    return recipe.parent / "baselines" / f"{recipe.stem}.json"


def read_baseline(recipe: Path) -> Json:
    """Return a recipe file's baseline, which is empty if none is stored.

    It has `rehearsed` figures, and apart from them `measured` ones for each kind of real hardware.
    """
    path = baseline_file(recipe)
    if not path.exists():
        return {"format": FORMAT, "rehearsed": None, "measured": {}}
    try:
        stored: Json = json.loads(path.read_text())
        is_newer = stored["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or remove it and pass --update.") from None
    if is_newer:
        raise UserError(
            f"{path} has format {stored['format']}, and this safetune reads {FORMAT}. Upgrade it."
        )
    return stored


def check_baselines(names: Sequence[str], update: bool, on_gpus: MeasureOnGpus) -> bool:
    """Measure the named recipes again, and print how they differ from their baselines.

    With no names, it takes all shipped recipes that have one. With `update`, the new figures are
    stored. Returns False if a figure has risen by more than the tolerance and was not stored.
    """
    paths = [find_recipe(name) for name in names]
    if not paths:
        paths = [path for path in shipped_recipes() if baseline_file(path).exists()]

    # Every file is read first, so that a mistake in the last does not show only after minutes.
    recipes = {path: _lean_unless_set(load_recipe(path)) for path in paths}
    baselines = {path: read_baseline(path) for path in paths}
    for path, baseline in baselines.items():
        if not (update or baseline["rehearsed"] or baseline["measured"]):
            raise UserError(f"{path} has no baseline yet. Pass --update to store one.")

    failed = []
    for path, baseline in baselines.items():
        holds = _check_recipe(path.stem, recipes[path], baseline, on_gpus)
        if not holds:
            failed.append(path.stem)
        if update:
            text = json.dumps(baseline, indent=2, ensure_ascii=False)
            write_text(baseline_file(path), f"{text}\n")

    if update:
        print("Stored.")
        return True
    if failed:
        print(f"Over the baseline by more than {TOLERANCE:.0%}: {', '.join(failed)}.")
        return False
    print("Every baseline holds.")
    return True


def _lean_unless_set(recipe: Recipe) -> Recipe:
    """An unset budget would spend on speed whatever an upgrade saves, and so hide what it costs."""
    return recipe.changed({"memory.budget": recipe.memory.budget or LEAN})


def _check_recipe(name: str, recipe: Recipe, baseline: Json, on_gpus: MeasureOnGpus) -> bool:
    """Measure a recipe, and put the figures in `baseline`. Returns whether the old ones held."""
    target = _target_of(recipe)
    plan: Json = dict(plan_in_child(recipe, target))
    recipe = recipe.changed(plan["chosen"])
    if _is_at_hand(target):
        figures = _figures(on_gpus(recipe), plan, target)
        stored = baseline["measured"].get(figures["device"])
        baseline["measured"][figures["device"]] = figures
    else:
        figures = _figures(_memory_without_gpus(recipe, plan, target), plan, target)
        stored = baseline.get("rehearsed")
        baseline["rehearsed"] = figures
    return _print_comparison(name, stored, figures)


def _memory_without_gpus(recipe: Recipe, plan: Json, target: Target) -> Json:
    """Return the `MEMORY_KEYS` of a rehearsal, or for a job with its weights on disk of its plan.

    Such a job takes all of a step's rows through a very large model, which is too slow to rehearse.
    """
    if not recipe.zero.weights_on_disk:
        return rehearse_in_child(recipe, target)
    return {
        "peak_mib": plan["peak_mib"],
        "host_mib": plan["offloaded_mib"],
        "phases": plan["phases"],
        "device": f"a plan for {target}",
        "versions": library_versions(),
    }


def _target_of(recipe: Recipe) -> Target:
    ranks = recipe.hardware.num_gpus or 1
    if recipe.hardware.gpu:
        return gpu_ranks(recipe.hardware.gpu, ranks)
    return cpu_ranks(ranks)


def _is_at_hand(target: Target) -> bool:
    """Return whether this machine has the target's GPUs."""
    gpus = visible_gpus()
    if not target.gpu or len(gpus) < target.ranks:
        return False
    return abs(gpus[0].mib / target.capacity_mib - 1) < SAME_GPU_TOLERANCE


def _figures(memory: Json, plan: Json, target: Target) -> Json:
    """Return what a baseline stores of a run's memory.json and of its plan."""
    figures = {key: memory[key] for key in MEMORY_KEYS}
    # The counts are the plan's, since a rehearsal's step is shorter than the recipe's.
    figures |= {key: plan[key] for key in COUNT_LABELS}
    if target.gpu:
        peak_mib = memory["peak_mib"]
        headroom_mib = target.capacity_mib - peak_mib - target.allowance_mib(peak_mib)
        figures["headroom_mib"] = round(headroom_mib)
    return figures


def _table_rows(figures: Json) -> dict[str, float]:
    rows = {**figures["phases"], "peak": figures["peak_mib"], "host": figures["host_mib"]}
    for key, label in COUNT_LABELS.items():
        if key in figures:  # older files lack some or all of the counts
            rows[label] = figures[key]
    return rows


def _print_comparison(name: str, stored: Json | None, now: Json) -> bool:
    """Print a recipe's table. Returns whether every figure is within the tolerance."""
    print(f"{name} ({now['device']})")
    print(f"  {'MiB':<12}{'stored':>13}{'now':>13}{'change':>13}")
    stored_rows = _table_rows(stored) if stored else {}
    holds = True
    for label, value in _table_rows(now).items():
        if label not in stored_rows:
            print(f"  {label:<12}{'–':>13}{value:>13,.0f}")
            continue
        before = stored_rows[label]
        change = value - before
        row = f"  {label:<12}{before:>13,.0f}{value:>13,.0f}{change:>+13,.0f}"
        if change > max(TOLERANCE * before, LEAST_RISE):
            holds = False
            row += "  OVER"
        print(row)

    if stored:
        _print_changed_versions(stored["versions"], now["versions"])
    else:
        print("  Nothing is stored for this device yet.")
    if "headroom_mib" in now:
        print(f"  Headroom on the card: {now['headroom_mib']:,} MiB")
    print(flush=True)
    return holds


def _print_changed_versions(stored: dict[str, str], now: dict[str, str]) -> None:
    for library, version in now.items():
        if stored.get(library) != version:
            print(f"  {library} was {stored.get(library)}, and is {version}")
