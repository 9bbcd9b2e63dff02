"""Which GPUs this machine has, and how many ranks to start. It imports torch only if there may be any."""

import glob
import json
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from safetune.cluster.topology import tell, topology
from safetune.errors import UserError

PROBE_SECONDS = 180  # a first import of torch from a shared disk can take minutes
# In a child, so that the launcher holds no CUDA context of its own. `init` raises why CUDA is unusable.
_LIST_GPUS = (
    "import json, torch; torch.cuda.init();"
    "cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()));"
    "print(json.dumps([(p.name, p.total_memory / 2**20, p.major >= 8) for p in cards]))"
)


class Gpu(NamedTuple):
    name: str
    mib: float
    ampere: bool


def nvidia_smi(*arguments: str) -> str:
    """What `nvidia-smi` prints, or nothing where it is absent or finds no GPU."""
    if not shutil.which("nvidia-smi"):
        return ""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=20
        )
    except subprocess.TimeoutExpired:
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def used_mib_by_gpu() -> dict[str, float]:
    """By each card's UUID. A card that does not tell, as under MIG, is left out."""
    listed = nvidia_smi("--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits")
    return {card: float(used) for card, used in re.findall(r"(?m)^(\S+), (\d+)$", listed)}


def has_nvidia_card() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or nvidia_smi("-L").startswith("GPU"))


def probe_gpus() -> tuple[list[Gpu], str]:
    """The GPUs that torch can use. If the machine has a card and there are none, also the cause."""
    if not has_nvidia_card():
        return [], ""
    command = [sys.executable, "-P", "-c", _LIST_GPUS]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return [], f"CUDA did not start in {PROBE_SECONDS} s"
    if done.returncode:
        last_lines = done.stderr.strip().splitlines() or [
            f"the probe exited with code {done.returncode}"
        ]
        errors = [line for line in last_lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
        return [], (errors or last_lines)[-1].rstrip(".")
    return [Gpu(*card) for card in json.loads(done.stdout.splitlines()[-1])], ""


def visible_gpus() -> list[Gpu]:
    return probe_gpus()[0]


def choose_ranks(
    named_gpu: str | None, named_count: int | None, asked: int | None, cpu: bool
) -> tuple[int, bool]:
    """How many ranks to start, and whether on the CPU."""
    if asked is not None and asked < 1:
        raise UserError(f"--num_gpus must be at least 1, not {asked}.")
    if topology().launched and asked not in (None, topology().size):
        raise UserError(f"--num_gpus is {asked}, but the launcher started {topology().size} ranks.")
    cards, cause = ([], "") if cpu else probe_gpus()
    if gpus := len(cards):
        if not topology().launched and (asked or 0) > gpus:
            raise UserError(f"--num_gpus is {asked}, but {gpus} are visible.")
        return asked or gpus, False
    if cause:
        raise UserError(
            f"There is a GPU, but torch cannot use it ({cause}). Run `safetune doctor`, or pass --cpu."
        )
    if not cpu and named_gpu:
        raise UserError(
            f"This recipe is written for {named_count or 1} × {named_gpu}, and CUDA is not usable here. "
            "`safetune plan` and `safetune rehearse` size it without a GPU, `safetune train quickstart` "
            "trains a small model, and --cpu tries this one on the CPU."
        )
    if not cpu:
        tell("No GPU is visible, so this runs on the CPU.")
    return asked or (1 if named_gpu else named_count) or 1, True
