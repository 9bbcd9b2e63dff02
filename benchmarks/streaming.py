"""Compares the start and the memory of runs that stream 10,000 and 10 million rows.

    python benchmarks/streaming.py MODEL FOLDER [--rows 10000000] [--repeats 3] [--resume]

FOLDER gets the two corpora, about 1 GB, and the runs. Each run has an empty token cache. With
`--resume`, a run on one rank is killed and resumed on two, and compared with an unbroken one.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

SMALL = 10_000
WORDS = [
    "the",
    "a",
    "parcel",
    "order",
    "is",
    "was",
    "late",
    "sent",
    "lost",
    "found",
    "today",
    "again",
    "to",
    "from",
    "our",
    "your",
]


def write_corpus(path: Path, rows: int) -> None:
    if path.exists():
        return
    draw = random.Random(0)
    sentences = [" ".join(draw.choices(WORDS, k=draw.randint(8, 24))) for _ in range(SMALL)]
    with path.open("w") as file:
        for number in range(rows):
            file.write(f'{{"text": "{number} {sentences[number % SMALL]}"}}\n')


def start(model: str, corpus: Path, output: Path, *more: str) -> psutil.Popen:
    recipe = {
        "output": str(output),
        "model": {"path": model, "dtype": "fp32"},
        "data": {"train": str(corpus), "streaming": True, "packing": True, "max_length": 256},
        "train": {"steps": 5, "global_batch": 8, "lr": 0.01},
        "memory": {"preflight": False},
    }
    file = output.with_suffix(".yaml")
    file.write_text(json.dumps(recipe))
    cache = output.parent / "cache"
    shutil.rmtree(cache / "data", ignore_errors=True)
    command = [sys.executable, "-m", "safetune", "train", str(file), "--cpu", *more]
    environment = os.environ | {"SAFETUNE_CACHE": str(cache)}
    return psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)


def losses(output: Path) -> list[float]:
    path = output / "metrics.jsonl"
    if not path.exists():
        return []
    return [json.loads(line)["loss"] for line in path.read_text().split("\n")[:-1]]


def measure(model: str, corpus: Path, output: Path) -> tuple[float, float, float]:
    """Return the seconds and CPU seconds until the first step is logged, and the peak MiB.

    The peak is of the rank's resident memory. CPU seconds change little with the machine's load.
    """
    shutil.rmtree(output, ignore_errors=True)
    began = time.monotonic()
    process = start(model, corpus, output, "--num_gpus=1")
    while not losses(output):
        assert process.poll() is None
        time.sleep(0.02)
    seconds = time.monotonic() - began
    processes = [process, *process.children(recursive=True)]
    cpu_seconds = sum(sum(each.cpu_times()[:4]) for each in processes)  # with ended children
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return seconds, cpu_seconds, usage.ru_maxrss / 2**10


def compare_resumed(model: str, corpus: Path, folder: Path) -> None:
    longer = "train.steps=60", "train.save_every=10", "data.shuffle_buffer=200"
    unbroken = folder / "unbroken"
    killed = folder / "killed"
    for output in unbroken, killed:
        shutil.rmtree(output, ignore_errors=True)
    assert start(model, corpus, unbroken, "--num_gpus=1", *longer).wait() == 0
    process = start(model, corpus, killed, "--num_gpus=1", *longer)
    while len(losses(killed)) < 35:
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    print(f"Killed after step {len(losses(killed))}.")
    assert start(model, corpus, killed, "--num_gpus=2", *longer).wait() == 0
    pairs = zip(losses(unbroken), losses(killed), strict=True)
    print(f"The losses differ by at most {max(abs(one - other) for one, other in pairs):.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    corpora = {rows: folder / f"{rows}.jsonl" for rows in (SMALL, options.rows)}
    for rows, corpus in corpora.items():
        write_corpus(corpus, rows)
    if options.resume:
        compare_resumed(options.model, corpora[options.rows], folder)
        return

    measure(options.model, corpora[SMALL], folder / "run")  # fills the other caches
    figures: dict[int, list[tuple[float, float, float]]] = {rows: [] for rows in corpora}
    for _ in range(options.repeats):
        for rows, corpus in corpora.items():
            figures[rows].append(measure(options.model, corpus, folder / "run"))
    for rows, runs in figures.items():
        seconds, cpu_seconds, peaks = zip(*runs, strict=True)
        print(
            f"{rows:,} rows: first step after {statistics.median(seconds):.2f} s "
            f"({min(seconds):.2f} to {max(seconds):.2f}), "
            f"{statistics.median(cpu_seconds):.2f} CPU s, peak {statistics.median(peaks):,.0f} MiB"
        )


if __name__ == "__main__":
    main()
