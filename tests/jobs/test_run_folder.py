"""A run knows its base and its held-out rows, loses no user's file, and runs no code unasked."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from models import token_rows, write_model, write_rows
from safetensors.torch import load_file, save_file
from support import jobs

import safetune
from safetune.model.fingerprint import ends_fingerprint
from safetune.recipe.load import load_recipe, load_stored_recipe
from safetune.run import Run

CODE = """
from pathlib import Path
from transformers import LlamaForCausalLM

Path({mark!r}).touch()


class Own(LlamaForCausalLM):
    pass
"""


def steps(folder, *calls):
    """Each is (function, *arguments). They run one after another on one rank."""
    return [
        each[0]
        for each in jobs.on_ranks(
            1, folder, dict(zip(map(str, range(99)), calls, strict=False))
        ).values()
    ]


def refused(outcome, *words):
    return outcome["code"] == 2 and all(word in outcome["error"] for word in words)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    """A finished run that held out a fraction, and had its output inside its folder of data."""
    folder = tmp_path_factory.mktemp("folders")
    (folder / "data").mkdir()
    write_rows(folder / "data/rows.jsonl", token_rows(20))
    sections = {"data": {"eval": 0.25}, "train": {"steps": 2}, "output": str(folder / "data/run")}
    recipe = jobs.write_recipe(folder / "job.yaml", tiny("llama"), folder / "data", **sections)
    assert (
        steps(folder, (jobs.train, recipe), (jobs.train, recipe, "train.steps=3"))
        == [str(folder / "data/run")] * 2
    )
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "data/run", tmp_path / "run")


def with_values(run, **sections):
    values = yaml.safe_load((run / "recipe.yaml").read_text())
    for name, section in sections.items():
        values[name] |= section
    (run / "recipe.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return str(run)


@pytest.mark.parametrize("stored_by", ["this release", "format 1's first"])
def test_held_out_rows_are_those_of_training_or_refused(run, tmp_path, stored_by):
    if stored_by != "this release":
        (run / "identity.json").unlink()
    same, longer = (
        write_rows(tmp_path / f"{count}.jsonl", token_rows(count)) for count in (20, 21)
    )
    moved, edited, more, fewer, seed, no_training_file = steps(
        tmp_path,
        *(
            (jobs.evaluate, str(run), change)
            for change in (
                f"data.train={same}",
                f"data.train={longer}",
                "data.eval=0.5",
                "data.eval=0.1",
                "data.split_seed=1",
            )
        ),
        (jobs.evaluate, str(run), "data.train=gone.jsonl", f"data.eval={longer}"),
    )
    assert (
        moved["eval_loss"] == pytest.approx(jobs.metrics(run)[-1]["eval_loss"])
        and fewer["rows"] == 2
    )
    assert refused(edited, "train 15 -> 16") and refused(
        more, "5 of the rows drawn were trained on"
    )
    assert refused(seed, "were trained on")
    assert (no_training_file["rows"], no_training_file["rows_left_out"]) == (
        6,
        15,
    )  # which were trained on


def test_a_base_that_differs_in_one_value_is_another(tmp_path, rows_file):
    base = Path(write_model("wide vocabulary", tmp_path / "base"))
    recipe = jobs.write_recipe(
        tmp_path / "run.yaml", base, rows_file, train={"steps": 1}, adapter={"targets": ["q_proj"]}
    )
    steps(tmp_path, (jobs.train, recipe))
    tensors, ends = (
        {k: t.clone() for k, t in load_file(base / "model.safetensors").items()},
        ends_fingerprint(base),
    )
    tensors["model.layers.15.mlp.up_proj.weight"][0, 0] += 1
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    assert ends_fingerprint(base) == ends
    for outcome in steps(
        tmp_path,
        (jobs.train, recipe, "train.steps=2"),
        (jobs.evaluate, str(tmp_path / "run"), f"data.eval={rows_file}"),
    ):
        assert refused(outcome, "the content of model.safetensors")
    with pytest.raises(safetune.UserError, match="is not the base that"):
        safetune.merge(tmp_path / "run", tmp_path / "merged")


def test_a_run_of_format_1_merges_only_into_its_base(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(jobs.ROOT / "tests/format1", tmp_path / "format1"))
    assert (safetune.merge("run", "merged") / "model.safetensors").exists()
    shutil.copy("merged/model.safetensors", "model")
    with pytest.raises(safetune.UserError, match="is not the base that"):
        safetune.merge("run", "again")


@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl",
        "memory.json",
        "report.html",
        "identity.json",
        "best/notes.txt",
        "checkpoints/step-1/x",
        "adapter",
    ],
)
def test_a_file_that_no_run_wrote_is_refused_before_loading(trained, tmp_path, name):
    (mine := tmp_path / "here" / name).parent.mkdir(parents=True)
    mine.write_text('{"step": 1}\n')
    [outcome] = steps(
        tmp_path, (jobs.train, str(trained / "job.yaml"), f"output={tmp_path / 'here'}")
    )
    assert (
        refused(outcome, name.partition("/")[0], "no run wrote")
        and mine.read_text() == '{"step": 1}\n'
    )


def test_the_users_recipe_and_data_outlast_a_run_beside_them(trained, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(text := f"# mine\n{(trained / 'job.yaml').read_text()}")
    rows = write_rows(tmp_path / "memory.json", token_rows())
    here = jobs.train, str(recipe), f"output={tmp_path}"
    assert refused(
        steps(tmp_path, (*here, f"data.train={rows}"))[0], "data.train", "where this run writes"
    )
    Path(rows).unlink()
    assert (
        steps(tmp_path, here) == [str(tmp_path)]
        and (tmp_path / "recipe.original.yaml").read_text() == text
    )


def test_a_rehearsal_goes_beside_the_users_files(trained, tmp_path):
    (tmp_path / "memory.json").write_text("mine")
    assert safetune.rehearse(trained / "job.yaml", [f"output={tmp_path}", "data.max_length=16"])[
        "folder"
    ] == str(tmp_path / "rehearsal")
    assert (tmp_path / "memory.json").read_text() == "mine"


def test_a_damaged_log_a_stray_file_and_a_lost_adapter_do_not_stop_a_run(trained, run, tmp_path):
    first, second, third = (run / "metrics.jsonl").read_bytes().splitlines()
    (run / "metrics.jsonl").write_bytes(
        b"\r\n".join([first, b"", second[:40] + b"\xff\0\0", b"[1]", third, b'{"st'])
    )
    assert safetune.report(run).exists() and [line["step"] for line in Run(run).metrics()] == [1, 3]
    adapter, memory = (
        (run / "adapter/adapter_model.safetensors").read_bytes(),
        (run / "memory.json").read_text(),
    )
    for name in "adapter", "best":
        shutil.rmtree(run / name)
    (run / "best").mkdir()
    (run / "best/notes.txt").write_text("mine")
    again = jobs.train, str(trained / "job.yaml"), f"output={run}"
    assert steps(tmp_path, (*again, "train.steps=3")) == [str(run)]
    assert (run / "adapter/adapter_model.safetensors").read_bytes() == adapter and (
        run / "memory.json"
    ).read_text() == memory
    assert steps(tmp_path, (*again, "train.steps=4")) == [str(run)] and len(jobs.metrics(run)) == 3


def save_as_best(recipe, folder):
    job = safetune.prepare(recipe)
    job.save(folder, ours=True)
    job.close()


def test_a_stray_file_in_best_stays_beside_the_result(trained, tmp_path):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/notes.txt").write_text("mine")
    assert steps(tmp_path, (save_as_best, str(trained / "job.yaml"), str(tmp_path / "best"))) == [
        None
    ]
    assert {"notes.txt", "adapter_config.json"} <= {
        path.name for path in (tmp_path / "best").iterdir()
    }


@pytest.mark.parametrize(
    ("pattern", "words"),
    [("adapter_config.json", "is damaged"), ("tokenizer*", "has no tokenizer")],
)
def test_a_damaged_result_is_refused_with_the_cause(run, tmp_path, pattern, words):
    for path in (run / "adapter").glob(pattern):
        path.write_text(path.read_text()[:50]) if "config.json" in pattern else path.unlink()
    assert all(
        refused(outcome, words)
        for outcome in steps(tmp_path, (jobs.evaluate, str(run)), (jobs.generate, str(run), "a"))
    )
    with pytest.raises(safetune.UserError, match=words):
        safetune.merge(run, tmp_path / "merged")


def test_the_reports_best_evaluation_is_the_true_one(run):
    lines = [
        {"step": step, "loss": 3.0, "eval_loss": 1.0 if step == 5002 else 2.0}
        for step in range(1, 10001)
    ]
    write_rows(run / "metrics.jsonl", lines)
    assert "<td>1.0000</td>" in safetune.report(run).read_text()


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "a\\\\${oc.env:HOME}", "${train.lr} ${"])
def test_stored_values_are_plain(run, text):
    with_values(run, data={"group_by": text})
    assert load_stored_recipe(run / "recipe.yaml").data.group_by == text.replace("\\\\", "\\")
    recipe = load_recipe(jobs.ROOT / "recipes/quickstart.yaml").changed({"data.group_by": text})
    Run(run).begin(recipe, 0, {})
    assert load_stored_recipe(run / "recipe.yaml").data.group_by == text


def test_code_in_a_run_that_someone_sent_runs_only_with_consent(run, tiny, tmp_path, monkeypatch):
    from transformers import dynamic_module_utils, utils

    for module in utils, dynamic_module_utils:
        monkeypatch.setattr(module, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, mark = shutil.copytree(tiny("llama"), tmp_path / "sent"), tmp_path / "ran"
    (base / "own.py").write_text(CODE.format(mark=str(mark)))
    config = json.loads((base / "config.json").read_text()) | {
        "auto_map": {"AutoModelForCausalLM": "own.Own"}
    }
    (base / "config.json").write_text(json.dumps(config))
    with_values(run, model={"path": str(base), "trust_remote_code": True})
    (run / "identity.json").unlink()
    shutil.rmtree(run / "checkpoints")
    for verb in (
        safetune.evaluate,
        lambda run: safetune.generate(run, "a"),
        lambda run: safetune.merge(run, tmp_path / "no"),
    ):
        with pytest.raises(
            safetune.UserError, match=r"own\.py. Read it, then pass --trust-remote-code"
        ):
            verb(run)
    assert not mark.exists()

    safetune.merge(run, tmp_path / "asked", trust_remote_code=True)
    assert mark.exists() and (safetune.merge(run, tmp_path / "as before") / "own.py").exists()
    (base / "own.py").write_text(CODE.format(mark=str(mark)) + "# changed")
    with pytest.raises(safetune.UserError, match="have not run before"):
        safetune.merge(run, tmp_path / "changed")


@pytest.mark.parametrize(
    "model",
    [{"attn_implementation": "someone/kernel"}, {"config": {"auto_map": {"AutoConfig": "a.B"}}}],
)
def test_a_stored_recipe_cannot_name_code_by_another_key(run, tmp_path, model):
    with pytest.raises(safetune.UserError, match="--trust-remote-code"):
        safetune.merge(with_values(run, model=model), tmp_path / "merged")
