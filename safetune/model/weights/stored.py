"""`Stored`, a tensor that is read a slice at a time, and ways to build one from others.

A rank reads only its own slice of each weight, so no weight has to be whole in memory.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, chain

import torch

from safetune.zero.extents import BYTES, Extent

ELEMENTS_PER_READ = 2**22


@dataclass(frozen=True)
class Stored:
    """A tensor that is not in memory.

    `read(start, stop)` returns that range of the flattened tensor, as [stop - start]. If files hold
    the very bytes that it returns, `extents` says where, in order. Else it is empty.
    """

    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]
    extents: tuple[Extent, ...] = field(default=(), kw_only=True, repr=False, compare=False)
    # If it was made by `concatenated`: the tensors that it is, end to end.
    parts: Sequence["Stored"] = field(default=(), kw_only=True, repr=False, compare=False)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def row_size(self) -> int:
        """The number of elements for each index of the first dimension."""
        return math.prod(self.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.read(0, min(self.numel, 1)).dtype

    def whole(self) -> torch.Tensor:
        """Read the whole tensor, in its own shape."""
        return self.read(0, self.numel).view(self.shape)

    def whole_as(self, dtype: torch.dtype) -> torch.Tensor:
        """Read the whole tensor as `dtype`, without holding a whole copy in any other type."""
        flat = torch.empty(self.numel, dtype=dtype)
        self.copy_to(flat)
        return flat.view(self.shape)

    def rows(self, span: slice) -> torch.Tensor:
        """Read a range of the first dimension, as [rows, *shape[1:]]."""
        flat = self.read(span.start * self.row_size, span.stop * self.row_size)
        return flat.view(-1, *self.shape[1:])

    def select_rows(self, indices: Iterable[int]) -> torch.Tensor:
        """Read some rows of a matrix, such as an embedding, as [rows, width] in fp32."""
        return torch.cat([self.rows(slice(index, index + 1)).float() for index in indices])

    def copy_to(self, target: torch.Tensor, start: int = 0) -> None:
        """Fill the flat tensor `target` with the elements from `start` on, a piece at a time."""
        for span in self.spans(target.numel()):
            target[span].copy_(self.read(start + span.start, start + span.stop))

    def spans(self, count: int) -> list[slice]:
        """Cut so many elements into the pieces in which to read them."""
        # Reading part of an expert may take as long as reading the whole expert.
        piece_size = max(ELEMENTS_PER_READ, self.row_size)
        starts = range(0, count, piece_size)
        return [slice(start, min(start + piece_size, count)) for start in starts]


def in_memory(tensor: torch.Tensor) -> Stored:
    """Present a tensor that is already in memory as a `Stored`."""
    return Stored(tuple(tensor.shape), lambda start, stop: tensor.reshape(-1)[start:stop])


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Stored:
    """Return a tensor of zeros, of which only the part that is read is ever allocated."""
    return Stored(shape, lambda start, stop: torch.zeros(stop - start, dtype=dtype))


def concatenated(parts: Sequence[Stored], shape: tuple[int, ...]) -> Stored:
    """Lay the flattened `parts` end to end, and present them as one tensor of `shape`."""
    offsets = [0, *accumulate(part.numel for part in parts)]

    def read(start: int, stop: int) -> torch.Tensor:
        pieces = []
        for index in range(bisect_right(offsets, start) - 1, bisect_left(offsets, stop)):
            start_in_part = max(start - offsets[index], 0)
            stop_in_part = min(stop - offsets[index], parts[index].numel)
            pieces.append(parts[index].read(start_in_part, stop_in_part))
        if len(pieces) == 1:
            return pieces[0]
        return torch.cat(pieces)

    return Stored(shape, read, extents=_joined_extents(parts), parts=parts)


def _joined_extents(parts: Sequence[Stored]) -> tuple[Extent, ...]:
    """Return the extents of all parts, if each has some and all are of one dtype."""
    extents = tuple(chain.from_iterable(part.extents for part in parts))
    is_of_one_dtype = len({extent.dtype for extent in extents}) == 1
    if is_of_one_dtype and all(part.extents for part in parts):
        return extents
    return ()


def by_rows(
    shape: tuple[int, ...], compute_rows: Callable[[slice], torch.Tensor], step: int = 1
) -> Stored:
    """Return a tensor that is computed when it is read, along its first dimension.

    `compute_rows` is given a range of rows that starts and stops at multiples of `step`, and
    returns [rows, *shape[1:]].
    """
    step_size = step * math.prod(shape[1:])

    def read(start: int, stop: int) -> torch.Tensor:
        rows = slice(start // step_size * step, math.ceil(stop / step_size) * step)
        skipped = start % step_size
        return compute_rows(rows).reshape(-1)[skipped : skipped + stop - start]

    return Stored(shape, read)


def as_bytes(stored: Stored, dtype: torch.dtype) -> Stored:
    """Present a tensor whose elements are of `dtype` as its raw bytes, [bytes] in uint8."""
    width = dtype.itemsize

    def read(start: int, stop: int) -> torch.Tensor:
        elements = stored.read(start // width, math.ceil(stop / width))
        skipped = start % width
        return elements.view(torch.uint8)[skipped : skipped + stop - start]

    extents = tuple(replace(extent, dtype=BYTES) for extent in stored.extents)
    return Stored((stored.numel * width,), read, extents=extents)


def transposed_stack(stack: Stored) -> Stored:
    """Present [experts, a, b] as [experts, b, a], reading only the experts that are asked for."""
    count, rows, columns = stack.shape
    return by_rows((count, columns, rows), lambda experts: stack.rows(experts).mT)


def with_mean_rows(embedding: Stored, rows: int) -> Stored:
    """Grow an embedding to `rows` rows. Each new row is the mean of the old ones."""
    width = embedding.row_size
    old_size = embedding.numel

    @cache
    def mean_row() -> torch.Tensor:
        piece_size = max(ELEMENTS_PER_READ // width, 1) * width
        sums = []
        for start in range(0, old_size, piece_size):
            stop = min(start + piece_size, old_size)
            sums.append(embedding.read(start, stop).float().view(-1, width).sum(0))
        return torch.stack(sums).sum(0) / embedding.shape[0]

    def read(start: int, stop: int) -> torch.Tensor:
        if stop <= old_size:
            return embedding.read(start, stop)
        pieces = []
        if start < old_size:
            pieces.append(embedding.read(start, old_size).float())
        pieces.append(mean_row()[torch.arange(max(start, old_size), stop) % width])
        return torch.cat(pieces)

    return Stored((rows, *embedding.shape[1:]), read)
