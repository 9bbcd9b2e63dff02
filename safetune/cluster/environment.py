"""Settings that libraries read when they are imported or first used."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from safetune.cluster.topology import topology
from safetune.compat.versions import allocator_settings, allocator_variable


def configure(cpu: bool = False) -> None:
    """Set the libraries' environment variables. Call this before importing torch.

    `cpu` hides all GPUs. Apart from that, whatever the user has set stays.
    """
    if cpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # which every torch reads
        settings = os.environ.get("PYTORCH_ALLOC_CONF", allocator_settings())
        os.environ[allocator_variable()] = settings
    ranks_on_node = topology().local_size
    if ranks_on_node:  # DeepSpeed's launcher lets every rank take every core
        os.environ.setdefault("OMP_NUM_THREADS", threads_for_each(ranks_on_node))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # fewer page faults for large CPU tensors
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the CPU meter logs each reading


def threads_for_each(ranks: int) -> str:
    """Return the value of OMP_NUM_THREADS that shares this process's cores among `ranks`."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return str(max(cores // ranks, 1))


def quieten() -> None:
    """Silence the libraries' warnings and logs, unless SAFETUNE_VERBOSE is set."""
    if os.environ.get("SAFETUNE_VERBOSE"):
        return
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if topology().local_rank > 0:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Speed up the imports of the large libraries inside the block, by about three seconds."""
    gc.disable()  # imports make a million objects that never die
    # DeepSpeed's autotuner, which we never run, imports mlflow if it can.
    hide_mlflow = "mlflow" not in sys.modules
    if hide_mlflow:
        sys.modules["mlflow"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide_mlflow:
            del sys.modules["mlflow"]
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings end the process with a page of leaks
        gc.enable()
