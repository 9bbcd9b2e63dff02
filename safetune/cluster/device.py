"""What training does differently on CUDA and on a CPU. The allocators' counters are in memory/."""

import ctypes
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from safetune.cluster.gpus import GROUPED_KERNEL_MAJORS, free_host_mib
from safetune.cluster.rehearsal import current_rehearsal
from safetune.cluster.topology import tell, topology
from safetune.compat.torch import has_cuda_kernels
from safetune.errors import UserError

CPU = torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

AMPERE_CAPABILITY = (8, 0)
GROUPED_PRODUCT_ALIGNMENT = 16  # bytes
MAX_FLASH_HEAD_DIM = 256
MAX_GROUPED_HEAD_DIM = 192  # for wider heads some GPUs have no backward kernel

# The numbers of glibc's `mallopt` parameters.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def current_device() -> torch.device:
    """Return the device that this rank computes on."""
    if torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu":
        return torch.device("cuda", topology().local_rank)
    return CPU


def is_gpu(device: torch.device) -> bool:
    """Whether this is a CUDA device, real or simulated."""
    return device.type == "cuda"


def is_simulated(device: torch.device) -> bool:
    """Whether this is a CUDA device in a torch that has no CUDA kernels.

    Its memory counts as a GPU's, and its times are a CPU's.
    """
    return is_gpu(device) and not has_cuda_kernels()


def computes_on_a_gpu(device: torch.device) -> bool:
    """Whether this is a real GPU."""
    return is_gpu(device) and not is_simulated(device)


def is_ampere_or_later(device: torch.device) -> bool:
    """Whether this is a GPU that has bf16, TF32 and flash attention."""
    return is_gpu(device) and torch.cuda.get_device_capability(device) >= AMPERE_CAPABILITY


def has_grouped_kernel(device: torch.device) -> bool:
    """Whether this is a GPU on which torch's grouped product can be one kernel."""
    return is_gpu(device) and torch.cuda.get_device_capability(device)[0] in GROUPED_KERNEL_MAJORS


def device_name(device: torch.device) -> str:
    """Return "cpu", or the GPU's name as its driver gives it."""
    if not is_gpu(device):
        return "cpu"
    name = torch.cuda.get_device_name(device)
    if is_simulated(device):
        return f"simulated {name}"
    return name


def toolkit_version() -> dict[str, str | None]:
    """Return the version of CUDA that torch was built with, under its name."""
    return {"cuda": torch.version.cuda}


def cure_for_an_unusable_gpu() -> str:
    """Return advice for a machine that has a GPU which torch does not see."""
    if not torch.version.cuda:
        return "Install a CUDA build of torch."
    return "Check CUDA_VISIBLE_DEVICES, and that the driver supports this CUDA."


def use_tf32(dtype: str, device: torch.device) -> None:
    """Let fp32 products use TF32, or refuse where that would do nothing."""
    if dtype != "fp32" or not is_ampere_or_later(device):
        raise UserError(
            "train.tf32 needs model.dtype=fp32 on an Ampere or later GPU, "
            f"and this is {dtype} on {device_name(device)}."
        )
    torch.set_float32_matmul_precision("high")


def has_flash_kernel(query: torch.Tensor) -> bool:
    """Whether torch's flash kernel takes this query, [..., head_dim], on its device."""
    gpu = _gpu_behind(query.device)
    head_dim = query.shape[-1]
    head_fits = head_dim % 8 == 0 and head_dim <= MAX_FLASH_HEAD_DIM
    return gpu.exists and gpu.is_ampere_or_later and query.element_size() == 2 and head_fits


def fuses_grouped_heads(query: torch.Tensor) -> bool:
    """Whether a fused kernel takes this query, [..., head_dim], with fewer heads of keys.

    On CUDA only the flash kernel does. A CPU answers as an Ampere GPU would, so that plans hold
    for one.
    """
    gpu = _gpu_behind(query.device)
    if gpu.exists and not gpu.is_ampere_or_later:
        return False
    return query.shape[-1] <= MAX_GROUPED_HEAD_DIM and query.element_size() == 2


def has_grouped_product(device: torch.device, dtype: torch.dtype, widths: Iterable[int]) -> bool:
    """Whether torch's grouped product is fast here, for matrices whose sides have these `widths`.

    Without its kernel it waits for its offsets and launches a product for each group. That costs a
    CPU nothing.
    """
    gpu = _gpu_behind(device)
    if not gpu.exists:
        return True
    is_aligned = all(width * dtype.itemsize % GROUPED_PRODUCT_ALIGNMENT == 0 for width in widths)
    return gpu.has_grouped_kernel and dtype == torch.bfloat16 and is_aligned


def fuses_attention_dropout(query: torch.Tensor) -> bool:
    """Whether a fused attention kernel applies dropout on this query's device. A CPU's does not."""
    return _gpu_behind(query.device).exists


def stands_for_a_gpu(device: torch.device) -> bool:
    """Whether this is a GPU, or the CPU in a rehearsal for one."""
    return _gpu_behind(device).exists


class _GpuTraits(NamedTuple):
    exists: bool
    is_ampere_or_later: bool
    has_grouped_kernel: bool


def _gpu_behind(device: torch.device) -> _GpuTraits:
    """Describe the GPU whose kernels to choose. In a rehearsal the CPU stands for the target."""
    rehearsal = current_rehearsal()
    if rehearsal is not None:
        target = rehearsal.target
        return _GpuTraits(target.gpu is not None, target.ampere, target.grouped_kernel)
    return _GpuTraits(is_gpu(device), is_ampere_or_later(device), has_grouped_kernel(device))


def set_up(device: torch.device) -> None:
    """Select the device, and keep its allocator from fragmenting under ZeRO's gathers."""
    if not is_gpu(device):
        _tune_malloc()
        return
    visible = torch.cuda.device_count()
    if device.index >= visible:
        raise UserError(f"More ranks were started than the {visible} visible GPUs.")
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new length of row


def _tune_malloc() -> None:
    """Left to itself, glibc lets 4 GB of tensors grow to 23 GB resident."""
    if "MALLOC_MMAP_THRESHOLD_" in os.environ:
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(M_MMAP_THRESHOLD, 2**21)  # below a huge page, mapping is slow
        libc.mallopt(M_TRIM_THRESHOLD, 2**27)


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that is queued."""
    if is_gpu(device):
        torch.cuda.synchronize(device)


def release_cache(device: torch.device) -> None:
    """Give back to the device what finished jobs have left with its allocator."""
    gc.collect()
    if is_gpu(device):
        torch.cuda.empty_cache()


def free_bytes(device: torch.device, ranks_on_node: int) -> int:
    """Return how much memory this rank could still take."""
    if not is_gpu(device):
        return int(free_host_mib() * 2**20 / ranks_on_node)
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + cached


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor without making the host wait, as a copy from pageable memory would."""
    if not is_gpu(device):
        return tensor
    return pin_if_allowed(torch.Tensor.pin_memory, tensor).to(device, non_blocking=True)


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return an uninitialised pinned buffer like this host tensor, or the tensor if none fits."""
    return pin_if_allowed(torch.empty_like, tensor, pin_memory=True)


def pin_if_allowed(
    pin: Callable[..., torch.Tensor], tensor: torch.Tensor, *args: object, **options: object
) -> torch.Tensor:
    """Return `pin(tensor, ...)`, or past the system's limit on locked memory the tensor itself."""
    try:
        return pin(tensor, *args, **options)
    except RuntimeError:
        _tell_once_of_pageable_memory()
        return tensor


@cache
def _tell_once_of_pageable_memory() -> None:
    tell(
        "No more host memory can be pinned, so some copies to and from the GPU make the host "
        "wait. That costs time."
    )


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw random numbers from `seed` inside the block, and restore the generators after it."""
    generators = [torch.default_generator]
    if is_gpu(device):
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
