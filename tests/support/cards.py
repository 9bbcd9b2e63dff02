"""The GPUs that the GPU tests run on: real ones where there are any, and else simulated ones."""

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
    """Return why the simulator cannot be built here, or None if it can."""
    if BUILT_FOR_CUDA:
        return "the simulated card needs a CPU build of torch, and this one is built for CUDA"
    if not torch.__version__.startswith("2.13."):
        return f"the simulated card is written for torch 2.13, and this is {torch.__version__}"
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return f"the simulated card needs a C++ compiler, and there is no {compiler}"
    return None


def ranks(wanted):
    """Return as many of the wanted ranks as there are GPUs for."""
    if REAL:
        return min(wanted, torch.cuda.device_count())
    return wanted


def environment(card=USUAL, count=MOST_RANKS):
    """Return what to add to a process's environment, so that it has GPUs."""
    if REAL:
        return {}
    python_path = [str(SIMULATOR)]
    for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        is_a_simulator = Path(folder, "simulated_gpu").is_dir()
        if folder and not is_a_simulator:
            python_path.append(folder)
    return {
        "PYTHONPATH": os.pathsep.join(python_path),
        "SIMULATED_GPU_CARD": card,
        "SIMULATED_GPU_COUNT": str(count),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
    }


def simulators_report():
    """Return the module with this rank's races and host waits, or None with no simulated GPU."""
    return sys.modules.get("simulated_gpu.report")


def check_for_races():
    report = simulators_report()
    if report is not None:
        assert not report.races, "\n".join(["The simulated card found races:", *report.races])
