"""Gives a skeleton's parameters their storage, one at a time, so that no rank holds a whole one."""

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.device import is_gpu, pin_if_allowed, pinned_like
from safetune.cluster.topology import topology
from safetune.compat.deepspeed import (
    enlarge,
    enlarge_without_shard,
    make_resident,
    pin_through,
    start_deepspeed,
)
from safetune.errors import UserError
from safetune.recipe.schema import Json


class Sharding(NamedTuple):
    """How a parameter is sharded. DeepSpeed needs one `zero.Init` for each way."""

    resident: bool
    group: dist.ProcessGroup | None  # None is all ranks


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor with a shape and no storage.

    Beside it PEFT builds real adapters, which it does not beside a `meta` tensor.
    """
    return torch.zeros(1, dtype=dtype).expand(tuple(shape))


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether this tensor has no storage for its values yet."""
    return tensor.untyped_storage().nbytes() < tensor.nbytes


def give_storage(
    parameters: Sequence[nn.Parameter],
    resident: Collection[nn.Parameter],
    config: Json,
    device: torch.device,
    frozen_group: dist.ProcessGroup | None = None,
    on_disk: Collection[nn.Parameter] = (),
) -> Iterator[nn.Parameter]:
    """Yield each parameter once it has storage: this rank's flat shard at stage 3, else all of it.

    A parameter with values keeps them. A placeholder's storage is left for the caller to fill.
    `config` is DeepSpeed's. Frozen parameters are sharded over `frozen_group`, if one is given.
    Those `on_disk` are sharded too, but get no storage.
    """
    start_deepspeed()
    pin_through(pin_if_allowed)
    shards = config["zero_optimization"]["stage"] == 3
    first_sharded: dict[Sharding, nn.Parameter] = {}
    for parameter in parameters:
        shape = parameter.shape
        has_values = not is_placeholder(parameter)
        if has_values:
            parameter.data = parameter.data.to(device)
        elif shards:
            # DeepSpeed shards only what is whole, so it gets one element, which is then enlarged.
            parameter.data = torch.empty(1, dtype=parameter.dtype, device=device)
        else:
            parameter.data = torch.empty(shape, dtype=parameter.dtype, device=device)

        if shards:
            group = None if parameter.requires_grad else frozen_group
            sharding = Sharding(parameter in resident, group)
            _shard(parameter, sharding, config, first_sharded)
            if parameter in on_disk:
                enlarge_without_shard(parameter, shape)
            elif not has_values:
                enlarge(parameter, shape, pinned_like)
            if sharding.resident:
                make_resident(parameter)
        yield parameter


def shard_alone(
    weight: nn.Parameter, device: torch.device, group: dist.ProcessGroup | None, *, on_host: bool
) -> None:
    """Give a frozen placeholder that no engine knows its shard, whatever the job's stage is."""
    section: Json = {"stage": 3}
    if on_host:
        section["offload_param"] = {"device": "cpu", "pin_memory": is_gpu(device)}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": section}
    next(give_storage([weight], (), config, device, group))


def _shard(
    parameter: nn.Parameter,
    sharding: Sharding,
    config: Json,
    first_sharded: dict[Sharding, nn.Parameter],
) -> None:
    """Hand a parameter to the `zero.Init` of its kind, which is reached through an earlier one."""
    if sharding in first_sharded:
        first_sharded[sharding].convert_to_zero_parameters([parameter])
        return
    if sharding.resident:
        # DeepSpeed gathers a parameter as its `zero.Init` says, and these small ones go together.
        config = copy.deepcopy(config)
        config["zero_optimization"]["stage3_allgather_sequential"] = False
    deepspeed.zero.Init(
        module=nn.ParameterList([parameter]),
        data_parallel_group=sharding.group,
        config_dict_or_path=config,
    )
    first_sharded[sharding] = parameter


def node_group(device: torch.device) -> dist.ProcessGroup | None:
    """Return the group of this node's ranks, or None if they are all ranks. Call on every rank."""
    ranks = dist.get_world_size()
    node_size = min(topology().local_size or ranks, ranks)
    extremes = torch.tensor([node_size, -node_size], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    nodes_differ = bool(extremes.sum())  # the largest size less the smallest
    if nodes_differ or ranks % node_size:
        raise UserError(
            f"zero.shard_within: node needs as many of the {ranks} ranks on each node. "
            "Set it to world."
        )
    if node_size == ranks:
        return None
    own_group, _ = dist.new_subgroups(node_size)
    return own_group
