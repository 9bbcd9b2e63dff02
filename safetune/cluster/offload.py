"""Copies between the device and host memory, on a stream of their own so that they overlap compute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from safetune.cluster.device import is_gpu, pinned_like
from safetune.cluster.topology import tell
from safetune.errors import first_line

Waits = list[
    Callable[[], object]
]  # each makes the compute stream wait for something. The host goes on


@contextmanager
def beside_compute(stream: "torch.cuda.Stream | None") -> Iterator[Waits]:
    """What is started inside follows the compute so far. Later compute waits for it once the yielded calls are made."""
    waits: Waits = []
    if stream is None:
        yield waits
        return
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield waits
    done = stream.record_event()
    waits.append(lambda: torch.cuda.current_stream().wait_event(done))


class HostSlot:
    """A reusable place in host memory for one tensor. On CUDA it is pinned, and copies overlap compute.

    Compute waits for each copy before its tensor on the device can be freed. `record_stream` would instead have the
    allocator keep that memory for as long as the host runs ahead of the GPU, which no plan can know.
    """

    def __init__(self, device: torch.device, stream: "torch.cuda.Stream | None") -> None:
        self.device = device
        self.stream = stream
        self.buffer = torch.empty(0, dtype=torch.uint8)
        self.held: torch.Tensor | None = None
        self.returning: torch.Tensor | None = None
        self.waits: Waits = []

    @contextmanager
    def putting(self, tensor: torch.Tensor) -> Iterator[None]:
        """Copies it to the host, while the work inside may read it."""
        if self.buffer.nbytes < tensor.nbytes:
            self.buffer = torch.empty(tensor.nbytes, dtype=torch.uint8)
            if self.stream is not None:
                self.buffer = pinned_like(self.buffer)
        self.held = self.buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._start_copy(tensor.detach(), self.held)
        try:
            yield
        finally:
            self._finish_copy()

    def start_return(self) -> None:
        if self.held is not None and self.returning is None:
            self.returning = torch.empty_like(self.held, device=self.device)
            self._start_copy(self.held, self.returning)

    def take(self) -> torch.Tensor:
        self.start_return()
        tensor = self.returning
        assert tensor is not None, "nothing was put here"
        self._finish_copy()
        self.held = self.returning = None
        return tensor

    def _start_copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        with beside_compute(self.stream) as self.waits:
            target.copy_(source, non_blocking=self.stream is not None)

    def _finish_copy(self) -> None:
        while self.waits:
            self.waits.pop()()


def host_slots(device: torch.device, count: int) -> list[HostSlot]:
    stream = copy_stream(device)
    return [HostSlot(device, stream) for _ in range(count)]


def there_and_back(slot: HostSlot, tensor: torch.Tensor) -> torch.Tensor:
    with slot.putting(tensor):
        pass
    return slot.take()


def copy_stream(device: torch.device) -> "torch.cuda.Stream | None":
    """A stream for pinned copies, if a tensor comes back whole by it."""
    if not is_gpu(device):
        return None
    try:
        slot = HostSlot(device, torch.cuda.Stream(device))
        sent = torch.arange(2**16, device=device)
        if torch.equal(there_and_back(slot, sent), sent):
            return slot.stream
        cause = "come back changed"
    except RuntimeError as error:
        cause = f"fail ({first_line(error)})"
    tell(f"Pinned copies {cause}, so what is offloaded moves without overlapping compute.")
    return None
