"""Compares a kernel with plain torch, in its outputs and its gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from safetune.cluster.topology import tell
from safetune.errors import first_line

FP32_TOLERANCE = 1e-4
HALF_TOLERANCE = 0.03  # bf16 rounds to about 0.4%


@dataclass(frozen=True)
class KernelCase:
    """The arguments of one call."""

    inputs: list[Tensor]  # those that can have a gradient
    constants: Sequence[object] = ()  # those that follow them


def kernel_matches(
    name: str, kernel: Callable, plain: Callable, cases: Iterable[KernelCase]
) -> bool:
    """Return whether one of Liger's kernels matches `plain` in fp32. If not, say why."""
    try:
        error = _first_large_error(kernel, plain, cases)
    except Exception as failure:  # Triton and its compilers raise errors of many kinds
        _tell_unused(name, f"fails here ({first_line(failure)})")
        return False
    if error is not None:
        _tell_unused(name, f"is {error:.2%} off here")
        return False
    return True


def _tell_unused(name: str, cause: str) -> None:
    tell(f"Liger's {name} kernel {cause}, so it is not used. That only costs time.")


def _first_large_error(
    kernel: Callable, plain: Callable, cases: Iterable[KernelCase]
) -> float | None:
    for case in cases:
        tolerance = FP32_TOLERANCE if case.inputs[0].dtype == torch.float32 else HALF_TOLERANCE
        in_fp32 = KernelCase([tensor.float() for tensor in case.inputs], case.constants)
        for trained_count in {1, len(case.inputs)}:  # a frozen weight takes another kernel
            actual = _results(kernel, case, trained_count)
            error = worst_error(actual, _results(plain, in_fp32, trained_count))
            if not error < tolerance:  # NaN too
                return error
    return None


@torch.enable_grad()
def _results(function: Callable, case: KernelCase, trained_count: int) -> list[Tensor]:
    """Return the outputs and the gradients of the first `trained_count` inputs.

    The incoming gradient comes last, so that a kernel which writes into it shows.
    """
    leaves = [tensor.clone() for tensor in case.inputs]
    trained = [leaf.requires_grad_() for leaf in leaves[:trained_count]]
    outputs = function(*leaves, *case.constants)
    if not isinstance(outputs, tuple):
        outputs = (outputs,)
    outputs = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    gradients = torch.autograd.grad(outputs, trained, incoming)
    return [*outputs[:trained_count], *gradients, incoming[0]]


@torch.no_grad()
def worst_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """Return the largest relative error of any pair of tensors."""
    pairs = zip(actual, expected, strict=True)
    errors = [(ours.float() - plain).norm() / plain.norm() for ours, plain in pairs]
    return float(torch.stack(errors).max())
