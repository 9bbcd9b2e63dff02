"""Supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass

from safetune.data.sample import Example, Sample
from safetune.model.loss.head import TokenLoss, cross_entropy
from safetune.objectives.objective import Sums, all_sequences
from safetune.objectives.policy import Policy


@dataclass(frozen=True)
class Sft:
    """The mean of `token_loss` over all the supervised tokens of a global batch."""

    token_loss: TokenLoss = cross_entropy

    def weight(self, sample: Sample) -> float:
        return sample.supervised_tokens

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        return {"loss": policy.summed_loss(all_sequences(samples), self.token_loss)}

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest])
