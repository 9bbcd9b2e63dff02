"""Checks on a whole `safetune train` of the small job, with evaluations, saves and dropout."""

import shutil
from pathlib import Path

from safetensors.torch import load_file

from safetune.cluster.ranks import Ranks
from safetune.cluster.watchdog import Watchdog
from safetune.jobs.train import train
from safetune.model.adapters.tensors import ADAPTER_FILE
from safetune.recipe.schema import Changes, Json, Recipe
from safetune.run import Run
from safetune.verification.results import CheckResult, judged

STEPS = 18
INTERVAL = 3  # steps between saves, and between evaluations
MOST_GROWTH_MIB = 0.05  # gloo lets go of its last message a moment late
TOLERANCE = 1e-4  # a GPU's attention sums its gradients in no fixed order


def check_flat_memory(small: Recipe, ranks: Ranks, watchdog: Watchdog) -> CheckResult:
    """Check that this rank holds no more between its last steps than between early ones."""
    metrics = _train(small, _run_named("unbroken", small), ranks, watchdog)
    resting_mib = [line["rank_resting_mib"][ranks.rank] for line in metrics]
    # After the first interval, every kind of row, an evaluation and a save have been met once.
    early = resting_mib[INTERVAL : 2 * INTERVAL]
    late = resting_mib[-INTERVAL:]
    growth = min(late) - max(early)
    summary = (
        f"rank {ranks.rank} grew by {max(growth, 0):.2f} MiB "
        f"over {STEPS - 2 * INTERVAL} steps with evaluations and saves"
    )
    of_worst_rank = [line["resting_mib"] for line in metrics]
    return judged("flat memory", growth <= MOST_GROWTH_MIB, summary, resting_mib=of_worst_rank)


def check_resume(small: Recipe, ranks: Ranks, watchdog: Watchdog) -> CheckResult:
    """Check that a resumed run ends with the losses and the adapter of an unbroken one."""
    unbroken = _run_named("unbroken", small)
    resumed = _run_named("resumed", small)
    unbroken_metrics = _train(small, unbroken, ranks, watchdog)
    if ranks.first:  # the copy is what a kill just before the last checkpoint would leave
        lost = shutil.ignore_patterns("adapter", "finished.json", f"step-{STEPS}")
        shutil.copytree(unbroken.folder, resumed.folder, ignore=lost)
    resumed_metrics = _train(small, resumed, ranks, watchdog)

    kept_steps = STEPS - INTERVAL
    # Steps that were taken again would differ in their seconds.
    if resumed_metrics[:kept_steps] != unbroken_metrics[:kept_steps]:
        return judged("resume", False, "it began again, and not from its checkpoint")

    errors = {
        "loss": _loss_error(resumed_metrics, unbroken_metrics),
        "adapter": _adapter_error(resumed, unbroken),
    }
    holds = all(error <= TOLERANCE for error in errors.values())
    summary = f"off the unbroken run by: loss {errors['loss']:.0e}, adapter {errors['adapter']:.0e}"
    return judged("resume", holds, summary, errors=errors)


def _run_named(name: str, small: Recipe) -> Run:
    return Run(Path(small.output, name))


def _train(small: Recipe, run: Run, ranks: Ranks, watchdog: Watchdog) -> list[Json]:
    """Train in the run's folder, unless another check has. Returns its metrics, on every rank."""
    changes: Changes = {
        "output": str(run.folder),
        "data.eval": 0.2,
        "adapter.dropout": 0.1,
        "train.steps": STEPS,
        "train.save_every": INTERVAL,
        "train.eval_every": INTERVAL,
        "train.global_batch": 4,
    }
    train(small.changed(changes), ranks, watchdog, fresh=False)
    # The run's end has changed these two, and more checks follow under the same watchdog.
    watchdog.timeout = small.train.timeout
    watchdog.can_save = False
    return ranks.first_only(run.metrics)


def _loss_error(metrics: list[Json], expected: list[Json]) -> float:
    """Return the largest relative error in any step's loss."""
    pairs = zip(metrics, expected, strict=True)
    return max(abs(line["loss"] / expected_line["loss"] - 1) for line, expected_line in pairs)


def _adapter_error(run: Run, expected_run: Run) -> float:
    """Return the largest relative error in any tensor of a finished run's adapter."""
    tensors = load_file(run.folder / "adapter" / ADAPTER_FILE)
    expected = load_file(expected_run.folder / "adapter" / ADAPTER_FILE)
    errors = [(tensors[name] - expected[name]).norm() / expected[name].norm() for name in expected]
    return max(map(float, errors))
