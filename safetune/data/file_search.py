"""Finds the data files that a path, folder or glob names."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from safetune.data.readers.files import FORMATS, FileFormat, format_of
from safetune.data.readers.text_files import COMPRESSED
from safetune.errors import UserError, did_you_mean
from safetune.recipe.versions import Rules
from safetune.run import written_by_runs

# A file with one of these endings may hold rows, so it is refused rather than passed over.
UNREAD_SPREADSHEETS = {".xls", ".xlsb", ".ods", ".fods", ".numbers"}
UNREAD_TABLES = {".xml", ".avro", ".orc", ".pkl", ".dbf", ".sqlite"}
ARCHIVES = {".tar", ".tgz", ".7z", ".rar", *COMPRESSED}
UNREAD_FORMATS = UNREAD_SPREADSHEETS | UNREAD_TABLES | ARCHIVES
# Descriptions, and the lock files of spreadsheet programs.
_NOT_DATA = re.compile(r"(?i)~\$|(readme|license)(\.|$)")


def find_files(name: str, key: str, rules: Rules) -> list[Path]:
    """Return the data files that `name` stands for, sorted. `key` begins each error."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path]

    candidates = _candidate_files(path, rules)
    files = {file for file in candidates if _is_read(file, rules)}
    unread = sorted(file for file in candidates - files if file.suffix.lower() in UNREAD_FORMATS)
    if unread and rules is Rules.CURRENT:
        raise UserError(
            f"{key}: {unread[0]} may hold rows, in a format that is not read. Save it as .xlsx, "
            ".csv or .jsonl, or name only the other files, with a pattern such as "
            f"{unread[0].parent / '*.csv'}."
        )
    if files:
        return sorted(files)
    if path.is_dir() or re.search(r"[*?]", name):
        raise UserError(
            f"{key}: {path} has no data files. Their names end in {', '.join(FORMATS)}."
        )
    hint = did_you_mean(path.name, [file.name for file in path.parent.glob("*")])
    raise UserError(f"{key}: there is no file {path}.{hint or ' Check the path.'}")


def _candidate_files(path: Path, rules: Rules) -> set[Path]:
    if path.is_dir():
        matches = list(_walk(path, follow_links=rules >= Rules.VERSION_1))
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
    files = {file for file in matches if file.is_file() and not _NOT_DATA.match(file.name)}
    return files - written_by_runs(files)


def _is_read(file: Path, rules: Rules) -> bool:
    file_format = format_of(file)
    if file_format is FileFormat.WORKBOOK:
        return rules >= Rules.VERSION_1
    return file_format is not None


def _walk(folder: Path, follow_links: bool) -> Iterator[Path]:
    """Yield the files that are not hidden. A folder that several links lead to is read once."""
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=follow_links):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            subfolders.clear()
            continue
        visited.add(real_parent)
        # Real folders come before links, so that files go by their own paths.
        shown = [Path(parent, name) for name in subfolders if not name.startswith(".")]
        shown.sort(key=lambda path: (path.is_symlink(), path.name))
        subfolders[:] = [path.name for path in shown]
        for name in names:
            if not name.startswith("."):
                yield Path(parent, name)
