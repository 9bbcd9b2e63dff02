"""Kernels: small pure functions that run as they are written, or compiled into fused code.

Each has one source, so a call computes the same formula either way, and its caller saves the same
tensors for backward. Compiled, it only makes no temporaries. So any call may run eagerly, on any
rank and at any time. `start_up.py` does all the compiling.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from safetune.cluster.rehearsal import as_one_kernel, current_rehearsal
from safetune.cluster.topology import tell
from safetune.errors import first_line

KEPT_ROWS = 8  # of each argument of a recorded call


@dataclass(frozen=True)
class RecordedCall:
    """A call of a kernel, from which others of its signature can be made up."""

    function: Callable
    rows: list[Tensor]  # copies of the first rows
    strides: list[tuple[int, ...]]
    fixed: dict[str, Any]


@dataclass
class _State:
    """It is the process's and not a pass's, since a GPU runs backward in another thread."""

    compiled: dict[Hashable, Callable] = field(default_factory=dict)  # by signature
    recorded: dict[Hashable, RecordedCall] | None = None  # None unless `recording`
    is_rehearsed: bool = False  # whether a rehearsal counts each call as compiled


_state = _State()


class FusedKernel:
    """Decorates a function that may be compiled.

    It returns new tensors, changes no argument, reads no value to the host and is not
    differentiated. Its positional arguments are tensors whose first dimension, such as the tokens,
    is the same and may vary. Its keyword arguments are constants, or small tensors of one shape.
    """

    def __init__(self, function: Callable) -> None:
        self.function = function

    def __call__(self, *rows: Tensor, **fixed: Any) -> Any:
        if _state.is_rehearsed:
            return as_one_kernel(partial(self.function, *rows, **fixed), rows)
        if _state.recorded is not None:
            _record(_state.recorded, self.function, rows, fixed)
        if _state.compiled:
            result = _run_compiled(self.function, rows, fixed)
            if result is not None:
                return result
        return self.function(*rows, **fixed)


def begin_without_compiled(*, planned: bool) -> None:
    """Forget an earlier job's code. `planned` says whether this job will compile its own."""
    use_compiled({})
    _state.is_rehearsed = planned and current_rehearsal() is not None


@contextmanager
def recording() -> Iterator[dict[Hashable, RecordedCall]]:
    """Give a dictionary that collects one call of each signature that occurs inside the block."""
    _state.recorded = {}
    try:
        yield _state.recorded
    finally:
        _state.recorded = None


def use_compiled(compiled: Mapping[Hashable, Callable]) -> None:
    """From now on, run the calls of these signatures with this code, and all others eagerly."""
    _state.compiled = dict(compiled)


def _signature(function: Callable, rows: Sequence[Tensor], fixed: Mapping[str, Any]) -> Hashable:
    """Return all that compiled code is specific to. That leaves out the number of rows."""
    parts: list[Hashable] = [function]
    for tensor in rows:
        parts.append((tensor.device, tensor.dtype, tensor.shape[1:], tensor.stride()))
    for name, value in fixed.items():
        if isinstance(value, Tensor):
            value = (value.dtype, value.shape)
        parts.append((name, value))
    return tuple(parts)


def _record(
    recorded: dict[Hashable, RecordedCall],
    function: Callable,
    rows: Sequence[Tensor],
    fixed: Mapping[str, Any],
) -> None:
    strides = [tensor.stride() for tensor in rows]
    # Unless the rows are outermost in memory, the other strides change with their number.
    if not len(rows[0]) or any(stride[0] < max(1, *stride) for stride in strides):
        return
    first_rows = [tensor[:KEPT_ROWS].detach().clone() for tensor in rows]
    call = RecordedCall(function, first_rows, strides, _detached(fixed))
    recorded.setdefault(_signature(function, rows, fixed), call)


def _run_compiled(function: Callable, rows: Sequence[Tensor], fixed: Mapping[str, Any]) -> Any:
    """Return the result of the compiled code, or None if there is none for this call."""
    signature = _signature(function, rows, fixed)
    compiled = _state.compiled.get(signature)
    if compiled is None:
        return None
    try:
        return compiled(*map(Tensor.detach, rows), **_detached(fixed))
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton and the driver raise errors of many kinds
        use_compiled({})
        tell(
            f"The compiled kernel {function.__name__} failed ({first_line(failure)}), "
            "so torch's kernels run from now on. That only costs time."
        )
        return None


def _detached(fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Compiled code is also specific to whether a tensor is a parameter, or needs a gradient."""
    detached = dict(fixed)
    for name, value in fixed.items():
        if isinstance(value, Tensor):
            detached[name] = value.detach()
    return detached
