"""The cache of weights that no checkpoint file holds as training does, for reading from disk.

An entry is one file: a whole weight's bytes, and then a digest of them. So it serves any number of
ranks. It is written once under a lock, and checked whenever a job starts.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash
from filelock import FileLock

from safetune.cluster.progress import progress_bar
from safetune.cluster.topology import topology
from safetune.compat.versions import installed_version
from safetune.data.private import private_folder
from safetune.disk import cache_folder, explaining_a_failed_write, new_file
from safetune.errors import SafetuneError
from safetune.model.fingerprint import weight_digests
from safetune.recipe.schema import Json
from safetune.zero.extents import Extent, StampedFile

VERSION = 1  # raise it whenever the bytes of an entry would change, as with a layout's
CONVERTING_LIBRARIES = "transformers", "bitsandbytes"
DIGEST_BYTES = 16
CHECKED_AT_ONCE = 2**22  # bytes
MIB = 2**20


@dataclass(frozen=True)
class CacheEntry:
    """One weight, as training holds it."""

    key: str  # all that decides its bytes, given the checkpoint
    nbytes: int
    convert: Callable[[], Iterable[torch.Tensor]]  # yields its values in order, each part flat

    @property
    def file_name(self) -> str:
        return _short_digest(self.key)


class WeightCache:
    """The entries of one checkpoint, wherever that lies and whatever it is called."""

    def __init__(self, sources: Sequence[StampedFile], settings: Json) -> None:
        """`sources` are the checkpoint's files, and `settings` say how they are interpreted."""
        self._sources = sources
        root = cache_folder("weights")
        folders = dict.fromkeys(source.path.parent for source in sources)
        with explaining_a_failed_write(root):
            private_folder(root)
            with FileLock(root / "digests.lock", mode=0o600):  # so that only one rank reads them
                digests = [weight_digests(folder) for folder in folders]
            libraries = [installed_version(name) for name in CONVERTING_LIBRARIES]
            identity = json.dumps([digests, settings, libraries], sort_keys=True, default=str)
            self.folder = private_folder(root / f"v{VERSION}-{_short_digest(identity)}")

    def locate(self, entries: Sequence[CacheEntry], device: torch.device) -> list[Extent]:
        """Return where each entry's bytes lie, once all are whole. Call this on every rank.

        A node's ranks share the work. An entry that is missing or damaged is written anew.
        """
        self._check_space(entries)
        ranks_on_node = topology().local_size or 1  # if that is unknown, each rank checks all
        own_entries = entries[topology().local_rank % ranks_on_node :: ranks_on_node]
        # Nodes may differ in their number of ranks, and all must wait for each other equally often.
        rounds = _most_of_any_rank(math.ceil(len(entries) / ranks_on_node), device)
        progress = progress_bar(f"Preparing {self.folder}", "tensors", range(rounds), rounds)
        checked = []
        for index in progress:
            if index < len(own_entries):
                checked.append(self._whole_file(own_entries[index]))
            _wait_for_all_ranks(device)  # the watchdog takes collectives as a sign of progress

        files = [StampedFile.as_it_is(self.folder / entry.file_name) for entry in entries]
        _wait_for_all_ranks(device)
        for file in checked:  # then every rank has stamped the version that was checked
            file.check_unchanged()
        return [Extent(file, 0, entry.nbytes) for file, entry in zip(files, entries, strict=True)]

    def _check_space(self, entries: Sequence[CacheEntry]) -> None:
        free_bytes = shutil.disk_usage(self.folder).free
        missing = [entry for entry in entries if not (self.folder / entry.file_name).exists()]
        needed_bytes = sum(entry.nbytes + DIGEST_BYTES for entry in missing)
        if needed_bytes > free_bytes:
            raise SafetuneError(
                f"The converted weights need {needed_bytes / MIB:,.0f} MiB of disk at "
                f"{self.folder}, and {free_bytes / MIB:,.0f} are free. Free some space, or set "
                "SAFETUNE_CACHE to a folder on another disk."
            )

    def _whole_file(self, entry: CacheEntry) -> StampedFile:
        """Return the entry's file, after writing it if need be. Other jobs wait meanwhile."""
        path = self.folder / entry.file_name
        with explaining_a_failed_write(path), FileLock(f"{path}.lock", mode=0o600):
            file = _file_if_whole(path, entry)
            if file is None:
                self._write(path, entry)
                file = _file_if_whole(path, entry)
        if file is None:
            raise SafetuneError(
                f"{path} does not read back as it was written. Check that disk, or set "
                "SAFETUNE_CACHE to a folder on another."
            )
        return file

    def _write(self, path: Path, entry: CacheEntry) -> None:
        digest = _digest_of(path)
        with new_file(path) as file:
            try:
                for values in entry.convert():
                    data = values.cpu().view(torch.uint8).numpy().data
                    digest.update(data)
                    file.write(data)
            finally:  # a checkpoint that has changed is also the cause of any other error
                for source in self._sources:
                    source.check_unchanged()
            file.write(digest.digest())


def _file_if_whole(path: Path, entry: CacheEntry) -> StampedFile | None:
    """Return the present version of an entry's file, or None if it is missing or damaged."""
    digest = _digest_of(path)
    buffer = memoryview(bytearray(min(CHECKED_AT_ONCE, entry.nbytes)))
    stored_digest = bytearray(DIGEST_BYTES)
    try:
        file = StampedFile.as_it_is(path)
        for offset in range(0, entry.nbytes, len(buffer)):
            part = buffer[: entry.nbytes - offset]
            file.read_into(part, offset)
            digest.update(part)
        file.read_into(memoryview(stored_digest), entry.nbytes)
    except SafetuneError:
        return None
    if stored_digest != digest.digest():
        return None
    return file


def _digest_of(path: Path) -> xxhash.xxh3_128:
    """Begin a file's digest with its names, so that no entry passes for another of its size."""
    return xxhash.xxh3_128(f"{path.parent.name}/{path.name}".encode())


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _most_of_any_rank(count: int, device: torch.device) -> int:
    counts = torch.tensor([count], device=device)
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return int(counts)


def _wait_for_all_ranks(device: torch.device) -> None:
    _most_of_any_rank(0, device)
