"""The objectives of a model that scores whole rows: a reward model, and a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from safetune.data.sample import Example, Sample
from safetune.objectives import losses
from safetune.objectives.objective import RowObjective, Scorers, Sums, all_sequences, target_values
from safetune.objectives.policy import Policy
from safetune.objectives.preference import check_rows, reward_metrics
from safetune.recipe.objective import ObjectiveSection


@dataclass(frozen=True)
class _ScoringObjective(RowObjective):
    settings: ObjectiveSection

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        check_rows(batch, self.settings)
        return list(batch)

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest] * self.settings.sequences, {"label": 0})


class Reward(_ScoringObjective):
    """Teaches a model to score the chosen text of each pair above the rejected one."""

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        scores = policy.scores(all_sequences(samples))  # [2 × pairs, 1]
        chosen, rejected = scores.view(-1, 2).unbind(1)
        centering = self.settings.center_rewards_coefficient or 0.0
        pair_losses = losses.bradley_terry(chosen, rejected, centering)
        return {"loss": pair_losses.sum()} | reward_metrics(chosen, rejected)


class Classify(_ScoringObjective):
    """Cross-entropy over classes, with accuracy and macro F1 as metrics."""

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        logits = policy.scores([row.sequences[0] for row in samples])  # [rows, classes]
        labels = target_values(policy, samples, "label").long()
        classes = torch.arange(logits.shape[1], device=logits.device)
        is_label = labels[:, None] == classes
        is_predicted = logits.argmax(1, keepdim=True) == classes
        smoothing = self.settings.label_smoothing
        return {
            "loss": F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing),
            "hits": (is_label & is_predicted).sum(0),
            "mentions": is_label.sum(0) + is_predicted.sum(0),
        }

    def metrics(self, means: Sums) -> Sums:
        """F1 is averaged over the classes that occur as a label or prediction, as in sklearn."""
        hits = means.pop("hits")
        mentions = means.pop("mentions")
        f1_by_class = 2 * hits / mentions
        return means | {"accuracy": hits.sum(), "macro_f1": f1_by_class[mentions > 0].mean()}
