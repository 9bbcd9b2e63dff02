"""Gathers a set of sharded weights into whole tensors, and releases them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.offload import beside_compute, finish_all
from safetune.cluster.rehearsal import report_disk, report_gather
from safetune.compat.deepspeed import (
    full_nbytes,
    full_shape,
    is_gathered,
    is_sharded,
    set_gathered,
    shard_group,
)
from safetune.zero.collectives import gather
from safetune.zero.order import GatherOrder
from safetune.zero.sources import ShardSource, shard_source
from safetune.zero.streamed import streamed_bytes


class PendingGather:
    """Weights that one `Unit.start` set on their way. Whoever needs one first waits for all."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], device: torch.device, stream: torch.Stream | None
    ) -> None:
        self._buffers: dict[nn.Parameter, torch.Tensor] = {}
        sources = {parameter: shard_source(parameter, device) for parameter in parameters}
        by_group: dict[dist.ProcessGroup, list[nn.Parameter]] = {}
        for parameter in parameters:
            group = shard_group(parameter)
            numel = sources[parameter].numel * group.size()
            self._buffers[parameter] = torch.empty(numel, dtype=parameter.dtype, device=device)
            by_group.setdefault(group, []).append(parameter)
        with beside_compute(stream) as self._waits:
            for group, members in by_group.items():
                self._start_group({p: sources[p] for p in members}, group)

    def _start_group(
        self, sources: dict[nn.Parameter, ShardSource], group: dist.ProcessGroup
    ) -> None:
        buffers = [self._buffers[parameter] for parameter in sources]
        report_gather(buffers, group.size())
        pairs = list(zip(sources.values(), buffers, strict=True))
        if group.size() == 1:
            for source, buffer in pairs:
                source.read_into(buffer)
            return
        shards = [source.on_device(buffer, group.rank()) for source, buffer in pairs]
        self._waits.extend(gather(buffers, shards, group))

    def finish(self) -> None:
        """Make compute wait for the values, and give them to the parameters."""
        finish_all(self._waits)
        for parameter, buffer in self._buffers.items():
            set_gathered(parameter, buffer)
        self._buffers = {}


@dataclass
class Lease:
    """Counts the units that hold a weight, since tied and shared weights are in several."""

    gather: PendingGather
    holders: int = 0


class Unit:
    """Sharded weights that are gathered together, each straight into a tensor of its own.

    They get their values only in `wait`, so a weight that is read too early fails, and is never
    wrong. Each method may be called again, and then does nothing.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        device: torch.device,
        stream: torch.Stream | None,
        order: GatherOrder | None = None,
        *,
        with_streamed: bool = False,
    ) -> None:
        """Each gather is noted in `order`, if one is given.

        Weights that are streamed are left out, unless `with_streamed` is set.
        """
        self.streamed = []
        if not with_streamed:
            self.streamed = [parameter for parameter in parameters if streamed_bytes(parameter)]
        left_out = set(self.streamed)
        parameters = [parameter for parameter in parameters if parameter not in left_out]
        self.parameters = parameters
        self._order = order
        self._device = device
        self._stream = stream
        self._leases: dict[nn.Parameter, Lease] | None = None  # None while it is released
        self.numel = sum(full_shape(parameter).numel() for parameter in parameters)
        self.nbytes = sum(_padded_nbytes(parameter, device) for parameter in parameters)

    @property
    def is_started(self) -> bool:
        """Whether the weights are gathered, or on their way."""
        return self._leases is not None

    def start(self) -> None:
        """Start to gather the weights that nobody holds yet. All ranks must call this together."""
        if self._leases is not None:
            return
        report_disk(sum(map(full_nbytes, self.streamed)))
        # A weight that is gathered and has no lease is held by the user's own code.
        missing = [p for p in self.parameters if not is_held(p)]
        if missing:
            if self._order:
                self._order.note(missing)
            pending = PendingGather(missing, self._device, self._stream)
            for parameter in missing:
                parameter.gather_lease = Lease(pending)
        self._leases = {}
        for parameter in self.parameters:
            lease = _lease_of(parameter)
            if lease is not None:
                lease.holders += 1
                self._leases[parameter] = lease

    def wait(self) -> None:
        """Make compute wait for the weights that were started. The host does not wait for a GPU."""
        if self._leases is None:
            return
        for lease in self._leases.values():
            lease.gather.finish()

    def release(self) -> None:
        """Free the weights that no other unit holds."""
        if self._leases is None:
            return
        self.wait()  # or the memory could be used again while the gather still writes it
        for parameter, lease in self._leases.items():
            lease.holders -= 1
            if lease.holders == 0:
                parameter.gather_lease = None
                set_gathered(parameter, None)
        self._leases = None


@contextmanager
def gathered(parameters: Iterable[nn.Parameter], device: torch.device) -> Iterator[None]:
    """Have these parameters whole inside, outside of any pass. All ranks must do so together.

    DeepSpeed's own gathers would not do, since they know no shard on disk.
    """
    sharded = [parameter for parameter in parameters if is_sharded(parameter)]
    unit = Unit(sharded, device, None, with_streamed=True)
    unit.start()
    unit.wait()
    try:
        yield
    finally:
        unit.release()


def _padded_nbytes(parameter: nn.Parameter, device: torch.device) -> int:
    numel = shard_source(parameter, device).numel * shard_group(parameter).size()
    return numel * parameter.itemsize


def is_held(parameter: nn.Parameter) -> bool:
    """Whether a sharded weight is gathered, or on its way."""
    return _lease_of(parameter) is not None or is_gathered(parameter)


def _lease_of(parameter: nn.Parameter) -> Lease | None:
    return getattr(parameter, "gather_lease", None)


def has_backward(value: object) -> bool:
    """Whether this is a tensor whose gradient marks a point in the backward pass.

    A leaf does not: its hook may run before its neighbours' gradients are in.
    """
    return isinstance(value, torch.Tensor) and value.grad_fn is not None and torch.is_grad_enabled()


def trained_numel(module: nn.Module) -> int:
    """Return the number of values in the gradients of a module's parameters."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return sum(full_shape(parameter).numel() for parameter in trained)
