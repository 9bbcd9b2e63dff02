"""Rows that a program holds are written to a file named by their content, so that ranks and resumed runs find them."""

import base64
import hashlib
import io
import json
import math
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetune.data.private import private_file, private_folder
from safetune.disk import cache_folder, explaining_a_failed_write
from safetune.errors import UserError
from safetune.recipe.data import Source
from safetune.recipe.files import map_text
from safetune.recipe.schema import Recipe
from safetune.run import DATA_KEYS, GIVEN_ROWS

FILE_KEYS = {
    "image",
    "images",
    "image_url",
    "image_path",
    "path",
    "url",
}  # whose values may name a file
ENDINGS = ".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"


def as_json(value: Any) -> Any:
    """As plain values. Bytes and pictures become data URLs."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if hasattr(value, "getbands"):  # Pillow's
        from safetune.data.images.pixels import as_shown

        as_shown(value).save(file := io.BytesIO(), "PNG")
        value = file.getvalue()
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    if hasattr(value, "tolist"):  # NumPy's
        return as_json(value.tolist())
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)


def rows_in(source: Any) -> Iterable[Mapping] | None:
    """None for what names its rows, and does not hold them."""
    if (datasets := sys.modules.get("datasets")) and isinstance(source, datasets.Dataset):
        from safetune.data.images.pixels import with_images_undecoded
        from safetune.data.readers.columnar import read_dataset

        return (row.values for row in read_dataset(with_images_undecoded(source.with_format(None))))
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDataset):
        raise UserError(
            f"A {type(source).__name__} is no source of rows. Give one split of a data set that is not streamed."
        )
    for method, arguments in (
        ("to_dicts", ()),
        ("to_pylist", ()),
        ("to_dict", ("records",)),
    ):  # Polars, Arrow, pandas
        if hasattr(source, method) and hasattr(source, "columns"):
            return getattr(source, method)(*arguments)
    is_list = (
        isinstance(source, list | tuple)
        and source
        and all(isinstance(row, Mapping) for row in source)
    )
    return (
        source
        if is_list
        and not all("path" in row and row.keys() <= Source.model_fields.keys() for row in source)
        else None
    )


def write_rows(rows: Iterable[Mapping]) -> Path:
    folder, digest = cache_folder(GIVEN_ROWS), hashlib.sha256()
    with explaining_a_failed_write(draft := folder / f".{uuid.uuid4().hex}"):
        private_folder(folder)
        with private_file(draft) as file:
            for row in rows:
                file.write(line := json.dumps(_with_whole_paths(as_json(row))).encode() + b"\n")
                digest.update(line)
        return draft.rename(folder / f"{digest.hexdigest()[:16]}.jsonl")


def _with_whole_paths(value: Any, key: str = "") -> Any:
    """A file's rows name pictures from its folder, and a program's from the working folder."""
    if isinstance(value, dict):
        return {name: _with_whole_paths(item, name.lower()) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_paths(item, key) for item in value]
    is_file = (
        key in FILE_KEYS
        and isinstance(value, str)
        and value.lower().endswith(ENDINGS)
        and os.path.isfile(value)
    )
    return os.path.abspath(value) if is_file else value


def with_rows_written(value: Any, key: str = "") -> Any:
    """A recipe as a mapping, with a file in place of each source that holds its rows."""
    if key.removesuffix(".path") in DATA_KEYS and (rows := rows_in(value)) is not None:
        return str(write_rows(rows))
    if isinstance(value, Mapping):
        return {
            name: with_rows_written(item, f"{key}.{name}".lstrip("."))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [with_rows_written(item, key) for item in value]
    return (
        os.fspath(value)
        if isinstance(value, os.PathLike)
        else value.item()
        if hasattr(value, "item")
        else value
    )


def with_rows_kept(recipe: Recipe) -> Recipe:
    """In the run's folder, since the cache may be deleted, and `eval` needs them later."""

    def kept(text: str) -> str:
        if (path := Path(text)).parent != cache_folder(GIVEN_ROWS):
            return text
        with explaining_a_failed_write(
            target := Path(recipe.output, GIVEN_ROWS, path.name).absolute()
        ):
            if not target.exists():
                private_folder(target.parent)
                Path(shutil.copy(path, target.with_name(f".{uuid.uuid4().hex}"))).rename(target)
        return str(target)

    return recipe.changed({key: map_text(recipe.value(key), kept) for key in DATA_KEYS})
