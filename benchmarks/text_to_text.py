"""Flan-T5 on real rows: held-out loss untuned, with plain PEFT and with safetune on two ranks.

    python benchmarks/text_to_text.py E2E.csv FOLDER

The rows are split as in held_out.py. Each run takes 40 steps of 8 rows, and plain transformers
measures every loss.
"""

import json
import random
import sys
from pathlib import Path

import peft
import torch
import transformers as hf
from held_out import split

import safetune

MODEL, RATE = "google/flan-t5-small", 1e-3
tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)


def loss_on(model: torch.nn.Module, rows: list[dict]) -> torch.Tensor:
    prompts, answers = ([row[key] for row in rows] for key in ("mr", "ref"))
    inputs = tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    return model(**inputs).loss


def main(source: Path, folder: Path) -> None:
    seen, held_out = split(source, draw := random.Random(0))

    @torch.no_grad()
    def report(name: str, model: torch.nn.Module) -> None:
        print(f"{name}: {loss_on(model.eval(), held_out):.4f}", flush=True)

    report("untuned", model := hf.AutoModelForSeq2SeqLM.from_pretrained(MODEL))
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="SEQ_2_SEQ_LM"
    )
    model, order = peft.get_peft_model(model, config).train(), draw.sample(seen, 320)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], RATE, weight_decay=0
    )
    for start in range(0, 320, 8):
        loss_on(model, order[start : start + 8]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    report("plain PEFT", model)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in seen))
    recipe = {
        "output": str(folder / "run"),
        "model": {"path": MODEL, "dtype": "fp32"},
        "data": {"train": "train.jsonl", "columns": {"prompt": "mr", "completion": "ref"}},
        "train": {"steps": 40, "global_batch": 8, "lr": RATE, "schedule": "constant"},
    }
    (folder / "e2e.yaml").write_text(json.dumps(recipe))
    run = safetune.train(folder / "e2e.yaml", num_gpus=2)
    report(
        "safetune",
        peft.PeftModel.from_pretrained(
            hf.AutoModelForSeq2SeqLM.from_pretrained(MODEL), run / "adapter"
        ),
    )
    print(f"{held_out[0]['mr']}\n{safetune.generate(run, held_out[0]['mr'])}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute())
