"""RMS norms in torch's fused kernel. transformers takes eight operations and keeps an fp32 copy."""

import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def plain_rms_norms(model: nn.Module) -> dict[nn.Module, float]:
    """Return each module that is seen to compute `F.rms_norm`, with its epsilon.

    Call it before the model is sharded.
    """
    generator = torch.Generator().manual_seed(0)
    norms = {}
    for module in model.modules():
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not isinstance(eps, float) or not _looks_like_rms_norm(module):
            continue
        weight, x = torch.randn(2, len(module.weight), generator=generator)
        x = eps**0.5 * x.view(1, 1, -1)  # so small that the epsilon shows
        own = torch.func.functional_call(module, {"weight": weight}, x)
        fused = torch.rms_norm(x, weight.shape, weight, eps)
        if own.shape == x.shape and torch.allclose(own, fused, rtol=1e-4, atol=1e-5):
            norms[module] = eps
    return norms


def _looks_like_rms_norm(module: nn.Module) -> bool:
    if not type(module).__name__.endswith("RMSNorm"):
        return False
    if [name for name, _ in module.named_parameters()] != ["weight"]:
        return False
    return module.weight.dim() == 1 and len(inspect.signature(module.forward).parameters) == 1


def fused_rms_norm(norm: nn.Module, own_forward: Callable, eps: float, x: Tensor) -> Tensor:
    """Norm `x` [..., width] in one kernel, unless its dtype differs from the weight's."""
    weight = norm.weight
    if x.dtype != weight.dtype:
        return own_forward(x)
    return F.rms_norm(x, weight.shape, weight, eps)
