"""Kills a job at seeded random moments, and resumes it each time.

A third of the kills or more come inside a save.

    python benchmarks/kills.py [--kills 50] [--ranks 2]

It must end with the bytes of an unbroken run's adapter, and with each step once in metrics.jsonl.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TINY = Path(__file__).parent.parent / "tests/format1"


def steps_in(run: Path) -> list[int]:
    path = run / "metrics.jsonl"
    return (
        [json.loads(line)["step"] for line in path.read_text().split("\n")[:-1]]
        if path.exists()
        else []
    )


def main(kills: int, ranks: int, folder: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # the model is tiny
    total, draw, run = 6 * kills, random.Random(0), folder / "killed"
    settings = (
        f"train.steps={total} train.save_every=1 train.warmup_steps=5 data.shuffle=true "
        f"adapter.dropout=0.1"
    )
    command = [
        sys.executable,
        "-m",
        "safetune",
        "train",
        TINY / "recipe.yaml",
        *settings.split(),
        f"--num_gpus={ranks}",
    ]
    subprocess.run(
        [*command, f"output={folder / 'unbroken'}"], check=True, stdout=subprocess.DEVNULL
    )
    inside = 0
    for kill in range(kills):
        job = subprocess.Popen(
            [*command, f"output={run}"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert job.stdout.readline().startswith(b"step"), f"it did not resume after kill {kill}"
        family = psutil.Process(job.pid).children(recursive=True)
        first_rank = min(family, key=lambda process: process.pid)
        time.sleep(draw.uniform(0, 0.1))
        if inside < (kill + 1) / 3:
            while not list(run.glob("checkpoints/.step-*")) and job.poll() is None:
                pass
            time.sleep(draw.uniform(0, 0.005))
        for process in first_rank, job:
            process.kill()
        job.wait()
        while any(process.is_running() and process.status() != "zombie" for process in family):
            time.sleep(0.01)
        inside += bool(list(run.glob("checkpoints/.step-*")))
        steps = steps_in(run)
        assert steps == list(range(1, len(steps) + 1)) and len(steps) < total
    subprocess.run([*command, f"output={run}"], check=True, stdout=subprocess.DEVNULL)
    adapters = {
        (folder / name / "adapter/adapter_model.safetensors").read_bytes()
        for name in ("killed", "unbroken")
    }
    assert len(adapters) == 1 and steps_in(run) == list(range(1, total + 1))
    print(
        f"{kills} kills, {inside} inside a save: the same adapter, and each of {total} steps once."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.kills, arguments.ranks, arguments.folder or Path(scratch))
