"""Cross-entropy in one pass over the pieces of a frozen head, with a running log-sum-exp.

A token's loss is softplus(log-sum-exp of the other logits − its target's logit). The two are kept apart, with their
gradients, so that nothing cancels in 16 bits where the model is sure of its target.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from torch.autograd.function import FunctionCtx

from safetune.cluster.rehearsal import equal_rounds
from safetune.model.adapters import token_rows
from safetune.model.loss.large_vocabulary import TablePiece, in_pieces, pieces_of

Transform = Callable[[torch.Tensor], torch.Tensor]  # what a model does to its logits after its head
CHUNK_LOGITS = 2**23
MIN_CHUNK_TOKENS = 256


def chunks(count: int, size: int) -> Iterable[slice]:
    return equal_rounds(slice(start, start + size) for start in range(0, count, size))


def piecewise_losses(
    head: nn.Module,
    transform: Transform,
    hidden: torch.Tensor,
    positions: torch.Tensor,
    targets: torch.Tensor,
) -> torch.Tensor:
    """[n], from hidden [sequences × tokens, width]."""
    linear, layer = (
        in_pieces(head),
        next((m for m in head.modules() if isinstance(m, TrainableTokensLayer)), None),
    )
    assert linear is not None
    table, learning = pieces_of(linear, hidden.device), torch.is_grad_enabled()
    if layer is None:
        return _Losses.apply(table, transform, hidden, positions, targets, learning)[0]
    table = (
        replace(piece, rows=token_rows.written_into(piece.rows, piece.first, layer))
        for piece in table
    )
    losses, totals = _Losses.apply(table, transform, hidden, positions, targets, learning)
    # The new tokens' rows get their gradient from a term whose value is zero.
    logits = transform(token_rows.new_logits(layer, hidden.detach())[positions]).float()
    slopes = (logits.detach() - totals).exp() - (
        targets[:, None] == token_rows.new_ids(layer, hidden.device)
    ).float()
    return losses + ((logits - logits.detach()) * slopes).sum(1)


class _Losses(torch.autograd.Function):
    """Also gives each token's log-sum-exp. Backward needs no weight: it scales one stored row a token."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        table: Iterable[TablePiece],
        transform: Transform,
        hidden: torch.Tensor,
        positions: torch.Tensor,
        targets: torch.Tensor,
        learning: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        count, width = len(targets), hidden.shape[1] if learning else 0
        others = hidden.new_full((count, 1), -torch.inf, dtype=torch.float32)
        own = torch.zeros_like(others)
        of_others, of_own = others.new_zeros(count, width), hidden.new_zeros(count, width)
        for piece in table:
            rows, places = piece.rows, piece.places(targets[:, None])
            here = places + piece.first == targets[:, None]
            for span in chunks(count, max(MIN_CHUNK_TOKENS, CHUNK_LOGITS // len(rows))):
                raw = F.linear(hidden[positions[span]], rows, piece.bias).requires_grad_(learning)
                with torch.enable_grad():
                    transformed = transform(raw)
                logits, at, hit = (
                    transformed.detach().to(torch.float32, copy=True),
                    places[span],
                    here[span],
                )
                picked = logits.gather(1, at)
                own[span] += picked * hit
                logits.scatter_(1, at, picked.masked_fill_(hit, torch.finfo(torch.float32).min))
                top = torch.maximum(logits.amax(1, keepdim=True), others[span])
                before = (others[span] - top).exp_()
                total = logits.sub_(top).exp_().sum(1, keepdim=True).add_(before)
                others[span] = total.log().add_(top)
                if learning:
                    # The target's place carries a one through the transform, which gives the slope there.
                    shares = logits.div_(total).scatter_add_(1, at, hit.float()).to(raw.dtype)
                    (shares,) = torch.autograd.grad(transformed, raw, shares)
                    slope = shares.gather(1, at) * hit
                    of_own[span].addcmul_(slope, rows[at[:, 0]])
                    of_others[span].mul_(before / total).add_(
                        shares.scatter_add_(1, at, -slope) @ rows
                    )
                    del shares
                del raw, transformed, logits
            del piece, rows
        if learning:
            ctx.grads = of_own.copy_(of_others.sub_(of_own).mul_(torch.sigmoid(others - own)))
            ctx.positions, ctx.shape = positions, hidden.shape
        ctx.mark_non_differentiable(totals := torch.logaddexp(others, own))
        return F.softplus(others - own)[:, 0], totals

    @staticmethod
    def backward(
        ctx: FunctionCtx, grad_losses: torch.Tensor, _: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        grad = grads.new_zeros(ctx.shape).index_copy_(
            0, ctx.positions, grads.mul_(grad_losses[:, None])
        )
        return None, None, grad, None, None, None
