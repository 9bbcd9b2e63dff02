"""The model as an objective sees it. Its logits come in chunks, unless the start-up checks rule that out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from safetune.cluster.device import to_device
from safetune.data.sample import IGNORE, Example, end_to_end
from safetune.modalities.text import Inputs, Modality, padded
from safetune.model.attention.interface import has_lean_attention, without_masks
from safetune.model.attention.split import SequenceGroup
from safetune.model.attention.visible import rows_of
from safetune.model.experts.load import ExpertLoad
from safetune.model.head import Supervision, TokenLoss, Transform, cross_entropy, loss_at_head, probe_head


@dataclass
class Policy:
    model: nn.Module
    modality: Modality
    device: torch.device
    dtype: torch.dtype
    joined: bool = False  # sequences are laid end to end, and not padded
    cross_entropy: TokenLoss = cross_entropy  # or a kernel that computes the same
    transform: Transform | None = None  # what the model does to its logits after its head, once that is probed
    passes: int = 0
    expert_load: ExpertLoad | None = None
    split: SequenceGroup | None = None  # the ranks that share each row

    def summed_loss(self, examples: Sequence[Example], token_loss: TokenLoss = cross_entropy) -> torch.Tensor:
        """A scalar, over all supervised tokens. It is one product with the head cheaper than `log_probs`."""
        loss = self._losses(examples, token_loss, summed=True)[0]
        return self.split.total(loss) if self.split else loss

    def log_probs(self, examples: Sequence[Example]) -> torch.Tensor:
        """[sequences, tokens] in fp32, differentiable: aligned with the unshifted labels, and 0 where unsupervised."""
        losses, here = self._losses(examples, cross_entropy, summed=False)
        labels = self._labels(examples)
        places = self.on_device((labels.view(-1) != IGNORE).nonzero()[:, 0][here])
        found = losses.new_zeros(labels.numel()).index_copy(0, places, -losses).view(labels.shape)
        return self.split.total(found) if self.split else found

    def probe(self) -> None:
        self.transform = probe_head(self.model, self._moved(self.modality.collate([self.modality.blank(3)])))

    def _losses(
        self, examples: Sequence[Example], token_loss: TokenLoss, summed: bool
    ) -> tuple[torch.Tensor, torch.Tensor | slice]:
        """Also gives which of the supervised tokens are this rank's. They are found on the host, so nothing waits."""
        self.passes += 1
        examples = [end_to_end(examples)] if self.split or (self.joined and len(examples) > 1) else examples
        inputs, labels = self.modality.collate(examples), self._labels(examples).view(-1)
        places = (labels != IGNORE).nonzero()[:, 0]
        positions, here = places - self.modality.row_encoder.label_shift, slice(None)
        lengths = torch.tensor([len(example.input_ids) for example in examples])
        if self.split and (short := 2 * self.split.size - len(labels)) > 0:  # each rank needs a token in each chunk
            inputs = {key: F.pad(value, (0, short)) for key, value in inputs.items()}
        rows = rows_of(inputs, self.device, self.split) if has_lean_attention(self.model) else None
        real = torch.arange(inputs["input_ids"].shape[1]) < lengths[:, None] if self.expert_load else None
        if self.split:
            held = torch.from_numpy(np.concatenate(self.split.held(inputs["input_ids"].shape[1])))
            positions = torch.full_like(inputs["input_ids"][0], -1).index_copy_(0, held, torch.arange(len(held)))[
                positions
            ]
            inputs, here = {key: value[:, held] for key, value in inputs.items()}, positions >= 0
            real = None if real is None else real[:, held]
        if self.expert_load:
            self.expert_load.real = self.on_device(real)
        extras = {name: padded([e.extras[name] for e in examples], 0).view(-1) for name in examples[0].extras}
        extras = {name: to_device(values[places[here]], self.device) for name, values in extras.items()}
        supervision = Supervision(self.on_device(positions[here]), self.on_device(labels[places[here]]), extras)
        built_in = token_loss is cross_entropy
        loss = self.cross_entropy if built_in else token_loss
        with without_masks(rows):
            return loss_at_head(
                self.model, self.transform, self._moved(inputs), supervision, loss, built_in, summed
            ), here

    def _moved(self, inputs: Inputs) -> Inputs:
        return {"use_cache": False} | {key: self.on_device(value) for key, value in inputs.items()}

    def _labels(self, examples: Sequence[Example]) -> torch.Tensor:
        labels = padded([example.labels for example in examples], IGNORE)
        labels[:, : self.modality.row_encoder.label_shift] = IGNORE
        return labels

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return to_device(tensor.to(self.dtype) if tensor.is_floating_point() else tensor, self.device)
