"""What training does differently on CUDA and on a CPU. The allocators' counters are in memory/."""

import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch

from safetune.cluster.cards import free_host_mib
from safetune.cluster.rehearsal import current_rehearsal
from safetune.cluster.topology import tell, topology
from safetune.compat.torch import has_cuda_kernels
from safetune.errors import UserError

CPU = torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def current_device() -> torch.device:
    if torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu":
        return torch.device("cuda", topology().local_rank)
    return CPU


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def is_simulated(device: torch.device) -> bool:
    """A CUDA device in a torch that has no CUDA kernels. Its memory counts as a card's, and its times are a CPU's."""
    return is_gpu(device) and not has_cuda_kernels()


def computes_on_a_gpu(device: torch.device) -> bool:
    return is_gpu(device) and not is_simulated(device)


def device_name(device: torch.device) -> str:
    if not is_gpu(device):
        return "cpu"
    name = torch.cuda.get_device_name(device)
    return f"simulated {name}" if is_simulated(device) else name


def toolkit_version() -> dict[str, str | None]:
    return {"cuda": torch.version.cuda}


def cure_for_an_unusable_gpu() -> str:
    driver = "Check CUDA_VISIBLE_DEVICES, and that the driver supports this CUDA."
    return driver if torch.version.cuda else "Install a CUDA build of torch."


def use_tf32(dtype: str, device: torch.device) -> None:
    if dtype != "fp32" or not is_ampere_or_later(device):
        here = f"{dtype} on {device_name(device)}"
        raise UserError(
            f"train.tf32 needs model.dtype=fp32 on an Ampere or later GPU, and this is {here}."
        )
    torch.set_float32_matmul_precision("high")


def has_flash_kernel(query: torch.Tensor) -> bool:
    """Return whether torch's flash kernel takes this query, [..., head_dim], on its device."""
    gpu = _gpu_behind(query.device)
    head_dim = query.shape[-1]
    suits_kernel = query.element_size() == 2 and head_dim % 8 == 0 and head_dim <= 256
    return gpu.exists and gpu.is_ampere_or_later and suits_kernel


def fuses_grouped_heads(query: torch.Tensor) -> bool:
    """On CUDA only the flash kernel does. A CPU answers as an Ampere card would, so that plans hold for one."""
    gpu = _gpu_behind(query.device)
    if gpu.exists and not gpu.is_ampere_or_later:
        return False
    narrow = query.shape[-1] <= 192  # for wider heads some cards have no backward kernel
    return narrow and query.element_size() == 2


class _Gpu(NamedTuple):
    exists: bool
    is_ampere_or_later: bool


def _gpu_behind(device: torch.device) -> _Gpu:
    """Describe the GPU whose kernels to choose. In a rehearsal the CPU stands for the target."""
    rehearsal = current_rehearsal()
    if rehearsal is not None:
        return _Gpu(rehearsal.target.gpu is not None, rehearsal.target.ampere)
    return _Gpu(is_gpu(device), is_ampere_or_later(device))


def is_ampere_or_later(device: torch.device) -> bool:
    return is_gpu(device) and torch.cuda.get_device_capability(device) >= (8, 0)


def set_up(device: torch.device) -> None:
    """Select the device, and keep its allocator from fragmenting under ZeRO's gathers."""
    if is_gpu(device):
        if device.index >= torch.cuda.device_count():
            raise UserError(
                f"More ranks were started than the {torch.cuda.device_count()} visible GPUs."
            )
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new length of row
    elif "MALLOC_MMAP_THRESHOLD_" not in os.environ and hasattr(
        libc := ctypes.CDLL(None), "mallopt"
    ):
        # Left to itself, glibc grew 4 GB of tensors to 23 GB resident. Below a huge page, mapping is slow.
        libc.mallopt(-3, 2**21)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 2**27)  # M_TRIM_THRESHOLD


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)


def release_cache(device: torch.device) -> None:
    """Give back to the device what finished jobs have left with its allocator."""
    gc.collect()
    if is_gpu(device):
        torch.cuda.empty_cache()


def free_bytes(device: torch.device, ranks_on_node: int) -> int:
    """What this rank could still take."""
    if not is_gpu(device):
        return int(free_host_mib() * 2**20 / ranks_on_node)
    return (
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
    )


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without making the host wait for the GPU, which a copy from pageable memory would."""
    if not is_gpu(device):
        return tensor
    return pin_if_allowed(torch.Tensor.pin_memory, tensor).to(device, non_blocking=True)


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    """A host buffer of this one's size, with no values."""
    return pin_if_allowed(torch.empty_like, tensor, pin_memory=True)


def pin_if_allowed(
    pin: Callable[..., torch.Tensor], tensor: torch.Tensor, *args: object, **options: object
) -> torch.Tensor:
    """What `pin` makes of a host tensor, or past the system's limit on locked memory the tensor itself."""
    try:
        return pin(tensor, *args, **options)
    except RuntimeError:
        _tell_of_pageable_memory()
        return tensor


@cache
def _tell_of_pageable_memory() -> None:
    tell(
        "No more host memory can be pinned, so some copies to and from the GPU make the host wait. That costs time."
    )


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw from `seed` inside, and leave the stream outside as it was."""
    generators = [
        torch.default_generator,
        *([torch.cuda.default_generators[device.index]] if is_gpu(device) else []),
    ]
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
