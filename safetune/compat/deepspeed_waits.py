"""Removes the places where DeepSpeed makes the host wait for the GPU.

It would wait once for each tensor, bucket or micro-batch. A host that waits cannot queue the next
kernels, so the GPU idles after each wait.
"""

from collections.abc import Iterable
from functools import partial

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from torch import nn

_overlapping_engines: set[int] = set()  # the ids of the open engines that have `overlap_comm`


def avoid_host_waits(engine: DeepSpeedEngine) -> None:
    """Remove the waits of an engine that has been built on a GPU.

    With `offload_optimizer`, call `finish_offloading` before each step from then on.
    """
    optimizer = engine.optimizer
    stage = engine.zero_optimization_stage()
    if stage > 0 and engine.zero_overlap_comm():
        _overlapping_engines.add(id(engine))

    # On one stream, work is in order and freed memory is reused in order, so DeepSpeed need wait
    # for neither. It asks the accelerator, which all engines of a process share.
    accelerator = deepspeed.get_accelerator()
    accelerator.resolves_data_dependency = _all_on_one_stream
    accelerator.handles_memory_backpressure = _all_on_one_stream

    if stage == 3:
        for parameter in engine.module.model.parameters():
            if parameter.ds_tensor.is_cpu:
                parameter.ds_tensor.__class__ = _NonBlockingShard
    elif stage > 0:
        optimizer.update_offload_overflow_tracker = partial(_note_overflow, optimizer)
    elif hasattr(optimizer, "overflow_checker"):
        optimizer.overflow_checker.has_overflow_serial = _any_overflow


def forget_engine(engine: DeepSpeedEngine) -> None:
    """Note that an engine is closed, so that its `overlap_comm` slows no later one."""
    _overlapping_engines.discard(id(engine))


def finish_offloading(engine: DeepSpeedEngine) -> None:
    """Wait, once in a step, for the gradients that are on their way to the host."""
    torch.cuda.synchronize(engine.device)
    norms = engine.optimizer.norm_for_param_grads
    # Below stage 3, DeepSpeed would fetch each of these norms by itself.
    if norms and engine.zero_optimization_stage() < 3:
        norms_on_host = torch.stack(list(norms.values())).cpu()
        norms.update(zip(list(norms), norms_on_host, strict=True))


def _all_on_one_stream() -> bool:
    """Without `overlap_comm` DeepSpeed uses the default stream. A user's own loop may not."""
    if _overlapping_engines:
        return False
    return torch.cuda.current_stream() == torch.cuda.default_stream()


class _NonBlockingShard(torch.Tensor):
    """An offloaded shard. DeepSpeed sends it to the GPU with a plain `to`, which would block."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def to(self, *arguments: object, **options: object) -> torch.Tensor:
        options["non_blocking"] = True
        return super().to(*arguments, **options)


def _note_overflow(optimizer: ZeROOptimizer, gradient: torch.Tensor | None) -> None:
    """The flag stays on the GPU until the step reads it."""
    if gradient is not None and gradient.numel():
        optimizer.local_overflow = _overflows(gradient) | optimizer.local_overflow


def _any_overflow(parameters: Iterable[nn.Parameter]) -> bool:
    flags = [_overflows(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if not flags:
        return False
    return bool(torch.stack(flags).any())


def _overflows(gradient: torch.Tensor) -> torch.Tensor:
    """The largest magnitude is not finite if any value is not, and takes no copy to find."""
    return ~torch.linalg.vector_norm(gradient.detach(), torch.inf).isfinite()
