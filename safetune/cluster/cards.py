"""The hardware that a job is sized for."""

import re
from dataclasses import dataclass

import psutil

from safetune.errors import UserError, did_you_mean

# MiB that torch can see, which is less than nvidia-smi shows; the maker's dense 16-bit TFLOPS; and the GB/s that we
# assume a rank sends within a node. docs/cards.md has the source of each.
_CARDS = {
    "t4": (14_909, 65, 6),
    "v100-16": (16_148, 125, 100),
    "v100-32": (32_501, 125, 100),
    "a10": (22_521, 125, 15),
    "a10g": (22_521, 70, 9),
    "l4": (22_562, 121, 9),
    "a40": (45_465, 150, 15),
    "l40": (45_465, 181, 15),
    "l40s": (45_486, 362, 15),
    "a6000": (48_058, 155, 15),
    "rtx6000ada": (45_496, 364, 15),
    "rtx3080": (10_014, 60, 9),
    "rtx3080ti": (12_040, 68, 9),
    "rtx3090": (24_259, 71, 9),
    "rtx4090": (24_074, 165, 9),
    "rtx5090": (32_112, 209, 18),
    "a100-40": (40_326, 312, 200),
    "a100-80": (81_049, 312, 200),
    "h100-80": (81_079, 989, 350),
    "h200": (143_052, 989, 350),
    "b200": (182_631, 2250, 650),
}
CARDS = {name: mib for name, (mib, _, _) in _CARDS.items()}
UNKNOWN_CARD = 0, 150, 15
SUSTAINED = 0.5  # of the maker's figure, over a step with all that is not a matrix product
BEFORE_AMPERE = "t4", "v100-16", "v100-32"
SHORT_NAMES = {"h100": "h100-80", "v100": "v100-16"}
# Allowances for what is not a tensor. They are assumptions: see docs/memory.md.
CONTEXT_MIB = 500
NCCL_MIB = 500
FRAGMENTATION = 0.05
PROCESS_MIB = {"cpu": 700, "gpu": 2500}


@dataclass(frozen=True)
class Rates:
    """What the estimate of time assumes of a rank. Each has a key of its name in `hardware`."""

    tflops: float
    link_gb_per_s: float
    network_gb_per_s: float = 12  # one link of 100 Gb/s a node
    offload_gb_per_s: float = 12
    operations_per_s: float = 40_000


CPU_RATES = Rates(0.06, 1, 1, 5)


@dataclass(frozen=True)
class Target:
    gpu: str | None  # None for CPU ranks
    ranks: int
    capacity_mib: float  # what one rank may use
    ampere: bool = True  # of compute capability 8.0 or later. Older cards have no bf16, TF32 or flash attention
    host_mib: float | None = (
        None  # a rank's share of its node's free RAM. None for hardware that is only named
    )
    per_node: int = 8  # ranks

    def allowance_mib(self, peak_mib: float) -> float:
        if self.gpu is None:
            return PROCESS_MIB["cpu"]
        return CONTEXT_MIB + (NCCL_MIB if self.ranks > 1 else 0) + FRAGMENTATION * peak_mib

    def tensor_room_mib(self, total_mib: float) -> float:
        """The largest peak that fits in `total_mib` together with its allowance."""
        return (total_mib - self.allowance_mib(0)) / (1 + FRAGMENTATION if self.gpu else 1)

    def dtype_for(self, wanted: str) -> str:
        if wanted == "bf16" and not self.ampere:
            raise UserError(f"{self.gpu} has no bf16. Set model.dtype=fp16.")
        best = "bf16" if self.ampere else "fp16"
        return wanted if wanted != "auto" else best if self.gpu else "fp32"

    def rates(self, dtype: str) -> Rates:
        if self.gpu is None:
            return CPU_RATES
        _, tflops, link = _CARDS.get(_known(self.gpu) or "", UNKNOWN_CARD)
        return Rates(SUSTAINED * tflops / (8 if dtype == "fp32" else 1), link)

    def __str__(self) -> str:
        return f"{self.ranks} × {self.gpu or 'CPU rank'}"


def _plain(name: str) -> str:
    return re.sub(
        r"simulated|nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|generation|gb\b|[^a-z0-9]",
        "",
        name.lower(),
    )


def _known(name: str) -> str | None:
    return next(
        (
            card
            for card in CARDS
            if _plain(name) == _plain(card) or SHORT_NAMES.get(_plain(name)) == card
        ),
        None,
    )


def named_card(name: str, ranks: int) -> Target:
    """A known card however it is spelt, or by its size, such as `48GiB`, any card that has bf16."""
    if size := re.fullmatch(r"(\d+(?:\.\d+)?)\s*GiB", name, re.IGNORECASE):
        return Target(name, ranks, float(size[1]) * 1024)
    if card := _known(name):
        return Target(card, ranks, CARDS[card], ampere=card not in BEFORE_AMPERE)
    raise UserError(
        f"Unknown GPU {name}.{did_you_mean(name, CARDS)} Give a size such as 48GiB, or: {', '.join(CARDS)}."
    )


def free_host_mib() -> float:
    """RAM that is free, within the container's limit if there is one."""
    free = psutil.virtual_memory().available
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            return min(free, int(file.read())) / 2**20
    except (OSError, ValueError):
        return free / 2**20


def cpu_ranks(ranks: int) -> Target:
    return Target(None, ranks, free_host_mib() / ranks)
