"""Each kind of job on cards has no race, few host waits, and the peak that its plan gives."""

import json
from functools import cache

import pytest
from models import token_rows, write_rows
from support import cards, jobs, watched
from support.gpu_jobs import GPT_OSS, JOBS, OPTIMIZER, QWEN_MOE, WEIGHTS, write_job
from support.thin_models import thin_shape, write_thin_model

pytestmark = pytest.mark.gpu
QUICK = [name for name, job in JOBS.items() if job.quick]
# With packing, a step has fewer micro-batches than a plan assumes.
MIXTURES = [
    name
    for name, job in JOBS.items()
    if job.model in (QWEN_MOE, GPT_OSS) and "data.packing=true" not in job.overrides
]
SHORT_AND_UNPLANNED = "data.max_length=64", "data.too_long=truncate", "memory.preflight=false"


@pytest.fixture(scope="module")
def ran(tmp_path_factory, gpu_inputs):
    """A job's folder and each rank's result. Jobs for the same cards share a launch."""

    @cache
    def launch(ranks, card, quick):
        folder = tmp_path_factory.mktemp("gpu")
        calls = {}
        for name, job in JOBS.items():
            if (job.ranks, job.card) == (ranks, card) and (job.quick or not quick):
                overrides = job.overrides + (SHORT_AND_UNPLANNED if quick else ())
                calls[name] = (watched.train, write_job(name, gpu_inputs, folder), *overrides)
        return folder, jobs.on_ranks(ranks, folder, calls, card)

    def result(name, quick=False):
        job = JOBS[name]
        if cards.ranks(job.ranks) < job.ranks:
            pytest.skip(f"needs {job.ranks} cards")
        folder, results = launch(job.ranks, job.card, quick)
        assert "error" not in results[name][0], results[name][0]["error"]
        return folder / name, results[name]

    return result


def assert_learnt_with_few_waits(name, run, results):
    lines = jobs.metrics(run)
    assert len(lines) == 3 and all(line["grad_norm"] > 0 for line in lines)
    for result in results:
        waits = {
            line: count for line, count in result["waits"].items() if not is_excused(name, line)
        }
        assert sum(waits.values()) <= JOBS[name].waits, waits


def is_excused(name, line):
    return any(place in line for place in JOBS[name].excused)


@pytest.mark.parametrize("name", QUICK)
def test_a_short_job_has_no_race_and_few_waits(ran, name):
    assert_learnt_with_few_waits(name, *ran(name, quick=True))


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_a_job_has_no_race_few_waits_and_its_planned_peak(ran, name, record_property):
    run, results = ran(name)
    assert_learnt_with_few_waits(name, run, results)
    planned = json.loads((run / "memory.json").read_text())["plan"]["peak_mib"]
    peak = max(result["peak_mib"] for result in results)
    record_property("peak over plan", round(peak / planned, 3))
    assert peak == pytest.approx(planned, rel=JOBS[name].tolerance)


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_launches_what_its_plan_counts(ran, name, record_property):
    run, results = ran(name)
    planned = json.loads((run / "memory.json").read_text())["plan"]["operations_per_step"]
    launched = max(result["launches"] for result in results)
    record_property("planned over launched", round(planned / launched, 3))
    assert planned == pytest.approx(launched, rel=0.1)


@pytest.mark.long
@pytest.mark.simulated
def test_waits_do_not_grow_with_blocks_or_micro_batches(tmp_path):
    settings = {"lora": (), "weights": (WEIGHTS,), "optimizer": ("zero.stage=2", OPTIMIZER)}
    rows = write_rows(tmp_path / "rows.jsonl", token_rows(18))
    calls = {}
    for blocks, micro_batches in (2, 1), (6, 3):
        shape = thin_shape("llama7b_lora_zero3") | {"num_hidden_layers": blocks}
        model = write_thin_model(shape, tmp_path / f"model of {blocks}")
        train = {"steps": 3, "global_batch": 2 * micro_batches, "micro_batch": 1}
        for name, overrides in settings.items():
            recipe = jobs.write_recipe(tmp_path / f"{name} {blocks}.yaml", model, rows, train=train)
            calls[name, blocks] = (watched.train, recipe, "model.dtype=bf16", *overrides)
    results = jobs.on_ranks(2, tmp_path, calls, gpu=True)
    for name in settings:
        assert (
            results[name, 2][0]["waits"]
            and results[name, 2][0]["waits"] == results[name, 6][0]["waits"]
        )
