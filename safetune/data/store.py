"""Tokenized rows on disk: raw arrays that are written once per node, then memory-mapped."""

import hashlib
import json
import shutil
from array import array
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock

from safetune.data.images.media import references_in
from safetune.data.images.pixels import image_version
from safetune.disk import cache_folder
from safetune.errors import UserError

# `table` and `number` tell where a row came from. `content`, `group` and `client` are 64-bit hashes.
# `second` is where a pair's rejected side or an answer's source begins, and `label` a place in the store's `labels`.
# Each is -1 for none.
COLUMNS = ["start", "length", "media_start", "media_size", "content", "second", "label"]
COLUMNS += ["table", "number", "group", "client"]
RECORD = np.dtype([(name, np.int64) for name in COLUMNS])


def hash64(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.raw = folder, xxhash.xxh3_128()
        self.files = {name: (folder / name).open("wb") for name in ("rows.bin", "media.bin")}
        self.tokens = self.media_bytes = 0
        self.labels: dict[str, int] = {}

    def add_raw(self, values: str, media_hash: bytes) -> None:
        """What a row said before it was tokenized."""
        self.raw.update(values.encode() + media_hash)

    def add(
        self,
        fields: Mapping[str, list[int]],
        media: bytes,
        media_hash: bytes,
        keys: tuple[int, ...],
        second: int = -1,
        label: str | None = None,
    ) -> None:
        """Each field has a value per token, and a file of its own. `keys` are the last four of `COLUMNS`."""
        parts = {f"{name}.field": array("i", values).tobytes() for name, values in fields.items()}
        more = (str(second) if second >= 0 else label or "").casefold().encode()
        length, content = len(fields["input_ids"]), hash64(b"".join(parts.values()) + media_hash + more)
        number = -1 if label is None else self.labels.setdefault(label, len(self.labels))
        record = array("q", (self.tokens, length, self.media_bytes, len(media), content, second, number, *keys))
        for name, raw in (parts | {"rows.bin": record.tobytes(), "media.bin": media}).items():
            if name not in self.files:
                self.files[name] = (self.folder / name).open("wb")
            self.files[name].write(raw)
        self.tokens += length
        self.media_bytes += len(media)

    def close(self) -> None:
        for file in self.files.values():
            file.close()


class Store:
    def __init__(self, folder: Path, notes: list[str], raw: str, labels: list[str]) -> None:
        def mapped(path: Path, dtype: type | np.dtype) -> np.ndarray:
            return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)

        self.folder, self.notes, self.raw, self.labels = folder, notes, raw, labels
        self.rows, self._media = mapped(folder / "rows.bin", RECORD), mapped(folder / "media.bin", np.uint8)
        self._fields = {path.stem: mapped(path, np.int32) for path in folder.glob("*.field")}

    def fields(self, row: int) -> dict[str, np.ndarray]:
        start, length = self.rows["start"][row], self.rows["length"][row]
        return {name: np.array(values[start : start + length], np.int64) for name, values in self._fields.items()}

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
    root = cache_folder("data")
    folder, partial = root / key, root / f"{key}.partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{key}.lock"):
            if store := _open_whole(folder):
                return store
            for stale in folder, partial:
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir()
            try:
                with closing(StoreWriter(partial)) as writer:
                    notes = write(writer)
                raw, labels = writer.raw.hexdigest(), list(writer.labels)
                manifest = {"notes": notes, "raw": raw, "labels": labels}
                manifest["seal"] = Store(partial, notes, raw, labels).seal()
                (partial / "manifest.json").write_text(json.dumps(manifest))
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return Store(folder, notes, raw, labels)
    except OSError as error:
        cure = "Set SAFETUNE_CACHE to a writable folder with room."
        raise UserError(f"The data cache {root} cannot be written ({error.strerror or error}). {cure}") from None


def _open_whole(folder: Path) -> Store | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        store = Store(folder, manifest["notes"], manifest["raw"], manifest["labels"])
        return store if store.seal() == manifest["seal"] else None
    except (OSError, ValueError, KeyError, TypeError, IndexError):
        return None
