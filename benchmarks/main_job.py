"""The main recipe on two simulated A100s, with a real model and real rows, under both launchers.

    python benchmarks/main_job.py E2E.csv FOLDER

Each run is killed, resumed and merged. Then the same job in fp32 is compared with one on CPU ranks.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import cards, jobs

RECIPE = jobs.ROOT / "recipes/llama7b_lora_zero3.yaml"
LAUNCHERS = {
    "safetune": ("safetune", "train", RECIPE),
    "deepspeed": ("deepspeed", "--num_gpus", 2, jobs.ROOT / "launch/train.py", RECIPE),
}
STEPS, KILLED_AFTER = 6, 3
RACE = "Simulated GPU: a race"


def overrides(rows, run, steps):
    data = [f"data.train={rows}", "data.columns={prompt: mr, completion: ref}", "data.eval=0.003"]
    size = [f"train.steps={steps}", "train.global_batch=4", "train.save_every=2"]
    return ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", *data, *size, f"output={run}"]


def on_cards():
    env = os.environ | cards.environment("a100-40gb", 2)
    env.pop("CUDA_VISIBLE_DEVICES", None)  # DeepSpeed's launcher sets it
    return env


def to_the_end(program, *arguments, env):
    done = jobs.safetune(*arguments, program=program, env=env, timeout=1200)
    return done.stdout + done.stderr


def killed_resumed_and_merged(name, rows, folder):
    run = folder / name
    command = *LAUNCHERS[name], *overrides(rows, run, STEPS)
    job = jobs.Background(run, *command, env=on_cards())
    for rank in job.after_step(KILLED_AFTER, seconds=1200):
        rank.kill()
    _, said = job.ended(120)
    resumed = to_the_end(*command, env=on_cards())
    assert "Resuming from" in resumed, resumed
    said += resumed + to_the_end(
        "safetune", "merge", run, folder / f"{name}-merged", env=on_cards()
    )

    lines = jobs.metrics(run)
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    losses = f"held-out loss {lines[0]['base_eval_loss']:.3f} -> {lines[-1]['eval_loss']:.3f}"
    print(
        f"{name}: {losses}, peak {max(line['peak_mib'] for line in lines):.0f} MiB, "
        f"{said.count(RACE)} races"
    )
    print(*(line for line in said.splitlines() if "Planned peak" in line), sep="\n", flush=True)


def beside_the_cpu(rows, folder):
    losses = {}
    for name, flags in {"cards": [], "cpu": ["--cpu", "--num_gpus=2"]}.items():
        run = folder / f"fp32-{name}"
        said = to_the_end(
            *LAUNCHERS["safetune"],
            *overrides(rows, run, 4),
            "model.dtype=fp32",
            *flags,
            env=on_cards(),
        )
        assert RACE not in said, said
        lines = jobs.metrics(run)
        losses[name] = [*(line["loss"] for line in lines), lines[-1]["eval_loss"]]
    difference = max(abs(one - other) for one, other in zip(*losses.values(), strict=True))
    print(f"In fp32 the losses differ from the CPU's by at most {difference:.1e}.")


if __name__ == "__main__":
    rows_file, output = (Path(argument).absolute() for argument in sys.argv[1:])
    output.mkdir(parents=True)
    for launcher in LAUNCHERS:
        killed_resumed_and_merged(launcher, rows_file, output)
    beside_the_cpu(rows_file, output)
