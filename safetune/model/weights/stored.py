"""A checkpoint's tensors, readable a slice at a time."""

import math
import pickle
import re
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from safetune.compat.transformers import ignored_on_load
from safetune.errors import UserError
from safetune.model.hub import weight_files

PIECE = 2**22  # elements read at once
OLD_BUFFERS = (
    r"rotary_emb\.inv_freq$",
    r"position_ids$",
    r"\.(attn|attention|crossattention)\.(masked_)?bias$",
)


@dataclass(frozen=True)
class Stored:
    """A tensor that is not in memory."""

    shape: tuple[int, ...]
    read: Callable[
        [int, int], torch.Tensor
    ]  # the elements from start to stop of the flattened tensor

    def whole(self) -> torch.Tensor:
        return self.read(0, math.prod(self.shape)).view(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.read(0, min(math.prod(self.shape), 1)).dtype

    def rows(self, span: slice) -> torch.Tensor:
        """Along the first dimension."""
        row = math.prod(self.shape[1:])
        return self.read(span.start * row, span.stop * row).view(-1, *self.shape[1:])

    def copy_to(self, target: torch.Tensor, start: int = 0) -> None:
        size = max(
            PIECE, math.prod(self.shape[1:])
        )  # less than an expert may take as long as a whole one
        for at in range(0, target.numel(), size):
            piece = target[at : at + size]
            piece.copy_(self.read(start + at, start + at + piece.numel()))

    def whole_as(self, dtype: torch.dtype) -> torch.Tensor:
        """With no whole copy in another type."""
        self.copy_to(whole := torch.empty(math.prod(self.shape), dtype=dtype))
        return whole.view(self.shape)


def in_memory(tensor: torch.Tensor) -> Stored:
    return Stored(tuple(tensor.shape), lambda start, stop: tensor.reshape(-1)[start:stop])


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Stored:
    return Stored(shape, lambda start, stop: torch.zeros(stop - start, dtype=dtype))


def joined(parts: Sequence[Stored], shape: tuple[int, ...]) -> Stored:
    """Laid end to end."""
    edges = [0, *accumulate(math.prod(part.shape) for part in parts)]

    def read(start: int, stop: int) -> torch.Tensor:
        met = range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
        pieces = [
            parts[at].read(max(start - edges[at], 0), min(stop, edges[at + 1]) - edges[at])
            for at in met
        ]
        return torch.cat(pieces) if pieces[1:] else pieces[0]

    return Stored(shape, read)


def by_rows(shape: tuple[int, ...], make: Callable[[slice], torch.Tensor], step: int = 1) -> Stored:
    """A tensor that is computed along its first dimension, in multiples of `step` rows."""
    unit = step * math.prod(shape[1:])

    def read(start: int, stop: int) -> torch.Tensor:
        return make(slice(start // unit * step, -(-stop // unit) * step)).reshape(-1)[
            start % unit :
        ][: stop - start]

    return Stored(shape, read)


def open_file(path: Path) -> dict[str, Stored]:
    try:
        if path.suffix != ".safetensors":
            tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return {name: in_memory(tensor) for name, tensor in tensors.items()}
        with safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than weights, and loading it could run code.") from None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}). Copy or download it again."
        ) from None
    return {
        name: Stored(shape, partial(_read_slice, path, name, shape))
        for name, shape in shapes.items()
    }


def _read_slice(
    path: Path, name: str, shape: tuple[int, ...], start: int, stop: int
) -> torch.Tensor:
    # Opened for each read, so that the pages it maps leave this process again.
    with safe_open(path, "pt") as file:
        if not shape:
            return file.get_tensor(name).reshape(-1)[start:stop]
        row = max(math.prod(shape[1:]), 1)
        rows = file.get_slice(name)[start // row : -(-stop // row)]
        return rows.reshape(-1)[start % row :][: stop - start]


def open_checkpoint(folder: Path) -> dict[str, Stored]:
    if not (files := weight_files(folder, lambda name: (folder / name).is_file())):
        raise UserError(
            f"{folder} has no weights: neither model.safetensors nor pytorch_model.bin, whole or sharded."
        )
    return {key: stored for file in files for key, stored in open_file(folder / file).items()}


def files_by_tensor(folder: Path) -> dict[str, str]:
    """Where a checkpoint keeps each tensor, if it is in safetensors."""
    files = weight_files(folder, lambda name: (folder / name).is_file())
    plain = [file for file in files if file.endswith(".safetensors") and "/" not in file]
    return {key: file for file in plain for key in open_file(folder / file)}


def account_for(
    model: PreTrainedModel, named: Mapping[str, Stored], where: str, say: Callable
) -> dict[str, Stored]:
    """A source for each of the model's tensors. A missing or misshapen one is refused by name, and unused ones told."""
    sources, faults = {}, []
    for tensor, names in tied_names(model):
        present = [name for name in names if name in named]
        if not present:
            if not any(
                re.search(pattern, names[0]) for pattern in ignored_on_load(model, "missing")
            ):
                faults.append(f"{names[0]} is missing")
            elif isinstance(tensor, torch.nn.Parameter):
                faults.append(f"{names[0]} is missing, and would be random")
            continue
        stored = named[present[0]]
        if stored.shape != tuple(tensor.shape):
            faults.append(f"{present[0]} is {list(stored.shape)}, not {list(tensor.shape)}")
        elif any(_differ(stored, named[other]) for other in present[1:]):
            faults.append(f"{' and '.join(present)} are tied but differ (see tie_word_embeddings)")
        sources.update(dict.fromkeys(names, stored))
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise UserError(
            f"The weights in {where} do not fit its config: {'; '.join(faults[:5])}{more}."
        )
    harmless = "|".join([*OLD_BUFFERS, *ignored_on_load(model, "unexpected")])
    if unused := sorted(
        name for name in named.keys() - model.state_dict().keys() if not re.search(harmless, name)
    ):
        if scales := [name for name in unused if "weight_scale" in name]:
            raise UserError(
                f"{where} has quantized weights ({scales[0]}), which its config does not say."
            )
        say(
            f"{len(unused)} tensors of the checkpoint have no place in the model: {', '.join(unused[:5])}"
        )
    return sources


def tied_names(model: PreTrainedModel) -> Iterator[tuple[torch.Tensor, list[str]]]:
    by_identity: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        by_identity.setdefault(id(tensor), (tensor, []))[1].append(name)
    return iter(by_identity.values())


def _differ(one: Stored, other: Stored) -> bool:
    count = min(math.prod(one.shape), 4096)
    return one.shape != other.shape or not torch.equal(one.read(0, count), other.read(0, count))


def with_mean_rows(stored: Stored, rows: int) -> Stored:
    """An embedding grown to `rows` rows. The new ones are the mean of the old."""
    width, size = math.prod(stored.shape[1:]), math.prod(stored.shape)

    @lru_cache(maxsize=1)
    def mean() -> torch.Tensor:
        step = max(PIECE // width, 1) * width
        pieces = (
            stored.read(at, min(at + step, size)).float().view(-1, width)
            for at in range(0, size, step)
        )
        return torch.stack([piece.sum(0) for piece in pieces]).sum(0) / stored.shape[0]

    def read(start: int, stop: int) -> torch.Tensor:
        if stop <= size:
            return stored.read(start, stop)
        old = [stored.read(start, size).float()] if start < size else []
        return torch.cat([*old, mean()[torch.arange(max(start, size), stop) % width]])

    return Stored((rows, *stored.shape[1:]), read)
