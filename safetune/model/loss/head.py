"""Losses at the model's head, a few supervised tokens at a time, so that the full logits never exist."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import FunctionCtx
from transformers import PreTrainedConfig

from safetune.cluster.device import seeded
from safetune.model.loss.large_vocabulary import in_pieces, output_bias, whole
from safetune.model.loss.piecewise_loss import Transform, chunks, piecewise_losses

TokenLoss = Callable[
    ..., torch.Tensor
]  # (fp32 logits [n, vocabulary], targets [n], **extras [n]) -> losses [n]

CHUNK_LOGITS = 2**22
MIN_CHUNK_TOKENS = 128  # each chunk reads the whole head twice


def cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, **extras: torch.Tensor
) -> torch.Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


@dataclass(frozen=True)
class Supervision:
    """Each tensor is [n], for the n supervised tokens of a micro-batch."""

    positions: torch.Tensor  # in the flattened batch, of the outputs that predict them
    targets: torch.Tensor
    extras: Mapping[str, torch.Tensor]


@contextmanager
def _intercept(
    head: nn.Module, forward: Callable, before: Callable, after: Callable
) -> Iterator[None]:
    """Run `forward` in the head's place, inside ZeRO's hooks, and `before` and `after` outside them."""
    own = head.__dict__.get("forward")
    head.forward = forward
    try:
        with (
            head.register_forward_pre_hook(before, prepend=True),
            head.register_forward_hook(after),
        ):
            yield
    finally:
        del head.forward
        if own is not None:
            head.forward = own


def loss_at_head(
    model: nn.Module,
    transform: Transform | None,
    inputs: Mapping[str, torch.Tensor],
    supervision: Supervision,
    token_loss: TokenLoss,
    is_cross_entropy: bool = False,
    summed: bool = True,
) -> torch.Tensor:
    """Run the model's own forward, but take the loss where it calls its head: a sum, or else [n].

    The head is called, and so gathered, once: ranks differ in their number of chunks. With no `transform`
    known for what the model does after its head, the model makes its full logits.
    """
    tokens = next(inputs[key] for key in ("decoder_input_ids", "input_ids") if key in inputs).shape[
        1
    ]
    if transform is None:
        logits = model(**inputs).logits[:, -tokens:].flatten(0, 1)[supervision.positions].float()
        each = token_loss(logits, supervision.targets, **supervision.extras)
        return each.sum() if summed else each
    head, held, results = model.get_output_embeddings(), [], []
    project, function = head.forward, _SummedLoss if summed else _TokenLosses
    trained = [p for p in head.parameters() if p.requires_grad]
    # Backward then needs no weight, so the gradient goes around ZeRO's hooks, which would gather the head again.
    past_hooks = summed and not trained

    def hold(head: nn.Module, args: tuple) -> tuple:
        if not past_hooks:
            return args
        held.append(args[0])
        return (args[0].detach(),)

    def chunked(given: torch.Tensor) -> torch.Tensor:
        def losses_of(rows: torch.Tensor, span: slice) -> torch.Tensor:
            extras = {name: values[span] for name, values in supervision.extras.items()}
            losses = token_loss(
                transform(project(rows)).float(), supervision.targets[span], **extras
            )
            if losses.shape != (len(rows),):
                raise ValueError(
                    f"The loss must be one value per token, not of shape {list(losses.shape)}."
                )
            return losses

        hidden = held.pop() if past_hooks else given
        # Prompt tuning puts its own tokens first.
        flat = hidden[:, hidden.shape[1] - tokens :].flatten(0, 1)
        size = max(
            MIN_CHUNK_TOKENS, CHUNK_LOGITS // model.config.get_text_config(decoder=True).vocab_size
        )
        positions, learning = supervision.positions, torch.is_grad_enabled()
        if is_cross_entropy and in_pieces(head):
            loss = piecewise_losses(head, transform, flat, positions, supervision.targets)
            loss = loss.sum() if summed else loss
        else:
            with whole(head, flat.device):
                loss = function.apply(
                    _Chunked(losses_of, positions, size, learning), flat, *trained
                )
        if not past_hooks:
            return loss
        results.append(loss)
        return loss.detach()

    def take(head: nn.Module, args: tuple, loss: torch.Tensor) -> torch.Tensor:
        results.append(loss)
        return args[0].new_empty(len(args[0]), 0, 1)  # no logits for the model to finish with

    with _intercept(head, chunked, hold, take):
        model(**inputs)
    return results[0]


@dataclass(frozen=True)
class _Chunked:
    losses_of: Callable[[torch.Tensor, slice], torch.Tensor]
    positions: torch.Tensor
    size: int
    learning: bool

    def run(
        self, hidden: torch.Tensor, *trained: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The losses [n] from hidden [sequences × tokens, width], and if `learning` the gradients of their sum."""
        losses = torch.zeros(len(self.positions), device=hidden.device)
        grads = (
            [tensor.new_zeros(tensor.shape) for tensor in (hidden, *trained)]
            if self.learning
            else []
        )
        for span in chunks(len(losses), self.size):
            rows = hidden.detach()[self.positions[span]].requires_grad_(self.learning)
            with torch.set_grad_enabled(self.learning):
                loss = (each := self.losses_of(rows, span)).sum()
            losses[span] = each.detach()
            if self.learning:
                parts = torch.autograd.grad(loss, [rows, *trained], materialize_grads=True)
                grads[0].index_copy_(0, self.positions[span], parts[0])
                for grad, part in zip(grads[1:], parts[1:], strict=True):
                    grad += part
                del parts
        return losses, grads


class _TokenLosses(torch.autograd.Function):
    """Each token's share of the gradient is known only in backward, so the head's product is repeated there."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, chunked: _Chunked, hidden: torch.Tensor, *trained: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden)
        seed = int(torch.randint(2**62, (), device="cpu"))
        ctx.call = chunked, trained, seed
        with seeded(hidden.device, seed):  # for the same dropout both times
            return replace(chunked, learning=False).run(hidden)[0]

    @staticmethod
    def backward(ctx: FunctionCtx, grad_losses: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        chunked, trained, seed = ctx.call
        weighted = replace(
            chunked, losses_of=lambda rows, span: chunked.losses_of(rows, span) * grad_losses[span]
        )
        with seeded(grad_losses.device, seed):
            return None, *weighted.run(*ctx.saved_tensors, *trained)[1]


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that the head's product is never repeated."""

    @staticmethod
    def forward(ctx: FunctionCtx, chunked: _Chunked, *inputs: torch.Tensor) -> torch.Tensor:
        losses, ctx.grads = chunked.run(*inputs)
        return losses.sum()

    @staticmethod
    def backward(ctx: FunctionCtx, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        for piece in (piece for grad in grads for piece in grad.view(-1).split(CHUNK_LOGITS)):
            piece.copy_(
                piece.float() * scale
            )  # a GPU's mul_ would first round the scale to 16 bits
        return None, *grads


def probe_head(model: nn.Module, inputs: Mapping[str, torch.Tensor]) -> Transform | None:
    """Feed the model made-up logits at its head. Returns what it does with them, if that is understood.

    The logits are large, so that a cap shows even in an untrained model.
    """
    config, made = model.config.get_text_config(decoder=True), []

    def made_up(hidden: torch.Tensor) -> torch.Tensor:
        places = torch.arange(hidden.shape[:-1].numel() * config.vocab_size, device=hidden.device)
        made.append((60 * places.view(*hidden.shape[:-1], -1).sin()).to(hidden.dtype))
        return made[-1].clone()

    with _intercept(model.get_output_embeddings(), made_up, lambda *_: None, lambda *_: None):
        output = model(**inputs)
    if len(made) == 1 and made[0].shape == output.logits.shape:
        tolerance = 4 * torch.finfo(made[0].dtype).eps
        bias = output_bias(model)
        for transform in (
            _known_transforms(config) if bias is None else [lambda logits: logits + bias]
        ):
            if torch.allclose(
                transform(made[0]).float(), output.logits.float(), tolerance, tolerance
            ):
                return transform
    return None


def _known_transforms(config: PreTrainedConfig) -> Iterator[Transform]:
    if cap := getattr(config, "final_logit_softcapping", None) or getattr(
        config, "logits_soft_cap", None
    ):
        yield lambda logits: torch.tanh(logits / cap) * cap
    if factor := getattr(config, "logit_scale", None) or getattr(
        config, "lm_head_multiplier", None
    ):
        yield lambda logits: logits * factor
    if divisor := getattr(config, "logits_scaling", None):
        yield lambda logits: logits / divisor
    yield lambda logits: logits
