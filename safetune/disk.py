"""Writing so that a crash leaves the old thing or the new one, and never half of either."""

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
from typing import TYPE_CHECKING, NamedTuple

from safetune.errors import SafetuneError, UserError
from safetune.recipe.schema import Json

if TYPE_CHECKING:
    import torch

_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "float64": "F64", "bool": "BOOL"}
_DTYPES |= {"uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64"}
DRAFT = ".partial"


@contextmanager
def explaining_a_failed_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (
            errno.EACCES,
            errno.EPERM,
            errno.EROFS,
            errno.ENOTDIR,
            errno.EISDIR,
            errno.EEXIST,
        ):
            raise UserError(
                f"{path} cannot be written ({error.strerror}). Choose another place."
            ) from None
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SafetuneError(
            f"The disk is full ({error.strerror}), so {path} was not written. What was saved before is whole. "
            "Free some space and run the same command again."
        ) from None


@contextmanager
def new_folder(target: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a hidden folder to fill. It is then synced, and takes the place of `target` in one step.

    An empty folder is filled instead: it may be a mount point, or the working folder, or have its own permissions.
    Without `replace`, a target that holds anything is refused.
    """
    target = target.resolve()
    in_place = target.is_dir() and (is_empty(target) or target.is_mount())
    draft = target / DRAFT if in_place else target.with_name(f".{target.name}{DRAFT}")
    if not replace:
        _refuse_unless_empty(target)
    with explaining_a_failed_write(target), _claimed(draft, target):
        if not replace:  # another job may have finished meanwhile
            _refuse_unless_empty(target)
        yield draft
        for path in *draft.rglob("*"), draft:
            _sync(path)
        if not replace:  # or a user have put something there
            _refuse_unless_empty(target)
        if in_place:
            _move_into(draft, target)
        elif replace and target.exists():
            _swap(draft, target)
        else:
            draft.rename(target)
        _sync(target if in_place else target.parent)


def _refuse_unless_empty(target: Path) -> None:
    if target.exists() and not (target.is_dir() and is_empty(target)):
        raise UserError(
            f"{target} exists and is not empty. This command never overwrites: give a new folder."
        )


@contextmanager
def _claimed(draft: Path, target: Path) -> Iterator[None]:
    """An empty draft that no other job writes, and that is removed afterwards. A job that is killed loses its claim."""
    busy = UserError(f"Another job is writing {target}. Wait for it, or give another folder.")
    draft.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            descriptor = os.open(draft, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            _lock(descriptor)
            if not os.path.samestat(
                os.fstat(descriptor), draft.stat()
            ):  # its owner has finished, and moved it
                raise busy
        except (BlockingIOError, FileNotFoundError):
            raise busy from None
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        for path in draft.iterdir():  # left by a job that was killed
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        yield


def _lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some network file systems cannot lock a folder, and a checkpoint must be saved there all the same.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EBADF, errno.EOPNOTSUPP):
            raise


def contents(folder: Path) -> list[Path]:
    """Without what a file system, or a write that was killed, leaves in it."""
    return [path for path in folder.glob("*") if path.name not in ("lost+found", DRAFT)]


def is_empty(folder: Path) -> bool:
    return not contents(folder)


def _move_into(draft: Path, target: Path) -> None:
    """The config goes last, so that nothing loads the folder before it is whole."""
    stale = [
        path for path in contents(target) if path.is_file() and not (draft / path.name).exists()
    ]
    for path in sorted(draft.iterdir(), key=lambda path: path.name.endswith("config.json")):
        shutil.rmtree(target / path.name, ignore_errors=True)
        path.replace(target / path.name)
    for path in stale:
        path.unlink()


def _swap(draft: Path, target: Path) -> None:
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    here, rename_exchange = -100, 2
    if exchange is None or exchange(here, bytes(draft), here, bytes(target), rename_exchange) != 0:
        old = target.with_name(f".{target.name}.old")  # NFS cannot exchange
        shutil.rmtree(old, ignore_errors=True)
        target.rename(old)
        draft.rename(target)
        old.rename(draft)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("SAFETUNE_CACHE") or "~/.cache/safetune").expanduser() / name


def remove_folder(folder: Path) -> None:
    """Hide it first, so that a half-removed folder never stands under its name."""
    hidden = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(hidden, ignore_errors=True)
    shutil.rmtree(folder.rename(hidden))


def read_json(path: Path) -> Json:
    """A file of settings that a library or a run wrote. Empty if it is absent."""
    try:
        values = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} is damaged (it holds no object). Copy or download it again.")
    return values


def write_json(path: Path, values: Mapping[str, object]) -> None:
    write_text(path, json.dumps(values, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with explaining_a_failed_write(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        _sync(draft)
        draft.replace(path)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def safetensors_header(layout: Mapping[str, tuple[Sequence[int], "torch.dtype"]]) -> bytes:
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, dtype) in layout.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        code = _DTYPES[str(dtype).removeprefix("torch.")]
        header[name] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class LazyTensor(NamedTuple):
    shape: Sequence[int]
    dtype: "torch.dtype"
    read: Callable[[], "torch.Tensor"]


TensorFiles = dict[str, dict[str, LazyTensor]]  # by file, then by name


def write_tensors(folder: Path, files: TensorFiles) -> None:
    """As safetensors, reading one at a time. The library wants them all at once."""
    import torch  # not at the top: the command line uses this module before it needs torch

    for name, tensors in files.items():
        with open(folder / name, "wb") as file:
            file.write(safetensors_header({key: tensor[:2] for key, tensor in tensors.items()}))
            for _, dtype, read in tensors.values():
                file.write(
                    read().to("cpu", dtype).contiguous().view(-1).view(torch.uint8).numpy().data
                )


def read_tensors(files: TensorFiles) -> None:
    """What a rank that writes nothing does meanwhile: reading a sharded tensor takes every rank."""
    for tensor in (tensor for tensors in files.values() for tensor in tensors.values()):
        tensor.read()
