"""DPO, IPO, SimPO and ORPO on pairs, and KTO on single answers. `losses.py` has their formulas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from safetune.data.sample import IGNORE, Example, Sample
from safetune.errors import UserError
from safetune.modalities.text import padded
from safetune.objectives import losses
from safetune.objectives.objective import RowObjective, Scorers, Sums, target, with_more
from safetune.objectives.policy import Policy
from safetune.recipe.objective import ObjectiveSection

TIE = 1e-4  # at the first step every reward is 0 but for rounding, which must not count as a preference


def reward_metrics(chosen: torch.Tensor, rejected: torch.Tensor) -> Sums:
    margins = (chosen - rejected).detach()
    found = {"reward_accuracy": (margins > TIE).sum(), "reward_margin": margins.sum()}
    return found | {
        "reward_chosen": chosen.detach().sum(),
        "reward_rejected": rejected.detach().sum(),
    }


def check_rows(batch: Sequence[Sample], settings: ObjectiveSection) -> None:
    """For rows from a user's own loop."""
    is_pair = settings.sequences == 2
    if not all(
        len(row.sequences) == settings.sequences and (is_pair or "label" in row.targets)
        for row in batch
    ):
        form = "Sample([chosen, rejected])" if is_pair else 'Sample([sequence], {"label": number})'
        raise UserError(f"With objective.kind: {settings.kind}, each row is a {form}.")


@dataclass(frozen=True)
class Pairwise(RowObjective):
    settings: ObjectiveSection

    def for_reference(self, batch: Sequence[Sample]) -> list[Sample]:
        return list(batch) if self.settings.has_reference else []

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        check_rows(batch, self.settings)
        # The SFT term is a mean over the tokens of the whole global batch.
        tokens = sum(
            int((self._learnt(pair.sequences[0]).labels != IGNORE).sum()) for pair in batch
        )
        scores = (
            scorers.reference(batch) if self.settings.has_reference else [[0.0, 0.0]] * len(batch)
        )
        return [
            with_more(
                pair, chosen=chosen, rejected=rejected, token_weight=len(batch) / max(tokens, 1)
            )
            for pair, (chosen, rejected) in zip(batch, scores, strict=True)
        ]

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        own, sides = self.settings, [each for pair in samples for each in pair.sequences]
        log_probs = policy.log_probs(
            [side if at % 2 else self._learnt(side) for at, side in enumerate(sides)]
        )
        answers = policy.on_device(padded([side.labels for side in sides], IGNORE) != IGNORE)
        reference = torch.stack(
            [target(policy, samples, side) for side in ("chosen", "rejected")], dim=1
        )
        rewards = own.beta * ((log_probs * answers).sum(1).view(-1, 2) - reference)
        by_token = (rewards / answers.sum(1).view(-1, 2).clamp_min(1)).unbind(1)
        if own.kind == "dpo":
            formula = losses.robust_dpo if own.loss_type == "robust" else losses.dpo
            each = formula(rewards[:, 0], rewards[:, 1], own.label_smoothing)
        elif own.kind == "ipo":
            each = losses.ipo(by_token[0], by_token[1], own.beta)
        elif own.kind == "simpo":
            each = losses.simpo(by_token[0], by_token[1], own.simpo_gamma, own.label_smoothing)
        else:
            each = losses.orpo(by_token[0], by_token[1], own.beta)
        sums = {"loss": each.sum()} | reward_metrics(
            *(rewards.unbind(1) if own.has_reference else by_token)
        )
        if weight := 1.0 if own.kind == "orpo" else own.sft_weight:
            sums["sft_loss"] = -(
                log_probs[::2].sum(1) * target(policy, samples, "token_weight")
            ).sum()
            sums["loss"] = sums["loss"] + weight * sums["sft_loss"]
        return sums

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest, longest])

    def _learnt(self, chosen: Example) -> Example:
        """ORPO's SFT term takes in the prompt."""
        if self.settings.kind != "orpo":
            return chosen
        return replace(chosen, labels=np.append(IGNORE, chosen.input_ids[1:]))


@dataclass(frozen=True)
class Kto(RowObjective):
    settings: ObjectiveSection
    max_length: int

    def for_reference(self, batch: Sequence[Sample]) -> list[Sample]:
        return [*batch, *self._mismatched(batch)]

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        check_rows(batch, self.settings)
        others = self._mismatched(batch)
        divergence = max(
            float(np.mean(scorers.now(others)) - np.mean(scorers.reference(others))), 0.0
        )
        scores = zip(batch, scorers.reference(batch), strict=True)
        return [with_more(row, reference=score, divergence=divergence) for row, [score] in scores]

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        own, desirable = self.settings, target(policy, samples, "label") > 0
        log_probs = policy.log_probs([row.sequences[0] for row in samples]).sum(1)
        rewards = own.beta * (log_probs - target(policy, samples, "reference"))
        each = losses.kto(rewards, desirable, own.beta * target(policy, samples, "divergence"))
        sides, rewards = torch.stack([desirable, ~desirable]), rewards.detach()
        return {
            "loss": (
                each * torch.where(desirable, own.desirable_weight, own.undesirable_weight)
            ).sum(),
            "reward_accuracy": (torch.where(desirable, rewards, -rewards) > TIE).sum(),
            "kl": target(policy, samples, "divergence").sum(),
            "rewards": (sides * rewards).sum(1),
            "rows": sides.sum(1),
        }

    def metrics(self, means: Sums) -> Sums:
        """A batch with one label only has no margin."""
        rewards, rows = means.pop("rewards"), means.pop("rows")
        sides = zip(("reward_chosen", "reward_rejected"), rewards / rows, rows, strict=True)
        means |= {name: reward for name, reward, share in sides if share}
        return means | (
            {"reward_margin": means["reward_chosen"] - means["reward_rejected"]}
            if rows.all()
            else {}
        )

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest], {"label": 1})

    def _mismatched(self, batch: Sequence[Sample]) -> list[Sample]:
        """Each prompt with the answer of the row before it, as TRL estimates the divergence."""

        def joined(asked: Example, answered: Example) -> Sample:
            end, start = (int((each.labels != IGNORE).argmax()) for each in (asked, answered))
            ids = np.append(asked.input_ids[:end], answered.input_ids[start:])[: self.max_length]
            return Sample(
                [
                    Example(
                        ids,
                        np.append(asked.labels[:end], answered.labels[start:])[: self.max_length],
                    )
                ]
            )

        return [
            joined(row.sequences[0], batch[at - 1].sequences[0]) for at, row in enumerate(batch)
        ]
