"""Whether tokens are draws from given distributions."""

import numpy as np
import torch

BINS = 10
# A right sampler is refused once in a million seeds.
LEAST_P_VALUE = 1e-6


def p_value(probabilities, tokens):
    """Test that each of `tokens` [n] is a draw from its row of `probabilities` [n, vocabulary].

    Each token gets a random place within its share of the unit interval, with the likeliest token
    first. For true draws these places are uniform, whatever the distributions. A greedy or too cold
    sampler crowds them towards 0, and one that draws from another distribution towards 1.
    """
    probabilities = probabilities.double()
    own = probabilities.gather(1, tokens[:, None])
    likelier = (probabilities * (probabilities > own)).sum(1)
    within = torch.from_numpy(np.random.default_rng(0).random(len(tokens)))
    counts = torch.histc(likelier + within * own[:, 0], BINS, 0, 1)
    expected = len(tokens) / BINS
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((BINS - 1) / 2), chi_squared / 2))
