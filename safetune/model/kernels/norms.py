"""RMS norms in one kernel. transformers takes eight operations, and keeps an fp32 copy."""

import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from safetune.model.kernels.compiler import FusedKernel


def rms_norms(model: nn.Module, *, offset: int) -> dict[nn.Module, float]:
    """Return each RMS norm that is seen to scale by `offset` + its weight, with its epsilon.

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
        fused = torch.rms_norm(x, weight.shape, offset + weight, eps)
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
    """Norm `x` [..., width] in torch's own kernel, unless its dtype differs from the weight's."""
    weight = norm.weight
    if x.dtype != weight.dtype:
        return own_forward(x)
    return F.rms_norm(x, weight.shape, weight, eps)


def offset_rms_norm(norm: nn.Module, own_forward: Callable, eps: float, x: Tensor) -> Tensor:
    """Norm `x` [..., width] and scale it by 1 + a frozen weight, as Gemma does.

    That sum needs fp32, which torch's kernel does not take beside an input in 16 bits.
    """
    weight = norm.weight
    if x.dtype != weight.dtype or weight.requires_grad or x.dim() < 2:
        return own_forward(x)
    scale = 1 + weight.float()
    heads_come_first = x.dim() == 4 and not x.is_contiguous()  # a query's or key's norm
    if heads_come_first:
        x = x.transpose(1, 2)  # back to its order in memory, which then needs no copy
    normed = _ScaledNorm.apply(x.flatten(0, -2), scale, eps).view(x.shape)
    if heads_come_first:
        return normed.transpose(1, 2)
    return normed


class _ScaledNorm(torch.autograd.Function):
    """Saves its input as it is, and not in fp32."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, scale)
        return norm_forward(x, scale=scale, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        x, scale = ctx.saved_tensors
        return norm_backward(grad.contiguous(), x, scale=scale, eps=ctx.eps), None, None


@FusedKernel
def norm_forward(x: Tensor, *, scale: Tensor, eps: float) -> Tensor:
    """Return the RMS norm of `x` [rows, width] times `scale` [width], computed in fp32."""
    return F.rms_norm(x.float(), scale.shape, scale, eps).to(x.dtype)


@FusedKernel
def norm_backward(grad: Tensor, x: Tensor, *, scale: Tensor, eps: float) -> Tensor:
    """Return the gradient of `x`, given that of `norm_forward`'s result."""
    values = x.float()
    mean_square = values.square().mean(1, keepdim=True) + eps
    grad_normed = grad.to(torch.float32, copy=True).mul_(scale)
    # A norm ignores the length of its input, so the part of the gradient along it drops out.
    along_input = (grad_normed * values).mean(1, keepdim=True) / mean_square
    grad_normed.addcmul_(values, along_input, value=-1)
    return grad_normed.mul_(mean_square.rsqrt()).to(x.dtype)
