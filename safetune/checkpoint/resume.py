"""Whether a command continues the run in its output folder, and from which checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetune.checkpoint.files import Damaged, Identity, read_state
from safetune.cluster.topology import tell
from safetune.data.corpus import Data
from safetune.disk import file_digest, remove_folder
from safetune.errors import UserError
from safetune.model.fingerprint import ends_fingerprint, weight_digests
from safetune.recipe.load import KEYS
from safetune.recipe.schema import Recipe
from safetune.recipe.versions import Rules, rules_of, stored_settings
from safetune.resolve.job import Job
from safetune.run import Run

FRESH = "Pass --fresh to move the old run aside and start again, or set another output."
CORRECTED = (
    "The rows are those that this run began with, but their tokens or masks have been corrected since. "
    "It goes on with the corrected ones."
)
ANOTHER_DAY = "The chat template writes today's date, so the rows now have that in place of the day on which the run began."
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
]
FREE_KEYS += [
    f"train.{key}"
    for key in ("micro_batch", "save_every", "eval_every", "keep_checkpoints", "timeout")
]
FREE_KEYS += [
    "train.steps",
    "train.epochs",
    "federated.rounds",
    "model.kernels",
    "data.max_images",
    "data.fetch_urls",
]
FREE_KEYS += ["data.image_folder"]
# Files may move: these are compared by what they hold.
BY_CONTENT = "data.train", "data.eval"


def identity_of(job: Job, data: Data) -> Identity:
    """What a run's folder and each of its checkpoints record of it."""
    recipe = job.recipe
    flat = {key: recipe.value(key) for key in KEYS if not key.startswith(tuple(FREE_KEYS))}
    for key in BY_CONTENT:
        flat[key] = flat[key] if isinstance(flat[key], float | None) else "given"
    base = start_identity(recipe)
    flat |= base["settings"] | {
        "zero.config.scheduler": (recipe.value("zero.config") or {}).get("scheduler")
    }
    of_data = Identity(
        data=data.fingerprint, raw=data.raw, version=data.rules.value, rows=data.counts
    )
    of_data |= Identity(
        roles=list(data.trained.roles), labels_by_place=data.trained.labels_by_place
    )
    of_data |= Identity(has_reasoning=data.trained.has_reasoning)
    return base | of_data | Identity(settings=flat, template=job.tokenizer.chat_template)


def base_identity(recipe: Recipe) -> Identity:
    """A hub model is known by its revision, and a folder by its content."""
    paths = {key: recipe.value(key) for key in ("model.path", "model.encoder")}
    folders = {key: Path(path) for key, path in paths.items() if path and Path(path).is_dir()}
    settings = paths | {
        key: f"a folder with fingerprint {ends_fingerprint(path)}" for key, path in folders.items()
    }
    weights = {
        key: weight_digests(path) for key, path in folders.items() if recipe.model.pretrained
    }
    return {"settings": settings, "weights": weights}


def start_identity(recipe: Recipe) -> Identity:
    """Where the objective has a reference, the adapter that the run starts from is part of that."""
    identity, folder = base_identity(recipe), recipe.adapter.init_from
    if folder and recipe.objective.has_reference:
        files = sorted(Path(folder).glob("adapter_model.*"))
        identity["weights"]["adapter.init_from"] = {file.name: file_digest(file) for file in files}
    return identity


def other_weights(saved: Identity, now: Identity) -> list[str]:
    """A line for each weight file that differs. The first runs of format 1 recorded none."""
    then = saved.get("weights", {})
    files = (
        (key, name, digest) for key in then for name, digest in now["weights"].get(key, {}).items()
    )
    return [
        f"  {key}: the content of {name}"
        for key, name, digest in files
        if then[key].get(name) != digest
    ]


def other_rows(saved: Identity, counts: dict[str, int]) -> str:
    rows = ((part, then, counts.get(part, 0)) for part, then in saved.get("rows", {}).items())
    changes = [f"{part} {then:,} -> {now:,}" for part, then, now in rows if then != now]
    return "the data's content, or how it is tokenized" + (
        f" (rows: {', '.join(changes)})" if changes else ""
    )


def newest_checkpoint(run: Run) -> tuple[Path, Identity] | None:
    """The newest whole checkpoint and its state, or None if the folder holds nothing worth keeping."""
    for folder in run.checkpoints():
        try:
            return folder, read_state(folder)
        except Damaged as damage:
            tell(f"Warning: {damage} It is passed over.")
    if run.checkpoints() or run.has_results():
        raise UserError(
            f"{run.folder} holds a run, but no whole checkpoint to resume from. {FRESH}"
        )
    return None


def read_data_of(saved: Identity, read: Callable[..., Data]) -> tuple[Data, bool]:
    """A stored run's data, and whether it is what the run began with. `read` takes the `rules` to prepare it by."""
    data = read(rules=rules_of(saved))
    if data.fingerprint == saved["data"]:
        return data, True
    if "raw" in saved:
        note = ANOTHER_DAY
        same = data.raw == saved["raw"] and "strftime_now" in (saved.get("template") or "")
    else:
        note = CORRECTED
        same = read(rules=Rules.FORMAT_1).fingerprint == saved["data"]
    if not same:
        return data, False
    return replace(data, notes=[*data.notes, note]), True


def check_same_run(run: Run, saved: Identity, now: Identity, total: int, same_data: bool) -> None:
    # Any other key that the checkpoint lacks is newer than it, and its default changes nothing.
    stored = stored_settings(saved)
    then = {
        key: stored.get(key, KEYS[key].default if key in KEYS else None) for key in now["settings"]
    }
    changes = [
        f"  {key}: {then[key]} -> {value}"
        for key, value in now["settings"].items()
        if then[key] != value
    ]
    if not changes and not same_data:
        changes = [f"  {other_rows(saved, now['rows'])}"]
    changes += other_weights(saved, now)
    if changes:
        raise UserError(
            "\n".join([f"{run.folder} holds a run that differs from this one in:", *changes, FRESH])
        )
    if saved["position"]["step"] > total:
        raise UserError(
            f"{run.folder} has taken {saved['position']['step']} steps, more than {total}. {FRESH}"
        )


def drop_checkpoints_after(run: Run, step: int) -> None:
    """Damaged ones, which must not count among those to keep."""
    for folder in run.checkpoints():
        if int(folder.name.removeprefix("step-")) > step:
            remove_folder(folder)
