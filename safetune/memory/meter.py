"""The one memory meter behind the step log, the leak guard, rehearsals, plans and baselines."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypedDict

import torch

from safetune.cluster.device import is_gpu
from safetune.compat.torch import CpuGauge
from safetune.compat.versions import library_versions
from safetune.recipe.schema import MemorySection


class RankMemory(TypedDict):
    """One rank's figures in memory.json."""

    peak_mib: float
    host_mib: float
    phases: dict[str, float]  # the peak of each, in MiB


class MemoryRecord(RankMemory):
    """The content of memory.json. Its own figures are the worst of any rank."""

    ranks: list[RankMemory]
    device: str
    versions: dict[str, str]


def mib(size: float) -> float:
    """Convert bytes to MiB, rounded for display."""
    return round(size / 2**20, 2)


class Gauge(Protocol):
    """Reads an allocator's count of tensor bytes."""

    def read(self, phase: str) -> tuple[int, int]:
        """Return the peak since the last reading, which `phase` took, and the bytes live now."""

    def close(self) -> None:
        """Stop counting."""


class CudaGauge:
    """Reads CUDA's caching allocator."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.most_reserved = 0  # bytes, over all readings
        torch.cuda.reset_peak_memory_stats(device)

    def read(self, phase: str) -> tuple[int, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        self.most_reserved = max(self.most_reserved, stats["reserved_bytes"]["all"]["peak"])
        # "Active" adds to "allocated" what was freed on one stream while another still reads it.
        peak = stats["active_bytes"]["all"]["peak"]
        live = stats["allocated_bytes"]["all"]["current"]
        return peak, live

    def close(self) -> None:
        pass


class NoGauge:
    """Stands in for a gauge where `memory.meter` is off."""

    def read(self, phase: str) -> tuple[int, int]:
        return 0, 0

    def close(self) -> None:
        pass


class Meter:
    """Records the peaks of one rank's tensor bytes, by phase. Offloaded buffers count apart.

    All sizes are in bytes, and as of the last call of `enter`.
    """

    def __init__(self, device: torch.device, gauge: Gauge | None = None) -> None:
        self.device = device
        self.gauge = gauge or _default_gauge(device)
        self.on = not isinstance(gauge, NoGauge)
        self.phase = "load"
        self.peaks: dict[str, int] = {}
        # One for each stretch of loading. They grow differently with a model's depth, so a plan
        # scales each alone.
        self.load_peaks: list[int] = []
        self.step_peak = 0
        self._has_step_begun = False
        self.live = 0
        self.host = 0
        # Whoever offloads tensors adds a function here that lists them.
        self.host_sources: list[Callable[[], Iterable[torch.Tensor]]] = []

    def enter(self, phase: str) -> None:
        """End the current phase and begin another."""
        if self.on:
            self._record_current_phase()
        self.phase = phase

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Be in `phase` inside the block, and at rest after it.

        A failure leaves the meter in the phase, so that its explanation can name it.
        """
        self.enter(phase)
        yield
        self.enter("rest")

    def begin_step(self, early: bool = False) -> None:
        """Enter the forward phase, and start `step_peak` again.

        A step that is begun `early`, for work that comes before its passes, is not begun twice.
        """
        self.enter("forward")
        if not self._has_step_begun:
            self.step_peak = 0
        self._has_step_begun = early

    def step_figures(self) -> dict[str, float]:
        """Return the memory fields of a line of metrics.jsonl."""
        if not self.on:
            return {}
        figures = {"peak_mib": mib(self.step_peak), "resting_mib": mib(self.live)}
        if is_gpu(self.device):
            figures["reserved_mib"] = mib(torch.cuda.memory_reserved(self.device))
        if self.host:
            figures["host_mib"] = mib(self.host)
        return figures

    def summary(self) -> RankMemory:
        """Take a last reading, and return this rank's figures for the whole run."""
        self.enter(self.phase)
        return RankMemory(
            peak_mib=mib(max(self.peaks.values(), default=0)),
            host_mib=mib(self.host),
            phases={phase: mib(peak) for phase, peak in self.peaks.items() if phase != "rest"},
        )

    def _record_current_phase(self) -> None:
        peak, self.live = self.gauge.read(self.phase)
        self.host = self._offloaded_bytes()
        if self.device.type == "cpu":  # where the gauge has counted the host's buffers too
            self.live -= self.host
            peak = max(peak - self.host, self.live)
        self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), peak)
        self.step_peak = max(self.step_peak, peak)
        if self.phase == "load":
            self.load_peaks.append(peak)

    def _offloaded_bytes(self) -> int:
        bytes_by_storage = {}
        for list_tensors in self.host_sources:
            for tensor in list_tensors():
                storage = tensor.untyped_storage()
                bytes_by_storage[storage.data_ptr()] = storage.nbytes()
        return sum(bytes_by_storage.values())


def _default_gauge(device: torch.device) -> Gauge:
    if is_gpu(device):
        return CudaGauge(device)
    return CpuGauge()


def meter_for(memory: MemorySection, device: torch.device) -> Meter:
    """Return a job's meter, which only follows the phases if `memory.meter` is off."""
    if memory.meter:
        return Meter(device)
    return Meter(device, NoGauge())


def memory_record(summaries: list[RankMemory], device: str) -> MemoryRecord:
    """Combine each rank's `Meter.summary` into the content of memory.json."""
    phases = {}
    for phase in summaries[0]["phases"]:
        phases[phase] = max(summary["phases"][phase] for summary in summaries)
    return MemoryRecord(
        peak_mib=max(summary["peak_mib"] for summary in summaries),
        host_mib=max(summary["host_mib"] for summary in summaries),
        phases=phases,
        ranks=summaries,
        device=device,
        versions=library_versions(),
    )
