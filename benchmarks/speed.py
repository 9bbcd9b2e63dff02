"""Times safetune and the peer by turns, on two real ranks in fp32.

Both have the same threads, allocator and meter.

    pip install -e ".[benchmark]"
    python benchmarks/speed.py steps MODEL [--tokens 256] [--quantize nf4] [--expert_r R]
        [--steps 3] [--repeats 5] [--no_budget]
    python benchmarks/speed.py epoch E2E.csv [--rows N] [--sides NAME ...] [--repeats 1]

`steps` gives each rank one full row, and leaves out each launch's first step. `epoch` trains GPT-2
for one epoch and measures each adapter on rows whose `mr` it never saw. Neither counts loading or
saving.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

import safetune
from safetune.cluster.launch import run_children
from safetune.cluster.machine import visible_gpus
from safetune.recipe.load import load_recipe
from safetune.run import Run

HERE, RANKS = Path(__file__).parent, 2
# A pack of 512 tokens holds about eight rows, so every side takes about as many steps.
ROWS = ["train.global_batch=16", "train.micro_batch=8"]
PACKS = ["data.packing=true", "data.max_length=512", "train.global_batch=2"]
EPOCH_SIDES = {
    "peer": ROWS,
    "safetune": [],
    "safetune, budget": ["memory.budget=auto"],
    "peer, packing": PACKS,
    "safetune, packing": PACKS,
}


def write_job(folder: Path, model: str, rows: list[dict], **train: object) -> Path:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": {"path": model, "dtype": "fp32"},
        "data": {"train": "rows.jsonl"},
        "train": train,
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))
    return folder / "job.yaml"


def run_peer(job: Path, overrides: list[str], **options: bool) -> tuple[list[float], float]:
    """Each step's seconds, and the peak in MiB."""
    request = {
        "recipe": load_recipe(job, overrides).model_dump(),
        "cpu": not visible_gpus(),
        **options,
    }
    record = run_children("peer", request, RANKS, {"PYTHONPATH": str(HERE)})
    return record["seconds"], record["peak_mib"]


def run_ours(job: Path, overrides: list[str]) -> tuple[list[float], float]:
    run = Run(safetune.train(job, overrides, num_gpus=RANKS, fresh=True))
    return [line["seconds"] for line in run.metrics()], run.read("memory.json")["peak_mib"]


def step_time(seconds: list[float]) -> float:
    """The mean of a launch's steps, without the first, which warms up."""
    return statistics.mean(seconds[1:])


def steps(options: argparse.Namespace, folder: Path) -> None:
    draw, count = random.Random(0), options.steps * RANKS
    rows = [
        {"input_ids": [draw.randrange(3, 250) for _ in range(options.tokens)]} for _ in range(count)
    ]
    job = write_job(folder, options.model, rows, steps=options.steps, global_batch=RANKS)
    same = [
        f"data.max_length={options.tokens}",
        f"model.quantize={options.quantize}",
        f"output={folder / 'run'}",
    ]
    same += [f"adapter.expert_r={options.expert_r}"]
    launches: dict[str, list] = {
        "tuned peer": [],
        "safetune": [],
        "safetune in the peer's memory": [],
    }
    for repeat in range(1, options.repeats + 1):
        peer, ours, budgeted = launches.values()
        peer.append(run_peer(job, same, tuned=True))
        ours.append(run_ours(job, same))
        if not options.no_budget:
            budgeted.append(run_ours(job, [*same, f"memory.budget={peer[-1][1]:.0f}MiB"]))
        for side, results in launches.items():
            if results:
                seconds, peak = results[-1]
                step = step_time(seconds)
                print(f"repeat {repeat}, {side}: {step:.2f} s, {peak:,.0f} MiB", flush=True)
    for side, results in launches.items():
        if not results:
            continue
        times = [step_time(seconds) for seconds, _ in results]
        ratios = [step_time(theirs) / own for (theirs, _), own in zip(peer, times, strict=True)]
        print(
            f"{side}: {statistics.median(times):.1f} s a step, "
            f"{max(peak for _, peak in results):,.0f} MiB, "
            f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to "
            f"{max(ratios):.2f})"
        )


def epoch(options: argparse.Namespace, folder: Path) -> None:
    import peft
    import torch
    import transformers as hf
    from held_out import MODEL, as_tokens, loss_on, split

    seen, held_out = split(options.file, random.Random(0))
    seen = random.Random(1).sample(seen, options.rows or len(seen))
    job = write_job(folder, MODEL, [as_tokens(row) for row in seen], lr=5e-4, schedule="linear")
    for index, side in enumerate(options.sides * options.repeats):
        overrides = [*EPOCH_SIDES[side], f"output={folder / str(index)}"]
        seconds, peak = (
            run_peer(job, overrides, tuned=False, save=True)
            if "peer" in side
            else run_ours(job, overrides)
        )
        model = peft.PeftModel.from_pretrained(
            hf.AutoModelForCausalLM.from_pretrained(MODEL), folder / f"{index}/adapter"
        )
        with torch.no_grad():
            loss = loss_on(model.eval(), held_out)
        print(
            f"{side}: {sum(seconds):,.0f} s for {len(seen):,} rows in {len(seconds)} steps "
            f"(median {statistics.median(seconds):.1f} s), {peak:,.0f} MiB, "
            f"held-out loss {loss:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("steps")).set_defaults(measure=steps)
    command.add_argument("model")
    command.add_argument("--tokens", type=int, default=256)
    command.add_argument("--quantize", default="none")
    command.add_argument("--expert_r", default="null")
    command.add_argument("--steps", type=int, default=3)
    command.add_argument("--repeats", type=int, default=5)
    command.add_argument("--no_budget", action="store_true", help="skip the third side")
    (command := commands.add_parser("epoch")).set_defaults(measure=epoch)
    command.add_argument("file", type=Path)
    command.add_argument("--rows", type=int, help="a seeded sample of the training rows")
    command.add_argument("--sides", nargs="+", choices=EPOCH_SIDES, default=list(EPOCH_SIDES))
    command.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.measure(arguments, Path(scratch))
