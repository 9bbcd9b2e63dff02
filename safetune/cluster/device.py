"""What training does differently on CUDA and on a CPU. The allocators' counters are in memory/."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from safetune.cluster.cards import free_host_mib
from safetune.cluster.topology import tell, topology
from safetune.errors import UserError, first_line

CPU = torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def current_device() -> torch.device:
    if torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu":
        return torch.device("cuda", topology().local_rank)
    return CPU


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_gpu(device) else "cpu"


def toolkit_version() -> dict[str, str | None]:
    return {"cuda": torch.version.cuda}


def cure_for_an_unusable_gpu() -> str:
    driver = "Check CUDA_VISIBLE_DEVICES, and that the driver supports this CUDA."
    return driver if torch.version.cuda else "Install a CUDA build of torch."


def use_tf32(dtype: str, device: torch.device) -> None:
    if dtype != "fp32" or not is_ampere_or_later(device):
        here = f"{dtype} on {device_name(device)}"
        raise UserError(f"train.tf32 needs model.dtype=fp32 on an Ampere or later GPU, and this is {here}.")
    torch.set_float32_matmul_precision("high")


def has_flash_kernel(query: torch.Tensor) -> bool:
    return is_ampere_or_later(query.device) and suits_flash_kernel(query)


def suits_flash_kernel(query: torch.Tensor) -> bool:
    return query.element_size() == 2 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256


def fuses_grouped_heads(query: torch.Tensor) -> bool:
    """On CUDA only the flash kernel does. A CPU answers as an Ampere card would, so that plans hold for one."""
    narrow = query.shape[-1] <= 192  # for wider heads some cards have no backward kernel
    return narrow and query.element_size() == 2 and (not query.is_cuda or is_ampere_or_later(query.device))


def is_ampere_or_later(device: torch.device) -> bool:
    return is_gpu(device) and torch.cuda.get_device_capability(device) >= (8, 0)


def set_up(device: torch.device) -> None:
    """Select the device, and keep its allocator from fragmenting under ZeRO's gathers."""
    if is_gpu(device):
        if device.index >= torch.cuda.device_count():
            raise UserError(f"More ranks were started than the {torch.cuda.device_count()} visible GPUs.")
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new length of row
    elif "MALLOC_MMAP_THRESHOLD_" not in os.environ and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # Left to itself, glibc grew 4 GB of tensors to 23 GB resident. Below a huge page, mapping is slow.
        libc.mallopt(-3, 2**21)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 2**27)  # M_TRIM_THRESHOLD


def synchronize(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)


def free_bytes(device: torch.device, ranks_on_node: int) -> int:
    """What this rank could still take."""
    if not is_gpu(device):
        return int(free_host_mib() * 2**20 / ranks_on_node)
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without making the host wait for the GPU, which a copy from pageable memory would."""
    return tensor.pin_memory().to(device, non_blocking=True) if is_gpu(device) else tensor


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw from `seed` inside, and leave the stream outside as it was."""
    generators = [torch.default_generator, *([torch.cuda.default_generators[device.index]] if is_gpu(device) else [])]
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def beside_compute(stream: "torch.cuda.Stream | None") -> Iterator[list[Callable[[], object]]]:
    """What is started inside follows the compute so far. Later compute waits for it once the yielded calls are made."""
    waits: list[Callable[[], object]] = []
    if stream is None:
        yield waits
        return
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield waits
    done = stream.record_event()
    waits.append(lambda: torch.cuda.current_stream().wait_event(done))


class HostSlot:
    """A reusable place in host memory for one tensor. On CUDA it is pinned, and copies overlap compute."""

    def __init__(self, device: torch.device, stream: "torch.cuda.Stream | None") -> None:
        self.device, self.stream = device, stream
        self.buffer = torch.empty(0, dtype=torch.uint8)
        self.held: torch.Tensor | None = None
        self.returning: tuple[torch.Tensor, torch.cuda.Event | None] | None = None

    def put(self, tensor: torch.Tensor) -> None:
        if self.buffer.nbytes < tensor.nbytes:
            self.buffer = torch.empty(tensor.nbytes, dtype=torch.uint8, pin_memory=self.stream is not None)
        self.held = self.buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self.returning = None
        self._copy(tensor.detach(), self.held)

    def start_return(self) -> None:
        if self.held is not None and self.returning is None:
            tensor = torch.empty_like(self.held, device=self.device)
            self.returning = tensor, self._copy(self.held, tensor)

    def take(self) -> torch.Tensor:
        self.start_return()
        assert self.returning is not None, "nothing was put here"
        (tensor, arrived), self.returning, self.held = self.returning, None, None
        if arrived is not None:
            torch.cuda.current_stream().wait_event(arrived)
        return tensor

    def _copy(self, source: torch.Tensor, target: torch.Tensor) -> "torch.cuda.Event | None":
        if self.stream is None:
            target.copy_(source)
            return None
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            target.copy_(source, non_blocking=True)
        # The compute stream must not reuse this memory while the copy runs.
        (source if source.is_cuda else target).record_stream(self.stream)
        return self.stream.record_event()


def host_slots(device: torch.device, count: int) -> list[HostSlot]:
    stream = copy_stream(device)
    return [HostSlot(device, stream) for _ in range(count)]


def copy_stream(device: torch.device) -> "torch.cuda.Stream | None":
    """A stream for pinned copies, if a tensor comes back whole by it. Some hosts refuse to pin memory."""
    if not is_gpu(device):
        return None
    try:
        slot, sent = HostSlot(device, torch.cuda.Stream(device)), torch.arange(2**16, device=device)
        slot.put(sent)
        if torch.equal(slot.take(), sent):
            return slot.stream
        cause = "come back changed"
    except RuntimeError as error:
        cause = f"fail ({first_line(error)})"
    tell(f"Pinned copies {cause}, so what is offloaded moves without overlapping compute.")
    return None
