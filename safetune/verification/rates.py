"""Measures the rates that a plan's estimate of time assumes."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from safetune.cluster.device import DTYPES, computes_on_a_gpu, is_simulated, synchronize
from safetune.cluster.offload import host_slots, there_and_back
from safetune.cluster.ranks import Ranks, target_of
from safetune.compat.deepspeed import start_deepspeed
from safetune.compat.torch import DispatchMode, Operator
from safetune.disk import cache_folder
from safetune.recipe.schema import Changes, Recipe
from safetune.sizing.blank import shape_only_job
from safetune.training.tuner import Tuner
from safetune.verification.fixtures import SMALL
from safetune.verification.results import CheckResult
from safetune.zero.collectives import gather
from safetune.zero.disk_reader import Chunk, DiskReader
from safetune.zero.extents import Extent, StampedFile
from safetune.zero.storage import node_group

ROUNDS = 10
MESSAGES_ON_DISK = 4
# A CPU gets less work than a GPU, so that it ends as soon.
GPU_MATRIX_WIDTH = 4096
CPU_MATRIX_WIDTH = 512
GPU_MESSAGE_BYTES = 2**28
CPU_MESSAGE_BYTES = 2**23
# A model so thin that a step's time is all Python's.
THIN_LLAMA = {
    "model_type": "llama",
    **SMALL,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 8,
}
THIN_ROW_TOKENS = 8


def check_rates(small: Recipe, ranks: Ranks) -> CheckResult:
    """Measure the rates, and give them as the keys that a recipe would set. This cannot fail."""
    start_deepspeed()
    device = ranks.device
    target = target_of(ranks)
    dtype = target.dtype_for("auto")
    if computes_on_a_gpu(device):
        timed_on = "gpu"
        matrix_width = GPU_MATRIX_WIDTH
        message_bytes = GPU_MESSAGE_BYTES
    else:
        timed_on = "cpu"
        matrix_width = CPU_MATRIX_WIDTH
        message_bytes = CPU_MESSAGE_BYTES
    message = torch.empty(message_bytes, dtype=torch.uint8, device=device)

    rates = {"tflops": _tflops(matrix_width, DTYPES[dtype], device)}
    rates["memory_gb_per_s"] = _memory_gb_per_s(message)
    for key, group in _groups_by_rate(ranks).items():
        if group.size() > 1:
            rates[key] = _gather_gb_per_s(message, group)
    rates["offload_gb_per_s"] = _offload_gb_per_s(message)
    with suppress(OSError):  # only a job with weights on disk needs to write there
        rates["disk_gb_per_s"] = _disk_gb_per_s(MESSAGES_ON_DISK * message_bytes, device)
    rates["operations_per_s"] = _operations_per_s(small, ranks)

    if is_simulated(device):  # nobody should copy these into a recipe
        summary = "The card is simulated, so its rates are a CPU's and are not shown."
    else:
        summary = " ".join(f"hardware.{key}={_three_digits(rate)}" for key, rate in rates.items())
    figures = {"measured": rates, "assumed": asdict(target.rates(dtype)), "timed_on": timed_on}
    return CheckResult("rates", "ok", summary, figures)


def _three_digits(rate: float) -> str:
    """Return a rate to three significant digits, as 41200 and not as 4.12e+04."""
    rounded = float(f"{rate:.3g}")
    return f"{rounded:g}"


def _mean_seconds(work: Callable[[], object], device: torch.device) -> float:
    work()  # to warm up
    synchronize(device)
    began = time.perf_counter()
    for _ in range(ROUNDS):
        work()
    synchronize(device)
    return (time.perf_counter() - began) / ROUNDS


def _tflops(width: int, dtype: torch.dtype, device: torch.device) -> float:
    matrix = torch.randn(width, width, device=device, dtype=dtype)
    seconds = _mean_seconds(lambda: matrix @ matrix, device)
    return 2 * width**3 / seconds / 1e12


def _memory_gb_per_s(message: torch.Tensor) -> float:
    """Return the bytes a second that an elementwise kernel reads and writes together."""
    values = message.zero_().view(torch.float32)
    results = torch.empty_like(values)
    seconds = _mean_seconds(lambda: torch.neg(values, out=results), message.device)
    return 2 * message.nbytes / seconds / 1e9


def _groups_by_rate(ranks: Ranks) -> dict[str, dist.ProcessGroup]:
    """Return the group in which to measure the link, and on several nodes the network's."""
    node = None
    if ranks.size % ranks.on_node == 0:
        node = node_group(ranks.device)
    if node is None:
        return {"link_gb_per_s": dist.group.WORLD}
    return {"link_gb_per_s": node, "network_gb_per_s": dist.group.WORLD}


def _gather_gb_per_s(message: torch.Tensor, group: dist.ProcessGroup) -> float:
    """Return how fast a rank sends while the group gathers a tensor of the message's size."""
    shard = message.new_zeros(len(message) // group.size())
    whole = message[: len(shard) * group.size()]

    def gather_and_wait() -> None:
        for wait in gather([whole], [shard], group):
            wait()

    bytes_sent = len(shard) * (group.size() - 1)
    return bytes_sent / _mean_seconds(gather_and_wait, message.device) / 1e9


def _offload_gb_per_s(message: torch.Tensor) -> float:
    slot = host_slots(message.device, 1)[0]
    seconds = _mean_seconds(partial(there_and_back, slot, message), message.device)
    return 2 * message.nbytes / seconds / 1e9


def _disk_gb_per_s(size: int, device: torch.device) -> float:
    """Return how fast a rank reads from the cache's disk as training does, while the others do."""
    folder = cache_folder("weights").parent
    folder.mkdir(parents=True, exist_ok=True)
    reader = DiskReader([[size]], device)
    out = torch.empty(reader.chunk_bytes, dtype=torch.uint8, device=device)
    offsets = range(0, size, len(out))
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        noise = os.urandom(len(out))  # a file system may compress zeros
        for _ in offsets:
            file.write(noise)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # leave the page cache
        stamped = StampedFile.as_it_is(Path(file.name))
        chunks = [Chunk([Extent(stamped, offset, len(out))], len(out)) for offset in offsets]

        began = time.perf_counter()
        reader.expect(chunks)
        for chunk in chunks:
            reader.copy(chunk, 0, out)
        synchronize(device)
        return size / (time.perf_counter() - began) / 1e9


def _operations_per_s(small: Recipe, ranks: Ranks) -> float:
    """Return how many operations the host launches a second, in real steps of a thin model."""
    changes: Changes = {"model": {"path": "thin", "shape": THIN_LLAMA}, "memory": {"meter": False}}
    job = shape_only_job(small.changed(changes), target_of(ranks))
    with closing(Tuner(job, ranks)) as tuner:
        step = partial(tuner.step, [job.worst_case(THIN_ROW_TOKENS)] * ranks.size)
        seconds = _mean_seconds(step, ranks.device)
        with _OperationCounter() as counter:
            step()
    return counter.operations / seconds


class _OperationCounter(DispatchMode):
    """Counts operations as a plan does, without views and collectives."""

    operations = 0

    def dispatch(self, op: Operator, args: tuple, kwargs: dict) -> object:
        if op.kind in ("compute", "write"):
            self.operations += 1
        return op.call(*args, **kwargs)
