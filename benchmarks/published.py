"""The plan's estimate beside runs that others have published. docs/baselines.md has the table.

    python benchmarks/published.py [WORD ...]

Only the runs whose names have one of the words are planned. No GPU and no weights are needed. Each
layout is that of the source's own config, at the commit that published the figure.
"""

import sys
from dataclasses import dataclass

from safetune.cluster.gpus import gpu_ranks
from safetune.recipe.load import load_recipe
from safetune.sizing.child import plan_in_child

TOLERANCE = 0.25
# torchtune's README gives 2 packed rows of 2,048 tokens a GPU, no accumulation, and compilation.
TORCHTUNE = ["data.max_length=2048", "data.packing=true", "train.micro_batch=2"]
COMMON = ["memory.budget=min", "memory.offload_activations=false", "train.steps=10000"]


@dataclass(frozen=True)
class Published:
    name: str
    sets_rates: bool  # or else it tests them
    tokens_per_second: int  # of all GPUs together
    recipe: str  # for the model's shape
    gpu: str
    gpus: int
    layout: list[str]


RUNS = [
    # pytorch/torchtune at 30b8519e8: README.md, and recipes/configs/llama3_1/.
    Published(
        name="torchtune, 8B LoRA",
        sets_rates=True,
        tokens_per_second=3083,
        recipe="llama3_1_8b_qlora",
        gpu="rtx4090",
        gpus=1,
        layout=[
            *TORCHTUNE,
            "train.global_batch=2",
            "model.quantize=none",
            "adapter.r=8",
            "adapter.targets=[q_proj, v_proj]",
        ],
    ),
    # NVIDIA-NeMo/Automodel at 507bfb751: its performance summary, and
    # llama3_1_8b_peft_benchmark.yaml, which has neither checkpointing nor compilation.
    Published(
        name="NeMo Automodel, 8B LoRA",
        sets_rates=True,
        tokens_per_second=12473,
        recipe="llama3_1_8b_qlora",
        gpu="h100-80",
        gpus=1,
        layout=[
            "data.max_length=4096",
            "train.micro_batch=2",
            "train.global_batch=32",
            "model.quantize=none",
            "model.kernels=torch",
            "memory.checkpointing=false",
            "adapter.r=16",
            "adapter.dropout=0.1",
        ],
    ),
    Published(
        name="torchtune, 8B QLoRA",
        sets_rates=False,
        tokens_per_second=2413,
        recipe="llama3_1_8b_qlora",
        gpu="rtx4090",
        gpus=1,
        layout=[*TORCHTUNE, "train.global_batch=2", "adapter.r=8"],
    ),
    Published(
        name="torchtune, 70B LoRA",
        sets_rates=False,
        tokens_per_second=3497,
        recipe="llama3_1_70b_qlora",
        gpu="a100-80",
        gpus=8,
        layout=[
            *TORCHTUNE,
            "train.global_batch=16",
            "model.quantize=none",
            "adapter.r=16",
            "adapter.targets=[q_proj, k_proj, v_proj]",
        ],
    ),
]


def main(words: list[str]) -> int:
    print("| Run | GPUs | Role | Published | Estimated | Error |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    errors = []
    for run in RUNS:
        if words and not any(word in run.name for word in words):
            continue
        target = gpu_ranks(run.gpu, run.gpus)
        plan = plan_in_child(load_recipe(run.recipe, COMMON + run.layout), target)
        estimated = plan["tokens_per_second"]
        error = estimated / run.tokens_per_second - 1
        errors.append(abs(error))
        role = "Sets the rates" if run.sets_rates else "Tests them"
        figures = f"{run.tokens_per_second:,} | {estimated:,.0f} | {error:+.0%}"
        print(f"| {run.name} | {target} | {role} | {figures} |", flush=True)
        print(plan["seconds_by_part"], plan["exposed_seconds"], file=sys.stderr)
    return 0 if max(errors) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
