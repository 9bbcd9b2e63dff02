"""Merges an adapter into its base, one tensor at a time, as a plain transformers checkpoint."""

import copy
import shutil
from pathlib import Path
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from transformers import AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

from safetune.cluster.device import DTYPES
from safetune.data.tokenizer import end_tokens
from safetune.disk import new_folder, write_model_files
from safetune.errors import UserError
from safetune.model import adapters
from safetune.model.base import encoder_section, find_sources, joining_modules
from safetune.model.four_bit import layers_to_quantize, round_trip
from safetune.model.hub import model_folder
from safetune.model.linear import use_sharded_linears
from safetune.model.skeleton import build_skeleton, reads_images
from safetune.model.weights import Stored, open_file, tied_names
from safetune.recipe.schema import PROMPT_METHODS, Recipe
from safetune.run import is_checkpoint
from safetune.training.checkpoint import FILES, read_state
from safetune.training.setup import Job, open_job, read_data
from safetune.workloads.captions import caption_start
from safetune.zero.state import WEIGHT


def merge(recipe: Recipe, source: Path, target: Path, dequantized: bool) -> str:
    """`source` is an adapter or a checkpoint. Returns a sentence on what was merged into what."""
    method, quantize, from_checkpoint = recipe.adapter.method, recipe.model.quantize, is_checkpoint(source)
    if method == "none" or method in PROMPT_METHODS:
        why = "is a whole model already" if method == "none" else "is a learnt prompt, which no weight can hold"
        raise UserError(f"{source} {why}: there is nothing to merge.")
    if from_checkpoint and recipe.adapter.init == "pissa":
        raise UserError(f"{source} belongs on weights that PiSSA rewrote. Merge the finished run.")
    if dequantized and (quantize == "none" or recipe.adapter.init == "pissa"):
        raise UserError("--dequantized needs a run on a 4-bit base that PiSSA did not rewrite.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not empty. Merging never overwrites: give a new folder.")
    if not from_checkpoint:
        recipe = recipe.changed({"adapter.init_from": str(source)})
    job = open_job(recipe, torch.device("cpu"))
    base, tokenizer = job.base, job.tokenizer
    if from_checkpoint:
        read_state(source)
        read_data(job, progress=True)  # which leaves the run's template on the tokenizer
    else:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=recipe.model.trust_remote_code)

    weights, config = _MergedWeights(job, source, dequantized), copy.deepcopy(base.config)
    if weights.parts_a_tie:
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
    vars(config).pop("quantization_config", None)
    config.architectures, config.dtype = [type(weights.model).__name__], DTYPES[job.recipe.model.dtype]
    with new_folder(target) as folder:
        write_model_files(folder, weights.layout, weights.read)
        config.save_pretrained(folder)
        _save_the_rest(job.recipe, base.folder, weights.model, tokenizer, folder)

    into = f"the weights of {recipe.model.path}"
    if dequantized or getattr(base.config, "quantization_config", None):
        return f"Merged into {into} as rounded to {quantize}, which is what training saw. The result is in {target}."
    other = f" Training saw them in {quantize}; --dequantized merges into those." * (quantize != "none")
    return f"Merged into {into}, unquantized.{other} The result is in {target}."


class _MergedWeights:
    """The merged model's tensors, each made when it is asked for."""

    def __init__(self, job: Job, source: Path, dequantized: bool) -> None:
        recipe, from_checkpoint = job.recipe, is_checkpoint(source)
        self.section = recipe.model
        self.model = model = build_skeleton(recipe.model, job.base.config, DTYPES[recipe.model.dtype])
        self.stored = find_sources(job.base, model, recipe.train.seed, print)
        self.modules, tied = dict(model.named_modules()), list(tied_names(model))
        use_sharded_linears(model)
        self.rounded = layers_to_quantize(model) if dequantized else {}

        config = adapters.adapter_config(recipe.adapter, model, job.base.new_tokens, joining_modules(job.base, model))
        adapted, _ = adapters.add_adapters(model, config)
        self.saved = open_file(source / FILES[WEIGHT]) if from_checkpoint else adapters.saved_tensors(source)
        self.learnt = {p: self.saved[name] for name, p in adapters.trainable_by_name(adapted).items()}
        self.layers = {layer.get_base_layer(): layer for layer in adapters.adapted_layers(adapted)}

        # New tokens change both ends of a tied weight alike. Any other adapter changes one.
        changes = [self._change(name) for _, names in tied for name in names if names[1:]]
        self.parts_a_tie = any(change and not isinstance(change, TrainableTokensLayer) for change in changes)
        kept = None if self.parts_a_tie else 1
        self.layout = {name: (tensor.shape, tensor.dtype) for tensor, names in tied for name in names[:kept]}

    def _change(self, name: str) -> Any:
        """What the adapter has for this tensor: a saved copy, a layer to merge, or nothing."""
        return self.saved.get(f"base_model.model.{name}") or self.layers.get(self.modules[name.rpartition(".")[0]])

    def read(self, name: str) -> torch.Tensor:
        change, (path, _, attribute) = self._change(name), name.rpartition(".")
        if isinstance(change, Stored):
            return change.whole()
        if change is None and path not in self.rounded:
            return self.stored[name].whole()
        module = self.modules[path]
        weights = {key: self.stored[f"{path}.{key}"].whole() for key, _ in module.named_parameters(recurse=False)}
        if path in self.rounded:
            weight, transposed = weights["weight"].to(module.weight.dtype), isinstance(module, Conv1D)
            matrix = round_trip(weight.T if transposed else weight, self.section.quantize, self.section.double_quant)
            weights["weight"] = matrix.T if transposed else matrix
        return (_merged(change, weights, self.learnt) if change else weights)[attribute]


@torch.no_grad()
def _merged(layer: Any, weights: dict[str, torch.Tensor], learnt: dict) -> dict[str, torch.Tensor]:
    """PEFT's own merge, on a layer that holds real tensors for just this long."""
    if isinstance(layer, TrainableTokensLayer):  # without PEFT's several copies of the whole embedding
        rows = learnt[layer.trainable_tokens_delta["default"]].whole()
        ids = torch.tensor(layer.token_indices["default"])
        return weights | {"weight": weights["weight"].index_copy(0, ids, rows.to(weights["weight"].dtype))}
    base = layer.get_base_layer()
    before = {key: getattr(base, key) for key in weights}
    own = {parameter: parameter.data for parameter in layer.parameters() if parameter in learnt}
    for key, tensor in weights.items():
        setattr(base, key, nn.Parameter(tensor.to(torch.float32, copy=True), requires_grad=False))
    for parameter in own:
        parameter.data = learnt[parameter].whole().float()
    layer.merge()
    layer.merged_adapters.clear()
    getattr(layer, "_caches", {}).clear()
    merged = {key: getattr(base, key).data for key in weights}
    for key, parameter in before.items():
        setattr(base, key, parameter)
    for parameter, data in own.items():
        parameter.data = data
    return merged


def _save_the_rest(recipe: Recipe, base: Path | None, model: Any, tokenizer: Any, folder: Path) -> None:
    """The tokenizer, the generation config, the image processor and any code that the model came with."""
    assert base is not None
    tokenizer.save_pretrained(folder)
    known = (base / "generation_config.json").exists()
    generation = GenerationConfig.from_pretrained(base) if known else GenerationConfig.from_model_config(model.config)
    generation.eos_token_id = end_tokens(tokenizer, generation.eos_token_id)
    if reads_images(model.config):
        generation.decoder_start_token_id = caption_start(model.config)
        shutil.copy(model_folder(encoder_section(recipe.model)) / "preprocessor_config.json", folder)
    generation.to_json_file(folder / "generation_config.json")
    for code in base.glob("*.py") if recipe.model.trust_remote_code else ():
        shutil.copy(code, folder)
