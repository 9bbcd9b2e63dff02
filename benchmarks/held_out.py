"""GPT-2's held-out loss on real rows: untuned, with plain PEFT, and through each launcher.

    python benchmarks/held_out.py E2E.csv FOLDER

The file has the columns `mr` and `ref`, as the E2E data set does. Rows whose `mr` is held out are
never trained on. Every run takes 40 steps of 8 rows, and plain transformers measures every loss.
"""

import csv
import json
import random
import subprocess
import sys
from pathlib import Path

import peft
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

MODEL, HELD_OUT_ROWS = "openai-community/gpt2", 120
BIN, ROOT = Path(sys.executable).parent, Path(__file__).parent.parent
tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)


def as_tokens(row: dict) -> dict:
    prompt, answer = (
        tokenizer.encode(row["mr"]),
        [*tokenizer.encode(row["ref"]), tokenizer.eos_token_id],
    )
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def loss_on(model: torch.nn.Module, rows: list[dict]) -> torch.Tensor:
    def column(key: str, padding: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(as_tokens(row)[key]) for row in rows], True, padding)

    return model(input_ids=column("input_ids", 0), labels=column("labels", -100)).loss


def split(source: Path, draw: random.Random) -> tuple[list[dict], list[dict]]:
    """The rows to train on, and a sample of those whose `mr` is held out."""
    with source.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    unseen = set(draw.sample(sorted({row["mr"] for row in rows}), 55))
    held_out = draw.sample([row for row in rows if row["mr"] in unseen], HELD_OUT_ROWS)
    return [row for row in rows if row["mr"] not in unseen], held_out


def main(source: Path, folder: Path) -> None:
    seen, held_out = split(source, draw := random.Random(0))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["mr", "ref"], *([row["mr"], row["ref"]] for row in seen)])
    recipe = {
        "model": {"path": MODEL, "dtype": "fp32"},
        "data": {"train": "train.csv", "columns": {"prompt": "mr", "completion": "ref"}},
        "train": {"global_batch": 8, "micro_batch": 4, "lr": 5e-4, "schedule": "constant"},
    }
    (folder / "e2e.yaml").write_text(json.dumps(recipe))

    @torch.no_grad()
    def report(name: str, model: torch.nn.Module) -> None:
        ids = tokenizer(held_out[0]["mr"], return_tensors="pt")
        text = tokenizer.decode(model.eval().generate(**ids, max_new_tokens=40)[0])
        print(f"{name}: {loss_on(model, held_out):.4f}  {text!r}", flush=True)

    report("untuned", model := hf.AutoModelForCausalLM.from_pretrained(MODEL))
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    ).train()
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 5e-4, weight_decay=0
    )
    order = draw.sample(seen, 320)
    for start in range(0, 320, 8):
        loss_on(model, order[start : start + 8]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    report("plain PEFT", model)

    ours = [BIN / "safetune", "train", "--num_gpus=2", "e2e.yaml"]
    commands = {
        "safetune": [*ours, "train.steps=40"],
        "deepspeed": [
            BIN / "deepspeed",
            "--num_gpus=2",
            ROOT.absolute() / "launch/train.py",
            "e2e.yaml",
            "train.steps=40",
        ],
        "federated": [*ours, "federated={clients: 20, per_round: 2, rounds: 4, local_steps: 5}"],
    }
    for name, command in commands.items():
        subprocess.run(
            [*command, f"output={name}"], cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        report(
            name,
            peft.PeftModel.from_pretrained(
                hf.AutoModelForCausalLM.from_pretrained(MODEL), folder / name / "adapter"
            ),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
