"""On one GPU: running out of memory or pinned memory, resuming, and what only CUDA's kernels do."""

import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from unittest.mock import patch

import pytest
import torch
from models import token_rows
from support import cards, jobs, plain, watched
from support.gpu_jobs import ACTIVATIONS, OPTIMIZER, WEIGHTS
from support.watched import all_free_memory

pytestmark = pytest.mark.gpu
OFFLOADED = ACTIVATIONS, WEIGHTS, OPTIMIZER
PHASES = "load", "forward", "generate"


@contextmanager
def full_from(phase):
    """Use up the GPU's memory once this phase begins, or for `load` after the first weight."""
    from safetune.memory.meter import Meter

    enter, taken = Meter.enter, []

    def enter_and_fill(meter, name):
        enter(meter, name)
        if name == phase and not taken:
            taken.extend(all_free_memory())

    with patch.object(Meter, "enter", enter_and_fill):
        yield
    taken.clear()
    torch.cuda.empty_cache()


def train_until_full(phase, recipe, *overrides):
    with full_from(phase):
        return jobs.train(recipe, *overrides)


def answer_until_full(phase, run):
    with full_from(phase):
        return jobs.generate(run, "abc")


def train_on_a_full_card(recipe, *overrides):
    taken = all_free_memory()
    result = jobs.train(recipe, *overrides)
    taken.clear()
    torch.cuda.empty_cache()
    return result


def train_with_little_pinned(recipe, *overrides):
    from simulated_gpu.library import native

    native.set_pinned_limit(0)
    with redirect_stderr(StringIO()) as said:
        jobs.train(recipe, *overrides)
    native.set_pinned_limit(2**62)
    return said.getvalue()


def compiled_in_generation(recipe):
    import transformers

    import safetune

    job = safetune.prepare(recipe)
    job.sharded.inner.generation_config.cache_implementation = "static"
    with patch.object(
        transformers.PreTrainedModel, "get_compiled_call", return_value=job.model
    ) as compiled_call:
        job.generate([5, 6, 7], 3)
    job.close()
    return compiled_call.called


def idle_experts_gradient():
    """On a B200: from torch's own product, and from ours."""
    from safetune.compat.transformers import grouped_mm

    def gradient(product):
        rows = torch.ones(16, 16, device="cuda", dtype=torch.bfloat16)
        matrices = torch.ones(3, 16, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        output = product(rows, matrices, torch.tensor([8, 8, 16], device="cuda", dtype=torch.int32))
        output.backward(torch.ones_like(output))
        return matrices.grad.mean((1, 2)).nan_to_num(-1).tolist()

    with patch.dict(os.environ, SIMULATED_GPU_CARD="b200"):
        return gradient(torch._grouped_mm), gradient(grouped_mm)


def flash_backward_of(lengths):
    """Return its error against plain attention, its peak in MiB, and a plan's peak for one call."""
    from safetune.model.attention.blocks import BlockKernel
    from safetune.model.attention.flash import FlashKernel
    from safetune.model.attention.function import Attention
    from safetune.model.attention.metadata import Spans
    from safetune.sizing.fake.flash import FlashCall

    spans = Spans(lengths, lengths, None, jobs.ranks_here().device)
    grad, *states = (
        torch.randn(sum(lengths), heads, 40, device="cuda").bfloat16() for heads in (8, 8, 2, 2)
    )

    def gradients(kernel, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in states]
        output = Attention.apply(kernel, *leaves)
        peak = watched.Peak()
        found = torch.autograd.grad(output, leaves, grad.to(dtype))
        mib = peak.mib
        return torch.cat([each.float().flatten() for each in found]), mib

    found, mib = gradients(FlashKernel(spans, 0.2), torch.bfloat16)
    expected, _ = gradients(BlockKernel(spans, 0.2), torch.float32)
    scratch = FlashCall(
        *states, lengths, lengths, causal=True, window=None
    ).backward_scratch_bytes()
    counted_mib = (scratch + sum(each.nbytes for each in states)) / 2**20
    return {
        "error": float((found - expected).norm() / expected.norm()),
        "mib": mib,
        "counted": counted_mib,
    }


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("limits")

    def recipe(name):
        return jobs.write_recipe(folder / f"{name}.yaml", tiny("llama"), rows_file)

    overflowing = (
        "model.dtype=fp16",
        "zero.config={fp16: {initial_scale_power: 30}}",
        "train.steps=1",
    )
    calls = {
        "begun": (jobs.train, recipe("resumed"), *OFFLOADED, "train.steps=2"),
        "resumed": (jobs.train, recipe("resumed"), *OFFLOADED),
        "stage 0 overflows": (
            jobs.train,
            recipe("stage 0 overflows"),
            "zero.stage=0",
            *overflowing,
        ),
        "stage 2 overflows": (
            jobs.train,
            recipe("stage 2 overflows"),
            "zero.stage=2",
            OPTIMIZER,
            *overflowing,
        ),
        "compiled": (compiled_in_generation, recipe("compiled")),
        "refused": (
            train_on_a_full_card,
            recipe("refused"),
            "memory.preflight=true",
            "data.max_length=40",
        ),
        **{phase: (train_until_full, phase, recipe(phase), "samples=[abc]") for phase in PHASES},
        **{
            f"{phase}, answering": (answer_until_full, phase, str(folder / "resumed"))
            for phase in PHASES[::2]
        },
    }
    if not cards.REAL:
        calls["pageable"] = (train_with_little_pinned, recipe("pageable"), *OFFLOADED)
        calls["idle expert"] = (idle_experts_gradient,)
        calls["few rows"] = (flash_backward_of, [300, 200])
        calls["many rows"] = (flash_backward_of, [5] * 100)
    with patch.dict(os.environ, SIMULATED_GPU_MIB="1024"):
        results = jobs.on_ranks(1, folder, calls, gpu=True)
    return folder, {name: of_ranks[0] for name, of_ranks in results.items()}


@pytest.fixture(scope="module")
def plain_losses(tiny):
    steps = plain.train(
        plain.adapted(plain.base_model(tiny("llama"))), plain.in_batches(token_rows(), 5, 4)
    )
    return pytest.approx([loss for loss, _ in steps], rel=1e-4)


def test_a_resumed_run_with_every_offload_learns_what_plain_peft_learns(ran, plain_losses):
    folder, results = ran
    assert results["begun"] == results["resumed"] == str(folder / "resumed")
    assert [line["loss"] for line in jobs.metrics(folder / "resumed")] == plain_losses


@pytest.mark.simulated
def test_a_host_that_pins_nothing_gives_the_same_losses_and_one_line(ran, plain_losses):
    assert [line["loss"] for line in jobs.metrics(ran[0] / "pageable")] == plain_losses
    assert ran[1]["pageable"].count("No more host memory can be pinned") == 1


@pytest.mark.parametrize("name", ["stage 0 overflows", "stage 2 overflows"])
def test_an_overflow_in_fp16_skips_the_step(ran, name):
    assert [line.get("skipped") for line in jobs.metrics(ran[0] / name)] == [True], ran[1][name]


def test_a_plan_refuses_a_job_that_the_free_memory_cannot_hold(ran):
    refusal = ran[1]["refused"]
    assert refusal["code"] == 2 and "This job does not fit 1 × " in refusal["error"]
    assert not jobs.metrics(ran[0] / "refused")


@pytest.mark.parametrize("name", [*PHASES, "load, answering", "generate, answering"])
def test_running_out_is_explained(ran, name):
    message = ran[1][name]["error"]
    assert (
        message.startswith(f"Rank 0 ran out of memory in phase {name.partition(',')[0]}.")
        and "Try: " in message
    )
    assert ("--max-new-tokens" in message) == (name == "generate, answering")


def test_generation_with_a_static_cache_compiles_nothing(ran):
    assert ran[1]["compiled"] is False


@pytest.mark.simulated
def test_an_idle_experts_gradient_is_zero_on_a_b200(ran):
    assert ran[1]["idle expert"] == [[8, -1, 8], [8, 0, 8]]


@pytest.mark.simulated
def test_the_flash_kernels_scratch_is_counted_and_does_not_grow_with_the_rows(ran):
    few, many = ran[1]["few rows"], ran[1]["many rows"]
    assert few["mib"] == pytest.approx(few["counted"], rel=0.01)
    assert many["mib"] < many["counted"] / 4  # which is for all 100 rows in one call
    assert max(few["error"], many["error"]) < 0.02


@pytest.mark.long
@pytest.mark.simulated
def test_the_simulated_card_finds_each_kind_of_fault():
    done = subprocess.run(
        [sys.executable, cards.SIMULATOR / "selftest.py"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "All checks hold." in done.stdout, done.stdout + done.stderr
