"""Draws memory against a row's length, for safetune and the tuned peer.

The job is Llama 3.1 8B with QLoRA on one GPU.

pip install -e ".[benchmark]"
python benchmarks/long_rows.py

The peer is rehearsed as compare.py rehearses it. safetune is planned.
"""

import json
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from safetune.cluster.gpus import gpu_ranks
from safetune.cluster.launch import run_children
from safetune.recipe.load import load_recipe
from safetune.sizing.child import plan_in_child

HERE = Path(__file__).parent
LENGTHS = 2048, 8192, 32768, 131072
SIDES = {"TRL, tuned": "#7d8694", "safetune": "#2374d8", "safetune, offloading": "#8fbdf5"}


def peak_mib(side: str, length: int) -> float:
    same = [
        "model.dtype=bf16",
        "train.global_batch=1",
        "train.steps=2",
        "data.eval=null",
        "memory.budget=min",
        f"data.max_length={length}",
    ]
    recipe = load_recipe(
        "llama3_1_8b_qlora_128k", [*same, f"memory.offload_activations={'offloading' in side}"]
    )
    target = gpu_ranks("a100-80", 1)
    if side.startswith("safetune"):
        return plan_in_child(recipe, target)["peak_mib"]
    request = {"recipe": recipe.model_dump(), "cpu": True, "target": asdict(target), "tuned": True}
    return run_children("peer", request, 1, {"PYTHONPATH": str(HERE), "THP_MEM_ALLOC_ENABLE": "0"})[
        "peak_mib"
    ]


def draw(results: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for side, colour in SIDES.items():
        peaks = [peak / 1024 for peak in results[side]]
        axes.plot(LENGTHS, peaks, "o-", color=colour, label=side)
        axes.annotate(
            f"{peaks[-1]:.1f}",
            (LENGTHS[-1], peaks[-1]),
            (6, -3),
            textcoords="offset points",
            fontsize=8,
        )
    axes.set_xticks(LENGTHS[1:], [f"{length:,}" for length in LENGTHS[1:]])
    axes.set(xlabel="tokens in the row", ylabel="peak GiB of tensors", ylim=0)
    axes.set_title(
        "Llama 3.1 8B, nf4, r=32, one card. Rehearsed or planned on a CPU, not on a GPU.",
        fontsize=10,
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    found = {side: [peak_mib(side, length) for length in LENGTHS] for side in SIDES}
    (HERE / "results/long_rows.json").write_text(json.dumps({"tokens": LENGTHS, **found}) + "\n")
    draw(found, HERE.parent / "docs/long-rows.png")
