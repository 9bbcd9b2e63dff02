"""The fused layers and the loss's kernels, as they are written and compiled."""

import pytest
import torch
import transformers as hf
from models import LLAMA
from support.kernels import Pair, counting, with_backend

from safetune.cluster.gpus import gpu_ranks
from safetune.cluster.ranks import ALONE
from safetune.cluster.rehearsal import rehearsing
from safetune.model.kernels import compiler
from safetune.model.kernels.gated_mlp import gated
from safetune.model.kernels.start_up import compile_and_prove
from safetune.sizing.fake.dry_run import DryRun
from safetune.sizing.fake.memory import StorageGauge

ONE_BLOCK = LLAMA | {"num_hidden_layers": 1}
LOSS = {"loss_forward", "loss_backward"}
GATE = {"gate_forward", "gate_backward"}
NORM = {"norm_forward", "norm_backward"}
ROTARY = {"rotate"}


def llama(**changes):
    return hf.LlamaConfig(**ONE_BLOCK | changes)


def gemma3():
    return hf.Gemma3TextConfig(**ONE_BLOCK, head_dim=10, final_logit_softcapping=1.5)


def phi3():
    partly = {"partial_rotary_factor": 0.4, "rope_type": "default"}
    return hf.Phi3Config(**ONE_BLOCK, pad_token_id=0, rope_parameters=partly)


def clamp_the_gate(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(
        mlp.act_fn(mlp.gate_proj(x).clamp(max=30)) * mlp.up_proj(x)
    )


def drop_activations(model):
    mlp = model.model.layers[0].mlp
    mlp.act_fn = torch.nn.Sequential(mlp.act_fn, torch.nn.Dropout(0.01)).eval()


def train_the_norms(model):
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.requires_grad = True


MODELS = {
    "llama": (lambda: Pair(llama()), LOSS | GATE | ROTARY),
    "exact gelu": (lambda: Pair(llama(hidden_act="gelu")), LOSS | GATE | ROTARY),
    "gemma3": (lambda: Pair(gemma3()), LOSS | GATE | ROTARY | NORM),
    "trained norms": (lambda: Pair(gemma3(), train_the_norms), LOSS | GATE | ROTARY),
    # One projection gives its gate and up, and only a part of each head turns.
    "phi3": (lambda: Pair(phi3()), LOSS | GATE),
    # It turns neighbouring pairs, and scales its logits.
    "cohere": (lambda: Pair(hf.CohereConfig(**ONE_BLOCK)), LOSS | GATE),
    "relu": (lambda: Pair(llama(hidden_act="relu")), LOSS | ROTARY),
    "clamp": (lambda: Pair(llama(), clamp_the_gate), LOSS | ROTARY),
    "dropout": (lambda: Pair(llama(), drop_activations), LOSS | ROTARY),
}


@pytest.fixture(autouse=True)
def nothing_stays_compiled():
    yield
    compiler.begin_without_compiled(planned=False)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gets_the_kernels_that_compute_what_it_does(name):
    make_pair, expected = MODELS[name]
    pair = make_pair()
    with compiler.recording() as calls:
        assert pair.error(rows=2, tokens=5) < 1e-5
    assert {call.function.__name__ for call in calls.values()} == expected


def test_a_gate_saves_only_its_inputs():
    gate, up = torch.randn(2, 5, 8).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gated("silu", gate, up)
    assert [tensor.data_ptr() for tensor in saved] == [gate.data_ptr(), up.data_ptr()]


def assert_no_length_compiles_again(pair, kernels, tolerance):
    with counting() as at_start:
        pair.compile()
    assert at_start.graphs >= len(kernels)
    with counting() as later:
        for rows, tokens in (1, 1), (1, 2), (3, 1), (2, 20), (1, 67), (1, 263):
            assert pair.error(rows, tokens) < tolerance
        with torch.no_grad():
            pair.ours.eval().generate(input_ids=torch.tensor([[3, 4], [5, 6]]), max_new_tokens=3)
    assert later.graphs == 0
    assert set(later.compiled) == kernels and not later.eager


def test_no_length_compiles_again_or_runs_eagerly(capsys):
    with with_backend("eager"):
        assert_no_length_compiles_again(Pair(gemma3()), LOSS | GATE | ROTARY | NORM, 1e-5)
    assert "kernel" not in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "dtype", "kernels", "tolerance"),
    [
        (gemma3, torch.float32, LOSS | GATE | ROTARY | NORM, 1e-5),
        (phi3, torch.bfloat16, LOSS | GATE, 0.05),
    ],
)
def test_inductors_code_gives_plain_pefts_result_at_any_length(config, dtype, kernels, tolerance):
    assert_no_length_compiles_again(Pair(config(), dtype=dtype), kernels, tolerance)


def gate_and_gradient(tokens):
    generator = torch.Generator().manual_seed(0)
    projected = torch.randn(tokens, 8, generator=generator, requires_grad=True)
    inner = gated("silu", projected)
    return inner, *torch.autograd.grad(inner, projected, torch.ones_like(inner))


def compile_the_gate(backend):
    with compiler.recording() as calls:
        gate_and_gradient(4)
    with with_backend(backend):
        return compile_and_prove(calls, ALONE)


def without_compiler(graph, inputs):
    raise OSError("no compiler\nand more")


def slightly_off(graph, inputs):
    return lambda *arguments: [1.001 * result for result in graph(*arguments)]


@pytest.mark.parametrize(
    ("backend", "cause"), [(without_compiler, "OSError: no compiler"), (slightly_off, "0.10% off")]
)
def test_a_kernel_that_is_not_proven_steps_aside_with_one_line(backend, cause, capsys):
    expected = gate_and_gradient(9)
    assert compile_the_gate(backend) == ["gate_backward", "gate_forward"]
    (line,) = capsys.readouterr().err.splitlines()
    assert "gate_backward, gate_forward" in line and cause in line
    assert all(map(torch.equal, gate_and_gradient(9), expected))


def test_a_kernel_that_fails_later_does_not_end_the_run(capsys):
    def failing_on_many_rows(graph, inputs):
        def run(*arguments):
            results = graph(*arguments)
            if len(results[0]) > 8:
                raise RuntimeError("the launch failed")
            return results

        return run

    expected = gate_and_gradient(9)
    assert compile_the_gate(failing_on_many_rows) == []
    for _ in range(2):
        assert all(map(torch.equal, gate_and_gradient(9), expected))
    (line,) = capsys.readouterr().err.splitlines()
    assert "gate_forward failed (RuntimeError: the launch failed)" in line


def test_a_rehearsal_counts_a_compiled_chain_as_one_operation_in_the_eager_memory():
    gate, up = torch.zeros(2, 1024, 512)
    found = {}
    for planned in False, True:
        gauge = StorageGauge()
        dry_run = DryRun(gpu_ranks("h100", 1), gauge)
        with rehearsing(dry_run.rehearsal), dry_run:
            compiler.begin_without_compiled(planned=planned)
            gated("silu", gate, up)
        counts = dry_run.counts
        found[planned] = counts.operations, counts.bytes_moved / gate.nbytes, gauge.read("")[0]
    # Eagerly, the activation reads one tensor and writes one. The product reads two and writes one.
    assert found == {False: (2, 5, gate.nbytes), True: (1, 3, gate.nbytes)}
