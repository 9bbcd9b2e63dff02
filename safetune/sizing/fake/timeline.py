"""Follows when a rehearsal's kernels and transfers would run, and where compute would wait.

Kernels run one after another. A transfer starts once the compute before it is done and its channel
is free. Compute waits for it at once, unless the training code has started it beside compute.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial

from safetune.cluster.gpus import ATTENTION_SLOWDOWN, Rates
from safetune.sizing.fake.counts import Work

COLLECTIVE_LATENCY = 20e-6  # seconds, however little is sent


class Channel(Enum):
    """A way for bytes to and from the device. It carries one transfer at a time."""

    RANKS = auto()
    HOST = auto()


class Timeline:
    """Adds each kernel and transfer to `work`, priced at these rates."""

    def __init__(self, rates: Rates) -> None:
        self.rates = rates
        self.work = Work()
        self.shards_on_host = False  # whether each gather first copies this rank's shards
        self._free_at: dict[Channel, float] = defaultdict(float)
        # Inside `overlapping`, the time at which the transfers started there so far are done.
        self._overlapped_until: float | None = None

    @property
    def is_overlapping(self) -> bool:
        """Whether the running code is starting transfers beside compute."""
        return self._overlapped_until is not None

    def launch(self, operations: int) -> None:
        """Count operations that the host launches."""
        self.work.counts.operations += operations
        self.work.seconds.host += operations / self.rates.operations_per_s

    def run_kernel(self, flops: int, bytes_moved: int, is_attention: bool, repeats: int) -> None:
        """Count so many runs of a kernel, each for the longer of its arithmetic and its bytes."""
        counts = self.work.counts
        counts.flops += repeats * flops
        counts.bytes_moved += repeats * bytes_moved

        seconds = self.work.seconds
        charged_flops = ATTENTION_SLOWDOWN * flops if is_attention else flops
        arithmetic = self.rates.arithmetic_seconds(charged_flops)
        if is_attention:
            seconds.attention += repeats * arithmetic
        else:
            seconds.arithmetic += repeats * arithmetic
        kernel_seconds = self.rates.kernel_seconds(charged_flops, bytes_moved)
        seconds.memory += repeats * (kernel_seconds - arithmetic)

    def send(self, size: int, across_nodes: bool) -> None:
        """Count a collective in which this rank sends so many bytes."""
        counts = self.work.counts
        counts.collectives += 1
        counts.bytes_sent += size
        gb_per_s = self.rates.link_gb_per_s
        if across_nodes:
            counts.bytes_across_nodes += size
            gb_per_s = self.rates.network_gb_per_s
        self._transfer(Channel.RANKS, COLLECTIVE_LATENCY + size / gb_per_s / 1e9)

    def copy_with_host(self, size: int) -> None:
        """Count a copy of so many bytes to or from host memory."""
        self.work.counts.bytes_copied += size
        self._transfer(Channel.HOST, size / self.rates.offload_gb_per_s / 1e9)

    def use_disk(self, size: int, is_spill: bool) -> None:
        """Count bytes to or from disk. `timing.py` works out how long they hold a step up."""
        if is_spill:
            self.work.counts.bytes_spilled += size
        else:
            self.work.counts.bytes_read += size
        self.work.seconds.disk += size / self.rates.disk_gb_per_s / 1e9

    @contextmanager
    def overlapping(self, waits: list[Callable[[], object]]) -> Iterator[None]:
        """Run the transfers inside beside compute, in order, and add their wait to `waits`."""
        self._overlapped_until = self._now()
        try:
            yield
            waits.append(partial(self._wait_until, self._overlapped_until))
        finally:
            self._overlapped_until = None

    def _now(self) -> float:
        """Return the time at which the compute that has been launched so far is done."""
        return self.work.seconds.device + self.work.seconds.link_wait

    def _transfer(self, channel: Channel, seconds: float) -> None:
        start = max(self._now(), self._free_at[channel], self._overlapped_until or 0)
        end = start + seconds
        self._free_at[channel] = end
        self.work.seconds.link += seconds
        if self.is_overlapping:
            self._overlapped_until = end
        else:
            self._wait_until(end)

    def _wait_until(self, time: float) -> None:
        self.work.seconds.link_wait += max(time - self._now(), 0)
