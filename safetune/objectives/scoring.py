"""The objectives of a model with a head: a reward model's, and a classifier's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from safetune.data.sample import Example, Sample
from safetune.objectives import losses
from safetune.objectives.objective import RowObjective, Scorers, Sums, target
from safetune.objectives.policy import Policy
from safetune.objectives.preference import check_rows, reward_metrics
from safetune.recipe.objective import ObjectiveSection


@dataclass(frozen=True)
class _OfScores(RowObjective):
    settings: ObjectiveSection

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        check_rows(batch, self.settings)
        return list(batch)

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest] * self.settings.sequences, {"label": 0})


class Reward(_OfScores):
    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        chosen, rejected = (
            policy.scores([each for pair in samples for each in pair.sequences])
            .view(-1, 2)
            .unbind(1)
        )
        each = losses.bradley_terry(
            chosen, rejected, self.settings.center_rewards_coefficient or 0.0
        )
        return {"loss": each.sum()} | reward_metrics(chosen, rejected)


class Classify(_OfScores):
    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        logits, labels = (
            policy.scores([row.sequences[0] for row in samples]),
            target(policy, samples, "label").long(),
        )
        classes = torch.arange(logits.shape[1], device=logits.device)
        true, predicted = labels[:, None] == classes, logits.argmax(1, keepdim=True) == classes
        loss = F.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=self.settings.label_smoothing
        )
        return {
            "loss": loss,
            "hits": (true & predicted).sum(0),
            "mentions": true.sum(0) + predicted.sum(0),
        }

    def metrics(self, means: Sums) -> Sums:
        """F1 is the mean over the classes that are a row's label or prediction, as in scikit-learn."""
        hits, mentions = means.pop("hits"), means.pop("mentions")
        return means | {
            "accuracy": hits.sum(),
            "macro_f1": (2 * hits / mentions)[mentions > 0].mean(),
        }
