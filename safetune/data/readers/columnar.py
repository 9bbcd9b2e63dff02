"""Parquet and Arrow files, and the data sets of the `datasets` library."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow.parquet

from safetune.data.images.pixels import with_images_undecoded
from safetune.data.readers.text_files import COMPRESSED, open_bytes
from safetune.data.rows import Row
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Source

if TYPE_CHECKING:
    from datasets import Dataset

BATCH_ROWS = 256


def read_columnar(path: Path, class_names: bool = True) -> Iterator[Row]:
    """With `class_names`, a column that the `datasets` library wrote as a ClassLabel gives names, not numbers."""
    try:
        with (
            open_bytes(path)
            if path.suffix.lower() in COMPRESSED
            else pyarrow.OSFile(str(path)) as opened
        ):
            # Both formats keep their index at the end, and a compressed stream cannot seek.
            file = (
                pyarrow.BufferReader(opened.read()) if path.suffix.lower() in COMPRESSED else opened
            )
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"PAR1"):
                parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
                schema = parquet.schema_arrow
                batches = parquet.iter_batches(BATCH_ROWS)
            elif magic == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                schema = reader.schema
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            classes = _classes_in(schema) if class_names else {}
            parts = (
                batch.slice(at, BATCH_ROWS)
                for batch in batches
                for at in range(0, len(batch), BATCH_ROWS)
            )
            for number, values in enumerate(
                (values for part in parts for values in part.to_pylist()), 1
            ):
                yield _with_class_names(number, values, classes)
    except pyarrow.ArrowException as error:
        raise UserError(
            f"{path}: not a whole Parquet or Arrow file ({error}). Export it again."
        ) from None


def _classes_in(schema: pyarrow.Schema) -> dict[str, list[str]]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes = {}
    for column, feature in described.get("info", {}).get("features", {}).items():
        is_class = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if (
            is_class
            and column in schema.names
            and pyarrow.types.is_integer(schema.field(column).type)
        ):
            classes[column] = feature["names"]
    return classes


def _with_class_names(number: int, values: dict, classes: dict[str, list[str]]) -> Row:
    """A negative number marks a row that has no label."""
    for column, names in classes.items():
        index = values[column]
        if index is not None and index >= len(names):
            return Row(
                number,
                values,
                f"field {column}: is {index}, and it has {len(names)} classes. Correct it",
            )
        values[column] = None if index is None or index < 0 else names[index]
    return Row(number, values)


def is_saved_dataset(folder: Path) -> bool:
    has_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_split or (folder / "dataset_dict.json").is_file()


def open_dataset(source: Source, key: str) -> "Dataset":
    """One split of a hub data set, of a copy of its repository, or of a `save_to_disk` folder."""
    import datasets

    saved = is_saved_dataset(Path(source.path))
    if saved and source.subset:
        raise UserError(
            f"{key}: {source.path} is a saved data set, which has no subsets. Remove subset."
        )
    try:
        if saved:
            dataset = datasets.load_from_disk(source.path)
        else:
            dataset = datasets.load_dataset(source.path, source.subset, split=source.split)
    except (
        Exception
    ) as error:  # the library has no common base for what a wrong name or no network raises
        raise UserError(
            f"{key}: {source.path} is not a file here, and it could not be loaded as a data set: "
            f"{str(error).strip().rstrip('.')}. Check the path or id, its subset and split, and the network."
        ) from None
    if isinstance(dataset, dict):
        dataset = dataset[_split_name(source, key, list(map(str, dataset)))]
    elif saved and source.split:
        raise UserError(f"{key}: {source.path} is saved without splits. Remove split.")
    return with_images_undecoded(dataset)


def _split_name(source: Source, key: str, splits: list[str]) -> str:
    # Evaluation never falls back on the training split.
    usual = {
        "data.train": ["train"],
        "data.eval": ["validation", "valid", "dev", "eval"],
        "data.test": ["test"],
    }
    for name in [source.split] if source.split else usual[key]:
        if name in splits:
            return name
    cure = f"{did_you_mean(source.split or '', splits)} Name one: {{path: {source.path}, split: {splits[0]}}}."
    raise UserError(f"{key}: {source.path} has the splits {', '.join(splits)}.{cure}")


def read_dataset(dataset: "Dataset") -> Iterator[Row]:
    import datasets

    classes = {
        name: kind.names
        for name, kind in dataset.features.items()
        if isinstance(kind, datasets.ClassLabel)
    }
    for number, values in enumerate(dataset, 1):
        yield _with_class_names(number, values, classes)
