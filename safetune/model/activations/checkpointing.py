"""Checkpoints blocks: each keeps only its input, on the device or in host memory."""

import copy
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from safetune.cluster.offload import HostSlot
from safetune.compat.torch import pytree
from safetune.errors import UserError
from safetune.model.activations.constant_outputs import ConstantOutputs
from safetune.model.activations.long_rows import in_token_tiles
from safetune.model.activations.recompute import Recompute
from safetune.model.activations.row_tiles import in_row_tiles
from safetune.model.activations.tiling import Tiling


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


def checkpoint_blocks(
    blocks: Sequence[nn.Module],
    slots: Sequence[HostSlot],
    skip: bool,
    row_tile: int | None,
    token_tile: int | None,
) -> None:
    """With `slots`, one for each block, the inputs wait there."""
    for index, block in enumerate(blocks):
        keep = partial(_in_host_memory, slots, index) if slots else lambda hidden: nullcontext()
        if token_tile:
            sizes = token_tile, row_tile or sys.maxsize
            block.forward = partial(
                in_token_tiles, Tiling(block, Recompute(skip)), block.forward, keep, *sizes
            )
        elif row_tile:
            block.forward = partial(
                in_row_tiles, Tiling(block, Recompute(skip)), block.forward, keep, row_tile
            )
        else:
            block.forward = partial(_forward, block, block.forward, Recompute(skip), keep, set())


def _forward(
    block: nn.Module,
    forward: Callable,
    recompute: Recompute,
    keep: Callable,
    known_constant: set[tuple[int, int]],
    *args: Any,
    **kwargs: Any,
) -> object:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    inputs: dict = dict(enumerate(args)) | kwargs
    if any(hasattr(value, "get_seq_length") for value in inputs.values()):
        raise UserError(
            f"Each {type(block).__name__} is given a cache, which a checkpoint cannot recompute."
        )
    # Blocks hand on state, such as the keys that later ones reuse, by writing into a mapping or list that they share.
    shared = {
        key: value for key, value in inputs.items() if isinstance(value, MutableMapping | list)
    }
    leaves, layout = pytree.tree_flatten(
        inputs | {key: _entries(state) for key, state in shared.items()}
    )
    # A checkpoint follows only the tensors that it is given by position, and that it returns in a flat tuple.
    places = [at for at, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.requires_grad]
    tensors, count, empties = (
        [leaves[at] for at in places],
        len(args),
        {key: _empty(s) for key, s in shared.items()},
    )
    for at in places:
        leaves[at] = None
    returned: list[pytree.TreeSpec] = []
    constants = ConstantOutputs(known_constant)

    def run(*tensors: torch.Tensor) -> tuple:
        placed = dict(zip(places, tensors, strict=True))
        given = pytree.tree_unflatten(
            [placed.get(at, leaf) for at, leaf in enumerate(leaves)], layout
        )
        before = {key: given[key] for key in empties}
        own = {key: _written(copy.copy(empty), before[key]) for key, empty in empties.items()}
        given |= own
        by_position = [given.pop(index) for index in range(count)]
        output = forward(*by_position, **given)
        changes = {key: _changes(before[key], state) for key, state in own.items()}
        flat, output_layout = pytree.tree_flatten((output, changes))
        returned[:] = [output_layout]
        return constants.take_out(flat, leaves)

    def run_or_recompute(*tensors: torch.Tensor) -> tuple:
        if not torch.is_grad_enabled():
            return run(*tensors)
        return recompute(partial(run, *tensors))

    if not tensors and not _learns(
        block
    ):  # nothing before it learns either, as in a frozen encoder
        return forward(*args, **kwargs)
    if not tensors:
        raise UserError(
            f"{type(block).__name__} takes no input by position. Set memory.checkpointing=false."
        )
    # Reentrant, because then each weight is gathered twice for a micro-batch and not three times.
    with keep(tensors[0]):
        flat = checkpoint(run_or_recompute, *tensors, use_reentrant=True)
    output, changes = pytree.tree_unflatten(constants.put_back(flat), returned[0])
    for key, state in shared.items():
        _written(state, changes[key])
    return output


def _entries(state: MutableMapping | list) -> dict:
    return dict(enumerate(state) if isinstance(state, list) else state)


def _empty(state: MutableMapping | list) -> MutableMapping | list:
    empty = copy.copy(state)
    empty.clear()
    return empty


def _changes(before: dict, state: MutableMapping | list) -> dict:
    return {
        key: value
        for key, value in _entries(state).items()
        if key not in before or before[key] is not value
    }


def _written(state: MutableMapping | list, entries: dict) -> MutableMapping | list:
    for key, value in entries.items():
        if isinstance(state, list):
            state[key : key + 1] = [value]
        else:
            state[key] = value
    return state


@contextmanager
def _in_host_memory(slots: Sequence[HostSlot], index: int, hidden: torch.Tensor) -> Iterator[None]:
    """Around a block's forward pass, during which its input is copied to the host. Backward fetches it from there."""
    slot = slots[index]
    has_backward = torch.is_grad_enabled() and hidden.requires_grad
    if not has_backward or slot.held is not None:  # held: the block runs twice in a pass
        yield
        return
    unsaved = {id(hidden)}  # the hooks live as long as the graph, and must not keep the tensor

    def pack(tensor: torch.Tensor) -> torch.Tensor | None:
        if id(tensor) not in unsaved:
            return tensor
        unsaved.clear()
        return None

    def unpack(packed: torch.Tensor | None) -> torch.Tensor:
        if packed is not None:
            return packed
        tensor = slot.take()
        if index:
            slots[index - 1].start_return()  # it arrives while this block computes
        return tensor

    with slot.putting(hidden), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
