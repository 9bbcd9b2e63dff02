"""DPO, IPO, SimPO and ORPO on pairs, and KTO on single answers. `losses.py` has their formulas."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from safetune.data.sample import IGNORE, Example, Sample
from safetune.errors import UserError
from safetune.modalities.text import padded
from safetune.objectives import losses
from safetune.objectives.objective import (
    RowObjective,
    Scorers,
    Sums,
    add_targets,
    all_sequences,
    target_values,
)
from safetune.objectives.policy import Policy
from safetune.recipe.objective import ObjectiveSection

# At the first step every reward is 0 but for rounding, which must not count as a preference.
TIE = 1e-4


def reward_metrics(chosen: Tensor, rejected: Tensor) -> Sums:
    """Return the metrics of pairs, summed over their rewards [pairs]."""
    margins = (chosen - rejected).detach()
    return {
        "reward_accuracy": (margins > TIE).sum(),
        "reward_margin": margins.sum(),
        "reward_chosen": chosen.detach().sum(),
        "reward_rejected": rejected.detach().sum(),
    }


def check_rows(batch: Sequence[Sample], settings: ObjectiveSection) -> None:
    """Refuse samples of the wrong form, which a user's own loop may give."""
    if settings.sequences == 2:
        form = "Sample([chosen, rejected])"
        fits = all(len(row.sequences) == 2 for row in batch)
    else:
        form = 'Sample([sequence], {"label": number})'
        fits = all(len(row.sequences) == 1 and "label" in row.targets for row in batch)
    if not fits:
        raise UserError(f"With objective.kind: {settings.kind}, each row is a {form}.")


@dataclass(frozen=True)
class PairRewards:
    """Each tensor is [pairs]. A reward is β × (log-probability − the reference's, if any)."""

    chosen: Tensor
    rejected: Tensor
    chosen_per_token: Tensor
    rejected_per_token: Tensor


@dataclass(frozen=True)
class Pairwise(RowObjective, ABC):
    """A base for objectives on a chosen and a rejected answer. A subclass gives `pair_losses`."""

    settings: ObjectiveSection

    @abstractmethod
    def pair_losses(self, rewards: PairRewards) -> Tensor:
        """Return the loss of each pair, as [pairs]."""

    @property
    def sft_weight(self) -> float:
        """How many times the chosen answers' mean token loss is added."""
        return self.settings.sft_weight

    def sft_example(self, chosen: Example) -> Example:
        """Return the chosen sequence with the labels that the SFT term supervises."""
        return chosen

    def for_reference(self, batch: Sequence[Sample]) -> list[Sample]:
        if not self.settings.has_reference:
            return []
        return list(batch)

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        check_rows(batch, self.settings)
        # The SFT term is a mean over the global batch's tokens, but the step divides by its pairs.
        sft_examples = [self.sft_example(pair.sequences[0]) for pair in batch]
        sft_tokens = sum(int((example.labels != IGNORE).sum()) for example in sft_examples)
        token_weight = len(batch) / max(sft_tokens, 1)
        if self.settings.has_reference:
            reference_scores = scorers.reference(batch)
        else:
            reference_scores = [[0.0, 0.0]] * len(batch)
        return [
            add_targets(pair, chosen=chosen, rejected=rejected, token_weight=token_weight)
            for pair, (chosen, rejected) in zip(batch, reference_scores, strict=True)
        ]

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        sequences = []
        for pair in samples:
            sequences += [self.sft_example(pair.sequences[0]), pair.sequences[1]]
        log_probs = policy.log_probs(sequences)  # [2 × pairs, tokens]
        rewards = self._rewards(policy, samples, log_probs)

        sums = {"loss": self.pair_losses(rewards).sum()}
        if self.settings.has_reference:
            sums |= reward_metrics(rewards.chosen, rewards.rejected)
        else:
            sums |= reward_metrics(rewards.chosen_per_token, rewards.rejected_per_token)
        if self.sft_weight:
            token_weights = target_values(policy, samples, "token_weight")
            sums["sft_loss"] = -(log_probs[::2].sum(1) * token_weights).sum()
            sums["loss"] = sums["loss"] + self.sft_weight * sums["sft_loss"]
        return sums

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest, longest])

    def _rewards(self, policy: Policy, pairs: Sequence[Sample], log_probs: Tensor) -> PairRewards:
        labels = padded([sequence.labels for sequence in all_sequences(pairs)], IGNORE)
        in_answer = policy.on_device(labels != IGNORE)
        reference_by_side = [target_values(policy, pairs, side) for side in ("chosen", "rejected")]
        reference = torch.stack(reference_by_side, dim=1)
        answer_log_probs = (log_probs * in_answer).sum(1).view(-1, 2)
        answer_lengths = in_answer.sum(1).view(-1, 2).clamp_min(1)
        rewards = self.settings.beta * (answer_log_probs - reference)
        per_token = rewards / answer_lengths
        return PairRewards(*rewards.unbind(1), *per_token.unbind(1))


class Dpo(Pairwise):
    """Direct preference optimization, with conservative or robust label smoothing."""

    def pair_losses(self, rewards: PairRewards) -> Tensor:
        smoothing = self.settings.label_smoothing
        if self.settings.loss_type == "robust":
            return losses.robust_dpo(rewards.chosen, rewards.rejected, smoothing)
        return losses.dpo(rewards.chosen, rewards.rejected, smoothing)


class Ipo(Pairwise):
    """Identity preference optimization, which aims for a fixed margin per token."""

    def pair_losses(self, rewards: PairRewards) -> Tensor:
        return losses.ipo(rewards.chosen_per_token, rewards.rejected_per_token, self.settings.beta)


class Simpo(Pairwise):
    """Compares the answers' mean log-probability per token, and needs no reference."""

    def pair_losses(self, rewards: PairRewards) -> Tensor:
        return losses.simpo(
            rewards.chosen_per_token,
            rewards.rejected_per_token,
            gamma=self.settings.simpo_gamma,
            smoothing=self.settings.label_smoothing,
        )


@dataclass(frozen=True)
class Orpo(Pairwise):
    """SFT on the chosen sequence, plus a term for the odds of the two answers."""

    media_token_id: int | None = None  # the token that stands for a patch of an image

    @property
    def sft_weight(self) -> float:
        return 1.0

    def sft_example(self, chosen: Example) -> Example:
        """ORPO's SFT term supervises the prompt too, but not its images, which no model writes."""
        labels = np.append(IGNORE, chosen.input_ids[1:])
        if chosen.media:
            labels[chosen.input_ids == self.media_token_id] = IGNORE
        return replace(chosen, labels=labels)

    def pair_losses(self, rewards: PairRewards) -> Tensor:
        return losses.orpo(rewards.chosen_per_token, rewards.rejected_per_token, self.settings.beta)


@dataclass(frozen=True)
class Kto(RowObjective):
    """Learns from single answers that are labelled desirable or undesirable."""

    settings: ObjectiveSection
    max_length: int  # of the rows that are made to estimate the divergence

    def for_reference(self, batch: Sequence[Sample]) -> list[Sample]:
        return [*batch, *self._mismatched(batch)]

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        check_rows(batch, self.settings)
        mismatched = self._mismatched(batch)
        estimate = np.mean(scorers.now(mismatched)) - np.mean(scorers.reference(mismatched))
        divergence = max(float(estimate), 0.0)
        return [
            add_targets(row, reference=score, divergence=divergence)
            for row, [score] in zip(batch, scorers.reference(batch), strict=True)
        ]

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        settings = self.settings
        desirable = target_values(policy, samples, "label") > 0
        log_probs = policy.log_probs([row.sequences[0] for row in samples]).sum(1)
        rewards = settings.beta * (log_probs - target_values(policy, samples, "reference"))
        divergence = target_values(policy, samples, "divergence")
        row_losses = losses.kto(rewards, desirable, settings.beta * divergence)
        row_weights = torch.where(desirable, settings.desirable_weight, settings.undesirable_weight)

        rewards = rewards.detach()
        has_label = torch.stack([desirable, ~desirable])  # [2, rows]
        return {
            "loss": (row_losses * row_weights).sum(),
            "reward_accuracy": (torch.where(desirable, rewards, -rewards) > TIE).sum(),
            "kl": divergence.sum(),
            "rewards": (has_label * rewards).sum(1),
            "rows": has_label.sum(1),
        }

    def metrics(self, means: Sums) -> Sums:
        """Average the rewards of each label. A batch with only one label has no margin."""
        rewards = means.pop("rewards")
        shares = means.pop("rows")
        for side, name in enumerate(["reward_chosen", "reward_rejected"]):
            if shares[side]:
                means[name] = rewards[side] / shares[side]
        if shares.all():
            means["reward_margin"] = means["reward_chosen"] - means["reward_rejected"]
        return means

    def worst_case(self, longest: Example) -> Sample:
        return Sample([longest], {"label": 1})

    def _mismatched(self, batch: Sequence[Sample]) -> list[Sample]:
        """Give each prompt the answer of the row before it, as TRL does for the divergence."""
        samples = []
        for index, row in enumerate(batch):
            asked = row.sequences[0]
            answered = batch[index - 1].sequences[0]
            prompt = slice(_answer_start(asked))
            answer = slice(_answer_start(answered), None)
            ids = np.append(asked.input_ids[prompt], answered.input_ids[answer])
            labels = np.append(asked.labels[prompt], answered.labels[answer])
            # The images are all in the prompt, which is shorter than `max_length`.
            example = Example(ids[: self.max_length], labels[: self.max_length], media=asked.media)
            samples.append(Sample([example]))
        return samples


def _answer_start(example: Example) -> int:
    return int((example.labels != IGNORE).argmax())
