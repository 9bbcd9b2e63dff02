"""Reads a frozen matrix that is too large to gather, a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.offload import Wait, finish_all
from safetune.cluster.rehearsal import overlapping, report_gather
from safetune.compat.deepspeed import full_shape, is_gathered, shard_group
from safetune.zero.sources import shard_source


@dataclass(frozen=True)
class PendingPiece:
    """Rows that are on their way. They may be read once the `waits` are finished."""

    rows: torch.Tensor
    waits: list[Wait]


def pieces(
    weight: nn.Parameter, count: int, device: torch.device
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield a sharded matrix in at most `count` pieces: each one's first row, and [rows, width].

    The next piece is on its way while the caller uses this one. Every rank must take all pieces,
    and should keep none. A weight that is gathered already comes as one piece.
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
    pending = [_start_piece(weight, spans[0], device)]
    for index, span in enumerate(spans):
        if index + 1 < len(spans):
            pending.append(_start_piece(weight, spans[index + 1], device))
        piece = pending.pop(0)
        finish_all(piece.waits)
        yield span.start, piece.rows
        del piece  # before the next is allocated, so that only two exist at once


def _start_piece(weight: nn.Parameter, span: range, device: torch.device) -> PendingPiece:
    """Start to fetch these rows. Each rank that holds a part of them broadcasts that part."""
    source = shard_source(weight, device)
    group = shard_group(weight)
    width = full_shape(weight)[1]
    rows = torch.empty(len(span), width, dtype=weight.dtype, device=device)
    flat = rows.view(-1)
    report_gather([flat], group.size())

    # Positions count elements of the flattened matrix, which is what the ranks share out.
    start = span.start * width
    stop = span.stop * width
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
            with overlapping(waits):
                work = dist.broadcast(as_bytes, group=group, group_src=owner, async_op=True)
            waits.append(work.wait)
    return PendingPiece(rows, waits)
