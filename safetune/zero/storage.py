"""Gives a skeleton's parameters their storage, one at a time, so that no rank ever holds a whole one."""

import copy
from collections.abc import Collection, Iterator, Sequence

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from safetune.cluster.device import pin_if_allowed, pinned_like
from safetune.cluster.topology import topology
from safetune.compat.deepspeed import enlarge, make_resident, pin_through, start_deepspeed
from safetune.errors import UserError
from safetune.recipe.schema import Json


def give_storage(
    parameters: Sequence[nn.Parameter],
    resident: Collection[nn.Parameter],
    config: Json,
    device: torch.device,
    frozen_group: dist.ProcessGroup | None = None,
) -> Iterator[nn.Parameter]:
    """Yield each parameter once it has storage: this rank's flat shard at stage 3, else all of it.

    A parameter with values keeps them. A placeholder's storage is left for the caller to fill.
    """
    start_deepspeed()
    pin_through(pin_if_allowed)
    together = copy.deepcopy(config)
    together["zero_optimization"]["stage3_allgather_sequential"] = False
    # A parameter is gathered in the manner of the zero.Init that sharded it: small ones travel together.
    first_of_kind: dict[tuple, nn.Parameter] = {}
    for parameter in parameters:
        shape, empty, sharded = (
            parameter.shape,
            is_placeholder(parameter),
            config["zero_optimization"]["stage"] == 3,
        )
        if empty:
            parameter.data = torch.empty(
                1 if sharded else shape, dtype=parameter.dtype, device=device
            )
        else:
            parameter.data = parameter.data.to(device)
        if sharded:
            stays, group = parameter in resident, None if parameter.requires_grad else frozen_group
            if (stays, group) in first_of_kind:
                first_of_kind[stays, group].convert_to_zero_parameters([parameter])
            else:
                holder, own = nn.ParameterList([parameter]), together if stays else config
                deepspeed.zero.Init(
                    module=holder, data_parallel_group=group, config_dict_or_path=own
                )
                first_of_kind[stays, group] = parameter
            if empty:
                enlarge(parameter, shape, pinned_like)
            if stays:
                make_resident(parameter)
        yield parameter


def node_group(device: torch.device) -> dist.ProcessGroup | None:
    """This node's ranks. None if they are all ranks. Call on every rank."""
    ranks = dist.get_world_size()
    size = min(topology().local_size or ranks, ranks)
    dist.all_reduce(extremes := torch.tensor([size, -size], device=device), dist.ReduceOp.MAX)
    if extremes.sum() or ranks % size:
        raise UserError(
            f"zero.shard_within: node needs as many of the {ranks} ranks on each node. Set it to world."
        )
    return dist.new_subgroups(size)[0] if size < ranks else None


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor with a shape and no storage. Unlike `meta`, PEFT builds real adapters beside it."""
    return torch.zeros(1, dtype=dtype).expand(tuple(shape))


def is_placeholder(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() < tensor.nbytes
