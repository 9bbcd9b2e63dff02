"""The Triton code that Inductor writes for a GPU, without one.

Inductor writes it for the simulated card. Triton then either builds it for real cards, or runs it
in its interpreter, which shows what it computes and not how fast. Each needs a process of its own,
since Triton reads `TRITON_INTERPRET` when it is imported.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as hf
from models import LLAMA
from support import cards, forks
from support.kernels import Pair, counting

from safetune.cluster.device import current_device
from safetune.cluster.ranks import Ranks
from safetune.model.kernels import compiler, start_up
from safetune.model.kernels.gated_mlp import gated
from safetune.model.kernels.norms import offset_rms_norm
from safetune.model.kernels.rotary import lean_rotary
from safetune.model.loss.logit_kernels import piece_terms, transformed_cross_entropy
from safetune.model.loss.transforms import Transform

pytestmark = [
    pytest.mark.long,
    pytest.mark.simulated,
    pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"),
]
CAPABILITIES = [80, 86, 89, 90]


def in_another_process(function, tmp_path, **variables):
    env = os.environ | cards.environment() | variables
    env["PYTHONPATH"] = forks.with_tests_on_path(env["PYTHONPATH"])
    env["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    env["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    command = [sys.executable, __file__, function.__name__]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_interpreted_they_give_plain_pefts_result(tmp_path):
    found = in_another_process(interpret, tmp_path, TRITON_INTERPRET="1")
    assert found["unproven"] == [] and found["graphs"] == 0 and found["eager"] == []
    assert len(found["compiled"]) == 7 and max(found["errors"]) < 1e-5


def test_they_build_for_ampere_ada_and_hopper(tmp_path):
    found = in_another_process(build, tmp_path)
    assert len({chain["name"] for chain in found}) == 8
    for chain in found:
        assert chain["built"] and all(built == CAPABILITIES for built in chain["built"]), chain
        assert chain["most_versions"] == 1, chain  # so none is timed against another
        # Beside its results it holds only some values for each row.
        assert chain["scratch_share"] < 0.01, chain
        assert chain["takes_any_length"], chain


@contextmanager
def triton_without_a_driver():
    """Supply what Inductor and Triton ask of a CUDA build of torch, and the simulator lacks."""
    import triton
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 80, 32))
    triton.runtime.driver.set_active(driver)
    properties = torch.cuda.get_device_properties(0)
    properties.regs_per_multiprocessor = 65536
    properties.max_threads_per_multi_processor = 2048
    properties.gcnArchName = properties.name

    def empty(shape, stride, dtype):
        return torch.empty_strided(shape, stride, dtype=dtype, device="cuda")

    with (
        patch.object(torch.cuda, "_get_device_properties", lambda index: properties),
        patch.object(torch.cuda, "_maybe_exchange_device", partial(torch.cuda._exchange_device)),
        patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", empty),
        patch.object(triton_helpers, "set_driver_to_gpu"),
    ):
        yield


def call_every_kernel(device, dtype, tokens, inner, head_dim, vocabulary):
    """Run each kernel forward and backward, for a model of these widths."""

    def random(*shape):
        return torch.randn(shape).to(device, dtype).requires_grad_()

    query = random(1, tokens, 32, head_dim).transpose(1, 2)
    key = random(1, tokens, 8, head_dim).transpose(1, 2)
    cos, sin = random(2, 1, tokens, head_dim).detach()
    norm = SimpleNamespace(weight=random(32 * head_dim).detach())
    targets = torch.arange(tokens, device=device)
    outputs = [
        gated("silu", random(tokens, inner), random(tokens, inner)),
        gated("gelu_tanh", random(tokens, 2 * inner)),
        offset_rms_norm(norm, None, 1e-6, random(tokens, 32 * head_dim)),
        *lean_rotary(query, key, cos, sin),
        transformed_cross_entropy(Transform(cap=30.0), random(tokens, vocabulary), targets),
    ]
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    piece_terms(
        random(tokens, vocabulary // 5).detach(),
        targets[:, None],
        targets[:, None] > 2,
        random(tokens, 1).detach().float(),
        transform=Transform(cap=30.0),
        with_gradients=True,
    )


def build():
    """Build every kernel at the widths of Llama 3 8B in bf16, and describe the code of each."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache

    device = current_device()
    with compiler.recording() as calls:
        call_every_kernel(device, torch.bfloat16, 8, inner=14336, head_dim=128, vocabulary=128_256)
    chains = []

    def build_for_each_card(_compile, name, source, device_str):
        kernel = getattr(PyCodeCache.load(source), name)
        built = []
        for capability in CAPABILITIES:
            kernel.device_props = kernel.device_props._replace(cc=capability)
            binary = kernel._precompile_config(kernel.configs[0]).kernel
            if binary.asm["cubin"] and f".target sm_{capability}" in binary.asm["ptx"]:
                built.append(capability)
        chains[-1]["built"].append(built)
        chains[-1]["most_versions"] = max(chains[-1]["most_versions"], len(kernel.configs))
        return SimpleNamespace(run=lambda *args, **kwargs: None)

    with triton_without_a_driver(), patch.object(AsyncCompile, "triton", build_for_each_card):
        for call in calls.values():
            chains.append({"name": call.function.__name__, "built": [], "most_versions": 0})
            compiled = start_up.compiled_code(call)
            results = [compiled(*start_up.made_up_rows(call, n), **call.fixed) for n in (2, 17)]
            chains[-1]["takes_any_length"] = None not in results

            rows = start_up.made_up_rows(call, 16)
            torch.cuda.reset_peak_memory_stats()
            result = compiled(*rows, **call.fixed)
            scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            chains[-1]["scratch_share"] = scratch / max(tensor.nbytes for tensor in rows)
            del result, results
    return chains


def complete_the_interpreter(stack):
    """Give Triton's interpreter the device's maths library, and have it read tensors in place."""
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers
    from triton.runtime.interpreter import GridExecutor, TensorHandle

    def interpreted(function):
        def on_values(x):
            values = function(torch.from_numpy(np.array(x.handle.data))).numpy()
            return tl.tensor(TensorHandle(values, x.dtype), x.type)

        return on_values

    patches = [
        patch.object(GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)),
        patch.object(GridExecutor, "_restore_args_dev"),
        # Inductor's own maximum would be interpreted one value at a time.
        patch.object(triton_helpers, "max2", lambda values, dim: tl.max(values, dim)),
    ]
    for name in "exp", "log", "rsqrt", "tanh", "erf":
        function = interpreted(getattr(torch, name))
        patches.append(patch.object(triton_helpers.libdevice, name, function))
    for each in patches:
        stack.enter_context(each)


def interpret():
    """Compile and prove as a run does, and then compare a Gemma 3 with plain PEFT."""
    device = current_device()
    sizes = LLAMA | {"num_hidden_layers": 1, "head_dim": 10, "final_logit_softcapping": 1.5}
    pair = Pair(hf.Gemma3TextConfig(**sizes), device=device)
    with triton_without_a_driver(), ExitStack() as stack:
        complete_the_interpreter(stack)
        with compiler.recording() as calls:
            call_every_kernel(device, torch.float16, 8, inner=67, head_dim=10, vocabulary=9001)
        unproven = start_up.compile_and_prove(calls, Ranks(0, 1, device))
        unproven += pair.compile()
        with counting() as later:
            errors = [pair.error(rows, tokens) for rows, tokens in [(1, 2), (2, 19)]]
    return {
        "unproven": unproven,
        "errors": errors,
        "graphs": later.graphs,
        "compiled": sorted(later.compiled),
        "eager": sorted(later.eager),
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
