"""The preference losses, as TRL 1.20 defines them. Each takes and gives a value for each row.

`chosen` and `rejected` are rewards: β times an answer's log-probability, less the reference's where there is one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def dpo(chosen: Tensor, rejected: Tensor, smoothing: float = 0.0) -> Tensor:
    return -(1 - smoothing) * F.logsigmoid(chosen - rejected) - smoothing * F.logsigmoid(
        rejected - chosen
    )


def robust_dpo(chosen: Tensor, rejected: Tensor, flipped: float) -> Tensor:
    """Its mean over labels of which this share is flipped is DPO's over the true ones."""
    return ((1 - flipped) * dpo(chosen, rejected) - flipped * dpo(rejected, chosen)) / (
        1 - 2 * flipped
    )


def ipo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Of rewards by the token."""
    return ((chosen - rejected - 0.5) / beta).square()


def simpo(chosen: Tensor, rejected: Tensor, gamma: float, smoothing: float) -> Tensor:
    """Of rewards by the token, with no reference."""
    return dpo(chosen - gamma, rejected, smoothing)


def orpo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Of the same. This is the term of the odds, to which the chosen row's mean token loss is added."""

    def log_odds(reward: Tensor) -> Tensor:
        log_prob = (reward / beta).clamp(max=-1e-7)  # an answer that is certain has no finite odds
        return log_prob - torch.log(-torch.expm1(log_prob))

    return beta * dpo(log_odds(chosen), log_odds(rejected))


def kto(reward: Tensor, desirable: Tensor, baseline: Tensor) -> Tensor:
    """`baseline` is β times the estimate of the divergence from the reference."""
    return torch.sigmoid(torch.where(desirable, baseline - reward, reward - baseline))


def bradley_terry(chosen: Tensor, rejected: Tensor, centering: float) -> Tensor:
    """Of a reward model's scores."""
    return dpo(chosen, rejected) + centering * (chosen + rejected).square()
