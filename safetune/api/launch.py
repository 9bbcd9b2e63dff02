"""Runs a verb on its ranks: new processes on this machine, this process itself, or other nodes."""

import base64
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from safetune.cluster.launch import run_children
from safetune.cluster.machine import Gpu, GpuProbe, choose_ranks, gpu_set_up, probe_gpus
from safetune.cluster.topology import topology
from safetune.errors import SafetuneError, UserError
from safetune.jobs.rank import RankRequest, run_as_rank
from safetune.recipe.hardware import HardwareSection
from safetune.recipe.schema import Recipe
from safetune.recipe.user_code import CODE_KEYS, pack_objects, references_of
from safetune.resolve.cache import code_version, read_entry, write_entry


def launch(verb: str, recipe: Recipe, num_gpus: int | None, cpu: bool, **options: object) -> Any:
    """Run one of the `VERBS` of jobs/rank.py, and return its result.

    Under a launcher such as torchrun, this process is one of the ranks already.
    """
    named = HardwareSection()
    if verb == "train":  # only training needs the hardware that the recipe was written for
        named = recipe.hardware
    ranks, cpu = choose_ranks(named.gpu, named.num_gpus, num_gpus, cpu, remembered_gpus)
    request = RankRequest(verb=verb, recipe=recipe.given_values(), cpu=cpu, options=options)
    if topology().launched:
        return run_as_rank(request)
    references = []
    for key in CODE_KEYS:
        references += references_of(recipe.value(key))
    with_objects = {**request, "objects": pack_objects(references)}
    return run_children("safetune.jobs", with_objects, ranks, {}, reads_input=verb == "chat")


def remembered_gpus() -> GpuProbe:
    """Return `probe_gpus()`, which takes seconds, or the GPUs that it found on the same set-up."""
    set_up = gpu_set_up()
    if set_up is None:
        return probe_gpus()
    key = {"gpus of": set_up, "code": code_version()}
    stored = read_entry(key)
    if stored:
        return GpuProbe([Gpu(*fields) for fields in stored])
    probe = probe_gpus()
    write_entry(key, probe.gpus)
    return probe


def train_on_nodes(hostfile: str | Path, num_gpus: int | None, arguments: list[str]) -> None:
    """Have DeepSpeed's launcher run `safetune train` with these arguments on every node."""
    if not Path(hostfile).is_file():
        raise UserError(
            f"--hostfile: there is no file {hostfile}. "
            "It has a line `HOST slots=GPUS` for each node."
        )
    command = [sys.executable, "-m", "deepspeed.launcher.runner"]
    command += [f"--hostfile={hostfile}", "--no_local_rank"]
    if num_gpus:
        command.append(f"--num_gpus={num_gpus}")
    # DeepSpeed passes arguments to each node's shell without quoting, so they go as one plain word.
    packed = base64.urlsafe_b64encode(json.dumps(arguments).encode()).decode()
    command += ["--module", "safetune", "--packed", packed]

    exit_code = subprocess.call(command)
    if exit_code:
        raise SafetuneError.of("The job ended with the error above.", exit_code)
