"""Which step of its run a folder of weights holds."""

from pathlib import Path

from safetune.errors import UserError
from safetune.results.summary import Summary
from safetune.run import is_checkpoint, open_run


def which_weights(folder: Path) -> str:
    """Return the sentences that tell a user which of a run's weights these are."""
    run = summary_of(folder)
    if run is None:
        return f"Using {folder}."
    step = step_of(folder, run)
    last_step = max(step, int(run.figures.get("step", 0)))
    text = f"Using {folder}: step {step:,} of {last_step:,}"
    best_folder = run.run.folder / "best"
    if step == run.best_step:
        return f"{text}, the best by {run.best_by}."
    if run.best_step and best_folder.is_dir():
        return f"{text}. The best by {run.best_by} is step {run.best_step:,}, in {best_folder}."
    return f"{text}."


def summary_of(folder: Path) -> Summary | None:
    """Return the records of the run that saved this folder, or None if it stands alone."""
    try:
        run, _ = open_run(folder)
    except UserError:
        return None
    return Summary.of(run)


def step_of(folder: Path, run: Summary) -> int:
    """Return the step after which the run saved these weights."""
    if is_checkpoint(folder):
        return int(folder.name.removeprefix("step-"))
    if folder.name == "best" and run.best_step:
        return run.best_step
    return run.result_step
