"""The cards that the GPU tests run on: real ones where there are any, and else those of simulator/."""

import os
import shutil
import sys
from pathlib import Path

import torch

SIMULATOR = Path(__file__).parent.parent / "simulator"
BUILT_FOR_CUDA = (Path(torch.__file__).parent / "lib/libtorch_cuda.so").exists()
REAL = BUILT_FOR_CUDA and torch.cuda.is_available()
USUAL = "a100-40gb"
MOST_RANKS = 3


def why_no_simulator():
    """None if it can be built here."""
    if BUILT_FOR_CUDA:
        return "the simulated card needs a CPU build of torch, and this one is built for CUDA"
    if not torch.__version__.startswith("2.13."):
        return f"the simulated card is written for torch 2.13, and this is {torch.__version__}"
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return f"the simulated card needs a C++ compiler, and there is no {compiler}"
    return None


def ranks(wanted):
    """As many of the wanted ranks as there are cards for."""
    return min(wanted, torch.cuda.device_count()) if REAL else wanted


def environment(card=USUAL, count=MOST_RANKS):
    """What to add to a process's environment, so that it has cards."""
    if REAL:
        return {}
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [
        folder for folder in inherited if folder and not Path(folder, "simulated_gpu").is_dir()
    ]
    return {
        "PYTHONPATH": os.pathsep.join([str(SIMULATOR), *others]),
        "SIMULATED_GPU_CARD": card,
        "SIMULATED_GPU_COUNT": str(count),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
    }


def simulators_report():
    """In a rank: the module with this process's races and host waits. None unless its card is simulated."""
    return sys.modules.get("simulated_gpu.report")


def check_for_races():
    if report := simulators_report():
        assert not report.races, "\n".join(["The simulated card found races:", *report.races])
