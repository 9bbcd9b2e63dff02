"""Checks on a whole `safetune train` of the small job, with evaluations, checkpoints and dropout."""

import shutil
from pathlib import Path

from safetensors.torch import load_file

from safetune.cluster.ranks import Ranks
from safetune.cluster.watchdog import Watchdog
from safetune.jobs.train import train
from safetune.model.adapters.tensors import ADAPTER_FILE
from safetune.recipe.schema import Json, Recipe
from safetune.run import Run
from safetune.verification.results import Result, judged

STEPS, EVERY = 18, 3
MOST_GROWTH_MIB = 0.05  # gloo lets go of its last message a moment late
TOLERANCE = 1e-4  # a GPU's attention sums its gradients in no fixed order


def _train(small: Recipe, name: str, ranks: Ranks, watchdog: Watchdog) -> list[Json]:
    """The run's metrics, on every rank. A run that another check has finished is left as it is."""
    run = Run(Path(small.output, name))
    changes = {
        "train.steps": STEPS,
        "train.save_every": EVERY,
        "train.eval_every": EVERY,
        "train.global_batch": 4,
    }
    own = {"output": str(run.folder), "data.eval": 0.2, "adapter.dropout": 0.1}
    train(small.changed({**changes, **own}), ranks, watchdog, False)
    watchdog.timeout, watchdog.can_save = (
        small.train.timeout,
        False,
    )  # as they were before that run ended
    return ranks.first_only(run.metrics)


def check_flat_memory(small: Recipe, ranks: Ranks, watchdog: Watchdog) -> Result:
    lines = _train(small, "unbroken", ranks, watchdog)
    # By then every kind of row, an evaluation and a save have been met once.
    early, late = (
        [line["rank_resting_mib"][ranks.rank] for line in part] for part in (lines[3:6], lines[-3:])
    )
    growth = min(late) - max(early)
    summary = f"rank {ranks.rank} grew by {max(growth, 0):.2f} MiB over {STEPS - 6} steps with evaluations and saves"
    resting = [line["resting_mib"] for line in lines]
    return judged("flat memory", growth <= MOST_GROWTH_MIB, summary, resting_mib=resting)


def check_resume(small: Recipe, ranks: Ranks, watchdog: Watchdog) -> Result:
    expected = _train(small, "unbroken", ranks, watchdog)
    unbroken, resumed = Run(Path(small.output, "unbroken")), Run(Path(small.output, "resumed"))
    if ranks.first:  # as a kill just before the last checkpoint leaves it
        lost = shutil.ignore_patterns("adapter", "finished.json", f"step-{STEPS}")
        shutil.copytree(unbroken.folder, resumed.folder, ignore=lost)
    found = _train(small, "resumed", ranks, watchdog)
    ours, theirs = (load_file(run.folder / "adapter" / ADAPTER_FILE) for run in (resumed, unbroken))
    errors = {
        "loss": max(
            abs(one["loss"] / other["loss"] - 1) for one, other in zip(found, expected, strict=True)
        ),
        "adapter": max(
            float((ours[name] - theirs[name]).norm() / theirs[name].norm()) for name in theirs
        ),
    }
    if found[: STEPS - EVERY] != expected[: STEPS - EVERY]:  # their seconds would differ
        return judged("resume", False, "it began again, and not from its checkpoint")
    summary = f"off the unbroken run by: loss {errors['loss']:.0e}, adapter {errors['adapter']:.0e}"
    return judged(
        "resume", all(error <= TOLERANCE for error in errors.values()), summary, errors=errors
    )
