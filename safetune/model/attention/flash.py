"""torch's flash kernel, for packs, windows and tiles of a row. It is used once it has matched plain attention here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from safetune.cluster.topology import tell
from safetune.compat.torch import flash_backward, flash_forward
from safetune.errors import first_line
from safetune.model.attention.blocks import BlockKernel, Gradients
from safetune.model.attention.function import Attention, Kernel
from safetune.model.attention.metadata import ROWS_A_GROUP, Spans

KEYS_AT_ONCE = 8192  # backward makes their gradients once for each query head
SCALE = 0.2  # not the default, so that a kernel which ignores it shows
TOLERANCE = 0.03  # bf16 rounds to about 0.4%


@dataclass
class FlashKernel:
    spans: Spans
    scale: float
    keys_at_once: int = KEYS_AT_ONCE

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return forward(self.spans, self.scale, query, key, value)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Iterator[Gradients]:
        """Only the first row can have keys before its queries. All of its queries see those, unless in a window."""
        spans, rows = self.spans, slice(self.spans.queries[0])
        earlier = 0 if spans.window else spans.keys[0] - spans.queries[0]
        for columns in key_ranges(earlier, self.keys_at_once):
            part = Spans(
                spans.queries[:1], [columns.stop - columns.start], None, spans.device, causal=False
            )
            states = (
                grad[rows],
                query[rows],
                key[columns],
                value[columns],
                output[rows],
                lse[:, rows].contiguous(),
            )
            yield rows, columns, *backward(part, self.scale, *states)
        own = replace(spans, keys=spans.queries) if earlier else spans
        states = grad, query, key[earlier:], value[earlier:], output, lse
        yield slice(None), slice(earlier, None), *_backward_in_groups(own, self.scale, *states)


def _backward_in_groups(
    spans: Spans,
    scale: float,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """A few rows at a time, so that the kernel's scratch has a bound that does not depend on the data."""
    if len(spans.queries) <= ROWS_A_GROUP:
        return backward(spans, scale, grad, query, key, value, output, lse)
    of_query, of_key, of_value = (torch.empty_like(states) for states in (query, key, value))
    rows = columns = slice(0, 0)
    for group in spans.in_groups:
        rows = slice(rows.stop, rows.stop + sum(group.queries))
        columns = slice(columns.stop, columns.stop + sum(group.keys))
        states = (
            grad[rows],
            query[rows],
            key[columns],
            value[columns],
            output[rows],
            lse[:, rows].contiguous(),
        )
        of_query[rows], of_key[columns], of_value[columns] = backward(group, scale, *states)
    return of_query, of_key, of_value


def key_ranges(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def forward(spans: Spans, scale: float, *states: Tensor) -> tuple[Tensor, Tensor]:
    return flash_forward(
        states,
        (*spans.offsets, max(spans.queries), max(spans.keys)),
        spans.causal,
        spans.window,
        scale,
    )


def backward(spans: Spans, scale: float, *states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return flash_backward(
        states,
        (*spans.offsets, max(spans.queries), max(spans.keys)),
        spans.causal,
        spans.window,
        scale,
    )


@cache
def flash_works(
    heads: int, key_heads: int, width: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """False, after one line that says why, if the kernel fails or differs."""
    try:
        cases = (
            Spans([9, 1, 17], [keys, 1, 17], window, device)
            for keys, window in [(9, None), (30, None), (14, 6)]
        )
        if (
            error := max(_error(spans, heads, key_heads, width, dtype) for spans in cases)
        ) < TOLERANCE:
            return True
        cause = f"is {error:.0%} off on this device"
    except (RuntimeError, TypeError, ValueError) as failure:
        cause = f"fails on this device ({first_line(failure)})"
    tell(
        f"The flash kernel {cause}, so packs, windows and long rows attend in plain torch. That costs time."
    )
    return False


@torch.enable_grad()
def _error(spans: Spans, heads: int, key_heads: int, width: int, dtype: torch.dtype) -> float:
    """The worst relative error in the output and the four gradients."""
    draw = torch.Generator().manual_seed(
        0
    )  # of its own, since dropout must not depend on this proof
    of_queries, of_keys = (sum(spans.queries), heads, width), (sum(spans.keys), key_heads, width)
    shapes = of_queries, of_keys, of_keys, (heads,), of_queries
    *inputs, grad = (torch.randn(shape, generator=draw).to(spans.device, dtype) for shape in shapes)

    def results(kernel: Kernel, dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = Attention.apply(kernel, *leaves, None)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(dtype))]

    found, expected = (
        results(FlashKernel(spans, SCALE, 16), dtype),
        results(BlockKernel(spans, SCALE), torch.float32),
    )
    errors = [
        (ours - plain).norm() / plain.norm() for ours, plain in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max().nan_to_num(1.0))
