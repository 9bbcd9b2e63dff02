"""Opens weight files, in safetensors or torch's own format, without reading their values."""

import json
import math
import pickle
import zipfile
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from safetune.errors import UserError
from safetune.model.hub import weight_files
from safetune.model.weights.stored import Stored, in_memory
from safetune.zero.extents import Extent, StampedFile

HEADER_LENGTH_BYTES = 8  # with which a safetensors file begins


def open_file(path: Path) -> dict[str, Stored]:
    """Return the tensors of one file by their keys. A missing or damaged file is refused."""
    try:
        if path.suffix == ".safetensors":
            return _open_safetensors(path)
        return _open_pickle(path)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than weights, and loading it could run code.") from None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}). Copy or download it again."
        ) from None


def open_checkpoint(folder: Path) -> dict[str, Stored]:
    """Return the tensors of all the weight files in a model's folder, by their keys."""
    files = weight_files(folder)
    if not files:
        raise UserError(
            f"{folder} has no weights: neither model.safetensors nor pytorch_model.bin, "
            "whole or sharded."
        )
    tensors: dict[str, Stored] = {}
    for file in files:
        tensors |= open_file(folder / file)
    return tensors


def files_by_key(folder: Path) -> dict[str, str]:
    """Return the name of the file that holds each key, for safetensors directly in `folder`."""
    files: dict[str, str] = {}
    for file in weight_files(folder):
        if file.endswith(".safetensors") and "/" not in file:
            files |= dict.fromkeys(open_file(folder / file), file)
    return files


def _open_pickle(path: Path) -> dict[str, Stored]:
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {key: in_memory(tensor) for key, tensor in tensors.items()}


def _open_safetensors(path: Path) -> dict[str, Stored]:
    tensors = {}
    with safe_open(path, "pt") as file:
        extents = _extents_by_key(path)
        for key in file.keys():  # noqa: SIM118
            shape = tuple(file.get_slice(key).get_shape())
            read = partial(_read_slice, path, key, shape)
            tensors[key] = Stored(shape, read, extents=(extents[key],))
    return tensors


def _extents_by_key(path: Path) -> dict[str, Extent]:
    """Return where each tensor of a valid safetensors file lies. The library does not tell."""
    stamped = StampedFile.as_it_is(path)
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
    header.pop("__metadata__", None)
    extents = {}
    for key, entry in header.items():
        start, stop = entry["data_offsets"]
        offset = HEADER_LENGTH_BYTES + header_length + start
        extents[key] = Extent(stamped, offset, stop - start, entry["dtype"])
    return extents


def _read_slice(
    path: Path, key: str, shape: tuple[int, ...], start: int, stop: int
) -> torch.Tensor:
    # The file is opened for each read, so that the pages that it maps leave this process again.
    with safe_open(path, "pt") as file:
        if not shape:
            return file.get_tensor(key).reshape(-1)[start:stop]
        row_size = max(math.prod(shape[1:]), 1)
        rows = file.get_slice(key)[start // row_size : math.ceil(stop / row_size)]
        skipped = start % row_size
        return rows.reshape(-1)[skipped : skipped + stop - start]
