"""The plan of a job that samples: its cache, its batch, and what a server spares."""

import pytest

import safetune

pytestmark = pytest.mark.long
GRPO = ["objective.kind=grpo", "objective.rewards=[json]", "train.global_batch=8"]
QWEN = ["objective.max_new_tokens=2048", "data.max_length=2560", *GRPO]
LLAMA = ["objective.max_new_tokens=1536", "data.max_length=2048", *GRPO]
# Keys and values of 36 blocks, with 8 heads of 128 values in 16 bits.
QWEN_CACHE_MIB = 2560 * 2 * 36 * 8 * 128 * 2 / 2**20
CACHE = "the sampler's cache and activations"


def test_the_peak_is_that_of_sampling_or_of_training_and_the_batch_fills_the_card():
    plan = safetune.plan("qwen3_8b_qlora", QWEN, gpu="rtx4090")
    rows = plan["execution"]["sampler_rows"]
    assert plan["fits"] and rows == plan["chosen"]["objective.sampler_rows"] == 32
    assert plan["peak_mib"] == plan["phases"]["generate"] > plan["phases"]["backward"]
    assert plan["parts"][CACHE] == pytest.approx(rows * QWEN_CACHE_MIB, rel=0.03)
    assert 0 < plan["sampling_seconds_per_step"] < plan["seconds_per_step"]


def test_a_batch_that_does_not_fit_shrinks_unless_it_was_set():
    lean = [*QWEN, "memory.budget=min"]
    plan = safetune.plan("qwen3_8b_qlora", lean, gpu="rtx3080")
    assert plan["fits"] and 1 < plan["chosen"]["objective.sampler_rows"] < 8
    refused = safetune.plan("qwen3_8b_qlora", [*lean, "objective.sampler_rows=8"], gpu="rtx3080")
    advice = f"objective.sampler_rows={plan['chosen']['objective.sampler_rows']} fits"
    assert not refused["fits"] and advice in " ".join(refused["advice"])


def test_a_server_leaves_the_peak_of_supervised_training_and_spares_the_gathers():
    def plan_of(*overrides):
        return safetune.plan("llama3_1_70b_qlora", ["memory.budget=min", *overrides], gpu="h100")

    supervised = plan_of()
    served = plan_of(*LLAMA, "objective.sampler=http://localhost:8000")
    assert served["peak_mib"] == pytest.approx(supervised["peak_mib"], rel=0.05)
    assert "generate" not in served["phases"] and "vllm serve" in " ".join(served["advice"])

    local = plan_of(*LLAMA)
    shards_of_others_mib = 7 * local["parts"]["weight shard"]
    more_sent_mib = local["sent_mib_per_step"] - served["sent_mib_per_step"]
    assert more_sent_mib == pytest.approx(1536 * shards_of_others_mib, rel=0.1)
    assert "again for each token" in " ".join(local["advice"])
