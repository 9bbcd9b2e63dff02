"""GRPO's loss and its variants, as TRL defines them.

A sample is one completion after its prompt. `rewards/grading.py` gives it the target `advantage`,
and the extras that are named here, each with a log-probability for every token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from safetune.data.sample import Example, Sample
from safetune.data.schemas.record import shared_length
from safetune.objectives.objective import (
    RowObjective,
    Scorers,
    Sums,
    add_extras,
    add_targets,
    all_sequences,
    per_token,
    supervised_mask,
    target_values,
)
from safetune.objectives.policy import Policy
from safetune.recipe.objective import ObjectiveSection

SAMPLER = "sampler_log_probs"  # as the sampler reported them
OLD = "old_log_probs"  # by the policy before its first update on these completions
REFERENCE = "reference_log_probs"  # by the policy as the run started
HIGH_ENTROPY = "high_entropy"  # 1 for the tokens that `top_entropy_quantile` keeps

CISPO_MAX_RATIO = 5.0
VESPO_MAX_LOG_RATIO = 20.0
VESPO_MIN_LOG_RATIO = float(np.log(1e-8))


@dataclass(frozen=True)
class _Completions:
    """A micro-batch. Each tensor is [sequences, tokens] and 0 outside `mask`, unless noted."""

    mask: Tensor  # 1 for a completion's tokens
    log_probs: Tensor  # the only one with gradients
    old: Tensor
    sampler: Tensor
    advantages: Tensor  # [sequences, 1]

    @property
    def log_ratio(self) -> Tensor:
        return self.log_probs - self.old

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Return [sequences, 1]: the mean of each completion's values."""
        lengths = self.mask.sum(1, keepdim=True).clamp(min=1)
        return (values * self.mask).sum(1, keepdim=True) / lengths


@dataclass(frozen=True)
class Grpo(RowObjective):
    """Makes completions that beat their group's mean reward more likely, and the others less."""

    settings: ObjectiveSection

    def weight(self, sample: Sample) -> float:
        """The loss types differ in what they divide by: tokens, completions, or a constant."""
        loss_type = self.settings.loss_type
        if loss_type == "dr_grpo":
            return self.settings.max_new_tokens
        if loss_type in ("grpo", "sapo", "luspo"):
            return 1
        return sample.supervised_tokens

    def has_gradient(self, sample: Sample) -> bool:
        """In a group whose rewards are all equal, only the KL and entropy terms teach anything."""
        has_other_terms = bool(self.settings.beta or self.settings.entropy_coef)
        has_signal = has_other_terms or sample.targets["advantage"] != 0
        return has_signal and sample.supervised_tokens > 0

    def worst_case(self, longest: Example) -> Sample:
        extras = dict(longest.extras)
        for name in (SAMPLER, OLD, REFERENCE, HIGH_ENTROPY):
            extras[name] = np.zeros(len(longest.labels), np.float32)
        return Sample([replace(longest, extras=extras)], {"advantage": 1.0})

    def with_targets(self, batch: Sequence[Sample], scorers: Scorers) -> list[Sample]:
        """Add what the entropy options need to know of the whole global batch."""
        samples = list(batch)
        kept_tokens = sum(sample.supervised_tokens for sample in samples)
        if self.settings.top_entropy_quantile < 1:
            samples, kept_tokens = self._with_high_entropy_tokens(samples, scorers)
        if not self.settings.entropy_coef:
            return samples
        # The step divides by its weight, but the bonus is a mean over tokens for every loss type.
        scale = sum(map(self.weight, samples)) / max(kept_tokens, 1)
        return [add_targets(sample, entropy_scale=scale) for sample in samples]

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        settings = self.settings
        sequences = all_sequences(samples)
        entropies = None
        if settings.entropy_coef:
            log_probs, entropies = policy.log_probs_and_entropies(sequences, settings.temperature)
        else:
            log_probs = policy.log_probs(sequences, settings.temperature)
        old = log_probs.detach()
        if settings.num_iterations > 1:
            old = per_token(policy, sequences, OLD)
        batch = _Completions(
            mask=supervised_mask(policy, sequences),
            log_probs=log_probs,
            old=old,
            sampler=per_token(policy, sequences, SAMPLER),
            advantages=target_values(policy, samples, "advantage")[:, None],
        )
        kept = batch.mask
        if settings.top_entropy_quantile < 1:
            kept = kept * per_token(policy, sequences, HIGH_ENTROPY)

        token_losses, is_clipped = self._policy_terms(batch)
        token_losses = token_losses * kept
        sums = {
            "tokens": batch.mask.sum(),
            "clip_ratio": (is_clipped * batch.mask).sum(),
            "sampler_kl": (_kl_estimate(batch.sampler, batch.old) * batch.mask).sum(),
        }
        if settings.beta:
            kl = _kl_estimate(log_probs, per_token(policy, sequences, REFERENCE)) * batch.mask
            if settings.use_bias_correction_kl:
                kl = kl * batch.log_ratio.exp()
            token_losses = token_losses + settings.beta * kl
            sums["kl"] = kl.sum()

        if settings.loss_type in ("grpo", "sapo"):
            loss = batch.sequence_mean(token_losses).sum()
        else:
            loss = token_losses.sum()
        if entropies is not None:
            scales = target_values(policy, samples, "entropy_scale")[:, None]
            loss = loss - settings.entropy_coef * (entropies * kept * scales).sum()
        return {"loss": loss} | sums

    def metrics(self, means: Sums) -> Sums:
        """All but the loss become means over the tokens that were trained on."""
        loss = means.pop("loss")
        tokens = means.pop("tokens").clamp(min=1e-30)
        return {"loss": loss} | {name: value / tokens for name, value in means.items()}

    def _policy_terms(self, batch: _Completions) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and whether clipping applied. Both broadcast to the mask."""
        settings = self.settings
        log_ratio = batch.log_ratio
        if settings.importance_sampling_level == "sequence":
            log_ratio = batch.sequence_mean(log_ratio)
        ratio = log_ratio.exp()
        advantages = batch.advantages
        correction = self._sampler_correction(batch)

        is_clipped = torch.zeros_like(advantages, dtype=torch.bool)
        if settings.loss_type == "vespo":  # whose weight includes the correction
            losses = -self._vespo_weights(batch, correction) * advantages * batch.log_probs
        elif settings.loss_type == "cispo":
            highest = settings.epsilon_high or CISPO_MAX_RATIO
            losses = -ratio.detach().clamp(max=highest) * advantages * batch.log_probs * correction
            is_clipped = (ratio > highest) & (advantages > 0)
        elif settings.loss_type == "sapo":
            temperatures = torch.where(
                advantages > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg
            )
            soft_ratio = torch.sigmoid(temperatures * (ratio - 1)) * 4 / temperatures
            losses = -soft_ratio * advantages * correction
        else:
            losses, is_clipped = self._clipped_terms(ratio, advantages)
            losses = losses * correction

        if settings.off_policy_mask_threshold is not None:
            drawn_from = batch.sampler if settings.has_server else batch.old
            drift = batch.sequence_mean(drawn_from - batch.log_probs.detach())
            losses = losses * ((advantages >= 0) | (drift <= settings.off_policy_mask_threshold))
        return losses, is_clipped

    def _clipped_terms(self, ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """PPO's loss: a token gains nothing from a ratio beyond the clipping range."""
        settings = self.settings
        lowest = 1 - settings.epsilon
        highest = 1 + (settings.epsilon_high or settings.epsilon)
        clipped = ratio.clamp(lowest, highest)
        if settings.delta is not None:
            ratio = ratio.clamp(max=settings.delta)
        losses = -torch.minimum(ratio * advantages, clipped * advantages)
        is_too_low = (ratio < lowest) & (advantages < 0)
        is_too_high = (ratio > highest) & (advantages > 0)
        return losses, is_too_low | is_too_high

    def _sampler_correction(self, batch: _Completions) -> Tensor:
        """Return importance weights for a server's draws: [sequences, 1] or [sequences, tokens]."""
        settings = self.settings
        if not settings.has_server or settings.sampler_correction == "none":
            return torch.ones_like(batch.advantages)
        log_ratio = (batch.old - batch.sampler) * batch.mask
        if settings.sampler_correction.startswith("sequence"):
            log_ratio = log_ratio.sum(1, keepdim=True)
        ratio = log_ratio.exp()
        bounded = ratio.clamp(settings.sampler_ratio_min, settings.sampler_ratio_max)
        if settings.sampler_correction.endswith("truncate"):
            return bounded
        return torch.where(bounded == ratio, ratio, 0.0)

    @torch.no_grad()
    def _vespo_weights(self, batch: _Completions, correction: Tensor) -> Tensor:
        """Return [sequences, tokens]: w^k × exp(λ(1 − w)), for each completion's ratio w."""
        settings = self.settings
        mask = batch.mask * (correction > 0)
        log_ratio = batch.log_ratio.clamp(-VESPO_MAX_LOG_RATIO, VESPO_MAX_LOG_RATIO)
        log_ratio += correction.log().clamp(VESPO_MIN_LOG_RATIO, VESPO_MAX_LOG_RATIO)
        log_w = (log_ratio * mask).sum(1, keepdim=True)
        log_w = log_w.clamp(VESPO_MIN_LOG_RATIO, VESPO_MAX_LOG_RATIO)
        is_good = batch.advantages >= 0
        power = torch.where(is_good, settings.vespo_k_pos, settings.vespo_k_neg)
        decay = torch.where(is_good, settings.vespo_lambda_pos, settings.vespo_lambda_neg)
        return (power * log_w + decay * (1 - log_w.exp())).exp() * mask

    def _with_high_entropy_tokens(
        self, samples: list[Sample], scorers: Scorers
    ) -> tuple[list[Sample], int]:
        """Mark the tokens above the global batch's quantile of entropy, and count them."""
        entropies = scorers.entropies(samples, self.settings.temperature)
        entropies = _equal_after_equal_prefixes(samples, entropies)
        all_entropies = np.concatenate(entropies)
        threshold = 0.0
        if len(all_entropies):
            threshold = float(np.quantile(all_entropies, 1 - self.settings.top_entropy_quantile))
        marked = [
            add_extras(sample, HIGH_ENTROPY, values >= threshold)
            for sample, values in zip(samples, entropies, strict=True)
        ]
        return marked, int((all_entropies >= threshold).sum())


def _equal_after_equal_prefixes(
    samples: list[Sample], entropies: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Give one entropy to the tokens that follow the same text, as a group's first tokens all do.

    Their micro-batches round differently, which would split such a tie at the threshold.
    """
    tokens = [sample.sequences[0].input_ids.tolist() for sample in samples]
    equalized = [values.copy() for values in entropies]
    scored = [index for index, values in enumerate(entropies) if len(values)]
    # In this order, a sequence shares its longest prefix with its neighbour.
    scored.sort(key=lambda index: tokens[index])
    for previous, index in pairwise(scored):
        prompt_length = len(tokens[index]) - len(entropies[index])
        if prompt_length != len(tokens[previous]) - len(entropies[previous]):
            continue
        prefix_length = shared_length([tokens[previous], tokens[index]])
        # The first token that differs still follows the same text.
        count = min(prefix_length - prompt_length + 1, len(entropies[previous]))
        if count > 0:
            equalized[index][:count] = equalized[previous][:count]
    return equalized


def _kl_estimate(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return Schulman's estimate of KL(p ‖ q) for tokens drawn from p. It is never negative."""
    difference = log_q - log_p
    return difference.expm1() - difference
