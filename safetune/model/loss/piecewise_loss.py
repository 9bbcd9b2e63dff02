"""Cross-entropy in one pass over the pieces of a frozen head, with a running log-sum-exp.

A token's loss is softplus(log-sum-exp of the other logits − its target's logit). The two terms are
kept apart, and so are their gradients, so that nothing cancels in 16 bits where the model is sure
of its target.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from safetune.model.adapters import token_rows
from safetune.model.loss.chunked_loss import chunks
from safetune.model.loss.large_vocabulary import TablePiece, pieces_of, piecewise_layer
from safetune.model.loss.logit_kernels import piece_terms
from safetune.model.loss.transforms import Transform

CHUNK_LOGITS = 2**23
MIN_CHUNK_TOKENS = 256


def piecewise_losses(
    head: nn.Module, transform: Transform, hidden: Tensor, positions: Tensor, targets: Tensor
) -> Tensor:
    """Return the cross-entropy [n] of `targets` [n], from a head that is fetched in pieces.

    `positions` [n] are the rows of `hidden` [sequences × tokens, width] that predict them.
    """
    pieces = pieces_of(piecewise_layer(head), hidden.device)
    new_tokens = _new_tokens_layer(head)
    if new_tokens is not None:
        pieces = (
            replace(piece, rows=token_rows.written_into(piece.rows, piece.first, new_tokens))
            for piece in pieces
        )
    with_gradients = torch.is_grad_enabled()
    losses, lse = _Losses.apply(pieces, transform, hidden, positions, targets, with_gradients)
    if new_tokens is None:
        return losses

    # The rows of new tokens are trained. They get their gradient from a term whose value is zero.
    logits = transform(token_rows.new_logits(new_tokens, hidden.detach())[positions]).float()
    is_target = targets[:, None] == token_rows.new_ids(new_tokens, hidden.device)
    grad_logits = (logits.detach() - lse).exp() - is_target.float()
    return losses + ((logits - logits.detach()) * grad_logits).sum(1)


def _new_tokens_layer(head: nn.Module) -> TrainableTokensLayer | None:
    for module in head.modules():
        if isinstance(module, TrainableTokensLayer):
            return module
    return None


class _RunningSums:
    """The two terms of each token's loss over the pieces so far, and their gradients."""

    def __init__(
        self, transform: Transform, hidden: Tensor, positions: Tensor, with_gradients: bool
    ) -> None:
        self.transform = transform
        self.hidden = hidden
        self.positions = positions
        self.with_gradients = with_gradients
        count = len(positions)
        self.others_lse = hidden.new_full((count, 1), -torch.inf, dtype=torch.float32)
        self.target_logit = torch.zeros_like(self.others_lse)
        # The gradient of each term for the token's hidden state.
        width = hidden.shape[1] if with_gradients else 0
        self.grad_others = self.others_lse.new_zeros(count, width)
        self.grad_target = hidden.new_zeros(count, width)

    def add_piece(self, piece: TablePiece, targets: Tensor) -> None:
        places = piece.places(targets[:, None])
        in_piece = places + piece.first == targets[:, None]
        for chunk in chunks(len(targets), max(MIN_CHUNK_TOKENS, CHUNK_LOGITS // len(piece.rows))):
            self._add_chunk(piece, chunk, places[chunk], in_piece[chunk])

    def _add_chunk(self, piece: TablePiece, chunk: slice, places: Tensor, in_piece: Tensor) -> None:
        """`places` [chunk, 1] are the targets' rows in the piece, wherever `in_piece` holds."""
        terms = piece_terms(
            F.linear(self.hidden[self.positions[chunk]], piece.rows, piece.bias),
            places,
            in_piece,
            self.others_lse[chunk],
            transform=self.transform,
            with_gradients=self.with_gradients,
        )
        self.target_logit[chunk] += terms.target_logit
        self.others_lse[chunk] = terms.others_lse
        if not self.with_gradients:
            return
        self.grad_target[chunk].addcmul_(terms.target_slope, piece.rows[places[:, 0]])
        self.grad_others[chunk].mul_(terms.earlier_share).add_(terms.grad_others @ piece.rows)

    def loss_gradients(self) -> Tensor:
        """Return each loss's gradient for its token's hidden state, [n, width]. Call it last."""
        softplus_slope = torch.sigmoid(self.others_lse - self.target_logit)
        return self.grad_target.copy_(self.grad_others.sub_(self.grad_target).mul_(softplus_slope))


class _Losses(torch.autograd.Function):
    """Gives each token's loss [n] and log-sum-exp [n, 1].

    Backward needs no weight: it only scales the one row that forward has stored for each token.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        pieces: Iterable[TablePiece],
        transform: Transform,
        hidden: Tensor,
        positions: Tensor,
        targets: Tensor,
        with_gradients: bool,
    ) -> tuple[Tensor, Tensor]:
        sums = _RunningSums(transform, hidden, positions, with_gradients)
        for piece in pieces:
            sums.add_piece(piece, targets)
            del piece  # before the one after next is fetched
        if with_gradients:
            ctx.gradients = sums.loss_gradients()
            ctx.positions = positions
            ctx.hidden_shape = hidden.shape
        lse = torch.logaddexp(sums.others_lse, sums.target_logit)
        ctx.mark_non_differentiable(lse)
        return F.softplus(sums.others_lse - sums.target_logit)[:, 0], lse

    @staticmethod
    def backward(ctx: FunctionCtx, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients.mul_(grad_losses[:, None])
        ctx.gradients = None
        grad_hidden = gradients.new_zeros(ctx.hidden_shape).index_copy_(0, ctx.positions, gradients)
        return None, None, grad_hidden, None, None, None
