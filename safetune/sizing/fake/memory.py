"""Tensors that take no RAM, and a gauge that counts them."""

import ctypes
import mmap
import weakref
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

SMALLEST_MAPPED_BYTES = 2**16
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # older Pythons lack the name
_LIBC = ctypes.CDLL(None)


def untouched_zeros(size: int) -> torch.Tensor:
    """Return `size` zero bytes that take no RAM until they are written.

    They come from torch's own allocator, so any meter counts them.
    """
    data = torch.empty(size, dtype=torch.uint8)
    address = data.data_ptr()
    head_bytes = min(-address % mmap.PAGESIZE, size)
    page_bytes = (size - head_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
    tail_bytes = size - head_bytes - page_bytes
    # Whole pages go back to the kernel, which reads them as zeros. Only the two ends are written.
    first_page = ctypes.c_void_p(address + head_bytes)
    _LIBC.madvise(first_page, ctypes.c_size_t(page_bytes), mmap.MADV_DONTNEED)
    ctypes.memset(address, 0, head_bytes)
    ctypes.memset(address + head_bytes + page_bytes, 0, tail_bytes)
    return data


def mapped_zeros(size: int) -> torch.Tensor:
    """Return `size` zero bytes that take only address space.

    A plan uses these, since it may ask about a job far larger than this machine.
    """
    if size < SMALLEST_MAPPED_BYTES:
        return torch.zeros(size, dtype=torch.uint8)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class Use(Enum):
    """What a storage is for, as far as the parts of a plan tell uses apart."""

    GATHERED_WEIGHTS = auto()
    LOSS = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Peak:
    """The most bytes that were live at once, and what they were used for."""

    size: int = 0
    by_use: dict[Use, int] = field(default_factory=dict)


@dataclass
class _LiveStorage:
    use: Use
    size: int
    reference: weakref.ref  # its callback runs only if the reference outlives the storage


class StorageGauge:
    """A gauge that counts the storages it is shown, and knows what each peak consists of."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all that has been counted."""
        self.current_use = Use.OTHER  # of the storages that are added from now on
        self.peaks: dict[str, Peak] = {}  # by phase
        self._storages: dict[int, _LiveStorage] = {}
        self._live_by_use: Counter[Use] = Counter()
        self._live = 0
        self._peak = Peak()  # since the last reading

    def add(self, tensor: torch.Tensor, use: Use | None = None) -> None:
        """Count a tensor's storage until it is freed. With `use`, count it for that use."""
        storage = tensor.untyped_storage()
        key = id(storage)
        entry = self._storages.get(key)
        if entry is None:
            reference = weakref.ref(storage, lambda _: self._remove(key))
            entry = _LiveStorage(self.current_use, storage.nbytes(), reference)
            self._storages[key] = entry
            self._live_by_use[entry.use] += entry.size
            self._live += entry.size
        if use is not None:
            self._live_by_use[entry.use] -= entry.size
            self._live_by_use[use] += entry.size
            entry.use = use
        if self._live >= self._peak.size:
            self._peak = Peak(self._live, dict(self._live_by_use))

    def read(self, phase: str) -> tuple[int, int]:
        """Return the peak since the last reading, which `phase` took, and the bytes live now."""
        peak = self._peak
        if peak.size >= self.peaks.get(phase, Peak()).size:
            self.peaks[phase] = peak
        self._peak = Peak(self._live, dict(self._live_by_use))
        return peak.size, self._live

    def close(self) -> None:
        """Do nothing, since one gauge serves all the rehearsals of a plan."""

    def _remove(self, key: int) -> None:
        entry = self._storages.pop(key)
        self._live_by_use[entry.use] -= entry.size
        self._live -= entry.size
