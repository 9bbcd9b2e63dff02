"""The divergences between a teacher's distribution p and a student's q, as TRL defines them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FORWARD_KL = 0.0
REVERSE_KL = 1.0


@dataclass(frozen=True)
class Divergence:
    """A token's loss is (1 − label_share) × the divergence + label_share × its cross-entropy."""

    beta: float  # 0 is KL(p ‖ q), and 1 is KL(q ‖ p). Between lies the generalized Jensen-Shannon
    temperature: float  # divides both models' logits, but not for the cross-entropy
    label_share: float
    vocabulary_size: int  # the tokens that both heads have. Any further rows are padding

    def terms(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        """Return each class's term of the divergence. All three are [n, some classes]."""
        if self.beta == FORWARD_KL:
            return kl_terms(log_p, log_q)
        if self.beta == REVERSE_KL:
            return kl_terms(log_q, log_p)
        log_mixture = self._log_mixture(log_q, log_p)
        of_teacher = kl_terms(log_p, log_mixture)
        of_student = kl_terms(log_q, log_mixture)
        return self.beta * of_teacher + (1 - self.beta) * of_student

    def slopes(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        """Return g, so that the gradient of the logits behind `log_q` is g − q × the sum of g.

        For the forward KL, that sum over all classes is 0.
        """
        if self.beta == FORWARD_KL:
            return log_q.exp() - log_p.exp()
        if self.beta == REVERSE_KL:
            return kl_terms(log_q, log_p)
        return (1 - self.beta) * kl_terms(log_q, self._log_mixture(log_q, log_p))

    def with_labels(self, divergences: Tensor, label_losses: Tensor) -> Tensor:
        """Return the tokens' losses. All three are [n]."""
        return (1 - self.label_share) * divergences + self.label_share * label_losses

    def _log_mixture(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        return torch.logaddexp(log_p + math.log(self.beta), log_q + math.log1p(-self.beta))


def kl_terms(log_first: Tensor, log_second: Tensor) -> Tensor:
    """Return each class's term of KL(first ‖ second)."""
    return log_first.exp() * (log_first - log_second)


class Comparison(NamedTuple):
    """What is measured beside the loss, whichever the divergence is. Each is [n] in fp32."""

    kl: Tensor  # KL(p ‖ q)
    agreement: Tensor  # 1 where the two models' likeliest token is the same
    label_loss: Tensor  # the student's cross-entropy

    @classmethod
    def zeros(cls, tokens: int, device: torch.device) -> "Comparison":
        return cls(*torch.zeros(len(cls._fields), tokens, device=device))
