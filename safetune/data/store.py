"""Tokenized rows on disk: raw arrays that one process of a node writes, and all memory-map.

A store is a folder. `rows.bin` has a `RECORD` for each row, `input_ids.field` and `labels.field`
have an int32 for each token, `media.bin` has references to images, `values.bin` has what rewards
read, and `manifest.json` has the rest.
"""

import hashlib
import json
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from safetune.data.images.media import references_in
from safetune.data.images.references import image_version
from safetune.data.private import private_file, private_folder
from safetune.data.sample import Tokens
from safetune.disk import cache_folder
from safetune.errors import UserError
from safetune.recipe.schema import Json

FORMAT = 3
BYTES_PER_TOKEN = 4
ABSENT = -1  # in the columns `second` and `label`
COLUMNS = [
    "start",  # of its tokens in each field
    "length",  # 0 for a row that is left out for being too long
    "media_start",
    "media_size",
    "values_start",
    "values_size",
    "content",  # a hash of its tokens, labels, media and values
    "second",  # where a pair's rejected side, or an encoder-decoder answer's source, begins
    "label",  # a place in the store's `labels`
    "prompt",  # a hash of what it asks
    "opening",  # a hash of its first question
    "table",  # the place of the table that it came from
    "number",  # its line or position there
    "group",  # rows that share this are held out together
    "client",  # a hash of its federated client
    "place",  # among the rows of all the tables, from 0
]
RECORD = np.dtype([(name, np.int64) for name in COLUMNS])


def hash64(content: bytes) -> int:
    """Return a hash that fits an int64 and is the same in every process."""
    digest = hashlib.blake2b(content, digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(slots=True)
class StoredRow:
    """One row as the bytes to write. See `COLUMNS` for the numbers."""

    fields: dict[str, bytes]  # each with an int32 for each token
    media: bytes
    content: int
    second: int
    label: str | None
    prompt: int
    opening: int
    values: bytes = b""  # from `values_for_rewards`


def stored_row(
    sides: Sequence[Tokens],
    label: str | None,
    prompts: tuple[int, int],
    media: bytes = b"",
    media_hash: bytes = b"",
    values: bytes = b"",
) -> StoredRow:
    """Return the row for one or two sequences. `prompts` is the result of `prompt_hashes`."""
    input_ids = b"".join(array("i", ids).tobytes() for ids, _ in sides)
    labels = b"".join(array("i", labels).tobytes() for _, labels in sides)
    if len(sides) > 1:
        first_ids, _ = sides[0]
        second = len(first_ids)
        target = str(second)
    else:
        second = ABSENT
        target = label or ""
    prompt, opening = prompts
    return StoredRow(
        fields={"input_ids": input_ids, "labels": labels},
        media=media,
        content=hash64(input_ids + labels + media_hash + values + target.casefold().encode()),
        second=second,
        label=label,
        prompt=prompt,
        opening=opening,
        values=values,
    )


class StoreWriter:
    """Appends rows to the files of a new store."""

    def __init__(self, folder: Path) -> None:
        self.raw = xxhash.xxh3_128()  # of what the rows said before they were tokenized
        self.tokens = 0
        self.labels: dict[str, int] = {}  # each label's place, in the order of appearance
        self.skipped = 0  # bad rows
        self.has_reasoning = False
        self._folder = folder
        names = ("rows.bin", "media.bin", "values.bin")
        self._files = {name: private_file(folder / name) for name in names}
        self._media_bytes = 0
        self._values_bytes = 0

    def add(self, row: StoredRow, keys: tuple[int, ...]) -> None:
        """Append a row. `keys` are its `table`, `number`, `group`, `client` and `place`."""
        length = len(row.fields["input_ids"]) // BYTES_PER_TOKEN
        label = ABSENT
        if row.label is not None:
            label = self.labels.setdefault(row.label, len(self.labels))
        places = [self.tokens, length, self._media_bytes, len(row.media)]
        places += [self._values_bytes, len(row.values)]
        record = [*places, row.content, row.second, label, row.prompt, row.opening, *keys]
        self._files["rows.bin"].write(array("q", record))
        self._files["media.bin"].write(row.media)
        self._files["values.bin"].write(row.values)
        for name, values in row.fields.items():
            if name not in self._files:
                self._files[name] = private_file(self._folder / f"{name}.field")
            self._files[name].write(values)
        self.tokens += length
        self._media_bytes += len(row.media)
        self._values_bytes += len(row.values)

    def add_all(self, samples: Iterable[tuple[StoredRow, tuple[int, ...]]], table: int) -> None:
        """Append rows of one table, each with its `number`, `group` and `client`."""
        for row, keys in samples:
            self.add(row, (table, *keys))

    def close(self) -> None:
        """Close the files."""
        for file in self._files.values():
            file.close()


class Store:
    """A written store, mapped into memory. `rows` has a `RECORD` for each row."""

    def __init__(self, folder: Path, about: Json, in_memory: bool = False) -> None:
        """`about` is the part of the manifest that describes the rows.

        With `in_memory` the files are read and not mapped, so that the folder can be removed.
        """
        load: Callable[[Path, Any], np.ndarray] = np.fromfile if in_memory else _memory_map
        self.folder = folder
        self.notes: list[str] = about["notes"]
        self.raw: str = about["raw"]
        self.labels: list[str] = about["labels"]
        self.skipped: int = about["skipped"]
        self.has_reasoning: bool = about["has_reasoning"]
        self.rows = load(folder / "rows.bin", RECORD)
        self._media = load(folder / "media.bin", np.uint8)
        self._values = load(folder / "values.bin", np.uint8)
        self._fields = {path.stem: load(path, np.int32) for path in folder.glob("*.field")}

    def fields(self, row: int) -> dict[str, np.ndarray]:
        """Return a row's `input_ids` and `labels`, as int64 arrays of shape [length]."""
        start = self.rows["start"][row]
        end = start + self.rows["length"][row]
        return {
            name: np.array(values[start:end], np.int64) for name, values in self._fields.items()
        }

    def media(self, row: int) -> bytes:
        """Return a row's references to its images, or no bytes if it has none."""
        start = self.rows["media_start"][row]
        end = start + self.rows["media_size"][row]
        return self._media[start:end].tobytes()

    def values(self, row: int) -> bytes:
        """Return what rewards read of a row, or no bytes if it is not a prompt to be answered."""
        start = self.rows["values_start"][row]
        end = start + self.rows["values_size"][row]
        return self._values[start:end].tobytes()

    def checksum(self) -> str:
        """Return a hash that changes if a file is damaged, or an image that it names is changed."""
        digest: Any = xxhash.xxh3_128()  # It acts as a hashlib hash, but is not typed as one.
        for path in sorted([*self.folder.glob("*.bin"), *self.folder.glob("*.field")]):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        if len(self._media):
            for row in range(len(self.rows)):
                for reference in references_in(self.media(row)):
                    digest.update(image_version(reference))
        return digest.hexdigest()


def _memory_map(path: Path, dtype: type | np.dtype) -> np.ndarray:
    if path.stat().st_size == 0:
        return np.empty(0, dtype)  # An empty file cannot be mapped.
    return np.memmap(path, dtype, "r")


def data_cache() -> Path:
    """Return the folder that holds the stores, making it if need be."""
    folder = cache_folder("data")
    with _explaining_cache_errors(folder):
        return private_folder(folder)


def cached_store(key: str, write: Callable[[StoreWriter], list[str]]) -> Store:
    """Return the store for `key`, writing it first if the cache has no whole one.

    The first process to ask calls `write`, which adds the rows and returns notes for the user.
    The other processes wait for it.
    """
    root = data_cache()
    folder = root / key
    with _explaining_cache_errors(root), FileLock(root / f"{key}.lock", mode=0o600):
        store = _open_if_whole(folder)
        if store is not None:
            return store
        draft = root / f"{key}.partial"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(draft, ignore_errors=True)
        try:
            about = _write_store(draft, write)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return Store(folder, about)


def uncached_store(write: Callable[[StoreWriter], list[str]]) -> Store:
    """Return a store of the few rows that `write` adds, which leaves nothing on disk."""
    with (
        _explaining_cache_errors(data_cache()),
        tempfile.TemporaryDirectory(dir=data_cache()) as name,
    ):
        about = _write_store(Path(name), write)
        return Store(Path(name), about, in_memory=True)


def _write_store(folder: Path, write: Callable[[StoreWriter], list[str]]) -> Json:
    """Have `write` fill a store, seal it with a manifest, and return the manifest's `about`."""
    with closing(StoreWriter(private_folder(folder))) as writer:
        notes = write(writer)
    about = {
        "notes": notes,
        "raw": writer.raw.hexdigest(),
        "labels": list(writer.labels),
        "skipped": writer.skipped,
        "has_reasoning": writer.has_reasoning,
    }
    manifest = {"version": FORMAT, "about": about, "seal": Store(folder, about).checksum()}
    with private_file(folder / "manifest.json") as file:
        file.write(json.dumps(manifest).encode())
    return about


def _open_if_whole(folder: Path) -> Store | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        if manifest["version"] != FORMAT:
            return None  # A cache is never migrated, since the rows can be read again.
        store = Store(folder, manifest["about"])
        if store.checksum() != manifest["seal"]:
            return None
        return store
    except (OSError, ValueError, KeyError, TypeError, IndexError):
        return None


@contextmanager
def _explaining_cache_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The data cache {root} cannot be written ({error.strerror or error}). "
            "Set SAFETUNE_CACHE to a folder of your own, with room."
        ) from None
