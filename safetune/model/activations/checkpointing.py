"""Activation checkpointing: a block keeps only its input, and is run again in backward."""

import copy
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from safetune.compat.torch import pytree
from safetune.errors import UserError
from safetune.model.activations.constant_outputs import ConstantOutputs, OutputPlace
from safetune.model.activations.offload import InputOffload
from safetune.model.activations.recompute import Recompute
from safetune.model.context import current_context

# Blocks hand on state, such as keys that later blocks reuse, by writing into one of these.
SharedState = MutableMapping | list
# A call's arguments in one mapping: the positional ones by number, and the others by name.
Arguments = dict[int | str, Any]


def has_trained_weights(block: nn.Module) -> bool:
    """Return whether any parameter of the block learns."""
    return any(parameter.requires_grad for parameter in block.parameters())


def has_kv_cache(arguments: Iterable[object]) -> bool:
    """Return whether one of a block's arguments is generation's cache of keys and values."""
    return any(hasattr(argument, "get_seq_length") for argument in arguments)


def require_input_gradient(block: nn.Module, args: tuple) -> tuple | None:
    """A forward pre-hook that makes a block's hidden states need a gradient.

    A reentrant checkpoint gives its adapters no gradient unless an input needs one, and a block's
    weights are released in backward only when its input's gradient arrives. Starting here and not
    at the embedding saves gathering a frozen embedding for a backward in which it has no part.
    """
    if not torch.is_grad_enabled() or not args or args[0].requires_grad:
        return None
    # The result is not a leaf, which the graph would keep on the device until backward ends.
    hidden = args[0] + args[0].new_zeros((), requires_grad=True)
    return hidden, *args[1:]


@dataclass
class CheckpointedForward:
    """A block's forward under a reentrant checkpoint. It takes and returns what the block does.

    With a reentrant one each weight is gathered twice for a micro-batch, and not three times.
    """

    block: nn.Module
    forward: Callable
    recompute: Recompute
    offload: InputOffload
    known_constant: set[OutputPlace] = field(default_factory=set)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        name = type(self.block).__name__
        arguments: Arguments = dict(enumerate(args))
        arguments.update(kwargs)
        if has_kv_cache(arguments.values()):
            raise UserError(f"Each {name} is given a cache, which a checkpoint cannot recompute.")

        call = _FlatCall(self.forward, ConstantOutputs(self.known_constant))
        tensors = call.flatten_inputs(arguments)
        if not tensors and not has_trained_weights(self.block):
            # Nothing before this block learns either, as in a frozen encoder.
            return self.forward(*args, **kwargs)
        if not tensors:
            raise UserError(f"{name} takes no input by position. Set memory.checkpointing=false.")
        context = current_context().for_recompute()

        def run_or_recompute(*inputs: Tensor) -> tuple:
            if not torch.is_grad_enabled():  # the checkpoint's forward pass
                return call.run(*inputs)
            with context.active():
                return self.recompute.run(call.run, *inputs)

        with self.offload.saving(tensors[0]):
            flat_outputs = checkpoint(run_or_recompute, *tensors, use_reentrant=True)
        return call.unflatten_outputs(flat_outputs, arguments)


class _FlatCall:
    """One call of a block, as a function from tensors to a flat tuple.

    A checkpoint follows only the tensors that it is given by position and that it returns in a flat
    tuple. So the entries of shared state count as inputs, and what the block writes there as
    outputs. This object lives as long as the graph, and holds no input that has a gradient.
    """

    def __init__(self, forward: Callable, constants: ConstantOutputs) -> None:
        self.block_forward = forward
        self.constants = constants
        self.empty_states: dict[int | str, SharedState] = {}  # they give each state's type
        self.leaves: list = []  # with None at `tensor_places`
        self.tensor_places: list[int] = []
        self.input_layout: pytree.TreeSpec = None
        self.output_layout: pytree.TreeSpec = None

    def flatten_inputs(self, arguments: Arguments) -> list[Tensor]:
        """Return the tensors that have a gradient, and remember all the rest."""
        plain_arguments = dict(arguments)
        for key, value in arguments.items():
            if isinstance(value, MutableMapping | list):
                plain_arguments[key] = _entries(value)
                self.empty_states[key] = copy.copy(value)
                self.empty_states[key].clear()
        self.leaves, self.input_layout = pytree.tree_flatten(plain_arguments)
        tensors = []
        for place, leaf in enumerate(self.leaves):
            if torch.is_tensor(leaf) and leaf.requires_grad:
                tensors.append(leaf)
                self.tensor_places.append(place)
                self.leaves[place] = None
        return tensors

    def run(self, *tensors: Tensor) -> tuple:
        """Call the block on these tensors, and on copies of the shared state as it was."""
        leaves = list(self.leaves)
        for place, tensor in zip(self.tensor_places, tensors, strict=True):
            leaves[place] = tensor
        arguments: Arguments = pytree.tree_unflatten(leaves, self.input_layout)
        entries_before = {key: arguments[key] for key in self.empty_states}
        for key, empty_state in self.empty_states.items():
            arguments[key] = copy.copy(empty_state)
            _write_entries(arguments[key], entries_before[key])

        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        output = self.block_forward(*args, **kwargs)

        changes = {
            key: _changed_entries(before, arguments[key]) for key, before in entries_before.items()
        }
        flat_outputs, self.output_layout = pytree.tree_flatten((output, changes))
        return self.constants.take_out(flat_outputs, self.leaves)

    def unflatten_outputs(self, flat_outputs: tuple, arguments: Arguments) -> Any:
        """Return the block's output, and write its changes into the caller's shared state."""
        leaves = self.constants.put_back(flat_outputs)
        output, changes = pytree.tree_unflatten(leaves, self.output_layout)
        for key, entries in changes.items():
            _write_entries(arguments[key], entries)
        return output


def _entries(state: SharedState) -> dict:
    if isinstance(state, list):
        return dict(enumerate(state))
    return dict(state)


def _changed_entries(before: dict, state: SharedState) -> dict:
    return {
        key: value
        for key, value in _entries(state).items()
        if key not in before or before[key] is not value
    }


def _write_entries(state: SharedState, entries: dict) -> None:
    for key, value in entries.items():
        if isinstance(state, list):
            state[key : key + 1] = [value]  # which appends if the list ends there
        else:
            state[key] = value
