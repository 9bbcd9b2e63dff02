"""Opens the adapters for `safetune combine`, and refuses those that cannot be added up."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

from safetune.checkpoint.base_check import base_differences
from safetune.checkpoint.saved import open_saved
from safetune.errors import UserError
from safetune.model.adapters.config import adapter_config
from safetune.model.adapters.experts import by_expert
from safetune.model.adapters.inject import add_adapters, freeze_idle_poolers
from safetune.model.adapters.lora import DEFAULT
from safetune.model.weights.stored import Stored
from safetune.recipe.schema import Recipe
from safetune.resolve.job import Job
from safetune.results.merged_tensors import TrainedValues, trained_placements
from safetune.run import RESULT_FOLDERS, is_checkpoint

# With other values for these, two recipes describe different models.
SAME_KEYS = "model.config", "objective.labels"


@dataclass(frozen=True, eq=False)
class LoraSite:
    """The adapter of one layer or one stack of experts, in a skeleton."""

    a: nn.Parameter
    b: nn.Parameter
    rank: int
    scaling: float
    experts: int  # 1 for an ordinary layer
    is_parameter: bool  # PEFT finds it by `target_parameters`, and not by `target_modules`


@dataclass(frozen=True)
class Adapter:
    """One of the adapters to combine. Its values are read only when they are asked for."""

    folder: Path
    job: Job
    config: peft.LoraConfig
    sites: dict[str, LoraSite]  # by the path in the base
    values: TrainedValues
    whole: dict[str, Stored]  # the tensors that are no factors, by their names in the file

    @property
    def name(self) -> str:
        """What to call it in public: its folder's name, after its run's if that says little."""
        if is_checkpoint(self.folder):
            return f"{self.folder.parents[1].name}/{self.folder.name}"
        if self.folder.name in RESULT_FOLDERS:
            return f"{self.folder.parent.name}/{self.folder.name}"
        return self.folder.name

    def factors(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return A as [experts, rank, inputs] and B as [experts, outputs, rank], in fp64."""
        site = self.sites[path]
        a = self.values[site.a].whole().double().flatten(1)  # a convolution's has more axes
        b = self.values[site.b].whole().double().flatten(1)
        return by_expert(a, b, site.experts)


def open_adapters(sources: Sequence[tuple[Recipe, Path]]) -> list[Adapter]:
    """Open each recipe's folder of weights, or raise `UserError`."""
    adapters = [_open_adapter(recipe, folder) for recipe, folder in sources]
    for adapter in adapters[1:]:
        _check_same_base(adapters[0], adapter)
    return adapters


def lora_sites(model: peft.PeftModel) -> dict[str, LoraSite]:
    """Return the model's adapters, by the path that their layer or parameter has in the base."""
    sites = {}
    for path, layer in model.get_base_model().named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        if DEFAULT in layer.lora_A:
            a = layer.lora_A[DEFAULT].weight
            b = layer.lora_B[DEFAULT].weight
        else:
            a = layer.lora_embedding_A[DEFAULT]
            b = layer.lora_embedding_B[DEFAULT]
        is_parameter = isinstance(layer, ParamWrapper)
        if is_parameter:  # PEFT nests the wrappers of one module's parameters
            path = f"{path.replace('.base_layer', '')}.{layer.parameter_name}"
        rank = layer.r[DEFAULT]
        sites[path] = LoraSite(a, b, rank, layer.scaling[DEFAULT], len(a) // rank, is_parameter)
    return sites


def _open_adapter(recipe: Recipe, folder: Path) -> Adapter:
    if recipe.adapter.method == "none":
        raise UserError(f"{folder} is a whole model. Only LoRA adapters can be combined.")
    job = open_saved(recipe, folder).as_trained()
    adapter = job.recipe.adapter
    if adapter.method != "lora":
        raise UserError(
            f"{folder} is a {adapter.method} adapter, whose update is no product B·A. "
            "Only LoRA adapters can be combined."
        )
    if adapter.init == "pissa":
        raise UserError(
            f"{folder} belongs on weights that PiSSA rewrote, so it shares its base with no other. "
            "Only the result of a PiSSA run without 4-bit weights can be combined."
        )

    skeleton = job.base.skeleton()
    config = adapter_config(adapter, job.base, skeleton)
    if config.lora_bias:
        raise UserError(f"{folder} uses lora_bias, which cannot be combined.")
    model, _ = add_adapters(skeleton, config)
    freeze_idle_poolers(model)
    placed = trained_placements(job, folder, model)
    sites = lora_sites(model)
    factors = {factor for site in sites.values() for factor in (site.a, site.b)}
    whole = {name: source for name, (tensor, source) in placed.items() if tensor not in factors}
    return Adapter(folder, job, config, sites, dict(placed.values()), whole)


def _check_same_base(first: Adapter, other: Adapter) -> None:
    one = first.job.recipe
    two = other.job.recipe
    differences = base_differences(one, two, first.folder)
    for key in SAME_KEYS:
        if one.value(key) != two.value(key):
            differences.append(f"  {key}: {one.value(key)} -> {two.value(key)}")
    if first.job.tokenizer.get_vocab() != other.job.tokenizer.get_vocab():
        differences.append("  the tokenizer's tokens")
    if differences:
        heading = (
            f"{first.folder} and {other.folder} have different bases, {one.model.path} and "
            f"{two.model.path}, so they cannot be combined. Those differ in:"
        )
        raise UserError("\n".join([heading, *differences]))
