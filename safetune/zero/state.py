"""Reads and writes trainable state by name and one whole tensor at a time, whatever the stage and ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import nn

from safetune.cluster.device import synchronize
from safetune.compat.deepspeed import (
    full_shape,
    local_part,
    master_part,
    release_all,
    stepped_tensors,
)
from safetune.disk import LazyTensor

WEIGHT = "weight"
MOMENTS = "exp_avg", "exp_avg_sq"


@dataclass(frozen=True)
class TrainableState:
    """Every rank must make the same calls in the same order."""

    engine: DeepSpeedEngine
    parameters: Mapping[str, nn.Parameter]

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: full_shape(p) for name, p in self.parameters.items()}

    def read(self, name: str, kind: str = WEIGHT) -> torch.Tensor:
        """The whole fp32 weight, or one of its Adam moments, on every rank."""
        parameter = self.parameters[name]
        shape = full_shape(parameter)
        whole = torch.zeros(shape.numel(), device=self.engine.device)
        start, part = self._part(parameter, kind)
        whole[start : start + part.numel()] = part
        if self.engine.zero_optimization_stage() > 0:
            dist.all_reduce(whole)
        return whole.view(shape)

    def lazy(self, kind: str = WEIGHT) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(s, torch.float32, partial(self.read, name, kind))
            for name, s in self.shapes.items()
        }

    def write(self, name: str, whole: torch.Tensor, kind: str = WEIGHT) -> None:
        """Set a weight or a moment from the whole tensor. Call `finish_writes` after the last."""
        parameter = self.parameters[name]
        parts = [self._part(parameter, kind)]
        if kind == WEIGHT:  # the copy that the model computes with
            parts.append(local_part(parameter))
        for start, part in parts:
            if part.is_pinned():  # a copy to the device may still be reading it
                synchronize(self.engine.device)
            part.copy_(whole.reshape(-1)[start : start + part.numel()])

    def finish_writes(self) -> None:
        """Drop stale gathered copies, and finish the writes before another stream gathers them."""
        release_all(self.engine)
        synchronize(self.engine.device)

    @property
    def optimizer_steps(self) -> int:
        return int(next(iter(self.engine.basic_optimizer.state.values()))["step"])

    def reset_optimizer(self, steps: int = 0) -> None:
        """Zero Adam's moments. This also allocates them, so that the first step is like any other."""
        optimizer = self.engine.basic_optimizer
        for flat in stepped_tensors(self.engine):
            state = optimizer.state[flat]
            for moment in MOMENTS:
                state[moment] = state[moment].zero_() if moment in state else torch.zeros_like(flat)
            on = flat.device if optimizer.defaults["fused"] else "cpu"
            state["step"] = torch.tensor(float(steps), device=on)

    def _part(self, parameter: nn.Parameter, kind: str) -> tuple[int, torch.Tensor]:
        found = master_part(self.engine, parameter)
        if found is None:
            return 0, torch.empty(0)
        start, flat, span = found
        tensor = flat if kind == WEIGHT else self.engine.basic_optimizer.state[flat][kind]
        return start, tensor.detach().view(-1)[span]
