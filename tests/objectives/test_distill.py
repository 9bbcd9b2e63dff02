"""Distillation on real ranks against the formula on plain PEFT, and the store that it reads."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch
import transformers as hf
from models import LLAMA, byte_tokenizer, token_rows, write_rows
from support import jobs, plain, teachers
from tokenizers import normalizers

from safetune import SafetuneError, UserError
from safetune.cluster.gpus import cpu_ranks
from safetune.data.teacher_store import TeacherStore
from safetune.recipe.load import load_recipe
from safetune.resolve.job import resolve
from safetune.resolve.teacher import check_tokenizers, with_teacher
from safetune.results.report import write_report
from safetune.run import Run
from safetune.sizing.child import plan_in_child

ROWS = token_rows()
HELD_OUT = token_rows(count=4, seed=1)
BATCHES = plain.in_batches(ROWS, 5, 3)
# The objective's keys, and the other sections.
CASES = {
    "exact": ({}, {"data": {"eval": "HELD_OUT"}}),
    "top k": ({"top_k": 6}, {"train": {"micro_batch": "auto"}}),
    "reverse": ({"divergence": "reverse_kl"}, {"zero": {"offload_teacher": "disk"}}),
    "jsd": ({"divergence": "jsd", "jsd_beta": 0.3, "temperature": 2.0, "label_share": 0.2}, {}),
    "reverse top k": ({"divergence": "reverse_kl", "top_k": 6, "temperature": 0.8}, {}),
    "jsd top k": ({"divergence": "jsd", "top_k": 6, "label_share": 0.5}, {"zero": {"stage": 2}}),
}


def write(config, folder):
    torch.manual_seed(config.hidden_size)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The student's head is large enough to be fetched in pieces. The teacher's has more rows."""
    folder = tmp_path_factory.mktemp("distill")
    sizes = {"hidden_size": 56, "vocab_size": 1040, "head_dim": 14, "initializer_range": 0.3}
    teacher = hf.Gemma2Config(**LLAMA | sizes, final_logit_softcapping=4.0, sliding_window=9)
    return SimpleNamespace(
        folder=folder,
        student=write(hf.LlamaConfig(**LLAMA | {"vocab_size": 1031}), folder / "student"),
        teacher=write(teacher, folder / "teacher"),
        rows=write_rows(folder / "rows.jsonl", ROWS),
        held_out=write_rows(folder / "held_out.jsonl", HELD_OUT),
    )


def recipe_for(files, name, objective=(), **sections):
    if sections.get("data", {}).get("eval"):
        sections["data"] = {"eval": files.held_out}
    sections["train"] = {"steps": len(BATCHES)} | sections.get("train", {})
    objective = {"kind": "distill", "teacher": files.teacher} | dict(objective)
    path = files.folder / f"{name}.yaml"
    return jobs.write_recipe(path, files.student, files.rows, objective=objective, **sections)


def watched(cache, function, *arguments, kill_at=None):
    """Call a function of `jobs` with this cache. Returns its result, and what it loaded and stored.

    `kill_at` is the phase in which the first rank is killed.
    """
    from safetune.jobs.output import RunOutput
    from safetune.training import tuner

    seen = {"loaded": [], "stored": 0}
    rank = jobs.ranks_here().rank
    build_model, add, log = tuner.build_model, TeacherStore.add, RunOutput.log

    def noting_build(recipe, *others):
        seen["loaded"].append(Path(recipe.model.path).name)
        return build_model(recipe, *others)

    def noting_add(store, key, table):
        if kill_at == "teacher" and rank == 0 and seen["stored"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        seen["stored"] += 1
        add(store, key, table)

    def noting_log(output, line):
        if kill_at == "student" and rank == 0 and line["step"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        log(output, line)

    with (
        patch.dict(os.environ, SAFETUNE_CACHE=cache.format(rank=rank)),
        patch.object(tuner, "build_model", noting_build),
        patch.object(TeacherStore, "add", noting_add),
        patch.object(RunOutput, "log", noting_log),
    ):
        return {"result": getattr(jobs, function)(*arguments), **seen}


def killed(cache, recipe, phase):
    return watched(cache, "train", recipe, kill_at=phase)


def after_damage(cache, recipe):
    """Change one bit of the store's smallest file, and train."""
    path = min(Path(cache).glob("teachers/*exact/*.rows"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[40] ^= 1
    path.write_bytes(content)
    return watched(cache, "train", recipe)


def with_no_disk(cache, recipe):
    with (
        patch("shutil.disk_usage", return_value=SimpleNamespace(free=1000)),
        patch("safetune.jobs.check.plan_or_refuse", return_value=None),
    ):
        return watched(cache, "train", recipe, "memory.preflight=true")


@pytest.fixture(scope="module")
def runs(files):
    """The results of all calls by name: first those on 3 ranks, and then those on 1."""
    folder = files.folder
    recipe = partial(recipe_for, files)
    calls = {1: {}, 3: {}}
    for count in calls:
        for name, (objective, sections) in CASES.items():
            path = recipe(f"{name} on {count}", objective, **sections)
            cache = folder / f"cache {count}"
            if name == "reverse":  # it has its own, so that the teacher runs from disk
                cache = folder / f"cache {count} of node {{rank}}"
            calls[count][f"{name} on {count}"] = (watched, str(cache), "train", path)

    three = str(folder / "cache 3")
    one = str(folder / "cache 1")
    cut = str(folder / "cache cut")
    in_student = recipe("killed student", train={"save_every": 1})
    in_teacher = recipe("killed teacher")
    split_rows = recipe("split rows", zero={"sequence_parallel": 3}, train={"micro_batch": "auto"})
    calls[3] |= {
        "split rows": (watched, three, "train", split_rows),
        "full": (watched, three, "train", recipe("full", adapter={"method": "none"})),
        "kill student": (killed, three, in_student, "student"),
        "kill teacher": (killed, cut, in_teacher, "teacher"),
    }

    other_teacher = shutil.copytree(files.teacher, folder / "other teacher")
    weights = other_teacher / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-3] + b"\x01" + weights.read_bytes()[-2:])
    changed = f"objective.teacher={other_teacher}"
    other_rows = write_rows(folder / "other.jsonl", [*token_rows(1, seed=2), *ROWS[1:]])
    of_a_run = recipe(
        "of a run", {"teacher": str(folder / "exact on 1"), "teacher_quantize": "nf4"}
    )
    calls[1] |= {
        "killed student": (watched, three, "train", in_student),
        "killed teacher": (watched, cut, "train", in_teacher),
        "damaged": (after_damage, three, recipe("damaged")),
        "other row": (watched, one, "train", recipe("other row"), f"data.train={other_rows}"),
        "other teacher": (watched, one, "train", recipe("another"), changed),
        "resumed with another": (watched, one, "train", in_student, changed, "train.steps=5"),
        "no disk": (with_no_disk, str(folder / "cache full"), recipe("no disk")),
        "of a run": (watched, one, "train", of_a_run),
        "eval": (watched, one, "evaluate", str(folder / "exact on 1")),
        "generate": (watched, one, "generate", str(folder / "exact on 1"), "abc"),
    }
    results = jobs.on_ranks(3, folder, calls[3])
    return results | jobs.on_ranks(1, folder, calls[1])


def assert_steps_are_plain(files, name, settings, teacher=None, model=None):
    teacher = teacher or plain.base_model(files.teacher)
    model = model or plain.adapted(plain.base_model(files.student))
    expected = plain.train(model, BATCHES, loss=partial(teachers.summed_loss, teacher, settings))
    ours = [(line["loss"], line["grad_norm"]) for line in jobs.metrics(files.folder / name)]
    assert ours == [pytest.approx(step, rel=1e-4) for step in expected]
    return model


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradient_norms_are_the_formulas(files, runs, name, count):
    run = f"{name} on {count}"
    assert runs[run][0]["result"] == str(files.folder / run)
    assert_steps_are_plain(files, run, CASES[name][0])


def test_ranks_that_share_a_row_and_a_trained_head_learn_the_same(files, runs):
    assert_steps_are_plain(files, "split rows", {})
    assert_steps_are_plain(files, "full", {}, model=plain.base_model(files.student))


def test_a_run_teaches_as_its_adapter_on_its_quantized_base(files, runs):
    base = plain.base_model(files.student, quantize="nf4")
    teacher = peft.PeftModel.from_pretrained(base, files.folder / "exact on 1/adapter")
    assert_steps_are_plain(files, "of a run", {}, teacher.eval())


def test_held_out_figures_are_the_formulas_in_the_run_in_eval_and_in_the_report(files, runs):
    run = files.folder / "exact on 1"
    model = peft.PeftModel.from_pretrained(plain.base_model(files.student), run / "adapter")
    teacher = plain.base_model(files.teacher)
    values = [teachers.row_values(model, teacher, row) for row in HELD_OUT]
    for name in ("loss", "kl", "agreement", "label_loss"):
        expected = pytest.approx(torch.cat([row[name] for row in values]).mean().item(), rel=1e-4)
        assert jobs.metrics(run)[-1][f"eval_{name}"] == expected
        assert runs["eval"][0]["result"][f"eval_{name}"] == expected
    write_report([Run(run)], run / "report.html")
    report = (run / "report.html").read_text()
    assert "Held-out KL" in report and "Held-out agreement" in report
    assert json.loads((run / "memory.json").read_text())["phases"]["teacher"] > 0


def test_the_teacher_is_loaded_only_for_rows_that_are_not_stored(runs):
    assert runs["exact on 1"][0]["loaded"] == ["teacher", "student"]
    assert runs["exact on 1"][0]["stored"] == len(ROWS) + len(HELD_OUT)
    for name in ("jsd on 1", "jsd on 3", "jsd top k on 1", "eval", "generate", "killed student"):
        assert runs[name][0]["loaded"] == ["student"], name
    assert runs["other row"][0]["stored"] == 1
    assert runs["other teacher"][0]["stored"] == len(ROWS)
    assert [rank["stored"] for rank in runs["reverse on 3"]] == [len(ROWS)] * 3  # a store each


@pytest.mark.parametrize("name", ["killed student", "killed teacher", "damaged"])
def test_a_disturbed_run_ends_with_the_unbroken_runs_adapter(files, runs, name):
    assert isinstance(runs["kill student"][0], jobs.Crash)
    assert isinstance(runs["kill teacher"][0], jobs.Crash)
    if name != "killed student":
        assert 0 < runs[name][0]["stored"] <= len(ROWS) - 2
    unbroken = plain.adapter_in(files.folder / "exact on 3/adapter")
    assert plain.distance(plain.adapter_in(files.folder / name / "adapter"), unbroken) < 1e-4


def test_another_teacher_does_not_resume_a_run(runs):
    assert "objective.teacher" in runs["resumed with another"][0]["result"]["error"]


def test_too_little_disk_is_refused_before_anything_is_loaded(runs):
    [refused] = runs["no disk"]
    assert "objective.top_k" in refused["result"]["error"] and refused["loaded"] == []


def test_a_store_passes_over_a_cut_record_and_notices_a_changed_one(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFETUNE_CACHE", str(tmp_path))
    store = TeacherStore("a")
    for key in (-1, 2, 3):
        store.add(key, b"table %d" % key)
    [path] = store.folder.glob("*.rows")
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(path.read_bytes()[:-1].replace(b"table 2", b"table 9"))

    store = TeacherStore("a")
    assert 3 not in store and store.read(-1) == b"table -1"
    with pytest.raises(SafetuneError, match="damaged"):
        store.read(2)
    assert [store.drop_if_damaged(key) for key in (-1, 2)] == [None, path]


def test_tokenizers_may_differ_only_by_padding():
    padded = byte_tokenizer()
    padded.add_special_tokens({"pad_token": "<pad>"})
    check_tokenizers(byte_tokenizer(), padded)

    longer = byte_tokenizer()
    longer.add_tokens(["<think>"])
    with pytest.raises(UserError, match="token 259 is absent for the student, and '<think>'"):
        check_tokenizers(byte_tokenizer(), longer)
    lowering = byte_tokenizer()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(UserError, match="where the student reads 'T' as token"):
        check_tokenizers(byte_tokenizer(), lowering)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("objective.teacher=null", "needs a teacher"),
        ("objective.teacher=/no/such", "objective.teacher: there is no folder /no/such"),
        ("objective.teacher=http://localhost:8000", "on_policy_distill"),
        ("objective.top_k=5000", "only 1,031 tokens"),
        ("objective.jsd_beta=0.2", "jsd_beta has no meaning"),
        ("objective.teacher={t5}", "must both be encoder-decoder models"),
    ],
)
def test_what_cannot_work_is_refused(files, tiny, override, cause):
    with pytest.raises(UserError, match=cause):
        recipe = load_recipe(recipe_for(files, "refused"), [override.format(t5=tiny("t5"))])
        with_teacher(resolve(recipe, cpu_ranks(1)), cpu_ranks(1))


def test_a_recipe_loses_the_keys_of_distillation_with_its_teacher():
    overrides = ["memory.teacher_tokens=9", "objective.kind=sft", "objective.teacher=null"]
    recipe = load_recipe("llama3_1_8b_distill", overrides)
    assert recipe.objective == load_recipe("llama3_1_8b_qlora").objective


def test_a_plan_has_both_phases_and_moves_a_teacher_that_does_not_fit(files):
    shape = LLAMA | {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096}
    shape |= {"num_hidden_layers": 40, "num_key_value_heads": 4}
    objective = {"teacher_shape": shape}
    recipe = recipe_for(files, "planned", objective, memory={"budget": "1GiB"})
    plan = plan_in_child(load_recipe(recipe, ["data.max_length=64"]), cpu_ranks(2))
    teacher = plan["teacher"]
    # Its 40 blocks take 2.5 GiB in fp32, so two ranks of 1 GiB must read them from disk.
    assert plan["fits"] and plan["chosen"]["zero.offload_teacher"] == "disk"
    assert plan["peak_mib"] == plan["phases"]["teacher"] == teacher["peak_mib"]
    assert teacher["training_peak_mib"] < 64 < teacher["peak_mib"] < 400
    assert teacher["store_mib"] == pytest.approx(3 * 5 * 64 * 1024 * 4 / 2**20, abs=0.1)
