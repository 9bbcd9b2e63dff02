"""The private and renamed parts of torch."""

import atexit
import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._profiler import (
    ProfilerActivity,
    ProfilerConfig,
    ProfilerState,
    RecordScope,
    _ExperimentalConfig,
)
from torch._ops import OpOverload
from torch.autograd import _disable_profiler, _enable_profiler, _prepare_profiler
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

pytree = _pytree


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself if it is no view."""
    if tensor._base is None:
        return tensor
    return tensor._base


class _WatchedParameters(dict):
    """A module's own parameters by name. `module.weight` looks here, and iterating does not."""

    on_read: Callable[[nn.Parameter], None]

    def __getitem__(self, name: str) -> nn.Parameter | None:
        parameter = super().__getitem__(name)
        if parameter is not None:
            self.on_read(parameter)
        return parameter


def watch_parameter_reads(module: nn.Module, on_read: Callable[[nn.Parameter], None]) -> None:
    """Call `on_read(parameter)` whenever one of the module's parameters is read by its name."""
    watched = _WatchedParameters(module._parameters.items())
    watched.on_read = on_read
    module._parameters = watched


def has_cuda_kernels() -> bool:
    return torch._C._has_cuda


def shard_collectives() -> tuple[Callable, Callable]:
    """All-gather and reduce-scatter on flat tensors. Since torch 2.13 their older names warn at each call."""
    if hasattr(dist, "reduce_scatter_single"):
        return dist.all_gather_single, dist.reduce_scatter_single
    return dist.all_gather_into_tensor, dist.reduce_scatter_tensor


def as_one_collective(group: dist.ProcessGroup) -> AbstractContextManager[dist.Work]:
    """NCCL runs the all-gathers that are asked for inside as one. Wait for it afterwards."""
    return dist._coalescing_manager(group, async_ops=True)


def flash_forward(
    states: Sequence[Tensor], rows: tuple, causal: bool, window: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp, from (query, key, value) of rows laid end to end. `varlen_attn` has no backward
    that takes a log-sum-exp of ours. `rows` are the offsets of queries and keys, and the most of each in a row.
    """
    return torch.ops.aten._flash_attention_forward(
        *states, *rows, 0.0, causal, False, **_reach(window, scale)
    )[:2]


def flash_backward(
    states: Sequence[Tensor], rows: tuple, causal: bool, window: int | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """From (the output's gradient, query, key, value, output, log-sum-exp)."""
    no_dropout = (
        states[0].new_empty(2, dtype=torch.uint64),
        states[0].new_empty(0, dtype=torch.uint64),
    )
    return torch.ops.aten._flash_attention_backward(
        *states, *rows, 0.0, causal, *no_dropout, **_reach(window, scale)
    )


def _reach(window: int | None, scale: float) -> dict[str, float]:
    return {"scale": scale} | (
        {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    )


def collectives_entered(group: dist.ProcessGroup | None = None) -> int:
    """By this rank, in one group or in all."""
    groups = [group] if group else list(dist.distributed_c10d._world.pg_map)
    return sum(each._get_sequence_number_for_group() for each in groups)


def set_nccl_timeout(wait: timedelta) -> None:
    """For the groups that are made later, as DeepSpeed's are."""
    dist.distributed_c10d.default_pg_nccl_timeout = wait


def join_fake_group(size: int) -> None:
    """As its rank 0. Its collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # slow to import

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())


class Operator(NamedTuple):
    call: OpOverload
    name: str
    kind: str  # view, collective, write or compute
    returns: bool
    takes_device: bool


@cache
def _described(op: OpOverload) -> Operator:
    kind = "write" if op._schema.is_mutable else "compute"
    if op.is_view or op is torch.ops.aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
        kind = "view"
    elif op.namespace == "c10d":
        kind = "collective"
    takes_device = any(
        argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments
    )
    return Operator(op, op._opname, kind, bool(op._schema.returns), takes_device)


class DispatchMode(TorchDispatchMode):
    """While it is entered, a subclass's `dispatch(operator, args, kwargs)` runs in place of every operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and guarding against it is a third of the time

    def __torch_dispatch__(
        self, op: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return self.dispatch(_described(op), args, kwargs or {})


class CpuGauge:
    """torch's CPU allocator keeps a total, but tells it only to the profiler, with each allocation."""

    def __init__(self) -> None:
        # Without this flag the total misses what other threads free, and would seem to leak.
        library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
        self.counting = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
        self.counting.value = True
        self.config = ProfilerConfig(
            ProfilerState.KINETO, False, True, False, False, False, _ExperimentalConfig()
        )
        self._listen()

    def _listen(self) -> None:
        self.close()  # another job in this process may be listening
        _prepare_profiler(self.config, {ProfilerActivity.CPU})
        # A scope that never occurs: allocations are recorded, and operators are not.
        _enable_profiler(self.config, {ProfilerActivity.CPU}, {RecordScope.LITE_INTERPRETER})
        torch.UntypedStorage(1)

    def read(self, phase: str) -> tuple[int, int]:
        if not torch.autograd._profiler_enabled():  # another job has closed it
            self._listen()
        torch.UntypedStorage(1)  # so that the last event is now
        events = _disable_profiler().experimental_event_tree()
        totals = [
            getattr(event.extra_fields, "total_allocated", 0) for event in events
        ]  # a failure has none
        self._listen()
        return max(totals), totals[-1]

    def close(self) -> None:
        _stop_profiler()


@atexit.register  # torch crashes at exit if it is still on
def _stop_profiler() -> None:
    if torch.autograd._profiler_enabled():
        _disable_profiler()
