"""Combines LoRA adapters on one base into one whose update is their weighted sum.

Averaging the A's and the B's apart would add cross terms: (B₁ + B₂)(A₁ + A₂) has B₁A₂ and B₂A₁.
Stacking the factors does not, since [B₁ B₂] @ [A₁; A₂] is B₁A₁ + B₂A₂.
"""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import peft
import torch
import torch.nn.functional as F

from safetune.cluster.topology import tell
from safetune.disk import LazyTensor, new_folder, write_tensors
from safetune.errors import UserError, counted
from safetune.export import side_files
from safetune.export.model_card import CARD_FILE, facts_of, model_card
from safetune.model.adapters.experts import by_expert
from safetune.model.adapters.inject import add_adapters, freeze_idle_poolers
from safetune.model.adapters.targets import targets_for
from safetune.model.adapters.tensors import ADAPTER_FILE, trainable_by_name
from safetune.recipe.schema import Json, Recipe
from safetune.resolve.job import Job
from safetune.results.combinable import Adapter, LoraSite, lora_sites, open_adapters
from safetune.training.aggregation import best_of_rank, squared_distance


def combine(
    sources: Sequence[tuple[Recipe, Path]], weights: Sequence[float], rank: int | None, target: Path
) -> str:
    """Write the combination into the new folder `target`, and return what was done.

    It is exact unless `rank` is less than the sum of the adapters' ranks.
    """
    with new_folder(target, replace=False) as folder:
        adapters = open_adapters(sources)
        job = _common_job(adapters)
        config = _combined_config(adapters, rank)
        model, _ = add_adapters(job.base.skeleton(), copy.deepcopy(config))
        freeze_idle_poolers(model)
        sums = WeightedSums(adapters, weights)

        # The skeleton gives each tensor's name and shape, just as PEFT will expect them.
        names = {tensor: name for name, tensor in trainable_by_name(model).items()}
        tensors = {}
        for path, site in lora_sites(model).items():
            for index, factor in enumerate([site.a, site.b]):
                read = partial(sums.factor, path, site, index)
                tensors[names[factor]] = LazyTensor(factor.shape, torch.float32, read)
        tensors |= _whole_tensors(adapters, weights)
        write_tensors(folder, {ADAPTER_FILE: tensors})

        config.inference_mode = True
        config.save_pretrained(str(folder))
        side_files.write_settings(job, folder, is_adapter=True)
        side_files.write_serving_files(job.base, job.modality, job.tokenizer, folder)
        (folder / CARD_FILE).write_text(_card(job, adapters, weights), encoding="utf-8")

    accuracy = "Its update is their weighted sum"
    if sums.relative_error:
        accuracy = f"Its update differs from their weighted sum by {sums.relative_error:.2%}"
    return (
        f"Combined {counted(len(adapters), 'adapter')} at rank {config.r}. {accuracy}. "
        f"The result is in {target}."
    )


class WeightedSums:
    """Computes the combined factors, one layer at a time, and what a lower rank loses."""

    def __init__(self, adapters: Sequence[Adapter], weights: Sequence[float]) -> None:
        self.weighted = list(zip(adapters, weights, strict=True))
        self.squared_error = 0.0
        self.squared_norm = 0.0
        self._factors = lru_cache(maxsize=1)(self._compute_factors)  # A and B are written in turn

    @property
    def relative_error(self) -> float:
        """The distance from the exact sum over that sum's norm, for the layers so far."""
        return math.sqrt(self.squared_error / (self.squared_norm or 1))

    def factor(self, path: str, site: LoraSite, index: int) -> torch.Tensor:
        """Return a layer's A for the index 0, or its B for 1. Their scaling is 1."""
        return self._factors(path, site)[index]

    def _compute_factors(self, path: str, site: LoraSite) -> tuple[torch.Tensor, torch.Tensor]:
        lefts = []  # each [experts, outputs, rank]
        rights = []  # each [experts, rank, inputs]
        for adapter, weight in self.weighted:
            if path in adapter.sites:
                a, b = adapter.factors(path)
                lefts.append(b * weight * adapter.sites[path].scaling)
                rights.append(a)

        new_a = torch.zeros(site.a.shape)
        new_b = torch.zeros(site.b.shape)
        a_views, b_views = by_expert(new_a.flatten(1), new_b.flatten(1), site.experts)
        all_left = torch.cat(lefts, dim=2)
        all_right = torch.cat(rights, dim=1)
        for expert in range(site.experts):
            b_views[expert], a_views[expert] = self._at_rank(
                all_left[expert], all_right[expert], site.rank
            )
        return new_a, new_b

    def _at_rank(
        self, left: torch.Tensor, right: torch.Tensor, rank: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return B [outputs, rank] and A [rank, inputs] for the product `left @ right`."""
        self.squared_norm += squared_distance(left, right, left[:, :0], right[:0])
        spare = rank - len(right)  # where only some of the adapters have this layer
        if spare >= 0:
            return F.pad(left, (0, spare)), F.pad(right, (0, 0, 0, spare))
        b, a = best_of_rank(left, right, rank)
        self.squared_error += squared_distance(left, right, b, a)
        return b, a


def _combined_config(adapters: Sequence[Adapter], rank: int | None) -> peft.LoraConfig:
    """Return a config for all the adapters' layers, in which alpha equals the rank."""
    modules: set[str] = set()
    parameters: set[str] = set()
    layer_rank = 0
    parameter_rank = 0  # apart, since routed experts are many, and have a small one
    for adapter in adapters:
        on_modules = {path: site for path, site in adapter.sites.items() if not site.is_parameter}
        on_parameters = {path: site for path, site in adapter.sites.items() if site.is_parameter}
        modules.update(on_modules)
        parameters.update(on_parameters)
        layer_rank += max((site.rank for site in on_modules.values()), default=0)
        parameter_rank += max((site.rank for site in on_parameters.values()), default=0)
    if rank:
        layer_rank = rank
        parameter_rank = min(parameter_rank, rank)

    first = adapters[0]
    patterns = dict.fromkeys(map(re.escape, sorted(parameters)), parameter_rank)
    return replace(
        first.config,
        r=layer_rank or parameter_rank,
        lora_alpha=layer_rank or parameter_rank,
        use_rslora=False,
        init_lora_weights=True,
        target_modules=targets_for(modules, first.job.base.skeleton()),
        target_parameters=sorted(parameters) or None,
        rank_pattern=patterns,
        alpha_pattern=patterns,
        exclude_modules=None,
        layers_to_transform=None,
        layers_pattern=None,
        base_model_name_or_path=first.job.recipe.model.path,
        revision=first.job.recipe.model.revision,
    )


def _whole_tensors(adapters: Sequence[Adapter], weights: Sequence[float]) -> dict[str, LazyTensor]:
    """Return the weighted mean of each tensor that the adapters hold whole, such as a head.

    The base's part of such a tensor counts once only if the weights add up to 1.
    """
    first = adapters[0]
    for adapter in adapters[1:]:
        unshared = sorted(first.whole.keys() ^ adapter.whole.keys())
        if unshared:
            raise UserError(
                f"Only one of {first.folder} and {adapter.folder} holds {unshared[0]} whole, so "
                "they cannot be combined. Train them with the same adapter.modules_to_save."
            )
    # Beside an adapter on an embedding, PEFT saves the frozen table too.
    frozen = [name for name in first.whole if name.endswith(".base_layer.weight")]
    trained = sorted(first.whole.keys() - {name for name in frozen if _is_shared(name, adapters)})
    if trained and not math.isclose(sum(weights), 1):
        raise UserError(
            f"The adapters hold {trained[0]} whole, which can only be averaged. "
            "Give --weights that add up to 1."
        )

    def mean(name: str) -> torch.Tensor:
        if name not in trained:
            return first.whole[name].whole()
        pairs = zip(adapters, weights, strict=True)
        return sum(weight * adapter.whole[name].whole().double() for adapter, weight in pairs)

    return {
        name: LazyTensor(stored.shape, torch.float32, partial(mean, name))
        for name, stored in first.whole.items()
    }


def _is_shared(name: str, adapters: Sequence[Adapter]) -> bool:
    first = adapters[0].whole[name].whole()
    return all(torch.equal(first, adapter.whole[name].whole()) for adapter in adapters[1:])


def _common_job(adapters: Sequence[Adapter]) -> Job:
    """Return the job whose settings go with the result, and say where the adapters' differ."""
    job = adapters[0].job
    prompt_forms = {
        (adapter.job.tokenizer.chat_template, adapter.job.recipe.data.prompt_template)
        for adapter in adapters
    }
    if len(prompt_forms) > 1:
        tell(f"The adapters' templates differ. The result has those of {adapters[0].folder}.")
    if len({adapter.job.recipe.model.quantize for adapter in adapters}) > 1:
        tell("The adapters saw their base in different precisions. The result is for the original.")
        return job.changed({"model.quantize": "none"})
    return job


def _card(job: Job, adapters: Sequence[Adapter], weights: Sequence[float]) -> str:
    terms = [
        f"{weight:g} × {adapter.name}" for adapter, weight in zip(adapters, weights, strict=True)
    ]
    rows: Json = {"Combined from": " + ".join(terms)}
    recipe = job.recipe.changed({"data.train": "none"})  # which is that of only one of them
    return model_card(recipe, facts_of(recipe.model, rows))
