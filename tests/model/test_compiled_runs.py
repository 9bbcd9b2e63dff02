"""Which runs compile their kernels, and that those learn what plain PEFT does."""

import io
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as hf
from models import LLAMA, byte_tokenizer, token_rows
from support import jobs, observed, plain
from support.kernels import counting, with_backend

from safetune.cluster.gpus import cpu_ranks, gpu_ranks
from safetune.cluster.ranks import ALONE
from safetune.execution.optimizations import Optimization
from safetune.proof.verdict import Verdict
from safetune.recipe.load import load_recipe
from safetune.resolve.compiling import tokens_of_run
from safetune.resolve.job import Job, resolve

STEPS = 4
IN_TILES = {
    "model": {"kernels": "compiled"},
    "train": {"micro_batch": "auto", "micro_batch_tokens": 40},
    "memory": {"offload_activations": True, "tile_tokens": 9},
}


def off_on_the_second_rank(graph, inputs):
    """A compiler that gets the rotation wrong, on one rank only."""
    if jobs.ranks_here().rank == 1 and "unbind" in graph.code:
        return lambda *arguments: [1.01 * result for result in graph(*arguments)]
    return graph


def train(recipe, with_inductor):
    from safetune.training.tuner import Tuner

    compile_kernels = Tuner.compile_kernels
    counts = []
    with ExitStack() as stack:

        def compile_and_count(tuner):
            compile_kernels(tuner)
            counts.append(stack.enter_context(counting()))

        told = stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(patch.object(Tuner, "compile_kernels", compile_and_count))
        if not with_inductor:
            stack.enter_context(with_backend(off_on_the_second_rank))
        run = observed.train(recipe)
    (calls,) = counts
    return {
        "run": run,
        "compiled": sorted(calls.compiled),
        "eager": sorted(calls.eager),
        "graphs": calls.graphs,
        "told": [line for line in told.getvalue().splitlines() if "That only costs time" in line],
    }


@pytest.mark.parametrize("with_inductor", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_compiled_run_on_two_ranks_is_plain_pefts(with_inductor, rows_file, tmp_path):
    folder = tmp_path / "model"
    torch.manual_seed(0)
    # Its head is large enough to be gathered in pieces.
    sizes = LLAMA | {"vocab_size": 1500, "head_dim": 10, "final_logit_softcapping": 1.5}
    hf.Gemma2ForCausalLM(hf.Gemma2Config(**sizes)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    recipe = jobs.write_recipe(tmp_path / "run.yaml", folder, rows_file, **IN_TILES)
    first, second = jobs.on_ranks(2, tmp_path, {"run": (train, recipe, with_inductor)})["run"]

    kernels = ["gate_backward", "gate_forward", "norm_backward", "norm_forward", "piece_terms"]
    for rank in first, second:
        assert rank["graphs"] == 0
        if with_inductor:
            assert (rank["compiled"], rank["eager"]) == ([*kernels, "rotate"], [])
        else:  # the fault of one rank stops that kernel on both
            assert (rank["compiled"], rank["eager"]) == (kernels, ["rotate"])
    assert len(first["told"] + second["told"]) == (0 if with_inductor else 1)

    run = first["run"]
    model = plain.adapted(plain.base_model(folder))
    expected = plain.train(model, plain.in_batches(token_rows(), 5, STEPS))
    lines = [line for line in jobs.metrics(run) if "loss" in line]
    for line, step in zip(lines, expected, strict=True):
        assert (line["loss"], line["grad_norm"]) == pytest.approx(step, rel=1e-3)
    # Both are rounded to 0.01, so a few bytes can set them one such unit apart.
    assert lines[1]["resting_mib"] == pytest.approx(lines[-1]["resting_mib"], abs=0.015)
    observed.check_optimizations(run, ["layer_major", "mlp_tiles", "recompute_skipping"])
    assert "compiled_kernels" in observed.plan_of(run)["optimizations"]


def llama_7b(*overrides, target=None):
    recipe = load_recipe("llama7b_lora_zero3", overrides)
    job = resolve(recipe, target or gpu_ranks("a100-80", 8), shape_only=True)
    return replace(job, verdict=Verdict())


def compiles(job):
    return job.execution.uses(Optimization.COMPILED_KERNELS)


def test_by_default_only_a_long_run_on_a_gpu_compiles():
    long = llama_7b("train.steps=5000")
    short = llama_7b("train.steps=20")
    assert compiles(long) and long.execution.compile_seconds > 0
    assert not compiles(short) and short.execution.compile_seconds == 0
    assert not compiles(llama_7b("train.steps=5000", target=cpu_ranks(8)))
    assert not compiles(llama_7b("train.steps=5000", "model.kernels=torch"))
    for name in "compiled", "liger":
        assert compiles(llama_7b("train.steps=20", f"model.kernels={name}"))


def test_short_rows_make_a_short_run_and_its_plan_is_told():
    class Rows(SimpleNamespace):
        def __len__(self):
            return len(self.lengths)

    job = llama_7b("train.steps=5000", "train.global_batch=64")
    tokens = tokens_of_run(job.recipe, Rows(lengths=np.array([10, 30] * 100)))
    assert tokens == 5000 * 64 * 20
    short = replace(job, run_tokens=tokens)
    assert not compiles(short) and short.recipe_to_plan.model.kernels == "torch"
    assert job.recipe_to_plan.model.kernels == "compiled"


def test_without_a_toolchain_the_execution_plan_does_without(capsys):
    job = replace(llama_7b(), run_tokens=1e9, verdict=None)
    with (
        patch.object(Job, "_verdict_as_json", return_value=Verdict().to_json()),
        patch("safetune.model.kernels.start_up.is_gpu", return_value=True),
        patch("shutil.which", return_value=None),
    ):
        assert not compiles(job.proven(ALONE))
    (line,) = capsys.readouterr().err.splitlines()
    assert "without compiling" in line and "Triton" in line
