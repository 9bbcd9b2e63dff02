"""Stored figures of memory and of a step's work, in baselines/ beside each recipe. They catch a costly upgrade."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from safetune.cluster.cards import cpu_ranks, named_card
from safetune.cluster.machine import visible_gpus
from safetune.disk import write_text
from safetune.errors import UserError
from safetune.recipe.files import find_recipe, shipped_recipes
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Json, Recipe
from safetune.sizing.child import in_child, plan_in_child

FORMAT = 1
TOLERANCE = 0.02
LEAST = 1
COUNTS = {
    "sent_mib_per_step": "MiB sent",
    "collectives_per_step": "collectives",
    "operations_per_step": "operations",
}


def baseline_file(recipe: Path) -> Path:
    return recipe.parent / "baselines" / f"{recipe.stem}.json"


def read_baseline(recipe: Path) -> Json:
    """`rehearsed` figures, and apart from them `measured` ones for each kind of real hardware."""
    path = baseline_file(recipe)
    empty: Json = {"format": FORMAT, "rehearsed": None, "measured": {}}
    try:
        stored: Json = json.loads(path.read_text()) if path.exists() else empty
        newer = stored["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or remove it and pass --update.") from None
    if newer:
        raise UserError(
            f"{path} has format {stored['format']}, and this safetune reads {FORMAT}. Upgrade it."
        )
    return stored


def check_baselines(names: Sequence[str], update: bool, on_gpus: Callable[[Recipe], Json]) -> bool:
    paths = [find_recipe(name) for name in names] or [
        p for p in shipped_recipes() if baseline_file(p).exists()
    ]
    recipes = {path: (load_recipe(path), read_baseline(path)) for path in paths}
    for path, (_, stored) in recipes.items():
        if not (update or stored["rehearsed"] or stored["measured"]):
            raise UserError(f"{path} has no baseline yet. Pass --update to store one.")
    gpus, failed = visible_gpus(), []
    for path, (recipe, stored) in recipes.items():
        ranks = recipe.hardware.num_gpus or 1
        target = named_card(recipe.hardware.gpu, ranks) if recipe.hardware.gpu else cpu_ranks(ranks)
        plan: Json = dict(plan_in_child(recipe, target))
        recipe = recipe.changed(plan["chosen"])
        real = (
            target.gpu and len(gpus) >= ranks and abs(gpus[0].mib / target.capacity_mib - 1) < 0.05
        )
        record = on_gpus(recipe) if real else in_child("rehearse", recipe, target)
        now = {key: record[key] for key in ("peak_mib", "host_mib", "phases", "device", "versions")}
        now |= {
            key: plan[key] for key in COUNTS
        }  # of a whole step, which a rehearsal does not take
        if target.gpu:
            now["headroom_mib"] = round(
                target.capacity_mib - now["peak_mib"] - target.allowance_mib(now["peak_mib"])
            )
        place, key = (stored["measured"], now["device"]) if real else (stored, "rehearsed")
        if not _compare(path.stem, place.get(key), now):
            failed.append(path.stem)
        if update:
            place[key] = now
            write_text(baseline_file(path), json.dumps(stored, indent=2, ensure_ascii=False) + "\n")
    over = f"Over the baseline by more than {TOLERANCE:.0%}: {', '.join(failed)}."
    print("Stored." if update else over if failed else "Every baseline holds.")
    return update or not failed


def _compare(name: str, then: Json | None, now: Json) -> bool:
    print(f"{name} ({now['device']})\n  {'MiB':<12}{'stored':>10}{'now':>10}{'change':>10}")
    before = {**then["phases"], "peak": then["peak_mib"], "host": then["host_mib"]} if then else {}
    after = {**now["phases"], "peak": now["peak_mib"], "host": now["host_mib"]}
    before |= {
        name: then[key] for key, name in COUNTS.items() if then and key in then
    }  # older files have none
    after |= {name: now[key] for key, name in COUNTS.items()}
    holds = True
    for phase, size in after.items():
        if phase not in before:
            print(f"  {phase:<12}{'–':>10}{size:>10,.0f}")
            continue
        over = (change := size - before[phase]) > max(TOLERANCE * before[phase], LEAST)
        print(
            f"  {phase:<12}{before[phase]:>10,.0f}{size:>10,.0f}{change:>+10,.0f}{'  OVER' if over else ''}"
        )
        holds &= not over
    for library, version in now["versions"].items():
        if then and then["versions"].get(library) != version:
            print(f"  {library} was {then['versions'].get(library)}, and is {version}")
    if not then:
        print("  Nothing is stored for this device yet.")
    print(
        f"  Headroom on the card: {now['headroom_mib']:,} MiB\n" if "headroom_mib" in now else "",
        flush=True,
    )
    return holds
