"""Checkpoints: the trainable weights, Adam's moments and a little JSON. docs/runs.md gives the format."""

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
from safetune.model.weights.stored import open_file
from safetune.recipe.schema import Json
from safetune.run import Run
from safetune.training.state import TrainState
from safetune.training.tuner import Tuner
from safetune.zero.state import MOMENTS, WEIGHT

FORMAT = 1
SCALER_KEYS = r"(cur|last)_.*(scale|iter|hysteresis)"
CHECKPOINT_FILES = {WEIGHT: "weights.safetensors"} | {
    moment: f"{moment}.safetensors" for moment in MOMENTS
}


class Damaged(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"{folder} is damaged ({cause}).")


class Identity(TypedDict, total=False):
    """What a resumed run must agree with. The first runs of format 1 recorded only `settings` and `data`."""

    settings: Json
    weights: dict[str, dict[str, str]]
    data: str
    raw: str
    version: int  # see `Rules`
    roles: list[str]
    labels_by_place: bool
    has_reasoning: bool
    rows: dict[str, int]
    template: str | None
    position: Json  # in a checkpoint: its `TrainState`


def checkpoint_files(tuner: Tuner) -> TensorFiles:
    state = tuner.sharded.state
    return {file: state.lazy(kind) for kind, file in CHECKPOINT_FILES.items()}


def save_checkpoint(tuner: Tuner, run: Run, state: TrainState, identity: Identity) -> None:
    if not tuner.ranks.first:
        return read_tensors(checkpoint_files(tuner))
    state.optimizer_steps, scaler = tuner.sharded.state.optimizer_steps, loss_scaler(tuner.engine)
    state.loss_scaler = {key: scaler[key] for key in scaler if re.fullmatch(SCALER_KEYS, key)}
    run.sync_log()  # a resumed run keeps the lines up to this step
    with new_folder(run.folder / "checkpoints" / f"step-{state.step}") as folder:
        write_tensors(folder, checkpoint_files(tuner))
        sums = {file: file_digest(folder / file) for file in CHECKPOINT_FILES.values()}
        content = {"format": FORMAT, "position": asdict(state), **identity, "sha256": sums}
        (folder / "state.json").write_text(
            json.dumps(content | {"checksum": checksum_of(content)}, indent=1)
        )
    for old in run.checkpoints()[
        tuner.recipe.train.keep_checkpoints :
    ]:  # only now that the new one is whole
        remove_folder(old)


def read_state(folder: Path) -> Identity:
    """A checkpoint's JSON, once every file has been checked against it."""
    try:
        content = json.loads((folder / "state.json").read_text())
        if content["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {content['format']}, and this safetune reads {FORMAT}. Upgrade it."
            )
        if content.pop("checksum") != checksum_of(content):
            raise Damaged(folder, "state.json does not match its checksum")
        for file, digest in content["sha256"].items():
            if file_digest(folder / file) != digest:
                raise Damaged(folder, f"{file} does not match its checksum")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(folder, f"{type(error).__name__}: {error}") from None
    except OSError as error:  # it may pass, and a checkpoint that is called damaged gets removed
        raise UserError(
            f"{folder} cannot be read ({error.strerror}). Try again once it can."
        ) from None
    return content


def load_checkpoint(
    tuner: Tuner, folder: Path, progress: TrainState, weights_only: bool = False
) -> None:
    """The first rank reads each tensor and sends it, and every rank keeps its part."""
    tuner.meter.enter("load")
    state, ranks = tuner.sharded.state, tuner.ranks
    state.reset_optimizer(progress.optimizer_steps)
    for kind in [WEIGHT] if weights_only else CHECKPOINT_FILES:
        stored = open_file(folder / CHECKPOINT_FILES[kind]) if ranks.first else {}
        stored = on_whole_model(stored, state.shapes, tuner.sharded.inner)
        for name, shape in state.shapes.items():
            whole = torch.empty(shape.numel(), device=ranks.device)
            if ranks.first:
                if name not in stored or stored[name].shape != tuple(shape):
                    raise UserError(
                        f"{folder} has no {name} of shape {list(shape)}: it is of another model."
                    )
                stored[name].copy_to(whole)
            dist.broadcast(whole, 0)
            state.write(name, whole, kind)
    state.finish_writes()
    tuner.sharded.gather_resident()
    scaler = loss_scaler(tuner.engine)
    scaler.update({key: value for key, value in progress.loss_scaler.items() if key in scaler})
    tuner.steps, tuner.updates = progress.step, progress.updates


def checksum_of(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
