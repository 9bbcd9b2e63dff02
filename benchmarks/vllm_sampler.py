"""GRPO against a real vLLM server: its KL from the policy, what it is sent, and a planted fault.

    python benchmarks/vllm_sampler.py URL FOLDER [KEY=VALUE ...]

With no server at the URL, it prints the command that starts one. The prompts are model-written.
"""

import json
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import safetune
from safetune.export.result import ResultWriter
from safetune.generation.requests import RolloutPrompt
from safetune.training.samplers import open_sampler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANIMALS = "otter", "heron", "badger", "gecko", "moose", "wren", "lynx", "newt"
REWARD = "def short(completions, **_):\n    return [-len(str(text)) for text in completions]\n"
HEALTHY_KL = 0.01
COLUMNS = "step", "reward", "sampler_kl", "sampler_check_kl", "sampler_sent_mib", "sampling_seconds"


def recipe_in(folder: Path, url: str) -> dict:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "reward.py").write_text(REWARD)
    rows = [{"messages": [{"role": "user", "content": f"Describe a {name}."}]} for name in ANIMALS]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": {"path": MODEL},
        "data": {"train": str(folder / "prompts.jsonl"), "max_length": 128},
        "objective": {
            "kind": "grpo",
            "rewards": [f"{folder}/reward.py:short"],
            "generations": 4,
            "max_new_tokens": 24,
            "temperature": 0.8,
            "sampler": url,
        },
        "train": {"steps": 8, "global_batch": 2, "lr": 5e-4, "schedule": "constant"},
        "memory": {"budget": "min", "preflight": False},
        "output": str(folder / "run"),
    }


def train(recipe: dict, overrides: list[str]) -> None:
    run = safetune.train(recipe, overrides, num_gpus=1, fresh=True)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    print(*COLUMNS, sep="\t")
    for line in lines:
        print(*(f"{line[name]:.4g}" for name in COLUMNS), sep="\t")

    adapter_bytes = sum(file.stat().st_size for file in (run / "adapter").glob("adapter_[cm]*"))
    print(f"The adapter's two files have {adapter_bytes / 2**20:.2f} MiB.")
    assert max(line["sampler_kl"] for line in lines) < HEALTHY_KL
    assert max(line["sampler_sent_mib"] for line in lines) <= adapter_bytes / 2**20 + 0.001


def misname_the_adapter(recipe: dict, overrides: list[str]) -> None:
    """Send the tensors under a multimodal model's names. vLLM loads them, and uses none."""
    adapter = ResultWriter.adapter

    def misnamed(writer: ResultWriter) -> tuple:
        config, files = adapter(writer)
        for tensors in files.values():
            for name in list(tensors):
                tensors[name.replace(".layers.", ".language_model.layers.")] = tensors.pop(name)
        return config, files

    with closing(safetune.prepare(recipe, overrides)) as tuner:
        prompts = [RolloutPrompt(row, tuner.data.train[row]) for row in range(2)]
        with (
            patch.object(ResultWriter, "adapter", misnamed),
            closing(open_sampler(tuner)) as sampler,
        ):
            try:
                sampler.sample(prompts, step=1)
            except safetune.UserError as error:
                print("A wrongly named adapter:", error)
                assert "ignores the adapter" in str(error)
                return
    raise SystemExit("A wrongly named adapter was not caught.")


if __name__ == "__main__":
    url, folder, *overrides = sys.argv[1:]
    recipe = recipe_in(Path(folder).resolve(), url)
    train(recipe, overrides)
    misname_the_adapter(recipe, overrides)
