"""Reads a frozen matrix that is too large to gather, a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.offload import Wait, beside_compute, finish_all
from safetune.cluster.rehearsal import report_gather
from safetune.compat.deepspeed import full_shape, is_gathered, shard_group
from safetune.zero.sources import shard_source


@dataclass(frozen=True)
class PendingPiece:
    """Rows that are on their way. They may be read once the `waits` are finished."""

    rows: torch.Tensor
    waits: list[Wait]


def pieces(
    weight: nn.Parameter, count: int, device: torch.device, stream: torch.Stream | None
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield a sharded matrix in at most `count` pieces: each one's first row, and [rows, width].

    The next piece is on its way while the caller uses this one. Every rank must take all pieces,
    and should keep none. A weight that is gathered already comes as one piece. Shards on the host
    are copied on `stream`.
    """
    if is_gathered(weight):
        yield 0, weight.detach()
        return
    total_rows = full_shape(weight)[0]
    piece_rows = math.ceil(total_rows / count)
    spans = [
        range(first, min(first + piece_rows, total_rows))
        for first in range(0, total_rows, piece_rows)
    ]
    pending = [_start_piece(weight, spans[0], device, stream)]
    for index, span in enumerate(spans):
        if index + 1 < len(spans):
            pending.append(_start_piece(weight, spans[index + 1], device, stream))
        piece = pending.pop(0)
        finish_all(piece.waits)
        yield span.start, piece.rows
        del piece  # before the next is allocated, so that only two exist at once


def _start_piece(
    weight: nn.Parameter, span: range, device: torch.device, stream: torch.Stream | None
) -> PendingPiece:
    """Start to fetch these rows, beside compute."""
    width = full_shape(weight)[1]
    rows = torch.empty(len(span), width, dtype=weight.dtype, device=device)
    with beside_compute(stream) as waits:
        waits.extend(_start_to_fill(rows.view(-1), weight, start=span.start * width))
    return PendingPiece(rows, waits)


def _start_to_fill(flat: torch.Tensor, weight: nn.Parameter, start: int) -> list[Wait]:
    """Have each rank broadcast its part of the flattened weight's elements from `start` on."""
    source = shard_source(weight, flat.device)
    group = shard_group(weight)
    report_gather([flat], group.size())

    stop = start + len(flat)
    first_owner = start // source.numel
    last_owner = (stop - 1) // source.numel
    waits: list[Wait] = []
    for owner in range(first_owner, last_owner + 1):
        shard_start = owner * source.numel
        part_start = max(start, shard_start)
        part_stop = min(stop, shard_start + source.numel)
        part = flat[part_start - start : part_stop - start]
        if owner == group.rank():
            source.read_into(part, start=part_start - shard_start)
        if group.size() > 1:
            as_bytes = part.view(torch.uint8)
            work = dist.broadcast(as_bytes, group=group, group_src=owner, async_op=True)
            waits.append(work.wait)
    return waits
