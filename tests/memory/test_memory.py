"""A rank holds its shard and stays flat, and the guard says so when it does not."""

import gc
import json
import re
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from models import VOCABULARY, token_rows, write_rows
from support import cards, jobs

from safetune.compat.deepspeed import is_sharded
from safetune.errors import SafetuneError
from safetune.memory.exhaustion import Usage, explain, explaining_out_of_memory
from safetune.memory.meter import Meter, NoGauge
from safetune.model.loss.head import loss_at_head
from safetune.model.loss.transforms import Transform
from safetune.recipe.load import load_recipe

# Memory at rest varies by this much, since gloo lets go of its last message a moment late.
RESTING_NOISE_MIB = 0.05


def whole_between_micro_batches(recipe, fault):
    """Count the frozen matrices that are gathered at a loss, and at the start of a micro-batch."""
    import safetune
    from safetune.model.weights.linear import ShardedConv1D

    seen, at_start, at_loss = [], [], []
    project = ShardedConv1D.with_update

    def see(module, *_):
        seen.append(weakref.ref(module.weight.untyped_storage()))

    def with_update(layer, x, update):
        see(layer)
        if not fault:
            return project(layer, x, update)
        # The fault of DeepSpeed#3002: autograd saves a view of the gathered weight.
        return F.linear(x, layer.weight.T, layer.bias) + update.low_rank @ update.b.T

    with patch.object(ShardedConv1D, "with_update", with_update):
        job = safetune.prepare(recipe, ["memory.checkpointing=false"])
        matrices = [
            m for m in job.model.modules() if isinstance(m, ShardedConv1D | torch.nn.Embedding)
        ]
        if job.ranks.size > 1:
            assert all(
                m.weight.ds_tensor.numel() == -(-m.weight.ds_numel // job.ranks.size)
                for m in matrices
            )
        for module in matrices:
            module.register_forward_hook(see)

        head = job.model.get_output_embeddings()

        def whole():
            return {id(ref()) for ref in seen if ref() is not None and ref().nbytes()}

        def whole_besides_the_head():  # which is prefetched, and is the embedding too
            return whole() - {id(head.weight.untyped_storage())}

        job.model.register_forward_pre_hook(lambda *_: at_start.append(len(whole())))
        head.register_forward_pre_hook(lambda *_: at_loss.append(len(whole_besides_the_head())))
        for batch in job.batches():
            job.step(batch)
        job.close()
    return max(at_start), max(at_loss)


def with_planted_leak(recipe, kind, *overrides):
    from safetune.jobs import attempt

    def prepared(*arguments):
        tuner = real(*arguments)
        layer = tuner.model.get_submodule("base_model.model.model.layers.4.mlp.up_proj.base_layer")
        layer.kept, project = [], layer.with_update

        def leaky(x, update):
            layer.kept.append(layer.weight.T if kind == "weight" else x.new_ones(2**17))
            return project(x, update)

        if kind == "weight" or tuner.ranks.rank == 1:
            layer.with_update = leaky
        return tuner

    real = attempt.Prepared
    with patch.object(attempt, "Prepared", prepared):
        return jobs.train(
            recipe, f"output={recipe}-{kind}", "train.steps=10", "train.global_batch=2", *overrides
        )


def left_after_train(recipe):
    def live():
        gc.collect()
        gauge = Meter(jobs.ranks_here().device).gauge
        size = gauge.read("")[1]
        gauge.close()
        return size

    jobs.train(recipe, "train.steps=1", f"output={recipe}-warm")
    before = live()
    jobs.train(recipe, "train.steps=1", f"output={recipe}-freed")
    return live() - before


def products_and_gathers(recipe, *overrides):
    """Count one micro-batch's products with each frozen layer, and the gathers of each weight."""
    from collections import Counter

    import safetune
    from safetune.model.weights.linear import ShardedLinear

    job, products, gathers = safetune.prepare(recipe, overrides), Counter(), Counter()
    batch = [{"input_ids": list(range(3, 35))}] * job.ranks.size
    for _ in range(2):
        job.step(batch)
    names = {module: name for name, module in job.model.named_modules()}
    # One rank runs stage 2, where nothing is sharded.
    shards = {
        p.ds_tensor.data_ptr(): name for name, p in job.model.named_parameters() if is_sharded(p)
    }
    from deepspeed.comm.comm import cdb

    matrix, gather = ShardedLinear.matrix, cdb.all_gather_function

    def counted_gather(output_tensor, input_tensor, group, async_op):
        gathers[shards.get(input_tensor.data_ptr(), "together")] += 1
        return gather(output_tensor, input_tensor, group, async_op)

    with (
        patch.object(
            ShardedLinear, "matrix", lambda self: products.update([names[self]]) or matrix(self)
        ),
        patch.object(cdb, "all_gather_function", counted_gather),
        patch(
            "safetune.zero.collectives.MAX_PACKED_BYTES", 0
        ),  # so that each weight is gathered alone, as a large one does
    ):
        job.step(batch)
    job.close()
    return {
        name.split(".")[6]: count for name, count in products.items() if ".layers.1." in name
    }, dict(gathers)


def dropout_gradient_error(recipe):
    """With dropout and tiles, compare the gradient's norm with the loss's slope along it."""
    import safetune

    job = safetune.prepare(
        recipe,
        [
            "adapter.dropout=0.3",
            "model.config.resid_pdrop=0.3",
            "memory.tile_tokens=5",
            "train.clip=0",
        ],
    )
    state, batch = job.sharded.state, token_rows(4)
    job.step(batch)  # so that B is not zero
    start = {name: state.read(name) for name in state.shapes}

    def loss_at(distance, direction):
        for name in start:
            state.write(name, start[name] + distance * direction.get(name, 0))
        state.finish_writes()
        state.reset_optimizer()
        job.sharded.gather_resident()
        job.steps = 7  # the same dropout each time
        return job.step(batch, lr=0.0)

    norm = loss_at(0, {}).grad_norm
    direction = {name: state.read(name, "exp_avg") / 0.1 / norm for name in start}
    slope = (loss_at(1e-3, direction).loss - loss_at(-1e-3, direction).loss) / 2e-3
    job.close()
    return abs(slope - norm) / norm


def launch(folder, tiny, rows_file, ranks=2, gpu=False):
    def recipe(name, family, data=rows_file, **sections):
        return jobs.write_recipe(folder / f"{name}.yaml", tiny(family), data, **sections)

    long_rows = write_rows(folder / "long.jsonl", [{"input_ids": list(range(3, 259)) * 2}] * 6)
    lean = {"train": {"steps": 2, "global_batch": ranks}}
    deep, gpt2, llama = recipe("deep", "deep"), recipe("gpt2", "gpt2"), recipe("llama", "llama")
    calls = {
        "clean": (
            jobs.train,
            recipe(
                "clean",
                "gpt2",
                data=rows_file,
                samples=["abc"],
                train={
                    "steps": 60,
                    "global_batch": 2,
                    "eval_every": 20,
                    "save_every": 20,
                    "lr": 1e-3,
                },
                memory={"on_leak": "stop"},
            ),
            "data.eval=0.2",
        ),
        "saving": (
            jobs.train,
            recipe("saving", "gpt2", train={"steps": 30, "global_batch": 2, "save_every": 1}),
        ),
        "whole": (whole_between_micro_batches, gpt2, False),
        "whole with the fault": (whole_between_micro_batches, gpt2, True),
        "weight leak": (with_planted_leak, deep, "weight", "memory.on_leak=stop"),
        "other leak": (with_planted_leak, deep, "other", "memory.on_leak=stop"),
        "freed": (left_after_train, deep),
        "untiled": (products_and_gathers, llama),
        "tiled": (products_and_gathers, llama, "memory.tile_tokens=16"),
        "dropout": (dropout_gradient_error, gpt2),
        "long": (
            jobs.train,
            recipe("long", "deep", long_rows, **lean, memory={"tile_tokens": 0}),
            f"data.eval={long_rows}",
            "samples=[abc]",
        ),
        "long tiled": (
            jobs.train,
            recipe("long tiled", "deep", long_rows, **lean, memory={"tile_tokens": 64}),
        ),
        "long offloaded": (
            jobs.train,
            recipe(
                "long offloaded",
                "deep",
                long_rows,
                **lean,
                memory={"tile_tokens": 0, "offload_activations": True},
            ),
        ),
    }
    return folder, jobs.on_ranks(ranks, folder, calls, gpu)


@pytest.fixture(
    scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.long])]
)
def ran(request, tmp_path_factory, tiny, rows_file):
    gpu = request.param == "cuda"
    return launch(
        tmp_path_factory.mktemp("memory"), tiny, rows_file, cards.ranks(2) if gpu else 2, gpu
    )


@pytest.fixture
def sharded(ran):
    if len(ran[1]["whole"]) == 1:
        pytest.skip("one rank shards nothing")
    return ran[1]


def memory_of(run):
    return json.loads((run / "memory.json").read_text())


@pytest.mark.parametrize(("name", "steps"), [("clean", 60), ("saving", 30)])
def test_flat_through_varying_lengths_evaluations_and_saves(ran, name, steps):
    lines = jobs.metrics(ran[0] / name)
    assert ran[1][name][0] == str(ran[0] / name) and len(lines) == steps
    resting = [line["resting_mib"] for line in lines[2:]]
    assert max(resting) - min(resting) <= RESTING_NOISE_MIB
    assert (
        max(line["peak_mib"] for line in lines)
        <= max(line["peak_mib"] for line in lines[:3]) + RESTING_NOISE_MIB
    )


def test_no_frozen_weight_stays_whole(sharded):
    assert sharded["whole"][0] == [0, 0]
    assert sharded["whole with the fault"][0][1] == 8  # all four matrices of both blocks


def leaked_mib_per_step(message, rank):
    found = re.search(rf"rank {rank}: ([\d.]+) MiB a step, so it is full in about", message)
    assert found, message
    return float(found[1])


def test_the_guard_names_the_layer_that_keeps_its_weight(sharded):
    message = sharded["weight leak"][0]["error"]
    assert "gathered weight of model.layers.4.mlp.up_proj is still alive" in message
    # 704 × 256 floats, gathered in forward and once more in backward.
    expected = 2 * 704 * 256 * 4 / 2**20
    assert leaked_mib_per_step(message, rank=0) == pytest.approx(expected, abs=RESTING_NOISE_MIB)


def test_the_guard_names_the_rank_and_the_holder_of_other_tensors(sharded):
    message = sharded["other leak"][0]["error"]
    assert leaked_mib_per_step(message, rank=1) == pytest.approx(1.0, abs=RESTING_NOISE_MIB)
    assert "model.layers.4.mlp.up_proj.kept (+1.0 MiB)" in message


def test_returning_from_train_frees_the_model(ran):
    assert max(ran[1]["freed"]) < 2**16  # of a 9 MiB shard


def test_no_weight_travels_more_than_twice_and_adapters_once_a_step(sharded):
    for name in "untiled", "tiled":
        gathers = sharded[name][0][1]
        assert max(gathers.values()) == 2 and gathers["together"] == 1
        assert not [name for name in gathers if "lora" in name or "norm" in name]


def test_backward_rebuilds_only_what_it_needs(ran):
    """Forward, recompute and backward are three products. Two tiles double each, and no more."""
    attention = dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj"], 3)
    assert ran[1]["untiled"][0][0] == attention | {"gate_proj": 3, "up_proj": 3, "down_proj": 2}
    assert ran[1]["tiled"][0][0] == attention | {"gate_proj": 6, "up_proj": 6, "down_proj": 4}


def test_tiles_repeat_their_dropout(ran):
    assert ran[1]["dropout"][0] < 2e-3


def test_tiling_and_offload_lower_the_peak(ran):
    plain, tiled, offloaded = (
        memory_of(ran[0] / name) for name in ("long", "long tiled", "long offloaded")
    )
    wide, checkpoint = 512 * 704 * 4 / 2**20, 512 * 256 * 4 / 2**20
    assert tiled["peak_mib"] < plain["peak_mib"] - 2 * wide
    assert offloaded["host_mib"] == 6 * checkpoint and plain["host_mib"] == 0
    assert offloaded["peak_mib"] <= plain["peak_mib"] - 3 * checkpoint


def test_no_phase_peaks_above_a_training_step(ran):
    phases = memory_of(ran[0] / "long")["phases"]
    assert (
        max(phases[name] for name in ("load", "eval", "generate", "save", "optimizer"))
        < phases["backward"]
    )


def test_a_constant_that_blocks_hand_on_gets_no_gradient():
    """As T5's position bias: the first block makes it, and the others are given it."""
    from safetune.model.forwards import BlockWrapping, wrap_block
    from safetune.recipe.memory import MemorySection

    class Block(torch.nn.Linear):
        def forward(self, hidden, bias=None):
            bias = torch.full((3,), 2.0) if bias is None else bias
            return (super().forward(hidden) * bias).sin(), bias

    def gradient_and_bias(blocks):
        hidden, bias = (start := torch.ones(3, requires_grad=True)), None
        for block in blocks:
            hidden, bias = block(hidden, bias)
        hidden.sum().backward()
        return start.grad, bias

    blocks = [Block(3, 3) for _ in range(3)]
    expected, _ = gradient_and_bias(blocks)
    for block in blocks:
        wrap_block(block, BlockWrapping(MemorySection(), max_tokens=1))
    passes = [gradient_and_bias(blocks) for _ in range(2)]
    assert [bias.requires_grad for _, bias in passes] == [
        True,
        False,
    ]  # the first recompute shows it
    assert all(torch.allclose(gradient, expected) for gradient, _ in passes)


def test_the_loss_never_holds_the_full_logits():
    from safetune.compat.torch import CpuGauge
    from safetune.model.forwards import wrap_head
    from safetune.model.loss.head import Supervision

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = (
                torch.nn.Embedding(VOCABULARY, 8),
                torch.nn.Linear(8, 2**15).requires_grad_(False),
            )
            self.config = type(
                "Config",
                (),
                {
                    "vocab_size": 2**15,
                    "problem_type": None,
                    "get_text_config": lambda self, decoder: self,
                },
            )()

        def get_output_embeddings(self):
            return self.head

        def forward(self, input_ids):
            return type("Output", (), {"logits": self.head(self.embed(input_ids))})

    model, ids, found = Model(), torch.randint(VOCABULARY, (1, 1024)), []
    wrap_head(model)
    for transform in Transform(), None:
        gauge = CpuGauge()
        before = gauge.read("")[1]
        supervision = Supervision(torch.arange(1024), ids[0], {})
        loss = loss_at_head(model, transform, {"input_ids": ids}, supervision)
        found.append(
            (
                loss.item(),
                torch.autograd.grad(loss, model.embed.weight)[0],
                (gauge.read("")[0] - before) / 2**20,
            )
        )
        gauge.close()
    torch.testing.assert_close(found[0][:2], found[1][:2], rtol=1e-4, atol=1e-4)
    assert found[0][2] < 64 and found[1][2] > 2 * 128  # the logits are 128 MiB


@pytest.mark.parametrize(
    ("usage", "leak", "words"),
    [
        (Usage(9000, 8800, 9300, 10000, 0), None, ["too big", "train.micro_batch=2"]),
        (Usage(6000, 5800, 9500, 10000, 0), None, ["fragmentation", "expandable_segments"]),
        (
            Usage(5000, 4800, 5100, 10000, 4000, "77, python, 4000 MiB"),
            None,
            ["other processes hold", "77, python"],
        ),
        (Usage(9000, 8800, 9300, 10000, 0), "Layer 3 grew.", ["a leak. Layer 3 grew."]),
    ],
)
def test_running_out_is_told_apart_by_cause(usage, leak, words):
    message = explain(load_recipe("quickstart"), 3, "backward", usage, 4321, leak)
    assert all(
        word in message
        for word in ["Rank 3", "backward", "4,321", f"reserved {usage.reserved:,}", *words]
    )


def test_only_running_out_of_memory_is_explained():
    meter = Meter(torch.device("cpu"), NoGauge())
    meter.enter("backward")

    def fail_with(error):
        with explaining_out_of_memory(meter, lambda phase, usage: f"Ran out in {phase}."):
            raise error

    with pytest.raises(SafetuneError, match="Ran out in backward"):
        fail_with(torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(RuntimeError, match="shapes differ"):
        fail_with(RuntimeError("shapes differ"))


@pytest.mark.parametrize("profile_memory", [False, True])
def test_a_second_profiler_is_refused_with_the_key_that_allows_it(profile_memory):
    meter = Meter(torch.device("cpu"))
    profiler = torch.profiler.profile(profile_memory=profile_memory)
    with pytest.raises(RuntimeError, match=r"memory\.meter=false"), profiler:
        torch.ones(8)
        meter.enter("forward")
    meter.gauge.close()
