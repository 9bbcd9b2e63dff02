"""Turns running out of memory into one message: where, why, and what is most likely to cure it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from safetune.cluster.device import is_gpu
from safetune.cluster.machine import nvidia_smi
from safetune.compat.versions import allocator_variable
from safetune.errors import SafetuneError
from safetune.memory.meter import Meter, mib
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Recipe

OUT_OF_MEMORY_SIGNS = "out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED"
PHASES_WITHOUT_ACTIVATIONS = "load", "save", "optimizer"
MAX_CONTEXT_BYTES = 2**30  # that CUDA takes for this process, outside torch's allocator
BLAMED_SHARE = 0.2  # of the capacity, past which other processes or fragmentation are the cause
MAX_CURES = 5


@dataclass(frozen=True)
class Usage:
    """A rank's memory at the moment of failure, in MiB."""

    peak: float
    allocated: float
    reserved: float
    capacity: float
    others: float  # taken on the same GPU or machine by other processes
    processes: str = ""  # those processes, as nvidia-smi lists them


@contextmanager
def explaining_out_of_memory(
    meter: Meter, message_for: Callable[[str, Usage], str]
) -> Iterator[None]:
    """Turn running out of memory inside the block into a `SafetuneError`.

    `message_for` is given the meter's phase and the rank's usage. Free the model only outside the
    block, or that usage would not be the one at the failure.
    """
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise SafetuneError(message_for(meter.phase, usage_now(meter))) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is any of the errors by which torch or Python runs out of memory."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    return any(sign in str(error) for sign in OUT_OF_MEMORY_SIGNS)


def usage_now(meter: Meter) -> Usage:
    """Read what this rank and other processes hold on the meter's device."""
    meter.enter(meter.phase)
    peak = mib(max(meter.peaks.values(), default=0))
    processes = ""
    if is_gpu(meter.device):
        free, capacity = torch.cuda.mem_get_info(meter.device)
        reserved = torch.cuda.memory_reserved(meter.device)
        others = capacity - free - reserved - MAX_CONTEXT_BYTES
        processes = _other_processes(meter.device)
    else:
        machine = psutil.virtual_memory()
        capacity = machine.total
        reserved = psutil.Process().memory_info().rss
        others = capacity - machine.available - reserved
    return Usage(
        peak=peak,
        allocated=mib(meter.live),
        reserved=mib(reserved),
        capacity=mib(capacity),
        others=mib(max(others, 0)),
        processes=processes,
    )


def _other_processes(device: torch.device) -> str:
    uuid = torch.cuda.get_device_properties(device).uuid
    table = nvidia_smi(
        f"--id=GPU-{uuid}", "--query-compute-apps=pid,name,used_memory", "--format=csv,noheader"
    )
    return "; ".join(line for line in table.splitlines() if not line.startswith(f"{os.getpid()},"))


def explain(
    recipe: Recipe, rank: int, phase: str, usage: Usage, planned: float | None, leak: str | None
) -> str:
    """Return the message for a rank that ran out of memory in training.

    `planned` is the plan's peak in MiB, and `leak` is what the leak guard has found, if anything.
    """
    if planned:
        plan = f"The plan was a peak of {planned:,.0f} MiB."
    else:
        plan = "There was no plan: memory.preflight is off."
    return _message(recipe, rank, phase, usage, plan, _training_cures(recipe, phase), leak)


def explain_inference(recipe: Recipe, rank: int, phase: str, usage: Usage) -> str:
    """Return the message for a rank that ran out of memory in `eval` or `generate`."""
    cures = []
    if phase == "generate":
        cures.append("a smaller --max-new-tokens")
        cures.append("shorter prompts")
        cures.append("for generate, a smaller --batch-size")
    elif phase == "eval" and recipe.train.micro_batch != 1:
        cures.append("train.micro_batch=1 train.micro_batch_tokens=null")
    if not recipe.zero.offload_params:
        cures.append("zero.stage=3 zero.offload_params=true")
    cures.append("more GPUs")
    return _message(recipe, rank, phase, usage, "Only training is planned.", cures, leak=None)


def explain_teacher(recipe: Recipe, rank: int, phase: str, usage: Usage) -> str:
    """Return the message for a rank that ran out of memory in a teacher's pass."""
    cures = []
    if recipe.memory.teacher_tokens:
        cures.append("a smaller memory.teacher_tokens")
    if recipe.objective.teacher_quantize == "none":
        cures.append("objective.teacher_quantize=nf4")
    if recipe.zero.teacher_place != "disk":
        cures.append("zero.offload_teacher=true, or disk")
    cures.append("more GPUs")
    kept = "This was the teacher's pass, and the rows that it has finished are kept."
    return _message(recipe, rank, phase, usage, kept, cures, leak=None)


def _message(
    recipe: Recipe,
    rank: int,
    phase: str,
    usage: Usage,
    plan: str,
    cures: list[str],
    leak: str | None,
) -> str:
    """Word an out-of-memory error. `plan` is a sentence, and `cures` are for too big a job."""
    blamed_mib = BLAMED_SHARE * usage.capacity
    if leak:
        cause = f"a leak. {leak}"
        cures = ["the same command again, which resumes, once the leak is mended"]
    elif usage.others > blamed_mib:
        cause = "other processes hold much of the memory."
        cures = ["ending them", *cures]
    elif recipe.memory.meter and usage.reserved - usage.peak > blamed_mib:
        cause = "fragmentation: much that is reserved holds no tensor."
        setting = f"{allocator_variable()}=expandable_segments:True, without max_split_size_mb"
        cures = [setting, *cures]
    else:
        cause = "the job is too big."

    processes = f": {usage.processes}" if usage.processes else ""
    return (
        f"Rank {rank} ran out of memory in phase {phase}.\n"
        f"  Allocated {usage.allocated:,.0f} MiB (peak {usage.peak:,.0f}), "
        f"reserved {usage.reserved:,.0f}, of {usage.capacity:,.0f}.\n"
        f"  Other processes take about {usage.others:,.0f} MiB{processes}.\n"
        f"  {plan}\n"
        f"  Likely cause: {cause}\n"
        f"  Try: {'; '.join(cures)}."
    )


def _training_cures(recipe: Recipe, phase: str) -> list[str]:
    """Return the settings that would lower the peak of this phase, the most promising first."""
    holds_activations = phase not in PHASES_WITHOUT_ACTIVATIONS
    cures = []
    if phase == "generate":
        cures.append("shorter prompts in samples")
    if recipe.memory.budget == LEAN:
        cures.append("memory.budget=auto")
    else:
        cures.append(f"memory.budget={LEAN}")
    if holds_activations:
        cures.extend(_activation_cures(recipe))
    if recipe.zero.stage < 3:
        cures.append("zero.stage=3")
    if recipe.model.quantize == "none" and recipe.adapter.method != "none":
        cures.append("model.quantize=nf4")
    if not holds_activations and recipe.zero.stage > 0 and not recipe.zero.offload_optimizer:
        cures.append("zero.offload_optimizer=true")
    cures.append("more GPUs")
    return cures[:MAX_CURES]


def _activation_cures(recipe: Recipe) -> list[str]:
    memory = recipe.memory
    rows = recipe.train.micro_batch
    cures = []
    if rows == "auto":
        tokens = recipe.train.micro_batch_tokens or recipe.data.max_length
        cures.append(f"train.micro_batch_tokens={tokens // 2}")
        if recipe.zero.weights_on_disk:
            cures.append("a smaller memory.tokens_per_read")
        elif memory.offload_activations:
            cures.append("a smaller memory.host_budget")
    elif rows > 1:
        cures.append(f"train.micro_batch={rows // 2}")
    if not memory.checkpointing:
        cures.append("memory.checkpointing=true")
    elif not memory.offload_activations:
        cures.append("memory.offload_activations=true")
    cures.append(f"data.max_length={recipe.data.max_length // 2}")
    return cures
