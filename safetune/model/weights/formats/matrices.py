"""A layout for formats that store each matrix as a few tensors, such as its codes and its scales.

The bytes in memory are the checkpoint's own tensors end to end, so nothing is repacked. A stack of
experts is its matrices end to end, each with all its own scales.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from safetune.model.weights.formats.protocol import (
    ALL_EXPERTS,
    Experts,
    QuantizedTensor,
    QuantLayout,
    expert_spans,
)
from safetune.model.weights.stored import Stored, as_bytes, by_rows, concatenated, zeros

OUTPUT_STEP = 8  # no format packs more outputs than this into one word
ALIGNMENT = 4  # bytes: the size of the widest dtype of a part

# A matrix's tensors by their suffixes. Each has the dimensions [experts, fused] before its own.
Parts = Mapping[str, torch.Tensor]


class Part(NamedTuple):
    """One of the tensors that a checkpoint has for a matrix."""

    suffix: str  # of its key, after the layer's path
    dtype: torch.dtype
    shape: tuple[int, ...]
    output_dim: int | None = None  # the dimension that runs along the layer's outputs, if any
    outputs_per_index: int = 1  # more than 1 where outputs are packed into words

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def indices_of(self, outputs: slice) -> slice:
        """Return the range of `output_dim` that holds these outputs."""
        start = outputs.start // self.outputs_per_index
        return slice(start, math.ceil(outputs.stop / self.outputs_per_index))

    def narrow(self, tensor: torch.Tensor, outputs: slice) -> torch.Tensor:
        """Return the view of a [..., *shape] tensor that holds these outputs."""
        if self.output_dim is None:
            return tensor
        indices = self.indices_of(outputs)
        dim_from_the_end = self.output_dim - len(self.shape)
        return tensor.narrow(dim_from_the_end, indices.start, indices.stop - indices.start)

    def read(self, stored: Stored, outputs: slice) -> torch.Tensor:
        """Read what holds these outputs from the checkpoint's tensor."""
        if self.output_dim == 0:
            return stored.rows(self.indices_of(outputs)).view(-1, *self.shape[1:])
        return self.narrow(stored.whole().view(self.shape), outputs)


@dataclass(frozen=True, kw_only=True)
class MatrixLayout(QuantLayout):
    """One matrix, or a stack of equal ones. A subclass lists the parts, and expands them."""

    out_features: int
    in_features: int
    expert_count: int | None = None  # None for a linear layer
    fused: int = 1  # the matrices of one expert: two where gate and up are one stack

    @abstractmethod
    def parts(self) -> list[Part]:
        """Return the tensors of one matrix."""

    @abstractmethod
    def expand(self, parts: Parts, output_count: int) -> torch.Tensor:
        """Return the values as [experts, fused × output_count, in], in `dtype`.

        The parts hold only so many outputs, which may be fewer than `out_features`.
        """

    @cached_property
    def parts_in_order(self) -> list[Part]:
        """The parts as they lie in the bytes: the widest dtype first, so that each is aligned."""
        return sorted(self.parts(), key=lambda part: -part.dtype.itemsize)

    @cached_property
    def matrix_bytes(self) -> int:
        """The bytes of one matrix, with the padding that aligns the next."""
        used = sum(part.nbytes for part in self.parts_in_order)
        return math.ceil(used / ALIGNMENT) * ALIGNMENT

    @property
    def nbytes(self) -> int:
        return (self.expert_count or 1) * self.fused * self.matrix_bytes

    def dequantize(self, data: torch.Tensor, experts: Experts = ALL_EXPERTS) -> torch.Tensor:
        matrices = data.view(-1, self.fused, self.matrix_bytes)[experts]
        parts = {}
        start = 0
        for part in self.parts_in_order:
            part_bytes = matrices[..., start : start + part.nbytes]
            parts[part.suffix] = part_bytes.view(part.dtype).unflatten(-1, part.shape)
            start += part.nbytes
        dense = self.expand(parts, self.out_features)
        if self.expert_count is None:
            return dense[0]
        return dense

    def of_experts(self, experts: Sequence[int]) -> tuple[QuantLayout, list[range]]:
        spans = expert_spans(range(self.nbytes), self.expert_count or 1, experts)
        return replace(self, expert_count=len(experts)), spans


@dataclass(frozen=True)
class MatrixTensor(QuantizedTensor):
    """A matrix or a stack of experts in a `MatrixLayout`."""

    layout: MatrixLayout
    pieces: Sequence[Stored]  # of bytes, in the layout's order

    def layout_bytes(self) -> Stored:
        return concatenated(self.pieces, (self.layout.nbytes,))

    def dense_for_merge(self, dtype: torch.dtype) -> torch.Tensor:
        data = self.layout_bytes().whole().clone()  # a file's own pages may not be aligned
        return replace(self.layout, dtype=dtype).dequantize(data).contiguous()

    @classmethod
    def stack(cls, parts: Sequence[QuantizedTensor], shape: tuple[int, ...]) -> Stored:
        first = parts[0]
        assert isinstance(first, MatrixTensor)
        layout = replace(first.layout, expert_count=shape[0], fused=len(parts) // shape[0])
        pieces = [part.layout_bytes() for part in parts]
        return MatrixTensor(shape, concatenated(parts, shape).read, layout, pieces)


def join_matrix(layout: MatrixLayout, tensors: Mapping[str, Stored]) -> MatrixTensor:
    """Return one matrix, from a layer's tensors by their suffixes."""
    shape = (layout.out_features, layout.in_features)

    def dense_rows(rows: slice) -> torch.Tensor:
        outputs = slice(rows.start, min(rows.stop, layout.out_features))
        parts = {}
        for part in layout.parts_in_order:
            parts[part.suffix] = part.read(tensors[part.suffix], outputs)[None, None]
        return layout.expand(parts, outputs.stop - outputs.start)

    pieces = [as_bytes(tensors[part.suffix], part.dtype) for part in layout.parts_in_order]
    padding = layout.matrix_bytes - sum(piece.numel for piece in pieces)
    if padding:
        pieces.append(zeros((padding,), torch.uint8))
    return MatrixTensor(shape, by_rows(shape, dense_rows, OUTPUT_STEP).read, layout, pieces)


def zero_matrix(layout: MatrixLayout) -> MatrixTensor:
    """Return a matrix whose parts are all zeros, for a plan."""
    tensors = {part.suffix: zeros(part.shape, part.dtype) for part in layout.parts()}
    return join_matrix(layout, tensors)
