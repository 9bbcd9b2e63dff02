"""A run that is killed and resumed learns what an unbroken one learns."""

import io
import json
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from models import token_rows, write_rows
from safetensors.torch import load_file
from support import jobs, plain

FORMAT_1 = jobs.ROOT / "tests/format1"
# 14 rows in batches of 5: the second epoch is steps 4 to 6.
LONG = {
    "data": {"shuffle": True},
    "train": {"steps": 9, "warmup_steps": 5, "schedule": "cosine", "save_every": 2},
}
KINDS = {
    "lora": {},
    "qlora": {"model": {"quantize": "nf4"}},
    "qlora-dropout": {"model": {"quantize": "nf4"}, "adapter": {"dropout": 0.2}},
}


def poisoned(recipe, *overrides):
    """Any row that starts with token 250 has a loss that is not a number."""
    from safetune.objectives.sft import Sft

    real = Sft.loss

    def loss(self, policy, samples):
        bad = any(sample.sequences[0].input_ids[0] == 250 for sample in samples)
        return {"loss": real(self, policy, samples)["loss"] * (float("nan") if bad else 1)}

    with patch.object(Sft, "loss", loss):
        return jobs.train(recipe, *overrides)


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder, calls = tmp_path_factory.mktemp("resume"), {1: {}, 2: {}, 3: {}}
    recipes = {
        kind: jobs.write_recipe(folder / f"{kind}.yaml", tiny("llama"), rows_file, **LONG, **more)
        for kind, more in KINDS.items()
    }
    for kind, recipe in recipes.items():
        job = jobs.Background(folder / kind, "safetune", "train", recipe, "--num_gpus", 2)
        job.after_step(5)
        job.process.kill()
        job.ended(5)
        assert not (folder / kind / "finished.json").exists()

    def copy(name, ranks, *overrides, kind="lora", **options):
        shutil.copytree(folder / kind, folder / name)
        calls[ranks][name] = jobs.train, recipes[kind], f"output={folder / name}", *overrides
        return folder / name

    for kind, recipe in recipes.items():
        calls[2][f"{kind} unbroken"] = jobs.train, recipe, f"output={folder / kind} unbroken"
        for ranks in (2,) if "dropout" in kind else (1, 3):
            copy(f"{kind} on {ranks}", ranks, kind=kind)
    for stage in 0, 1, 2:
        copy(f"lora at stage {stage}", 2, f"zero.stage={stage}", "train.micro_batch=1")
    weights = copy("lora damaged", 1) / "checkpoints/step-4/exp_avg.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
    state = copy("newer", 1) / "checkpoints/step-4/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 2}))
    copy("other rate", 1, "train.lr=0.5")
    copy("other data", 1, f"data.train={write_rows(folder / 'other.jsonl', token_rows(seed=1))}")
    copy("shorter", 1, "train.steps=3")
    finished = recipes["lora"], f"output={folder / 'finished'}"
    calls[1] |= {
        "finish": (jobs.train, *finished, "train.steps=2"),
        "longer": (jobs.train, *finished, "train.steps=3"),
    }
    calls[1] |= {
        "before": (stamps, finished[1][7:]),
        "again": (jobs.train, *finished, "train.steps=3"),
        "after": (stamps, finished[1][7:]),
    }
    calls[1]["fresh"] = start_again, *finished

    shutil.copytree(FORMAT_1, folder / "format1")
    calls[2]["format 1"] = (
        jobs.train,
        str(folder / "format1/recipe.yaml"),
        f"output={folder / 'format1/run'}",
        "train.steps=4",
    )

    for name in "corrected", "edited":
        old = shutil.copytree(FORMAT_1.with_name("format1_rows"), folder / name)
        shutil.copytree(FORMAT_1 / "model", old / "model", dirs_exist_ok=True)
        arguments = str(old / "recipe.yaml"), f"output={old / 'run'}"
        calls[1][name] = with_its_notes, *arguments, "train.steps=4"
        calls[1][f"{name} again"] = with_its_notes, *arguments, "train.steps=5"
    (folder / "edited/pairs.csv").write_text("prompt,completion\n1+1,2\n2+2,5\n")

    rows = token_rows(30)
    for index in 6, *range(10, 30):
        rows[index]["input_ids"][0] = 250 if index in (6, 12, 15, 20, 29) else 3
    bad = jobs.write_recipe(
        folder / "bad.yaml",
        tiny("llama"),
        write_rows(folder / "bad.jsonl", rows),
        train={"save_every": 1},
    )
    for stage in 0, 2, 3:
        calls[2][f"one bad step at stage {stage}"] = (
            poisoned,
            bad,
            "train.steps=2",
            f"zero.stage={stage}",
            f"output={folder}/bad{stage}",
        )
    calls[2]["lasting"] = poisoned, bad, "train.steps=6"
    return folder, {
        name: outcome[0]
        for ranks in calls
        for name, outcome in jobs.on_ranks(ranks, folder, calls[ranks]).items()
    }


def stamps(run):
    return {
        str(path): path.stat().st_mtime_ns for path in Path(run).rglob("[!.]*") if path.is_file()
    }


def with_its_notes(*arguments):
    with redirect_stderr(io.StringIO()) as said:
        return jobs.train(*arguments), said.getvalue()


def start_again(*arguments):
    return jobs.train(*arguments, "train.lr=0.5", "train.steps=1", fresh=True)


@pytest.mark.parametrize(
    "name",
    [f"{kind} on {ranks}" for kind in ("lora", "qlora") for ranks in (1, 3)]
    + [f"lora at stage {stage}" for stage in range(3)]
    + ["lora damaged"],
)
def test_resumed_elsewhere_it_has_the_unbroken_losses(ran, name):
    assert ran[1][name] == str(ran[0] / name)
    lines, unbroken = (
        jobs.metrics(ran[0] / name),
        jobs.metrics(ran[0] / f"{name.split()[0]} unbroken"),
    )
    assert [line["step"] for line in lines] == list(range(1, 10))
    assert [line["loss"] for line in lines] == pytest.approx(
        [line["loss"] for line in unbroken], abs=1e-4
    )
    # The steps up to the checkpoint were kept, and not taken again.
    assert lines[1] == jobs.metrics(ran[0] / name.split()[0])[1]


def test_on_the_same_ranks_with_dropout_it_is_bit_identical(ran):
    """For QLoRA. The kills at random moments, below, show it for LoRA."""
    resumed, unbroken = (
        ran[0] / f"qlora-dropout {end}/adapter/adapter_model.safetensors"
        for end in ("on 2", "unbroken")
    )
    assert resumed.read_bytes() == unbroken.read_bytes()
    assert (
        plain.distance(load_file(resumed), plain.adapter_in(ran[0] / "qlora unbroken/adapter"))
        > 0.01
    )


def test_checkpoints_are_small_and_few(ran):
    run = ran[0] / "lora unbroken"
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-8", "step-9"]
    adapter = 4 * sum(tensor.numel() for tensor in plain.adapter_in(run / "adapter").values())
    assert (
        sum(path.stat().st_size for path in (run / "checkpoints/step-9").iterdir())
        <= 3.5 * (run / "adapter/adapter_model.safetensors").stat().st_size
    )
    assert adapter == 4 * 2 * 4 * (2 * (40 + 40) + 2 * (40 + 20) + 3 * (40 + 67))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("other rate", ["train.lr: 0.01 -> 0.5", "--fresh"]),
        ("other data", ["the data's content", "--fresh"]),
        ("shorter", ["more than 3"]),
        ("newer", ["format 2", "Upgrade"]),
    ],
)
def test_another_run_is_refused_and_nothing_is_touched(ran, name, words):
    assert ran[1][name]["code"] == 2 and all(word in ran[1][name]["error"] for word in words)
    assert jobs.metrics(ran[0] / name) == jobs.metrics(ran[0] / "lora")


def test_a_finished_run_is_left_alone_unless_made_longer_or_fresh(ran):
    assert ran[1]["before"] == ran[1]["after"] and len(ran[1]["before"]) > 10
    assert [line["step"] for line in jobs.metrics(ran[0] / "finished.old1")] == [1, 2, 3]
    assert (ran[0] / "finished.old1/adapter").is_dir() and len(
        jobs.metrics(ran[0] / "finished")
    ) == 1


def test_a_run_of_format_1_resumes(ran):
    model = plain.base_model(FORMAT_1 / "model")
    rows = [json.loads(line) for line in (FORMAT_1 / "rows.jsonl").read_text().splitlines()]
    expected = plain.train(plain.adapted(model, r=2), plain.in_batches(rows, 3, 4))
    lines = jobs.metrics(ran[0] / "format1/run")
    assert lines[:2] == jobs.metrics(FORMAT_1 / "run")
    assert [line["loss"] for line in lines] == pytest.approx(
        [loss for loss, _ in expected], rel=1e-4
    )


def test_a_run_of_format_1_goes_on_with_corrected_masks_and_says_so(ran):
    assert "masks have been corrected" in ran[1]["corrected"][1]
    # Each answer is a digit and the end token.
    # Steps 2 and 4 are the two chats, whose first answers carry no loss.
    assert [line["tokens"] for line in jobs.metrics(ran[0] / "corrected/run")] == [4, 8, 4, 4, 4]
    assert "corrected" not in ran[1]["corrected again"][1].replace(str(ran[0] / "corrected"), "")


def test_a_run_of_format_1_with_edited_rows_is_refused(ran):
    assert "the data's content" in ran[1]["edited"][0]["error"]
    assert len(jobs.metrics(ran[0] / "edited/run")) == 2


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_step_that_is_not_finite_changes_nothing(ran, stage):
    run = ran[0] / f"bad{stage}"
    assert [line.get("skipped", False) for line in jobs.metrics(run)] == [False, True]
    for file in "weights", "exp_avg", "exp_avg_sq":
        before, after = (
            load_file(run / f"checkpoints/step-{step}/{file}.safetensors") for step in (1, 2)
        )
        assert all(torch.equal(before[name], after[name]) for name in before)


def test_lasting_failures_stop_the_run_and_name_the_rows(ran):
    assert (
        "5 steps in a row" in (error := ran[1]["lasting"]["error"])
        and "these rows: bad.jsonl line 30." in error
    )


@pytest.mark.long
def test_kills_at_random_moments(tmp_path):
    script = jobs.ROOT / "benchmarks/kills.py"
    done = subprocess.run(
        [sys.executable, script, "--kills=2", "--ranks=1", f"--folder={tmp_path}"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "2 kills" in done.stdout, done.stdout + done.stderr
