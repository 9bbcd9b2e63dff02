"""Time and peak resident memory of preparing data, from nothing and from the cache.

python benchmarks/data_scale.py TOKENIZER_FOLDER [ROWS ...]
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
from pathlib import Path

from safetune.data.corpus import load_data
from safetune.data.tokenizer import load_tokenizer
from safetune.recipe.schema import Recipe


def write_rows(path: Path, rows: int) -> None:
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            a, b = generator.randrange(10**4), generator.randrange(10**4)
            print(json.dumps({"prompt": f"Add {a} and {b}.", "completion": f" It is {a + b}."}), file=file)


def measure(folder: str, path: Path) -> str:
    recipe = Recipe.model_validate({"model": {"path": folder}, "data": {"train": str(path)}})
    tokenizer = load_tokenizer(recipe, folder)
    wall, cpu = time.perf_counter(), time.process_time()
    data = load_data(recipe, tokenizer, len(tokenizer), None, progress=False)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{data.train.lengths.sum():,} tokens, {wall:.1f} s ({cpu:.1f} s of CPU), peak {peak:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SAFETUNE_CACHE=scratch, TOKENIZERS_PARALLELISM="false")
        for rows in arguments.rows:
            path = Path(scratch) / f"{rows}.jsonl"
            write_rows(path, rows)
            for start in "first", "second":
                # A process for each start, so that each has its own peak.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    figures = pool.submit(measure, arguments.tokenizer, path).result()
                print(f"{rows:,} rows, {start} start: {figures}", flush=True)


if __name__ == "__main__":
    main()
