"""A block with no checkpoint keeps what its products return, and recomputes only what is cheap.

The outputs of norms and of activation functions are saved only for the gradient of the next layer's
adapter or weight. Their inputs are saved anyway, and one elementwise kernel makes them again. They
are a third of what such a block would hold.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from safetune.compat.torch import view_base, write_count
from safetune.model.context import current_context

ACTIVATION_NAMES = ("act", "act_fn", "activation_fn")


def cheap_parts(block: nn.Module) -> list[nn.Module]:
    """Return the block's own norms, and the activation function of each of its children."""
    parts = []
    for child in block.children():
        if type(child).__name__.endswith("Norm"):
            parts.append(child)
    for parent in (block, *block.children()):
        for name, child in parent.named_children():
            if name in ACTIVATION_NAMES and not list(child.parameters()):
                parts.append(child)
    return [part for part in parts if len(inspect.signature(part.forward).parameters) == 1]


def cheap_output(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `function(*inputs)`. Inside a plain block, whatever saves it saves this call instead.

    The function must draw no random numbers, and read no sharded weight.
    """
    if not (current_context().in_plain_block and torch.is_grad_enabled()):
        return function(*inputs)
    call = _CheapCall(function, inputs)
    output = function(*inputs)
    if not torch.is_tensor(output) or call.inputs_have_changed():
        return output
    # ReLU, for one, saves its output and not its input.
    saves_memory = all(map(_is_saved, inputs)) and not _is_saved(output)
    fills_storage = output.is_contiguous() and output.nbytes == output.untyped_storage().nbytes()
    if saves_memory and fills_storage:
        call.output_writes = write_count(output)
        view_base(output).cheap_call = call
    return output


def _is_saved(tensor: Tensor) -> bool:
    return hasattr(view_base(tensor), "is_saved")


class _CheapCall:
    """A call whose output is computed again, once for all the operations that have saved it."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        self.function = function
        self.inputs = [tensor.detach() for tensor in inputs]
        self.input_writes = list(map(write_count, inputs))
        self.output_writes = 0
        self.readers = 0
        self._output: Tensor | None = None

    def inputs_have_changed(self) -> bool:
        return list(map(write_count, self.inputs)) != self.input_writes

    def output(self) -> Tensor:
        """Return the output to one of its readers."""
        if self.inputs_have_changed():
            raise RuntimeError("a block has changed the input of a norm or an activation in place")
        output = self._output
        if output is None:
            with torch.no_grad():
                output = self.function(*self.inputs).contiguous()
        self.readers -= 1
        self._output = output if self.readers > 0 else None
        return output


@dataclass(frozen=True)
class _SavedView:
    """What is saved in place of a cheap output, or of a view of one."""

    call: _CheapCall
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _pack(tensor: Tensor) -> Tensor | _SavedView:
    memory = view_base(tensor)
    call = getattr(memory, "cheap_call", None)
    if call is not None and write_count(tensor) == call.output_writes:
        call.readers += 1
        return _SavedView(call, tensor.shape, tensor.stride(), tensor.storage_offset())
    memory.is_saved = True
    if tensor.grad_fn is None:
        return tensor  # ZeRO releases a parameter through this very object
    return tensor.detach()  # or an operation that saves its own output would keep itself alive


def _unpack(saved: Tensor | _SavedView) -> Tensor:
    if isinstance(saved, _SavedView):
        return saved.call.output().as_strided(saved.shape, saved.strides, saved.offset)
    return saved


@dataclass
class PlainForward:
    """A block's forward, which saves no cheap output. It takes and returns what the block does."""

    forward: Callable

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        context = replace(current_context(), in_plain_block=True)
        with context.active(), saved_tensors_hooks(_pack, _unpack):
            return self.forward(*args, **kwargs)
