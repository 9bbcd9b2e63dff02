"""Runs that an older version began go on with their own split, tokens and defaults."""

import contextlib
import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from models import write_rows
from support import jobs, plain

import safetune
from safetune.recipe.versions import Rules, rules_of

VERSION_1 = jobs.ROOT / "tests/version1"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text())


def inside(folder, name, *arguments):
    """The runs name their files from their folder."""
    with contextlib.chdir(folder):
        return getattr(jobs, name)(*arguments)


def held_out_rows(folder, run):
    from safetune.api.saved_weights import recipe_for_inference
    from safetune.checkpoint.saved import SavedRun
    from safetune.cluster.ranks import join

    with contextlib.chdir(folder):
        recipe, checkpoint = recipe_for_inference(run, (), False)
        return [
            row.origin
            for row in SavedRun(recipe, checkpoint, join(recipe.train.timeout)).held_out()[1]
        ]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = shutil.copytree(VERSION_1, tmp_path_factory.mktemp("stored") / "runs")
    swapped = shutil.copytree(VERSION_1, folder.with_name("swapped"))
    rows = (swapped / "dpo.jsonl").read_text()
    (swapped / "dpo.jsonl").write_text(
        rows.replace("chosen", "?").replace("rejected", "chosen").replace("?", "rejected")
    )
    here = str(folder)
    calls = {"swapped": (inside, str(swapped), "train", "dpo.yaml")}
    asked = [{"prompt": prompt, "output": "It is 0"} for prompt in ("Sum 0", "Sum 77", "Sum 78")]
    write_rows(folder / "new.jsonl", asked)
    calls["new file"] = inside, here, "evaluate", "sft", "data.eval=new.jsonl"
    calls["no rows"] = inside, here, "evaluate", "sft", "data.eval=new.jsonl", "data.train=gone.csv"
    for kind in EXPECTED:
        calls[f"{kind} rows"] = held_out_rows, here, kind  # while it is unfinished
        calls[kind] = inside, here, "train", f"{kind}.yaml"
        calls[f"{kind} again"] = inside, here, "train", f"{kind}.yaml"
        calls[f"{kind} eval"] = inside, here, "evaluate", kind
    calls["answer"] = inside, here, "generate", "sft", None, None, None, {"rows": "sft.jsonl"}
    calls["label"] = (
        inside,
        here,
        "generate",
        "classify",
        None,
        None,
        None,
        {"rows": "classify.jsonl"},
    )
    return folder, {name: found[0] for name, found in jobs.on_ranks(1, folder, calls).items()}


@pytest.mark.parametrize("kind", EXPECTED)
def test_it_finishes_as_it_would_have(ran, kind):
    folder, found = ran
    lines = jobs.metrics(folder / kind)
    assert found[kind] == found[f"{kind} again"] == kind
    assert [line["loss"] for line in lines] == pytest.approx(EXPECTED[kind]["losses"], rel=1e-4)
    assert found[f"{kind} rows"] == EXPECTED[kind]["held_out"]
    for measured in lines[-1], found[f"{kind} eval"]:
        assert measured["eval_loss"] == pytest.approx(EXPECTED[kind]["eval_loss"], rel=1e-4)
    assert json.loads((folder / kind / "identity.json").read_text())["version"] == 1


def test_it_answers_and_merges_on_the_tokens_that_it_was_trained_on(ran, monkeypatch):
    folder, found = ran
    monkeypatch.chdir(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained("model")
    # Version 1 parsed a typed token, and left `input` out beside `prompt`.
    ids = tokenizer("Sum 1 <s>9</s>:", return_tensors="pt").input_ids
    merged = plain.base_model(safetune.merge("sft", "merged"))
    tuned = peft.PeftModel.from_pretrained(plain.base_model("model"), "sft/adapter")
    assert torch.allclose(merged(ids).logits, tuned(ids).logits, atol=1e-4)
    new = merged.generate(ids, max_new_tokens=8)[0, ids.shape[1] :]
    assert found["answer"][1]["answer"] == tokenizer.decode(new[new != 2]).strip()

    classifier = hf.AutoModelForSequenceClassification.from_pretrained(
        safetune.merge("classify", "classifier")
    )
    cut = [torch.tensor([tokenizer(row["text"]).input_ids[:40]]) for row in found["label"]]
    labels = [classifier.config.id2label[int(classifier(each).logits.argmax())] for each in cut]
    assert [row["answer"] for row in found["label"]] == labels


def test_a_newly_named_eval_file_is_checked_against_the_training_rows(ran):
    _, found = ran
    assert found["new file"]["rows"] == 2
    assert found["new file"]["left_out_because"] == {"trained on": 1}
    assert found["no rows"]["rows"] == 3


def test_its_own_held_out_rows_stay_and_their_overlap_is_counted(ran):
    folder, found = ran
    prompts = [json.loads(row)["prompt"] for row in (folder / "sft.jsonl").read_text().splitlines()]
    lines = {int(origin.split()[-1]) for origin in EXPECTED["sft"]["held_out"]}
    trained = {prompt for line, prompt in enumerate(prompts, 1) if line not in lines}
    overlap = sum(prompts[line - 1] in trained for line in lines)
    assert found["sft eval"]["rows_trained_on"] == overlap > 0


def test_two_columns_whose_names_were_swapped_are_other_data(ran):
    assert "the data's content" in ran[1]["swapped"]["error"]


def test_a_run_of_a_later_version_is_refused():
    assert rules_of({"version": 2}) is Rules.CURRENT
    with pytest.raises(safetune.UserError, match=r"has version 3.*Upgrade"):
        rules_of({"version": 3})
