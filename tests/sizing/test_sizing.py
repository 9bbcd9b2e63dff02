"""Plans, rehearsals, budgets and baselines, against real runs and hand arithmetic."""

import json
import re
import shutil

import psutil
import pytest
from models import write_rows
from support import jobs

import safetune
from safetune.cluster.gpus import ATTENTION_SLOWDOWN, KNOWN_GPUS, Target, gpu_ranks
from safetune.recipe.files import SHIPPED, shipped_recipes
from safetune.recipe.load import default_recipe, load_recipe
from safetune.sizing.baselines import read_baseline
from safetune.sizing.blank import shape_only_job
from safetune.sizing.child import plan_in_child


def measured(recipe, *overrides):
    from safetune.jobs.measure import measure

    return jobs.run_here(measure, recipe, overrides)


def peak(run):
    return json.loads((run / "memory.json").read_text())["peak_mib"]


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("sizing")
    rows = write_rows(
        folder / "rows.jsonl",
        [{"input_ids": [3 + (i * n) % 250 for i in range(256)]} for n in range(1, 9)],
    )
    sections = {
        "train": {"steps": 2, "global_batch": 8, "micro_batch": 4},
        "data": {"max_length": 256},
    }
    return folder, jobs.write_recipe(folder / "free.yaml", tiny("deep"), rows, **sections)


@pytest.fixture(scope="module")
def ran(job, tiny):
    folder, recipe = job
    calls = {
        "free": (jobs.train, recipe, "memory.preflight=true"),
        "qlora": (jobs.train, recipe, "model.quantize=nf4", f"output={folder}/qlora"),
        "tight": (jobs.train, recipe, "memory.budget=45MiB", f"output={folder}/tight"),
        "roomy": (jobs.train, recipe, "memory.budget=120MiB", f"output={folder}/roomy"),
        "impossible": (
            jobs.train,
            recipe,
            "memory.budget=5MiB",
            "memory.preflight=true",
            f"output={folder}/impossible",
        ),
        "blank": (measured, recipe),
        # Loading peaks at the embedding in a few blocks of this model, and after the last block in
        # all of them.
        "phases": (
            jobs.train,
            recipe,
            f"model.path={tiny('wide vocabulary')}",
            "data.max_length=16",
            "data.too_long=truncate",
            f"samples=[{'a' * 400}]",
            "memory.preflight=true",
            f"output={folder}/phases",
        ),
    }
    return {name: outcome[0] for name, outcome in jobs.on_ranks(2, folder, calls).items()}


def test_the_plan_is_within_5_percent_of_a_real_run(job, ran):
    plan = json.loads((job[0] / "free/memory.json").read_text())["plan"]
    assert plan["peak_mib"] == pytest.approx(peak(job[0] / "free"), rel=0.05)
    assert sum(plan["parts"].values()) == pytest.approx(plan["peak_mib"], abs=0.5)
    assert ran["blank"]["peak_mib"] == pytest.approx(peak(job[0] / "free"), rel=0.02)


def test_each_phase_is_planned_within_5_percent(job, ran):
    record = json.loads((job[0] / "phases/memory.json").read_text())
    assert (
        record["plan"]["phases"] == pytest.approx(record["phases"], rel=0.05)
        and "generate" in record["phases"]
    )


def test_one_gpu_holds_copies_of_the_offloaded_weights_in_use():
    overrides = ["hardware.num_gpus=1", "zero.offload_params=true", "memory.budget=min"]
    plan = safetune.plan("llama7b_lora_zero3", overrides)
    mlp = 3 * 4096 * 11008 * 2 / 2**20
    assert mlp <= plan["parts"]["gathered weights"] < 4 * mlp


def test_a_rehearsal_is_within_3_percent_and_leaves_a_real_run_alone(job, ran):
    run, before = job[0] / "qlora", jobs.metrics(job[0] / "qlora")
    jobs.forked_safetune("rehearse", job[1], "model.quantize=nf4", f"output={run}", "--num-gpus", 2)
    assert (
        peak(run / "rehearsal") == pytest.approx(peak(run), rel=0.03)
        and jobs.metrics(run) == before
    )
    assert {path.name for path in (run / "rehearsal").glob("[!.]*")} == {
        "memory.json",
        "metrics.jsonl",
    }
    assert set(jobs.metrics(run / "rehearsal")[0]) >= {"step", "peak_mib", "resting_mib"}


@pytest.mark.parametrize(
    ("name", "budget", "key"),
    [("tight", 45, "train.micro_batch"), ("roomy", 120, "memory.plain_blocks")],
)
def test_a_budget_holds_and_changes_no_loss(job, ran, name, budget, key):
    assert 45 < peak(job[0] / "free") < peak(job[0] / "roomy") and peak(job[0] / name) <= budget
    assert key in json.loads((job[0] / name / "memory.json").read_text())["plan"]["chosen"]
    losses = [[line["loss"] for line in jobs.metrics(job[0] / run)] for run in (name, "free")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_an_impossible_budget_is_refused_with_what_would_help(job, ran):
    assert ran["impossible"]["code"] == 2 and not (job[0] / "impossible/recipe.yaml").exists()
    assert all(
        word in ran["impossible"]["error"]
        for word in ("too many", "model.quantize=nf4", "memory.preflight=false")
    )


def test_the_7b_plan_agrees_with_arithmetic_and_its_baseline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    plan = json.loads(
        jobs.forked_safetune(
            "plan", "llama7b_lora_zero3", "memory.budget=min", "--json", "--gpu", "RTX 3090"
        ).stdout
    )
    block, ends, adapters = (
        4 * 4096**2 + 3 * 4096 * 11008,
        2 * 32000 * 4096,
        32 * 16 * (8 * 4096 + 3 * (4096 + 11008)),
    )
    assert plan["parts"]["weight shard"] == pytest.approx(
        2 * (32 * block + ends) / 8 / 2**20, abs=1
    )
    assert plan["checkpoint_mib"] == pytest.approx(12 * adapters / 2**20, abs=0.1)
    # Eight micro-batches, each gathering the blocks twice and the head and the embedding once, and
    # reducing.
    sent = 8 * 7 / 8 * (2 * (2 * 32 * block + ends) + 2 * adapters) / 2**20
    assert plan["sent_mib_per_step"] == pytest.approx(sent, rel=0.01)
    assert plan["peak_mib"] == pytest.approx(
        read_baseline(SHIPPED / "llama7b_lora_zero3.yaml")["rehearsed"]["peak_mib"], rel=0.02
    )
    assert (
        plan["fits"]
        and plan["min_gpus"] == 1
        and plan["max_length"] == 2048
        and "zero.stage=2" in plan["advice"][0]
    )
    # Forward, a recompute without the last product, and backward; the head twice; half of
    # attention's square.
    products = 2 * (32 * (3 * block - 4096 * 11008) + ends) + 2 * 4 * adapters
    attention = 32 * (2 + 2 + 5) * 2048 * 4096
    flops = 8 * 2048 * (products + ATTENTION_SLOWDOWN * attention)
    busy = plan["seconds_by_part"]
    assert busy["arithmetic"] == pytest.approx(flops / plan["rates"]["tflops"] / 1e12, rel=0.02)
    assert busy["link"] == pytest.approx(sent * 2**20 / 9e9, rel=0.02)
    # The link is the slower, and hides some of compute but not all.
    device = busy["arithmetic"] + busy["memory"]
    assert plan["bound_by"] == "link"
    assert busy["link"] < plan["seconds_per_step"] < busy["link"] + 0.9 * device
    tokens = plan["tokens_per_second"] * plan["seconds_per_step"]
    assert tokens == pytest.approx(plan["global_batch"] * 2048, rel=0.001)
    assert 8 * 8_000 < plan["operations_per_step"] <= 8 * 15_000
    # A row more is 32 checkpoints of 16 MiB, and at least 128 MiB in the block that is being
    # rebuilt.
    assert 15 < plan["max_micro_batch"] <= plan["headroom_mib"] / (512 + 128) + 1


def test_with_offload_the_7b_sends_its_weights_twice_a_step():
    recipe = load_recipe(
        "llama7b_lora_3080", ["memory.offload_activations=true", "hardware.link_gb_per_s=0.5"]
    )
    recipe = recipe.changed({"train.steps": 100, "memory.budget": "min"})
    plan = plan_in_child(recipe, gpu_ranks("rtx3080", 8))
    assert (
        plan["sent_mib_per_step"] <= 25_000
        and plan["collectives_per_step"] <= 250
        and plan["peak_mib"] <= 3100
    )
    assert plan["offloaded_mib"] == 8 * 32 * 16
    assert (
        plan["hours_per_run"] > 100 * plan["sent_mib_per_step"] * 2**20 / 0.5e9 / 3600
        and plan["bound_by"] == "link"
    )


def test_micro_batches_give_way_so_that_a_job_fits(job):
    recipe = load_recipe(job[1], ["train.micro_batch=auto", "data.max_length=1024"])
    roomy = plan_in_child(recipe, Target(None, 2, 2000), longest=256)
    assert (roomy["micro_batch_tokens"], roomy["chosen"]) == (1024, {})
    tight = plan_in_child(recipe, Target(None, 2, 700 + roomy["peak_mib"] - 2), longest=256)
    assert tight["fits"] and tight["chosen"] == {"train.micro_batch_tokens": 512}


def test_a_plan_finds_adapters_on_late_blocks(job):
    plan = safetune.plan(
        job[1], ["adapter.targets=[layers.5.mlp.up_proj]", "adapter.r=64", "data.max_length=8"]
    )
    assert plan["checkpoint_mib"] == round(12 * 64 * (256 + 704) / 2**20, 1)


def test_a_job_too_big_for_the_machine_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (
        "safetune rehearse"
        in jobs.forked_safetune(
            "train", "recipes/llama7b_lora_zero3.yaml", "hardware.num_gpus=9", code=2, cwd=tmp_path
        ).stderr
    )
    blocks = 2 * psutil.virtual_memory().total // 2**30 + 60  # each takes a GiB or more
    message = jobs.forked_safetune(
        "train",
        "llama30b_lora",
        "--cpu",
        f"model.config.num_hidden_layers={blocks}",
        code=2,
        cwd=tmp_path,
    ).stderr
    assert "does not fit 1 × CPU rank" in message and "memory.preflight=false" in message


def test_the_7b_baseline_holds():
    assert "Every baseline holds" in jobs.forked_safetune("baseline", "llama7b_lora_zero3").stdout


def test_a_baseline_holds_a_steps_work_and_opens_without_it(tmp_path, capsys):
    (tmp_path / "baselines").mkdir()
    (tmp_path / "mine.yaml").write_text("extends: quickstart\ntrain: {micro_batch: 1}")
    stored = json.loads((SHIPPED / "baselines/quickstart.json").read_text())
    as_released = {
        key: value for key, value in stored["rehearsed"].items() if not key.endswith("_per_step")
    }
    fewer_bytes = stored["rehearsed"] | {"moved_mib_per_step": 1.0}
    for figures, holds in (fewer_bytes, False), (as_released, True):
        (tmp_path / "baselines/mine.json").write_text(json.dumps(stored | {"rehearsed": figures}))
        assert safetune.baseline([str(tmp_path / "mine.yaml")]) == holds
    over = [
        line[:14].strip() for line in capsys.readouterr().out.splitlines() if line.endswith("OVER")
    ]
    assert over == ["MiB sent", "collectives", "operations", "MiB moved"]


def test_a_baseline_fails_with_deepspeeds_default_reuse_distance(tmp_path, capsys):
    (tmp_path / "baselines").mkdir()
    shutil.copy(SHIPPED / "baselines/gpt2_lora.json", tmp_path / "baselines/mine.json")
    (tmp_path / "mine.yaml").write_text("extends: gpt2_lora\nzero: {reuse_distance: 1000000000}")
    assert not safetune.baseline([str(tmp_path / "mine.yaml")])
    assert "OVER" in capsys.readouterr().out


@pytest.mark.parametrize("path", shipped_recipes(), ids=lambda path: path.stem)
def test_every_recipe_has_a_baseline_that_fits_its_card(path):
    hardware, stored = load_recipe(path).hardware, read_baseline(path)["rehearsed"]
    room = gpu_ranks(hardware.gpu, hardware.num_gpus).capacity_mib - 1500 if hardware.gpu else 2000
    assert 0 < stored["peak_mib"] < room and stored.get("headroom_mib", 1000) >= 1000


def test_a_model_is_planned_without_a_recipe_in_its_cards_precision(tiny):
    said = jobs.forked_safetune(
        "plan", tiny("llama"), "data.max_length=64", "memory.budget=min", "--gpu", "Tesla T4"
    ).stdout
    assert "1 × t4, fp16, 1 × 64 tokens" in said and "14,909" in said
    assert "tokens a second" in said and "Global batch" in said
    assert "sends" not in said and "link" not in said  # one GPU has no traffic
    advice = said.split("\n\n")[-1]
    assert len(advice.splitlines()) == 1 and "memory.budget" in advice
    with pytest.raises(safetune.UserError, match="v100-16 has no bf16"):
        shape_only_job(default_recipe(tiny("llama"), ["model.dtype=bf16"]), gpu_ranks("v100", 1))
    with pytest.raises(safetune.UserError, match="there is no folder"):
        safetune.plan("./nowhere")


def test_cards_are_known_as_people_and_drivers_spell_them_and_each_has_a_source():
    spelt = [
        "Tesla V100-SXM2-32GB",
        "NVIDIA A10",
        "L4",
        "NVIDIA L40S",
        "RTX A6000",
        "rtx 5090",
        "NVIDIA H100 80GB HBM3",
    ]
    assert [gpu_ranks(name, 1).gpu for name in spelt] == [
        "v100-32",
        "a10",
        "l4",
        "l40s",
        "a6000",
        "rtx5090",
        "h100-80",
    ]
    rows = re.findall(
        r"(?m)^\| `(\S+)` \| ([\d,]+) \| (.+?) \| \S.*\|$",
        (jobs.ROOT / "docs/gpus.md").read_text().partition("## Rates")[0],
    )
    assert {name: (int(mib.replace(",", "")), "bf16" in kinds) for name, mib, kinds in rows} == {
        name: (spec.mib, gpu_ranks(name, 1).ampere) for name, spec in KNOWN_GPUS.items()
    }


@pytest.mark.parametrize("path", shipped_recipes(), ids=lambda path: path.stem)
def test_every_recipe_names_the_terms_of_its_model_and_data(path):
    recipe, (terms,) = (
        load_recipe(path),
        re.findall(r"(?m)^# Terms: (.*(?:\n# .*)*)", path.read_text()),
    )
    data = getattr(recipe.data.train, "path", recipe.data.train)
    assert recipe.model.path in terms and data.rpartition("/")[2] in terms
    assert ("non-commercial use only" in terms) == ("huggyllama" in recipe.model.path)
