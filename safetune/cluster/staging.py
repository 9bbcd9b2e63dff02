"""Buffers in host memory, through which bytes pass between a file and the device."""

import torch

from safetune.cluster.device import is_gpu, pinned_like

DISK_THREAD = "safetune-disk"  # the name of the threads that read and write files for a pass


class StagingBuffer:
    """A reusable buffer that the device copies to or from, and that a thread reads or writes.

    On CUDA it is pinned. The device's copies run later than they are queued, so the buffer
    remembers the last one, and whoever wants its bytes waits for that.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.tensor = torch.empty(nbytes, dtype=torch.uint8)
        if is_gpu(device):
            self.tensor = pinned_like(self.tensor)
        self._device = device
        self._last_copy: torch.cuda.Event | None = None

    def copy_to(self, target: torch.Tensor, start: int) -> None:
        """Queue a copy of the bytes from `start` on into `target`, [bytes] on the device."""
        if self._last_copy is not None:  # it may be on another stream
            torch.cuda.current_stream().wait_event(self._last_copy)
        target.copy_(self.tensor[start : start + len(target)], non_blocking=is_gpu(self._device))
        self.note_copy(stream=None)

    def note_copy(self, stream: "torch.cuda.Stream | None") -> None:
        """Remember a copy to or from the buffer, just queued on this stream or the current one."""
        if is_gpu(self._device):
            self._last_copy = torch.cuda.Event(blocking=True)  # a thread that waits does not spin
            self._last_copy.record(stream or torch.cuda.current_stream())

    def host_bytes(self) -> memoryview:
        """Wait for the device's last copy, and return the buffer's bytes to read or write."""
        if self._last_copy is not None:
            self._last_copy.synchronize()
            self._last_copy = None
        return self.tensor.numpy().data
