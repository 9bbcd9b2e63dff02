"""The private parts of DeepSpeed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from safetune.compat.deepspeed_waits import forget_engine
from safetune.compat.torch import shard_collectives

# ZeRO releases a parameter only when no module's id is in its set of users. These stand among them.
_RECOMPUTE, _RESIDENT = -1, -2


def start_deepspeed() -> None:
    """Hand DeepSpeed the process group that torch has joined."""
    # Else it runs a compiler to see which ops it could build, and on a CPU builds one.
    deepspeed.ops.__compatible_ops__ = defaultdict(bool)
    deepspeed.init_distributed(dist.get_backend())
    own_gather, deepspeed.comm.comm.cdb.reduce_scatter_function = shard_collectives()
    if dist.get_backend() == "gloo":
        replace_all_gather(_gather_by_broadcasts)
    else:
        replace_all_gather(own_gather)
    if deepspeed.get_accelerator().device_name() == "cpu":
        # CPU ranks can compute in fp16 without oneDNN's kernels for it, if slowly.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True


def pin_through(guard: Callable[..., torch.Tensor]) -> None:
    """Whenever DeepSpeed pins a tensor, `guard` is called in its place, with DeepSpeed's function first."""
    accelerator = deepspeed.get_accelerator()
    own = partial(type(accelerator).pin_memory, accelerator)
    accelerator.pin_memory = partial(guard, own)


def replace_all_gather(function: Callable) -> None:
    deepspeed.comm.comm.cdb.all_gather_function = function


def all_gather(whole: torch.Tensor, shard: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    return deepspeed.comm.comm.cdb.all_gather_function(whole, shard, group, True)


class _Broadcasts(list):
    def wait(self) -> None:
        while self:
            self.pop().wait()


def _gather_by_broadcasts(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: dist.ProcessGroup,
    async_op: bool,
) -> _Broadcasts:
    """gloo's own all-gather makes a second copy of the whole output, which NCCL's does not."""
    group = group or dist.group.WORLD
    slices = output_tensor.detach().view(torch.uint8).view(group.size(), -1).unbind()
    slices[group.rank()].copy_(input_tensor.detach().view(-1).view(torch.uint8))
    works = _Broadcasts(group.broadcast(part, sender) for sender, part in enumerate(slices))
    if not async_op:
        works.wait()
    return works


def copy_when_gathered(parameters: Iterable[nn.Parameter]) -> None:
    """A lone CPU rank would use an offloaded shard in place, where a GPU needs a copy that plans must count."""

    def gather(
        original: Callable, wanted: Sequence[nn.Parameter], *args: object, **options: object
    ) -> object:
        handle = original(wanted, *args, **options)
        for parameter in wanted:
            whole = torch.empty_like(parameter.data)
            deepspeed.comm.comm.cdb.all_gather_function(whole.view(-1), parameter.data, None, False)
            parameter.data = whole
        return handle

    for parameter in parameters:
        parameter.all_gather_coalesced = partial(gather, parameter.all_gather_coalesced)


def is_sharded(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_tensor")


def enlarge(
    parameter: nn.Parameter, shape: torch.Size, pinned_like: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Give a sharded parameter a larger shape, and a shard with no values. DeepSpeed shards only what is whole."""
    old, ranks = parameter.ds_tensor, shard_group(parameter).size()
    size = -(-shape.numel() // ranks)
    new = torch.empty(size, dtype=old.dtype, device=old.device)
    if old.is_pinned():
        new = pinned_like(new)
    vars(new).update(vars(old), ds_numel=size)
    parameter.ds_tensor, parameter.ds_shape = new, shape
    parameter.ds_numel, parameter.ds_numel_aligned = shape.numel(), size * ranks
    new[len(local_part(parameter)[1]) :].zero_()


def shard_of(parameter: nn.Parameter) -> torch.Tensor:
    """This rank's slice of a sharded parameter, with its padding."""
    return parameter.ds_tensor


def shard_group(parameter: nn.Parameter) -> dist.ProcessGroup:
    """The ranks that hold its shards."""
    return parameter.ds_process_group or dist.group.WORLD


def is_gathered(parameter: nn.Parameter) -> bool:
    return parameter.ds_status != ZeroParamStatus.NOT_AVAILABLE


def set_gathered(parameter: nn.Parameter, whole: torch.Tensor | None) -> None:
    """Give a sharded parameter its flat, padded values, or take them away."""
    if whole is None:
        parameter.data, parameter.ds_status = (
            parameter.data.new_empty(0),
            ZeroParamStatus.NOT_AVAILABLE,
        )
    else:
        parameter.data = whole[: parameter.ds_numel].view(parameter.ds_shape)
        parameter.ds_status = ZeroParamStatus.AVAILABLE


def full_shape(parameter: nn.Parameter) -> torch.Size:
    return parameter.ds_shape if is_sharded(parameter) else parameter.shape


def local_part(parameter: nn.Parameter) -> tuple[int, torch.Tensor]:
    """This rank's flat part of a parameter, without padding, and where in the whole it starts."""
    if not is_sharded(parameter):
        return 0, parameter.data.view(-1)
    start = min(
        dist.get_rank(shard_group(parameter)) * parameter.ds_tensor.numel(), parameter.ds_numel
    )
    return start, parameter.ds_tensor[: parameter.ds_numel - start]


def is_resident(parameter: nn.Parameter) -> bool:
    return getattr(parameter, "ds_persist", True)


def make_resident(parameter: nn.Parameter) -> None:
    """DeepSpeed chooses by size alone, which cannot tell an adapter from a small frozen matrix."""
    parameter.ds_persist = True


def gather_together(parameters: Sequence[nn.Parameter]) -> None:
    """Gather them in one collective for each dtype, to stay until the next optimizer step or `release_all`."""
    wanted = [p for p in parameters if p.ds_status == ZeroParamStatus.NOT_AVAILABLE]
    if wanted:
        wanted[0].all_gather_coalesced(wanted).wait()
    for parameter in wanted:
        parameter.ds_active_sub_modules.add(_RESIDENT)


def release_trained(parameters: Sequence[nn.Parameter]) -> None:
    """Of those that `gather_together` holds. The optimizer's step would release them too, but slowly."""
    for parameter in parameters:
        if parameter.requires_grad and _RESIDENT in parameter.ds_active_sub_modules:
            parameter.ds_active_sub_modules.clear()
            set_gathered(parameter, None)


def release_all(engine: DeepSpeedEngine) -> None:
    if engine.zero_optimization_stage() == 3:
        engine.optimizer.empty_partition_cache()  # the engine's own also runs the garbage collector


def forget_trace(engine: DeepSpeedEngine) -> None:
    """Drop the recorded order of modules, after a pass that training will not repeat."""
    if engine.zero_optimization_stage() == 3:
        coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
    release_all(engine)


def gather_as_one(module: nn.Module) -> None:
    """Fetch all of a module's parameters when it is called, and nothing inside it.

    Ranks may then call its children a different number of times. This runs after the engine is built,
    because a module that is a leaf before that also has its gradients reduced when its input's gradient
    is ready, which is too early for an embedding or a tied weight.
    """
    set_z3_leaf_module(module, True)
    for child in list(module.modules())[1:]:
        _remove_hooks(child)


def remove_from_zero(module: nn.Module) -> None:
    """DeepSpeed no longer fetches this module's own weights, neither when it is called nor when they are read."""
    _remove_hooks(module)
    module._parameters = dict(module._parameters.items())


def _remove_hooks(module: nn.Module) -> None:
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in hooks.items() if _is_zero_hook(hook)]:
            del hooks[key]


def _is_zero_hook(hook: Callable) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.")


@contextmanager
def keep_for_backward(block: nn.Module) -> Iterator[None]:
    """Weights that a block's recompute gathers stay until their own layer's backward, and no longer.

    DeepSpeed would fetch trainable ones a third time, and hold frozen ones until the whole block is
    done, which leaves no room to prefetch the next block.
    """
    parameters = (
        list(block.parameters()) if any(map(_is_zero_hook, block._forward_hooks.values())) else []
    )
    for parameter in parameters:
        parameter.ds_active_sub_modules.add(_RECOMPUTE)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.ds_active_sub_modules.difference_update((_RECOMPUTE, block.ds_id))


def master_part(
    engine: DeepSpeedEngine, parameter: nn.Parameter
) -> tuple[int, torch.Tensor, slice] | None:
    """Where the optimizer keeps this rank's part of a trainable parameter in fp32, if it has one.

    Returns the part's start in the flat parameter, the tensor that the optimizer steps, and the span in it.
    """
    optimizer = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
        start, part = local_part(parameter)
        return (
            start,
            optimizer.fp32_partitioned_groups_flat[group],
            slice(offset, offset + part.numel()),
        )
    if engine.zero_optimization_stage() > 0:
        if (mapping := parameter._hp_mapping) is None:
            return None
        at, flat = mapping.hp_fragment_address, stepped_tensors(engine)[mapping.param_group_index]
        return mapping.lp_fragment_address.start, flat, slice(at.start, at.start + at.numel)
    working = [p for group in getattr(optimizer, "fp16_groups", ()) for p in group]
    master = dict(zip(working, stepped_tensors(engine), strict=False)).get(parameter, parameter)
    return 0, master, slice(0, parameter.numel())


def stepped_tensors(engine: DeepSpeedEngine) -> list[torch.Tensor]:
    """The fp32 tensors that AdamW updates on this rank."""
    if engine.zero_optimization_stage() == 3:
        return engine.optimizer.fp32_partitioned_groups_flat
    return [tensor for group in engine.basic_optimizer.param_groups for tensor in group["params"]]


def host_tensors(engine: DeepSpeedEngine) -> list[torch.Tensor]:
    """What `offload_optimizer` keeps in host memory."""
    own = vars(engine.optimizer)
    tensors = list(own.get("grad_partitions_flat_buffers", {}).values())  # at stage 3
    # Below it: the 16-bit weights on their way back, and the gradients as they add up.
    tensors += own.get("param_buffer_of_bit16_for_cpu_offload_groups", [])
    sums = own.get("accumulated_grads_in_cpu", [])
    sums = list(
        sums.values() if isinstance(sums, dict) else sums
    )  # by parameter before DeepSpeed 0.20
    tensors += [
        tensor
        for tensor in [*sums, own.get("temp_grad_buffer_for_cpu_offload")]
        if tensor is not None
    ]
    for flat in stepped_tensors(engine):
        tensors += [flat, *engine.basic_optimizer.state[flat].values()]
        tensors += [flat.grad] if flat.grad is not None else []
    return tensors


def loss_scaler(engine: DeepSpeedEngine) -> dict[str, float]:
    """fp16's dynamic loss scale and its counters, as a live dictionary. Empty in other precisions."""
    if not engine.fp16_enabled():
        return {}
    return vars(
        getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config
    )


def free_storage(engine: DeepSpeedEngine) -> None:
    """Hooks that torch holds in C++ keep a destroyed engine alive, out of the garbage collector's sight."""
    forget_engine(engine)
    for parameter in engine.module.model.parameters():
        parameter.data = parameter.new_empty(0)
        vars(parameter).clear()
    engine.basic_optimizer.state.clear()
    engine.basic_optimizer.param_groups.clear()
    vars(engine.optimizer).pop("parameter_offload", None)
    for name, value in list(vars(engine.optimizer).items()):
        if isinstance(value, torch.Tensor | list | dict):
            setattr(engine.optimizer, name, type(value)())
