"""On-policy distillation: the reverse KL from a teacher, on tokens that the student has drawn.

For a token drawn from q, the difference d = log q − log p estimates KL(q ‖ p), and d × ∇log q
estimates its gradient. So the teacher need give only one log-probability for each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from safetune.data.sample import Example, Sample
from safetune.objectives.grpo import SAMPLER
from safetune.objectives.objective import Sums, all_sequences, per_token, supervised_mask
from safetune.objectives.policy import Policy
from safetune.recipe.objective import ObjectiveSection

TEACHER = "teacher_log_probs"  # among a sequence's extras


@dataclass(frozen=True)
class OnPolicyDistill:
    """The mean of that estimate over all the completion tokens of a step."""

    settings: ObjectiveSection

    def weight(self, sample: Sample) -> float:
        return sample.supervised_tokens

    def loss(self, policy: Policy, samples: Sequence[Sample]) -> Sums:
        settings = self.settings
        sequences = all_sequences(samples)
        log_probs = policy.log_probs(sequences, settings.temperature)  # [sequences, tokens]
        fixed = log_probs.detach()
        differences = fixed - per_token(policy, sequences, TEACHER)
        differences = differences * supervised_mask(policy, sequences)

        # This factor is 1, and its gradient is that of the log-probability.
        losses = differences * (log_probs - fixed).exp()
        if settings.has_server:  # whose draws are not quite the student's
            ratios = (fixed - per_token(policy, sequences, SAMPLER)).exp()
            losses = losses * ratios.clamp(max=settings.sampler_ratio_max)
        return {"loss": losses.sum(), "kl": differences.sum()}

    def worst_case(self, longest: Example) -> Sample:
        zeros = np.zeros(len(longest.labels), np.float32)
        return Sample([replace(longest, extras={**longest.extras, SAMPLER: zeros, TEACHER: zeros})])
