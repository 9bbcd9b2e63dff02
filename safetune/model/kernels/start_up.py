"""Compiles the kernels that a model calls, and proves each on the device that it will run on."""

import os
import shutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from safetune.cluster.device import DTYPES, is_gpu, is_simulated
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.compat.inductor import compile_once
from safetune.errors import first_line
from safetune.model.kernels.compiler import RecordedCall, use_compiled

FP32_TOLERANCE = 1e-4
HALF_TOLERANCE = 0.02  # bf16 rounds to about 0.4%
TOKENS_TO_RECORD = 8  # on each rank, in the pass that shows which kernels a model calls
ROWS_TO_COMPILE = 3
ROWS_TO_PROVE = 7  # another number, which shows that the code serves any
# Code is tuned for calls of about the size of an MLP's tile or a chunk of the loss.
USUAL_VALUES = 2**23
MIN_USUAL_ROWS = 128


class _WrongKernel(Exception):
    """Compiled code runs, but must not be used."""


def why_no_compiler(device: torch.device) -> str | None:
    """Return what this machine is known to lack for compiling, without trying, or None."""
    if not is_gpu(device):
        return None
    if is_simulated(device):
        return "this torch is built without GPU kernels"
    if not find_spec("triton"):
        return "Triton is not installed"
    if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        return "Triton needs a C compiler, such as gcc"
    return None


def compile_and_prove(calls: Mapping[Hashable, RecordedCall], ranks: Ranks) -> list[str]:
    """Compile the recorded calls, and use the kernels that prove right on every rank.

    Every rank calls this together. Returns the names of those that stay eager, and says so.
    """
    own_names = [call.function.__name__ for call in calls.values()]
    names = sorted(set().union(*ranks.gather(own_names)))
    proven: dict[Hashable, Callable] = {}
    causes = {}
    for name in names:
        cause = None
        of_kernel = {}
        try:
            for signature, call in calls.items():
                if call.function.__name__ == name:
                    of_kernel[signature] = _proven_code(call)
        except _WrongKernel as fault:
            cause = str(fault)
        except Exception as failure:  # the compilers raise errors of many kinds
            cause = first_line(getattr(failure, "inner_exception", failure))
        # After each kernel, since the watchdog takes collectives as a sign of progress.
        of_all_ranks = list(filter(None, ranks.gather(cause)))
        if of_all_ranks:
            causes[name] = of_all_ranks[0]
        else:
            proven |= of_kernel

    use_compiled(proven)
    if causes:
        first_cause = next(iter(causes.values()))
        tell(
            f"These kernels run without compiling: {', '.join(causes)} ({first_cause}). "
            "That only costs time."
        )
    return list(causes)


def compiled_code(call: RecordedCall) -> Callable:
    """Compile the kernel for calls like this one, with any number of rows."""
    widest_row = max(tensor[0].numel() for tensor in call.rows)
    usual_rows = max(MIN_USUAL_ROWS, USUAL_VALUES // widest_row)
    example = made_up_rows(call, ROWS_TO_COMPILE)
    return compile_once(call.function, example, call.fixed, usual_rows)


@torch.no_grad()
def _proven_code(call: RecordedCall) -> Callable:
    """Return the compiled code for a call, once it has matched the eager function in fp32."""
    compiled = compiled_code(call)
    rows = made_up_rows(call, ROWS_TO_PROVE)
    expected = _as_list(call.function(*map(_in_fp32, rows), **call.fixed))
    result = compiled(*rows, **call.fixed)
    if result is None:
        raise _WrongKernel("torch.compile is turned off, or its code does not fit other lengths")
    actual = _as_list(result)

    tolerance = FP32_TOLERANCE
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in rows + actual):
        tolerance = HALF_TOLERANCE
    for ours, plain in zip(actual, expected, strict=True):
        error = (ours.float() - plain.float()).norm()
        size = plain.float().norm()
        if not error <= tolerance * size:  # NaN too
            raise _WrongKernel(f"compiled, a result is {error / size:.2%} off")
    return compiled


def made_up_rows(call: RecordedCall, count: int) -> list[Tensor]:
    """Return `count` rows of each argument: random ones, except of indices and packed bytes."""
    generator = torch.Generator().manual_seed(0)  # the run's dropout must not depend on this
    arguments = []
    for recorded, stride in zip(call.rows, call.strides, strict=True):
        shape = (count, *recorded.shape[1:])
        if recorded.dtype in DTYPES.values():
            values = 3 * torch.randn(shape, generator=generator)
        elif recorded.dtype == torch.bool:
            values = torch.randint(2, shape, generator=generator)
        else:
            values = torch.cat([recorded] * count)[:count]
        arguments.append(recorded.new_empty_strided(shape, stride).copy_(values))
    return arguments


def _in_fp32(tensor: Tensor) -> Tensor:
    if tensor.dtype in DTYPES.values():
        return tensor.float()
    return tensor


def _as_list(result: Any) -> list[Tensor]:
    if isinstance(result, Sequence):
        return [tensor for tensor in result if tensor is not None]
    return [result]
