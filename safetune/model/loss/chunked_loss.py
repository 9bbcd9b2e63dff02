"""Any loss of a token's logits, computed for one chunk of the n supervised tokens at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from safetune.cluster.device import seeded
from safetune.cluster.rehearsal import equal_rounds
from safetune.model.dropout import draw_seed

CHUNK_LOGITS = 2**22
MIN_CHUNK_TOKENS = 128  # each chunk reads the whole head twice


def chunks(count: int, size: int) -> Iterable[slice]:
    """Cut `count` tokens into slices of `size`."""
    return equal_rounds(slice(start, start + size) for start in range(0, count, size))


@dataclass(frozen=True)
class ChunkedLoss:
    """A loss of the hidden states [sequences × tokens, width], differentiable in them."""

    # Maps a chunk's hidden states [chunk, width], and its place among the n, to its losses [chunk].
    losses_of: Callable[[Tensor, slice], Tensor]
    positions: Tensor  # [n], the supervised rows of the hidden states
    vocabulary_size: int
    trained: Sequence[nn.Parameter]  # those of the head

    def summed(self, hidden: Tensor) -> Tensor:
        """Return the sum of the n losses."""
        return _SummedLoss.apply(self, torch.is_grad_enabled(), hidden, *self.trained)

    def per_token(self, hidden: Tensor) -> Tensor:
        """Return the losses as [n]. That costs one more product with the head than their sum."""
        return _TokenLosses.apply(self, hidden, *self.trained)

    def compute(self, hidden: Tensor, *, with_gradients: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the losses [n] and, if asked, their sum's gradients for `hidden` and `trained`."""
        losses = torch.zeros(len(self.positions), device=hidden.device)
        gradients = []
        if with_gradients:
            gradients = [tensor.new_zeros(tensor.shape) for tensor in (hidden, *self.trained)]
        chunk_tokens = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS // self.vocabulary_size)
        for chunk in chunks(len(losses), chunk_tokens):
            rows = hidden.detach()[self.positions[chunk]].requires_grad_(with_gradients)
            with torch.set_grad_enabled(with_gradients):
                chunk_losses = self.losses_of(rows, chunk)
                total = chunk_losses.sum()
            losses[chunk] = chunk_losses.detach()
            if with_gradients:
                parts = torch.autograd.grad(total, [rows, *self.trained], materialize_grads=True)
                gradients[0].index_copy_(0, self.positions[chunk], parts[0])
                for gradient, part in zip(gradients[1:], parts[1:], strict=True):
                    gradient += part
                del parts
        return losses, gradients


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so the head's product is not repeated."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, loss: ChunkedLoss, with_gradients: bool, hidden: Tensor, *trained: Tensor
    ) -> Tensor:
        losses, ctx.gradients = loss.compute(hidden, with_gradients=with_gradients)
        return losses.sum()

    @staticmethod
    def backward(ctx: FunctionCtx, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        for gradient in gradients:
            for piece in gradient.view(-1).split(CHUNK_LOGITS):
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

        def weighted_losses(rows: Tensor, chunk: slice) -> Tensor:
            return loss.losses_of(rows, chunk) * grad_losses[chunk]

        weighted = replace(loss, losses_of=weighted_losses)
        with seeded(hidden.device, ctx.seed):
            _, gradients = weighted.compute(hidden, with_gradients=True)
        return None, *gradients
