"""The private and renamed parts of torch."""

import atexit
import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache, partial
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


def has_cuda_kernels() -> bool:
    """Whether this torch was built with CUDA."""
    return torch._C._has_cuda


# Tensors and modules


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself if it is no view."""
    if tensor._base is None:
        return tensor
    return tensor._base


def write_count(tensor: Tensor) -> int:
    """Return how often this tensor, or any view of the same memory, has been changed in place."""
    return tensor._version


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


# Collectives


def shard_collectives() -> tuple[Callable, Callable]:
    """Return the all-gather and the reduce-scatter for flat tensors.

    Since torch 2.13 their older names warn at each call.
    """
    if hasattr(dist, "reduce_scatter_single"):
        return dist.all_gather_single, dist.reduce_scatter_single
    return dist.all_gather_into_tensor, dist.reduce_scatter_tensor


def as_one_collective(group: dist.ProcessGroup) -> AbstractContextManager[dist.Work]:
    """Have NCCL run the all-gathers inside this context as one. Wait for its work afterwards."""
    return dist._coalescing_manager(group, async_ops=True)


def collectives_entered(group: dist.ProcessGroup | None = None) -> int:
    """Count the collectives that this rank has entered, in one group or in all."""
    if group is not None:
        return group._get_sequence_number_for_group()
    all_groups = list(dist.distributed_c10d._world.pg_map)
    return sum(collectives_entered(group) for group in all_groups)


def set_nccl_timeout(wait: timedelta) -> None:
    """Set the timeout of the NCCL groups that are made later, as DeepSpeed's are."""
    dist.distributed_c10d.default_pg_nccl_timeout = wait


def join_fake_group(size: int) -> None:
    """Become rank 0 of a group of `size` ranks whose collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # slow to import

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())


# Flash attention. torch's public `varlen_attn` has no backward that takes a log-sum-exp of ours.


def flash_forward(
    states: Sequence[Tensor], rows: tuple, causal: bool, window: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attend within rows that are laid end to end.

    `states` are the query, key and value, each [tokens, heads, head_dim]. `rows` are `cu_seqlens`
    of the queries and of the keys, and then the longest row of each. Returns the output, shaped
    like the query, and its log-sum-exp, [heads, tokens].
    """
    dropout = 0.0
    return_debug_mask = False
    output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
        *states, *rows, dropout, causal, return_debug_mask, **_flash_options(window, scale)
    )
    return output, log_sum_exp


def flash_backward(
    states: Sequence[Tensor], rows: tuple, causal: bool, window: int | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, key and value of `flash_forward`.

    `states` are the output's gradient, the query, key and value, the output and its log-sum-exp.
    """
    dropout = 0.0
    # The kernel wants the state of dropout's generator all the same.
    seed = states[0].new_empty(2, dtype=torch.uint64)
    offset = states[0].new_empty(0, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(
        *states, *rows, dropout, causal, seed, offset, **_flash_options(window, scale)
    )


def _flash_options(window: int | None, scale: float) -> dict[str, float]:
    if not window:
        return {"scale": scale}
    return {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}


# Watching operators


class Operator(NamedTuple):
    """One of torch's operators, as a `DispatchMode` sees it."""

    call: OpOverload
    name: str
    kind: str  # view, collective, write or compute
    returns: bool  # whether it has a result
    takes_device: bool  # whether it has the keyword `device`


@cache
def _describe(op: OpOverload) -> Operator:
    """Classify an operator as a view, a collective, a write in place or a computation."""
    schema = op._schema
    if op.is_view or op is torch.ops.aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
        kind = "view"
    elif op.namespace == "c10d":
        kind = "collective"
    elif schema.is_mutable:
        kind = "write"
    else:
        kind = "compute"
    keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
    return Operator(
        op, op._opname, kind, returns=bool(schema.returns), takes_device="device" in keywords
    )


class DispatchMode(TorchDispatchMode):
    """While entered, a subclass's `dispatch(operator, args, kwargs)` runs for every operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and guarding against it is a third of the time

    def __torch_dispatch__(
        self, op: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return self.dispatch(_describe(op), args, kwargs or {})


class FusedAttentionMode(DispatchMode):
    """While entered, `scaled_dot_product_attention` runs its fused kernel as `through(kernel)`.

    Whichever kernel torch chooses returns the output, its log-sum-exp and perhaps more. Autograd
    saves what `through` returns in their place. torch's selective checkpointing works the same way.
    """

    def __init__(self, through: Callable[[Callable[[], Sequence]], Sequence]) -> None:
        super().__init__()
        self.through = through

    def dispatch(self, op: Operator, args: tuple, kwargs: dict) -> object:
        kernel = partial(op.call, *args, **kwargs)
        if op.name.startswith("_scaled_dot_product_") and not op.name.endswith("_math"):
            return tuple(self.through(kernel))
        return kernel()


# The CPU's allocator

MARKER_BYTES = 3  # a recording that begins with an allocation of this size is a gauge's own


class CpuGauge:
    """Reads the bytes of CPU tensors, for `Meter`.

    torch's CPU allocator keeps a total, but tells it only to the profiler, with each allocation.
    """

    def __init__(self) -> None:
        # Without this flag the total misses what other threads free, and would seem to leak.
        library_folder = Path(torch.__file__).parent / "lib"
        library = ctypes.CDLL(str(next(library_folder.glob("libc10.*"))))
        self.counting = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
        self.counting.value = True
        self._config = ProfilerConfig(
            ProfilerState.KINETO,
            False,  # report_input_shapes
            True,  # profile_memory
            False,  # with_stack
            False,  # with_flops
            False,  # with_modules
            _ExperimentalConfig(),
        )
        self._start_profiler()

    def read(self, phase: str) -> tuple[int, int]:
        """Return the peak since the last reading, and the bytes live now."""
        if not torch.autograd._profiler_enabled():  # another job has closed it
            self._start_profiler()
        torch.UntypedStorage(1)  # gives the profiler an event, with the total of this moment
        events = _disable_profiler().experimental_event_tree()
        sizes = (getattr(event.extra_fields, "alloc_size", 0) for event in events)
        if MARKER_BYTES not in sizes:
            raise RuntimeError(
                "Another profiler was started, and on a CPU the memory meter needs torch's "
                "profiler for itself. Set memory.meter=false to profile."
            )
        # A failed allocation has no total.
        totals = [getattr(event.extra_fields, "total_allocated", 0) for event in events]
        self._start_profiler()
        return max(totals), totals[-1]

    def close(self) -> None:
        """Stop the profiler."""
        _stop_profiler()

    def _start_profiler(self) -> None:
        _stop_profiler()  # another job in this process may be listening
        _prepare_profiler(self._config, {ProfilerActivity.CPU})
        # A scope that never occurs: allocations are recorded, and operators are not.
        _enable_profiler(self._config, {ProfilerActivity.CPU}, {RecordScope.LITE_INTERPRETER})
        torch.UntypedStorage(MARKER_BYTES)


@atexit.register  # torch crashes at exit if it is still on
def _stop_profiler() -> None:
    if torch.autograd._profiler_enabled():
        _disable_profiler()
