"""Tokenized rows on disk: raw arrays that are written once per node, then memory-mapped."""

import hashlib
import json
import shutil
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock

from safetune.data.images.media import references_in
from safetune.data.images.pixels import image_version
from safetune.data.private import private_file, private_folder
from safetune.data.sample import Tokens
from safetune.disk import cache_folder
from safetune.errors import UserError
from safetune.recipe.schema import Json

FORMAT = 2
# `table` and `number` tell where a row came from. `content`, `group` and `client` are 64-bit hashes.
# `second` is where a pair's rejected side or an answer's source begins, and `label` a place in the store's `labels`.
# Each is -1 for none. `prompt` is a hash of what a row asks, and `opening` one of its first question.
# A row that is left out for its length has no tokens.
COLUMNS = [
    "start",
    "length",
    "media_start",
    "media_size",
    "content",
    "second",
    "label",
    "prompt",
    "opening",
]
COLUMNS += ["table", "number", "group", "client"]
RECORD = np.dtype([(name, np.int64) for name in COLUMNS])


def hash64(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


@dataclass(slots=True)
class StoredRow:
    """Each field has an int32 for each token, and a file of its own."""

    fields: dict[str, bytes]
    media: bytes
    content: int
    second: int
    label: str | None
    prompt: int
    opening: int


def stored_row(
    sides: Sequence[Tokens],
    label: str | None,
    prompts: tuple[int, int],
    media: bytes = b"",
    media_hash: bytes = b"",
) -> StoredRow:
    """`prompts` are the hashes of its prompt and of its opening."""
    input_ids = b"".join(array("i", ids).tobytes() for ids, _ in sides)
    labels = b"".join(array("i", labels).tobytes() for _, labels in sides)
    second = len(sides[0][0]) if len(sides) > 1 else -1
    more = str(second) if second >= 0 else label or ""
    content = hash64(input_ids + labels + media_hash + more.casefold().encode())
    return StoredRow(
        {"input_ids": input_ids, "labels": labels}, media, content, second, label, *prompts
    )


def data_cache() -> Path:
    with _explaining(cache_folder("data")):
        return private_folder(cache_folder("data"))


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.raw = xxhash.xxh3_128()  # of what the rows said before they were tokenized
        self.files = {name: private_file(folder / name) for name in ("rows.bin", "media.bin")}
        self.tokens = 0
        self.media_bytes = 0
        self.labels: dict[str, int] = {}
        self.skipped = 0  # bad rows
        self.has_reasoning = False

    def add(self, row: StoredRow, keys: tuple[int, ...]) -> None:
        """`keys` are the last four of `COLUMNS`."""
        length = len(row.fields["input_ids"]) // 4
        label = -1 if row.label is None else self.labels.setdefault(row.label, len(self.labels))
        places = self.tokens, length, self.media_bytes, len(row.media)
        self.files["rows.bin"].write(
            array("q", (*places, row.content, row.second, label, row.prompt, row.opening, *keys))
        )
        self.files["media.bin"].write(row.media)
        for name, values in row.fields.items():
            if name not in self.files:
                self.files[name] = private_file(self.folder / f"{name}.field")
            self.files[name].write(values)
        self.tokens += length
        self.media_bytes += len(row.media)

    def close(self) -> None:
        for file in self.files.values():
            file.close()


class Store:
    def __init__(
        self,
        folder: Path,
        notes: list[str],
        raw: str,
        labels: list[str],
        skipped: int,
        has_reasoning: bool,
    ) -> None:
        def mapped(path: Path, dtype: type | np.dtype) -> np.ndarray:
            return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)

        self.folder, self.notes, self.raw, self.labels = folder, notes, raw, labels
        self.skipped = skipped
        self.has_reasoning = has_reasoning
        self.rows, self._media = (
            mapped(folder / "rows.bin", RECORD),
            mapped(folder / "media.bin", np.uint8),
        )
        self._fields = {path.stem: mapped(path, np.int32) for path in folder.glob("*.field")}

    def fields(self, row: int) -> dict[str, np.ndarray]:
        start, length = self.rows["start"][row], self.rows["length"][row]
        return {
            name: np.array(values[start : start + length], np.int64)
            for name, values in self._fields.items()
        }

    def media(self, row: int) -> bytes:
        start, size = self.rows["media_start"][row], self.rows["media_size"][row]
        return self._media[start : start + size].tobytes()

    def seal(self) -> str:
        """Changes if a file of the store is damaged, or one that it points to is changed."""
        digest = xxhash.xxh3_128()
        for path in sorted([*self.folder.glob("*.bin"), *self.folder.glob("*.field")]):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)  # type: ignore[arg-type, return-value, unused-ignore]
        for row in range(len(self.rows) if len(self._media) else 0):
            digest.update(b"".join(map(image_version, references_in(self.media(row)))))
        return digest.hexdigest()


def cached_store(key: str, write: Callable[[StoreWriter], list[str]]) -> Store:
    """The store for `key`. The first process to ask calls `write`, which returns notes; the others wait."""
    root = data_cache()
    folder, draft = root / key, root / f"{key}.partial"
    with _explaining(root), FileLock(root / f"{key}.lock", mode=0o600):
        if store := _open_whole(folder):
            return store
        for stale in folder, draft:
            shutil.rmtree(stale, ignore_errors=True)
        try:
            with closing(StoreWriter(private_folder(draft))) as writer:
                notes = write(writer)
            about: Json = {
                "notes": notes,
                "raw": writer.raw.hexdigest(),
                "labels": list(writer.labels),
            }
            about |= {"skipped": writer.skipped, "has_reasoning": writer.has_reasoning}
            manifest = {"version": FORMAT, "about": about, "seal": Store(draft, **about).seal()}
            with private_file(draft / "manifest.json") as file:
                file.write(json.dumps(manifest).encode())
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return Store(folder, **about)


@contextmanager
def _explaining(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "Set SAFETUNE_CACHE to a folder of your own, with room."
        raise UserError(
            f"The data cache {root} cannot be written ({error.strerror or error}). {cure}"
        ) from None


def _open_whole(folder: Path) -> Store | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        if (
            manifest["version"] != FORMAT
        ):  # a cache is never migrated, since the rows can be read again
            return None
        store = Store(folder, **manifest["about"])
        return store if store.seal() == manifest["seal"] else None
    except (OSError, ValueError, KeyError, TypeError, IndexError):
        return None
