"""What each rank of `safetune verify` runs."""

import io
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.distributed as dist

from safetune.cluster.device import device_name, is_simulated, release_cache, toolkit_version
from safetune.cluster.ranks import Ranks
from safetune.cluster.watchdog import Watchdog
from safetune.recipe.schema import Recipe
from safetune.verification import memory, parity, rates, runs, speed
from safetune.verification.fixtures import write_small_job
from safetune.verification.record import Record
from safetune.verification.results import CheckResult, judged

WHOLE_RUNS = ("flat memory", "resume")  # what these print is a run's log, and no note
SUMMED_VALUES = 2**18


def run(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    names: list[str],
    record: str,
    show: bool,
    used_before: dict[str, float],
) -> None:
    """Run the named checks on the small job's `recipe`.

    The first rank adds each result to the file `record`, and with `show` prints it. `used_before`
    is the MiB that each GPU held before the ranks started.
    """
    if ranks.first and not Path(str(recipe.data.train)).exists():
        write_small_job(recipe)
    ranks.gather(None)  # the others wait for its files

    for name in names:
        began = time.monotonic()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as printed:
            result = _run_check(name, recipe, ranks, watchdog, used_before)
        release_cache(ranks.device)  # or the next check would find the GPU full
        result = _worst_of_ranks(result, ranks)
        result = replace(result, seconds=round(time.monotonic() - began, 1))
        if name not in WHOLE_RUNS:
            result = replace(result, notes=printed.getvalue().splitlines())
        if ranks.first:
            Record(Path(record)).add(result)
            if show:
                print(result.row(), flush=True)


def _run_check(
    name: str, small: Recipe, ranks: Ranks, watchdog: Watchdog, used_before: dict[str, float]
) -> CheckResult:
    """Run the check of this name on the `small` recipe. Any other name is a parity variant."""
    match name:
        case "start":
            return _check_start(ranks)
        case "plan":
            return memory.check_plan(name, "none", small, ranks, used_before)
        case "plan qlora":
            return memory.check_plan(name, "nf4", small, ranks, used_before)
        case "fp8 and mxfp4":
            return parity.check_scaled_formats(ranks)
        case "flat memory":
            return runs.check_flat_memory(small, ranks, watchdog)
        case "resume":
            return runs.check_resume(small, ranks, watchdog)
        case "rates":
            return rates.check_rates(small, ranks)
        case "speed":
            return speed.check_speed(name, "none", small, ranks)
        case "speed qlora":
            return speed.check_speed(name, "nf4", small, ranks)
        case _:
            return parity.check_parity(name, small, ranks)


def _worst_of_ranks(result: CheckResult, ranks: Ranks) -> CheckResult:
    """Return the result of the first rank that failed, or else that of rank 0."""
    results = [CheckResult(**fields) for fields in ranks.gather(asdict(result))]
    failures = [result for result in results if result.status == "FAIL"]
    return (failures or results)[0]


def _check_start(ranks: Ranks) -> CheckResult:
    """Check that the device has kernels, and that a sum over the connected ranks is right."""
    total = torch.full((SUMMED_VALUES,), ranks.rank + 1.0, device=ranks.device)
    dist.all_reduce(total)
    expected = sum(range(1, ranks.size + 1))
    holds = bool((total == expected).all())

    name = device_name(ranks.device)
    summary = f"{ranks.size} × {name}, torch {torch.__version__}"
    if not holds:
        summary += ": a sum is wrong"
    simulated = is_simulated(ranks.device)
    return judged("start", holds, summary, device=name, simulated=simulated, **toolkit_version())
