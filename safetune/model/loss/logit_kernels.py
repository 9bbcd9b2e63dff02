"""The cross-entropy's work on each logit, from the head's output to that output's gradient."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from safetune.model.kernels.compiler import FusedKernel
from safetune.model.loss.transforms import Transform


def transformed_cross_entropy(transform: Transform, head_output: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy [n] of `transform(head_output)` [n, vocabulary] in fp32."""
    return _CrossEntropy.apply(head_output, targets, transform)


class _CrossEntropy(torch.autograd.Function):
    """Saves the head's output as it is, where autograd would save log-probabilities in fp32."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, head_output: Tensor, targets: Tensor, transform: Transform
    ) -> Tensor:
        ctx.transform = transform
        ctx.save_for_backward(head_output, targets)
        return loss_forward(head_output, targets, transform=transform)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        grad_output = loss_backward(grad.contiguous(), *ctx.saved_tensors, transform=ctx.transform)
        return grad_output, None, None


@FusedKernel
def loss_forward(head_output: Tensor, targets: Tensor, *, transform: Transform) -> Tensor:
    """Return the losses [n] of `head_output` [n, vocabulary] against `targets` [n]."""
    return F.cross_entropy(transform(head_output).float(), targets, reduction="none")


@FusedKernel
def loss_backward(
    grad: Tensor, head_output: Tensor, targets: Tensor, *, transform: Transform
) -> Tensor:
    """Return the gradient of `head_output`, given that of `loss_forward`'s result."""
    weights = grad[:, None]
    grad_logits = transform(head_output).float().softmax(1)
    grad_logits = _add_at(grad_logits, targets[:, None], torch.full_like(weights, -1))
    grad_logits = grad_logits.mul_(weights).to(head_output.dtype)
    return transform.backward(grad_logits, head_output)


class PieceTerms(NamedTuple):
    """What one piece of the head gives a chunk's tokens. Each is [n, 1], except the last."""

    target_logit: Tensor  # 0 where the target is in another piece
    others_lse: Tensor  # the log-sum-exp of all other logits so far
    earlier_share: Tensor  # of the earlier pieces in that sum
    # The gradients of the first two for the piece's output, if they are wanted.
    target_slope: Tensor | None = None
    grad_others: Tensor | None = None  # [n, rows of the piece]


@FusedKernel
def piece_terms(
    piece_output: Tensor,
    places: Tensor,
    in_piece: Tensor,
    earlier_lse: Tensor,
    *,
    transform: Transform,
    with_gradients: bool,
) -> PieceTerms:
    """Add `piece_output` [n, rows of the piece] to the other logits' `earlier_lse` [n, 1].

    `places` [n, 1] are the targets' rows in the piece, wherever `in_piece` [n, 1] holds.
    """
    target_output = piece_output.gather(1, places)
    target_logit = transform(target_output).float() * in_piece

    # Take the target's logit out from among the others.
    logits = transform(piece_output).to(torch.float32, copy=True)
    logits = _add_at(logits, places, in_piece.float() * torch.finfo(torch.float32).min)

    top = torch.maximum(logits.amax(1, keepdim=True), earlier_lse)
    earlier_total = (earlier_lse - top).exp_()
    total = logits.sub_(top).exp_().sum(1, keepdim=True).add_(earlier_total)
    others_lse = total.log().add_(top)
    earlier_share = earlier_total / total
    if not with_gradients:
        return PieceTerms(target_logit, others_lse, earlier_share)

    probabilities = logits.div_(total).to(piece_output.dtype)
    del logits
    target_slope = transform.backward(in_piece.to(piece_output.dtype), target_output)
    grad_others = transform.backward(probabilities, piece_output)
    return PieceTerms(target_logit, others_lse, earlier_share, target_slope, grad_others)


def _add_at(values: Tensor, places: Tensor, amounts: Tensor) -> Tensor:
    """Return `values` [n, columns] plus `amounts` at `places`, both [n, 1]. It may change them."""
    if not torch.compiler.is_compiling():
        return values.scatter_add_(1, places, amounts)
    # The compiler cannot fuse a scatter with its neighbours, and would write all values out for it.
    columns = torch.arange(values.shape[1], device=values.device)
    return torch.where(columns == places, values + amounts, values)
