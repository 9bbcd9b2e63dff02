"""A teacher's results on disk, found by the content of the sequence that each is for.

A store is a folder of files, to each of which one process appends records. A record is a header
and then a table of bytes. One that a kill has cut short is passed over, so a pass loses nothing
that it has finished, and runs may fill one store at the same time.
"""

import os
import struct
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from safetune.data.private import private_file, private_folder
from safetune.disk import cache_folder, explaining_a_failed_write, read_json, write_json
from safetune.errors import SafetuneError, UserError
from safetune.recipe.schema import Json

VERSION = 1
HEADER = struct.Struct("<qQQ")  # the sequence's key, the table's size, and a checksum of both
FILE_BYTES = 2**30  # a damaged file is dropped whole, so none grows much larger
SUFFIX = ".rows"


class _Place(NamedTuple):
    path: Path
    offset: int  # of the table
    size: int
    checksum: int


class TeacherStore:
    """The results of the teacher that has this `fingerprint`, as far as this machine has them."""

    def __init__(self, fingerprint: str) -> None:
        with explaining_a_failed_write(cache_folder("teachers")):
            parent = private_folder(cache_folder("teachers"))
            self.folder = private_folder(parent / f"v{VERSION}-{fingerprint}")
        self._places: dict[int, _Place] = {}
        self._own_file: Path | None = None
        self.refresh()

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def refresh(self) -> None:
        """Find the records that the folder has now."""
        self._places = {}
        for path in sorted(self.folder.glob(f"*{SUFFIX}")):
            with suppress(FileNotFoundError):  # another run has dropped it
                self._find_records(path)

    def add(self, key: int, table: bytes) -> None:
        """Append a record. `refresh` then finds it."""
        header = HEADER.pack(key, len(table), _checksum(key, table))
        with explaining_a_failed_write(self.folder):
            path = self._own_file
            if path is None or not path.exists() or path.stat().st_size > FILE_BYTES:
                path = self._own_file = self.folder / f"{uuid.uuid4().hex}{SUFFIX}"
                private_file(path).close()
            with path.open("ab") as file:
                file.writelines([header, table])

    def read(self, key: int) -> bytearray:
        """Return a sequence's table, or raise an error if it is no longer whole."""
        table = self._read_if_whole(key)
        if table is None:
            raise SafetuneError(
                f"{self._places[key].path} was damaged or removed while this run used it. "
                "The same command has the teacher go over those rows again, and then resumes."
            )
        return table

    def drop_if_damaged(self, key: int) -> Path | None:
        """Check a record. If it is damaged, delete its file and return that file's path."""
        path = self._places[key].path
        if self._read_if_whole(key) is not None or not path.exists():
            return None
        path.unlink(missing_ok=True)
        return path

    def note(self) -> Json | None:
        """Return what `keep_note` was given, or None if that is absent or damaged."""
        with suppress(UserError, KeyError):
            content = read_json(self.folder / "teacher.json")
            if content["checksum"] == xxhash.xxh3_64_hexdigest(repr(content["note"]).encode()):
                return content["note"]
        return None

    def keep_note(self, note: Json) -> None:
        """Store what holds for all records. Only one process of a job should do so."""
        checksum = xxhash.xxh3_64_hexdigest(repr(note).encode())
        write_json(self.folder / "teacher.json", {"note": note, "checksum": checksum})

    def _find_records(self, path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            file_size = os.fstat(file.fileno()).st_size
            while file.tell() + HEADER.size <= file_size:
                key, size, checksum = HEADER.unpack(file.read(HEADER.size))
                # A crash of the machine can leave zeros in the place of what was written last.
                if not checksum or file.tell() + size > file_size:
                    return
                self._places.setdefault(key, _Place(path, file.tell(), size, checksum))
                file.seek(size, os.SEEK_CUR)

    def _read_if_whole(self, key: int) -> bytearray | None:
        place = self._places[key]
        table = bytearray(place.size)
        with suppress(OSError), place.path.open("rb") as file:
            file.seek(place.offset)
            file.readinto(table)
            if _checksum(key, table) == place.checksum:
                return table
        return None


def _checksum(key: int, table: bytes | bytearray) -> int:
    return xxhash.xxh3_64_intdigest(table, seed=key % 2**64)
