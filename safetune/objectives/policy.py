"""The model as an objective sees it. Its logits come in chunks, unless the start-up checks rule that out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from safetune.cluster.device import seeded, to_device
from safetune.compat.transformers import packs_not_looked_for
from safetune.data.sample import IGNORE, Example, end_to_end
from safetune.errors import UserError
from safetune.modalities.scores import Scores
from safetune.modalities.text import Inputs, Modality, padded
from safetune.model.attention.interface import has_lean_attention, without_masks
from safetune.model.attention.metadata import AttentionMetadata, rows_of
from safetune.model.attention.split import SequenceGroup
from safetune.model.experts.load import ExpertLoad
from safetune.model.loss.head import (
    Supervision,
    TokenLoss,
    Transform,
    cross_entropy,
    loss_at_head,
    probe_head,
)
from safetune.model.skeleton import head_of


@dataclass
class Sides:
    """A micro-batch that goes through the model in several passes: the first sequence of each sample, then the second.

    In each pass the loss is taken whole, with the other sides' results as constants. The gradients add up to its own.
    """

    count: int
    seed: int  # so that a side has the same dropout each time
    current: int = 0
    results: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Fed:
    """A micro-batch as this rank's model takes it."""

    inputs: Inputs
    rows: AttentionMetadata | None
    positions: (
        torch.Tensor
    )  # in the flattened inputs, of the outputs that are wanted and are this rank's
    here: (
        torch.Tensor | slice
    )  # which of the wanted ones those are. It is on the host, so nothing waits

    def attending(self) -> AbstractContextManager:
        """Around the forward pass. transformers would wait for the device to learn whether the rows are packed."""
        if self.rows is None and "position_ids" not in self.inputs:
            return packs_not_looked_for()
        return without_masks(self.rows)


@dataclass
class Policy:
    model: nn.Module
    modality: Modality
    device: torch.device
    dtype: torch.dtype
    joined: bool = False  # sequences are laid end to end, and not padded
    cross_entropy: TokenLoss = cross_entropy  # or a kernel that computes the same
    transform: Transform | None = (
        None  # what the model does to its logits after its head, once that is probed
    )
    passes: int = 0
    expert_load: ExpertLoad | None = None
    split: SequenceGroup | None = None  # the ranks that share each row
    sides: Sides | None = None

    def summed_loss(
        self, examples: Sequence[Example], token_loss: TokenLoss = cross_entropy
    ) -> torch.Tensor:
        """A scalar, over all supervised tokens. It is one product with the head cheaper than `log_probs`."""
        return self._pass(lambda own: self._losses(own, token_loss, summed=True)[0], examples)

    def log_probs(self, examples: Sequence[Example]) -> torch.Tensor:
        """[sequences, tokens] in fp32, differentiable: aligned with the unshifted labels, and 0 where unsupervised."""
        return self._pass(
            self._log_probs, examples, max(len(example.labels) for example in examples)
        )

    def scores(self, examples: Sequence[Example]) -> torch.Tensor:
        """[sequences, outputs] in fp32, differentiable: a reward model's one, or a classifier's logits."""
        if not isinstance(self.modality, Scores):
            raise UserError(
                "This model has no head that gives scores. Set objective.kind to reward or classify."
            )
        return self._pass(partial(self._scores, self.modality), examples)

    def probe(self) -> None:
        self.transform = probe_head(
            self.model, self._as_given(self.modality.collate([self.modality.blank(3)]))
        )

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return to_device(
            tensor.to(self.dtype) if tensor.is_floating_point() else tensor, self.device
        )

    def moved(self, inputs: Inputs) -> Inputs:
        return {
            key: self.on_device(value) if torch.is_tensor(value) else value
            for key, value in inputs.items()
        }

    def values(self, numbers: Sequence[float]) -> torch.Tensor:
        """In fp32 on the device, with no wait for it."""
        return to_device(torch.tensor(numbers, dtype=torch.float32), self.device)

    def _pass(
        self, compute: Callable, examples: Sequence[Example], width: int | None = None
    ) -> torch.Tensor:
        self.passes += 1
        total = self.split.total if self.split else lambda part: part
        if (sides := self.sides) is None:
            return total(compute(examples))
        if len(examples) < sides.count:
            raise UserError("An objective gives the model every sequence of its samples.")
        with seeded(self.device, sides.seed + sides.current):
            own = total(compute(examples[sides.current :: sides.count]))
        sides.results[sides.current] = own.detach()
        parts = sides.results | {sides.current: own}
        if not own.dim():
            return torch.stack(list(parts.values())).sum()
        whole = own.new_zeros(len(examples), width or own.shape[1])
        for side, part in parts.items():
            whole[side :: sides.count, : part.shape[1]] = part
        return whole

    def _log_probs(self, examples: Sequence[Example]) -> torch.Tensor:
        losses, here = self._losses(examples, cross_entropy, summed=False)
        labels = self._labels(examples)
        places = self.on_device((labels.view(-1) != IGNORE).nonzero()[:, 0][here])
        return losses.new_zeros(labels.numel()).index_copy(0, places, -losses).view(labels.shape)

    def _losses(
        self, examples: Sequence[Example], token_loss: TokenLoss, summed: bool
    ) -> tuple[torch.Tensor, torch.Tensor | slice]:
        """Also gives which of the supervised tokens are this rank's."""
        if not self.modality.generates:
            raise UserError(
                "A reward model or classifier predicts no tokens. Its objectives call policy.scores."
            )
        examples = [end_to_end(examples)] if self._joins(examples) else examples
        labels = self._labels(examples).view(-1)
        places = (labels != IGNORE).nonzero()[:, 0]
        fed = self._feed(examples, places - self.modality.row_encoder.label_shift)
        extras = {
            name: padded([e.extras[name] for e in examples], 0).view(-1)
            for name in examples[0].extras
        }
        extras = {
            name: to_device(values[places[fed.here]], self.device)
            for name, values in extras.items()
        }
        supervision = Supervision(fed.positions, self.on_device(labels[places[fed.here]]), extras)
        built_in = token_loss is cross_entropy
        loss = self.cross_entropy if built_in else token_loss
        with fed.attending():
            return loss_at_head(
                self.model, self.transform, fed.inputs, supervision, loss, built_in, summed
            ), fed.here

    def _scores(self, modality: Scores, examples: Sequence[Example]) -> torch.Tensor:
        lengths, joins = [len(example.input_ids) for example in examples], self._joins(examples)
        starts = np.cumsum([0, *lengths[:-1]]) if joins else max(lengths) * np.arange(len(examples))
        wanted = torch.from_numpy(starts + list(map(modality.scored_token, examples)))
        fed, by_token = self._feed([end_to_end(examples)] if joins else examples, wanted), []
        if not modality.causal:
            return self.model(**fed.inputs).logits.float()
        # A decoder's head scores every token, of which the model would pick one for each whole sequence.
        with (
            fed.attending(),
            head_of(self.model).register_forward_hook(lambda *call: by_token.append(call[2])),
        ):
            self.model(**fed.inputs)
        own = by_token[0].flatten(0, 1)[fed.positions].float()
        places = self.on_device(torch.arange(len(examples))[fed.here])
        return own.new_zeros(len(examples), own.shape[1]).index_copy(0, places, own)

    def _joins(self, examples: Sequence[Example]) -> bool:
        return bool(self.split) or (self.joined and len(examples) > 1)

    def _feed(self, examples: Sequence[Example], positions: torch.Tensor) -> _Fed:
        inputs, here = self.modality.collate(examples), slice(None)
        lengths = torch.tensor([len(example.input_ids) for example in examples])
        if (
            self.split and (short := 2 * self.split.size - int(lengths[0])) > 0
        ):  # each rank needs a token in each chunk
            inputs = {key: F.pad(value, (0, short)) for key, value in inputs.items()}
        rows = rows_of(inputs, self.device, self.split) if has_lean_attention(self.model) else None
        real = (
            torch.arange(inputs["input_ids"].shape[1]) < lengths[:, None]
            if self.expert_load
            else None
        )
        if self.split:
            held = torch.from_numpy(np.concatenate(self.split.held(inputs["input_ids"].shape[1])))
            own_places = torch.full_like(inputs["input_ids"][0], -1).index_copy_(
                0, held, torch.arange(len(held))
            )
            positions = own_places[positions]
            inputs, here = {key: value[:, held] for key, value in inputs.items()}, positions >= 0
            real = None if real is None else real[:, held]
        if self.expert_load:
            self.expert_load.real = self.on_device(real)
        return _Fed(self._as_given(inputs), rows, self.on_device(positions[here]), here)

    def _as_given(self, inputs: Inputs) -> Inputs:
        cache: Inputs = {"use_cache": False} if self.modality.causal else {}
        return cache | self.moved(inputs)

    def _labels(self, examples: Sequence[Example]) -> torch.Tensor:
        labels = padded([example.labels for example in examples], IGNORE)
        labels[:, : self.modality.row_encoder.label_shift] = IGNORE
        return labels
