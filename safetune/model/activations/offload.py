"""Keeps a checkpointed block's input in host memory, from its forward pass until its backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from safetune.cluster.offload import HostSlot


@dataclass(frozen=True)
class InputOffload:
    """Where one block's input waits. With no slot, it stays on the device."""

    slot: HostSlot | None = None
    previous_slot: HostSlot | None = None  # of the block before, whose backward comes next
    # The same two for the attention's results, under `memory.keep_attention`.
    attention_slot: HostSlot | None = None
    previous_attention_slot: HostSlot | None = None

    @contextmanager
    def saving(self, hidden: Tensor) -> Iterator[None]:
        """Wrap the call that saves `hidden` for backward. The copy overlaps that call's compute."""
        slot = self.slot
        has_backward = torch.is_grad_enabled() and hidden.requires_grad
        # A slot that is full belongs to a block that runs twice in one pass.
        if slot is None or not has_backward or slot.held:
            yield
            return
        # The hooks live as long as the graph, so they must not refer to the tensor itself.
        ids_to_offload = {id(hidden)}

        def pack(tensor: Tensor) -> Tensor | None:
            if id(tensor) not in ids_to_offload:
                return tensor
            ids_to_offload.clear()
            return None

        def unpack(packed: Tensor | None) -> Tensor:
            if packed is not None:
                return packed
            (tensor,) = slot.take()
            for previous_slot in (self.previous_slot, self.previous_attention_slot):
                if previous_slot is not None:
                    previous_slot.start_return()  # it arrives while this block computes
            return tensor

        with slot.putting(hidden), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


def input_offloads(
    blocks: Sequence[nn.Module], new_host_slots: Callable[[int], Sequence[HostSlot]]
) -> dict[nn.Module, InputOffload]:
    """Give each of these blocks, which run in this order, slots of its own.

    A slot takes no memory until something is put there.
    """
    slots = iter(new_host_slots(2 * len(blocks)))
    offloads = {}
    previous = InputOffload()
    for block in blocks:
        slot = next(slots)
        attention_slot = None
        if block is not blocks[-1]:  # no later block would hide the copy of the last one's results
            attention_slot = next(slots)
        offloads[block] = InputOffload(slot, previous.slot, attention_slot, previous.attention_slot)
        previous = offloads[block]
    return offloads
