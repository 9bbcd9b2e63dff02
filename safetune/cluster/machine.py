"""Which GPUs this machine has, and how many ranks to start.

It imports torch only in a child process, and only if there may be a GPU.
"""

import glob
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

from safetune.cluster.topology import tell, topology
from safetune.errors import UserError

NVIDIA_SMI_SECONDS = 20
PROBE_SECONDS = 180  # a first import of torch from a shared disk can take minutes
# What decides which GPUs a process sees, besides the driver and the installed packages.
GPU_VARIABLES = "CUDA_", "NVIDIA_", "LD_", "PYTHONPATH"
# In a child, so that the launcher holds no CUDA context. `init` raises why CUDA is unusable.
_LIST_GPUS = """
import gc, json, os
gc.disable()
import torch
torch.cuda.init()
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([(gpu.name, gpu.total_memory / 2**20, gpu.major) for gpu in gpus]), flush=True)
os._exit(0)
"""


class Gpu(NamedTuple):
    """A GPU that torch can use."""

    name: str
    mib: float
    major: int  # of its compute capability

    @property
    def ampere(self) -> bool:
        """Whether it is of compute capability 8.0 or later."""
        return self.major >= 8


class GpuProbe(NamedTuple):
    """What torch finds on this machine."""

    gpus: list[Gpu]
    failure: str = ""  # why torch cannot use a GPU that is there


class RankChoice(NamedTuple):
    """The ranks to start."""

    ranks: int
    on_cpu: bool


def nvidia_smi(*arguments: str) -> str:
    """Return what `nvidia-smi` prints, or nothing where it is absent or finds no GPU."""
    if not shutil.which("nvidia-smi"):
        return ""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS
        )
    except subprocess.TimeoutExpired:
        return ""
    if done.returncode != 0:
        return ""
    return done.stdout.strip()


def used_mib_by_gpu() -> dict[str, float]:
    """Return the memory in use by GPU UUID. One that does not tell, as under MIG, is left out."""
    table = nvidia_smi("--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits")
    return {uuid: float(used) for uuid, used in re.findall(r"(?m)^(\S+), (\d+)$", table)}


def has_nvidia_gpu() -> bool:
    """Whether the machine has an NVIDIA GPU, usable or not."""
    return bool(glob.glob("/dev/nvidia[0-9]*")) or nvidia_smi("-L").startswith("GPU")


def gpu_set_up() -> list[object] | None:
    """Return what `probe_gpus` depends on besides the installed packages, if that can be told."""
    cards = nvidia_smi(
        "--query-gpu=uuid,name,memory.total,driver_version,compute_mode,mig.mode.current",
        "--format=csv,noheader",
    )
    if not cards or "Enabled" in cards:  # the list does not show how MIG divides a card
        return None
    variables = {name: os.environ[name] for name in os.environ if name.startswith(GPU_VARIABLES)}
    return [cards, variables]


def probe_gpus() -> GpuProbe:
    """Ask torch, in a child process, which GPUs it can use."""
    if not has_nvidia_gpu():
        return GpuProbe([])
    command = [sys.executable, "-P", "-c", _LIST_GPUS]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return GpuProbe([], f"CUDA did not start in {PROBE_SECONDS} s")
    if done.returncode != 0:
        return GpuProbe([], _cause_of_failure(done))
    last_line = done.stdout.splitlines()[-1]
    return GpuProbe([Gpu(*fields) for fields in json.loads(last_line)])


def _cause_of_failure(probe: subprocess.CompletedProcess) -> str:
    """Return the last line of its output that names an exception, or else the very last."""
    lines = probe.stderr.strip().splitlines()
    if not lines:
        return f"the probe exited with code {probe.returncode}"
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    return (errors or lines)[-1].rstrip(".")


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that torch can use."""
    return probe_gpus().gpus


def choose_ranks(
    named_gpu: str | None,
    named_count: int | None,
    asked: int | None,
    cpu: bool,
    find_gpus: Callable[[], GpuProbe] = probe_gpus,
) -> RankChoice:
    """Decide how many ranks to start, and whether on the CPU.

    `named_gpu` and `named_count` are the recipe's `hardware`. `asked` is --num_gpus, and `cpu` is
    --cpu.
    """
    place = topology()
    if asked is not None and asked < 1:
        raise UserError(f"--num_gpus must be at least 1, not {asked}.")
    if place.launched and asked not in (None, place.size):
        raise UserError(f"--num_gpus is {asked}, but the launcher started {place.size} ranks.")

    if not cpu:
        probe = find_gpus()
        visible = len(probe.gpus)
        if visible:
            if asked is not None and asked > visible and not place.launched:
                raise UserError(f"--num_gpus is {asked}, but {visible} are visible.")
            return RankChoice(asked or visible, on_cpu=False)
        _fall_back_to_cpu(probe.failure, named_gpu, named_count)

    if asked is not None:
        return RankChoice(asked, on_cpu=True)
    if named_gpu:  # the recipe's count is of GPUs
        return RankChoice(1, on_cpu=True)
    return RankChoice(named_count or 1, on_cpu=True)


def _fall_back_to_cpu(failure: str, named_gpu: str | None, named_count: int | None) -> None:
    """Say that the job runs on the CPU, or refuse where the user must have expected a GPU."""
    if failure:
        raise UserError(
            f"There is a GPU, but torch cannot use it ({failure}). "
            "Run `safetune doctor`, or pass --cpu."
        )
    if named_gpu:
        raise UserError(
            f"This recipe is written for {named_count or 1} × {named_gpu}, and CUDA is not usable "
            "here. `safetune plan` and `safetune rehearse` size it without a GPU, "
            "`safetune train quickstart` trains a small model, and --cpu tries this one on the CPU."
        )
    tell("No GPU is visible, so this runs on the CPU.")
