"""Seconds from `safetune train` to its first load, and for `safetune plan`: cold, and then cached.

    python benchmarks/start_up.py [--ranks N] [--cpu] [key=value ...]

The model has the shape of Llama 3.1 8B, with zeros in sparse files for weights. Each run is ended
when it begins to load them. Without a GPU it uses the simulated one, unless `--cpu` is given.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers as hf
import yaml

from safetune.disk import safetensors_header
from safetune.recipe.load import load_recipe

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from models import byte_tokenizer, write_rows
from support import cards

FIRST_LOAD = "Loading the weights"
ROWS = 2000


def write_hollow_model(folder: Path) -> None:
    shape = dict(load_recipe("llama3_1_8b_qlora").model.shape)
    shape.pop("of")
    config = hf.AutoConfig.for_model(**shape)
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        tensors = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    header = safetensors_header({name: (t.shape, t.dtype) for name, t in tensors.items()})
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(tensor.nbytes for tensor in tensors.values()))


def seconds_of(arguments: list[str], environment: dict[str, str], until: str | None) -> float:
    """Run a command to its end, or until it prints a line that begins with `until`."""
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "safetune", *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    lines = []
    for line in process.stdout:
        lines.append(line)
        if until and line.startswith(until):
            seconds = time.monotonic() - began
            for rank in psutil.Process(process.pid).children():
                rank.send_signal(signal.SIGKILL)
            process.communicate()
            return seconds
    if process.wait() or until:
        sys.exit("".join(lines))
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_hollow_model(folder / "model")
        rows = [
            {"prompt": f"Count to {n}.", "completion": "1 " * (n % 400 + 1)} for n in range(ROWS)
        ]
        recipe = {
            "output": str(folder / "run"),
            "model": {"path": str(folder / "model")},
            "data": {"train": write_rows(folder / "rows.jsonl", rows)},
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(recipe))

        job = [str(folder / "job.yaml"), *options.overrides, f"--num_gpus={options.ranks}"]
        train = ["train", *job]
        gpus = cards.environment(count=options.ranks)
        if options.cpu:
            train.append("--cpu")
            gpus = {}
        for name, arguments, until in [
            ("train", train, FIRST_LOAD),
            ("plan", ["plan", *job], None),
        ]:
            environment = os.environ | gpus | {"SAFETUNE_CACHE": str(folder / f"{name} cache")}
            cold = seconds_of(arguments, environment, until)
            cached = seconds_of(arguments, environment, until)
            print(f"{name}: {cold:.1f} s, and {cached:.1f} s the second time", flush=True)


if __name__ == "__main__":
    main()
