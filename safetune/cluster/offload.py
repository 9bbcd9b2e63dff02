"""Copies between the device and host memory, on a stream of their own so as to overlap compute."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from safetune.cluster.device import is_gpu, pinned_like
from safetune.cluster.rehearsal import overlapping
from safetune.cluster.topology import tell
from safetune.errors import first_line

# A call that makes the compute stream wait for some work. On a GPU the host goes on.
Wait = Callable[[], object]
TRIAL_ELEMENTS = 2**16
ALIGNMENT = 8  # bytes, so that a tensor of any dtype can follow another in one buffer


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
    """A reusable place in host memory for some tensors. On CUDA it is pinned.

    Compute waits for each copy before its tensor on the device can be freed. `record_stream` would
    instead have the allocator keep that memory for as long as the host runs ahead of the GPU, which
    no plan can know.
    """

    def __init__(self, device: torch.device, stream: "torch.cuda.Stream | None") -> None:
        self.device = device
        self.stream = stream
        self.buffer = torch.empty(0, dtype=torch.uint8)
        self.held: list[torch.Tensor] = []  # views of the buffer, while the slot is full
        self._leaving: list[torch.Tensor] = []
        self._returning: list[torch.Tensor] = []
        self._waits: list[Wait] = []

    @contextmanager
    def putting(self, tensor: torch.Tensor) -> Iterator[None]:
        """Copy `tensor` to the host during the work inside, which may read it."""
        self.start_put([tensor])
        try:
            yield
        finally:
            self.finish_put()

    def start_put(self, tensors: Sequence[torch.Tensor]) -> None:
        """Start to copy these tensors to the host. They stay on the device until `finish_put`."""
        sizes = [math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT for tensor in tensors]
        total = sum(sizes)
        self.make_room(total)
        self.held = list(map(_laid_out_like, tensors, self.buffer[:total].split(sizes)))
        self._leaving = [tensor.detach() for tensor in tensors]
        self._start_copies(sources=self._leaving, targets=self.held)

    def make_room(self, nbytes: int) -> None:
        """Have `buffer` ready to take so many bytes."""
        if self.buffer.nbytes < nbytes:
            self.buffer = torch.empty(nbytes, dtype=torch.uint8)
            if self.stream is not None:
                self.buffer = pinned_like(self.buffer)

    def finish_put(self) -> None:
        """Have compute wait for the copies to the host, and let go of their sources."""
        finish_all(self._waits)
        self._leaving = []

    def start_return(self) -> None:
        """Start to copy the held tensors back to the device, ahead of `take`."""
        if self.held and not self._returning:
            self.finish_put()
            self._returning = [torch.empty_like(held, device=self.device) for held in self.held]
            self._start_copies(sources=self.held, targets=self._returning)

    def take(self) -> list[torch.Tensor]:
        """Return the held tensors on the device, and leave the slot empty."""
        assert self.held, "nothing was put here"
        self.start_return()
        tensors = self._returning
        finish_all(self._waits)
        self.held = []
        self._returning = []
        return tensors

    def _start_copies(self, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        with beside_compute(self.stream) as self._waits:
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=self.stream is not None)


def _laid_out_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """View bytes as a tensor like this one, with its dimensions in the same order in memory.

    A copy between the two is then one transfer, and a kernel gets back the layout that it made.
    """
    dims = list(range(tensor.dim()))
    outermost_first = sorted(dims, key=tensor.stride, reverse=True)
    values = memory[: tensor.nbytes].view(tensor.dtype)
    shape = [tensor.shape[dim] for dim in outermost_first]
    return values.view(shape).movedim(dims, outermost_first)


def host_slots(device: torch.device, count: int) -> list[HostSlot]:
    """Return `count` empty slots that share one stream."""
    stream = copy_stream(device)
    return [HostSlot(device, stream) for _ in range(count)]


def there_and_back(slot: HostSlot, tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of a device tensor that has been to the host through `slot`."""
    with slot.putting(tensor):
        pass
    (returned,) = slot.take()
    return returned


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
