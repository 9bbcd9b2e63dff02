"""Attention's results, kept from a block's forward pass so that its recompute runs no attention.

Every kernel returns the output and then its log-sum-exp. Those two are all that its backward needs
besides the queries, keys and values, which the recompute makes again.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetune.cluster.offload import HostSlot
from safetune.cluster.rehearsal import current_rehearsal


class _KeptCall(NamedTuple):
    """One call of a kernel, without its tensors."""

    tensor_count: int
    other_results: Sequence[Any]  # small ones, such as the seed of the kernel's dropout


class KeptAttention:
    """The results of the attention kernels in one call of a block.

    A block in tiles calls a kernel for each tile, and its recompute does so in the same order.
    """

    def __init__(self) -> None:
        self._is_complete = False
        self._calls: deque[_KeptCall] = deque()
        self._tensors: deque[Tensor] = deque()
        self._slot: HostSlot | None = None  # where the tensors are, while they are on the host
        self._stand_ins: list[Tensor] = []

    def once(self, kernel: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Return `kernel()` in the forward pass, and in the recompute what it returned then."""
        if not self._is_complete:
            results = kernel()
            self._keep(results)
            return results
        if not self._calls:  # a second backward pass over the same graph
            return kernel()
        return self._take()

    def complete(self, slot: HostSlot | None) -> None:
        """End the forward pass. With an empty `slot`, start to move the results to the host."""
        self._is_complete = True
        if slot is not None and self._tensors and not slot.held:
            slot.start_put(list(self._tensors))
            self._tensors.clear()
            self._slot = slot

    def _keep(self, results: Sequence[Any]) -> None:
        output, lse, *other_results = results
        tensors = [output.detach(), lse.detach()]
        rehearsal = current_rehearsal()
        if rehearsal is not None and rehearsal.repeats > 1:
            # A plan runs only a few tiles, so this stands for what the others would keep.
            size = (rehearsal.repeats - 1) * (output.nbytes + lse.nbytes)
            tensors.append(output.new_empty(size, dtype=torch.uint8))
        self._tensors.extend(tensors)
        self._calls.append(_KeptCall(len(tensors), other_results))

    def _take(self) -> Sequence[Any]:
        if self._slot is not None:
            self._tensors.extend(self._slot.take())
            self._slot = None
        call = self._calls.popleft()
        output, lse, *stand_ins = (self._tensors.popleft() for _ in range(call.tensor_count))
        # The tiles that they stand for would run before the next call.
        self._stand_ins = stand_ins if self._calls else []
        return output, lse, *call.other_results
