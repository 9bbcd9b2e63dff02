"""Recognises an MLP that computes down(activation(gate(x)) × up(x)), by running it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safetune.cluster.device import CPU, seeded
from safetune.model.kernels.comparison import worst_error

ACTIVATIONS: dict[str, Callable] = {"SwiGLU": F.silu, "GeGLU": partial(F.gelu, approximate="tanh")}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PROBE_WIDTH = 32
PROBE_TOKENS = 128
TOLERANCE = 1e-5  # for the worst token


def plain_gate(kind: str, gate: Tensor, up: Tensor) -> Tensor:
    """Return activation(gate) × up, for a `kind` in `ACTIVATIONS`."""
    return ACTIVATIONS[kind](gate) * up


def gate_kind(module: nn.Module) -> str | None:
    """Return the gate that a module is seen to compute, both in training and out of it, or None."""
    if not _has_only_the_projections(module):
        return None
    try:
        with seeded(CPU, 0), torch.no_grad(), _with_small_projections(module):
            return _observed_kind(module)
    except Exception:  # a module that cannot run on the small projections is left alone
        return None


def _has_only_the_projections(module: nn.Module) -> bool:
    if not dict(module.named_children()).keys() >= set(PROJECTIONS):
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    owners = {name.partition(".")[0] for name, _ in module.named_parameters()}
    return owners <= set(PROJECTIONS) and hasattr(module.up_proj, "out_features")


@contextmanager
def _with_small_projections(module: nn.Module) -> Iterator[None]:
    """Swap in projections that have values. Afterwards restore the real ones, and every mode."""
    projections = {name: getattr(module, name) for name in PROJECTIONS}
    modes = {part: part.training for part in module.modules()}
    try:
        for name in PROJECTIONS:
            setattr(module, name, nn.Linear(PROBE_WIDTH, PROBE_WIDTH))
        yield
    finally:
        for name, projection in projections.items():
            setattr(module, name, projection)
        for part, training in modes.items():
            part.training = training


def _observed_kind(module: nn.Module) -> str | None:
    sizes = torch.logspace(-1, 4, PROBE_TOKENS)[:, None]  # up to those at which a clamp shows
    x = torch.randn(1, PROBE_TOKENS, PROBE_WIDTH) * sizes
    actual = torch.cat([module.train(training).forward(x)[0] for training in (False, True)])
    for kind in ACTIVATIONS:
        expected = module.down_proj(plain_gate(kind, module.gate_proj(x), module.up_proj(x)))
        if worst_error(actual, expected[0].repeat(2, 1)) < TOLERANCE:
            return kind
    return None
