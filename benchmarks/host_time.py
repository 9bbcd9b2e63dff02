"""What Python costs: a step's thread time beside plain PEFT with checkpointing.

The model is so thin that its arithmetic takes no time.

    python benchmarks/host_time.py [--ranks N] [--profile] [key=value ...]

The Llama has 32 blocks and is 16 wide. Each rank takes one row of 12 tokens. The sides alternate in
one process.
"""

import argparse
import cProfile
import json
import pstats
import statistics
import tempfile
import time
from pathlib import Path

from safetune.cluster.launch import leave_outcome, run_children, start_as_child
from safetune.cluster.topology import topology

SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 43,
    "num_hidden_layers": 32,
    "num_attention_heads": 2,
}
SHAPE |= {"model_type": "llama", "vocab_size": 64}
IDS, REPEATS = list(range(3, 15)), 15


def on_a_rank(overrides: list[str], profile: bool) -> dict[str, list[float]]:
    from safetune.cluster.environment import configure, quieten

    configure(cpu=True)
    quieten()
    import peft
    import torch
    import transformers as hf

    from safetune.cluster.ranks import join, target_of
    from safetune.compat.transformers import enable_checkpointing
    from safetune.recipe.load import load_recipe
    from safetune.sizing.blank import shape_only_job
    from safetune.training.tuner import Tuner

    with tempfile.TemporaryDirectory() as folder:
        values = {
            "model": {"path": "thin", "shape": SHAPE},
            "data": {"train": "none/none"},
            "memory": {"meter": False},
        }
        Path(folder, "job.yaml").write_text(json.dumps(values))
        recipe, ranks = load_recipe(Path(folder, "job.yaml"), overrides), join(600)
    job = shape_only_job(recipe, target_of(ranks))
    base = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**SHAPE))
    enable_checkpointing(base)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    ).train()
    trained, batch = [p for p in model.parameters() if p.requires_grad], torch.tensor([IDS])
    optimizer, tuner = torch.optim.AdamW(trained, fused=True), Tuner(job, ranks)

    def plain() -> None:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    sides = {"plain": plain, "ours": lambda: tuner.step([{"input_ids": IDS}] * ranks.size)}
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(2 + REPEATS):
        for side, step in sides.items():
            began = time.thread_time()
            step()
            seconds[side].append(time.thread_time() - began)
    if profile:
        with cProfile.Profile(time.thread_time) as profiler:
            sides["ours"]()
        if ranks.first:
            pstats.Stats(profiler).sort_stats("cumulative").print_stats(70)
    return {side: times[2:] for side, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    request, env = (
        {"overrides": options.overrides, "profile": options.profile},
        {"OMP_NUM_THREADS": "1"},
    )
    seconds = run_children("benchmarks.host_time", request, options.ranks, env)
    ratios = [ours / plain for ours, plain in zip(seconds["ours"], seconds["plain"], strict=True)]
    ours, plain = (1000 * statistics.median(seconds[side]) for side in ("ours", "plain"))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"{ours:.0f} ms against {plain:.0f}: "
        f"{statistics.median(ratios):.2f} times plain PEFT's ({spread})"
    )


if __name__ == "__main__":
    if topology().launched:
        result = on_a_rank(**start_as_child())
        if topology().rank == 0:
            leave_outcome({"result": result})
    else:
        main()
