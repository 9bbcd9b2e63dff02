"""Whether a command continues the run in its output folder, and from which checkpoint."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetune.disk import remove_folder
from safetune.errors import UserError
from safetune.recipe.load import KEYS
from safetune.recipe.schema import Recipe
from safetune.run import Run
from safetune.training.checkpoint import Damaged, read_state

FRESH = "Pass --fresh to move the old run aside and start again, or set another output."
# These change how a run is computed, reported or how long it lasts, but not what a step learns.
FREE_KEYS = [
    "output",
    "trackers",
    "push_to_hub",
    "samples",
    "hardware.",
    "memory.",
    "zero.",
    "model.shape",
    "train.micro_batch",
    "train.save_every",
    "train.eval_every",
    "train.keep_checkpoints",
    "train.timeout",
    "train.steps",
    "train.epochs",
    "federated.rounds",
]
# Files may move: these are compared by what they hold.
BY_CONTENT = "data.train", "data.eval"


def identity(recipe: Recipe, data_fingerprint: str) -> dict[str, Any]:
    """What a checkpoint records of its run."""
    flat = {key: recipe.value(key) for key in KEYS if not key.startswith(tuple(FREE_KEYS))}
    for key in BY_CONTENT:
        flat[key] = flat[key] if isinstance(flat[key], float | None) else "given"
    for key in "model.path", "model.encoder":
        if flat[key] and Path(flat[key]).is_dir():
            flat[key] = f"a folder with fingerprint {_fingerprint(Path(flat[key]))}"
    flat["zero.config.scheduler"] = (recipe.value("zero.config") or {}).get("scheduler")
    return {"settings": flat, "data": data_fingerprint}


def _fingerprint(folder: Path) -> str:
    """Of the config, and of both ends of each weight file. Reading them whole would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(
        [*folder.glob("config.json"), *folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    ):
        with path.open("rb") as file:
            digest.update(file.read(2**20))
            file.seek(max(path.stat().st_size - 2**20, 0))
            digest.update(file.read())
    return digest.hexdigest()[:12]


def newest_checkpoint(run: Run, say: Callable[[str], None]) -> tuple[Path, dict[str, Any]] | None:
    """The newest whole checkpoint and its state, or None if the folder holds nothing worth keeping."""
    for folder in run.checkpoints():
        try:
            return folder, read_state(folder)
        except Damaged as damage:
            say(f"Warning: {damage} It is passed over.")
    if run.checkpoints() or run.has_results():
        raise UserError(f"{run.folder} holds a run, but no whole checkpoint to resume from. {FRESH}")
    return None


def check_same_run(run: Run, saved: dict[str, Any], now: dict[str, Any], total: int) -> None:
    # A key that the checkpoint lacks is newer than it, and had its default then.
    then = {key: saved["settings"].get(key, KEYS[key].default if key in KEYS else None) for key in now["settings"]}
    changes = [f"  {key}: {then[key]} -> {value}" for key, value in now["settings"].items() if then[key] != value]
    if not changes and saved["data"] != now["data"]:
        changes = ["  the data's content, or how it is tokenized"]
    if changes:
        raise UserError("\n".join([f"{run.folder} holds a run that differs from this one in:", *changes, FRESH]))
    if saved["position"]["step"] > total:
        raise UserError(f"{run.folder} has taken {saved['position']['step']} steps, more than {total}. {FRESH}")


def drop_checkpoints_after(run: Run, step: int) -> None:
    """Damaged ones, which must not count among those to keep."""
    for folder in run.checkpoints():
        if int(folder.name.removeprefix("step-")) > step:
            remove_folder(folder)
