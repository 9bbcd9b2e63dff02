"""Control over dropout: repeating it in a recompute, and turning it off."""

import re

import torch
from torch import nn

RATE_ATTRIBUTE = re.compile("dropout|drop_prob|layerdrop|jitter")
SEED_LIMIT = 2**62


def draw_seed() -> int:
    """Return a seed for work that must draw the same dropout when it runs again.

    It comes from the host's random stream, so nothing waits for the device.
    """
    return int(torch.randint(SEED_LIMIT, (), device="cpu"))


def turn_dropout_off(model: nn.Module) -> None:
    """Zero the rate of each dropout layer, and each rate that a module keeps for a kernel.

    This is for objectives that compare two scores, where dropout would only add noise to both. The
    model's config stays as it is, because it is saved with the result.
    """
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if type(value) is float and RATE_ATTRIBUTE.search(name):
                setattr(module, name, 0.0)
