"""How far `safetune plan` is from the measured peak, on settings drawn at random.

    python benchmarks/plan_error.py [--count 20] [--seed 1] [--meter COMMAND]

Every fourth is a small real run on CPU ranks, and the others are rehearsals of GPU jobs at full
depth. --meter names a program that measures from outside, called as COMMAND --json FILE safetune
..., which must write a list of {"tensor_mib": ...}. By default the figure is memory.json's.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from safetune.cluster.gpus import cpu_ranks, gpu_ranks
from safetune.recipe.load import load_recipe
from safetune.sizing.child import plan_in_child

TOKENIZER = Path(__file__).parent.parent / "tests/format1/model"


def draw_job(draw: random.Random, real: bool) -> dict:
    family = draw.choice(["llama", "gpt2", "qwen2", "gemma2", "mistral", "gpt_neox"])
    hidden = draw.choice([256, 384] if real else [1024, 2048, 3072, 4096])
    shape = {"model_type": family, "hidden_size": hidden, "num_attention_heads": hidden // 64}
    shape |= {
        "num_hidden_layers": draw.randint(7, 8 if real else 16),
        "max_position_embeddings": 4096,
    }
    shape["vocab_size"] = draw.choice([4001, 16000] if real else [32000, 50257, 128256])
    if family != "gpt2":
        shape |= {"intermediate_size": hidden * draw.choice([5, 7, 8]) // 2, "head_dim": 64}
        shape["num_key_value_heads"] = draw.choice([2, hidden // 64])
    some = {"gpt2": ["c_attn"], "gpt_neox": ["query_key_value"]}.get(family, ["q_proj", "v_proj"])
    ranks, rows = (
        draw.choice([1, 2, 3] if real else [1, 2, 4, 8, 16]),
        draw.choice([1, 2] if real else [1, 2, 4]),
    )
    return {
        "hardware": {"gpu": None if real else "a100-80", "num_gpus": ranks},
        "model": {"path": "model", "shape": shape, "quantize": draw.choice(["none", "nf4"])},
        "adapter": {"r": draw.choice([4, 16, 64]), "targets": draw.choice(["all-linear", some])},
        "data": {
            "train": "rows.jsonl",
            "max_length": draw.choice([128, 384] if real else [256, 1024, 2048, 4096]),
        },
        "train": {"steps": 3, "micro_batch": rows, "global_batch": rows * ranks},
        "memory": {"preflight": False},
    }


def write_model_and_rows(job: dict, folder: Path) -> None:
    import transformers as hf

    hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(**job["model"]["shape"])
    ).save_pretrained(folder / "model")
    hf.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "model")
    (folder / "rows.jsonl").write_text(
        (json.dumps({"input_ids": [5] * job["data"]["max_length"]}) + "\n") * 18
    )


def error_of(job: dict, real: bool, meter: str | None, folder: Path) -> tuple[float, float]:
    (folder / "job.yaml").write_text(json.dumps(job | {"output": "run"}))
    if real:
        write_model_and_rows(job, folder)
    ranks = job["hardware"]["num_gpus"]
    target = cpu_ranks(ranks) if real else gpu_ranks("a100-80", ranks)
    planned = plan_in_child(load_recipe(folder / "job.yaml"), target)["peak_mib"]
    command = [
        sys.executable,
        "-m",
        "safetune",
        *(["train", "--cpu"] if real else ["rehearse"]),
        "job.yaml",
    ]
    subprocess.run(
        [meter, "--json", "outside.json", *command] if meter else command,
        cwd=folder,
        check=True,
        capture_output=True,
    )
    if meter:
        return planned, max(
            process["tensor_mib"] for process in json.loads((folder / "outside.json").read_text())
        )
    return planned, json.loads((folder / "run/memory.json").read_text())["peak_mib"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--meter")
    arguments = parser.parse_args()
    draw, errors = random.Random(arguments.seed), []
    for index in range(arguments.count):
        job = draw_job(draw, real := index % 4 == 3)
        with tempfile.TemporaryDirectory() as scratch:
            planned, measured = error_of(job, real, arguments.meter, Path(scratch))
        errors.append(planned / measured - 1)
        print(
            f"{errors[-1]:+.2%}  planned {planned:,.1f}  measured {measured:,.1f}  "
            f"{json.dumps(job)}",
            flush=True,
        )
    print(f"Worst of {len(errors)}: {max(errors, key=abs):+.2%}")
