"""A policy is compared with its reference, and an answer with another. Dropout would be noise on both."""

import re

from torch import nn


def turn_dropout_off(model: nn.Module) -> None:
    """In layers, and where a module keeps a rate to call a kernel with. The config, which is saved, stays as it is."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if type(value) is float and re.search("dropout|drop_prob|layerdrop|jitter", name):
                setattr(module, name, 0.0)
