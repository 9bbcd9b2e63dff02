"""Plans each shipped GPU recipe with `memory.budget` as `min`, unset and `auto`.

python benchmarks/budgets.py [RECIPE ...]

It prints a Markdown table. It fails if a default is too slow beside `auto`, or if it changes the
recipe and takes too much of its GPU. The figures are estimates, not measurements.
"""

import sys

from safetune.cluster.gpus import gpu_ranks
from safetune.recipe.files import shipped_recipes
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Recipe
from safetune.sizing.child import plan_in_child
from safetune.sizing.records import Plan

MOST_SLOWDOWN = 1.15
MOST_SHARE_OF_GPU = 0.85
HEADING = """\
| Recipe | Peak | Of the GPU | Tokens a second | Against `min` | Against `auto` |
| --- | ---: | ---: | ---: | ---: | ---: |"""


def plan_with(recipe: Recipe, budget: str | None) -> Plan:
    target = gpu_ranks(str(recipe.hardware.gpu), recipe.hardware.num_gpus or 1)
    return plan_in_child(recipe.changed({"memory.budget": budget}), target)


def check(name: str, recipe: Recipe) -> bool:
    """Print the recipe's row, and return whether its default keeps to both limits."""
    lean = plan_with(recipe, "min")
    default = plan_with(recipe, None)
    auto = plan_with(recipe, "auto")
    share = (default["peak_mib"] + default["allowance_mib"]) / default["target"]["capacity_mib"]
    speed_against_lean = lean["seconds_per_step"] / default["seconds_per_step"]
    speed_against_auto = auto["seconds_per_step"] / default["seconds_per_step"]
    is_lean = default["chosen"] == lean["chosen"]
    print(
        f"| `{name}` | {default['peak_mib']:,.0f} | {share:.0%} | "
        f"{default['tokens_per_second']:,.0f} | {speed_against_lean:.2f} | "
        f"{speed_against_auto:.2f} |",
        flush=True,
    )
    fits = is_lean or round(share, 3) <= MOST_SHARE_OF_GPU
    return fits and 1 / speed_against_auto <= MOST_SLOWDOWN


def main(names: list[str]) -> None:
    recipes = {name: load_recipe(name) for name in names or (p.stem for p in shipped_recipes())}
    print(HEADING)
    failed = [
        name for name, recipe in recipes.items() if recipe.hardware.gpu and not check(name, recipe)
    ]
    if failed:
        sys.exit(f"Beyond the limits: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
