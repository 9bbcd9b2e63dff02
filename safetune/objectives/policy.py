"""The model as an objective sees it. Its logits come in chunks, unless the start-up checks rule that out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from safetune.cluster.device import to_device
from safetune.data.sample import IGNORE, Example, end_to_end
from safetune.modalities.text import Inputs, Modality, padded
from safetune.model.attention import in_place_of_a_mask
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

    def summed_loss(self, examples: Sequence[Example], token_loss: TokenLoss = cross_entropy) -> torch.Tensor:
        """A scalar, over all supervised tokens. It is one product with the head cheaper than `log_probs`."""
        built_in = token_loss is cross_entropy
        token_loss = self.cross_entropy if built_in else token_loss
        return loss_at_head(self.model, self.transform, *self.inputs(examples), token_loss, built_in)

    def log_probs(self, examples: Sequence[Example]) -> torch.Tensor:
        """[sequences, tokens] in fp32, differentiable: aligned with the unshifted labels, and 0 where unsupervised."""
        inputs, supervision = self.inputs(examples)
        losses = loss_at_head(self.model, self.transform, inputs, supervision, self.cross_entropy, True, summed=False)
        labels = self._labels(examples)
        places = self.on_device((labels.view(-1) != IGNORE).nonzero()[:, 0])
        return losses.new_zeros(labels.numel()).index_copy(0, places, -losses).view(labels.shape)

    def probe(self) -> None:
        self.transform = probe_head(self.model, self.inputs([self.modality.blank(3)])[0])

    def inputs(self, examples: Sequence[Example]) -> tuple[Inputs, Supervision]:
        """Supervised places are found here on the host, so that no micro-batch waits for the device."""
        self.passes += 1
        examples = [end_to_end(examples)] if self.joined and len(examples) > 1 else examples
        inputs, shift, move = self.modality.collate(examples), self.modality.row_encoder.label_shift, self.on_device
        if self.expert_load:
            self.expert_load.expect([len(example.input_ids) for example in examples])
        labels = self._labels(examples)
        places = (labels.view(-1) != IGNORE).nonzero()[:, 0]
        extras = {name: padded([e.extras[name] for e in examples], 0).view(-1)[places] for name in examples[0].extras}
        extras = {name: to_device(values, self.device) for name, values in extras.items()}
        supervision = Supervision(move(places - shift), move(labels.view(-1)[places]), extras)
        attention = in_place_of_a_mask(self.model.config, inputs, self.device)
        return {"use_cache": False} | {key: move(value) for key, value in inputs.items()} | attention, supervision

    def _labels(self, examples: Sequence[Example]) -> torch.Tensor:
        labels = padded([example.labels for example in examples], IGNORE)
        labels[:, : self.modality.row_encoder.label_shift] = IGNORE
        return labels

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return to_device(tensor.to(self.dtype) if tensor.is_floating_point() else tensor, self.device)
