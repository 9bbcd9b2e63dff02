"""Writing files and folders so that a crash leaves the old version or the new one, never half.

Everything is first written under a hidden name, the draft, which then replaces its target.
"""

import ctypes
import errno
import fcntl
import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from safetune.errors import SafetuneError, UserError
from safetune.recipe.schema import Json

if TYPE_CHECKING:
    import torch

DRAFT = ".partial"
_WRONG_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EBADF, errno.EOPNOTSUPP)
# Arguments of Linux's renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_SAFETENSORS_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def draft_of(path: Path) -> Path:
    """Return the hidden name beside `path` under which it is written."""
    return path.with_name(f".{path.name}{DRAFT}")


@contextmanager
def explaining_a_failed_write(path: Path) -> Iterator[None]:
    """Turn a full disk, or a place that cannot be written, into a message that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in _WRONG_PLACE:
            raise UserError(
                f"{path} cannot be written ({error.strerror}). Choose another place."
            ) from None
        if error.errno in _NO_SPACE:
            raise SafetuneError(
                f"The disk is full ({error.strerror}), so {path} was not written. What was saved "
                "before is whole. Free some space and run the same command again."
            ) from None
        raise


@contextmanager
def new_folder(target: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a hidden folder to fill. It is then synced, and replaces `target` in one step.

    An empty `target` is kept, and the files are moved into it, since it may be a mount point or
    the working folder, or have its own permissions. With `replace=False`, a `target` that holds
    anything is refused.
    """
    target = target.resolve()
    keeps_folder = target.is_dir() and (is_empty(target) or target.is_mount())
    draft = draft_of(target)
    if keeps_folder:
        draft = target / DRAFT

    if not replace:
        _refuse_unless_empty(target)
    with explaining_a_failed_write(target), _exclusive_draft(draft, target):
        if not replace:  # another job may have finished in the meantime
            _refuse_unless_empty(target)
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
        if not replace:  # a user may have put something there in the meantime
            _refuse_unless_empty(target)

        if keeps_folder:
            _move_into(draft, target)
            _sync(target)
            return
        if replace and target.exists():
            _exchange(draft, target)
        else:
            draft.rename(target)
        _sync(target.parent)


def _refuse_unless_empty(target: Path) -> None:
    is_empty_folder = target.is_dir() and is_empty(target)
    if target.exists() and not is_empty_folder:
        raise UserError(
            f"{target} exists and is not empty. This command never overwrites: give a new folder."
        )


@contextmanager
def _exclusive_draft(draft: Path, target: Path) -> Iterator[None]:
    """Make `draft` an empty folder that no other job writes, and remove it afterwards.

    The system releases the lock of a job that is killed.
    """
    busy = UserError(f"Another job is writing {target}. Wait for it, or give another folder.")
    draft.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            descriptor = os.open(draft, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            _lock(descriptor, wait=False)
            # The job that held the lock may have finished, and moved the folder that we opened.
            if not _still_names(draft, descriptor):
                raise busy
        except (BlockingIOError, FileNotFoundError):
            raise busy from None
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        for leftover in draft.iterdir():  # from a job that was killed
            if leftover.is_dir() and not leftover.is_symlink():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        yield


def _lock(descriptor: int, wait: bool) -> None:
    operation = fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        # Some network file systems cannot lock a folder, and checkpoints must work there too.
        if error.errno not in _NO_LOCKS:
            raise


def contents(folder: Path) -> list[Path]:
    """List a folder, without what a file system or an interrupted write leaves in it."""
    return [path for path in folder.glob("*") if path.name not in ("lost+found", DRAFT)]


def is_empty(folder: Path) -> bool:
    """Whether `folder` is absent or has no `contents`."""
    return not contents(folder)


def _move_into(draft: Path, target: Path) -> None:
    old_files = [path for path in contents(target) if path.is_file()]
    stale_files = [path for path in old_files if not (draft / path.name).exists()]
    # The config goes last, so that nothing loads the folder before it is whole.
    for path in sorted(draft.iterdir(), key=lambda path: path.name.endswith("config.json")):
        shutil.rmtree(target / path.name, ignore_errors=True)
        path.replace(target / path.name)
    for path in stale_files:
        path.unlink()


def _exchange(draft: Path, target: Path) -> None:
    """Swap the names of two folders, atomically where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is not None:
        status = renameat2(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE)
        if status == 0:
            return
    # NFS, for one, cannot exchange.
    old = target.with_name(f".{target.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    target.rename(old)
    draft.rename(target)
    old.rename(draft)


def cache_folder(name: str) -> Path:
    """Return the path of one of safetune's caches, under `SAFETUNE_CACHE` if that is set."""
    root = os.environ.get("SAFETUNE_CACHE") or "~/.cache/safetune"
    return Path(root).expanduser() / name


def remove_folder(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted one never has its name."""
    hidden = draft_of(folder)
    shutil.rmtree(hidden, ignore_errors=True)
    folder.rename(hidden)
    shutil.rmtree(hidden)


def read_json(path: Path) -> Json:
    """Return the object in a JSON file, or {} if the file is absent. A damaged one is refused."""
    try:
        if not path.exists():
            return {}
        values = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} is damaged (it holds no object). Copy or download it again.")
    return values


def write_json(path: Path, values: Mapping[str, object]) -> None:
    """Replace a file atomically with indented JSON."""
    write_text(path, json.dumps(values, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace a file atomically with UTF-8 text. Its folder is made if needed."""
    with new_file(path) as file:
        file.write(text.encode())


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a hidden file to fill. It is then synced, and replaces `path` in one step.

    Threads and jobs that write one path at once, as they do in a cache, take turns.
    """
    draft = draft_of(path)
    with explaining_a_failed_write(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _turn_to_write(draft):
            try:
                with draft.open("wb") as file:
                    yield file
                _sync(draft)
                draft.replace(path)
            except BaseException:
                draft.unlink(missing_ok=True)
                raise


@contextmanager
def _turn_to_write(draft: Path) -> Iterator[None]:
    """Wait until no other writer has the file `draft`, and keep the others waiting."""
    while True:
        with draft.open("ab") as file:
            _lock(file.fileno(), wait=True)
            # The writer before us has moved or removed the file that we opened.
            if _still_names(draft, file.fileno()):
                yield
                return


def _still_names(path: Path, descriptor: int) -> bool:
    """Whether `path` is still the file or folder that was opened as `descriptor`."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LazyTensor(NamedTuple):
    """A tensor whose values are read only when it is written, so that one is held at a time."""

    shape: Sequence[int]
    dtype: "torch.dtype"
    read: Callable[[], "torch.Tensor"]


TensorFiles = dict[str, dict[str, LazyTensor]]  # by the file's name, then by the tensor's


def safetensors_header(layout: Mapping[str, tuple[Sequence[int], "torch.dtype"]]) -> bytes:
    """Return the start of a safetensors file, given each tensor's shape and dtype in file order."""
    header: Json = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (shape, dtype) in layout.items():
        end = start + math.prod(shape) * dtype.itemsize
        dtype_code = _SAFETENSORS_DTYPES[str(dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype_code, "shape": list(shape), "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # aligns the tensors to 8 bytes
    return len(encoded).to_bytes(8, "little") + encoded


def write_tensors(folder: Path, files: TensorFiles) -> None:
    """Write safetensors files, holding one tensor at a time. The library needs all at once."""
    for file_name, tensors in files.items():
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        with open(folder / file_name, "wb") as file:
            file.write(safetensors_header(layout))
            for tensor in tensors.values():
                file.write(_read_bytes(tensor))


def _read_bytes(tensor: LazyTensor) -> memoryview:
    import torch  # not at the top: the command line uses this module before it needs torch

    values = tensor.read().to("cpu", tensor.dtype).contiguous()
    return values.view(-1).view(torch.uint8).numpy().data


def read_tensors(files: TensorFiles) -> None:
    """Read and discard every tensor, in the order of `write_tensors`.

    The ranks that write nothing call this, since all ranks must join in gathering a sharded tensor.
    """
    for tensors in files.values():
        for tensor in tensors.values():
            tensor.read()
