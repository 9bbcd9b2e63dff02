"""GPT-2's held-out scores before and after training, and the speed of prompts in a batch.

    python benchmarks/answers.py E2E.csv FOLDER

The scores are checked against the commands of sacrebleu and rouge-score, on the same answers.
"""

import csv
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers as hf
from peft import PeftModel

import safetune
from safetune.data.encode.questions import typed_question
from safetune.execution.batching import Batching
from safetune.generation.sampling import Decoding
from safetune.results.answers import answer_texts, checked_prompt

MODEL, PROMPTS, TOKENS = "openai-community/gpt2", 64, 48


def by_the_libraries(folder: Path, records: list[dict], key: str) -> dict[str, float]:
    """Their commands read a line for each answer, and a file for each reference."""

    def write(name: str, lines: list[str]) -> str:
        (folder / name).write_text("".join(" ".join(line.split()) + "\n" for line in lines))
        return str(folder / name)

    most, answers = (
        max(len(each["references"]) for each in records),
        write("answers.txt", [each[key] for each in records]),
    )
    # Repeating a reference changes no score.
    files = [
        write(
            f"ref{at}.txt", [each["references"][at % len(each["references"])] for each in records]
        )
        for at in range(most)
    ]
    command = [
        sys.executable,
        "-m",
        "sacrebleu",
        *files,
        "-i",
        answers,
        "-m",
        "bleu",
        "chrf",
        "-b",
        "-w",
        "6",
    ]
    bleu, chrf = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    pairs = [
        (each[key], reference, at)
        for at, each in enumerate(records)
        for reference in each["references"]
    ]
    options = {
        "prediction_filepattern": write("one.txt", [pair[0] for pair in pairs]),
        "rouge_types": "rougeL",
    }
    options |= {
        "target_filepattern": write("other.txt", [pair[1] for pair in pairs]),
        "output_filename": folder / "rouge.csv",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(
        [sys.executable, "-m", "rouge_score.rouge", "--noaggregate", *flags],
        capture_output=True,
        check=True,
    )
    best = [0.0] * len(records)
    for (_, _, at), line in zip(pairs, csv.DictReader((folder / "rouge.csv").open()), strict=True):
        best[at] = max(best[at], float(line["rougeL-F"]))
    return {"bleu": bleu, "chrf": chrf, "rouge_l": sum(best) / len(best)}


def times(recipe: dict, run: Path, prompts: list[str]) -> None:
    tuner = safetune.prepare(
        recipe, {"adapter.init_from": str(run / "adapter"), "memory.meter": False}
    )
    asked = [
        checked_prompt(tuner.job, typed_question(text, tuner.recipe.data.prompt_template))
        for text in prompts
    ]
    found = {}
    for rows in len(asked), 1:
        began = time.process_time()
        found[rows] = [
            answer.text for answer in answer_texts(tuner, asked, Decoding(TOKENS), Batching(rows))
        ]
        print(
            f"{len(asked)} prompts, {rows} at a time: {time.process_time() - began:.1f} s",
            flush=True,
        )
    model, same = (
        PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(MODEL), run / "adapter"),
        0,
    )
    for prompt, answer in zip(asked[:16], found[len(asked)], strict=False):
        new = model.generate(torch.from_numpy(prompt.input_ids)[None], max_new_tokens=TOKENS)[
            0, len(prompt.input_ids) :
        ]
        same += tuner.tokenizer.decode(new, skip_special_tokens=True).strip() == answer
    print(
        f"The same answers: {found[1] == found[len(asked)]}. "
        f"Plain PEFT gives {same} of the first 16."
    )


def main(source: Path, folder: Path) -> None:
    rows = list(csv.DictReader(source.open(encoding="utf-8", newline="")))
    unseen = random.Random(0).sample(sorted({row["mr"] for row in rows}), PROMPTS)
    data = {
        "train": [row for row in rows if row["mr"] not in unseen],
        "eval": [row for row in rows if row["mr"] in unseen],
    }
    data |= {"columns": {"prompt": "mr", "completion": "ref"}, "prompt_template": "{prompt}\n"}
    recipe = {
        "output": str(folder / "run"),
        "model": {"path": MODEL, "dtype": "fp32"},
        "data": data,
    }
    recipe["train"] = {"steps": 40, "global_batch": 8, "lr": 5e-4, "schedule": "constant"}
    run = safetune.train(recipe, {"data.eval": None}, num_gpus=2)
    options = {"base": True, "metrics": ["bleu", "chrf", "rouge_l"], "max_new_tokens": TOKENS}
    print(
        safetune.evaluate(
            run, {"data.eval": data["eval"]}, 2, output=folder / "answers.jsonl", **options
        )
    )
    records = list(map(json.loads, (folder / "answers.jsonl").read_text().split("\n")[:-1]))
    for key in "base_answer", "answer":
        print(f"The libraries on each {key}: {by_the_libraries(folder, records, key)}", flush=True)
    times(recipe, run, unseen)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute())
