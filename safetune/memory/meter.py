"""The one meter behind the step log, the leak guard, rehearsals, plans and baselines."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypedDict

import torch

from safetune.cluster.device import is_gpu
from safetune.compat.torch import CpuGauge
from safetune.compat.versions import library_versions
from safetune.recipe.schema import MemorySection


class RankMemory(TypedDict):
    peak_mib: float
    host_mib: float
    phases: dict[str, float]


class MemoryRecord(RankMemory):
    """memory.json, with the worst rank's figures."""

    ranks: list[RankMemory]
    device: str
    versions: dict[str, str]


def mib(size: float) -> float:
    return round(size / 2**20, 2)


class Gauge(Protocol):
    def read(self, phase: str) -> tuple[int, int]:
        """The peak since the last reading, which `phase` took, and the bytes live now."""

    def close(self) -> None: ...


class CudaGauge:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.most_reserved = 0  # bytes, over all readings
        torch.cuda.reset_peak_memory_stats(device)

    def read(self, phase: str) -> tuple[int, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        self.most_reserved = max(self.most_reserved, stats["reserved_bytes"]["all"]["peak"])
        # "Active" adds to "allocated" what was freed on one stream while another still reads it.
        return stats["active_bytes"]["all"]["peak"], stats["allocated_bytes"]["all"]["current"]

    def close(self) -> None:
        pass


class NoGauge:
    def read(self, phase: str) -> tuple[int, int]:
        return 0, 0

    def close(self) -> None:
        pass


class Meter:
    """Peaks of one rank's tensor bytes by phase. Offloaded buffers are counted apart."""

    def __init__(self, device: torch.device, gauge: Gauge | None = None) -> None:
        self.device = device
        self.gauge: Gauge = gauge or (CudaGauge(device) if is_gpu(device) else CpuGauge())
        self.on = not isinstance(gauge, NoGauge)
        self.phase = "load"
        self.peaks: dict[str, int] = {}
        # Of each stretch of loading. They grow unlike with a model's depth, so a plan scales each alone.
        self.load_peaks: list[int] = []
        self.live = self.host = self.step_peak = 0
        self.host_sources: list[Callable[[], Iterable[torch.Tensor]]] = []

    def enter(self, phase: str) -> None:
        """End the current phase and begin another."""
        if not self.on:
            self.phase = phase
            return
        peak, self.live = self.gauge.read(self.phase)
        storages = (tensor.untyped_storage() for source in self.host_sources for tensor in source())
        self.host = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        if self.device.type == "cpu":  # where host and device are the same memory
            self.live -= self.host
            peak = max(peak - self.host, self.live)
        self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), peak)
        self.step_peak = max(self.step_peak, peak)
        if self.phase == "load":
            self.load_peaks.append(peak)
        self.phase = phase

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """A failure leaves the meter in the phase, which its explanation names."""
        self.enter(phase)
        yield
        self.enter("rest")

    def begin_step(self) -> None:
        self.enter("forward")
        self.step_peak = 0

    def step_figures(self) -> dict[str, float]:
        """The memory fields of a line of metrics.jsonl, as of the last `enter`."""
        if not self.on:
            return {}
        figures = {"peak_mib": mib(self.step_peak), "resting_mib": mib(self.live)}
        if self.device.type == "cuda":
            figures["reserved_mib"] = mib(torch.cuda.memory_reserved(self.device))
        return figures | ({"host_mib": mib(self.host)} if self.host else {})

    def summary(self) -> RankMemory:
        self.enter(self.phase)
        phases = {phase: mib(peak) for phase, peak in self.peaks.items() if phase != "rest"}
        return {
            "peak_mib": mib(max(self.peaks.values(), default=0)),
            "host_mib": mib(self.host),
            "phases": phases,
        }


def meter_for(memory: MemorySection, device: torch.device) -> Meter:
    return Meter(device, None if memory.meter else NoGauge())


def memory_record(summaries: list[RankMemory], device: str) -> MemoryRecord:
    peak, host = (
        max(rank["peak_mib"] for rank in summaries),
        max(rank["host_mib"] for rank in summaries),
    )
    phases = {
        phase: max(rank["phases"][phase] for rank in summaries) for phase in summaries[0]["phases"]
    }
    worst = RankMemory(peak_mib=peak, host_mib=host, phases=phases)
    return MemoryRecord(**worst, ranks=summaries, device=device, versions=library_versions())
