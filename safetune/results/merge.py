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
from safetune.disk import new_folder, write_model_files
from safetune.errors import UserError
from safetune.model import adapters
from safetune.model.base import encoder_section, find_sources, joining_modules
from safetune.model.four_bit import layers_to_quantize, round_trip
from safetune.model.hub import model_folder
from safetune.model.linear import use_sharded_linears
from safetune.model.skeleton import build_skeleton, reads_images
from safetune.model.weights import Stored, open_file
from safetune.recipe.schema import PROMPT_METHODS, Recipe
from safetune.training.checkpoint import FILES, Damaged, read_state
from safetune.training.setup import open_job, read_data
from safetune.workloads.captions import caption_start
from safetune.zero.state import WEIGHT


def merge(recipe: Recipe, source: Path, target: Path, dequantized: bool) -> str:
    """`source` is an adapter or a checkpoint. Returns a sentence on what was merged into what."""
    method, quantize = recipe.adapter.method, recipe.model.quantize
    from_checkpoint = source.parent.name == "checkpoints"
    if method == "none" or method in PROMPT_METHODS:
        why = (
            "is a whole model already" if method == "none" else "is a learnt prompt, which no weight can hold"
        )
        raise UserError(f"{source} {why}: there is nothing to merge.")
    if from_checkpoint and recipe.adapter.init == "pissa":
        raise UserError(f"{source} belongs on weights that PiSSA rewrote. Merge the finished run.")
    if dequantized and (quantize == "none" or recipe.adapter.init == "pissa"):
        raise UserError("--dequantized needs a run on a 4-bit base that PiSSA did not rewrite.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not empty. Merging never overwrites: give a new folder.")
    job = open_job(recipe, torch.device("cpu"))
    base, tokenizer = job.base, job.tokenizer
    if from_checkpoint:
        try:
            read_state(source)
        except Damaged as damage:
            raise UserError(f"{source} is damaged ({damage}).") from None
        read_data(job, progress=True)  # which leaves the run's template on the tokenizer
    else:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=recipe.model.trust_remote_code)

    model = build_skeleton(recipe.model, base.config, DTYPES[job.recipe.model.dtype])
    stored = find_sources(base, model, recipe.train.seed, print)
    tensors, modules = model.state_dict(keep_vars=True), dict(model.named_modules())
    use_sharded_linears(model)
    rounded = {f"{name}.weight" for name in layers_to_quantize(model)} if dequantized else set()
    settings = (
        recipe.adapter if from_checkpoint else recipe.adapter.model_copy(update={"init_from": str(source)})
    )
    joining = joining_modules(base, model)
    adapted, _ = adapters.add_adapters(
        model, adapters.adapter_config(settings, model, base.new_tokens, joining)
    )
    saved = open_file(source / FILES[WEIGHT]) if from_checkpoint else adapters.saved_tensors(source)
    learnt = {parameter: saved[name] for name, parameter in adapters.trainable_by_name(adapted).items()}
    layers = {layer.get_base_layer(): layer for layer in adapters.adapted_layers(adapted)}

    def changes(name: str) -> Any:
        """What an adapter put in place of this tensor: a saved copy, a layer to merge, or nothing."""
        owner = modules[name.rpartition(".")[0]]
        return saved.get(f"base_model.model.{name}") or layers.get(owner)

    def read(name: str) -> torch.Tensor:
        change, (path, _, attribute) = changes(name), name.rpartition(".")
        if isinstance(change, Stored):
            return change.whole()
        if change is None and name not in rounded:
            return stored[name].whole()
        weights = {
            key: stored[f"{path}.{key}"].whole() for key, _ in modules[path].named_parameters(recurse=False)
        }
        if f"{path}.weight" in rounded:
            flip = (lambda w: w.T) if isinstance(modules[path], Conv1D) else (lambda w: w)
            weights["weight"] = flip(
                round_trip(
                    flip(weights["weight"]).to(tensors[name].dtype), quantize, recipe.model.double_quant
                )
            )
        return (_merged(change, weights, learnt) if change else weights)[attribute]

    config = copy.deepcopy(base.config)
    names: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    # An adapter on one end of a tied weight parts it from the other.
    parted = any(
        changes(n) and not isinstance(changes(n), TrainableTokensLayer)
        for tied in names.values()
        for n in tied
        if tied[1:]
    )
    if parted:
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
    layout = {
        name: (t.shape, t.dtype) for t, tied in names.items() for name in (tied if parted else tied[:1])
    }
    with new_folder(target) as folder:
        write_model_files(folder, layout, read)
        vars(config).pop("quantization_config", None)
        config.architectures, config.dtype = [type(model).__name__], DTYPES[job.recipe.model.dtype]
        config.save_pretrained(folder)
        _save_the_rest(job.recipe, base.folder, model, tokenizer, folder)

    into = f"the weights of {recipe.model.path}"
    if dequantized or getattr(base.config, "quantization_config", None):
        return f"Merged into {into} as rounded to {quantize}, which is what training saw. The result is in {target}."
    other = f" Training saw them in {quantize}; --dequantized merges into those." * (quantize != "none")
    return f"Merged into {into}, unquantized.{other} The result is in {target}."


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
    generation = (
        GenerationConfig.from_pretrained(base) if known else GenerationConfig.from_model_config(model.config)
    )
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = list(
        dict.fromkeys(token for token in (tokenizer.eos_token_id, *ends) if token is not None)
    )
    if reads_images(model.config):
        generation.decoder_start_token_id = caption_start(model.config)
        shutil.copy(
            model_folder(encoder_section(recipe.model)) / "preprocessor_config.json"
            if recipe.model.encoder
            else base / "preprocessor_config.json",
            folder,
        )
    generation.to_json_file(folder / "generation_config.json")
    for code in base.glob("*.py") if recipe.model.trust_remote_code else ():
        shutil.copy(code, folder)
