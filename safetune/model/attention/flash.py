"""torch's flash kernel, for packs, sliding windows and tiles of a row.

It is used only once it has matched plain attention on this device. Shapes are those of
`function.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from safetune.cluster.topology import tell
from safetune.compat.torch import flash_backward, flash_forward
from safetune.errors import first_line
from safetune.model.attention.blocks import BlockKernel
from safetune.model.attention.function import Attention, GradientPart, Kernel
from safetune.model.attention.metadata import ROWS_PER_GROUP, Spans

KEYS_AT_ONCE = 8192  # backward makes their gradients once for each query head
CHECK_SCALE = 0.2  # not the default, so that a kernel which ignores it shows
CHECK_KEYS_AT_ONCE = 16  # so that the check's earlier keys come in several parts
TOLERANCE = 0.03  # bf16 rounds to about 0.4%


class _BackwardInputs(NamedTuple):
    """The tensors of the kernel's backward, in its order."""

    grad: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    lse: Tensor

    def narrowed(self, queries: slice, keys: slice) -> "_BackwardInputs":
        return _BackwardInputs(
            self.grad[queries],
            self.query[queries],
            self.key[keys],
            self.value[keys],
            self.output[queries],
            self.lse[:, queries].contiguous(),
        )


@dataclass
class FlashKernel:
    """Causal attention over the rows of `spans`, with no soft cap and no dropout."""

    spans: Spans
    scale: float
    keys_at_once: int = KEYS_AT_ONCE

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and `lse`."""
        spans = self.spans
        states = (query, key, value)
        return flash_forward(states, _row_arguments(spans), spans.causal, spans.window, self.scale)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Iterator[GradientPart]:
        """Yield the gradients for the keys of earlier tiles in parts, and then all the rest.

        Only the first row can have keys before its queries. Without a window all of its queries see
        all of those, so they need no causal mask.
        """
        spans = self.spans
        inputs = _BackwardInputs(grad, query, key, value, output, lse)
        first_row = slice(spans.query_lengths[0])
        earlier_keys = 0
        if not spans.window:
            earlier_keys = spans.key_lengths[0] - spans.query_lengths[0]

        for start in range(0, earlier_keys, self.keys_at_once):
            keys = slice(start, min(start + self.keys_at_once, earlier_keys))
            part = Spans([first_row.stop], [keys.stop - start], None, spans.device, causal=False)
            yield GradientPart(
                first_row, keys, *self._backward(part, inputs.narrowed(first_row, keys))
            )

        if earlier_keys:
            spans = replace(spans, key_lengths=spans.query_lengths)
        own_keys = slice(earlier_keys, None)
        inputs = inputs._replace(key=key[own_keys], value=value[own_keys])
        yield GradientPart(slice(None), own_keys, *self._backward_in_groups(spans, inputs))

    def _backward_in_groups(
        self, spans: Spans, inputs: _BackwardInputs
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take a few rows at a time, so that the kernel's scratch is bounded for any data."""
        if len(spans.query_lengths) <= ROWS_PER_GROUP:
            return self._backward(spans, inputs)
        grad_query = torch.empty_like(inputs.query)
        grad_key = torch.empty_like(inputs.key)
        grad_value = torch.empty_like(inputs.value)
        queries = keys = slice(0, 0)
        for group in spans.groups:
            queries = slice(queries.stop, queries.stop + sum(group.query_lengths))
            keys = slice(keys.stop, keys.stop + sum(group.key_lengths))
            grad_query[queries], grad_key[keys], grad_value[keys] = self._backward(
                group, inputs.narrowed(queries, keys)
            )
        return grad_query, grad_key, grad_value

    def _backward(self, spans: Spans, inputs: _BackwardInputs) -> tuple[Tensor, Tensor, Tensor]:
        return flash_backward(inputs, _row_arguments(spans), spans.causal, spans.window, self.scale)


def _row_arguments(spans: Spans) -> tuple[Tensor, Tensor, int, int]:
    cu_seqlens_q, cu_seqlens_k = spans.cu_seqlens
    return cu_seqlens_q, cu_seqlens_k, max(spans.query_lengths), max(spans.key_lengths)


@cache
def flash_works(
    heads: int, key_heads: int, width: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """Return whether the kernel matches plain attention for these heads. If not, say why."""
    query_lengths = [9, 1, 17]
    cases = [
        Spans(query_lengths, [9, 1, 17], None, device),  # a pack
        Spans(query_lengths, [30, 1, 17], None, device),  # a tile that continues a row
        Spans(query_lengths, [14, 1, 17], 6, device),  # the same, in a sliding window
    ]
    try:
        error = max(_worst_error(spans, heads, key_heads, width, dtype) for spans in cases)
    except (RuntimeError, TypeError, ValueError) as failure:
        _tell_unused(f"fails on this device ({first_line(failure)})")
        return False
    if error >= TOLERANCE:
        _tell_unused(f"is {error:.0%} off on this device")
        return False
    return True


def _tell_unused(cause: str) -> None:
    tell(
        f"The flash kernel {cause}, so packs, windows and long rows attend in plain torch. "
        "That costs time."
    )


@torch.enable_grad()
def _worst_error(spans: Spans, heads: int, key_heads: int, width: int, dtype: torch.dtype) -> float:
    """Return the worst relative error in the output and the four gradients. NaN counts as 1."""
    generator = torch.Generator().manual_seed(0)  # the run's dropout must not depend on this check

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(spans.device, dtype)

    query = random(sum(spans.query_lengths), heads, width)
    key = random(sum(spans.key_lengths), key_heads, width)
    value = random(*key.shape)
    sinks = random(heads)
    grad = random(*query.shape)

    def results(kernel: Kernel, dtype: torch.dtype) -> list[Tensor]:
        leaves = [leaf.detach().to(dtype).requires_grad_() for leaf in (query, key, value, sinks)]
        output = Attention.apply(kernel, *leaves, None)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(dtype))]

    actual = results(FlashKernel(spans, CHECK_SCALE, CHECK_KEYS_AT_ONCE), dtype)
    expected = results(BlockKernel(spans, CHECK_SCALE), torch.float32)
    pairs = zip(actual, expected, strict=True)
    errors = [(ours - plain).norm() / plain.norm() for ours, plain in pairs]
    return float(torch.stack(errors).max().nan_to_num(1.0))
