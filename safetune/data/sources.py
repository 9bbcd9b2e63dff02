"""Turns what a recipe names (files, folders, globs, hub ids) into tables with a known layout."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetune.compat.versions import dataset_fingerprint
from safetune.data.file_search import find_files
from safetune.data.images.columns import has_image_column, layout_with_images
from safetune.data.readers.columnar import (
    DatasetShard,
    is_saved_dataset,
    open_dataset,
    read_dataset,
    stream_dataset,
)
from safetune.data.readers.files import FIRST_ROWS, DataFile, FileFormat, file_version, format_of
from safetune.data.readers.options import ReadOptions
from safetune.data.rows import Row, plain_name
from safetune.data.schemas.known_layouts import BESIDE_A_PROMPT
from safetune.data.schemas.layouts import Layout
from safetune.data.schemas.schema import Schema
from safetune.errors import UserError
from safetune.recipe.data import Columns, DataSection, Source, Sources, as_sources
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Table:
    """One file, or one split of a data set, whose columns have been given their roles."""

    path: str
    source: int  # which of the listed sources it belongs to
    unit: str  # what a row's number counts: `line` or `row`
    names: list[str]  # the columns of its first rows
    layout: Layout
    version: str  # changes whenever the content does
    encoding: str | None
    read: Callable[[], Iterator[Row]]  # starts from the first row at each call
    notes: tuple[str, ...] = ()
    reader: DataFile | DatasetShard | None = None  # by which a stream goes on from any row

    @property
    def name(self) -> str:
        """The file's name without its folder, for messages."""
        return Path(self.path).name

    def cut_to(self, rows: int) -> "Table":
        """Return a table of only the first `rows` rows."""

        def read_first_rows() -> Iterator[Row]:
            return itertools.islice(self.read(), rows)

        return replace(self, version=f"{self.version} {rows}", read=read_first_rows)


@dataclass(frozen=True)
class Shard:
    """One file of a streamed source, which is opened only when the stream reaches it."""

    open: Callable[[], Table | None]  # gives None if it has no rows
    size: int  # in bytes, or 0 if only the hub knows


def source_names(named: Sources) -> list[str]:
    """Return a name for each source that no other has, and that trackers accept in a metric's."""
    names = []
    for source in as_sources(named):
        path = Path(source.path)
        words = [path.name, source.subset, source.split]
        if "*" in path.name:
            words[0] = path.parent.name
        names.append(re.sub(r"[^\w.-]+", "_", " ".join(filter(None, words))).strip("_"))
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{number}_{name}" for number, name in enumerate(names, 1)]


def find_tables(
    named: Sources,
    key: str,
    data: DataSection,
    schema: Schema | None = None,
    held_out_files: Collection[str] = (),
) -> list[Table]:
    """Return the tables that the recipe's `key`, such as `data.train`, names as `named`.

    `schema` says which layouts the job can read, by default those of supervised training. A folder
    or glob leaves out the `held_out_files`, unless they are all that it has.
    """
    tables: list[Table] = []
    for index, source in enumerate(as_sources(named)):
        opener = _SourceOpener(source, index, key, data, schema or Schema())
        tables += opener.tables(held_out_files)
    if not tables:
        raise UserError(f"{key}: the list is empty. Name a file, folder, glob or hub id.")
    return tables


def find_shards(
    data: DataSection, schema: Schema, held_out_files: Collection[str]
) -> list[list[Shard]]:
    """Return the files of each source of `data.train`, as `find_tables` would find them."""
    return [
        _SourceOpener(source, index, "data.train", data, schema).shards(held_out_files)
        for index, source in enumerate(as_sources(data.train))
    ]


@dataclass(frozen=True)
class _SourceOpener:
    """Opens the tables of one source."""

    source: Source
    index: int
    key: str
    data: DataSection
    schema: Schema

    @property
    def mapping(self) -> Columns:
        """The roles that the user gave to columns."""
        return self.source.columns or self.data.columns

    def tables(self, held_out_files: Collection[str]) -> list[Table]:
        source = self.source
        if (source.weight != 1 or source.share) and self.key != "data.train":
            raise UserError(
                f"{self.key}: every row is measured once, so {source.path} cannot have a weight "
                "or a share. Remove it."
            )
        notes = []
        if _is_dataset(source):
            self._refuse_unused_keys(files=[])
            opened = [self._dataset_table()]
        else:
            files = self._find_files()
            held_out = self._held_out_among(files, held_out_files)
            if held_out:
                names = ", ".join(sorted(file.name for file in held_out))
                notes.append(f"{self.key}: {names} is left out, since it is held out.")
            files = [file for file in files if file not in held_out]
            self._refuse_unused_keys(files)
            opened = [self._file_table(file) for file in files]

        tables = [table for table in opened if table is not None]
        if not tables:
            raise UserError(f"{self.key}: {source.path} has no rows. Name data that has some.")
        tables[0] = replace(tables[0], notes=(*notes, *tables[0].notes))
        return tables

    def shards(self, held_out_files: Collection[str]) -> list[Shard]:
        if _is_dataset(self.source):
            self._refuse_unused_keys(files=[])
            parts = stream_dataset(self.source, self.key)
            return [Shard(partial(self._shard_table, part), size=0) for part in parts]
        files = self._find_files()
        held_out = self._held_out_among(files, held_out_files)
        files = [file for file in files if file not in held_out]
        self._refuse_unused_keys(files)
        return [
            Shard(partial(self._file_table, file, is_streamed=True), file.stat().st_size)
            for file in files
        ]

    def _find_files(self) -> list[Path]:
        if self.source.subset or self.source.split:
            raise UserError(
                f"{self.key}: subset and split are for data sets, not files like "
                f"{self.source.path}. Remove them."
            )
        return find_files(self.source.path, self.key, self.schema.file_rules)

    def _held_out_among(self, files: list[Path], held_out_files: Collection[str]) -> set[Path]:
        if self.schema.file_rules < Rules.VERSION_1:
            return set()
        real_paths = {Path(name).resolve() for name in held_out_files}
        held_out = {file for file in files if file.resolve() in real_paths}
        if len(held_out) == len(files):
            return set()  # The user evaluates on the training files on purpose.
        return held_out

    def _refuse_unused_keys(self, files: list[Path]) -> None:
        formats = {format_of(file) for file in files}
        if self.source.sheet is not None and FileFormat.WORKBOOK not in formats:
            raise UserError(f"{self.key}: sheet has no meaning for {self.source.path}. Remove it.")
        if self.source.quotes is not None and FileFormat.CSV not in formats:
            raise UserError(f"{self.key}: quotes has no meaning for {self.source.path}. Remove it.")

    def _file_table(self, path: Path, is_streamed: bool = False) -> Table | None:
        """Return None for a file that has no rows."""
        file = DataFile(path, self.source, self._read_options())
        first_rows = list(itertools.islice(file.read(), FIRST_ROWS))
        if not first_rows:
            return None
        if all(row.problem for row in first_rows):
            first = first_rows[0]
            raise UserError(f"{path} {file.unit} {first.number}: {first.problem}.")
        names = _column_names(first_rows)
        # Plain text has no columns, so the mapping that other sources need does not bind it.
        mapping = self.source.columns if file.format is FileFormat.TEXT else self.mapping
        return Table(
            path=str(path),
            source=self.index,
            unit=file.unit,
            names=names,
            layout=self._layout(str(path), names, mapping, first_rows, in_cells=file.in_cells),
            version="" if is_streamed else file.version,
            encoding=file.encoding,
            read=file.read,
            notes=tuple(file.notes),
            reader=file,
        )

    def _read_options(self) -> ReadOptions:
        rules = self.schema.file_rules
        prompt_parts: set[str] = set()
        if rules is Rules.CURRENT:
            for names in BESIDE_A_PROMPT.values():
                prompt_parts.update(names)
            prompt_parts -= self._ignored_columns()
        return ReadOptions(self._is_usable, rules, frozenset(prompt_parts), self.data.text_rows)

    def _is_usable(self, names: list[str]) -> bool:
        if self.schema.is_header(names, self.mapping, self.data.prompt_template):
            return True
        return has_image_column(names, self.mapping, self.schema.sees_media)

    def _ignored_columns(self) -> set[str]:
        return {plain_name(name) for name in self.data.ignore}

    def _dataset_table(self) -> Table | None:
        """Return None for a data set that has no rows."""
        dataset = open_dataset(self.source, self.key)
        if len(dataset) == 0:
            return None
        read = partial(read_dataset, dataset, self.schema.file_rules)
        first_rows = list(itertools.islice(read(), FIRST_ROWS))
        names = dataset.column_names
        file_versions = [file_version(Path(file["filename"])) for file in dataset.cache_files]
        return Table(
            path=self.source.path,
            source=self.index,
            unit="row",
            names=names,
            layout=self._layout(self.source.path, names, self.mapping, first_rows, in_cells=False),
            version=" ".join([dataset_fingerprint(dataset), *file_versions]),
            encoding=None,
            read=read,
        )

    def _shard_table(self, shard: DatasetShard) -> Table | None:
        """Return None for a shard that has no rows."""
        first_rows = list(itertools.islice(shard.read(), FIRST_ROWS))
        if not first_rows:
            return None
        names = _column_names(first_rows)
        return Table(
            path=shard.name,
            source=self.index,
            unit="row",
            names=names,
            layout=self._layout(shard.name, names, self.mapping, first_rows, in_cells=False),
            version="",
            encoding=None,
            read=shard.read,
            reader=shard,
        )

    def _layout(
        self, path: str, names: list[str], mapping: Columns, first_rows: list[Row], in_cells: bool
    ) -> Layout:
        """Return the layout of a table with the columns `names`, its image columns included."""
        schema = self.schema
        template = self.data.prompt_template
        ignored = self._ignored_columns()
        names = [name for name in names if plain_name(name) not in ignored]
        rows: list[Json] = [row.values for row in first_rows if not row.problem]

        def layout_of_text(text_names: list[str], text_mapping: Columns) -> Layout:
            """Return the layout of the columns that hold no images."""
            asks_about_media = schema.inference is not None and len(text_names) < len(names)
            if asks_about_media and schema.match(text_names, text_mapping, template) is None:
                return Layout("prompted", {}, schema.rules, in_cells)  # Images are the prompt.
            return schema.find(path, text_names, text_mapping, template, rows, in_cells)

        mapping = schema.mapping_for(names, mapping)
        return layout_with_images(path, names, mapping, schema.sees_media, layout_of_text)


def _is_dataset(source: Source) -> bool:
    """Return whether the `datasets` library reads the source, rather than our readers."""
    path = Path(source.path)
    if path.is_dir():
        return is_saved_dataset(path) or bool(source.subset or source.split)
    if path.exists() or format_of(path) is not None:
        return False
    return _HUB_ID.fullmatch(source.path) is not None


def _column_names(rows: list[Row]) -> list[str]:
    """Return the columns that any of the rows has, since a JSON row may leave some out."""
    names: dict[str, None] = {}
    for row in rows:
        names.update(dict.fromkeys(row.values))
    return list(names)
