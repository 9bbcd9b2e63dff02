"""Measures safetune and the peer on the same jobs, and draws the README's chart.

    pip install -e ".[benchmark]"
    python benchmarks/compare.py [JOB ...] [--gpus]

Each job is rehearsed as rank 0 of 8. With --gpus it runs for real on this machine's GPUs, and the
figures go to a file of their own.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from safetune import SafetuneError
from safetune.cluster.gpus import gpu_ranks
from safetune.cluster.launch import run_children
from safetune.cluster.machine import visible_gpus
from safetune.recipe.load import load_recipe
from safetune.sizing.child import rehearse_in_child

HERE = Path(__file__).parent
JOBS = {
    "7B LoRA": "llama7b_lora_zero3",
    "7B QLoRA": "llama7b_qlora",
    "30B LoRA": "llama30b_lora",
    "30B QLoRA": "llama30b_qlora",
}
COLOURS = {
    "peer, as documented": "#c4c9d1",
    "peer, tuned": "#7d8694",
    "safetune": "#2374d8",
    "safetune, offloading": "#8fbdf5",
}


def measure(job: str, side: str, gpus: int, objective: str = "sft") -> dict:
    ranks, offload = gpus or 8, f"memory.offload_activations={'offloading' in side}"
    recipe = load_recipe(
        JOBS[job], ["model.dtype=bf16", f"train.global_batch={ranks}", "data.eval=null", offload]
    )
    recipe = recipe.changed({"train.steps": 3, "objective.kind": objective})
    target = gpu_ranks("a100-80", ranks)
    request = {"recipe": recipe.model_dump(), "cpu": not gpus}
    try:
        if side.startswith("peer"):
            request |= {"target": asdict(target), "tuned": "tuned" in side}
            record = run_children(
                "peer", request, gpus or 1, {"PYTHONPATH": str(HERE), "THP_MEM_ALLOC_ENABLE": "0"}
            )
        elif gpus:
            record = run_children(
                "safetune.jobs", request | {"verb": "measure", "options": {}}, gpus, {}
            )
        else:
            record = rehearse_in_child(recipe, target)
    except SafetuneError as error:
        return {"failed": str(error).splitlines()[-1]}
    return {key: record[key] for key in ("peak_mib", "phases")} | record.get("traffic", {})


def draw(results: dict, path: Path) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, (side, colour) in enumerate(COLOURS.items()):
        peaks = [results[job].get(side, {}).get("peak_mib", 0) / 1024 for job in results]
        bars = axes.bar(
            [index + (place - 1.5) * 0.21 for index in range(len(results))],
            peaks,
            0.2,
            color=colour,
            label=side,
        )
        axes.bar_label(bars, [f"{peak:.1f}" if peak else "" for peak in peaks], fontsize=8)
    axes.set_xticks(range(len(results)), results)
    axes.set_ylabel("peak GiB of tensors, one rank")
    axes.set_title(
        "Llama on 8 ranks, 2,048 tokens each. Rehearsed on a CPU, not measured on GPUs.",
        fontsize=10,
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--gpus", action="store_true")
    arguments = parser.parse_args()
    cards = visible_gpus() if arguments.gpus else []
    if arguments.gpus and not cards:
        parser.error("--gpus needs a GPU")
    path = HERE / "results" / (f"{len(cards)}x {cards[0][0]}.json" if cards else "rehearsed.json")
    path.parent.mkdir(exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {job: {} for job in JOBS}
    for job in arguments.jobs:
        for side in COLOURS:
            results[job][side] = measure(job, side, len(cards))
            print(f"{job}, {side}: {results[job][side]}", flush=True)
            path.write_text(json.dumps(results, indent=1) + "\n")
    if not cards:
        draw(results, HERE.parent / "docs/memory.png")
