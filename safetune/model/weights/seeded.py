"""Draws the weights that no checkpoint has, so that every rank gets the same values."""

import copy
import zlib
from functools import cached_property, lru_cache, partial

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedModel

from safetune.cluster.device import seeded
from safetune.compat.transformers import initialise
from safetune.errors import UserError
from safetune.model.weights.stored import Stored


class Seeded(Stored):
    """A tensor that is drawn from a seed, because no checkpoint has it."""


class SeededWeights:
    """Runs the model's own initialisation on one tensor at a time, each from a seed of its own."""

    def __init__(self, model: PreTrainedModel, seed: int) -> None:
        self.model_class = type(model)
        self.config = copy.deepcopy(model.config)
        self.seed = seed
        self._draw_cached = lru_cache(maxsize=1)(self._draw)

    def source(self, name: str, shape: tuple[int, ...]) -> Seeded:
        """Return the parameter of this name. It is drawn when it is first read."""
        return Seeded(shape, partial(self._read, name))

    @cached_property
    def _empty_model(self) -> PreTrainedModel:
        """A second model on the meta device, where initialising the other tensors costs nothing."""
        with init_empty_weights(include_buffers=True):
            return self.model_class(self.config)

    def _read(self, name: str, start: int, stop: int) -> torch.Tensor:
        return self._draw_cached(name)[start:stop]

    def _draw(self, name: str) -> torch.Tensor:
        """Return the whole parameter, flat."""
        path, _, attribute = name.rpartition(".")
        modules = self._modules_up_to_owner(path)
        holder = modules[0]
        owner = modules[-1]
        empty = getattr(holder, attribute)
        drawn = nn.Parameter(torch.full(empty.shape, torch.nan))
        setattr(holder, attribute, drawn)
        seed = zlib.crc32(f"{self.seed} {name}".encode())
        with torch.no_grad(), seeded(drawn.device, seed):
            for module in modules:  # a parent may rescale its children
                initialise(owner, module)
        setattr(holder, attribute, empty)
        if drawn.view(-1)[0].isnan():
            raise UserError(f"{self.model_class.__name__} does not say how to initialise {name}.")
        return drawn.detach().view(-1)

    def _modules_up_to_owner(self, path: str) -> list[nn.Module]:
        """Return the module at `path` and its parents, up to the nearest `PreTrainedModel`."""
        modules = [self._empty_model.get_submodule(path)]
        while not isinstance(modules[-1], PreTrainedModel):
            path = path.rpartition(".")[0]
            modules.append(self._empty_model.get_submodule(path))
        return modules
