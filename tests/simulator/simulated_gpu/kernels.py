"""Gives the device its kernels.

Here are those that the CPU lacks, or that differ from the CPU's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from simulated_gpu import attention, library
from simulated_gpu.cards import card

aten = torch.ops.aten
_aten, _own = (
    torch.library.Library("aten", "IMPL"),
    torch.library.Library("simulated_gpu", "FRAGMENT"),
)


def install() -> None:
    _stand_in(aten._flash_attention_forward.default, attention.flash_forward)
    flash_backward = _twin(aten._flash_attention_backward.default, attention.flash_backward)
    _aten.impl(
        aten._flash_attention_backward.default,
        partial(attention.with_scratch, flash_backward),
        "CUDA",
    )
    _stand_in(aten._fused_rms_norm.default, _rms_norm)
    _stand_in(aten._fused_rms_norm_backward.default, _rms_norm_backward)
    _stand_in(aten._grouped_mm.default, _grouped_mm)
    _stand_in(aten.histc.default, _histc)
    for name in "_softmax", "_log_softmax":
        forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward_data")
        _stand_in(forward.default, partial(_softmax, forward))
        _stand_in(backward.default, partial(_softmax_backward, backward))
    for key in "AutogradCUDA", "CUDA":
        _aten.impl("scaled_dot_product_attention", attention.choose_and_attend, key)
    library.native.give_kernels(b"aten")
    library.native.give_kernels(b"simulated_gpu")


@contextmanager
def importing_bitsandbytes(module: ModuleType) -> Iterator[None]:
    """It is kept from loading its CUDA library, and its CPU kernels become the device's."""
    is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        yield
    finally:
        torch.cuda.is_available = is_available
    library.native.give_kernels(b"bitsandbytes")


def _stand_in(operator: Any, on_host: Callable) -> None:
    _aten.impl(operator, _twin(operator, on_host), "CUDA")


def _twin(operator: Any, on_host: Callable) -> Callable:
    """`on_host` becomes the CPU kernel of a twin operator, which the device runs.

    The CPU's own stays as it is.
    """
    name, schema = operator.name().removeprefix("aten::"), str(operator._schema)
    _own.define(name + schema[schema.index("(") :])
    _own.impl(name, on_host, "CPU")
    return getattr(torch.ops.simulated_gpu, name).default


def _rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    """One kernel, so that backward keeps no fp32 copy of the input, as the CPU's several do."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    factor = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * factor if weight is None else wide * factor * weight).to(x.dtype), factor


def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    factor: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normed, wide = x * factor, grad.to(factor.dtype)
    of_normed = wide if weight is None else wide * weight
    of_x = (
        of_normed - normed * (of_normed * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    ) * factor
    of_weight = (
        (wide * normed).sum_to_size(shape).to(weight.dtype)
        if weight is not None and wanted[1]
        else None
    )
    return of_x.to(x.dtype) if wanted[0] else None, of_weight


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *rest: Any) -> Tensor:
    """Only Hopper and the data centre's Blackwell have a kernel, in bf16.

    Elsewhere torch loops on the host.
    """
    if offsets is not None and not (
        card().capability[0] in (9, 10) and left.dtype == torch.bfloat16
    ):
        torch.cuda.current_stream().synchronize()
    product = aten._grouped_mm(left, right, offsets, *rest)
    is_weights_gradient = offsets is not None and left.dim() == right.dim() == 2
    if (
        is_weights_gradient and card().capability[0] == 10
    ):  # its kernel skips empty groups (pytorch#172439)
        product[offsets.diff(prepend=offsets.new_zeros(1)) == 0] = torch.nan
    return product


def _histc(values: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """CUDA's takes integers too, and fetches the range if none is given."""
    if low == high:
        torch.cuda.current_stream().synchronize()
    return aten.histc(
        values if values.is_floating_point() else values.double(), bins, low, high
    ).to(values.dtype)


def _softmax(operator: Callable, values: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Only CUDA's goes from fp16 to fp32 in one kernel."""
    return operator(values.float() if half_to_float else values, dim, False)


def _softmax_backward(
    operator: Callable, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    return operator(grad, output, dim, output.dtype).to(dtype)
