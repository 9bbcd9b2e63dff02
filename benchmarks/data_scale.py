"""How the time to prepare data changes with the rows, a chat's turns and the cores. For Linux.

    python benchmarks/data_scale.py TOKENIZER [rows] [turns] [cores] [--size N]

TOKENIZER is a folder or a hub id with a chat template. Each figure is from a new process with an
empty cache.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer

from safetune.data.load import DataRequest, load_data
from safetune.recipe.schema import Recipe

MOST_GROWTH, LEAST_GAIN = 12, 1.6


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float  # with the workers'
    peak_mib: float  # of the largest process
    tokens: int
    fingerprint: str


def write_chats(path: Path, chats: int, turns: int) -> Path:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(chats):
            messages = []
            for _ in range(turns):
                a, b = draw.randrange(10**4), draw.randrange(10**4)
                messages.append({"role": "user", "content": f"Add {a} and {b}."})
                messages.append({"role": "assistant", "content": f"It is {a + b}."})
            print(json.dumps({"messages": messages}), file=file)
    return path


def measure(name: str, path: Path, cores: int) -> Measured:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    tokenizer = AutoTokenizer.from_pretrained(name)

    def prepare(rows: Path):
        recipe = Recipe.model_validate(
            {"model": {"path": name}, "data": {"train": str(rows), "max_length": 10**6}}
        )
        return load_data(DataRequest(recipe, tokenizer, len(tokenizer)))

    with tempfile.TemporaryDirectory() as cache:
        os.environ["SAFETUNE_CACHE"] = cache
        prepare(write_chats(Path(cache, "first.jsonl"), 1, 1))  # so that imports are not counted
        began, cpu_began = time.perf_counter(), sum(os.times()[:4])
        data = prepare(path)
        seconds, cpu_seconds = time.perf_counter() - began, sum(os.times()[:4]) - cpu_began
        peak = max(
            resource.getrusage(who).ru_maxrss
            for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        return Measured(
            seconds, cpu_seconds, peak / 2**10, int(data.train.lengths.sum()), data.fingerprint
        )


def in_a_new_process(name: str, chats: int, turns: int, cores: int) -> Measured:
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, spawning) as pool:
        found = pool.submit(
            measure, name, write_chats(Path(scratch, "rows.jsonl"), chats, turns), cores
        ).result()
    times = (
        f"{found.seconds:.1f} s, {found.cpu_seconds:.1f} s of CPU, peak {found.peak_mib:.0f} MiB"
    )
    print(
        f"{chats:,} chats of {turns} turn(s) on {cores} core(s): {found.tokens:,} tokens, {times}",
        flush=True,
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("parts", nargs="*", default=["rows", "turns", "cores"])
    parser.add_argument("--size", type=int, default=50_000, help="the most rows")
    arguments = parser.parse_args()
    size, holds = arguments.size, True
    grown = {"rows": [(size // 10, 1), (size, 1)], "turns": [(size // 500, 50), (size // 500, 500)]}
    for part in arguments.parts:
        if part == "cores":
            one, two = (in_a_new_process(arguments.tokenizer, size, 1, cores) for cores in (1, 2))
            gain, same = one.seconds / two.seconds, one.fingerprint == two.fingerprint
            print(
                f"Two cores are {gain:.2f} times as fast as one, "
                f"with {'the same' if same else 'OTHER'} tokens."
            )
            holds &= same and gain >= LEAST_GAIN
        else:
            small, large = (
                in_a_new_process(arguments.tokenizer, chats, turns, 1)
                for chats, turns in grown[part]
            )
            growth = large.cpu_seconds / small.cpu_seconds
            print(f"Ten times the {part} take {growth:.1f} times the CPU time.")
            holds &= growth <= MOST_GROWTH
    sys.exit(not holds)


if __name__ == "__main__":
    main()
