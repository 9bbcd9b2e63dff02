"""Ranges of bytes in files that must not change while a job reads them."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from safetune.errors import SafetuneError

BYTES = "U8"


class Stamp(NamedTuple):
    """What tells a file's versions apart. A program can set its mtime back, but not its ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@dataclass(frozen=True)
class StampedFile:
    """One version of a file. Reading any other version of it is an error."""

    path: Path
    stamp: Stamp

    @classmethod
    def as_it_is(cls, path: Path) -> "StampedFile":
        """Return the present version of the file."""
        try:
            return cls(path.absolute(), Stamp.of(path.stat()))
        except OSError as error:
            raise _unusable(path, f"cannot be read ({error.strerror})") from None

    def check_unchanged(self) -> None:
        """Raise `SafetuneError` if the file is no longer this version."""
        self._compare(StampedFile.as_it_is(self.path).stamp)

    def read_into(self, out: memoryview, offset: int) -> None:
        """Fill `out` with the bytes from `offset` on, or raise `SafetuneError`.

        The file is not mapped: mapped pages count as resident, and reading those of a file that
        has shrunk kills the process.
        """
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(offset)
                while out:
                    count = file.readinto(out)
                    if not count:
                        raise _unusable(self.path, "has become shorter")
                    out = out[count:]
                # Only now, so that a change in the middle of the read shows too.
                self._compare(Stamp.of(os.fstat(file.fileno())))
        except OSError as error:
            raise _unusable(self.path, f"cannot be read ({error.strerror})") from None

    def _compare(self, now: Stamp) -> None:
        if now.size < self.stamp.size:
            raise _unusable(self.path, "has become shorter")
        if now != self.stamp:
            raise _unusable(self.path, "has changed")


def _unusable(path: Path, fault: str) -> SafetuneError:
    return SafetuneError(
        f"{path} {fault}, and this job reads its weights from it. Nothing was computed from it "
        "since, and what was saved before is whole. Once the model's own files are as they were, "
        "run the same command again."
    )


@dataclass(frozen=True)
class Extent:
    """Consecutive bytes of a file."""

    file: StampedFile
    offset: int
    nbytes: int
    dtype: str = BYTES  # of the elements there, as safetensors spells it


def cut(extents: Iterable[Extent], start: int, stop: int) -> Iterator[Extent]:
    """Yield what lies between two positions, in bytes, when the extents are laid end to end."""
    position = 0
    for extent in extents:
        first = max(start - position, 0)
        last = min(stop - position, extent.nbytes)
        if first < last:
            yield replace(extent, offset=extent.offset + first, nbytes=last - first)
        position += extent.nbytes
