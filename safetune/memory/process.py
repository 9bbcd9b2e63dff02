"""What a rank's whole process takes, beyond its tensors. A plan has an allowance for it."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from safetune.cluster.machine import used_mib_by_gpu
from safetune.memory.meter import CudaGauge, Meter


@dataclass
class ProcessPeak:
    # Of the GPU's memory, or for a CPU rank of RAM, without the libraries' files that ranks share.
    total_mib: float = 0.0
    reserved_mib: float | None = None  # by CUDA's caching allocator


@contextmanager
def process_peak(meter: Meter, used_before: Mapping[str, float]) -> Iterator[ProcessPeak]:
    """Filled in when the block ends. `used_before` is `used_mib_by_gpu()` from before this process began."""
    peak = ProcessPeak()
    if not isinstance(meter.gauge, CudaGauge):
        with _sampling_resident_memory(peak):
            yield peak
        return
    yield peak
    device = meter.device
    card = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    if (
        card in used_before
    ):  # in a container nvidia-smi cannot name our process, so this takes what the card has gained
        used = used_mib_by_gpu()[card] - used_before[card]
    else:
        free, total = torch.cuda.mem_get_info(device)
        used = (total - free) / 2**20
    outside_the_allocator = used - torch.cuda.memory_reserved(device) / 2**20
    peak.reserved_mib = meter.gauge.most_reserved / 2**20
    peak.total_mib = peak.reserved_mib + outside_the_allocator


@contextmanager
def _sampling_resident_memory(peak: ProcessPeak) -> Iterator[None]:
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            host = psutil.Process().memory_info()
            peak.total_mib = max(peak.total_mib, (host.rss - host.shared) / 2**20)

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def workspaces_mib(device: torch.device) -> float:
    """What cuBLAS keeps allocated once products have run in forward and in backward."""
    if device.type != "cuda":
        return 0.0
    x = torch.ones(64, 64, device=device, requires_grad=True)
    torch.addmm(x[0], x, x).sum().backward()
    del x
    return round(torch.cuda.memory_allocated(device) / 2**20, 1)
