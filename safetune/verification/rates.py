"""Measures the rates that a plan's estimate of time assumes."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial

import torch
import torch.distributed as dist

from safetune.cluster.device import DTYPES, computes_on_a_gpu, is_simulated, synchronize
from safetune.cluster.offload import host_slots, there_and_back
from safetune.cluster.ranks import Ranks, target_of
from safetune.compat.deepspeed import start_deepspeed
from safetune.compat.torch import DispatchMode, Operator
from safetune.recipe.schema import Changes, Recipe
from safetune.sizing.blank import shape_only_job
from safetune.training.tuner import Tuner
from safetune.verification.fixtures import SMALL
from safetune.verification.results import Result
from safetune.zero.collectives import gather
from safetune.zero.storage import node_group

ROUNDS = 10


def check_rates(small: Recipe, ranks: Ranks) -> Result:
    """A measurement, which has no limit to fail. It is written as the keys that a recipe would set."""
    start_deepspeed()
    device, target = ranks.device, target_of(ranks)
    on_a_gpu = computes_on_a_gpu(device)
    dtype = target.dtype_for("auto")
    size = 2**28 if on_a_gpu else 2**23
    width = 4096 if on_a_gpu else 512
    square = torch.randn(width, width, device=device, dtype=DTYPES[dtype])
    whole, slot = torch.empty(size, dtype=torch.uint8, device=device), host_slots(device, 1)[0]
    rates = {"tflops": 2 * width**3 / _seconds(lambda: square @ square, device) / 1e12}
    node = node_group(device) if ranks.size % ranks.on_node == 0 else None
    groups = {"link_gb_per_s": node or dist.group.WORLD} | (
        {"network_gb_per_s": dist.group.WORLD} if node else {}
    )
    for key, group in groups.items():
        if group.size() > 1:
            rates[key] = _gather_rate(whole, group) / 1e9
    rates["offload_gb_per_s"] = (
        2 * size / _seconds(partial(there_and_back, slot, whole), device) / 1e9
    )
    rates["operations_per_s"] = _operations_per_s(small, ranks)
    summary = " ".join(f"hardware.{key}={float(f'{rate:.3g}'):g}" for key, rate in rates.items())
    if is_simulated(device):  # nobody should copy these into a recipe
        summary = "The card is simulated, so its rates are a CPU's and are not shown."
    figures = {
        "measured": rates,
        "assumed": asdict(target.rates(dtype)),
        "timed_on": "gpu" if on_a_gpu else "cpu",
    }
    return Result("rates", "ok", summary, figures)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    work()
    synchronize(device)
    began = time.perf_counter()
    for _ in range(ROUNDS):
        work()
    synchronize(device)
    return (time.perf_counter() - began) / ROUNDS


def _gather_rate(whole: torch.Tensor, group: dist.ProcessGroup) -> float:
    shard = whole.new_zeros(len(whole) // group.size())
    wholes = [whole[: len(shard) * group.size()]]
    seconds = _seconds(lambda: [wait() for wait in gather(wholes, [shard], group)], whole.device)
    return len(shard) * (group.size() - 1) / seconds


def _operations_per_s(small: Recipe, ranks: Ranks) -> float:
    """In real steps of a deep model that is too thin to compute."""
    shape = {
        "model_type": "llama",
        **SMALL,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 8,
    }
    changes: Changes = {"model": {"path": "thin", "shape": shape}, "memory": {"meter": False}}
    job = shape_only_job(small.changed(changes), target_of(ranks))
    with closing(Tuner(job, ranks)) as tuner:
        step = partial(tuner.step, [job.worst_case(8)] * ranks.size)
        seconds = _seconds(step, ranks.device)
        with _Counted() as counted:
            step()
    return counted.operations / seconds


class _Counted(DispatchMode):
    operations = 0

    def dispatch(self, op: Operator, args: tuple, kwargs: dict) -> object:
        self.operations += op.kind in ("compute", "write")
        return op.call(*args, **kwargs)
