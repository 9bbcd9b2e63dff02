"""GRPO's reference policy: the model with its trained weights as they were before the first step.

Only those weights ever change, so a copy of this rank's part of them stands for a second model.
That holds for any kind of adapter, and also for one that the run started from.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from safetune.cluster.device import CPU, to_device
from safetune.compat.deepspeed import local_part
from safetune.model.build import ShardedModel


class StartWeights:
    """Keeps the trained weights, as they are when this is made, in host memory."""

    def __init__(self, sharded: ShardedModel) -> None:
        self.sharded = sharded
        self.on_host = [part.to(CPU, copy=True) for part in self._local_parts()]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the model compute with them inside the block. The optimizer's state is untouched."""
        self.sharded.state.finish_writes()  # a copy to the device may still read an offloaded part
        trained = [part.clone() for part in self._local_parts()]
        self._write(self.on_host)
        yield
        self.sharded.state.finish_writes()
        self._write(trained)

    def _local_parts(self) -> list[torch.Tensor]:
        return [local_part(weight).values for weight in self.sharded.state.parameters.values()]

    def _write(self, new_values: list[torch.Tensor]) -> None:
        for part, values in zip(self._local_parts(), new_values, strict=True):
            if values.device != part.device:
                values = to_device(values, part.device)
            part.copy_(values)
        self.sharded.state.finish_writes()
        self.sharded.gather_resident()
