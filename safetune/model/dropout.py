"""Turns dropout off, for objectives that compare two scores. It would only add noise to both."""

import re

from torch import nn

RATE_ATTRIBUTE = re.compile("dropout|drop_prob|layerdrop|jitter")


def turn_dropout_off(model: nn.Module) -> None:
    """Zero the rate of each dropout layer, and each rate that a module keeps for a kernel.

    The model's config stays as it is, because it is saved with the result.
    """
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if type(value) is float and RATE_ATTRIBUTE.search(name):
                setattr(module, name, 0.0)
