"""The estimate of time, against arithmetic done by hand. None of this needs a process group."""

import numpy as np
import pytest
import torch

from safetune.cluster.gpus import Rates, Target, gpu_ranks
from safetune.cluster.offload import finish_all, host_slots
from safetune.cluster.rehearsal import rehearsing
from safetune.execution.batching import Batching
from safetune.recipe.load import load_recipe
from safetune.sizing.child import plan_in_child
from safetune.sizing.fake.counts import Seconds
from safetune.sizing.fake.dry_run import DryRun
from safetune.sizing.fake.kernels import kernels_of
from safetune.sizing.fake.memory import StorageGauge
from safetune.sizing.fake.timeline import Timeline
from safetune.sizing.timing import StepCost, mean_step_timing, rates_for, step_timing

GPU = gpu_ranks("a100-40", 1)
TERA = 10**12
GIGA = 10**9
RATES = Rates(
    tflops=1, memory_gb_per_s=10, link_gb_per_s=1, offload_gb_per_s=2, operations_per_s=1000
)
PACKED = Batching(rows=None, tokens=1000, padding_free=True)


def compute(timeline, seconds):
    timeline.run_kernel(seconds * TERA, bytes_moved=0, is_attention=False, repeats=1)


def start_gather(timeline, seconds):
    waits = []
    with timeline.overlapping(waits):
        timeline.send(seconds * GIGA, across_nodes=False)
    return waits


def cost_of(shortest, worst):
    """Return a cost whose worst micro-batch is one row of 1,000 tokens."""
    return StepCost(shortest, worst, 1000, 1000**2, update=Seconds())


def test_each_operation_takes_the_longer_of_its_arithmetic_and_its_bytes():
    dry_run = DryRun(GPU, StorageGauge(), RATES)
    square = torch.empty(1024, 1024)
    with dry_run:
        square @ square
        square[:4] @ square
        square + square
        torch.empty_like(square)
    seconds = dry_run.timeline.work.seconds
    product = 2 * 1024**3 / TERA
    thin_product = (1024 + 2 * 4) * 4096 / (10 * GIGA)
    addition = 3 * 1024 * 4096 / (10 * GIGA)
    assert seconds.device == pytest.approx(product + thin_product + addition)
    assert seconds.arithmetic == pytest.approx(product * (1 + 4 / 1024))
    assert seconds.host == pytest.approx(4 / 1000)


def test_a_grouped_product_reads_every_experts_matrix():
    dry_run = DryRun(GPU, StorageGauge(), RATES)
    rows = torch.empty(32, 256, requires_grad=True)
    matrices = torch.empty(16, 256, 256)
    offsets = torch.arange(2, 33, 2, dtype=torch.int32)
    grad = torch.empty(32, 256)
    with kernels_of(GPU), dry_run:
        torch.autograd.grad(torch._grouped_mm(rows, matrices, offsets), rows, grad)
    assert dry_run.counts.flops == 2 * (2 * 32 * 256 * 256)
    assert dry_run.counts.bytes_moved == 2 * (matrices.nbytes + 2 * rows.nbytes)


@pytest.mark.parametrize(("compute_between", "exposed"), [(0, 3), (2, 1), (5, 0)])
def test_a_gather_is_hidden_only_by_the_compute_before_its_wait(compute_between, exposed):
    timeline = Timeline(RATES)
    compute(timeline, 7)
    waits = start_gather(timeline, 3)
    compute(timeline, compute_between)
    finish_all(waits)
    compute(timeline, 7)
    assert timeline.work.seconds.link == pytest.approx(3, abs=1e-3)
    assert timeline.work.seconds.link_wait == pytest.approx(exposed, abs=1e-3)


def test_a_reduction_waits_behind_the_gathers_that_are_queued():
    timeline = Timeline(RATES)
    waits = start_gather(timeline, 3)
    compute(timeline, 1)
    timeline.send(1 * GIGA, across_nodes=False)
    finish_all(waits)
    assert timeline.work.seconds.link_wait == pytest.approx(2 + 1, abs=1e-3)


def test_shards_from_the_host_are_sent_while_the_next_are_copied():
    timeline = Timeline(RATES)
    waits = []
    for _ in range(2):
        with timeline.overlapping(waits):
            timeline.copy_with_host(2 * GIGA)
            timeline.send(3 * GIGA, across_nodes=False)
    finish_all(waits)
    assert timeline.work.seconds.link_wait == pytest.approx(1 + 3 + 3, abs=1e-3)


def test_an_offloaded_input_is_copied_beside_its_block_and_awaited_on_its_return():
    dry_run = DryRun(GPU, StorageGauge(), RATES)
    hidden = torch.empty(1024, 1024)
    copy_seconds = hidden.nbytes / (2 * GIGA)
    with rehearsing(dry_run.rehearsal), dry_run:
        (slot,) = host_slots(torch.device("cpu"), 1)
        with slot.putting(hidden):
            compute(dry_run.timeline, 1)
        slot.take()
    seconds = dry_run.timeline.work.seconds
    assert (seconds.link, seconds.link_wait) == pytest.approx((2 * copy_seconds, copy_seconds))


def test_products_grow_with_the_tokens_and_attention_with_each_rows_square():
    cost = cost_of(Seconds(memory=1), Seconds(arithmetic=8, attention=4, memory=3))
    assert step_timing(cost, PACKED, GPU, [1000] * 2).seconds == pytest.approx(2 * 15)
    assert step_timing(cost, PACKED, GPU, [250] * 4).seconds == pytest.approx(8 + 1 + 3)
    assert step_timing(cost, PACKED, GPU, [500]).seconds == pytest.approx(4 + 1 + 2)
    padded = Batching(rows=2)
    assert step_timing(cost, padded, GPU, [500, 10]).seconds == pytest.approx(8 + 2 + 3)
    two_ranks = gpu_ranks("a100-40", 2)
    assert step_timing(cost, PACKED, two_ranks, [1000, 10]).seconds == pytest.approx(15)


def test_short_rows_leave_the_link_and_the_host_exposed():
    gathering = cost_of(Seconds(link=4, link_wait=4), Seconds(arithmetic=10, link=4))
    assert step_timing(gathering, PACKED, GPU, [1000]).seconds == pytest.approx(10)
    short = step_timing(gathering, PACKED, GPU, [100])
    assert (short.seconds, short.link_wait, short.bound_by) == (4, 3, "link")

    launching = cost_of(Seconds(host=4), Seconds(arithmetic=10, host=4))
    short = step_timing(launching, PACKED, GPU, [100])
    assert (short.seconds, short.host_wait, short.bound_by) == (4, 3, "host")
    assert step_timing(launching, PACKED, Target(None, 1, 1000), [100]).seconds == 1 + 4


def test_a_run_is_estimated_from_its_rows_and_not_from_the_longest():
    recipe = load_recipe("quickstart", ["train.global_batch=4", "train.steps=50"])
    lengths = np.array([1000] + [100] * 39)
    cost = cost_of(Seconds(), Seconds(arithmetic=1))
    timing = mean_step_timing(cost, PACKED, GPU, recipe, lengths)
    assert timing.seconds == pytest.approx(lengths.sum() / 1000 / 10)


def test_a_recipe_gives_its_own_rates():
    recipe = load_recipe("quickstart", ["hardware.memory_gb_per_s=123", "model.dtype=bf16"])
    rates = rates_for(recipe, GPU)
    assert (rates.memory_gb_per_s, rates.tflops) == (123, GPU.rates("bf16").tflops)


@pytest.mark.long
def test_a_plan_does_not_time_the_pass_that_finds_what_a_recompute_can_skip():
    # A frozen MLP is tiled only in long rows, so the first of those still recomputes it twice.
    layout = ["memory.budget=min", "adapter.targets=[q_proj]", "train.global_batch=1"]
    plan = plan_in_child(load_recipe("llama7b_lora_zero3", layout), GPU)
    block = 4 * 4096**2 + 3 * 4096 * 11008
    products = 2 * (32 * (3 * block - 4096 * 11008) + 2 * 32000 * 4096)
    expected = 2048 * products / plan["rates"]["tflops"] / TERA
    assert plan["step_cost"]["worst"]["arithmetic"] == pytest.approx(expected, rel=0.02)


@pytest.mark.long
def test_a_plan_scales_the_exposed_time_to_the_models_depth_and_to_shorter_rows():
    layout = ["memory.budget=min", "train.global_batch=2", "model.config.num_hidden_layers=8"]
    recipe = load_recipe("llama7b_lora_zero3", [*layout, "train.micro_batch=1"])
    target = gpu_ranks("rtx4090", 2)
    scaled = plan_in_child(recipe, target)
    # With a reuse distance, however small, a plan rehearses every block.
    whole = plan_in_child(recipe.changed({"zero.reuse_distance": 1}), target)
    assert 0 < scaled["exposed_seconds"]["link"] < scaled["seconds_by_part"]["link"]
    assert scaled["exposed_seconds"] == pytest.approx(whole["exposed_seconds"], rel=0.05, abs=1e-3)

    shorter = plan_in_child(recipe, target, limits=True, longest=512)
    cost = StepCost.from_json(scaled["step_cost"])
    derived = step_timing(cost, Batching(rows=1), target, [512, 512])
    assert derived.seconds == pytest.approx(shorter["seconds_per_step"], rel=0.05)
    assert len(shorter["advice"]) == 1
