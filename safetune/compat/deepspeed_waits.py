"""Removes the places where DeepSpeed makes the host wait for the GPU: once a tensor, a bucket or a micro-batch.

A host that waits cannot queue the next kernels, so the GPU idles after each wait.
"""

from collections.abc import Iterable
from functools import cache, partial

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.zero import partitioned_param_coordinator
from torch import nn

_overlapping: set[int] = set()  # the ids of the open engines that have `overlap_comm`


def avoid_host_waits(engine: DeepSpeedEngine) -> None:
    """Call once the engine is built on a GPU. With `offload_optimizer`, call `finish_offloading` before each step."""
    optimizer = engine.optimizer
    stage = engine.zero_optimization_stage()
    if stage > 0 and engine.zero_overlap_comm():
        _overlapping.add(id(engine))

    # On one stream, work is in order and freed memory is reused in order, so DeepSpeed need wait for neither.
    # It asks the accelerator, which all engines of a process share.
    accelerator = deepspeed.get_accelerator()
    accelerator.resolves_data_dependency = _all_on_one_stream
    accelerator.handles_memory_backpressure = _all_on_one_stream

    if stage == 3:
        partitioned_param_coordinator.assert_ints_same_as_other_ranks = _assert_same_on_all_ranks
        for parameter in engine.module.model.parameters():
            if parameter.ds_tensor.is_cpu:
                parameter.ds_tensor.__class__ = _HostShard
    elif stage > 0:
        optimizer.update_offload_overflow_tracker = partial(_note_overflow, optimizer)
    elif hasattr(optimizer, "overflow_checker"):
        optimizer.overflow_checker.has_overflow_serial = _any_overflow


def forget_engine(engine: DeepSpeedEngine) -> None:
    _overlapping.discard(id(engine))


def finish_offloading(engine: DeepSpeedEngine) -> None:
    """The step's one wait for the gradients that are on their way to the host."""
    torch.cuda.synchronize(engine.device)
    norms = engine.optimizer.norm_for_param_grads
    if norms and engine.zero_optimization_stage() < 3:  # which would fetch each norm by itself
        on_host = torch.stack(list(norms.values())).cpu()
        norms.update(zip(list(norms), on_host, strict=True))


def _all_on_one_stream() -> bool:
    """Without `overlap_comm` DeepSpeed works on the default stream, where a user's own loop need not compute."""
    return not _overlapping and torch.cuda.current_stream() == torch.cuda.default_stream()


@cache
def _host_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo")


def _assert_same_on_all_ranks(numbers: list[int]) -> None:
    """DeepSpeed checks this on the GPU whenever the order of modules changes, as it does from pass to pass."""
    if dist.get_world_size() == 1:
        return
    digest = hash(tuple(numbers)) % 2**62
    extremes = torch.tensor([digest, -digest], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX, _host_group(dist.group.WORLD))
    if extremes.sum() != 0:
        raise RuntimeError("The ranks did not run the same modules in the same order.")


class _HostShard(torch.Tensor):
    """An offloaded shard. DeepSpeed sends it to the GPU with a plain `to`, which would block."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def to(self, *arguments: object, **options: object) -> torch.Tensor:
        return super().to(*arguments, **options | {"non_blocking": True})


def _note_overflow(optimizer: ZeROOptimizer, gradient: torch.Tensor | None) -> None:
    """The flag stays on the GPU until the step reads it."""
    if gradient is not None and gradient.numel():
        optimizer.local_overflow = _overflows(gradient) | optimizer.local_overflow


def _any_overflow(parameters: Iterable[nn.Parameter]) -> bool:
    flags = [_overflows(parameter.grad) for parameter in parameters if parameter.grad is not None]
    return bool(flags) and bool(torch.stack(flags).any())


def _overflows(gradient: torch.Tensor) -> torch.Tensor:
    """The largest magnitude is not finite if any value is not, and takes no copy to find."""
    return ~torch.linalg.vector_norm(gradient.detach(), torch.inf).isfinite()
