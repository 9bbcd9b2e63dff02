"""Slots that keep a block's input in a file, for when all of them would not fit in host memory."""

import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from io import FileIO

import torch

from safetune.cluster.offload import HostSlot, copy_stream
from safetune.cluster.rehearsal import current_rehearsal, report_disk
from safetune.cluster.staging import DISK_THREAD, StagingBuffer
from safetune.disk import cache_folder, explaining_a_failed_write
from safetune.errors import SafetuneError

# A block has two slots. Its neighbours use other buffers, so the disk works beside the device.
PASSAGES = 4


class Passage:
    """The buffer in host memory through which several slots' tensors pass, one slot's at a time."""

    def __init__(self, device: torch.device, thread: ThreadPoolExecutor) -> None:
        self.user: SpillSlot | None = None  # whose bytes it has, or is getting
        self._staging = StagingBuffer(0, device)
        self._device = device
        self._thread = thread
        self._pending: Future[None] | None = None

    def free_buffer(self, nbytes: int) -> StagingBuffer:
        """Wait until the buffer may be overwritten, and return it with at least this size."""
        self.wait()
        if len(self._staging.tensor) < nbytes:
            self._staging = StagingBuffer(nbytes, self._device)
        return self._staging

    def start(self, slot: "SpillSlot", *, writing: bool) -> None:
        """Start to write the buffer to the slot's file, or to read it from there."""
        self.wait()
        self.user = slot
        report_disk(slot.nbytes, is_spill=True)
        if current_rehearsal() is None:
            work = _write if writing else _read
            self._pending = self._thread.submit(work, slot.file, slot.staging, slot.nbytes)

    def wait(self) -> None:
        """Make the host wait for the disk. A fault of it is raised here."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            with explaining_a_failed_write(cache_folder("activations")):
                pending.result()


class SpillSlot(HostSlot):
    """A `HostSlot` that borrows its buffer. Its tensors go on to a file while compute goes on."""

    staging: StagingBuffer

    def __init__(
        self, device: torch.device, stream: "torch.cuda.Stream | None", passage: Passage
    ) -> None:
        super().__init__(device, stream)
        self.nbytes = 0
        self._passage = passage

    @cached_property
    def file(self) -> FileIO:
        """A private file with no name, which the system removes however the job ends."""
        folder = cache_folder("activations")
        with explaining_a_failed_write(folder):
            folder.mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def make_room(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.staging = self._passage.free_buffer(nbytes)
        self.buffer = self.staging.tensor

    def start_put(self, tensors: Sequence[torch.Tensor]) -> None:
        super().start_put(tensors)
        self.staging.note_copy(self.stream)
        self._passage.start(self, writing=True)

    def start_return(self) -> None:
        """Start to read the tensors into host memory. They go to the device only in `take`."""
        if self.held and self._passage.user is not self:
            self.finish_put()
            self._passage.start(self, writing=False)

    def take(self) -> list[torch.Tensor]:
        self.start_return()
        self._passage.wait()
        super().start_return()
        self.staging.note_copy(self.stream)
        return super().take()


def spill_slots(device: torch.device, count: int) -> list[HostSlot]:
    """Return `count` empty slots that share one stream, one thread and a few buffers."""
    stream = copy_stream(device)
    thread = ThreadPoolExecutor(1, thread_name_prefix=DISK_THREAD)
    passages = [Passage(device, thread) for _ in range(PASSAGES)]
    return [SpillSlot(device, stream, passages[index % PASSAGES]) for index in range(count)]


def _write(file: FileIO, staging: StagingBuffer, nbytes: int) -> None:
    unwritten = staging.host_bytes()[:nbytes]
    file.seek(0)
    while unwritten:
        unwritten = unwritten[file.write(unwritten) :]


def _read(file: FileIO, staging: StagingBuffer, nbytes: int) -> None:
    unfilled = staging.host_bytes()[:nbytes]
    file.seek(0)
    while unfilled:
        count = file.readinto(unfilled)
        if not count:
            raise SafetuneError(f"The disk of {cache_folder('activations')} has lost some data.")
        unfilled = unfilled[count:]
