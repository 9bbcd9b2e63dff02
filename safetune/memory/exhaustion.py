"""Turns running out of memory into one message: where, why, and what is most likely to cure it."""

import os
from dataclasses import dataclass

import psutil
import torch

from safetune.cluster.machine import nvidia_smi
from safetune.compat.versions import allocator_variable
from safetune.memory.meter import Meter, mib
from safetune.recipe.schema import Recipe


@dataclass(frozen=True)
class Usage:
    """MiB, at the moment of failure."""

    peak: float
    allocated: float
    reserved: float
    capacity: float
    others: float  # taken on the same card or machine by other processes
    processes: str = ""


def is_out_of_memory(error: BaseException) -> bool:
    signs = "out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED"
    says_so = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def usage_now(meter: Meter) -> Usage:
    meter.enter(meter.phase)
    peak, live = mib(max(meter.peaks.values(), default=0)), mib(meter.live)
    if meter.device.type == "cpu":
        machine, resident = psutil.virtual_memory(), psutil.Process().memory_info().rss
        others = max(machine.total - machine.available - resident, 0)
        return Usage(peak, live, mib(resident), mib(machine.total), mib(others))
    free, total = torch.cuda.mem_get_info(meter.device)
    reserved, card = (
        torch.cuda.memory_reserved(meter.device),
        torch.cuda.get_device_properties(meter.device).uuid,
    )
    listed = nvidia_smi(
        f"--id=GPU-{card}", "--query-compute-apps=pid,name,used_memory", "--format=csv,noheader"
    )
    processes = [line for line in listed.splitlines() if not line.startswith(f"{os.getpid()},")]
    # What is neither free nor torch's includes this process's own context, of up to a GiB.
    others = max(total - free - reserved - 2**30, 0)
    return Usage(peak, live, mib(reserved), mib(total), mib(others), "; ".join(processes))


def explain(
    recipe: Recipe, rank: int, phase: str, usage: Usage, planned: float | None, leak: str | None
) -> str:
    """For training."""
    plan = (
        f"The plan was a peak of {planned:,.0f} MiB."
        if planned
        else "There was no plan: memory.preflight is off."
    )
    return _message(recipe, rank, phase, usage, plan, cures_for(recipe, phase), leak)


def explain_inference(recipe: Recipe, rank: int, phase: str, usage: Usage) -> str:
    """For `eval` and `generate`, which other settings cure than training."""
    cures = []
    if phase == "generate":
        cures += [
            "a smaller --max-new-tokens",
            "shorter prompts",
            "for generate, a smaller --batch-size",
        ]
    elif phase == "eval" and recipe.train.micro_batch != 1:
        cures += ["train.micro_batch=1 train.micro_batch_tokens=null"]
    if not recipe.zero.offload_params:
        cures += ["zero.stage=3 zero.offload_params=true"]
    return _message(
        recipe, rank, phase, usage, "Only training is planned.", [*cures, "more GPUs"], None
    )


def _message(
    recipe: Recipe,
    rank: int,
    phase: str,
    usage: Usage,
    plan: str,
    cures: list[str],
    leak: str | None,
) -> str:
    processes = f": {usage.processes}" if usage.processes else ""
    lines = [
        f"Rank {rank} ran out of memory in phase {phase}.",
        f"  Allocated {usage.allocated:,.0f} MiB (peak {usage.peak:,.0f}), "
        f"reserved {usage.reserved:,.0f}, of {usage.capacity:,.0f}.",
        f"  Other processes take about {usage.others:,.0f} MiB{processes}.",
        f"  {plan}",
    ]
    if leak:
        cause, cures = (
            f"a leak. {leak}",
            ["the same command again, which resumes, once the leak is mended"],
        )
    elif usage.others > 0.2 * usage.capacity:
        cause, cures = "other processes hold much of the memory.", ["ending them", *cures]
    elif recipe.memory.meter and usage.reserved - usage.peak > 0.2 * usage.capacity:
        cause = "fragmentation: much that is reserved holds no tensor."
        cures = [
            f"{allocator_variable()}=expandable_segments:True, without max_split_size_mb",
            *cures,
        ]
    else:
        cause = "the job is too big."
    return "\n".join([*lines, f"  Likely cause: {cause}", f"  Try: {'; '.join(cures)}."])


def cures_for(recipe: Recipe, phase: str) -> list[str]:
    memory, zero, activations = (
        recipe.memory,
        recipe.zero,
        phase not in ("load", "save", "optimizer"),
    )
    rows, tokens = (
        recipe.train.micro_batch,
        recipe.train.micro_batch_tokens or recipe.data.max_length,
    )
    smaller = (
        f"train.micro_batch_tokens={tokens // 2}"
        if rows == "auto"
        else f"train.micro_batch={rows // 2}"
    )
    options = {
        "shorter prompts in samples": phase == "generate",
        "memory.budget=auto": memory.budget is None,
        smaller: activations and rows != 1,
        "a smaller memory.host_budget": activations
        and rows == "auto"
        and memory.offload_activations,
        "memory.checkpointing=true": activations and not memory.checkpointing,
        "memory.offload_activations=true": activations
        and memory.checkpointing
        and not memory.offload_activations,
        f"data.max_length={recipe.data.max_length // 2}": activations,
        "zero.stage=3": zero.stage < 3,
        "model.quantize=nf4": recipe.model.quantize == "none" and recipe.adapter.method != "none",
        "zero.offload_optimizer=true": not activations
        and zero.stage > 0
        and not zero.offload_optimizer,
        "more GPUs": True,
    }
    return [option for option, helps in options.items() if helps][:5]
