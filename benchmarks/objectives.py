"""The objectives beside TRL's own trainers, and a classifier beside plain PEFT.

    python benchmarks/objectives.py losses FOLDER
        each loss and gradient norm, on a tiny Llama
    python benchmarks/objectives.py memory
        DPO on Llama 7B, rehearsed as rank 0 of 8
    python benchmarks/objectives.py dpo FOLDER E2E.csv
        DistilGPT-2 learns which text belongs to an `mr`
    python benchmarks/objectives.py reward FOLDER E2E.csv
        the same, as a reward model
    python benchmarks/objectives.py classify FOLDER E2E.csv
        DistilBERT learns `familyFriendly` from a text
    python benchmarks/objectives.py dpo|reward|classify FOLDER E2E.csv --turns 5 [key=value ...]
        only the steps of that job, which the two sides take by turns in one process

Each side is one process of one thread, in fp32. Both take the same rows in the same order, from the
same adapter. The time is the processor's for the whole job with its evaluation, and only safetune's
includes importing the libraries.
"""

import argparse
import csv
import json
import os
import random
import re
import statistics
import sys
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers as hf
import trl
from compare import measure
from trl.experimental import cpo, orpo

import safetune
from safetune.cluster.device import CPU
from safetune.memory.meter import Meter

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from models import write_model, write_rows
from support import formulas

TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "ipo": (trl.DPOTrainer, trl.DPOConfig),
    "simpo": (cpo.CPOTrainer, cpo.CPOConfig),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "classify": (hf.Trainer, hf.TrainingArguments),
}
# Ours, and the same in TRL's words.
SETTINGS = [
    ({"kind": "dpo"}, {}),
    (
        {"kind": "dpo", "sft_weight": 0.5},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]},
    ),
    (
        {"kind": "dpo", "loss_type": "robust", "label_smoothing": 0.2},
        {"loss_type": ["robust"], "label_smoothing": 0.2},
    ),
    ({"kind": "ipo"}, {"loss_type": ["ipo"]}),
    (
        {"kind": "simpo", "label_smoothing": 0.1},
        {"loss_type": "simpo", "cpo_alpha": 0.0, "label_smoothing": 0.1},
    ),
    ({"kind": "simpo", "sft_weight": 1.0}, {"loss_type": "simpo"}),
    ({"kind": "orpo"}, {}),
    ({"kind": "kto", "undesirable_weight": 1.5}, {"undesirable_weight": 1.5}),
    ({"kind": "reward", "center_rewards_coefficient": 0.01}, {"center_rewards_coefficient": 0.01}),
]
HELD_OUT, BATCH = 300, 8


class InOrder:
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def ours(
    folder: Path, name: str, recipe: dict, ranks: int = 1, overrides: tuple = ()
) -> tuple[list[dict], float]:
    """Each step's metrics, and the peak."""
    (path := folder / f"{name}.yaml").write_text(
        json.dumps(recipe | {"output": str(folder / name)})
    )
    run = safetune.train(path, overrides, ranks, fresh=True)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return lines, json.loads((run / "memory.json").read_text())["peak_mib"]


def theirs(
    recipe: dict,
    start: Path,
    rows: list[dict],
    held_out: list[dict],
    options: dict,
    callbacks: tuple = (),
) -> tuple[list[dict], float]:
    """`start` is our adapter before any update.

    A language model's has B = 0, so the base is the reference.
    """
    kind, path, train = recipe["objective"]["kind"], recipe["model"]["path"], recipe["train"]
    (trainer_class, config_class), tokenizer, meter = (
        TRAINERS[kind],
        hf.AutoTokenizer.from_pretrained(path),
        Meter(CPU),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if kind in ("simpo", "orpo"):  # these two would add a start token that the tokenizer does not
        tokenizer.bos_token = None
    labels, more = sorted({row["label"] for row in rows}) if kind == "classify" else ["reward"], {}
    if kind in ("reward", "classify"):
        base = hf.AutoModelForSequenceClassification.from_pretrained(
            path, num_labels=len(labels), dtype=torch.float32
        )
    else:
        base = hf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    for (
        parameter
    ) in base.parameters():  # the meter does not see weights that are mapped from their file
        parameter.data = parameter.data.clone()
    if kind == "classify":
        rows, held_out = (
            [{**tokenizer(r["text"]), "label": labels.index(r["label"])} for r in part]
            for part in (rows, held_out)
        )
        more["compute_metrics"] = lambda found: {
            "accuracy": (found.predictions.argmax(1) == found.label_ids).mean()
        }
    arguments = config_class(
        output_dir=str(start.with_name("theirs")),
        **{
            "per_device_train_batch_size": train["global_batch"],
            "max_steps": train["steps"],
            "learning_rate": train["lr"],
        },
        **{
            "lr_scheduler_type": train["schedule"],
            "adam_epsilon": train.get("eps", 1e-8),
            "logging_steps": 1,
        },
        **{
            "use_cpu": True,
            "bf16": False,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        },
        **options,
    )
    sets = {
        "train_dataset": datasets.Dataset.from_list(rows),
        "eval_dataset": datasets.Dataset.from_list(held_out),
    }
    shuffle, datasets.Dataset.shuffle = (
        datasets.Dataset.shuffle,
        lambda rows, **_: rows,
    )  # KTO's trainer would
    model = peft.PeftModel.from_pretrained(base, start, is_trainable=True)
    trainer = type("Ordered", (InOrder, trainer_class), {})(
        model, args=arguments, processing_class=tokenizer, **sets, **more
    )
    datasets.Dataset.shuffle = shuffle
    trainer.remove_callback(hf.PrinterCallback)
    for callback in callbacks:
        trainer.add_callback(callback)
    meter.enter("steps")
    trainer.add_callback(
        type(
            "Read", (hf.TrainerCallback,), {"on_step_end": lambda *_, **__: meter.enter("steps")}
        )()
    )
    trainer.train()
    lines = [line for line in trainer.state.log_history if "grad_norm" in line]
    peak = meter.summary()["peak_mib"]
    meter.gauge.close()
    return [*lines[:-1], lines[-1] | trainer.evaluate()], peak


def start_of(folder: Path, recipe: dict) -> Path:
    ours(folder, "start", recipe, 1, ("train.steps=1", "train.lr=0", "data.eval=null"))
    return folder / "start/adapter"


def losses(folder: Path) -> None:
    model = write_model("llama", folder / "llama")
    for objective, options in SETTINGS:
        rows, steps = formulas.rows_for(objective["kind"])[:10], 4
        recipe = {
            "model": {"path": model, "dtype": "fp32"},
            "objective": objective,
            "data": {"train": write_rows(folder / "rows.jsonl", rows), "shuffle": False},
            "train": {
                "steps": steps,
                "global_batch": 5,
                "lr": 1e-3,
                "schedule": "constant",
                "eps": 1e-6,
            },
            "memory": {"preflight": False},
        }
        expected, _ = theirs(recipe, start_of(folder, recipe), rows, rows, options)
        errors = {"loss": 0.0, "grad_norm": 0.0}
        for ranks, size in (1, "auto"), (3, 1):
            for line, wanted in zip(
                ours(folder, "run", recipe, ranks, (f"train.micro_batch={size}",))[0],
                expected,
                strict=True,
            ):
                errors = {
                    key: max(error, abs(line[key] / wanted[key] - 1))
                    for key, error in errors.items()
                }
        print(
            f"RESULT {objective}: loss {errors['loss']:.1e}, "
            f"gradient norm {errors['grad_norm']:.1e}",
            flush=True,
        )


def from_e2e(kind: str, source: Path) -> tuple[list[dict], list[dict]]:
    """Split by `mr`. A pair is a row's own text against that of a row with another `mr`."""
    with source.open(encoding="utf-8", newline="") as file:
        rows, draw = list(csv.DictReader(file)), random.Random(0)
    unseen = set(draw.sample(sorted({row["mr"] for row in rows}), 110))

    def made(row: dict, part: list[dict]) -> dict:
        if kind == "classify":
            said = re.search(r"familyFriendly\[(\w+)", row["mr"])
            return {"text": row["ref"], "label": said[1] if said else "nothing"}
        other = draw.choice([each for each in part if each["mr"] != row["mr"]])
        return {"prompt": row["mr"], "chosen": f" {row['ref']}", "rejected": f" {other['ref']}"}

    parts = [[row for row in rows if (row["mr"] in unseen) == side] for side in (False, True)]
    return tuple(
        [made(row, part) for row in draw.sample(part, size)]
        for part, size in zip(parts, (2400, HELD_OUT), strict=True)
    )


def e2e_job(kind: str, folder: Path, source: Path) -> tuple[dict, list[dict], list[dict]]:
    """Return the recipe, its rows and the held-out rows."""
    (rows, held_out), (steps, lr) = (
        from_e2e(kind, source),
        {"dpo": (20, 2e-4), "reward": (100, 1e-3)}.get(kind, (150, 5e-4)),
    )
    recipe = {
        "model": {
            "path": "distilbert/distilbert-base-uncased"
            if kind == "classify"
            else "distilbert/distilgpt2"
        },
        "objective": {"kind": kind},
        "data": {
            name: write_rows(folder / f"{name}.jsonl", part)
            for name, part in (("train", rows), ("eval", held_out))
        }
        | {"shuffle": False, "max_length": 256},
        "train": {"steps": steps, "global_batch": BATCH, "lr": lr, "schedule": "linear"},
    }
    return recipe, rows, held_out


def learn(kind: str, folder: Path, source: Path) -> None:
    recipe, rows, held_out = e2e_job(kind, folder, source)
    start = start_of(folder, recipe)
    sides = {
        "safetune": lambda: ours(folder, kind, recipe, 1, ("memory.preflight=false",)),
        "peer": lambda: theirs(recipe, start, rows, held_out, {}),
    }
    for side, train in sides.items():
        began, (lines, peak) = sum(os.times()[:4]), train()
        accuracy = next(
            value
            for key, value in lines[-1].items()
            if re.fullmatch("eval_.*accurac(y|ies)", key) and "token" not in key
        )
        print(
            f"RESULT {side}: {accuracy:.1%}, {sum(os.times()[:4]) - began:.0f} s, {peak:.0f} MiB",
            flush=True,
        )


class Turns(hf.TrainerCallback):
    """Times each of the peer's steps, and after it safetune's step on the same rows."""

    def __init__(self, recipe: dict, overrides: list[str]) -> None:
        self.recipe = recipe
        self.overrides = overrides
        self.ratios: list[float] = []

    def on_train_begin(self, *_, **__) -> None:
        # Only now, or the peer would take our process group for its own. Its meter sees both sides.
        self.tuner = safetune.prepare(self.recipe, ["memory.meter=false", *self.overrides])
        self.batches = self.tuner.batches()

    def on_step_begin(self, *_, **__) -> None:
        self.began = time.process_time()

    def on_step_end(self, *_, **__) -> None:
        between = time.process_time()
        self.tuner.step(next(self.batches))
        self.ratios.append((between - self.began) / (time.process_time() - between))


def take_turns(kind: str, folder: Path, source: Path, turns: int, overrides: list[str]) -> None:
    recipe, rows, held_out = e2e_job(kind, folder, source)
    recipe["train"]["steps"] = 1 + turns  # the first is not counted
    start = start_of(folder, recipe)
    timer = Turns(recipe | {"output": str(folder / "turns")}, overrides)
    theirs(recipe, start, rows[: (1 + turns) * BATCH], held_out[:1], {}, (timer,))
    ratios = timer.ratios[1:]
    print(
        f"RESULT a step of safetune is {statistics.median(ratios):.2f} times as fast "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["losses", "memory", "dpo", "reward", "classify"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("source", type=Path, nargs="?")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--turns", type=int)
    options = parser.parse_intermixed_args()
    if options.overrides and not options.turns:
        parser.error("overrides need --turns")
    torch.set_num_threads(1)
    if options.job == "memory":
        for side in "safetune", "peer, tuned", "peer, as documented":
            print(f"RESULT {side}: {measure('7B LoRA', side, 0, 'dpo')}", flush=True)
        return
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if options.job == "losses":
        losses(folder)
    elif options.turns:
        take_turns(options.job, folder, options.source, options.turns, options.overrides)
    else:
        learn(options.job, folder, options.source)


if __name__ == "__main__":
    main()
