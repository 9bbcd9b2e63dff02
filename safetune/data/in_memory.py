"""Writes the rows that a program holds to a file, so that ranks and resumed runs can find them.

The file is named by its content. The public API imports this module, so the libraries that are
slow to import are imported only once a value of theirs is met.
"""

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
from functools import partial
from pathlib import Path
from typing import Any

from safetune.data.private import private_file, private_folder
from safetune.disk import cache_folder, explaining_a_failed_write
from safetune.errors import UserError
from safetune.recipe.data import Source
from safetune.recipe.files import map_text
from safetune.recipe.schema import Recipe
from safetune.recipe.user_code import CODE_KEYS, name_objects
from safetune.run import DATA_KEYS, GIVEN_ROWS

# The keys whose values may name an image file.
MEDIA_KEYS = {"image", "images", "image_url", "image_path", "path", "url"}
MEDIA_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
PANDAS_NULL_TYPES = ("NAType", "NaTType")


def with_rows_written(value: Any, key: str = "") -> Any:
    """Return a recipe's mapping as plain values, with a file for each source that holds rows.

    `key` is where `value` stands in the recipe, such as `data.train`. Functions and other objects
    in `CODE_KEYS` are given names.
    """
    if key.removesuffix(".path") in DATA_KEYS:
        rows = _rows_in(value)
        if rows is not None:
            return str(_write_rows(rows))
    if key in CODE_KEYS and isinstance(value, list | tuple):
        return name_objects(value)
    if key in CODE_KEYS and callable(value):
        return name_objects([value])[0]
    if isinstance(value, Mapping):
        return {
            name: with_rows_written(item, f"{key}.{name}".lstrip("."))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [with_rows_written(item, key) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "item"):  # a NumPy scalar
        return value.item()
    return value


def with_rows_kept(recipe: Recipe) -> Recipe:
    """Copy the written rows into the run's folder, and return a recipe that names the copies.

    The cache may be deleted, and `eval` needs the rows later.
    """
    keep = partial(_copy_if_written, Path(recipe.output, GIVEN_ROWS).absolute())
    return recipe.changed({key: map_text(recipe.value(key), keep) for key in DATA_KEYS})


def _copy_if_written(folder: Path, name: str) -> str:
    path = Path(name)
    if path.parent != cache_folder(GIVEN_ROWS):
        return name
    target = folder / path.name
    with explaining_a_failed_write(target):
        if not target.exists():
            draft = _draft_in(private_folder(folder))
            shutil.copy(path, draft)
            draft.rename(target)
    return str(target)


def _draft_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}"


def _rows_in(source: Any) -> Iterable[Mapping] | None:
    """Return the rows of a data set, data frame or list, or None if `source` only names rows."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(source, datasets.Dataset):
        from safetune.data.images.features import with_images_undecoded
        from safetune.data.readers.columnar import read_dataset

        dataset = with_images_undecoded(source.with_format(None))
        return (row.values for row in read_dataset(dataset))
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDataset):
        raise UserError(
            f"A {type(source).__name__} is no source of rows. "
            "Give one split of a data set that is not streamed."
        )
    if hasattr(source, "columns"):
        if hasattr(source, "to_dicts"):  # Polars
            return source.to_dicts()
        if hasattr(source, "to_pylist"):  # Arrow
            return source.to_pylist()
        if hasattr(source, "to_dict"):  # pandas
            return source.to_dict("records")
    if not isinstance(source, list | tuple) or not source:
        return None
    if not all(isinstance(item, Mapping) for item in source):
        return None
    if all("path" in item and item.keys() <= Source.model_fields.keys() for item in source):
        return None  # It is a list of sources.
    return source


def _write_rows(rows: Iterable[Mapping]) -> Path:
    folder = cache_folder(GIVEN_ROWS)
    draft = _draft_in(folder)
    digest = hashlib.sha256()
    with explaining_a_failed_write(draft):
        private_folder(folder)
        with private_file(draft) as file:
            for row in rows:
                line = json.dumps(_with_absolute_paths(as_json(row))).encode() + b"\n"
                file.write(line)
                digest.update(line)
        return draft.rename(folder / f"{digest.hexdigest()[:16]}.jsonl")


def as_json(value: Any) -> Any:
    """Return a value in the types that JSON has. Bytes and Pillow images become data URLs."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    if hasattr(value, "getbands"):  # a Pillow image
        from safetune.data.images.pixels import as_shown

        png = io.BytesIO()
        as_shown(value).save(png, "PNG")
        return as_json(png.getvalue())
    if hasattr(value, "tolist"):  # a NumPy array or scalar
        return as_json(value.tolist())
    if type(value).__name__ in PANDAS_NULL_TYPES:
        return None
    return str(value)


def _with_absolute_paths(value: Any, key: str = "") -> Any:
    """A program names images from its working folder, but a file's rows from the file's folder."""
    if isinstance(value, dict):
        return {name: _with_absolute_paths(item, name.lower()) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_absolute_paths(item, key) for item in value]
    if key not in MEDIA_KEYS or not isinstance(value, str):
        return value
    if value.lower().endswith(MEDIA_ENDINGS) and os.path.isfile(value):
        return os.path.abspath(value)
    return value
