"""A classifier on each family that transformers gives a head, shrunken by rule, beside plain PEFT.

    python benchmarks/heads.py [FAMILY ...]

Each is planned, trained for two steps on two ZeRO-3 ranks and merged. Its base is a language model
with no such head.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import families
import peft
import torch
import transformers as hf
from models import byte_tokenizer, write_rows
from support import forks, formulas, jobs, plain
from transformers.models.auto import modeling_auto as auto

import safetune
from safetune.model.thin import thin_config

CLASSIFY = {"kind": "classify"}


def write_base(family: str, folder: Path) -> str | None:
    if family not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return families.write_family(family, folder)
    try:
        model = hf.AutoModelForMaskedLM.from_config(
            thin_config(hf.AutoConfig.for_model(family), shallow=True)
        )
        model(input_ids=torch.arange(3, 20)[None])
    except Exception as error:
        return str(error)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(min(model.config.pad_token_id or 0, 2))
    tokenizer.save_pretrained(folder)
    return None


def compare(folder: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        safetune.merge(folder / "run", folder / "merged")
    load = hf.AutoModelForSequenceClassification.from_pretrained
    merged, report = load(folder / "merged", output_loading_info=True)
    assert not any(report.values()), report
    base = load(folder / "base", num_labels=3)
    base.config.get_text_config().pad_token_id = merged.config.get_text_config().pad_token_id
    for model in base, merged:  # some hybrids fail with a cache
        model.config.use_cache = False
    model = peft.PeftModel.from_pretrained(base, folder / "start/adapter", is_trainable=True)
    batches = [[batch] for batch in plain.in_batches(formulas.LABELLED, 5, 2)]
    steps = plain.train(
        model,
        batches,
        1e-3,
        loss=lambda model, rows: (formulas.loss_of(model, None, rows, CLASSIFY)[0], 1),
    )
    found = [(line["loss"], line["grad_norm"]) for line in jobs.metrics(folder / "run")]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(steps), rtol=1e-3, atol=0)
    torch.testing.assert_close(
        *(formulas.logits_of(each.eval(), "7 + 1") for each in (merged, model)), rtol=0, atol=2e-3
    )


def outcome(family: str, folder: Path) -> str:
    if problem := forks.call(write_base, family, folder / "base"):
        return f"not shrunken: {problem}"
    rows, train = (
        write_rows(folder / "rows.jsonl", formulas.LABELLED),
        {"steps": 2, "micro_batch": "auto", "lr": 1e-3},
    )
    recipe = jobs.write_recipe(
        folder / "run.yaml",
        folder / "base",
        rows,
        objective=CLASSIFY,
        train=train,
        data={"max_length": 32},
    )
    calls = {"start": (jobs.train, recipe, "train.lr=0", f"output={folder / 'start'}")}
    calls["run"] = jobs.train, recipe, "memory.preflight=true"
    if isinstance(ran := jobs.on_ranks(2, folder, calls)["run"][0], dict):
        return f"{'refused' if ran['code'] == 2 else 'crashes'}: {ran['error'][-700:]}"
    try:
        forks.call(compare, folder)
    except Exception as error:
        return f"wrong: {error!r}"
    return "works"


if __name__ == "__main__":
    forks.stand_in_for_processes()
    for name in sys.argv[1:] or sorted(auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES):
        with tempfile.TemporaryDirectory() as scratch:
            print(f"RESULT {name:24} {' '.join(outcome(name, Path(scratch)).split())}", flush=True)
