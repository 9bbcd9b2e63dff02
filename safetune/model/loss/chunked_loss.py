"""Any loss of a token's logits, computed for one chunk of the n supervised tokens at a time.

Each chunk reads the whole head twice, so it should be large. The loss takes several fp32 values for
each logit, so it goes through a chunk in small slices. A slice's gradient takes its logits' place.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from safetune.cluster.device import seeded
from safetune.cluster.rehearsal import equal_rounds
from safetune.model.dropout import draw_seed

SLICE_LOGITS = 2**21
MIN_SLICE_TOKENS = 64  # a GPU's softmax gives each token to one multiprocessor
# Cross-entropy holds three fp32 values for each logit of a slice. A chunk's logits take as much.
LOSS_BYTES_PER_LOGIT = 12
SCALED_AT_ONCE = 2**22  # values of a gradient


def chunks(count: int, size: int) -> Iterable[slice]:
    """Cut `count` tokens into slices of `size`."""
    return equal_rounds(slice(start, start + size) for start in range(0, count, size))


class HeadLoss(Protocol):
    """A loss that takes its own gradient while its logits exist."""

    def compute(self, hidden: Tensor, *, with_gradients: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the losses [n] and, if asked, their sum's gradients, that of `hidden` first."""


def summed_loss(loss: HeadLoss, hidden: Tensor, trained: Sequence[nn.Parameter] = ()) -> Tensor:
    """Return the sum of the n losses, differentiable in `hidden` and the `trained` weights."""
    return _SummedLoss.apply(loss, torch.is_grad_enabled(), hidden, *trained)


@dataclass(frozen=True)
class ChunkedLoss:
    """A loss of the hidden states [sequences × tokens, width], differentiable in them."""

    project: Callable[[Tensor], Tensor]  # the head: [tokens, width] -> [tokens, vocabulary]
    # Maps the head's output for some tokens, and their place among the n, to their losses [tokens].
    losses_of: Callable[[Tensor, slice], Tensor]
    positions: Tensor  # [n], the supervised rows of the hidden states
    vocabulary_size: int
    trained: Sequence[nn.Parameter]  # those of the head
    shape: tuple[int, ...] | None = None  # of all the losses, if a token has more than one

    def summed(self, hidden: Tensor) -> Tensor:
        """Return the sum of the n losses."""
        return summed_loss(self, hidden, self.trained)

    def per_token(self, hidden: Tensor) -> Tensor:
        """Return the losses as [n]. That costs one more product with the head than their sum."""
        return _TokenLosses.apply(self, hidden, *self.trained)

    def compute(self, hidden: Tensor, *, with_gradients: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the losses [n] and, if asked, their sum's gradients for `hidden` and `trained`."""
        losses = torch.zeros(self.shape or len(self.positions), device=hidden.device)
        gradients = []
        if with_gradients:
            gradients = [tensor.new_zeros(tensor.shape) for tensor in (hidden, *self.trained)]
        chunk_tokens = self._slice_tokens * LOSS_BYTES_PER_LOGIT // hidden.itemsize
        # Autograd's own thread for a GPU could still hold one gradient while the next is made.
        with torch.autograd.set_multithreading_enabled(False):
            for chunk in chunks(len(losses), chunk_tokens):
                self._add_chunk(hidden.detach(), chunk, losses, gradients)
        return losses, gradients

    @property
    def _slice_tokens(self) -> int:
        return max(MIN_SLICE_TOKENS, SLICE_LOGITS // self.vocabulary_size)

    def _add_chunk(
        self, hidden: Tensor, chunk: slice, losses: Tensor, gradients: list[Tensor]
    ) -> None:
        """Write a chunk's losses, and add to the `gradients` if there are any."""
        with_gradients = bool(gradients)
        positions = self.positions[chunk]
        rows = hidden[positions].requires_grad_(with_gradients)
        with torch.set_grad_enabled(with_gradients):
            logits = self.project(rows)

        values = logits.detach()
        # A single slice would hold the chunk's logits and all their fp32 copies at once.
        slice_tokens = min(self._slice_tokens, math.ceil(len(values) / 2))
        for part in chunks(len(values), slice_tokens):
            part_values = values[part]
            first = chunk.start + part.start
            place = slice(first, first + len(part_values))
            losses[place] = self._slice_losses(part_values, place, with_gradients)
        if not with_gradients:
            return

        parts = torch.autograd.grad(logits, [rows, *self.trained], values, materialize_grads=True)
        gradients[0].index_copy_(0, positions, parts[0])
        for gradient, addend in zip(gradients[1:], parts[1:], strict=True):
            gradient += addend

    def _slice_losses(self, logits: Tensor, place: slice, with_gradients: bool) -> Tensor:
        """Return a slice's losses. If asked, overwrite its `logits` with their gradient."""
        if not with_gradients:
            return self.losses_of(logits, place)
        leaf = logits.detach().requires_grad_()
        with torch.enable_grad():
            losses = self.losses_of(leaf, place)
            total = losses.sum()
        (gradient,) = torch.autograd.grad(total, leaf, materialize_grads=True)
        logits.copy_(gradient)
        return losses.detach()


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so the head's product is not repeated."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, loss: HeadLoss, with_gradients: bool, hidden: Tensor, *trained: Tensor
    ) -> Tensor:
        losses, ctx.gradients = loss.compute(hidden, with_gradients=with_gradients)
        return losses.sum()

    @staticmethod
    def backward(ctx: FunctionCtx, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        for gradient in gradients:
            for piece in gradient.view(-1).split(SCALED_AT_ONCE):
                # In fp32, since a GPU's `mul_` would first round the scale to 16 bits.
                piece.copy_(piece.float() * scale)
        return None, None, *gradients


class _TokenLosses(torch.autograd.Function):
    """A token's weight is known only in backward, so the head's product is repeated there."""

    @staticmethod
    def forward(ctx: FunctionCtx, loss: ChunkedLoss, hidden: Tensor, *trained: Tensor) -> Tensor:
        ctx.loss = loss
        ctx.seed = draw_seed()  # for the same dropout both times
        ctx.save_for_backward(hidden)
        with seeded(hidden.device, ctx.seed):
            losses, _ = loss.compute(hidden, with_gradients=False)
        return losses

    @staticmethod
    def backward(ctx: FunctionCtx, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        loss: ChunkedLoss = ctx.loss
        (hidden,) = ctx.saved_tensors

        def weighted_losses(logits: Tensor, place: slice) -> Tensor:
            return loss.losses_of(logits, place) * grad_losses[place]

        weighted = replace(loss, losses_of=weighted_losses)
        with seeded(hidden.device, ctx.seed):
            _, gradients = weighted.compute(hidden, with_gradients=True)
        return None, *gradients
