"""Whether a command continues the run in its output folder, and from which checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetune.checkpoint.files import Damaged, Identity, has_weights_of, load_weights, read_state
from safetune.checkpoint.identity import changed_weights, describe_changed_data
from safetune.cluster.topology import tell
from safetune.data.corpus import Data
from safetune.disk import remove_folder
from safetune.errors import UserError
from safetune.model.adapters.tensors import ADAPTER_FILE
from safetune.recipe.load import KEYS
from safetune.recipe.versions import Rules, rules_of, stored_settings
from safetune.run import Run
from safetune.training.loop import finite_metrics
from safetune.training.prepared import Prepared
from safetune.training.state import TrainState

FRESH = "Pass --fresh to move the old run aside and start again, or set another output."
CORRECTED = (
    "The rows are those that this run began with, but their tokens or masks have been corrected "
    "since. It goes on with the corrected ones."
)
ANOTHER_DAY = (
    "The chat template writes today's date, so the rows now have that in place of the day on which "
    "the run began."
)


def newest_checkpoint(run: Run) -> tuple[Path, Identity] | None:
    """Return the newest whole checkpoint and its record, or None if the folder has no run yet."""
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
    """Return a stored run's data, and whether it is what the run began with.

    `read` prepares the data by the `rules` that it is given.
    """
    data = read(rules=rules_of(saved))
    if data.fingerprint == saved["data"]:
        return data, True

    # The tokens differ. The rows may still be the same, for one of two reasons.
    if "raw" in saved:
        writes_date = "strftime_now" in (saved.get("template") or "")
        has_same_rows = writes_date and data.raw == saved["raw"]
        note = ANOTHER_DAY
    else:  # the oldest checkpoints, whose tokens followed other rules
        has_same_rows = read(rules=Rules.FORMAT_1).fingerprint == saved["data"]
        note = CORRECTED
    if not has_same_rows:
        return data, False
    return replace(data, notes=[*data.notes, note]), True


def check_same_run(run: Run, saved: Identity, now: Identity, total: int, same_data: bool) -> None:
    """Raise `UserError`, with each difference, unless this job continues the saved run."""
    stored = stored_settings(saved)
    changes = []
    for key, value in now["settings"].items():
        # A key that the checkpoint lacks is newer than it, and its default changes nothing.
        default = KEYS[key].default if key in KEYS else None
        saved_value = stored.get(key, default)
        if saved_value != value:
            changes.append(f"  {key}: {saved_value} -> {value}")
    if not changes and not same_data:
        changes.append(f"  {describe_changed_data(saved, now['rows'])}")
    changes += changed_weights(saved, now)
    if changes:
        heading = f"{run.folder} holds a run that differs from this one in:"
        raise UserError("\n".join([heading, *changes, FRESH]))

    steps_taken = saved["position"]["step"]
    if steps_taken > total:
        raise UserError(f"{run.folder} has taken {steps_taken} steps, more than {total}. {FRESH}")


def score_best_on_test(tuner: Prepared, run: Run, state: TrainState) -> None:
    """Fill in `state.test_at_best`, which checkpoints of version 1 lack, from the run's best/.

    It overwrites the tuner's weights, so call it before the checkpoint is loaded.
    """
    may_end_on_best = tuner.recipe.train.patience and state.best_loss is not None
    if not (tuner.data.test and may_end_on_best) or state.test_at_best:
        return
    file = run.folder / "best" / ADAPTER_FILE
    # A whole model, a learnt prompt and PiSSA are exported in other shapes than they train in.
    if tuner.ranks.first_only(lambda: has_weights_of(tuner, file)):
        load_weights(tuner, file)
        state.test_at_best = finite_metrics(tuner, tuner.data.test, "test_")
    else:
        tell(
            "If this run ends on the best evaluation that it has so far, it logs no test loss. "
            f"`safetune eval {run.folder} data.eval=FILE` then gives it."
        )


def drop_checkpoints_after(run: Run, step: int) -> None:
    """Remove the damaged checkpoints that were passed over, or they would count as kept ones."""
    for folder in run.checkpoints():
        if int(folder.name.removeprefix("step-")) > step:
            remove_folder(folder)
