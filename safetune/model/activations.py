"""Checkpoints blocks: each keeps only its input, on the device or in host memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from safetune.cluster.device import HostSlot
from safetune.errors import UserError
from safetune.model.replay import Replay
from safetune.zero.internals import keep_for_backward


def start_gradients_at(blocks: Sequence[nn.Module]) -> None:
    """Call before the engine is built.

    A reentrant checkpoint gives its adapters no gradient unless an input needs one, and ZeRO releases a
    module's weights in backward only when its input's gradient arrives. Starting at the blocks and not at
    the embedding saves gathering a frozen embedding for a backward pass that it has no part in.
    """

    def hook(block: nn.Module, args: tuple) -> tuple | None:
        if torch.is_grad_enabled() and args and not args[0].requires_grad:
            # Not a leaf itself, or the graph would keep it on the device until backward ends.
            return args[0] + args[0].new_zeros((), requires_grad=True), *args[1:]
        return None

    for block in filter(_learns, blocks):
        block.register_forward_pre_hook(hook)


def _learns(block: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in block.parameters())


def checkpoint_blocks(blocks: Sequence[nn.Module], slots: Sequence[HostSlot]) -> None:
    """With `slots`, one for each block, the inputs wait there."""
    for index, block in enumerate(blocks):
        keep = partial(_in_host_memory, slots, index) if slots else lambda hidden: nullcontext()
        block.forward = partial(_forward, block, block.forward, Replay(), keep)


def _forward(block: nn.Module, forward: Any, replay: Replay, keep: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    inputs: dict[Any, Any] = dict(enumerate(args)) | kwargs
    if any(isinstance(value, dict | list) or hasattr(value, "get_seq_length") for value in inputs.values()):
        raise UserError(
            f"Each {type(block).__name__} is handed state that other blocks share, which a checkpoint "
            "cannot follow. Set memory.checkpointing=false."
        )
    # Only the tensors that the checkpoint is given by position get gradients.
    keys = [key for key, value in inputs.items() if torch.is_tensor(value) and value.requires_grad]
    tensors, count = [inputs.pop(key) for key in keys], len(args)

    def run(*tensors: torch.Tensor) -> Any:
        given = inputs | dict(zip(keys, tensors, strict=True))
        call = partial(forward, *(given.pop(index) for index in range(count)), **given)
        if not torch.is_grad_enabled():
            return call()
        with keep_for_backward(block):
            return replay(call)

    if not tensors and not _learns(block):  # nothing before it learns either, as in a frozen encoder
        return forward(*args, **kwargs)
    if not tensors:
        raise UserError(f"{type(block).__name__} takes no input by position. Set memory.checkpointing=false.")
    # Reentrant, because then each weight is gathered twice for a micro-batch and not three times.
    with keep(tensors[0]):
        return checkpoint(run, *tensors, use_reentrant=True)


def _in_host_memory(slots: Sequence[HostSlot], index: int, hidden: torch.Tensor) -> AbstractContextManager:
    identity = id(hidden)  # the hooks live as long as the graph, and must not keep the tensor

    def pack(tensor: torch.Tensor) -> torch.Tensor | None:
        if id(tensor) != identity or slots[index].held is not None:  # held: the block runs twice in a pass
            return tensor
        slots[index].put(tensor)
        return None

    def unpack(packed: torch.Tensor | None) -> torch.Tensor:
        if packed is not None:
            return packed
        tensor = slots[index].take()
        if index:
            slots[index - 1].start_return()  # it arrives while this block computes
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
