"""Distillation beside TRL's, and beside SFT on the same rows.

    python benchmarks/distillation.py losses FOLDER
        each divergence's losses and gradient norms on tiny models, against TRL's two functions
    python benchmarks/distillation.py learn FOLDER E2E.csv
        GPT-2 is tuned, and DistilGPT-2 learns from it and from the labels alone
    python benchmarks/distillation.py cost|cost-of-trl FOLDER
        after `learn`, the processor's time and the memory of a few steps, ours or TRL's

Everything is in fp32 on one thread. Plain transformers and PEFT measure the held-out figures.
"""

import json
import os
import random
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peft
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import safetune
from safetune.cluster.device import CPU
from safetune.memory.meter import Meter

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from models import LLAMA, byte_tokenizer, token_rows, write_model, write_rows
from support import jobs, plain, teachers

TEACHER = "openai-community/gpt2"
STUDENT = "distilbert/distilgpt2"
BATCH = 8
TEACHER_STEPS = 40
STUDENT_STEPS = 30
TIMED_STEPS = 8
HELD_OUT_ROWS = 64
RATE = 1e-3
SOFT_CAP = 4.0
# Our keys, and TRL's `beta`.
DIVERGENCES = [
    ({}, 0.0),
    ({"divergence": "reverse_kl"}, 1.0),
    ({"divergence": "jsd", "jsd_beta": 0.3, "temperature": 2.0}, 0.3),
]


def whole_logits_loss(teacher, beta, temperature, model, row):
    """The loss of TRL's GKD trainer, summed over one row."""
    from trl.experimental.gkd import GKDTrainer

    ids = torch.tensor([row["input_ids"]])
    labels = torch.tensor([row["labels"]])[:, 1:]
    logits = [each(input_ids=ids).logits[:, :-1] for each in (model, teacher)]
    loss = GKDTrainer.generalized_jsd_loss(*logits, labels, beta, temperature, reduction="sum")
    return loss, int((labels != -100).sum())


def chunked_loss(teacher, beta, temperature, model, row):
    """The loss of TRL's distillation trainer, summed over one row."""
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    ids = torch.tensor([row["input_ids"]])
    mask = torch.tensor([row["labels"]])[:, 1:] != -100
    pair = (model.get_base_model(), teacher)
    states = [each.model(input_ids=ids).last_hidden_state[:, :-1] for each in pair]
    loss, _, count = _chunked_divergence_loss(
        *states,
        *(each.lm_head.weight for each in pair),
        mask,
        beta,
        num_items_in_batch=1,
        teacher_final_logit_softcapping=SOFT_CAP,
        temperature=temperature,
    )
    return loss, int(count)


def losses(folder: Path) -> None:
    student = write_model("llama", folder / "student")
    sizes = {"hidden_size": 56, "head_dim": 14, "initializer_range": 0.3}
    config = hf.Gemma2Config(**LLAMA | sizes, final_logit_softcapping=SOFT_CAP)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "teacher")
    byte_tokenizer().save_pretrained(folder / "teacher")
    teacher = plain.base_model(folder / "teacher").requires_grad_(False)
    rows = write_rows(folder / "rows.jsonl", token_rows())
    batches = plain.in_batches(token_rows(), 5, 4)

    lines = {}
    for count in (1, 3):
        calls = {}
        for keys, beta in DIVERGENCES:
            objective = {"kind": "distill", "teacher": str(folder / "teacher"), **keys}
            path = folder / f"beta {beta} on {count}.yaml"
            calls[beta] = (jobs.train, jobs.write_recipe(path, student, rows, objective=objective))
        for beta, [run, *_] in jobs.on_ranks(count, folder, calls).items():
            lines[beta, count] = jobs.metrics(run)

    for keys, beta in DIVERGENCES:
        for function in (whole_logits_loss, chunked_loss):
            loss = partial(function, teacher, beta, keys.get("temperature", 1.0))
            expected = plain.train(plain.adapted(plain.base_model(student)), batches, loss=loss)
            errors = []
            for count in (1, 3):
                for line, (mean, norm) in zip(lines[beta, count], expected, strict=True):
                    errors += [abs(line["loss"] / mean - 1), abs(line["grad_norm"] / norm - 1)]
            print(f"RESULT {keys} against {function.__name__}: {max(errors):.1e}", flush=True)


def recipe(folder: Path, name: str, model: str, steps: int, objective: dict) -> dict:
    return {
        "output": str(folder / name),
        "model": {"path": model, "dtype": "fp32"},
        "objective": objective,
        "data": {"train": str(folder / "train.jsonl"), "shuffle": False, "max_length": 1024},
        "train": {"steps": steps, "global_batch": BATCH, "lr": RATE, "schedule": "linear"},
        "memory": {"preflight": False, "checkpointing": False},
    }


def distilling(folder: Path) -> dict:
    return {"kind": "distill", "teacher": str(folder / "teacher")}


def adapted(model: str, run: Path) -> peft.PeftModel:
    return peft.PeftModel.from_pretrained(plain.base_model(model), run / "adapter").eval()


def learn(folder: Path, source: Path) -> None:
    from held_out import as_tokens, split

    draw = random.Random(0)
    seen, held_out = split(source, draw)
    write_rows(folder / "train.jsonl", map(as_tokens, draw.sample(seen, BATCH * TEACHER_STEPS)))
    safetune.train(recipe(folder, "teacher", TEACHER, TEACHER_STEPS, {}))
    safetune.train(recipe(folder, "sft", STUDENT, STUDENT_STEPS, {}))
    safetune.train(recipe(folder, "distilled", STUDENT, STUDENT_STEPS, distilling(folder)))

    teacher = adapted(TEACHER, folder / "teacher")
    models = {"untuned": plain.base_model(STUDENT)}
    models |= {name: adapted(STUDENT, folder / name) for name in ("sft", "distilled")}
    values = {name: [] for name in ("teacher", *models)}
    with torch.no_grad():
        for row in map(as_tokens, held_out[:HELD_OUT_ROWS]):
            ids = torch.tensor([row["input_ids"]])
            targets = torch.tensor([label for label in row["labels"] if label != -100])
            last = {"input_ids": ids, "logits_to_keep": len(targets) + 1}
            logits = {"teacher": teacher(**last).logits[0, :-1]}
            logits |= {name: model(**last).logits[0, :-1] for name, model in models.items()}
            for name, rows in values.items():
                rows.append(teachers.token_values(logits[name], logits["teacher"], targets))
    for name, rows in values.items():
        means = {key: torch.cat([row[key] for row in rows]).mean().item() for key in rows[0]}
        print(
            f"RESULT {name}: KL {means['kl']:.3f}, agreement {means['agreement']:.1%}, "
            f"label loss {means['label_loss']:.3f}",
            flush=True,
        )


def padded_batch(rows: list[dict]) -> dict:
    def column(values: list[list[int]], padding: int) -> torch.Tensor:
        return pad_sequence(list(map(torch.tensor, values)), True, padding)

    ids = [row["input_ids"] for row in rows]
    return {
        "input_ids": column(ids, 0),
        "attention_mask": column([[1] * len(each) for each in ids], 0),
        "labels": column([row["labels"] for row in rows], -100),
    }


def cost_of_trl(folder: Path) -> None:
    """Its trainer with no samples of its own, on the same rows from the same adapter."""
    import datasets
    from objectives import InOrder
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    meter = Meter(CPU)
    teacher = adapted(TEACHER, folder / "teacher").merge_and_unload()
    model = plain.adapted(plain.base_model(STUDENT), r=16)
    for parameter in (*teacher.parameters(), *model.parameters()):
        parameter.data = parameter.data.clone()  # the meter does not see a mapped file
    arguments = GKDConfig(
        output_dir=str(folder / "trl"),
        lmbda=0.0,
        beta=0.0,
        per_device_train_batch_size=BATCH,
        max_steps=TIMED_STEPS,
        learning_rate=RATE,
        gradient_checkpointing=False,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )

    class Trainer(InOrder, GKDTrainer):
        def log(self, *arguments):
            meter.enter("steps")
            super().log(*arguments)

    trainer = Trainer(
        model,
        teacher,
        args=arguments,
        data_collator=padded_batch,
        train_dataset=datasets.Dataset.from_json(str(folder / "train.jsonl")),
        processing_class=hf.AutoTokenizer.from_pretrained(STUDENT),
    )
    meter.enter("steps")
    began = time.process_time()
    trainer.train()
    seconds = time.process_time() - began
    first_loss = trainer.state.log_history[0]["loss"]
    print(
        f"RESULT TRL: {seconds / TIMED_STEPS:.2f} s a step, "
        f"{meter.peaks['steps'] / 2**20:.0f} MiB, first loss {first_loss:.5f}",
        flush=True,
    )
    meter.gauge.close()


def timed_run(path: str) -> dict:
    """Train in this rank, and return the processor's seconds in the teacher and in the steps."""
    from safetune.training.tuner import Tuner

    seconds = {"teacher": 0.0, "steps": 0.0}
    step = Tuner.step
    infer_each = Tuner.infer_each

    def timed_step(*arguments, **options):
        began = time.process_time()
        result = step(*arguments, **options)
        seconds["steps"] += time.process_time() - began
        return result

    def timed_inference(*arguments):
        began = time.process_time()
        yield from infer_each(*arguments)  # the time in which its results are stored counts too
        seconds["teacher"] += time.process_time() - began

    with patch.multiple(Tuner, step=timed_step, infer_each=timed_inference):
        jobs.train(path, fresh=True)
    return seconds


def cost(folder: Path) -> None:
    os.environ["SAFETUNE_CACHE"] = str(folder / "empty cache")
    shutil.rmtree(folder / "empty cache", ignore_errors=True)
    path = folder / "timed.yaml"
    path.write_text(json.dumps(recipe(folder, "timed", STUDENT, TIMED_STEPS, distilling(folder))))
    seconds = timed_run(str(path))
    phases = json.loads((folder / "timed/memory.json").read_text())["phases"]
    print(
        f"RESULT safetune: {seconds['teacher'] / TIMED_STEPS:.2f} s a step and "
        f"{phases.pop('teacher'):.0f} MiB for the teacher, then "
        f"{seconds['steps'] / TIMED_STEPS:.2f} s and {max(phases.values()):.0f} MiB, "
        f"first loss {jobs.metrics(folder / 'timed')[0]['loss']:.5f}",
        flush=True,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    paths = [Path(path).absolute() for path in sys.argv[2:]]
    paths[0].mkdir(parents=True, exist_ok=True)
    commands = {"losses": losses, "learn": learn, "cost": cost, "cost-of-trl": cost_of_trl}
    commands[sys.argv[1]](*paths)
