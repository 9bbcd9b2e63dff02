"""Measures what a rank's whole process takes, beyond its tensors. Plans have an allowance."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from safetune.cluster.device import is_gpu
from safetune.cluster.machine import used_mib_by_gpu
from safetune.memory.meter import CudaGauge, Meter

SAMPLE_SECONDS = 0.02


@dataclass
class ProcessPeak:
    """The most memory that a rank's process has taken."""

    # Of the GPU's memory, or for a CPU rank of RAM, without the libraries' files that ranks share.
    total_mib: float = 0.0
    reserved_mib: float | None = None  # by CUDA's caching allocator


@contextmanager
def process_peak(meter: Meter, used_before: Mapping[str, float]) -> Iterator[ProcessPeak]:
    """Yield a record of the process's peak, which is complete when the block ends.

    `used_before` is `used_mib_by_gpu()` from before this process began.
    """
    peak = ProcessPeak()
    if not isinstance(meter.gauge, CudaGauge):
        with _sampling_resident_memory(peak):
            yield peak
        return
    yield peak
    reserved_now_mib = torch.cuda.memory_reserved(meter.device) / 2**20
    outside_allocator_mib = _used_gpu_mib(meter.device, used_before) - reserved_now_mib
    peak.reserved_mib = meter.gauge.most_reserved / 2**20
    peak.total_mib = peak.reserved_mib + outside_allocator_mib


def _used_gpu_mib(device: torch.device, used_before: Mapping[str, float]) -> float:
    """In a container nvidia-smi cannot name our process, so this takes what the GPU has gained."""
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    if uuid in used_before:
        return used_mib_by_gpu()[uuid] - used_before[uuid]
    free, total = torch.cuda.mem_get_info(device)
    return (total - free) / 2**20


@contextmanager
def _sampling_resident_memory(peak: ProcessPeak) -> Iterator[None]:
    """Inside the block, keep this process's highest private resident memory in `peak`."""
    done = threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            memory = psutil.Process().memory_info()
            peak.total_mib = max(peak.total_mib, (memory.rss - memory.shared) / 2**20)

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def workspaces_mib(device: torch.device) -> float:
    """Return what cuBLAS keeps allocated once products have run in forward and in backward."""
    if not is_gpu(device):
        return 0.0
    matrix = torch.ones(64, 64, device=device, requires_grad=True)
    torch.addmm(matrix[0], matrix, matrix).sum().backward()
    del matrix
    return round(torch.cuda.memory_allocated(device) / 2**20, 1)
