"""The hardware that a job is sized for: the known GPUs, their memory and their rates."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from safetune.errors import UserError, did_you_mean


@dataclass(frozen=True)
class GpuSpec:
    """What plans assume of a model of GPU. docs/gpus.md has the source of each figure."""

    mib: int  # that torch can see, which is less than nvidia-smi shows
    tflops: int  # the maker's figure for dense 16-bit products
    memory_gb_per_s: int  # the maker's figure for its memory
    link_gb_per_s: int  # that we assume a rank sends within a node
    ampere: bool = True  # of compute capability 8.0 or later
    geforce: bool = False  # such a card comes much closer to its maker's TFLOPS
    grouped_kernel: bool = False  # of a compute capability in `GROUPED_KERNEL_MAJORS`


# Only on Hopper and the data centre's Blackwell does torch have a kernel for grouped products.
GROUPED_KERNEL_MAJORS = (9, 10)

KNOWN_GPUS = {
    "t4": GpuSpec(14_909, 65, 320, 6, ampere=False),
    "v100-16": GpuSpec(16_148, 125, 900, 100, ampere=False),
    "v100-32": GpuSpec(32_501, 125, 900, 100, ampere=False),
    "a10": GpuSpec(22_521, 125, 600, 15),
    "a10g": GpuSpec(22_521, 70, 600, 9),
    "l4": GpuSpec(22_562, 121, 300, 9),
    "a40": GpuSpec(45_465, 150, 696, 15),
    "l40": GpuSpec(45_465, 181, 864, 15),
    "l40s": GpuSpec(45_486, 362, 864, 15),
    "a6000": GpuSpec(48_058, 155, 768, 15),
    "rtx6000ada": GpuSpec(45_496, 364, 960, 15),
    "rtx3080": GpuSpec(10_014, 60, 760, 9, geforce=True),
    "rtx3080ti": GpuSpec(12_040, 68, 912, 9, geforce=True),
    "rtx3090": GpuSpec(24_259, 71, 936, 9, geforce=True),
    "rtx4090": GpuSpec(24_074, 165, 1008, 9, geforce=True),
    "rtx5090": GpuSpec(32_112, 209, 1792, 18, geforce=True),
    "a100-40": GpuSpec(40_326, 312, 1555, 200),
    "a100-80": GpuSpec(81_049, 312, 2039, 200),
    "h100-80": GpuSpec(81_079, 989, 3350, 350, grouped_kernel=True),
    "h200": GpuSpec(143_052, 989, 4800, 350, grouped_kernel=True),
    "b200": GpuSpec(182_631, 2250, 7700, 650, grouped_kernel=True),
}
UNKNOWN_GPU = GpuSpec(mib=0, tflops=150, memory_gb_per_s=700, link_gb_per_s=15)
SHORT_NAMES = {"h100": "h100-80", "v100": "v100-16"}
# What makers and users add to a GPU's name without telling models apart.
NAME_NOISE = re.compile(
    r"simulated|nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|generation|gb\b|[^a-z0-9]"
)

# The shares of the maker's figures that large kernels sustain. docs/gpus.md says how they were set.
SUSTAINED_TFLOPS = 0.65
SUSTAINED_TFLOPS_ON_GEFORCE = 0.94
SUSTAINED_BANDWIDTH = 0.85
ATTENTION_SLOWDOWN = 1.6  # against a matrix product of as many flops
SHORTEST_KERNEL_SECONDS = 2e-6
DISK_GB_PER_S = 3  # one NVMe disk, which a node's ranks share
FP32_SLOWDOWN = 8  # against 16-bit products

# Allowances for what is not a tensor. They are assumptions: see docs/memory.md.
CONTEXT_MIB = 500
NCCL_MIB = 500
FRAGMENTATION = 0.05
PROCESS_MIB = {"cpu": 700, "gpu": 2500}

CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Rates:
    """What the estimate of time assumes of a rank. Each has a key of its name in `hardware`."""

    tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float
    network_gb_per_s: float = 12  # one link of 100 Gb/s a node
    offload_gb_per_s: float = 12
    operations_per_s: float = 40_000
    disk_gb_per_s: float = DISK_GB_PER_S

    def arithmetic_seconds(self, flops: float) -> float:
        """Return the time of matrix products of so many flops."""
        return flops / self.tflops / 1e12

    def kernel_seconds(self, flops: float, bytes_moved: float) -> float:
        """Return the time of one kernel: the longer of its arithmetic and of moving its bytes."""
        moving = bytes_moved / self.memory_gb_per_s / 1e9
        return max(self.arithmetic_seconds(flops), moving, SHORTEST_KERNEL_SECONDS)


CPU_RATES = Rates(
    tflops=0.06, memory_gb_per_s=10, link_gb_per_s=1, network_gb_per_s=1, offload_gb_per_s=5
)


@dataclass(frozen=True)
class Target:
    """The ranks that a job is planned for, whether they are on this machine or only named."""

    gpu: str | None  # None for CPU ranks
    ranks: int
    capacity_mib: float  # what one rank may use
    # Of compute capability 8.0 or later. Older GPUs have no bf16, TF32 or flash attention.
    ampere: bool = True
    # A rank's share of its node's free RAM. None for hardware that is only named.
    host_mib: float | None = None
    per_node: int = 8  # ranks
    grouped_kernel: bool = False  # as in `GpuSpec`

    def allowance_mib(self, peak_mib: float) -> float:
        """Return what a rank needs besides its tensors, when those peak at `peak_mib`."""
        if self.gpu is None:
            return PROCESS_MIB["cpu"]
        fixed_mib = CONTEXT_MIB
        if self.ranks > 1:
            fixed_mib += NCCL_MIB
        return fixed_mib + FRAGMENTATION * peak_mib

    def tensor_room_mib(self, total_mib: float) -> float:
        """Return the largest peak that fits in `total_mib` together with its allowance."""
        room_mib = total_mib - self.allowance_mib(0)
        if self.gpu is None:
            return float(room_mib)
        return room_mib / (1 + FRAGMENTATION)

    def dtype_for(self, wanted: str) -> str:
        """Return the dtype that this value of `model.dtype` means here, or refuse it."""
        if wanted == "bf16" and not self.ampere:
            raise UserError(f"{self.gpu} has no bf16. Set model.dtype=fp16.")
        if wanted != "auto":
            return wanted
        if self.gpu is None:
            return "fp32"
        return "bf16" if self.ampere else "fp16"

    def rates(self, dtype: str) -> Rates:
        """Return the rates that the estimate assumes where the recipe gives none."""
        disk_gb_per_s = DISK_GB_PER_S / min(self.ranks, self.per_node)
        if self.gpu is None:
            return replace(CPU_RATES, disk_gb_per_s=disk_gb_per_s)
        known_name = _known_name(self.gpu)
        spec = KNOWN_GPUS[known_name] if known_name else UNKNOWN_GPU
        sustained = SUSTAINED_TFLOPS_ON_GEFORCE if spec.geforce else SUSTAINED_TFLOPS
        tflops: float = round(sustained * spec.tflops)
        if dtype == "fp32":
            tflops /= FP32_SLOWDOWN
        memory_gb_per_s = round(SUSTAINED_BANDWIDTH * spec.memory_gb_per_s)
        return Rates(tflops, memory_gb_per_s, spec.link_gb_per_s, disk_gb_per_s=disk_gb_per_s)

    def __str__(self) -> str:
        return f"{self.ranks} × {self.gpu or 'CPU rank'}"


def gpu_ranks(name: str, ranks: int) -> Target:
    """Return `ranks` of a known GPU, however its name is spelt.

    A size such as `48GiB` stands for any GPU of that size that has bf16.
    """
    size = re.fullmatch(r"(\d+(?:\.\d+)?)\s*GiB", name, re.IGNORECASE)
    if size:
        return Target(name, ranks, capacity_mib=float(size[1]) * 1024)
    known_name = _known_name(name)
    if known_name is None:
        raise UserError(
            f"Unknown GPU {name}.{did_you_mean(name, KNOWN_GPUS)} "
            f"Give a size such as 48GiB, or: {', '.join(KNOWN_GPUS)}."
        )
    spec = KNOWN_GPUS[known_name]
    return Target(
        known_name,
        ranks,
        capacity_mib=spec.mib,
        ampere=spec.ampere,
        grouped_kernel=spec.grouped_kernel,
    )


def cpu_ranks(ranks: int) -> Target:
    """Return CPU ranks that share this machine's free RAM."""
    return Target(gpu=None, ranks=ranks, capacity_mib=free_host_mib() / ranks)


def free_host_mib() -> float:
    """Return the RAM that is free, within the container's limit if there is one."""
    free_bytes = psutil.virtual_memory().available
    try:
        limit_bytes = int(CONTAINER_MEMORY_LIMIT.read_text())
    except (OSError, ValueError):  # no such file, or the word "max"
        return free_bytes / 2**20
    return min(free_bytes, limit_bytes) / 2**20


def _known_name(name: str) -> str | None:
    wanted = _without_noise(name)
    for known_name in KNOWN_GPUS:
        if wanted == _without_noise(known_name):
            return known_name
    return SHORT_NAMES.get(wanted)


def _without_noise(name: str) -> str:
    return NAME_NOISE.sub("", name.lower())
