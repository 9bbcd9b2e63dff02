"""Liger's kernels.

Without a GPU they run in Triton's interpreter, which shows what they compute and not how fast.
"""

import copy
import io
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stderr
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from models import CONFIGS, LLAMA, VOCABULARY
from support import jobs, plain
from support.jobs import ROOT
from transformers.models.llama import modeling_llama

from safetune.cluster.device import CPU, current_device
from safetune.errors import UserError
from safetune.model.forwards import use_liger_kernels
from safetune.model.kernels import check_kernels, liger_is_installed
from safetune.model.loss.head import cross_entropy

pytestmark = pytest.mark.skipif(not liger_is_installed(), reason="needs the extra `kernels`")

TRITON = {  # the kernel that each launches in forward. Rotary's also runs in backward
    "RMS norm": ("rms_norm", "_rms_norm_forward_kernel"),
    "SwiGLU": ("swiglu", "_swiglu_forward_kernel"),
    "GeGLU": ("geglu", "_geglu_tanh_forward_kernel"),
    "rotary": ("rope", "_triton_rope_strided"),
    "cross-entropy": ("cross_entropy", "liger_cross_entropy_kernel"),
}
OF_LLAMA = {"RMS norm", "SwiGLU", "rotary", "cross-entropy"}
POSITIONS = {
    "shared": [[0, 1, 2, 3, 4]],
    "each row's": [[0, 1, 2, 3, 4], [3, 4, 5, 6, 7]],
    "packed": [[0, 1, 2, 0, 1]],
}


class Counted:
    def __init__(self, kernel, name, counts):
        self.kernel, self.name, self.counts = kernel, name, counts

    def __getitem__(self, grid):
        self.counts[self.name] += 1
        return self.kernel[grid]


def llama(**changes):
    return hf.LlamaConfig(**LLAMA | {"num_hidden_layers": 1} | changes)


def compare(config, positions="shared", change=lambda model: None, device=CPU, dtype=torch.float32):
    """Compare a model that has the kernels with plain PEFT in fp32.

    Plain PEFT runs second, so that a leftover patch would count.
    """
    torch.manual_seed(0)
    reference = plain.adapted(
        hf.AutoModelForCausalLM.from_config(config), init_lora_weights=False
    ).to(device)
    for name, parameter in reference.named_parameters():
        if "norm" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
            parameter.requires_grad = "input_layernorm" in name
    model = copy.deepcopy(reference).to(dtype)
    change(model), change(reference)
    ids, targets = torch.randint(VOCABULARY, (2, 2, 5)).to(device)
    inputs = {"input_ids": ids, "position_ids": torch.tensor(POSITIONS[positions], device=device)}
    weights, stream, counts = torch.rand(10).to(device), torch.get_rng_state(), Counter()
    with redirect_stderr(io.StringIO()) as told:
        token_loss = use_liger_kernels(model.get_base_model(), device, dtype)
    assert torch.equal(stream, torch.get_rng_state())

    def results(model, token_loss):
        torch.manual_seed(1)
        losses = token_loss(model.train()(**inputs).logits.flatten(0, 1).float(), targets.flatten())
        return [
            losses,
            *torch.autograd.grad(
                losses, [p for p in model.parameters() if p.requires_grad], weights
            ),
        ]

    with ExitStack() as stack:
        for name, (file, kernel) in TRITON.items():
            ops = import_module(f"liger_kernel.ops.{file}")
            stack.enter_context(
                patch.object(ops, kernel, Counted(getattr(ops, kernel), name, counts))
            )
        found, ran = results(model, token_loss), dict(counts)
        expected = results(reference, cross_entropy)
    assert counts == ran
    error = (
        torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)])
        .max()
        .item()
    )
    return {
        "error": error,
        "ran": ran,
        "told": told.getvalue().splitlines(),
        "plain": token_loss is cross_entropy,
    }


def with_faults():
    from safetune.compat import liger

    def raising(*arguments):
        raise OSError("no compiler\nand more")

    def in_place(x, weight, eps):
        return liger.norm_ops.LigerRMSNormFunction.apply(x, weight, eps, 0.0, "llama", True)

    forward, backward = liger.GATES["SwiGLU"]
    faults = {
        "RMS norm": patch.object(liger, "rms_norm", in_place),
        "SwiGLU": patch.dict(
            liger.GATES,
            SwiGLU=liger.GateKernels(forward, lambda *given: [1.01 * g for g in backward(*given)]),
        ),
        "rotary": patch.object(liger, "rotate", raising),
        "cross-entropy": patch.object(
            liger.FusedLoss, "apply", lambda logits, targets: logits[:, 0] * torch.nan
        ),
    }
    for name, fault in faults.items():
        with fault:
            yield f"faulty {name}", compare(llama())


def unusual_modules():
    def clamped(model):
        mlp = model.get_base_model().model.layers[0].mlp
        mlp.forward = lambda x: mlp.down_proj(
            mlp.act_fn(mlp.gate_proj(x).clamp(max=30)) * mlp.up_proj(x)
        )

    def dropping(model):
        mlp = model.get_base_model().model.layers[0].mlp
        mlp.act_fn = torch.nn.Sequential(mlp.act_fn, torch.nn.Dropout(0.01)).eval()

    def uneven_tables(model):
        rotary = model.get_base_model().model.rotary_emb
        rotary.register_forward_hook(
            lambda module, args, tables: (tables[0], tables[1] * torch.arange(10))
        )

    yield "clamp", compare(llama(), change=clamped)
    yield "dropout", compare(llama(), change=dropping)
    yield "exact gelu", compare(llama(hidden_act="gelu"))
    yield "uneven tables", compare(llama(), change=uneven_tables)
    yield "gemma2", compare(CONFIGS["gemma2"]())
    yield "cohere", compare(hf.CohereConfig(**LLAMA | {"num_hidden_layers": 1}))
    partly = {"partial_rotary_factor": 0.4, "rope_type": "default"}
    yield (
        "phi3",
        compare(
            hf.Phi3Config(
                **LLAMA | {"num_hidden_layers": 1}, pad_token_id=0, rope_parameters=partly
            )
        ),
    )


def guards():
    from safetune.compat import liger

    def raises(function):
        try:
            function()
        except RuntimeError:
            return True
        return False

    def twice(output):
        output.sum().backward(retain_graph=True)
        return raises(output.sum().backward)

    def learning(*shape):
        return torch.randn(shape, requires_grad=True).clone()

    logits, targets = learning(3, 9), torch.tensor([1, -100, 8])
    states, tables = (
        [learning(1, 3, 2, 4).transpose(1, 2) for _ in range(2)],
        torch.randn(2, 1, 3, 4),
    )
    before = [each.clone() for each in (logits, *states)]
    with patch.object(torch.Tensor, "item", side_effect=AssertionError("waits for the device")):
        losses = liger.FusedLoss.apply(logits, targets)
    liger.rotate(*states, *tables)
    return {
        "inputs stay": all(map(torch.equal, before, (logits, *states))),
        "ignored target": torch.allclose(losses, cross_entropy(logits, targets)),
        "no gradient": torch.allclose(losses, liger.FusedLoss.apply(logits.detach(), targets)),
        "target out of range": raises(
            lambda: liger.FusedLoss.apply(logits, torch.tensor([1, 9, 2]))
        ),
        "second backward of the loss": twice(losses),
        "second backward of a gate": twice(
            liger.FusedGate.apply("SwiGLU", learning(2, 4), learning(2, 4))
        ),
    }


def complete_the_interpreter():
    """Mend two differences between Triton's interpreter and its compiler.

    It lacks the device's maths library, and passes floats on where the compiler makes tensors.
    """
    import numpy as np
    import triton.language as tl
    from liger_kernel.ops import geglu, rms_norm
    from triton.runtime import interpreter

    def tensor(values):
        return interpreter.TensorHandle(np.asarray(values, np.float32), tl.float32)

    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda x: (
        tl.tensor(tensor([x]), tl.float32) if isinstance(x, float) else convert(x)
    )
    rms_norm.rsqrt = lambda x: tl.tensor(tensor(x.handle.data**-0.5), x.type)
    geglu.tanh = lambda x: tl.tensor(tensor(np.tanh(x.handle.data)), x.type)


@pytest.fixture(scope="module")
def interpreted():
    """In another process, since Triton reads its variable when it is imported."""
    env = os.environ | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }
    done = subprocess.run(
        [sys.executable, __file__], env=env, cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("positions", POSITIONS)
def test_the_kernels_give_the_losses_and_gradients_of_plain_peft(interpreted, positions):
    result = interpreted[positions]
    assert result["ran"] == {"RMS norm": 5, "SwiGLU": 2, "rotary": 4, "cross-entropy": 1}
    assert result["error"] < 1e-4 and result["told"] == []


@pytest.mark.parametrize("name", sorted(OF_LLAMA))
def test_a_faulty_kernel_steps_aside_with_one_line(interpreted, name):
    result = interpreted[f"faulty {name}"]
    (line,) = result["told"]
    assert (
        name in line
        and ("fails here (OSError: no compiler)" if name == "rotary" else "off here") in line
    )
    assert set(result["ran"]) == OF_LLAMA - {name} and result["error"] < 1e-4
    assert result["plain"] == (name == "cross-entropy")


FUSED = dict.fromkeys(["clamp", "dropout", "exact gelu"], OF_LLAMA - {"SwiGLU"}) | {
    "uneven tables": OF_LLAMA - {"rotary"},
    "gemma2": {"GeGLU", "rotary", "cross-entropy"},  # its norms add 1 to their weight
    "cohere": {"SwiGLU", "cross-entropy"},  # it turns neighbouring pairs
    "phi3": {
        "RMS norm",
        "cross-entropy",
    },  # one projection for gate and up, and a part of each head turns
}


@pytest.mark.parametrize("case", FUSED)
def test_what_computes_something_else_is_left_alone(interpreted, case):
    result = interpreted[case]
    assert set(result["ran"]) == FUSED[case] and result["error"] < 1e-4 and result["told"] == []


def test_writes_in_place_do_no_silent_harm(interpreted):
    assert [name for name, holds in interpreted["guards"].items() if not holds] == []


def test_without_liger_one_line_says_so(capsys):
    model, own = hf.LlamaForCausalLM(llama()), modeling_llama.apply_rotary_pos_emb
    with patch.dict(sys.modules, {"safetune.compat.liger": None}):
        assert use_liger_kernels(model, CPU, torch.float32) is cross_entropy
    assert (
        len(capsys.readouterr().err.splitlines()) == 1
        and modeling_llama.apply_rotary_pos_emb is own
    )
    assert not any("forward" in vars(module) for module in model.modules())


def test_kernels_that_are_asked_for_and_cannot_run_are_refused():
    with pytest.raises(UserError, match="needs a GPU"):
        check_kernels("liger", CPU)
    with (
        patch("safetune.model.kernels.find_spec", return_value=None),
        pytest.raises(UserError, match=r"\[kernels\]"),
    ):
        check_kernels("liger", torch.device("cuda"))


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("activation", "gate"), [("silu", "SwiGLU"), ("gelu_pytorch_tanh", "GeGLU")]
)
def test_the_kernels_on_a_gpu_in_bf16(activation, gate):
    result = compare(
        llama(hidden_act=activation), "each row's", device=current_device(), dtype=torch.bfloat16
    )
    assert (
        result["told"] == []
        and set(result["ran"]) == OF_LLAMA - {"SwiGLU"} | {gate}
        and result["error"] < 0.1
    )


if __name__ == "__main__":
    complete_the_interpreter()
    results = {"shared": compare(CONFIGS["llama"]())} | dict(with_faults())
    with patch(
        "safetune.model.kernels.liger.kernel_matches", return_value=True
    ):  # the proofs take half of the time
        results |= {
            positions: compare(CONFIGS["llama"](), positions)
            for positions in POSITIONS.keys() - {"shared"}
        }
        print(json.dumps(results | dict(unusual_modules()) | {"guards": guards()}))


def test_triton_has_nothing_to_say_at_exit():
    program = (
        "from safetune.cluster.environment import importing_libraries\n"
        "with importing_libraries(): import triton"
    )
    assert jobs.safetune("-c", program, program="python").stderr == ""
