"""The host waits and launches in a step of a thin mixture on a simulated GPU, beside its plan's.

python benchmarks/expert_launches.py [--card rtx4090] [--experts 8 32 128] [key=value ...]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import cards, jobs, watched
from support.gpu_jobs import GPT_OSS, LENGTH, NF4, QWEN_MOE, Inputs
from support.thin_models import BLOCKS, thin_shape, write_thin_model

# Each format's shipped recipe, whose architecture it borrows, and its overrides.
FORMATS = {"dense": (QWEN_MOE, []), "nf4": (QWEN_MOE, [NF4]), "mxfp4": (GPT_OSS, [])}
EXPERT_WIDTH = 64
PASSES = 2  # forward, and backward with its recompute


def write_job(folder: Path, recipe_name: str, experts: int, rows: str) -> str:
    """Write a thin model, and the recipe for three steps of one row each."""
    shape = thin_shape(recipe_name)
    for key in shape.keys() & {"num_experts", "num_local_experts"}:
        shape[key] = experts
    for key in shape.keys() & {"intermediate_size", "moe_intermediate_size"}:
        shape[key] = EXPERT_WIDTH
    folder.mkdir()
    recipe = {
        "model": {"path": write_thin_model(shape, folder / "model")},
        "data": {"train": rows, "max_length": LENGTH, "shuffle": False},
        "train": {"steps": 3, "global_batch": 1},
        "memory": {"budget": "min"},
        "output": str(folder / "run"),
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))
    return str(folder / "job.yaml")


def describe(result: dict) -> str:
    if "error" in result:
        return result["error"]
    waits = result["waits"]
    of_experts = sum(count for line, count in waits.items() if "experts/routes.py" in line)
    plan = json.loads(Path(result["run"], "memory.json").read_text())["plan"]
    return (
        f"{of_experts / BLOCKS / PASSES:g} waits a layer a pass, {sum(waits.values())} in a step; "
        f"{result['launches']} launches, {plan.get('operations_per_step')} planned"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default=cards.USUAL)
    parser.add_argument("--experts", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = Inputs(folder).rows_file("tokens")
        calls = {}
        for held_as, (recipe_name, overrides) in FORMATS.items():
            for experts in options.experts:
                name = f"{held_as}, {experts} experts"
                recipe = write_job(folder / name, recipe_name, experts, rows)
                calls[name] = (watched.train, recipe, *overrides, *options.overrides)
        for name, [result] in jobs.on_ranks(1, folder, calls, options.card).items():
            print(f"{name}: {describe(result)}")


if __name__ == "__main__":
    main()
