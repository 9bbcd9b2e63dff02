"""Plans, verdicts and the list of GPUs are worked out once, and are never stale."""

import json
import shutil
import stat
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from support import jobs

from safetune.api import launch
from safetune.cluster import machine
from safetune.cluster.gpus import Target
from safetune.cluster.machine import Gpu, GpuProbe
from safetune.recipe.load import load_recipe
from safetune.resolve import cache
from safetune.sizing import child
from safetune.sizing.free_memory import plan_for_free_memory

TARGET = Target("a100-40", ranks=2, capacity_mib=40_000, host_mib=10_000)
PEAK_MIB = 39_800


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """The targets that a child has been asked to plan for, with an empty cache."""
    monkeypatch.setenv("SAFETUNE_CACHE", str(tmp_path / "cache"))
    targets = []

    def run_child(verb, recipe, target, options):
        targets.append(target)
        headroom_mib = target.capacity_mib - PEAK_MIB
        return {"fits": headroom_mib >= 0, "headroom_mib": headroom_mib, "target": asdict(target)}

    monkeypatch.setattr(child, "_run_child", run_child)
    return targets


@pytest.fixture
def recipe(tmp_path):
    for name in ("model/config.json", "adapter/adapter_config.json", "chat.jinja", "rows.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    path = jobs.write_recipe(tmp_path / "job.yaml", tmp_path / "model", tmp_path / "rows.jsonl")
    files = {"adapter.init_from": tmp_path / "adapter", "data.template": tmp_path / "chat.jinja"}
    return load_recipe(path).changed({key: str(file) for key, file in files.items()})


def entries(tmp_path):
    return list((tmp_path / "cache/plans").iterdir())


def test_a_plan_is_made_once_and_kept_private(planned, recipe, tmp_path):
    first = child.plan_in_child(recipe, TARGET)
    (tmp_path / "model/model.safetensors").write_text("downloaded since")
    assert child.plan_in_child(recipe.changed({"output": "x", "train.lr": 1.0}), TARGET) == first
    assert len(planned) == 1
    [entry] = entries(tmp_path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry.parent, entry)] == [0o700, 0o600]


def test_whatever_a_plan_depends_on_gives_a_new_one(planned, recipe, tmp_path, monkeypatch):
    def assert_planned(recipe=recipe, target=TARGET, **options):
        planned.clear()
        child.plan_in_child(recipe, target, **options)
        assert planned

    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert_planned()
    assert_planned(longest=9)
    assert_planned(target=replace(TARGET, ranks=3))
    assert_planned(recipe.changed({"adapter.r": 5}))
    assert_planned(recipe.changed({"zero.stage": 3}))  # the default, which is now the user's choice
    edited = "model/config.json", "adapter/adapter_config.json", "chat.jinja", "rows.jsonl"
    for name in (*edited, "source.py", "torch-9.0.dist-info"):
        (tmp_path / name).write_text("{ }")
        assert_planned()
    for unseen in ({"model.trust_remote_code": True}, {"data.train": str(tmp_path)}):
        assert_planned(recipe.changed(unseen))
        assert_planned(recipe.changed(unseen))


def test_a_damaged_or_unwritable_cache_only_costs_time(planned, recipe, tmp_path):
    right = child.plan_in_child(recipe, TARGET)
    [entry] = entries(tmp_path)
    edited = json.loads(entry.read_text())
    edited["value"]["fits"] = False
    for damage in (b"", b"[1]", b"\xff", json.dumps(edited).encode()):
        entry.write_bytes(damage)
        assert child.plan_in_child(recipe, TARGET) == right
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("no folder")
    assert child.plan_in_child(recipe, TARGET) == right


def test_a_little_less_free_memory_reuses_a_plan_only_if_that_still_fits(planned, recipe):
    def fits(capacity_mib, host_mib):
        target = replace(TARGET, capacity_mib=capacity_mib, host_mib=host_mib)
        return plan_for_free_memory(recipe, target)["fits"]

    assert fits(40_000, 10_000) and fits(39_900, 10_500) and fits(40_100, 9_500)
    assert len(planned) == 1
    assert not fits(39_700, 10_000)
    assert fits(45_000, 10_000) and planned[-1].capacity_mib == 45_000


def test_a_job_and_its_plan_share_one_proof(planned, tiny, rows_file, tmp_path, monkeypatch):
    from safetune.cluster.ranks import ALONE
    from safetune.proof.verdict import Verdict
    from safetune.resolve import job
    from safetune.sizing.blank import shape_only_job

    proofs = []
    monkeypatch.setattr(job, "prove", lambda *_: proofs.append(1) or Verdict(notes=["a note"]))
    recipe = load_recipe(jobs.write_recipe(tmp_path / "job.yaml", tiny("llama"), rows_file))
    real = job.resolve(recipe, TARGET).with_media(0).proven(ALONE)
    assert shape_only_job(real.recipe_to_plan, TARGET).verdict == real.verdict
    assert len(proofs) == 1
    shape_only_job(recipe.changed({"model.config": {"hidden_act": "gelu"}}), TARGET)
    assert len(proofs) == 2


def test_gpus_are_remembered_only_for_the_same_set_up(planned, monkeypatch):
    found = GpuProbe([Gpu("A100", 40_000, 8)])
    probes = [GpuProbe([], "The driver is too old"), found, GpuProbe([]), GpuProbe([])]
    monkeypatch.setattr(launch, "probe_gpus", lambda: probes.pop(0))
    monkeypatch.setattr(machine, "nvidia_smi", lambda *_: "GPU-1, A100")
    assert launch.remembered_gpus().failure
    assert launch.remembered_gpus() == launch.remembered_gpus() == found
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "7")
        assert not launch.remembered_gpus().gpus
    monkeypatch.setattr(machine, "nvidia_smi", lambda *_: "GPU-2, A100")
    assert not launch.remembered_gpus().gpus


def test_the_planner_starts_early_unless_the_launch_was_made_before(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFETUNE_CACHE", str(tmp_path / "cache"))
    started = []

    def start_child(request):
        from safetune.sizing.__main__ import _wait_for

        started.append(request)
        return _wait_for(Path(request["comes in"]))

    monkeypatch.setattr(child, "_start_child", start_child)
    checked = recipe.changed({"memory.preflight": True})
    for _ in range(2):
        with child.planner_started_early(checked, ranks=2, cpu=False):
            assert child.plan_in_child(checked, TARGET)["target"] == asdict(TARGET)
    with child.planner_started_early(recipe, ranks=2, cpu=False):  # which makes no plan
        assert len(started) == 1
    with child.planner_started_early(checked, ranks=3, cpu=False):
        pass  # a child that gets no request must end too
    assert len(started) == 2
