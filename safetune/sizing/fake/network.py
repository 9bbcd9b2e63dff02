"""The collectives of a dry run, which are counted and move nothing."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from safetune.cluster.gpus import Target
from safetune.compat.torch import Operator
from safetune.sizing.fake.shapes import tensors_in
from safetune.sizing.fake.timeline import Timeline

ALL_GATHER = "_allgather_base_"
COALESCED_ALL_GATHER = "allgather_into_tensor_coalesced_"


def group_size_of(args: tuple) -> int:
    """Return the number of ranks in the process group among a collective's arguments."""
    boxed_group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    return dist.ProcessGroup.unbox(boxed_group).size()


@dataclass
class FakeNetwork:
    """Adds what rank 0 of `target` would send to the timeline."""

    target: Target
    timeline: Timeline

    def run(self, op: Operator, args: tuple, kwargs: dict) -> object:
        """Count a collective, and return what the fake process group returns for it."""
        if op.name in (ALL_GATHER, COALESCED_ALL_GATHER):
            return self._all_gather(op, args, kwargs)
        size = max((tensor.nbytes for tensor in tensors_in(args)), default=0)
        if op.name.startswith("allreduce"):  # a reduce-scatter, and then an all-gather
            size *= 2
        self._send(size, group_size_of(args))
        return op.call(*args, **kwargs)

    def _all_gather(self, op: Operator, args: tuple, kwargs: dict) -> object:
        outputs, _inputs, *options = args
        self._send(sum(output.nbytes for output in tensors_in(outputs)), group_size_of(args))
        # The fake group would write every page of the outputs, so it is given empty tensors.
        nothing = torch.empty(0)
        if op.name == COALESCED_ALL_GATHER:
            return op.call([nothing], [nothing], *options, **kwargs)
        _, work = op.call(nothing, nothing, *options, **kwargs)
        return outputs, work

    def _send(self, size: int, group_size: int) -> None:
        if group_size > 1:
            sent = size * (group_size - 1) // group_size
            self.timeline.send(sent, across_nodes=group_size > self.target.per_node)
