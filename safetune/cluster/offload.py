"""Copies between the device and host memory, on a stream of their own so as to overlap compute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from safetune.cluster.device import is_gpu, pinned_like
from safetune.cluster.rehearsal import overlapping
from safetune.cluster.topology import tell
from safetune.errors import first_line

# A call that makes the compute stream wait for some work. On a GPU the host goes on.
Wait = Callable[[], object]
TRIAL_ELEMENTS = 2**16


def finish_all(waits: list[Wait]) -> None:
    """Make each call, and empty the list, so that it keeps no tensor alive."""
    while waits:
        wait = waits.pop()
        wait()


@contextmanager
def beside_compute(stream: "torch.cuda.Stream | None") -> Iterator[list[Wait]]:
    """Queue the work inside on `stream`, after all compute so far.

    Yields a list of waits, which the caller may add to. Compute waits for the work only once that
    list is given to `finish_all`. With no stream, the work simply runs in order.
    """
    waits: list[Wait] = []
    if stream is None:
        with overlapping(waits):  # a rehearsal has no streams, and stands for a device that has
            yield waits
        return
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield waits
    done = stream.record_event()
    waits.append(lambda: torch.cuda.current_stream().wait_event(done))


class HostSlot:
    """A reusable place in host memory for one tensor. On CUDA it is pinned.

    Compute waits for each copy before its tensor on the device can be freed. `record_stream` would
    instead have the allocator keep that memory for as long as the host runs ahead of the GPU, which
    no plan can know.
    """

    def __init__(self, device: torch.device, stream: "torch.cuda.Stream | None") -> None:
        self.device = device
        self.stream = stream
        self.buffer = torch.empty(0, dtype=torch.uint8)
        self.held: torch.Tensor | None = None  # a view of the buffer, while the slot is full
        self._returning: torch.Tensor | None = None
        self._waits: list[Wait] = []

    @contextmanager
    def putting(self, tensor: torch.Tensor) -> Iterator[None]:
        """Copy `tensor` to the host during the work inside, which may read it."""
        if self.buffer.nbytes < tensor.nbytes:
            self.buffer = torch.empty(tensor.nbytes, dtype=torch.uint8)
            if self.stream is not None:
                self.buffer = pinned_like(self.buffer)
        self.held = self.buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._start_copy(source=tensor.detach(), target=self.held)
        try:
            yield
        finally:
            finish_all(self._waits)

    def start_return(self) -> None:
        """Start to copy the held tensor back to the device, ahead of `take`."""
        if self.held is not None and self._returning is None:
            self._returning = torch.empty_like(self.held, device=self.device)
            self._start_copy(source=self.held, target=self._returning)

    def take(self) -> torch.Tensor:
        """Return the held tensor on the device, and leave the slot empty."""
        self.start_return()
        tensor = self._returning
        assert tensor is not None, "nothing was put here"
        finish_all(self._waits)
        self.held = None
        self._returning = None
        return tensor

    def _start_copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        with beside_compute(self.stream) as self._waits:
            target.copy_(source, non_blocking=self.stream is not None)


def host_slots(device: torch.device, count: int) -> list[HostSlot]:
    """Return `count` empty slots that share one stream."""
    stream = copy_stream(device)
    return [HostSlot(device, stream) for _ in range(count)]


def there_and_back(slot: HostSlot, tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of a device tensor that has been to the host through `slot`."""
    with slot.putting(tensor):
        pass
    return slot.take()


def copy_stream(device: torch.device) -> "torch.cuda.Stream | None":
    """Return a stream for pinned copies. None on a CPU, or if a trial copy on it goes wrong."""
    if not is_gpu(device):
        return None
    try:
        slot = HostSlot(device, torch.cuda.Stream(device))
        sent = torch.arange(TRIAL_ELEMENTS, device=device)
        if torch.equal(there_and_back(slot, sent), sent):
            return slot.stream
        failure = "come back changed"
    except RuntimeError as error:
        failure = f"fail ({first_line(error)})"
    tell(f"Pinned copies {failure}, so what is offloaded moves without overlapping compute.")
    return None
