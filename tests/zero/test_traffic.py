"""What a GPU would wait for, counted on real ranks: bytes sent, gathers, hooks and operations."""

import os
from collections import Counter
from unittest.mock import patch

import psutil
import pytest
import torch
import transformers as hf
from models import CONFIGS, LLAMA, token_rows
from support import jobs

from safetune.model.kernels.norms import rms_norms

SHORT = token_rows(32, longest=24)
FULL = [{"input_ids": [3 + (i * n) % 250 for i in range(64)]} for n in range(1, 9)]
AUTO, OFFLOAD = "train.micro_batch=auto", "memory.offload_activations=true"


def steps(recipe, rows, *overrides):
    """Return each step's loss, and the last one's passes and bytes sent over the shard's bytes."""
    import safetune

    job, losses, passes = safetune.prepare(recipe, overrides), [], []
    job.engine.module.register_forward_pre_hook(lambda *_: passes.append(1))
    for _ in range(2):
        passes.clear()
        before = psutil.Process().io_counters().write_chars
        losses.append(job.step(rows).loss)
    sent = psutil.Process().io_counters().write_chars - before
    shard = sum(p.ds_tensor.nbytes for p in job.model.parameters() if not p.requires_grad)
    found = {"losses": losses, "sent": sent / shard, "passes": len(passes), "host": job.meter.host}
    job.close()
    return found


def losses_around_a_users_gather(recipe):
    import deepspeed

    import safetune

    job, losses = safetune.prepare(recipe, [AUTO]), []
    sharded = [p for p in job.model.parameters() if not p.numel()]
    for _ in range(2):
        with deepspeed.zero.GatheredParameters(sharded):
            losses.append(job.evaluate(SHORT)[0])
        with deepspeed.zero.GatheredParameters(sharded):
            pass
        losses.append(job.step(SHORT).loss)
    job.close()
    return losses


def on_two_nodes(recipe, *overrides):
    """Return the losses, and what later steps gather across the nodes and within one."""
    from deepspeed.comm import comm

    import safetune

    with patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):
        job = safetune.prepare(recipe, overrides)
    losses, gathered, gather = [job.step(SHORT).loss], Counter(), comm.cdb.all_gather_function

    def counted(output_tensor, input_tensor, group, async_op):
        nodes = {rank // 2 for rank in torch.distributed.get_process_group_ranks(group)}
        gathered["across" if len(nodes) > 1 else "within"] += output_tensor.nbytes
        return gather(output_tensor, input_tensor, group, async_op)

    with patch.object(comm.cdb, "all_gather_function", counted):
        losses += [job.step(SHORT).loss, job.evaluate(SHORT[:4])[0], job.step(SHORT).loss]
    adapters = job.sharded.adapter_bytes
    job.close()
    return {"losses": losses, "across": gathered["across"] / adapters, "within": gathered["within"]}


def hooks_and_work(recipe, *overrides):
    import safetune
    from safetune.compat.torch import DispatchMode
    from safetune.model.weights.four_bit import FourBitLayout
    from safetune.zero import units

    class Counted(DispatchMode):
        def dispatch(self, op, args, kwargs):
            counts[op.name] += 1
            return op.call(*args, **kwargs)

    def counting(name, function):
        return lambda *args: counts.update([name]) or function(*args)

    job, counts, rows = (
        safetune.prepare(recipe, ["memory.meter=false", *overrides]),
        Counter(),
        FULL[:1],
    )
    job.step(rows)
    with (
        patch.object(
            FourBitLayout, "dequantize", counting("dequantized", FourBitLayout.dequantize)
        ),
        patch.object(units, "gather", counting("units", units.gather)),
        torch.profiler.profile(),  # which the meter would be in the way of
        Counted(),
    ):
        job.step(rows)
    hooked = [
        name
        for name, module in job.model.named_modules()
        if module._forward_pre_hooks or module._forward_hooks
    ]
    job.close()
    return {**counts, "hooked": [name.removeprefix("base_model.model.") for name in hooked]}


@pytest.fixture(scope="module")
def recipes(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("traffic")
    return folder, *(
        jobs.write_recipe(folder / f"{name}.yaml", tiny(name), rows_file)
        for name in ("deep", "llama")
    )


@pytest.fixture(scope="module")
def ran(recipes):
    folder, deep, llama = recipes
    full, nf4 = "data.max_length=64", ("model.quantize=nf4", "memory.tile_tokens=16")
    calls = {
        "short": (steps, deep, SHORT, AUTO),
        "short, one at a time": (steps, deep, SHORT, "train.micro_batch=1"),
        "full": (steps, deep, FULL, AUTO, full, OFFLOAD),
        "full, one at a time": (steps, deep, FULL, AUTO, full),
        "little host memory": (steps, deep, FULL, AUTO, full, OFFLOAD, "memory.host_budget=0.8MiB"),
        "no host memory": (steps, deep, FULL, AUTO, full, OFFLOAD, "memory.host_budget=0MiB"),
        "gathered by the user": (losses_around_a_users_gather, deep),
        "work": (hooks_and_work, llama),
        "apart": (hooks_and_work, llama, "adapter.dropout=1e-9"),
        "once": (hooks_and_work, llama, *nf4),
        "each tile": (hooks_and_work, llama, *nf4, "memory.dequantize_once=false"),
        "unmetered": (jobs.train, llama, "memory.meter=false"),
    }
    return {name: found[0] for name, found in jobs.on_ranks(2, folder, calls).items()}


@pytest.mark.parametrize(("name", "micro_batches"), [("short", 16), ("full", 4)])
def test_weights_travel_twice_a_step(ran, name, micro_batches):
    ours, before = ran[name], ran[f"{name}, one at a time"]
    assert 1.9 < ours["sent"] < 2.1 and before["sent"] == pytest.approx(
        micro_batches * ours["sent"], rel=0.05
    )
    assert ours["losses"] == pytest.approx(before["losses"], rel=1e-5)


def test_a_users_own_gather_changes_no_loss(ran):
    first, second = ran["short"]["losses"]
    assert ran["gathered by the user"] == pytest.approx([first, first, second, second], rel=1e-5)


def test_the_host_budget_holds_and_always_allows_a_row(ran):
    row = 6 * 64 * 256 * 4  # 0.375 MiB
    names = "full", "little host memory", "no host memory"
    assert [(ran[name]["passes"], ran[name]["host"]) for name in names] == [
        (1, 4 * row),
        (2, 2 * row),
        (4, row),
    ]


def test_a_block_travels_in_two_units_and_has_no_hooks_inside(ran):
    # Blocks, units and passes. The frozen embedding and head are gathered in forward only.
    assert ran["work"]["units"] == 2 * 2 * 2 + 2
    inside = [name for name in ran["work"]["hooked"] if "layers.0" in name or "norm" in name]
    assert inside == ["model.layers.0", "model.layers.0.mlp"]


def test_adapters_that_read_one_input_share_their_products(ran):
    """q, k and v save two products, and gate and up one.

    They do so in forward, in its recompute, and twice in backward.
    """
    apart, shared = (
        ran[name]["mm"] + ran[name]["addmm"] + ran[name]["addmm_"] for name in ("apart", "work")
    )
    assert apart - shared == 2 * 3 * 4


def test_four_bits_are_dequantized_once_for_all_tiles(ran):
    attention = 4 * 3
    assert ran["once"]["dequantized"] == 2 * (attention + 3 * 2)
    assert ran["each tile"]["dequantized"] == 2 * (attention + 4 * (3 + 2 + 3))


def test_without_the_meter_a_run_has_no_memory_figures(ran):
    lines = jobs.metrics(ran["unmetered"])
    assert len(lines) == 4 and not [key for line in lines for key in line if key.endswith("_mib")]


def test_one_rank_gathers_nothing(recipes):
    folder, _, llama = recipes
    calls = {
        "lora": (hooks_and_work, llama),
        "full": (hooks_and_work, llama, "adapter={method: none, r: 16}"),
    }
    for (found,) in jobs.on_ranks(1, folder, calls).values():
        assert not [name for name in found if "gather" in name or name == "units"]
        assert found["hooked"] == ["model.layers.0", "model.layers.1"]  # where gradients start


def test_frozen_weights_stay_within_their_node(recipes):
    folder, _, llama = recipes
    same, node = (AUTO, "model.quantize=nf4"), "zero.shard_within=node"
    calls = {"world": (on_two_nodes, llama, *same), "node": (on_two_nodes, llama, *same, node)}
    world, within = (found[3] for found in jobs.on_ranks(4, folder, calls).values())
    assert within["losses"] == pytest.approx(world["losses"], rel=1e-5)
    # The adapters are gathered after each of two steps, and before and after an evaluation.
    assert (
        within["across"] == pytest.approx(4, rel=0.02)
        and world["across"] > 20
        and within["within"] > 0
    )


def test_only_norms_that_compute_the_fused_function_are_replaced():
    llama, gemma = (
        hf.AutoModelForCausalLM.from_config(CONFIGS[name]()) for name in ("llama", "gemma2")
    )
    count = 2 * LLAMA["num_hidden_layers"] + 1
    assert list(rms_norms(llama, offset=0).values()) == [1e-6] * count
    assert rms_norms(llama, offset=1) == {}
    assert rms_norms(gemma, offset=0) == {}  # it scales by one plus its weight
