"""Supervised fine-tuning: the mean of a loss over the supervised tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from safetune.data.sample import Example, Sample
from safetune.model.loss.head import TokenLoss, cross_entropy
from safetune.objectives.policy import Policy


@dataclass(frozen=True)
class Sft:
    token_loss: TokenLoss = cross_entropy

    def weight(self, sample: Sample) -> float:
        return sample.supervised_tokens

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        return {
            "loss": policy.summed_loss(
                [each for sample in samples for each in sample.sequences], self.token_loss
            )
        }

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest])
