"""What each rank of `safetune verify` runs."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from safetune.cluster.device import device_name, is_simulated, release_cache, toolkit_version
from safetune.cluster.ranks import Ranks
from safetune.cluster.watchdog import Watchdog
from safetune.recipe.schema import Recipe
from safetune.verification import memory, parity, rates, runs, speed
from safetune.verification.fixtures import write_small_job
from safetune.verification.record import Record
from safetune.verification.results import Result, judged


def run(
    recipe: Recipe,
    ranks: Ranks,
    watchdog: Watchdog,
    names: list[str],
    record: str,
    show: bool,
    used_before: dict,
) -> None:
    """`recipe` is the small job's. The first rank adds each result to the file `record`."""
    if ranks.first and not Path(str(recipe.data.train)).exists():
        write_small_job(recipe)
    ranks.gather(None)
    checks: dict[str, Callable[[], Result]] = {
        "start": partial(_start, ranks),
        "plan": partial(memory.check_plan, "plan", "none", recipe, ranks, used_before),
        "plan qlora": partial(memory.check_plan, "plan qlora", "nf4", recipe, ranks, used_before),
        "fp8 and mxfp4": partial(parity.check_scaled_formats, ranks),
        "flat memory": partial(runs.check_flat_memory, recipe, ranks, watchdog),
        "resume": partial(runs.check_resume, recipe, ranks, watchdog),
        "rates": partial(rates.check_rates, recipe, ranks),
        "speed": partial(speed.check_speed, "speed", "none", recipe, ranks),
        "speed qlora": partial(speed.check_speed, "speed qlora", "nf4", recipe, ranks),
    }
    for name in names:
        began = time.monotonic()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as said:
            mine = checks.get(name, partial(parity.check_parity, name, recipe, ranks))()
        release_cache(ranks.device)  # or the next check would find the card full
        every = [Result(**fields) for fields in ranks.gather(asdict(mine))]
        result = next((result for result in every if result.status == "FAIL"), every[0])
        notes = said.getvalue().splitlines() if name not in ("flat memory", "resume") else []
        result = replace(result, notes=notes, seconds=round(time.monotonic() - began, 1))
        if ranks.first:
            Record(Path(record)).add(result)
            if show:
                print(result.row(), flush=True)


def _start(ranks: Ranks) -> Result:
    """The ranks have connected by now. This shows that the device has kernels, and that sums arrive whole."""
    total = torch.full((2**18,), ranks.rank + 1.0, device=ranks.device)
    torch.distributed.all_reduce(total)
    name = device_name(ranks.device)
    holds = bool((total == ranks.size * (ranks.size + 1) / 2).all())
    summary = f"{ranks.size} × {name}, torch {torch.__version__}"
    figures = {"device": name, "simulated": is_simulated(ranks.device), **toolkit_version()}
    return judged("start", holds, summary if holds else f"{summary}: a sum is wrong", **figures)
