"""Reads Parquet and Arrow files, and the data sets of the `datasets` library."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.parquet

from safetune.data.images.features import with_images_undecoded
from safetune.data.readers.bookmarks import START, Bookmark
from safetune.data.readers.text_files import is_compressed, open_bytes
from safetune.data.rows import Row
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Source
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

BATCH_ROWS = 256
READ_BUFFER_BYTES = 2**20  # without one, Parquet reads a row group's whole column at once
PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1"
# Evaluation never falls back on the training split.
DEFAULT_SPLITS = {
    "data.train": ["train"],
    "data.eval": ["validation", "valid", "dev", "eval"],
    "data.test": ["test"],
}
ClassNames = dict[str, list[str]]  # for each ClassLabel column, the names of its classes


def read_columnar(path: Path, rules: Rules, first: int = 1) -> Iterator[Row]:
    """Yield the rows of a Parquet or Arrow file, whichever its first bytes say that it is.

    They begin with the row numbered `first`. A column that the `datasets` library wrote as a
    ClassLabel gives names, not numbers.
    """
    try:
        with _open_seekable(path) as file:
            schema, batches = _open_batches(file, skipped=first - 1)
            class_names = _class_names_in(schema) if rules is Rules.CURRENT else {}
            yield from _as_rows(_values_in(batches), schema, class_names, rules, first)
    except pyarrow.ArrowException as error:
        raise UserError(
            f"{path}: not a whole Parquet or Arrow file ({error}). Export it again."
        ) from None


@contextmanager
def _open_seekable(path: Path) -> Iterator[pyarrow.NativeFile]:
    """Both formats keep their index at the end, and a compressed stream cannot seek."""
    if is_compressed(path):
        with open_bytes(path) as stream:
            yield pyarrow.BufferReader(stream.read())
    else:
        with pyarrow.OSFile(str(path)) as file:
            yield file


def _open_batches(
    file: pyarrow.NativeFile, skipped: int
) -> tuple[pyarrow.Schema, Iterable[pyarrow.RecordBatch]]:
    """Return the file's schema, and the batches that follow its first `skipped` rows."""
    magic = file.read(len(ARROW_FILE_MAGIC))
    file.seek(0)
    if magic.startswith(PARQUET_MAGIC):
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=READ_BUFFER_BYTES)
        groups = list(range(parquet.num_row_groups))
        while len(groups) > 1 and parquet.metadata.row_group(groups[0]).num_rows <= skipped:
            skipped -= parquet.metadata.row_group(groups.pop(0)).num_rows
        return parquet.schema_arrow, _after(skipped, parquet.iter_batches(BATCH_ROWS, groups))
    if magic == ARROW_FILE_MAGIC:
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        return reader.schema, _after(skipped, batches)
    stream = pyarrow.ipc.open_stream(file)
    return stream.schema, _after(skipped, stream)


def _after(skipped: int, batches: Iterable[pyarrow.RecordBatch]) -> Iterator[pyarrow.RecordBatch]:
    for batch in batches:
        if skipped < len(batch):
            yield batch.slice(skipped)
        skipped = max(skipped - len(batch), 0)


def _values_in(batches: Iterable[pyarrow.RecordBatch]) -> Iterator[Json]:
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            yield from batch.slice(start, BATCH_ROWS).to_pylist()


def _class_names_in(schema: pyarrow.Schema) -> ClassNames:
    metadata = schema.metadata or {}
    description = json.loads(metadata.get(b"huggingface", "{}"))
    features = description.get("info", {}).get("features", {})
    class_names = {}
    for column, feature in features.items():
        if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
            continue
        if column in schema.names and pyarrow.types.is_integer(schema.field(column).type):
            class_names[column] = feature["names"]
    return class_names


def _as_rows(
    records: Iterable[Json],
    schema: pyarrow.Schema,
    class_names: ClassNames,
    rules: Rules,
    first: int,
) -> Iterator[Row]:
    struct_columns = []
    if rules is Rules.CURRENT:
        struct_columns = [column for column in schema if _holds_structs(column.type)]
    for number, values in enumerate(records, first):
        for column in struct_columns:
            if column.name in values:
                values[column.name] = _without_absent_keys(values[column.name], column.type)
        yield _with_class_names(number, values, class_names)


def _holds_structs(arrow_type: pyarrow.DataType) -> bool:
    while isinstance(arrow_type, pyarrow.ListType | pyarrow.LargeListType):
        arrow_type = arrow_type.value_type
    return pyarrow.types.is_struct(arrow_type)


def _without_absent_keys(value: Any, arrow_type: pyarrow.DataType) -> Any:
    """Drop the nulls of structs. Arrow gives each object the keys of all the others, as nulls.

    A call to one tool would otherwise be learnt with the arguments of every other tool.
    """
    if isinstance(value, list) and _holds_structs(arrow_type):
        return [_without_absent_keys(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict) and pyarrow.types.is_struct(arrow_type):
        return {
            key: _without_absent_keys(item, arrow_type.field(key).type)
            for key, item in value.items()
            if item is not None
        }
    return value


def _with_class_names(number: int, values: Json, class_names: ClassNames) -> Row:
    for column, names in class_names.items():
        index = values[column]
        if index is None or index < 0:  # A negative number marks a row that has no label.
            values[column] = None
        elif index < len(names):
            values[column] = names[index]
        else:
            problem = f"field {column}: is {index}, and it has {len(names)} classes. Correct it"
            return Row(number, values, problem)
    return Row(number, values)


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote the folder, with one split or with several."""
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def open_dataset(source: Source, key: str) -> "Dataset":
    """Return one split of a hub data set, a copy of its repository, or a `save_to_disk` folder.

    `key` is the recipe's key, such as `data.eval`, which decides the default split.
    """
    return with_images_undecoded(_open_split(source, key, streaming=False))


@dataclass(frozen=True)
class DatasetShard:
    """One of the files of a data set that is streamed. It is read as a `DataFile` is."""

    dataset: "IterableDataset"
    index: int
    name: str

    def read(self, start: Bookmark = START) -> Iterator[Row]:
        """Yield the rows from `start` on. `datasets` reads the file from its beginning."""
        shard = self.dataset.shard(self.dataset.num_shards, self.index)
        if start.number > 1:
            shard = shard.skip(start.number - 1)
        try:
            if shard.features:
                yield from read_dataset(shard, Rules.CURRENT, start.number)
                return
            # Some formats, such as JSON, tell their types only as they are read.
            first = start.number
            for table in shard.with_format("arrow").iter(BATCH_ROWS):
                yield from _as_rows(table.to_pylist(), table.schema, {}, Rules.CURRENT, first)
                first += len(table)
        except Exception as error:  # `datasets` has tried again already, if the network failed.
            raise UserError(
                f"{self.name}: cannot be read ({str(error).strip().rstrip('.')}). "
                "Check the data set and the network."
            ) from None

    def bookmark(self, row: Row, earlier: Bookmark) -> Bookmark:
        """Return the bookmark of one of the rows."""
        return Bookmark(row.number)


def stream_dataset(source: Source, key: str) -> list[DatasetShard]:
    """Return the files of the split that `open_dataset` would, without downloading any."""
    dataset = _open_split(source, key, streaming=True)
    if is_saved_dataset(Path(source.path)):
        dataset = dataset.to_iterable_dataset(max(len(dataset.cache_files), 1))
    if dataset.features:
        dataset = with_images_undecoded(dataset)
    return [
        DatasetShard(dataset, index, f"{source.path} shard {index + 1}")
        for index in range(dataset.num_shards)
    ]


def _open_split(source: Source, key: str, streaming: bool) -> Any:
    import datasets

    is_saved = is_saved_dataset(Path(source.path))
    if is_saved and source.subset:
        raise UserError(
            f"{key}: {source.path} is a saved data set, which has no subsets. Remove subset."
        )
    try:
        if is_saved:
            dataset = datasets.load_from_disk(source.path)
        else:
            dataset = datasets.load_dataset(
                source.path, source.subset, split=source.split, streaming=streaming
            )
    except Exception as error:  # A wrong name and a lost network raise errors of no common base.
        raise UserError(
            f"{key}: {source.path} is not a file here, and it could not be loaded as a data set: "
            f"{str(error).strip().rstrip('.')}. "
            "Check the path or id, its subset and split, and the network."
        ) from None
    if isinstance(dataset, dict):
        splits = [str(name) for name in dataset]
        dataset = dataset[_choose_split(source, key, splits)]
    elif is_saved and source.split:
        raise UserError(f"{key}: {source.path} is saved without splits. Remove split.")
    return dataset


def _choose_split(source: Source, key: str, splits: list[str]) -> str:
    wanted = [source.split] if source.split else DEFAULT_SPLITS.get(key, [])
    for name in wanted:
        if name in splits:
            return name
    raise UserError(
        f"{key}: {source.path} has the splits {', '.join(splits)}."
        f"{did_you_mean(source.split or '', splits)} "
        f"Name one: {{path: {source.path}, split: {splits[0]}}}."
    )


def read_dataset(
    dataset: "Dataset | IterableDataset", rules: Rules = Rules.CURRENT, first: int = 1
) -> Iterator[Row]:
    """Yield the rows of a data set, with the names of its classes in place of their numbers.

    `first` is the number that its first row gets.
    """
    import datasets

    class_names = {
        column: feature.names
        for column, feature in dataset.features.items()
        if isinstance(feature, datasets.ClassLabel)
    }
    return _as_rows(dataset, dataset.features.arrow_schema, class_names, rules, first)
