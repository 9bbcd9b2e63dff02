"""A run's model for llama.cpp and Ollama: merged, or as its base and an adapter."""

import re
import shlex
import shutil
from pathlib import Path

from peft import LoraConfig
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file

from safetune.checkpoint.saved import open_saved
from safetune.data.chat.stops import stop_tokens
from safetune.disk import new_folder, read_json, write_json
from safetune.errors import UserError
from safetune.export.side_files import write_serving_files
from safetune.model.adapters.init_from import saved_config
from safetune.model.adapters.tensors import ADAPTER_FILE, PREFIX, saved_tensors
from safetune.model.generation_config import generation_values
from safetune.model.hub import model_folder
from safetune.model.weights.formats.supported import released_format
from safetune.recipe.schema import Recipe
from safetune.resolve.job import Job
from safetune.results.llama_cpp import find_llama_cpp
from safetune.results.merge import merge, write_rounded_base
from safetune.results.modelfile import modelfile, ollama_can_prompt
from safetune.run import is_checkpoint

WEIGHT_FILES = (
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|onnx(_data)?|gguf|tflite|ot|npz|mlmodel)"
    r"(\.index\.json)?$"
)
MERGE_IT = "Leave --adapter out, so that it is merged."


def write_gguf(
    recipe: Recipe, source: Path, target: Path, checkout: str | Path | None, apart: bool, kind: str
) -> str:
    """Write model.gguf and a Modelfile into the new folder `target`. Returns how to serve them.

    `source` is a result or a checkpoint, and `kind` a type such as q4_k_m. With `apart`, model.gguf
    is the base, and the adapter goes in adapter.gguf.
    """
    kind = kind.lower()
    llama_cpp = find_llama_cpp(checkout, kind)
    job = _checked_job(recipe, source, apart)
    for_ollama = ollama_can_prompt(job.base.config.model_type, job.tokenizer, recipe.data)

    with new_folder(target, replace=False) as folder:
        scratch_model = folder / "transformers"
        scratch_adapter = folder / "peft"
        model = scratch_model
        if apart:
            write_plain_lora(source, scratch_adapter)
            _write_base(job, source, scratch_model)
            llama_cpp.convert_adapter(scratch_adapter, scratch_model, folder / "adapter.gguf")
        elif recipe.adapter.method == "none":
            model = source
        else:
            merge(recipe, source, scratch_model)
        llama_cpp.convert_model(model, folder / "model.gguf", kind, _end_of_turn(job))
        shutil.rmtree(scratch_model, ignore_errors=True)
        shutil.rmtree(scratch_adapter, ignore_errors=True)

        if for_ollama:
            stops = stop_tokens(job.tokenizer, generation_values(job.base).get("eos_token_id"))
            text = modelfile(job.tokenizer, recipe.data.prompt_template, stops, apart)
            (folder / "Modelfile").write_text(text, encoding="utf-8")
    return _how_to_serve(job, target, apart, for_ollama)


def write_plain_lora(source: Path, folder: Path) -> None:
    """Write the adapter with one scale for all layers, alpha over the rank, as llama.cpp needs.

    Any other scaling is multiplied into B.
    """
    config = saved_config(source)
    tensors = saved_tensors(source)
    has_only_factors = all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in tensors)
    is_lora = isinstance(config, LoraConfig) and not (config.use_dora or config.target_parameters)
    if not (is_lora and has_only_factors):
        raise UserError(
            "llama.cpp takes only plain LoRA on linear layers as an adapter, "
            f"and {source} is more. {MERGE_IT}"
        )

    values = {}
    for name, stored in tensors.items():
        values[name] = stored.whole().float()
        if name.endswith(".lora_B.weight"):
            layer = name.removeprefix(PREFIX).removesuffix(".lora_B.weight")
            values[name] = values[name] * _extra_scale(config, layer, rank=stored.shape[1])
    folder.mkdir()
    save_file(values, folder / ADAPTER_FILE)
    write_json(folder / "adapter_config.json", read_json(source / "adapter_config.json"))


def _extra_scale(config: LoraConfig, layer: str, rank: int) -> float:
    pattern = get_pattern_key(config.alpha_pattern, layer)
    scale = config.alpha_pattern.get(pattern, config.lora_alpha) / config.lora_alpha
    if config.use_rslora:
        scale *= rank**0.5
    return scale


def _checked_job(recipe: Recipe, source: Path, apart: bool) -> Job:
    """Return the job saved in `source`, if llama.cpp can serve it. `apart` is `--adapter`."""
    is_whole_model = recipe.adapter.method == "none"
    if is_whole_model and (apart or is_checkpoint(source)):
        raise UserError(f"{source} is no adapter's folder. Give a finished run, with no --adapter.")
    if apart and is_checkpoint(source):
        raise UserError(f"{source} is no adapter's folder. {MERGE_IT}")

    job = open_saved(recipe, source).as_trained()

    if not (job.modality.generates and job.modality.decoder_only):
        raise UserError(
            "llama.cpp and Ollama serve a decoder-only model that writes text, which this is not."
        )
    if apart and recipe.model.config:
        raise UserError(f"model.config changed the base, which an adapter cannot carry. {MERGE_IT}")
    return job


def _write_base(job: Job, source: Path, folder: Path) -> None:
    """Write the base as training saw it, with the tokenizer and the template that training used."""
    if job.recipe.model.quantize != "none" or released_format(job.base.config):
        write_rounded_base(job, source, folder)
        return
    folder.mkdir()
    for path in model_folder(job.recipe.model, weights=True).iterdir():
        if re.search(WEIGHT_FILES, path.name) or path.name == "config.json":
            (folder / path.name).symlink_to(path.resolve())
    write_serving_files(job.base, job.modality, job.tokenizer, folder)


def _end_of_turn(job: Job) -> int | None:
    """Return the token with which the chat template closes a turn, unless it is the end token."""
    other_stops = stop_tokens(job.tokenizer, None)[1:]
    return other_stops[0] if other_stops else None


def _how_to_serve(job: Job, folder: Path, has_adapter: bool, for_ollama: bool) -> str:
    lines = []
    if job.modality.towers():
        lines.append("It reads only text: llama.cpp takes a vision tower from a file of its own.")
    server = ["llama-server", "--jinja", "-m", str(folder / "model.gguf")]
    if has_adapter:
        server += ["--lora", str(folder / "adapter.gguf")]

    if for_ollama:
        create = shlex.join(["ollama", "create", "tuned", "-f", str(folder / "Modelfile")])
        lines.append("Serve it with either of:")
        lines.append(f"    {shlex.join(server)}")
        lines.append(f"    {create} && ollama run tuned")
    else:
        lines.append(
            "Ollama writes this family's prompts by a rule of its own, which is not training's. "
            "Serve it with:"
        )
        lines.append(f"    {shlex.join(server)}")
    return "\n".join(lines)
