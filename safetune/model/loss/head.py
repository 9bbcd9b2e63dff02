"""Takes the loss where the model calls its head, so that the full logits never exist.

Whatever a family does before its head is then right by construction. The head is called, and so
gathered, exactly once in a pass, although ranks differ in their number of chunks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safetune.model.context import current_context
from safetune.model.loss.chunked_loss import ChunkedLoss
from safetune.model.loss.large_vocabulary import gathered_whole, piecewise_layer
from safetune.model.loss.logit_kernels import transformed_cross_entropy
from safetune.model.loss.piecewise_loss import piecewise_losses
from safetune.model.loss.transforms import Transform

# (fp32 logits [n, vocabulary], targets [n], **extras [n]) -> losses [n]
TokenLoss = Callable[..., Tensor]


def cross_entropy(logits: Tensor, targets: Tensor, **extras: Tensor) -> Tensor:
    """Return the cross-entropy [n] of logits [n, vocabulary] against targets [n]."""
    return F.cross_entropy(logits, targets, reduction="none")


def cross_entropy_and_entropy(logits: Tensor, targets: Tensor, **extras: Tensor) -> Tensor:
    """Return [n, 2]: the cross-entropy against the targets, and the logits' own entropy."""
    log_probs = logits.log_softmax(1)
    entropies = -(log_probs.exp() * log_probs).sum(1)
    return torch.stack([F.nll_loss(log_probs, targets, reduction="none"), entropies], 1)


@dataclass(frozen=True)
class HeadInput:
    """A head while it is gathered, and what it is about to be given, for n supervised tokens."""

    head: nn.Module
    project: Callable[[Tensor], Tensor]  # its forward: [tokens, width] -> [tokens, vocabulary]
    transform: Transform
    trained: Sequence[nn.Parameter]  # those of the head
    hidden: Tensor  # [sequences × tokens, width]
    positions: Tensor  # [n], the supervised rows of `hidden`
    targets: Tensor  # [n]
    extras: Mapping[str, Tensor]  # each [n, ...]


# Runs in the head's place. Its backward must not need a frozen head's weight.
AtHead = Callable[[HeadInput], Tensor]


@dataclass(frozen=True)
class Supervision:
    """The n supervised tokens of a micro-batch, and the loss to take. Each tensor is [n]."""

    positions: Tensor  # of the outputs that predict them, in the flattened micro-batch
    targets: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # handed to `token_loss`
    token_loss: TokenLoss = cross_entropy
    temperature: float = 1.0  # the logits are divided by it
    columns: int | None = None  # if set, `token_loss` gives [n, columns], and not [n]
    at_head: AtHead | None = None  # takes the place of `token_loss`, and gives the whole result

    def shape_of(self, tokens: int) -> tuple[int, ...]:
        """Return the shape of the losses of so many tokens."""
        if self.columns is None:
            return (tokens,)
        return (tokens, self.columns)

    @property
    def is_cross_entropy(self) -> bool:
        """That loss has kernels of its own, and can take the head a piece at a time."""
        return self.token_loss is cross_entropy


def overridable_head(own_forward: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
    """The head's forward. It runs the forward context's `head` in its place, if there is one."""
    override = current_context().head
    if override is None:
        return own_forward(*args, **kwargs)
    return override(own_forward, args[0])


def loss_at_head(
    model: nn.Module,
    transform: Transform | None,
    inputs: Mapping[str, Tensor],
    supervision: Supervision,
    *,
    summed: bool = True,
) -> Tensor:
    """Run the model on `inputs`, and return the losses of the supervised tokens: their sum, or [n].

    `transform` is what the model does after its head. If that is not known, the model makes its
    full logits.
    """
    ids = inputs["decoder_input_ids"] if "decoder_input_ids" in inputs else inputs["input_ids"]
    tokens = ids.shape[1]
    if transform is None:
        logits = _last_tokens(model(**inputs).logits, tokens)
        if supervision.at_head:  # the logits stand for hidden states, before a head that is none
            given = _head_input(nn.Identity(), torch.clone, Transform(), logits, supervision)
            return supervision.at_head(given)
        logits = logits[supervision.positions].float()
        if supervision.temperature != 1:
            logits = logits / supervision.temperature
        losses = supervision.token_loss(logits, supervision.targets, **supervision.extras)
        return losses.sum() if summed else losses

    head = model.get_output_embeddings()
    vocabulary_size = model.config.get_text_config(decoder=True).vocab_size
    transform = transform.at_temperature(supervision.temperature)
    call = _HeadCall(head, transform, supervision, tokens, vocabulary_size, summed)
    with (
        head.register_forward_pre_hook(call.before_gather, prepend=True),
        head.register_forward_hook(call.after_release),
        replace(current_context(), head=call.forward).active(),
    ):
        model(**inputs)
    return call.loss


def _head_input(
    head: nn.Module,
    project: Callable[[Tensor], Tensor],
    transform: Transform,
    hidden: Tensor,
    supervision: Supervision,
) -> HeadInput:
    trained = [weight for weight in head.parameters() if weight.requires_grad]
    tokens = (supervision.positions, supervision.targets, supervision.extras)
    return HeadInput(head, project, transform, trained, hidden, *tokens)


def _last_tokens(states: Tensor, tokens: int) -> Tensor:
    """Flatten [sequences, tokens, width], without a learnt prompt's tokens, which come first."""
    prompt_length = states.shape[1] - tokens
    if prompt_length:  # even a slice of everything would cost a copy in backward
        states = states[:, prompt_length:]
    return states.flatten(0, 1)


@dataclass
class _HeadCall:
    """One call of the head. `forward` runs inside the hooks that gather it, and ours outside."""

    head: nn.Module
    transform: Transform
    supervision: Supervision
    tokens: int  # in each sequence
    vocabulary_size: int
    summed: bool
    hidden: Tensor = None  # with its graph, while the gathering hooks see a detached one
    loss: Tensor = None

    def __post_init__(self) -> None:
        self.trained = [weight for weight in self.head.parameters() if weight.requires_grad]
        # The backward of a frozen head's summed loss needs no weight. Its gradient goes around the
        # gathering hooks, which would fetch the head again.
        self.bypasses_hooks = self.summed and not self.trained

    def before_gather(self, head: nn.Module, args: tuple) -> tuple:
        if not self.bypasses_hooks:
            return args
        self.hidden = args[0]
        return (args[0].detach(),)

    def forward(self, project: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if not self.bypasses_hooks:
            return self._loss(project, hidden)
        self.loss = self._loss(project, self.hidden)
        self.hidden = None
        return self.loss.detach()

    def after_release(self, head: nn.Module, args: tuple, loss: Tensor) -> Tensor:
        if not self.bypasses_hooks:
            self.loss = loss
        return args[0].new_empty(len(args[0]), 0, 1)  # no logits, for the model to finish with

    def _loss(self, project: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Return the supervised tokens' losses, or their sum, without holding all their logits.

        `project` gives the logits of some rows of `hidden`, which is the head's input.
        """
        supervision = self.supervision
        flat = _last_tokens(hidden, self.tokens)
        if supervision.at_head:
            given = _head_input(self.head, project, self.transform, flat, supervision)
            return supervision.at_head(given)
        if supervision.is_cross_entropy and piecewise_layer(self.head):
            losses = piecewise_losses(
                self.head, self.transform, flat, supervision.positions, supervision.targets
            )
            return losses.sum() if self.summed else losses
        # The graph keeps this function. It must not refer to `self`, which keeps the graph.
        losses_of = partial(_chunk_losses, self.transform, supervision)
        loss = ChunkedLoss(
            project,
            losses_of,
            supervision.positions,
            self.vocabulary_size,
            self.trained,
            supervision.shape_of(len(supervision.positions)),
        )
        with gathered_whole(self.head, flat.device):
            if self.summed:
                return loss.summed(flat)
            return loss.per_token(flat)


def _chunk_losses(
    transform: Transform, supervision: Supervision, head_output: Tensor, chunk: slice
) -> Tensor:
    if supervision.is_cross_entropy:
        return transformed_cross_entropy(transform, head_output, supervision.targets[chunk])
    extras = {name: values[chunk] for name, values in supervision.extras.items()}
    logits = transform(head_output).float()
    losses = supervision.token_loss(logits, supervision.targets[chunk], **extras)
    if losses.shape != supervision.shape_of(len(logits)):
        raise ValueError(
            f"The loss must be one value per token, not of shape {list(losses.shape)}."
        )
    return losses
