"""From what a recipe names (files, folders, globs, hub ids) to tables of rows."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from safetune.compat.versions import dataset_fingerprint
from safetune.data.images.rows import has_image_column, layout_with_images
from safetune.data.readers.columnar import (
    is_saved_dataset,
    open_dataset,
    read_columnar,
    read_dataset,
)
from safetune.data.readers.csv_files import read_csv
from safetune.data.readers.json_files import read_json_rows
from safetune.data.readers.stored_runs import guessed_encoding
from safetune.data.readers.text_files import (
    COMPRESSED,
    read_head,
    read_plain_text,
    unicode_encoding,
)
from safetune.data.readers.totals import without_the_total
from safetune.data.readers.workbooks import choose_sheet, read_sheet
from safetune.data.rows import Row, plain_name
from safetune.data.schemas.layouts import Layout, Schema
from safetune.disk import file_digest
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Columns, DataSection, Source, Sources
from safetune.recipe.versions import Rules
from safetune.run import written_by_runs

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], "columnar"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
}
OTHER_TABLES = {
    ".xls",
    ".xlsb",
    ".ods",
    ".fods",
    ".numbers",
    ".xml",
    ".avro",
    ".orc",
    ".pkl",
    ".dbf",
    ".sqlite",
}
OTHER_TABLES |= {".tar", ".tgz", ".7z", ".rar", *COMPRESSED}
LAYOUT_ROWS = 100
HASHED_BYTES = 2**28


@dataclass(frozen=True)
class Table:
    """One file, or one split of a data set."""

    path: str
    source: int  # which of the listed sources it belongs to
    unit: str  # what a row's number counts: `line` or `row`
    names: list[str]
    layout: Layout
    version: str  # changes whenever the content does
    encoding: str | None
    read: Callable[[], Iterator[Row]]
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return Path(self.path).name

    def cut_to(self, rows: int) -> "Table":
        return replace(
            self, version=f"{self.version} {rows}", read=lambda: itertools.islice(self.read(), rows)
        )


def as_sources(named: Sources) -> list[Source]:
    listed = named if isinstance(named, list) else [named]
    return [Source(path=item, weight=1.0) if isinstance(item, str) else item for item in listed]


def find_tables(
    named: Sources,
    key: str,
    data: DataSection,
    schema: Schema | None = None,
    apart: Collection[str] = (),
) -> list[Table]:
    """`key` is the recipe's key, such as `data.train`. A folder or glob leaves out the files that are kept `apart`."""
    schema = schema or Schema()
    tables: list[Table] = []
    for index, source in enumerate(as_sources(named)):
        if source.weight != 1 and key != "data.train":
            raise UserError(
                f"{key}: every row is measured once, so {source.path} cannot have a weight. Remove it."
            )
        notes: list[str] = []
        files = (
            [] if _is_dataset(source) else _find_files(source, key, apart, schema.file_rules, notes)
        )
        for option, kind in ("sheet", "workbook"), ("quotes", "csv"):
            if getattr(source, option) is not None and kind not in map(_format, files):
                raise UserError(f"{key}: {option} has no meaning for {source.path}. Remove it.")
        found = [_file_table(path, source, index, data, schema) for path in files]
        if not found:
            found = [_dataset_table(source, index, key, data, schema)]
        if not any(found):
            raise UserError(f"{key}: {source.path} has no rows. Name data that has some.")
        first, *rest = filter(None, found)
        tables += [replace(first, notes=(*notes, *first.notes)), *rest]
    if not tables:
        raise UserError(f"{key}: the list is empty. Name a file, folder, glob or hub id.")
    return tables


def _format(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return FORMATS.get(name.suffix.lower())


def _is_dataset(source: Source) -> bool:
    path = Path(source.path)
    if path.is_dir():
        return is_saved_dataset(path) or bool(source.subset or source.split)
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path)
    return bool(is_hub_id) and not path.exists() and _format(path) is None


def _find_files(
    source: Source, key: str, apart: Collection[str], rules: Rules, notes: list[str]
) -> list[Path]:
    path = Path(source.path).expanduser()
    if source.subset or source.split:
        raise UserError(
            f"{key}: subset and split are for data sets, not files like {path}. Remove them."
        )
    if path.is_file():
        return [path]
    current = rules >= Rules.VERSION_1
    listed = (
        _below(path, current) if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
    )
    # Folders also hold descriptions, images, and the lock files of spreadsheet programs.
    found = {
        file
        for file in listed
        if file.is_file() and not re.match(r"(?i)~\$|(readme|license)(\.|$)", file.name)
    }
    found -= written_by_runs(found)
    files = {file for file in found if _format(file) and (current or _format(file) != "workbook")}
    unread = sorted(file for file in found - files if file.suffix.lower() in OTHER_TABLES)
    if unread and rules is Rules.CURRENT:
        raise UserError(
            f"{key}: {unread[0]} may hold rows, in a format that is not read. Save it as .xlsx, .csv or .jsonl, "
            f"or name only the other files, with a pattern such as {unread[0].parent / '*.csv'}."
        )
    measured = {Path(name).resolve() for name in apart} if current else set()
    if (shared := {file for file in files if file.resolve() in measured}) and shared != files:
        notes.append(
            f"{key}: {', '.join(sorted(file.name for file in shared))} is left out, since it is held out."
        )
        files -= shared
    if files:
        return sorted(files)
    if path.is_dir() or re.search(r"[*?]", source.path):
        raise UserError(
            f"{key}: {path} has no data files. Their names end in {', '.join(FORMATS)}."
        )
    hint = did_you_mean(path.name, [file.name for file in path.parent.glob("*")])
    raise UserError(f"{key}: there is no file {path}.{hint or ' Check the path.'}")


def _below(folder: Path, follow_links: bool) -> Iterator[Path]:
    """All that is not hidden. A folder that several links lead to is read once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=follow_links):
        again = os.path.realpath(parent) in seen
        seen.add(os.path.realpath(parent))
        shown = (name for name in folders if not (again or name.startswith(".")))
        folders[:] = sorted(
            shown, key=lambda name: (os.path.islink(os.path.join(parent, name)), name)
        )
        yield from (Path(parent, name) for name in files if not (again or name.startswith(".")))


def _file_table(
    path: Path, source: Source, index: int, data: DataSection, schema: Schema
) -> Table | None:
    rules = schema.file_rules
    kind, columns = _format(path), source.columns or data.columns
    if kind is None:
        raise UserError(
            f"{path}: its name does not tell a known format. Save it as one of {', '.join(FORMATS)}."
        )

    def usable(names: list[str]) -> bool:
        has_roles = schema.is_header(names, columns, data.prompt_template)
        return any([has_roles, has_image_column(names, columns, schema.sees_media)])

    in_cells = kind in ("csv", "workbook")

    def read() -> Iterator[Row]:
        if in_cells and rules is Rules.CURRENT:
            return without_the_total(every_row())
        return every_row()

    def every_row() -> Iterator[Row]:
        with _reading(path):
            if kind == "workbook":
                yield from read_sheet(path, sheet, usable)
            elif encoding is None:
                yield from read_columnar(path, class_names=rules is Rules.CURRENT)
            elif kind == "text":
                yield from read_plain_text(path, encoding, data.text_rows)
            elif kind == "csv":
                yield from read_csv(
                    path, encoding, usable, source.quotes if rules >= Rules.VERSION_1 else True
                )
            else:
                yield from read_json_rows(path, encoding, usable)

    encoding, sheet, notes = None, "", []
    with _reading(path):
        if kind == "workbook":
            sheet, others = choose_sheet(path, source.sheet, usable)
            if others and not source.sheet:
                notes.append(f"{path}: the sheet {sheet} is read, and not {', '.join(others)}.")
        elif kind != "columnar":
            encoding = source.encoding or _encoding(path, rules)
        version = f"{_version(path)} {sheet} {source.quotes}"
    unit = "line" if encoding else "row"
    if (names := _column_names(str(path), unit, read())) is None:
        return None
    # Plain text has no columns, so the mapping that other sources need does not bind it.
    mapped = source.columns if kind == "text" else columns
    layout = _layout(str(path), names, mapped, data, schema, read, in_cells)
    return Table(str(path), index, unit, names, layout, version, encoding, read, tuple(notes))


def _encoding(path: Path, rules: Rules) -> str:
    if rules is Rules.CURRENT:
        return unicode_encoding(path)
    return guessed_encoding(read_head(path), rules is Rules.FORMAT_1)


def _dataset_table(
    source: Source, index: int, key: str, data: DataSection, schema: Schema
) -> Table | None:
    dataset = open_dataset(source, key)
    if not len(dataset):
        return None
    names = dataset.column_names
    layout = _layout(
        source.path,
        names,
        source.columns or data.columns,
        data,
        schema,
        lambda: read_dataset(dataset),
        in_cells=False,
    )
    version = " ".join(
        [
            dataset_fingerprint(dataset),
            *(_version(Path(f["filename"])) for f in dataset.cache_files),
        ]
    )
    return Table(
        source.path, index, "row", names, layout, version, None, lambda: read_dataset(dataset)
    )


def _layout(
    path: str,
    names: list[str],
    mapped: Columns,
    data: DataSection,
    schema: Schema,
    read: Callable[[], Iterator[Row]],
    in_cells: bool,
) -> Layout:
    names = [name for name in names if plain_name(name) not in map(plain_name, data.ignore)]
    rows = [row.values for row in itertools.islice(read(), LAYOUT_ROWS) if not row.problem]

    def of_text(text_names: list[str], mapped: Columns) -> Layout:
        has_more = len(text_names) < len(names)
        if (
            schema.asking
            and has_more
            and schema.match(text_names, mapped, data.prompt_template) is None
        ):
            return Layout(
                "prompted", {}, schema.rules, in_cells
            )  # the other column is the whole prompt
        return schema.find(path, text_names, mapped, data.prompt_template, rows, in_cells)

    return layout_with_images(
        path, names, schema.mapping_for(names, mapped), schema.sees_media, of_text
    )


def _column_names(path: str, unit: str, rows: Iterator[Row]) -> list[str] | None:
    """Those of the first rows together, since JSON rows may leave some out. None if there are no rows."""
    first = [
        (row.number, row.problem, list(row.values)) for row in itertools.islice(rows, LAYOUT_ROWS)
    ]
    if not first:
        return None
    if all(problem for _, problem, _ in first):
        raise UserError(f"{path} {unit} {first[0][0]}: {first[0][1]}.")
    return list(dict.fromkeys(name for _, _, names in first for name in names))


def _version(path: Path) -> str:
    stat = path.stat()
    if stat.st_size > HASHED_BYTES:  # hashing it would slow every start
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return file_digest(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"{path}: cannot be read ({cause}). Check that the file is whole and readable."
        ) from None
