"""SmolVLM learns to answer questions on pictures that this script draws, and is tested on more.

    python benchmarks/pictures.py FOLDER

The answers have a form that only the training rows show, and a content that only the picture does.
"""

import json
import random
import sys
from pathlib import Path

import torch
import transformers as hf
from PIL import Image, ImageDraw

import safetune

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECIPE = {
    "model": {"path": MODEL, "dtype": "fp32"},
    "data": {"train": "train.jsonl", "max_pixels": 512 * 512, "max_length": 256},
    "train": {"steps": 16, "global_batch": 4, "lr": 5e-4, "warmup_steps": 2},
}
COLOURS, SHAPES = ("red", "green", "blue"), ("circle", "square")
TRAINED, HELD_OUT = 64, 24


def drawn(folder: Path, index: int) -> dict:
    draw, colour, shape = random.Random(index), COLOURS[index % 3], SHAPES[index // 3 % 2]
    width, height = draw.randint(240, 900), draw.randint(240, 900)
    size = int(min(width, height) * draw.uniform(0.4, 0.7))
    left, top, image = (
        draw.randint(0, width - size),
        draw.randint(0, height - size),
        Image.new("RGB", (width, height), "white"),
    )
    pen = ImageDraw.Draw(image)
    (pen.ellipse if shape == "circle" else pen.rectangle)(
        (left, top, left + size, top + size), colour
    )
    image.save(folder / f"{index}.png")
    question, answer = (
        ("Which colour?", f"colour={colour}")
        if index // 6 % 2
        else ("Which shape?", f"shape={shape}")
    )
    return {"images": [f"{index}.png"], "prompt": question, "completion": answer}


@torch.no_grad()
def right_answers(
    path: str | Path, processor: hf.ProcessorMixin, rows: list[dict], folder: Path
) -> int:
    model, right = hf.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32), 0
    for row in rows:
        parts = [
            {"type": "image", "path": str(folder / row["images"][0])},
            {"type": "text", "text": row["prompt"]},
        ]
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        new = model.generate(**inputs, max_new_tokens=8, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        right += processor.decode(new, skip_special_tokens=True).strip() == row["completion"]
    return right


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [drawn(folder, index) for index in range(TRAINED + HELD_OUT)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:TRAINED]))
    (folder / "pictures.yaml").write_text(json.dumps(RECIPE | {"output": str(folder / "run")}))
    print(f"Planned peak: {safetune.plan(folder / 'pictures.yaml', num_gpus=2)['peak_mib']} MiB.")
    run, last = safetune.train(folder / "pictures.yaml", num_gpus=2), rows[-1]
    print(
        f"generate: {safetune.generate(run, last['prompt'], folder / last['images'][0])!r} for "
        f"{last['completion']!r}"
    )
    merged = safetune.merge(run, folder / "merged")
    processor = hf.AutoProcessor.from_pretrained(merged)
    print(
        f"Merged, in plain transformers: "
        f"{right_answers(merged, processor, rows[TRAINED:], folder)} of {HELD_OUT}."
    )
    print(
        f"The base: {right_answers(MODEL, processor, rows[TRAINED : TRAINED + 12], folder)} of 12."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
