"""Which GPUs this machine has, and how many ranks to start. It imports torch only if there may be any."""

import glob
import json
import os
import shutil
import subprocess
import sys

from safetune.cluster.launch import is_first_rank, under_a_launcher
from safetune.errors import UserError

# In a child, so that the launcher holds no CUDA context of its own.
_LIST_GPUS = (
    "import json, torch; cards = range(torch.cuda.device_count() * torch.cuda.is_available());"
    "print(json.dumps([(p.name, p.total_memory / 2**20) for p in map(torch.cuda.get_device_properties, cards)]))"
)


def nvidia_smi(*arguments: str) -> str:
    """What `nvidia-smi` prints, or nothing where it is absent or finds no GPU."""
    if not shutil.which("nvidia-smi"):
        return ""
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def has_nvidia_card() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*") or nvidia_smi("-L").startswith("GPU"))


def visible_gpus() -> list[tuple[str, float]]:
    """The name and MiB of each GPU that torch can use."""
    if not has_nvidia_card():
        return []
    done = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else []


def choose_ranks(named_gpu: str | None, named_count: int | None, asked: int | None, cpu: bool) -> tuple[int, bool]:
    """How many ranks to start, and whether on the CPU."""
    if asked is not None and asked < 1:
        raise UserError(f"--num_gpus must be at least 1, not {asked}.")
    if under_a_launcher() and asked not in (None, int(os.environ["WORLD_SIZE"])):
        raise UserError(f"--num_gpus is {asked}, but the launcher started {os.environ['WORLD_SIZE']} ranks.")
    if not cpu and (gpus := len(visible_gpus())):
        if not under_a_launcher() and (asked or 0) > gpus:
            raise UserError(f"--num_gpus is {asked}, but {gpus} are visible.")
        return asked or gpus, False
    if not cpu and has_nvidia_card():
        raise UserError("This machine has a GPU, but torch cannot use it. Run `safetune doctor`, or pass --cpu.")
    if not cpu and named_gpu:
        raise UserError(
            f"This recipe is written for {named_count or 1} × {named_gpu}, and CUDA is not usable here. "
            "`safetune plan` and `safetune rehearse` size it without a GPU, `safetune train quickstart` "
            "trains a small model, and --cpu tries this one on the CPU."
        )
    if not cpu and is_first_rank():
        print("No GPU is visible, so this runs on the CPU.", file=sys.stderr)
    return asked or (1 if named_gpu else named_count) or 1, True
