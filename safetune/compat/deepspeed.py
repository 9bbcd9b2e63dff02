"""The private parts of DeepSpeed: its collectives, its sharded parameters and its optimizers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.runtime import compiler
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

from safetune.compat.deepspeed_waits import forget_engine
from safetune.compat.torch import shard_collectives

# ZeRO releases a parameter only when its set of users' module ids is empty. This id is no module's.
_RESIDENT_USER = -2


class LocalPart(NamedTuple):
    """This rank's part of a flattened parameter, without padding."""

    start: int  # in the flattened parameter
    values: torch.Tensor


class MasterPart(NamedTuple):
    """Where the optimizer keeps this rank's part of a trainable parameter in fp32."""

    start: int  # in the flattened parameter
    stepped: torch.Tensor  # one of `stepped_tensors`
    span: slice  # of the flattened `stepped`


# Starting DeepSpeed, and its collectives


def start_deepspeed() -> None:
    """Hand DeepSpeed the process group that torch has joined."""
    # Else it runs a compiler to see which ops it could build, and on a CPU builds one.
    deepspeed.ops.__compatible_ops__ = defaultdict(bool)
    # Every engine imports Muon, which we never run. Compiling it would import Inductor.
    compiler.compile = lambda: compiler.dummy_decorator
    deepspeed.init_distributed(dist.get_backend())
    torch_all_gather, torch_reduce_scatter = shard_collectives()
    deepspeed.comm.comm.cdb.reduce_scatter_function = torch_reduce_scatter
    if dist.get_backend() == "gloo":
        replace_all_gather(_gather_by_broadcasts)
    else:
        replace_all_gather(torch_all_gather)
    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() == "cpu":
        # CPU ranks can compute in fp16 without oneDNN's kernels for it, if slowly.
        accelerator.is_fp16_supported = lambda: True


def pin_through(guard: Callable[..., torch.Tensor]) -> None:
    """Have DeepSpeed pin each tensor by calling `guard(its_own_function, tensor, ...)`."""
    accelerator = deepspeed.get_accelerator()
    pin = partial(type(accelerator).pin_memory, accelerator)
    accelerator.pin_memory = partial(guard, pin)


def replace_all_gather(function: Callable) -> None:
    """Set the all-gather that DeepSpeed and `all_gather` use."""
    deepspeed.comm.comm.cdb.all_gather_function = function


def all_gather(whole: torch.Tensor, shard: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Start to fill `whole`, [ranks × n], from each rank's `shard`, [n]."""
    return deepspeed.comm.comm.cdb.all_gather_function(whole, shard, group, async_op=True)


class _Broadcasts:
    """Several broadcasts that are waited for as one collective."""

    def __init__(self, works: list[dist.Work]) -> None:
        self._works = works

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()


def _gather_by_broadcasts(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: dist.ProcessGroup,
    async_op: bool,
) -> _Broadcasts:
    """gloo's own all-gather makes a second copy of the whole output, which NCCL's does not."""
    group = group or dist.group.WORLD
    parts = output_tensor.detach().view(torch.uint8).view(group.size(), -1).unbind()
    parts[group.rank()].copy_(input_tensor.detach().view(-1).view(torch.uint8))
    broadcasts = _Broadcasts([group.broadcast(part, sender) for sender, part in enumerate(parts)])
    if not async_op:
        broadcasts.wait()
    return broadcasts


# Sharded parameters


def is_sharded(parameter: nn.Parameter) -> bool:
    """Whether ZeRO stage 3 manages this parameter. It may be resident all the same."""
    return hasattr(parameter, "ds_tensor")


def parameter_id(parameter: nn.Parameter) -> int:
    """Return the number that DeepSpeed gave a sharded parameter, which is the same on all ranks."""
    return parameter.ds_id


def agree_on_parameter_ids(gather: Callable[[int], list[int]]) -> None:
    """Have all ranks number their next parameters alike, after some had sharded more than others.

    `gather` returns every rank's value.
    """
    deepspeed.zero.Init.param_id = max(gather(deepspeed.zero.Init.param_id))


def shard_of(parameter: nn.Parameter) -> torch.Tensor:
    """Return this rank's flat slice of a sharded parameter, with its padding."""
    return parameter.ds_tensor


def shard_nbytes(parameter: nn.Parameter) -> int:
    """Return the size of each rank's shard, with its padding, even where it has no storage."""
    return shard_of(parameter).ds_numel * parameter.itemsize


def shard_group(parameter: nn.Parameter) -> dist.ProcessGroup:
    """Return the ranks that hold a parameter's shards."""
    return parameter.ds_process_group or dist.group.WORLD


def full_shape(parameter: nn.Parameter) -> torch.Size:
    """Return the shape that a parameter has when it is whole."""
    return parameter.ds_shape if is_sharded(parameter) else parameter.shape


def full_nbytes(parameter: nn.Parameter) -> int:
    """Return the bytes that a parameter takes when it is whole."""
    return full_shape(parameter).numel() * parameter.itemsize


def local_part(parameter: nn.Parameter) -> LocalPart:
    """Return what this rank stores of a parameter: its shard, or all of one that is not sharded."""
    if not is_sharded(parameter):
        return LocalPart(0, parameter.data.view(-1))
    shard = shard_of(parameter)
    rank = dist.get_rank(shard_group(parameter))
    start = min(rank * shard.numel(), parameter.ds_numel)
    return LocalPart(start, shard[: parameter.ds_numel - start])


def enlarge(
    parameter: nn.Parameter, shape: torch.Size, pinned_like: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Give a sharded parameter a larger shape, and a shard that is uninitialised but for padding.

    DeepSpeed itself shards only a tensor that is whole.
    """
    old_shard = shard_of(parameter)
    shard_numel = math.ceil(shape.numel() / shard_group(parameter).size())
    shard = torch.empty(shard_numel, dtype=old_shard.dtype, device=old_shard.device)
    if old_shard.is_pinned():
        shard = pinned_like(shard)
    _set_shard(parameter, shape, shard)
    padding = shard[len(local_part(parameter).values) :]
    padding.zero_()


def enlarge_without_shard(parameter: nn.Parameter, shape: torch.Size) -> None:
    """Do as `enlarge` does, but leave the shard empty. DeepSpeed can then never gather it."""
    _set_shard(parameter, shape, torch.empty(0, dtype=parameter.dtype))


def _set_shard(parameter: nn.Parameter, shape: torch.Size, shard: torch.Tensor) -> None:
    ranks = shard_group(parameter).size()
    shard_numel = math.ceil(shape.numel() / ranks)
    vars(shard).update(vars(shard_of(parameter)), ds_numel=shard_numel)
    parameter.ds_tensor = shard
    parameter.ds_shape = shape
    parameter.ds_numel = shape.numel()
    parameter.ds_numel_aligned = shard_numel * ranks


def is_gathered(parameter: nn.Parameter) -> bool:
    """Whether a sharded parameter has its whole values now."""
    return parameter.ds_status != ZeroParamStatus.NOT_AVAILABLE


def set_gathered(parameter: nn.Parameter, whole: torch.Tensor | None) -> None:
    """Give a sharded parameter its flat, padded values, or with None take them away."""
    if whole is None:
        parameter.data = parameter.data.new_empty(0)
        parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
    else:
        parameter.data = whole[: parameter.ds_numel].view(parameter.ds_shape)
        parameter.ds_status = ZeroParamStatus.AVAILABLE


def remove_fetch_hooks(engine: DeepSpeedEngine) -> None:
    """Stop a stage 3 engine from fetching weights, when modules are called or weights are read.

    Its hooks for gradients are on the parameters, and stay.
    """
    engine.optimizer.parameter_offload._remove_module_hooks()
    for module in engine.module.model.modules():
        module._parameters = dict(module._parameters.items())


# Resident parameters, which are whole between steps


def is_resident(parameter: nn.Parameter) -> bool:
    """Whether a parameter is whole on every rank between steps, so that no pass gathers it."""
    return getattr(parameter, "ds_persist", True)


def make_resident(parameter: nn.Parameter) -> None:
    """Mark a sharded parameter as resident.

    DeepSpeed chooses by size alone, which cannot tell an adapter from a small frozen matrix.
    """
    parameter.ds_persist = True


def gather_together(parameters: Sequence[nn.Parameter]) -> None:
    """Gather sharded parameters, in one collective for each dtype.

    Frozen ones stay whole for good, and trained ones until the optimizer's step or `release_all`.
    """
    missing = [parameter for parameter in parameters if not is_gathered(parameter)]
    if not missing:
        return
    missing[0].all_gather_coalesced(missing).wait()
    for parameter in missing:
        parameter.ds_active_sub_modules.add(_RESIDENT_USER)


def release_trained(parameters: Sequence[nn.Parameter]) -> None:
    """Release those that are trained and held by `gather_together`.

    The optimizer's step would release them too, but slowly.
    """
    for parameter in parameters:
        if parameter.requires_grad and _RESIDENT_USER in parameter.ds_active_sub_modules:
            parameter.ds_active_sub_modules.clear()
            set_gathered(parameter, None)


def release_all(engine: DeepSpeedEngine) -> None:
    """Release the whole copies of all parameters that the engine trains."""
    if engine.zero_optimization_stage() == 3:
        # The engine's method of this name also runs the garbage collector.
        engine.optimizer.empty_partition_cache()


def make_room_for_gradients(engine: DeepSpeedEngine, numel: int) -> None:
    """At stage 3, reduce the gradients that wait in a bucket, unless it has room for so many more.

    It does nothing if even an empty bucket would overflow. All ranks must call it together.
    """
    optimizer = engine.optimizer
    capacity = optimizer.reduce_bucket_size
    for dtype, bucket in optimizer.ipg_buckets.items():
        if numel <= capacity < bucket.elements + numel:
            optimizer._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)


def copy_when_gathered(parameters: Iterable[nn.Parameter]) -> None:
    """Make `gather_together` copy these parameters' shards, on a lone CPU rank.

    That rank would use an offloaded shard in place, where a GPU needs a copy that plans must count.
    """

    def gather_and_copy(
        original: Callable, wanted: Sequence[nn.Parameter], *args: object, **options: object
    ) -> object:
        handle = original(wanted, *args, **options)
        for parameter in wanted:
            whole = torch.empty_like(parameter.data)
            deepspeed.comm.comm.cdb.all_gather_function(
                whole.view(-1), parameter.data, group=None, async_op=False
            )
            parameter.data = whole
        return handle

    for parameter in parameters:
        parameter.all_gather_coalesced = partial(gather_and_copy, parameter.all_gather_coalesced)


# The optimizer's state


def master_part(engine: DeepSpeedEngine, parameter: nn.Parameter) -> MasterPart | None:
    """Find this rank's fp32 part of a trainable parameter. At stages 1 and 2 it may have none."""
    optimizer = engine.optimizer
    stage = engine.zero_optimization_stage()
    if stage == 3:
        group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
        part = local_part(parameter)
        span = slice(offset, offset + part.values.numel())
        return MasterPart(part.start, stepped_tensors(engine)[group], span)

    if stage > 0:
        mapping = parameter._hp_mapping
        if mapping is None:
            return None
        fragment = mapping.hp_fragment_address
        return MasterPart(
            start=mapping.lp_fragment_address.start,
            stepped=stepped_tensors(engine)[mapping.param_group_index],
            span=slice(fragment.start, fragment.start + fragment.numel),
        )

    # In 16 bits each parameter has an fp32 twin. In fp32 it is stepped itself.
    half_precision = chain.from_iterable(getattr(optimizer, "fp16_groups", ()))
    twins = dict(zip(half_precision, stepped_tensors(engine), strict=False))
    return MasterPart(0, twins.get(parameter, parameter), slice(0, parameter.numel()))


def stepped_tensors(engine: DeepSpeedEngine) -> list[torch.Tensor]:
    """Return the fp32 tensors that AdamW updates on this rank."""
    if engine.zero_optimization_stage() == 3:
        return engine.optimizer.fp32_partitioned_groups_flat
    tensors = []
    for group in engine.basic_optimizer.param_groups:
        tensors.extend(group["params"])
    return tensors


def host_tensors(engine: DeepSpeedEngine) -> list[torch.Tensor]:
    """Return the tensors that `offload_optimizer` keeps in host memory."""
    attributes = vars(engine.optimizer)
    # At stage 3: the gradients.
    tensors = list(attributes.get("grad_partitions_flat_buffers", {}).values())

    # Below it: the 16-bit weights on their way back, and the gradients as they add up.
    tensors.extend(attributes.get("param_buffer_of_bit16_for_cpu_offload_groups", []))
    accumulated = attributes.get("accumulated_grads_in_cpu", [])
    if isinstance(accumulated, dict):  # by parameter, before DeepSpeed 0.20
        accumulated = accumulated.values()
    tensors.extend(accumulated)
    tensors.append(attributes.get("temp_grad_buffer_for_cpu_offload"))

    for stepped in stepped_tensors(engine):
        tensors.append(stepped)
        tensors.extend(engine.basic_optimizer.state[stepped].values())
        tensors.append(stepped.grad)
    return [tensor for tensor in tensors if tensor is not None]


def loss_scaler(engine: DeepSpeedEngine) -> dict[str, float]:
    """Return fp16's loss scale and its counters, as a live dictionary. Else it is empty."""
    if not engine.fp16_enabled():
        return {}
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    if scaler is None:
        scaler = engine.optimizer.loss_scale_config
    return vars(scaler)


def measure_gradients_at_once(engine: DeepSpeedEngine) -> None:
    """Have ZeRO find overflows and the gradient's norm in a few kernels, not a dozen a tensor."""
    optimizer = engine.optimizer
    own_norm = optimizer.get_grad_norm_direct

    def has_overflow() -> torch.Tensor:
        gradients = []
        for group in range(len(optimizer.bit16_groups)):
            gradients += optimizer.averaged_gradients[group]
        gradients = [grad for grad in gradients if grad is not None and grad.numel()]
        # The largest magnitude is not finite if any value is not.
        largest = nn.utils.get_total_norm(gradients, math.inf)
        return ~largest.isfinite().view(1)

    def norm_of_norms(
        gradients: Sequence[torch.Tensor], parameters: Sequence[nn.Parameter], **options: object
    ) -> torch.Tensor:
        norms = torch._foreach_norm(list(gradients), 2, dtype=torch.float64)
        return own_norm([torch.stack(norms)], parameters[:1], **options)

    optimizer.get_grad_norm_direct = norm_of_norms
    if engine.zero_optimization_stage() < 3:  # stage 3 checks one flat buffer
        optimizer.has_overflow_partitioned_grads_serial = has_overflow


def free_model(model: nn.Module) -> None:
    """Free a model's parameters, and cut its ties to an engine, even to an unfinished one."""
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
        parameter.grad = None
        vars(parameter).clear()
        if parameter._post_accumulate_grad_hooks:
            parameter._post_accumulate_grad_hooks.clear()
    FWD_MODULE_STACK[:] = [root for root in FWD_MODULE_STACK if not _contains(root, model)]


def _contains(root: nn.Module, module: nn.Module) -> bool:
    return module in nn.Module.modules(root)  # an `EngineModule` would list only itself


def free_storage(engine: DeepSpeedEngine) -> None:
    """Free all tensors of a destroyed engine and of its model.

    Hooks that torch holds in C++ keep the engine alive, out of the garbage collector's sight.
    """
    forget_engine(engine)
    free_model(engine.module.model)
    engine.basic_optimizer.state.clear()
    engine.basic_optimizer.param_groups.clear()
    vars(engine.optimizer).pop("parameter_offload", None)
    for name, value in list(vars(engine.optimizer).items()):
        if isinstance(value, torch.Tensor | list | dict):
            setattr(engine.optimizer, name, type(value)())
