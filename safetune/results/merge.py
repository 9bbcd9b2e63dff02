"""Merges an adapter into its base, one tensor at a time, as a plain transformers checkpoint."""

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
from safetune.checkpoint.saved import SavedRun
from safetune.cluster.device import CPU
from safetune.cluster.ranks import ALONE
from safetune.disk import new_folder
from safetune.errors import UserError
from safetune.execution.optimizations import Optimization
from safetune.export import side_files
from safetune.model.adapters import experts, pissa, token_rows
from safetune.model.adapters.config import adapter_config, save_seeded_parts
from safetune.model.adapters.init_from import place_adapter
from safetune.model.adapters.inject import adapted_layers, add_adapters, freeze_idle_poolers
from safetune.model.adapters.lora import factors
from safetune.model.adapters.tensors import place_saved
from safetune.model.experts.stacks import expert_modules, stack_names
from safetune.model.weights.files import open_file
from safetune.model.weights.formats.protocol import is_stored_as, quantization_settings
from safetune.model.weights.formats.supported import released_format
from safetune.model.weights.four_bit import FourBitLayout, rounded
from safetune.model.weights.linear import use_sharded_linears
from safetune.model.weights.matching import tied_names
from safetune.model.weights.quantize import choose_quant_layout, modules_to_quantize
from safetune.model.weights.saving import NewValue, TunedWeights
from safetune.model.weights.sources import find_sources
from safetune.model.weights.stored import Stored, in_memory, zeros
from safetune.recipe.schema import PROMPT_METHODS, Recipe
from safetune.resolve.job import Job
from safetune.run import is_checkpoint
from safetune.zero.state import WEIGHT


def merge(recipe: Recipe, source: Path, target: Path, dequantized: bool | None = None) -> str:
    """`source` is an adapter or a checkpoint. Returns a sentence on what was merged into what.

    After QLoRA the adapter goes on the weights as training saw them, unless `dequantized` is False.
    """
    if recipe.adapter.method == "none":
        raise UserError(f"{source} is a whole model already: there is nothing to merge.")
    if recipe.adapter.method in PROMPT_METHODS:
        raise UserError(
            f"{source} is a learnt prompt, which no weight can hold: there is nothing to merge."
        )
    if recipe.adapter.init == "pissa" and is_checkpoint(source) and not recipe.adapter.init_from:
        raise UserError(
            "A checkpoint belongs on weights that PiSSA rewrote. Merge the finished run."
        )
    with new_folder(target, replace=False) as folder:
        if is_checkpoint(source):
            job = SavedRun(recipe, source, ALONE).as_trained()
        else:
            job = SavedRun(
                recipe.changed({"adapter.init_from": str(source)}), None, ALONE
            ).as_trained()
        is_rounded = _goes_on_rounded_weights(job, dequantized)
        _write(job, _MergedTensors(job, source, is_rounded), folder)
    return f"{_what_was_merged(job, is_rounded)} The result is in {target}."


def write_rounded_base(job: Job, source: Path, folder: Path) -> None:
    """The 4-bit base as plain weights, on which the plain LoRA adapter in `source` gives the trained model."""
    tensors = _MergedTensors(job, source, dequantized=True)
    tensors.forget_training()
    folder.mkdir()
    _write(job, tensors, folder)


def _write(job: Job, tensors: "_MergedTensors", folder: Path) -> None:
    side_files.write_model(
        job.base, TunedWeights(job.base, tensors.changed, tensors.parts_a_tie), folder
    )
    side_files.write_serving_files(job.base, job.modality, job.tokenizer, folder)


def _goes_on_rounded_weights(job: Job, dequantized: bool | None) -> bool:
    in_four_bits = job.recipe.model.quantize != "none"
    if dequantized is None:
        return in_four_bits
    if dequantized and not in_four_bits:
        raise UserError("--dequantized needs a run on a 4-bit base.")
    if not dequantized and quantization_settings(job.base.config).get("load_in_4bit"):
        raise UserError(
            f"--no-dequantized: {job.recipe.model.path} holds its weights only in 4 bits. Leave it out."
        )
    return dequantized


def _what_was_merged(job: Job, is_rounded: bool) -> str:
    model = job.recipe.model
    text = f"Merged into the weights of {model.path}"
    if is_rounded:
        text += f" as rounded to {model.quantize}, which is what training saw."
    elif model.quantize != "none":
        text += f", unquantized, as --no-dequantized asks. Training saw them in {model.quantize}."
    else:
        text += ", unquantized."
    released = released_format(job.base.config)
    if released:
        text += f" What the base has in {released.name} is written in {model.dtype}."
    return text


class _MergedTensors:
    """The tensors that differ from the base's, each made when it is asked for."""

    def __init__(self, job: Job, source: Path, dequantized: bool) -> None:
        recipe, base = job.recipe, job.base
        self.section = recipe.model
        model = base.skeleton()
        self.stored = find_sources(base, model, recipe.train.seed, lambda note: None)
        self.modules = dict(model.named_modules())
        ties = tied_names(model)
        stacks = [
            f"{path}.{name}"
            for path, module in expert_modules(model).items()
            for name in stack_names(module)
        ]
        use_sharded_linears(model)
        quantized = modules_to_quantize(model, recipe.model) if dequantized else {}
        if (
            stacks
            and quantized
            and not job.proven(ALONE).execution.uses(Optimization.GROUPED_EXPERTS)
        ):  # so training left them dense
            quantized = {
                path: module
                for path, module in quantized.items()
                if path not in expert_modules(model)
            }

        save_seeded_parts(config := adapter_config(recipe.adapter, base, model), model, self.stored)
        adapted, _ = add_adapters(model, config)
        freeze_idle_poolers(adapted)
        self.saved = _saved_values(job, source, adapted)
        self.layers: dict[nn.Module, list[nn.Module]] = {}
        for layer in adapted_layers(adapted):  # a stack of experts has one for each of its tensors
            self.layers.setdefault(layer.get_base_layer(), []).append(layer)
        for path, wrapper in model.named_modules():
            if isinstance(wrapper, ModulesToSaveWrapper):
                self.modules |= dict(wrapper.modules_to_save["default"].named_modules(prefix=path))
        self.rounded = {path for path, layer in quantized.items() if self.modules[path] is layer}

        rows = base.text_config.vocab_size if base.new_tokens else None
        grown = [name for name, stored in self.stored.items() if stored.shape[:1] == (rows,)]
        names = [
            name
            for name in self.stored
            if self._changes(name) or name in grown or not base.is_one_checkpoint
        ]
        self._in_four_bits = lru_cache(maxsize=1)(
            lambda name, layout: rounded(self.stored[name], layout, CPU)
        )
        self.changed: dict[str, NewValue] = {
            name: self._stack(name) if name in stacks else partial(self._read, name)
            for name in names
        }
        self.parts_a_tie = any(
            self._changes(name) != self._changes(tie[0]) for tie in ties for name in tie[1:]
        )

    def forget_training(self) -> None:
        """Plain LoRA goes back to changing nothing: a B of zeros, or the A and B that PiSSA took out of the weight."""
        for layer in chain(*self.layers.values()):
            a, b = factors(layer)[:2]
            if "pissa" in vars(layer):
                self.saved[a], self.saved[b] = map(in_memory, layer.pissa)
            else:
                self.saved[b] = zeros(tuple(b.shape), torch.float32)

    def _changes(self, name: str) -> list[object]:
        """What makes this tensor differ. The ends of a tie stay tied if these are the same objects."""
        path, _, attribute = name.rpartition(".")
        module = self.modules[path]
        found = [self.saved.get(getattr(module, attribute)), self._rounding(name)]
        for layer in self._layers_on(module, attribute):
            is_rows = isinstance(layer, TrainableTokensLayer)
            found.append(self.saved[token_rows.trained_rows(layer)] if is_rows else layer)
        return list(filter(None, found))

    def _rounding(self, name: str) -> FourBitLayout | None:
        """The 4 bits that training held this tensor in, if the merge is to follow them."""
        path, _, attribute = name.rpartition(".")
        tensor = getattr(self.modules[path], attribute)
        if path not in self.rounded or not (attribute == "weight" or tensor.dim() == 3):
            return None
        layout = choose_quant_layout(
            tuple(tensor.shape), tensor.dtype, self.stored[name], self.section
        )
        return layout if isinstance(layout, FourBitLayout) else None

    def _stack(self, name: str) -> Stored:
        path, _, attribute = name.rpartition(".")
        stack = self.saved.get(getattr(self.modules[path], attribute), self.stored[name])
        if layout := self._rounding(name):
            stack = Stored(
                stack.shape, lambda start, stop: self._in_four_bits(name, layout).read(start, stop)
            )
        for layer in self._layers_on(self.modules[path], attribute):
            stack = experts.merged(layer, stack, self.saved)
        return stack

    def _layers_on(self, module: nn.Module, attribute: str) -> list[nn.Module]:
        def changes_it(layer: BaseTunerLayer) -> bool:
            if attribute == "bias":  # IA3 scales a layer's whole output
                return hasattr(layer, "ia3_l") or any(getattr(layer, "lora_bias", {}).values())
            return attribute == getattr(layer, "parameter_name", "weight")

        return list(filter(changes_it, self.layers.get(module, ())))

    def _before_merging(self, path: str, attribute: str) -> torch.Tensor:
        module = self.modules[path]
        name = f"{path}.{attribute}".removeprefix(".")
        stored = self.saved.get(getattr(module, attribute), self.stored[name])
        for layer in self._layers_on(module, attribute):
            if "pissa" in vars(layer):
                stored = pissa.take_out(layer, stored, CPU)
        layout = self._rounding(name)
        if not layout:
            return stored.whole()
        if not module.transposed:
            return rounded(stored, layout, CPU).whole()
        # bitsandbytes holds a Conv1D as [out, in] too.
        if not is_stored_as(stored, layout):
            stored = in_memory(stored.whole().T.contiguous())
        return rounded(stored, replace(layout, shape=layout.shape[::-1]), CPU).whole().T

    def _read(self, name: str) -> torch.Tensor:
        path, _, attribute = name.rpartition(".")
        module = self.modules[path]
        if not (layers := self._layers_on(module, attribute)):
            return self._before_merging(path, attribute)
        together = [key for key in ("weight", "bias") if getattr(module, key, None) is not None]
        weights = {
            key: self._before_merging(path, key)
            for key in (together if attribute in together else [attribute])
        }
        for layer in layers:
            weights = _merged(layer, weights, self.saved)
        return weights[attribute]


def _saved_values(job: Job, source: Path, adapted: nn.Module) -> dict[torch.Tensor, Stored]:
    """By the model's tensors. A checkpoint holds what is trained, and the adapter that its run began with the rest."""
    placed = {}
    if job.recipe.adapter.init_from:
        placed = place_adapter(job.recipe, job.base, adapted)
    if is_checkpoint(source):
        placed |= place_saved(open_file(source / CHECKPOINT_FILES[WEIGHT]), adapted, str(source))
    return dict(placed.values())


@torch.no_grad()
def _merged(
    layer: BaseTunerLayer, weights: dict[str, torch.Tensor], saved: dict
) -> dict[str, torch.Tensor]:
    """PEFT's own merge, on a layer that holds real tensors for just this long."""
    if isinstance(layer, TrainableTokensLayer):
        rows = saved[token_rows.trained_rows(layer)].whole()
        return weights | {"weight": token_rows.merged(layer, weights["weight"], rows)}
    base = layer.get_base_layer()
    before = {key: getattr(base, key) for key in weights}
    own = {
        p: p.data
        for name, p in layer.named_parameters()
        if p in saved and not name.startswith("base_layer.")
    }
    for key, tensor in weights.items():
        setattr(base, key, nn.Parameter(tensor.to(torch.float32, copy=True), requires_grad=False))
    for parameter in own:
        parameter.data = saved[parameter].whole().float()
    try:
        layer.merge()
    except RuntimeError as error:
        raise UserError(f"PEFT cannot merge this adapter: {error}") from None
    layer.merged_adapters.clear()
    getattr(layer, "_caches", {}).clear()
    merged = {key: getattr(base, key).data for key in weights}
    for key, parameter in before.items():
        setattr(base, key, parameter)
    for parameter, data in own.items():
        parameter.data = data
    return merged
