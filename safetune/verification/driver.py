"""Launches the checks, and goes on after one that crashes."""

import platform
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from safetune.cluster.launch import run_children
from safetune.cluster.machine import nvidia_smi, used_mib_by_gpu
from safetune.compat.versions import library_versions
from safetune.errors import SIGNAL_EXIT_BASE, SafetuneError, UserError, did_you_mean
from safetune.recipe.schema import Json, Recipe
from safetune.verification.record import Record
from safetune.verification.results import CHECKS, CheckResult

TIMEOUT_SECONDS = 240
RECORD_FILE = "safetune-verify.json"


def verify(ranks: int, cpu: bool, output: Path, prefixes: Sequence[str]) -> Json:
    """Run the checks whose names begin with one of `prefixes`, or all if none is given.

    Prints a row for each, and writes the record to `output`, a file or a folder. Returns the
    record's content.
    """
    names = _checks_named(prefixes)
    if output.is_dir():
        output = output / RECORD_FILE
    record = Record(output.absolute())
    # A place that cannot be written shows now, and not after minutes.
    record.begin(names, _describe_machine(ranks, cpu))

    began = time.monotonic()
    results = run_checks(record, ranks, cpu, show=True)
    values = record.finish(round(time.monotonic() - began))

    failed = [result.name for result in results if result.status == "FAIL"]
    print()
    if failed:
        print(f"Failed: {', '.join(failed)}.", end=" ")
    else:
        print("Every check holds.", end=" ")
    if values.get("simulated"):
        print(
            "The card is simulated: no GPU has run, and no time is a GPU's. "
            f"The record is {output}."
        )
    else:
        print(
            f"It took {values['seconds']} s. The record, which we would like to see, is {output}."
        )
    return values


def run_checks(record: Record, ranks: int, cpu: bool, show: bool) -> list[CheckResult]:
    """Run the record's pending checks, and return all its results. With `show`, print each.

    They share one launch. A check that crashes or hangs ends it, and the rest run in another.
    """
    with tempfile.TemporaryDirectory(prefix="safetune-verify-") as scratch:
        while record.pending():
            try:
                _launch_pending(record, Path(scratch), ranks, cpu, show)
            except SafetuneError as error:
                if error.exit_code > SIGNAL_EXIT_BASE:
                    raise
                _record_crash(record, str(error), show)
    return record.results()


def small_recipe(folder: Path) -> Recipe:
    """Return the recipe of the small job, whose files the first rank writes in `folder`."""
    return Recipe.model_validate(
        {
            "output": str(folder / "run"),
            "model": {"path": str(folder / "model"), "dtype": "fp32"},
            "data": {"train": str(folder / "rows.jsonl")},
            "memory": {"budget": "min", "preflight": False, "tile_tokens": 16},
            "train": {
                "global_batch": 5,
                "micro_batch": 2,
                "lr": 1e-3,
                "schedule": "constant",
                # Adam divides by a gradient's size, so with its usual epsilon the rounding in a
                # gradient of zero would count.
                "eps": 1e-6,
                "timeout": TIMEOUT_SECONDS,
            },
        }
    )


def _checks_named(prefixes: Sequence[str]) -> list[str]:
    if not prefixes:
        return list(CHECKS)
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in CHECKS):
            raise UserError(
                f"No check is called {prefix}.{did_you_mean(prefix, CHECKS)} "
                f"Give: {', '.join(CHECKS)}."
            )
    return [name for name in CHECKS if name == "start" or name.startswith(tuple(prefixes))]


def _describe_machine(ranks: int, cpu: bool) -> Json:
    gpus = nvidia_smi("--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    return {
        "device": "cpu" if cpu else "unknown",  # until the check `start` names it
        "ranks": ranks,
        "versions": library_versions() | {"python": platform.python_version()},
        "platform": platform.platform(),
        "gpus": gpus.splitlines(),
    }


def _launch_pending(record: Record, folder: Path, ranks: int, cpu: bool, show: bool) -> None:
    """Start the ranks, offline, on the checks for which the record has no result yet."""
    request = {
        "verb": "safetune.verification.checks:run",
        "recipe": small_recipe(folder).given_values(),
        "cpu": cpu,
        "options": {
            "names": record.pending(),
            "record": str(record.path),
            "show": show,
            "used_before": used_mib_by_gpu(),
        },
    }
    environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "SAFETUNE_CACHE": str(folder / "cache"),
    }
    run_children("safetune.jobs", request, ranks, environment)


def _record_crash(record: Record, message: str, show: bool) -> None:
    """Fail the first pending check, which is the one that was running when the launch ended."""
    pending = record.pending()
    if not pending:
        return
    crashed, *others = pending
    lines = message.splitlines()
    cause = lines[-1] if "Traceback" in message else lines[0]
    log = message if len(lines) > 1 else ""
    result = CheckResult(crashed, "FAIL", cause, log=log)
    record.add(result)
    if show:
        print(result.row(), flush=True)
    if crashed == "start":
        for name in others:
            record.add(CheckResult(name, "skip", "The ranks did not start."))
