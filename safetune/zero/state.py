"""Reads and writes trainable state by name, one whole tensor at a time, at any stage and size."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import nn

from safetune.cluster.device import synchronize
from safetune.compat.deepspeed import (
    LocalPart,
    MasterPart,
    full_shape,
    local_part,
    master_part,
    release_all,
    stepped_tensors,
)
from safetune.disk import LazyTensor
from safetune.zero.adamw_8bit import MOMENTS, AdamW8bit

WEIGHT = "weight"  # the kind of state that a parameter has besides its `MOMENTS`


@dataclass(frozen=True)
class TrainableState:
    """The fp32 weights and Adam's moments of the trained `parameters`, wherever ZeRO keeps them.

    Every rank must make the same calls in the same order.
    """

    engine: DeepSpeedEngine
    parameters: Mapping[str, nn.Parameter]

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """The whole shape of each parameter, by name."""
        return {name: full_shape(parameter) for name, parameter in self.parameters.items()}

    @property
    def optimizer_steps(self) -> int:
        """How many updates Adam has made."""
        any_state = next(iter(self.engine.basic_optimizer.state.values()))
        return int(any_state["step"])

    def read(self, name: str, kind: str = WEIGHT) -> torch.Tensor:
        """Return a whole fp32 weight, or one of its `MOMENTS`, on every rank."""
        parameter = self.parameters[name]
        shape = full_shape(parameter)
        whole = torch.zeros(shape.numel(), device=self.engine.device)
        part = self._optimizer_part(parameter, kind)
        whole[part.start : part.start + len(part.values)] = part.values
        if self.engine.zero_optimization_stage() > 0:
            dist.all_reduce(whole)
        return whole.view(shape)

    def lazy(self, kind: str = WEIGHT) -> dict[str, LazyTensor]:
        """Return all tensors of one kind by name. Each is read only when it is asked for."""
        return {
            name: LazyTensor(shape, torch.float32, partial(self.read, name, kind))
            for name, shape in self.shapes.items()
        }

    def write(self, name: str, whole: torch.Tensor, kind: str = WEIGHT) -> None:
        """Set a weight or a moment from the whole tensor. Call `finish_writes` after the last."""
        parameter = self.parameters[name]
        optimizer = self.engine.basic_optimizer
        if kind != WEIGHT and isinstance(optimizer, AdamW8bit):
            master = master_part(self.engine, parameter)
            if master:
                optimizer.write(master, kind, whole.reshape(-1)[master.start :])
            return
        parts = [self._optimizer_part(parameter, kind)]
        if kind == WEIGHT:  # also the copy that the model computes with
            parts.append(local_part(parameter))
        for start, values in parts:
            if values.is_pinned():  # a copy to the device may still be reading it
                synchronize(self.engine.device)
            values.copy_(whole.reshape(-1)[start : start + len(values)])

    def finish_writes(self) -> None:
        """Drop stale gathered copies, and finish the writes before another stream gathers them."""
        release_all(self.engine)
        synchronize(self.engine.device)

    def reset_optimizer(self, steps: int = 0) -> None:
        """Zero Adam's moments, and set its count of steps.

        This also allocates the moments, so that the first step takes the memory of any other.
        """
        optimizer = self.engine.basic_optimizer
        parts = self._parts_by_tensor() if isinstance(optimizer, AdamW8bit) else {}
        for stepped in stepped_tensors(self.engine):
            state = optimizer.state[stepped]
            if isinstance(optimizer, AdamW8bit):
                optimizer.allocate(stepped, parts[id(stepped)])
                state["step"] = torch.tensor(steps)  # its kernels take it from the host
                continue
            for moment in MOMENTS:
                if moment in state:
                    state[moment].zero_()
                else:
                    state[moment] = torch.zeros_like(stepped)
            state["step"] = torch.tensor(float(steps), device=stepped.device)

    def _parts_by_tensor(self) -> dict[int, list[tuple[MasterPart, int]]]:
        """Return the parts in each stepped tensor, by its id, each with its parameter's size."""
        parts = defaultdict(list)
        for parameter in self.parameters.values():
            master = master_part(self.engine, parameter)
            if master:
                parts[id(master.stepped)].append((master, full_shape(parameter).numel()))
        return parts

    def _optimizer_part(self, parameter: nn.Parameter, kind: str) -> LocalPart:
        """Return a view of what this rank's optimizer holds of a parameter. It may be empty.

        Moments in 8 bits give a copy.
        """
        master = master_part(self.engine, parameter)
        if master is None:
            return LocalPart(0, torch.empty(0))
        optimizer = self.engine.basic_optimizer
        if kind == WEIGHT:
            tensor = master.stepped
        elif isinstance(optimizer, AdamW8bit):
            return LocalPart(master.start, optimizer.read(master, kind))
        else:
            tensor = optimizer.state[master.stepped][kind]
        return LocalPart(master.start, tensor.detach().view(-1)[master.span])
