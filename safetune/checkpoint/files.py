"""A checkpoint's files: the trainable weights, Adam's moments and state.json.

Each tensor is stored whole, by name, so a run can resume on any number of ranks. docs/runs.md gives
the format.
"""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict

import torch
import torch.distributed as dist

from safetune.compat.deepspeed import loss_scaler
from safetune.disk import (
    TensorFiles,
    file_digest,
    new_folder,
    read_tensors,
    remove_folder,
    write_tensors,
)
from safetune.errors import UserError
from safetune.model.towers import on_whole_model
from safetune.model.weights.files import open_file
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import Json
from safetune.run import Run
from safetune.training.state import TrainState
from safetune.training.tuner import Tuner
from safetune.zero.state import MOMENTS, WEIGHT

FORMAT = 1
# The attributes of DeepSpeed's loss scaler that change during a run.
SCALER_KEYS = re.compile(r"(cur|last)_.*(scale|iter|hysteresis)")
CHECKPOINT_FILES = {
    WEIGHT: "weights.safetensors",
    **{moment: f"{moment}.safetensors" for moment in MOMENTS},
}


class Damaged(UserError):
    """A checkpoint is incomplete, or does not match its checksums."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"{folder} is damaged ({cause}).")


class Identity(TypedDict, total=False):
    """What a resumed run must agree with. The oldest ones have only `settings` and `data`."""

    settings: Json  # the recipe's keys that change what is learnt
    weights: dict[str, dict[str, str]]  # by recipe key, the digest of each weight file
    data: str  # a fingerprint of the tokens
    raw: str  # a fingerprint of the rows as they were read
    version: int  # see `Rules`
    roles: list[str]  # this and the next two are fields of `TrainingSummary`
    labels_by_place: bool
    has_reasoning: bool
    rows: dict[str, int]  # how many are in each split
    template: str | None  # the chat template that training used
    position: Json  # only in a checkpoint: its `TrainState`


def checkpoint_files(tuner: Tuner) -> TensorFiles:
    """Return the tensors of a checkpoint by file. Reading one gathers it from all ranks."""
    state = tuner.sharded.state
    return {file: state.lazy(kind) for kind, file in CHECKPOINT_FILES.items()}


def save_checkpoint(tuner: Tuner, run: Run, state: TrainState, identity: Identity) -> None:
    """Write a checkpoint atomically, and remove old ones. Call it on every rank."""
    if not tuner.ranks.first:
        read_tensors(checkpoint_files(tuner))  # takes part in each gather
        return

    scaler = loss_scaler(tuner.engine)
    state.loss_scaler = {key: scaler[key] for key in scaler if SCALER_KEYS.fullmatch(key)}
    state.optimizer_steps = tuner.sharded.state.optimizer_steps
    run.sync_log()  # a resumed run keeps the lines up to this step

    with new_folder(run.checkpoint_at(state.step)) as folder:
        write_tensors(folder, checkpoint_files(tuner))
        digests = {file: file_digest(folder / file) for file in CHECKPOINT_FILES.values()}
        content = {"format": FORMAT, "position": asdict(state), **identity, "sha256": digests}
        content["checksum"] = checksum_of(content)
        (folder / "state.json").write_text(json.dumps(content, indent=1))

    # Only now that the new one is whole.
    keep = tuner.recipe.train.keep_checkpoints
    for old in run.checkpoints()[keep:]:
        remove_folder(old)


def read_state(folder: Path) -> Identity:
    """Return a checkpoint's state.json. Raises `Damaged` unless every file matches its checksum."""
    try:
        content = json.loads((folder / "state.json").read_text())
        if content["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {content['format']}, and this safetune reads {FORMAT}. "
                "Upgrade it."
            )
        checksum = content.pop("checksum")
        if checksum != checksum_of(content):
            raise Damaged(folder, "state.json does not match its checksum")
        for file, digest in content["sha256"].items():
            if file_digest(folder / file) != digest:
                raise Damaged(folder, f"{file} does not match its checksum")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(folder, f"{type(error).__name__}: {error}") from None
    except OSError as error:
        # Such an error may pass, and a checkpoint that is called damaged gets removed.
        raise UserError(
            f"{folder} cannot be read ({error.strerror}). Try again once it can."
        ) from None
    return content


def load_checkpoint(tuner: Tuner, folder: Path, state: TrainState) -> None:
    """Put the tuner where a checkpoint left it: weights, optimizer and counters. On every rank."""
    tuner.meter.enter("load")
    tuner.sharded.state.reset_optimizer(state.optimizer_steps)
    for moment in MOMENTS:
        _load_tensors(tuner, folder / CHECKPOINT_FILES[moment], moment)
    load_weights(tuner, folder / CHECKPOINT_FILES[WEIGHT])

    scaler = loss_scaler(tuner.engine)
    scaler.update({key: value for key, value in state.loss_scaler.items() if key in scaler})
    tuner.steps = state.step
    tuner.updates = state.updates


def load_weights(tuner: Tuner, file: Path) -> None:
    """Set the trainable weights from a safetensors file. Call it on every rank."""
    tuner.meter.enter("load")
    _load_tensors(tuner, file, WEIGHT)
    tuner.sharded.state.finish_writes()
    tuner.sharded.gather_resident()


def has_weights_of(tuner: Tuner, file: Path) -> bool:
    """Whether `load_weights` would find every trainable weight in this file."""
    if not file.exists():
        return False
    stored = _open_tensors(tuner, file)
    shapes = tuner.sharded.state.shapes
    return all(_has_tensor(stored, name, shape) for name, shape in shapes.items())


def checksum_of(content: object) -> str:
    """Return a SHA-256 of JSON content that does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _load_tensors(tuner: Tuner, file: Path, kind: str) -> None:
    """The first rank reads each tensor and broadcasts it, and every rank keeps its own part."""
    state = tuner.sharded.state
    ranks = tuner.ranks
    stored = _open_tensors(tuner, file) if ranks.first else {}
    for name, shape in state.shapes.items():
        whole = torch.empty(shape.numel(), device=ranks.device)
        if ranks.first:
            if not _has_tensor(stored, name, shape):
                raise UserError(
                    f"{file.parent} has no {name} of shape {list(shape)}: it is of another model."
                )
            stored[name].copy_to(whole)
        dist.broadcast(whole, 0)
        state.write(name, whole, kind)


def _open_tensors(tuner: Tuner, file: Path) -> dict[str, Stored]:
    return on_whole_model(open_file(file), tuner.sharded.state.shapes, tuner.sharded.inner)


def _has_tensor(stored: dict[str, Stored], name: str, shape: torch.Size) -> bool:
    return name in stored and stored[name].shape == tuple(shape)
