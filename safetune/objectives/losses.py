"""The preference losses, as TRL 1.20 defines them. Every tensor is [rows].

`chosen` and `rejected` are rewards. A reward is β times an answer's log-probability, from which the
reference's log-probability is first subtracted where the objective has a reference.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOG_PROB = -1e-7  # an answer that is certain would have no finite odds


def dpo(chosen: Tensor, rejected: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return DPO's loss. `smoothing` is the share of the labels that is taken to be wrong."""
    if_label_is_right = F.logsigmoid(chosen - rejected)
    if_label_is_wrong = F.logsigmoid(rejected - chosen)
    return -(1 - smoothing) * if_label_is_right - smoothing * if_label_is_wrong


def robust_dpo(chosen: Tensor, rejected: Tensor, flipped: float) -> Tensor:
    """Return a loss that is not biased by the share `flipped` of the labels being wrong.

    Its mean over those noisy labels equals the mean of DPO's loss over the true ones.
    """
    weighted = (1 - flipped) * dpo(chosen, rejected) - flipped * dpo(rejected, chosen)
    return weighted / (1 - 2 * flipped)


def ipo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Return IPO's loss, from rewards that are means per token."""
    return ((chosen - rejected - 0.5) / beta).square()


def simpo(chosen: Tensor, rejected: Tensor, gamma: float, smoothing: float) -> Tensor:
    """Return SimPO's loss, from mean rewards per token. It asks for the margin `gamma`."""
    return dpo(chosen - gamma, rejected, smoothing)


def orpo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Return ORPO's odds-ratio term, from mean rewards per token. The caller adds the SFT term."""

    def log_odds(reward: Tensor) -> Tensor:
        log_prob = (reward / beta).clamp(max=MAX_LOG_PROB)
        return log_prob - torch.log(-torch.expm1(log_prob))

    return beta * dpo(log_odds(chosen), log_odds(rejected))


def kto(reward: Tensor, desirable: Tensor, baseline: Tensor) -> Tensor:
    """Return KTO's loss. `baseline` is β times the estimated divergence from the reference."""
    return torch.sigmoid(torch.where(desirable, baseline - reward, reward - baseline))


def bradley_terry(chosen: Tensor, rejected: Tensor, centering: float) -> Tensor:
    """Return a reward model's loss from its scores. `centering` pulls a pair's sum towards 0."""
    return dpo(chosen, rejected) + centering * (chosen + rejected).square()
