"""MLPs that compute down(activation(gate(x)) × up(x)). They are recognised by running them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from safetune.cluster.device import CPU, seeded
from safetune.model.activations.plain_blocks import cheap_output
from safetune.model.kernels.compiler import FusedKernel

SEPARATE = ("gate_proj", "up_proj")
JOINED = ("gate_up_proj",)  # whose output is the gate's, and then the other's
PROBE_WIDTH = 32
PROBE_TOKENS = 128
TOLERANCE = 1e-5  # for the worst token


class Activation(NamedTuple):
    """An activation function, and torch's kernel for its gradient."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # takes the output's gradient, and the input


ACTIVATIONS = {
    "silu": Activation(F.silu, torch.ops.aten.silu_backward),
    "gelu": Activation(F.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": Activation(
        partial(F.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def gated_mlp(mlp: nn.Module, inputs: Sequence[str], kind: str, x: Tensor) -> Tensor:
    """Compute an MLP on [..., width]. `inputs` names its first projections."""
    inner = cheap_output(partial(gated, kind), *[getattr(mlp, name)(x) for name in inputs])
    return mlp.down_proj(inner)


def gated(kind: str, *projected: Tensor) -> Tensor:
    """Return activation(gate) × up as [..., inner], for a `kind` in `ACTIVATIONS`.

    `projected` is the gate and up, each [..., inner], or both side by side in one tensor.
    """
    rows = [tensor.flatten(0, -2) for tensor in projected]
    return _Gate.apply(kind, *rows).unflatten(0, projected[0].shape[:-1])


class _Gate(torch.autograd.Function):
    """Saves only its inputs, where autograd would save the activation too."""

    @staticmethod
    def forward(ctx: FunctionCtx, kind: str, *projected: Tensor) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(*projected)
        return gate_forward(*projected, kind=kind)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gate_backward(grad, *ctx.saved_tensors, kind=ctx.kind)


@FusedKernel
def gate_forward(*projected: Tensor, kind: str) -> Tensor:
    """Return activation(gate) × up, as [tokens, inner]."""
    gate, up = _gate_and_up(projected)
    return ACTIVATIONS[kind].forward(gate).mul_(up)


@FusedKernel
def gate_backward(grad: Tensor, *projected: Tensor, kind: str) -> tuple[Tensor, ...]:
    """Return the gradients of `projected`, given that of `gate_forward`'s result."""
    gate, up = _gate_and_up(projected)
    activation = ACTIVATIONS[kind]
    grad_gate = activation.backward(grad * up, gate)
    grad_up = activation.forward(gate).mul_(grad)
    if len(projected) == 1:
        return (torch.cat([grad_gate, grad_up], dim=1),)
    return grad_gate, grad_up


def _gate_and_up(projected: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(projected) == 1:
        return projected[0].chunk(2, dim=1)
    return projected


def gated_forward(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return the `gated_mlp` that a module is seen to compute, in training and out of it."""
    for inputs in (SEPARATE, JOINED):
        if not _has_only(module, {*inputs, "down_proj"}):
            continue
        try:
            with seeded(CPU, 0), torch.no_grad(), _with_stand_ins(module, inputs):
                return _matching_forward(module, inputs)
        except Exception:  # a module that cannot run on the stand-ins is left alone
            return None
    return None


def _has_only(module: nn.Module, projections: set[str]) -> bool:
    if not dict(module.named_children()).keys() >= projections:
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    owners = {name.partition(".")[0] for name, _ in module.named_parameters()}
    return owners <= projections


class _StandIn(nn.Module):
    """A small projection that has values. It is no matrix product, which a plan would skip."""

    def __init__(self, outputs_per_input: int) -> None:
        super().__init__()
        self.factors = torch.randn(outputs_per_input, PROBE_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return (x.roll(1, -1)[..., None, :] * self.factors).flatten(-2)


@contextmanager
def _with_stand_ins(module: nn.Module, inputs: Sequence[str]) -> Iterator[None]:
    """Swap in small projections. Afterwards restore the real ones, and every mode."""
    projections = {name: getattr(module, name) for name in (*inputs, "down_proj")}
    modes = {part: part.training for part in module.modules()}
    try:
        for name in projections:
            setattr(module, name, _StandIn(2 if name in JOINED else 1))
        yield
    finally:
        for name, projection in projections.items():
            setattr(module, name, projection)
        for part, training in modes.items():
            part.training = training


def _matching_forward(module: nn.Module, inputs: Sequence[str]) -> Callable | None:
    sizes = torch.logspace(-1, 4, PROBE_TOKENS)[:, None]  # up to those at which a clamp shows
    x = torch.randn(1, PROBE_TOKENS, PROBE_WIDTH) * sizes
    own = torch.cat([module.train(training).forward(x) for training in (False, True)])
    for kind in ACTIVATIONS:
        forward = partial(gated_mlp, module, inputs, kind)
        errors = (forward(x) - own).norm(dim=-1)
        if (errors <= TOLERANCE * own.norm(dim=-1)).all():
            return forward
    return None
