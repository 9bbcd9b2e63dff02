"""ViT with DistilGPT-2 learns to caption shapes that this script draws, and is tested on more.

python benchmarks/shapes.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

import transformers as hf
from PIL import Image, ImageDraw

import safetune

RECIPE = {
    "model": {"path": "distilbert/distilgpt2", "encoder": "google/vit-base-patch16-224"},
    "adapter": {"r": 8, "alpha": 16, "targets": ["c_attn", "c_fc"]},
    "data": {"train": "train.jsonl"},
    "train": {"steps": 40, "global_batch": 6, "micro_batch": 3, "lr": 5e-4, "warmup_steps": 3},
}
CAPTIONS = [
    (colour, shape) for colour in ("red", "green", "blue") for shape in ("circle", "square")
]


def drawn(folder: Path, index: int) -> dict:
    draw, (colour, shape) = random.Random(index), CAPTIONS[index % len(CAPTIONS)]
    size = draw.randint(90, 150)
    left, top, image = (
        draw.randint(5, 219 - size),
        draw.randint(5, 219 - size),
        Image.new("RGB", (224, 224), "white"),
    )
    pen = ImageDraw.Draw(image)
    (pen.ellipse if shape == "circle" else pen.rectangle)(
        (left, top, left + size, top + size), colour
    )
    image.save(folder / f"{index}.png")
    return {"image": f"{index}.png", "completion": f"{colour} {shape}"}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [drawn(folder, index) for index in range(258)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:240]))
    (folder / "shapes.yaml").write_text(json.dumps(RECIPE | {"output": str(folder / "run")}))
    run = safetune.train(folder / "shapes.yaml", num_gpus=2)
    print(
        f"generate: {safetune.generate(run, image=folder / rows[-1]['image'])!r} for a "
        f"{rows[-1]['completion']}"
    )
    merged = safetune.merge(run, folder / "merged")
    model, tokenizer = (
        hf.VisionEncoderDecoderModel.from_pretrained(merged),
        hf.AutoTokenizer.from_pretrained(merged),
    )
    pixels = hf.ViTImageProcessor.from_pretrained(merged)(
        [Image.open(folder / row["image"]) for row in rows[240:]], return_tensors="pt"
    )
    captions = tokenizer.batch_decode(
        model.generate(**pixels, max_new_tokens=6), skip_special_tokens=True
    )
    right = sum(
        caption == row["completion"] for caption, row in zip(captions, rows[240:], strict=True)
    )
    print(f"The merged model is right on {right} of {len(captions)} new images.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
