"""What a plan knows of weights on disk, against arithmetic and against a real run."""

import json
import re

import pytest
from models import write_rows
from support import jobs

import safetune

MIB = 2**20
SHAPE = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
BLOCK_VALUES = 4 * 4096**2 + 3 * 4096 * 11008
NF4_BYTES = 32 * BLOCK_VALUES * (1 / 2 + 1 / 64 + 4 / 64 / 256)
TABLE_BYTES = 2 * 32000 * 4096  # of the embedding, and of the head
INPUT_BYTES = 2 * 32 * 4096  # of one token, over all blocks


def plan_7b(folder, gpu, *overrides):
    recipe = {
        "model": {"path": "some/llama", "shape": SHAPE},
        "data": {"train": "rows.jsonl"},
        "memory": {"budget": "min"},
        "hardware": {"gpu": gpu, "num_gpus": 1},
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))
    return safetune.plan(folder / "job.yaml", list(overrides))


def test_a_plan_counts_the_cache_the_reads_the_spill_and_their_time(tmp_path):
    on_disk = "zero.offload_params=disk", "model.quantize=nf4", "train.global_batch=64"
    plan = plan_7b(tmp_path, "rtx4090", *on_disk, "hardware.disk_gb_per_s=0.1")
    assert plan["fits"] and not plan["chosen"] and plan["micro_batch"] == 64
    assert plan["weight_cache_mib"] == pytest.approx(NF4_BYTES / MIB, rel=1e-3)
    read_bytes = 2 * NF4_BYTES + 2 * TABLE_BYTES
    assert plan["read_mib_per_step"] == pytest.approx(read_bytes / MIB, rel=1e-3)

    spill_bytes = 64 * 1024 * INPUT_BYTES
    assert plan["spill_mib_per_node"] == spill_bytes / MIB
    assert plan["spilled_mib_per_step"] == pytest.approx(2 * spill_bytes / MIB, rel=0.04)
    # The host holds two blocks' inputs, and about one block of weights.
    weights_mib = plan["offloaded_mib"] - 2 * spill_bytes / 32 / MIB
    assert NF4_BYTES / 32 < weights_mib * MIB < 2.5 * NF4_BYTES / 32

    seconds = (read_bytes + 2 * spill_bytes) / 0.1e9
    assert plan["bound_by"] == "disk"
    assert plan["seconds_per_step"] == pytest.approx(seconds, rel=0.04)
    assert "waits for the disk" in plan["advice"][-1]


@pytest.mark.long
def test_a_job_that_fits_nowhere_else_is_told_the_key_and_its_time(tmp_path):
    batch = "train.global_batch=128"
    refused = plan_7b(tmp_path, "4GiB", batch)
    overrides, seconds = re.fullmatch(
        r"(zero.offload_params=disk .*) fits: .* an estimated ([\d.]+) s, .*", refused["advice"][-1]
    ).groups()
    assert not refused["fits"]

    # Not all rows fit at once, so the planner has chosen the tokens for each read.
    plan = plan_7b(tmp_path, "4GiB", batch, "zero.offload_params=disk")
    assert plan["fits"] and plan["weight_cache_mib"] == 0
    assert f"memory.tokens_per_read={plan['chosen']['memory.tokens_per_read']}" in overrides
    assert 16 <= plan["micro_batch"] < 128
    assert plan["seconds_per_step"] == pytest.approx(float(seconds), abs=0.1)


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama3_1_405b_qlora_disk", "deepseek_v3_qlora_disk"])
def test_the_largest_models_take_all_rows_through_each_read_on_one_gpu(name):
    plan = safetune.plan(name, ["adapter.r=16", "train.global_batch=16", "data.max_length=1024"])
    assert plan["micro_batch"] == 16 and plan["spill_mib_per_node"] > 0
    assert plan["peak_mib"] <= 21_500 and plan["host_mib_per_node"] <= 32_768


@pytest.mark.long
def test_a_run_from_disk_peaks_as_planned_and_holds_no_weights(tmp_path, tiny):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(3, 131))}] * 8)
    recipe = jobs.write_recipe(
        tmp_path / "job.yaml",
        tiny("wide vocabulary"),
        rows,
        zero={"offload_params": "disk"},
        data={"max_length": 128},
        train={"steps": 2, "global_batch": 4, "micro_batch": "auto"},
        memory={"preflight": True, "host_budget": "1MiB"},
    )
    jobs.on_ranks(1, tmp_path, {"train": (jobs.train, recipe)})
    memory = json.loads((tmp_path / "job/memory.json").read_text())
    plan = memory["plan"]
    assert memory["peak_mib"] == pytest.approx(plan["peak_mib"], rel=0.05)
    assert memory["host_mib"] == pytest.approx(plan["offloaded_mib"], rel=0.05)
    weights_mib = plan["read_mib_per_step"] / 2
    assert plan["parts"]["weight shard"] + memory["host_mib"] < weights_mib / 4
