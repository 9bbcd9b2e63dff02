"""The tensors of a merged model that differ from its base's. Each is made when it is asked for."""

from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from safetune.checkpoint.files import CHECKPOINT_FILES
from safetune.cluster.device import CPU
from safetune.cluster.ranks import ALONE
from safetune.errors import UserError
from safetune.execution.optimizations import Optimization
from safetune.model.adapters import experts, pissa, token_rows
from safetune.model.adapters.config import adapter_config, save_seeded_parts
from safetune.model.adapters.init_from import place_adapter
from safetune.model.adapters.inject import adapted_layers, add_adapters, freeze_idle_poolers
from safetune.model.adapters.lora import factors
from safetune.model.adapters.tensors import Placed, place_saved
from safetune.model.experts.stacks import expert_modules, stack_names
from safetune.model.weights.files import open_file
from safetune.model.weights.formats.protocol import is_stored_as
from safetune.model.weights.four_bit import FourBitLayout, rounded
from safetune.model.weights.linear import use_sharded_linears
from safetune.model.weights.matching import tied_names
from safetune.model.weights.quantize import choose_quant_layout, modules_to_quantize
from safetune.model.weights.saving import NewValue
from safetune.model.weights.sources import find_sources
from safetune.model.weights.stored import Stored, in_memory, zeros
from safetune.resolve.job import Job
from safetune.run import is_checkpoint
from safetune.zero.state import WEIGHT

# The values that training gave, by the parameter of a skeleton that they belong to.
TrainedValues = dict[torch.Tensor, Stored]


class MergedTensors:
    """Works on a skeleton with the run's adapters, and reads one layer's weights at a time.

    `changed` has a way to compute each changed tensor, by its name in the base. `unties` says that
    two tied weights now differ.
    """

    def __init__(self, job: Job, source: Path, dequantized: bool) -> None:
        """`source` is an adapter or a checkpoint. `dequantized` rounds the base as training did."""
        recipe = job.recipe
        self.section = recipe.model

        # What the base is, before PEFT changes its names.
        model = job.base.skeleton()
        self.base_values = find_sources(job.base, model, recipe.train.seed, lambda note: None)
        self.modules = dict(model.named_modules())
        ties = tied_names(model)
        stacks = _stack_names(model)
        use_sharded_linears(model)
        quantized = _quantized_in_training(job, model) if dequantized else {}

        # What training added to it.
        config = adapter_config(recipe.adapter, job.base, model)
        save_seeded_parts(config, model, self.base_values)
        adapted, _ = add_adapters(model, config)
        freeze_idle_poolers(adapted)
        self.trained = dict(trained_placements(job, source, adapted).values())
        # A module of experts has an adapter for each of its stacks.
        self.adapters: dict[nn.Module, list[nn.Module]] = {}
        for layer in adapted_layers(adapted):
            self.adapters.setdefault(layer.get_base_layer(), []).append(layer)
        for path, wrapper in model.named_modules():
            if isinstance(wrapper, ModulesToSaveWrapper):
                trained_copy = wrapper.modules_to_save["default"]
                self.modules |= dict(trained_copy.named_modules(prefix=path))
        # A layer that was trained whole is a copy, which was never rounded.
        self.rounded = {path for path, layer in quantized.items() if self.modules[path] is layer}

        # A stack is read a few experts at a time, and must be rounded only once for all of them.
        self._rounded_stack = lru_cache(maxsize=1)(self._round_stack)
        self.changed: dict[str, NewValue] = {}
        for name in self.base_values:
            if not (self._changes(name) or _must_be_rewritten(job, self.base_values[name])):
                continue
            if name in stacks:
                self.changed[name] = self._merged_stack(name)
            else:
                self.changed[name] = partial(self._merged_tensor, name)
        self.unties = any(self._are_changed_differently(tie) for tie in ties)

    def forget_training(self) -> None:
        """Make plain LoRA change nothing: a B of zeros, or the A and B that PiSSA took out."""
        for layer in chain(*self.adapters.values()):
            a, b = factors(layer)[:2]
            first = pissa.first_factors(layer)
            if first is not None:
                self.trained[a] = in_memory(first.a)
                self.trained[b] = in_memory(first.b)
            else:
                self.trained[b] = zeros(tuple(b.shape), torch.float32)

    def _are_changed_differently(self, tied: list[str]) -> bool:
        return any(self._changes(name) != self._changes(tied[0]) for name in tied[1:])

    def _changes(self, name: str) -> list[object]:
        """Return what makes this tensor differ from the base's.

        Two tied tensors stay tied if the same objects change both.
        """
        path, _, attribute = name.rpartition(".")
        module = self.modules[path]
        causes: list[object] = [
            self.trained.get(getattr(module, attribute)),
            self._rounding_layout(name),
        ]
        for layer in self._adapters_on(module, attribute):
            if isinstance(layer, TrainableTokensLayer):
                causes.append(self.trained[token_rows.trained_rows(layer)])
            else:
                causes.append(layer)
        return [cause for cause in causes if cause is not None]

    def _rounding_layout(self, name: str) -> FourBitLayout | None:
        """Return the 4-bit layout that training held this tensor in, if the merge follows it."""
        path, _, attribute = name.rpartition(".")
        tensor = getattr(self.modules[path], attribute)
        is_matrix_or_stack = attribute == "weight" or tensor.dim() == 3
        if path not in self.rounded or not is_matrix_or_stack:
            return None
        stored = self.base_values[name]
        layout = choose_quant_layout(tuple(tensor.shape), tensor.dtype, stored, self.section)
        return layout if isinstance(layout, FourBitLayout) else None

    def _adapters_on(self, module: nn.Module, attribute: str) -> list[nn.Module]:
        """Return the adapter layers that change this tensor of the module."""

        def changes_it(layer: BaseTunerLayer) -> bool:
            if attribute == "bias":  # IA3 scales a layer's whole output
                return hasattr(layer, "ia3_l") or any(getattr(layer, "lora_bias", {}).values())
            return attribute == getattr(layer, "parameter_name", "weight")

        return [layer for layer in self.adapters.get(module, ()) if changes_it(layer)]

    def _round_stack(self, name: str, layout: FourBitLayout) -> Stored:
        return rounded(self.base_values[name], layout, CPU)

    def _merged_stack(self, name: str) -> Stored:
        """Return a lazy stack of experts, rounded as in training, with its adapters merged in."""
        path, _, attribute = name.rpartition(".")
        module = self.modules[path]
        stack = self.trained.get(getattr(module, attribute), self.base_values[name])
        layout = self._rounding_layout(name)
        if layout:

            def read_rounded(start: int, stop: int) -> torch.Tensor:
                return self._rounded_stack(name, layout).read(start, stop)

            stack = Stored(stack.shape, read_rounded)
        for layer in self._adapters_on(module, attribute):
            stack = experts.merged(layer, stack, self.trained)
        return stack

    def _merged_tensor(self, name: str) -> torch.Tensor:
        """Return one whole weight or bias, with the adapters of its layer merged in."""
        path, _, attribute = name.rpartition(".")
        module = self.modules[path]
        layers = self._adapters_on(module, attribute)
        if not layers:
            return self._before_merging(path, attribute)

        # PEFT merges a layer's weight and bias together.
        attributes = [key for key in ("weight", "bias") if getattr(module, key, None) is not None]
        if attribute not in attributes:
            attributes = [attribute]
        tensors = {key: self._before_merging(path, key) for key in attributes}
        for layer in layers:
            tensors = _merge_layer(layer, tensors, self.trained)
        return tensors[attribute]

    def _before_merging(self, path: str, attribute: str) -> torch.Tensor:
        """Return the tensor as training's forward pass had it, without any adapter."""
        module = self.modules[path]
        name = f"{path}.{attribute}".removeprefix(".")
        stored = self.trained.get(getattr(module, attribute), self.base_values[name])
        for layer in self._adapters_on(module, attribute):
            if pissa.first_factors(layer) is not None:
                stored = pissa.take_out(layer, stored, CPU)

        layout = self._rounding_layout(name)
        if not layout:
            return stored.whole()
        if not module.transposed:
            return rounded(stored, layout, CPU).whole()
        # bitsandbytes holds a Conv1D as [out, in] too.
        if not is_stored_as(stored, layout):
            stored = in_memory(stored.whole().T.contiguous())
        return rounded(stored, replace(layout, shape=layout.shape[::-1]), CPU).whole().T


def _stack_names(model: nn.Module) -> set[str]:
    names = set()
    for path, module in expert_modules(model).items():
        names |= {f"{path}.{name}" for name in stack_names(module)}
    return names


def _quantized_in_training(job: Job, model: nn.Module) -> dict[str, nn.Module]:
    quantized = modules_to_quantize(model, job.recipe.model)
    expert_paths = expert_modules(model)
    if not (quantized and expert_paths):
        return quantized
    if job.proven(ALONE).execution.uses(Optimization.GROUPED_EXPERTS):
        return quantized
    # transformers' own experts ran, which are never quantized.
    return {path: module for path, module in quantized.items() if path not in expert_paths}


def _must_be_rewritten(job: Job, stored: Stored) -> bool:
    """Whether a tensor that training left alone cannot be copied from the base's files either."""
    base = job.base
    has_grown = bool(base.new_tokens) and stored.shape[:1] == (base.text_config.vocab_size,)
    return has_grown or not base.is_one_checkpoint


def trained_placements(job: Job, source: Path, adapted: nn.Module) -> Placed:
    """Return each saved tensor with its place in the skeleton `adapted`.

    A checkpoint holds what was trained, and the adapter that its run began with the rest.
    """
    placed: Placed = {}
    if job.recipe.adapter.init_from:
        placed = place_adapter(job.recipe, job.base, adapted)
    if is_checkpoint(source):
        placed |= place_saved(open_file(source / CHECKPOINT_FILES[WEIGHT]), adapted, str(source))
    return placed


@torch.no_grad()
def _merge_layer(
    layer: BaseTunerLayer, tensors: dict[str, torch.Tensor], trained: TrainedValues
) -> dict[str, torch.Tensor]:
    """Return the base layer's `tensors` with the adapter merged in, in fp32, by PEFT's own merge.

    The layer holds real tensors for just this long.
    """
    if isinstance(layer, TrainableTokensLayer):
        rows = trained[token_rows.trained_rows(layer)].whole()
        return tensors | {"weight": token_rows.merged(layer, tensors["weight"], rows)}

    base_layer = layer.get_base_layer()
    base_placeholders = {key: getattr(base_layer, key) for key in tensors}
    for key, tensor in tensors.items():
        value = tensor.to(torch.float32, copy=True)
        setattr(base_layer, key, nn.Parameter(value, requires_grad=False))
    adapter_placeholders = {}
    for name, parameter in layer.named_parameters():
        if parameter in trained and not name.startswith("base_layer."):
            adapter_placeholders[parameter] = parameter.data
            parameter.data = trained[parameter].whole().float()

    try:
        layer.merge()
    except RuntimeError as error:
        raise UserError(f"PEFT cannot merge this adapter: {error}") from None
    merged = {key: getattr(base_layer, key).data for key in tensors}

    # The layer is merged again for its other tensor, so PEFT must forget this merge.
    layer.merged_adapters.clear()
    getattr(layer, "_caches", {}).clear()
    for key, placeholder in base_placeholders.items():
        setattr(base_layer, key, placeholder)
    for parameter, placeholder in adapter_placeholders.items():
        parameter.data = placeholder
    return merged
