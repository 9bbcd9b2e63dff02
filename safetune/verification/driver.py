"""Launches the checks, and goes on after one that crashes."""

import platform
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from safetune.cluster.launch import run_children
from safetune.cluster.machine import nvidia_smi, used_mib_by_gpu
from safetune.compat.versions import library_versions
from safetune.errors import SafetuneError, UserError, did_you_mean
from safetune.recipe.schema import Json, Recipe
from safetune.verification.record import Record
from safetune.verification.results import CHECKS, Result

TIMEOUT_SECONDS = 240


def verify(ranks: int, cpu: bool, output: Path, prefixes: Sequence[str]) -> Json:
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in CHECKS):
            raise UserError(
                f"No check is called {prefix}.{did_you_mean(prefix, CHECKS)} Give: {', '.join(CHECKS)}."
            )
    names = [name for name in CHECKS if name == "start" or name.startswith(tuple(prefixes) or "")]
    if output.is_dir():
        output = output / "safetune-verify.json"
    machine = {
        "device": "cpu" if cpu else "unknown",
        "ranks": ranks,
        "versions": library_versions() | {"python": platform.python_version()},
        "platform": platform.platform(),
        "gpus": nvidia_smi(
            "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
        ).splitlines(),
    }
    record = Record(output.absolute())
    record.begin(names, machine)  # a place that cannot be written shows now, and not in minutes

    began = time.monotonic()
    results = run_checks(record, ranks, cpu, show=True)
    values = record.finish(round(time.monotonic() - began))

    failed = [result.name for result in results if result.status == "FAIL"]
    verdict = f"Failed: {', '.join(failed)}." if failed else "Every check holds."
    if values.get("simulated"):
        print(
            f"\n{verdict} The card is simulated: no GPU has run, and no time is a GPU's. The record is {output}."
        )
    else:
        print(
            f"\n{verdict} It took {values['seconds']} s. The record, which we would like to see, is {output}."
        )
    return values


def run_checks(record: Record, ranks: int, cpu: bool, show: bool) -> list[Result]:
    """Its pending checks, in one launch. A check that crashes or hangs ends its launch, and the rest run in another."""
    with tempfile.TemporaryDirectory(prefix="safetune-verify-") as scratch:
        folder = Path(scratch)
        env = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "SAFETUNE_CACHE": str(folder / "cache"),
        }
        request = {
            "verb": "safetune.verification.checks:run",
            "recipe": small_recipe(folder).model_dump(),
            "cpu": cpu,
        }
        while names := record.pending():
            options = {
                "names": names,
                "record": str(record.path),
                "show": show,
                "used_before": used_mib_by_gpu(),
            }
            try:
                run_children("safetune.jobs", request | {"options": options}, ranks, env)
            except SafetuneError as error:
                if error.exit_code > 128:  # a signal
                    raise
                _note_the_crash(record, str(error), show)
    return record.results()


def _note_the_crash(record: Record, message: str, show: bool) -> None:
    pending = record.pending()
    if not pending:
        return
    lines = message.splitlines()
    cause = lines[-1] if "Traceback" in message else lines[0]
    result = Result(pending[0], "FAIL", cause, log=message if len(lines) > 1 else "")
    record.add(result)
    if show:
        print(result.row(), flush=True)
    if result.name == "start":
        for name in pending[1:]:
            record.add(Result(name, "skip", "The ranks did not start."))


def small_recipe(folder: Path) -> Recipe:
    # Adam divides by a gradient's size, so with its usual epsilon the rounding in a zero gradient would count.
    train = {"global_batch": 5, "micro_batch": 2, "lr": 1e-3, "schedule": "constant", "eps": 1e-6}
    values: Json = {
        "output": str(folder / "run"),
        "model": {"path": str(folder / "model"), "dtype": "fp32"},
    }
    values |= {
        "data": {"train": str(folder / "rows.jsonl")},
        "memory": {"preflight": False, "tile_tokens": 16},
    }
    return Recipe.model_validate(values | {"train": train | {"timeout": TIMEOUT_SECONDS}})
