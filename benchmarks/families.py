"""Runs every family that transformers lists, shrunken, at the default recipe beside plain PEFT.

    python benchmarks/families.py [tokens|images|prompts [FAMILY ...]]

Without names it tries all. docs/families.md is rewritten. Each family is planned, trained for two
steps on two ZeRO-3 ranks, evaluated and merged. tests/families.py says what must hold. Most
processors of images need the extra `vision`.
"""

import json
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import transformers  # noqa: E402
from support import families, forks, jobs  # noqa: E402
from transformers.models.auto import modeling_auto  # noqa: E402

RESULTS = ROOT / "benchmarks/results"
FILES = {
    "tokens": "families.json",
    "images": "families_on_images.json",
    "prompts": "families_text_to_text.json",
}
TITLES = {
    "tokens": "On rows of text",
    "images": "On chats with images",
    "prompts": "Encoder-decoder text models",
}
HEADING = """# Model families

Search this page for your model's `model_type`, which is in its `config.json`. The page is generated
by `benchmarks/families.py`, with transformers {version}.

The script takes every causal, image-text-to-text and text-to-text family that transformers lists,
and builds a small copy of it with random weights. It plans a job on that copy, trains it with the
default recipe on two CPU ranks in fp32, evaluates it and merges it.

Chats with images have 0, 1 or 2 images of mixed sizes, and go through the family's own processor.
They are tried twice: with the vision tower frozen, and with adapters on it.

A family **works** if all of these hold:

- Each step's loss and gradient norm equal those of plain PEFT.
- Training, `eval`, plain PEFT and the merged model all give the same held-out loss.
- The merged tensors have the same names and shapes as the base model's. Blocks that share weights,
  as in Zamba, get one adapter each, and so they are merged as separate blocks.

Most remarks are what a run prints for that family. "Does without" means that
[the start-up proof](memory.md#the-start-up-proof) turned that optimization off.

"""


def outcome(reads: str, family: str) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write = partial(families.write_family, depth=2 if reads == "images" else 4, reads=reads)
        if problem := forks.call(write, family, str(folder / "base")):
            return ["not shrunken", problem]
        for adapter in [{}, {"train_tower": True}] if reads == "images" else [{}]:
            for result in "run", "merged":
                shutil.rmtree(folder / result, ignore_errors=True)
            data = {"max_length": 2048} if reads == "images" else {}
            recipe = families.write_job(
                folder, adapter=adapter, data=data, memory={"preflight": not adapter}
            )
            try:
                ran = jobs.on_ranks(2, folder, {"job": (families.train_and_evaluate, recipe)})[
                    "job"
                ][0]
            except Exception as error:
                return ["crashes", str(error)]
            status, remark = forks.call(
                partial(families.judge, excuse_unstable=True, reads=reads), str(folder), ran
            )
            if status == "refused" and adapter:
                return ["works", f"Only with a frozen tower. {remark}"]
            if status != "works":
                break
        return [status, remark]


def section(results: dict[str, list[str]]) -> str:
    text, titles = (
        "",
        {
            "works": "Families that work",
            "refused": "Refused before loading",
            "wrong": "Wrong",
            "crashes": "Crash",
        },
    )
    for status, title in (
        titles | {"not shrunken": "Not tried: no small copy runs in plain transformers"}
    ).items():
        by_remark: dict[str, list[str]] = {}
        for family, (found, remark) in sorted(results.items()):
            if found == status:
                by_remark.setdefault(
                    "" if status == "not shrunken" else remark.replace(f" ({family})", ""), []
                ).append(family)
        if count := sum(map(len, by_remark.values())):
            text += f"### {title} ({count})\n\n| Families | Remark |\n| --- | --- |\n"
            text += (
                "".join(
                    f"| {', '.join(names)} | {remark} |\n"
                    for remark, names in sorted(by_remark.items())
                )
                + "\n"
            )
    return text


def listed(reads: str) -> list[str]:
    seeing = families.MULTIMODAL.keys() - {"vision-encoder-decoder"}
    if reads == "prompts":  # the others there hear audio
        return [
            name
            for name in sorted(families.TEXT_TO_TEXT)
            if getattr(transformers.CONFIG_MAPPING[name], "is_encoder_decoder", False)
        ]
    return sorted(
        seeing
        if reads == "images"
        else seeing | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    )


def stored(reads: str) -> dict[str, list[str]]:
    path = RESULTS / FILES[reads]
    return json.loads(path.read_text()) if path.exists() else {}


def main(kinds: list[str], names: list[str]) -> None:
    forks.stand_in_for_processes()
    for reads in kinds:
        results, tried = stored(reads) if names else {}, names or listed(reads)
        with ThreadPoolExecutor(2) as pool:
            for family, (status, remark) in zip(
                tried, pool.map(partial(outcome, reads), tried), strict=True
            ):
                print(f"{family:30} {status:13} {remark}", flush=True)
                results[family] = [status, remark.strip().splitlines()[-1] if remark else ""]
                lines = (
                    f" {json.dumps(name)}: {json.dumps(found)}"
                    for name, found in sorted(results.items())
                )
                (RESULTS / FILES[reads]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    page = HEADING.format(version=transformers.__version__)
    page += "".join(f"## {title}\n\n{section(stored(reads))}" for reads, title in TITLES.items())
    (ROOT / "docs/families.md").write_text(page.rstrip() + "\n")
    sys.exit(
        any(
            status in ("wrong", "crashes")
            for reads in kinds
            for status, _ in stored(reads).values()
        )
    )


if __name__ == "__main__":
    main(sys.argv[1:2] or list(TITLES), sys.argv[2:])
