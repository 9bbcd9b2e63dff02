"""RMS norms in torch's one fused kernel, where transformers spells out eight operations and keeps an fp32 copy."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def plain_rms_norms(model: nn.Module) -> dict[nn.Module, float]:
    """With its epsilon, each module that is seen to compute `F.rms_norm`. Call before the model is sharded."""
    draw, found = torch.Generator().manual_seed(0), {}
    for module in model.modules():
        own, eps = (
            dict(module.named_parameters()),
            getattr(module, "variance_epsilon", getattr(module, "eps", None)),
        )
        if (
            not type(module).__name__.endswith("RMSNorm")
            or list(own) != ["weight"]
            or not isinstance(eps, float)
        ):
            continue
        if own["weight"].dim() == 1 and len(inspect.signature(module.forward).parameters) == 1:
            weight, x = torch.randn(2, len(own["weight"]), generator=draw)
            x = eps**0.5 * x.view(1, 1, -1)  # so small that the epsilon shows
            theirs = torch.func.functional_call(module, {"weight": weight}, x)
            fused = torch.rms_norm(x, weight.shape, weight, eps)
            if theirs.shape == x.shape and torch.allclose(theirs, fused, 1e-4, 1e-5):
                found[module] = eps
    return found


def use_fused_norms(model: nn.Module) -> None:
    for norm, eps in plain_rms_norms(model).items():
        norm.forward = partial(_forward, norm, norm.forward, eps)


def _forward(norm: nn.Module, own: Callable, eps: float, x: torch.Tensor) -> torch.Tensor:
    weight = norm.weight
    return F.rms_norm(x, weight.shape, weight, eps) if x.dtype == weight.dtype else own(x)
