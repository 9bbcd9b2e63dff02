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
    """Call before importing torch. Whatever the user has set stays."""
    if cpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # which every torch reads
        os.environ[allocator_variable()] = os.environ.get(
            "PYTORCH_ALLOC_CONF", allocator_settings()
        )
    if ranks := topology().local_size:  # DeepSpeed's launcher lets every rank take every core
        os.environ.setdefault("OMP_NUM_THREADS", threads_for_each(ranks))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # fewer page faults for large CPU tensors
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the CPU meter logs each reading


def threads_for_each(ranks: int) -> str:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return str(max(cores // ranks, 1))


def quieten() -> None:
    """Keep each rank's libraries from talking. SAFETUNE_VERBOSE=1 lets them."""
    if os.environ.get("SAFETUNE_VERBOSE"):
        return
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if topology().local_rank:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Saves each process three seconds."""
    gc.disable()  # imports make a million objects that never die
    hidden = (
        "mlflow" not in sys.modules
    )  # DeepSpeed's autotuner, which we never run, imports it if it can
    if hidden:
        sys.modules["mlflow"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["mlflow"]
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings end the process with a page of leaks
        gc.enable()
