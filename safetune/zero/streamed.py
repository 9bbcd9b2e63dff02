"""Weights on disk that are never gathered: the device gets only the bytes that a product reads.

While its block runs, such a weight lies whole in the reader's buffers on the host. Each rank reads
all of it, so that ranks need not agree on what they fetch.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from safetune.cluster.rehearsal import current_rehearsal, report_gather
from safetune.compat.deepspeed import full_nbytes, is_gathered
from safetune.zero.disk_reader import DiskReader
from safetune.zero.extents import Extent
from safetune.zero.sources import DiskShard


def stream(weight: nn.Parameter, extents: Sequence[Extent], reader: DiskReader) -> None:
    """Have a weight that is left on disk fetched in parts. `extents` are the whole of it."""
    nbytes = full_nbytes(weight)
    chunks = [replace(chunk, is_kept=True) for chunk in reader.chunks_of(extents, 0, nbytes)]
    weight.streamed_bytes = DiskShard(nbytes, chunks, reader)


def streamed_bytes(weight: nn.Parameter) -> DiskShard | None:
    """Return the source of all of a weight's bytes, if it is streamed and not whole just now."""
    source = getattr(weight, "streamed_bytes", None)
    if source is None or is_gathered(weight):
        return None
    return source


def fetch(source: DiskShard, spans: Sequence[range], device: torch.device) -> torch.Tensor:
    """Return these ranges of a streamed weight's bytes, end to end, as [bytes] on the device."""
    data = torch.empty(sum(map(len, spans)), dtype=torch.uint8, device=device)
    report_gather([data], group_size=1)
    if current_rehearsal() is not None:  # it has counted the read from disk with its block
        return data
    parts = data.split([len(span) for span in spans])
    for span, part in zip(spans, parts, strict=True):
        source.read_into(part, span.start)
    return data
