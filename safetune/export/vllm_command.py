"""The commands that start vLLM: to serve a result, or to be a run's sampler."""

import json
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from safetune.disk import read_json
from safetune.modalities.text import Modality
from safetune.model.adapters.tensors import saved_tensors
from safetune.recipe.schema import PROMPT_METHODS, Recipe

# Model types whose class in vLLM 0.36 has `SupportsLoRA`, and finds its layers under transformers'
# names. A missing type only costs a merge, while a wrong one gives a server that does not start.
LORA_FAMILIES = {
    "cohere",
    "cohere2",
    "exaone4",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gemma4",
    "gemma4_text",
    "gpt_oss",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo",
    "olmo2",
    "olmo3",
    "phi3",
    "qwen2",
    "qwen2_5_vl",
    "qwen2_moe",
    "qwen2_vl",
    "qwen3",
    "qwen3_moe",
    "qwen3_vl",
    "smollm3",
}
LORA_LAYERS = {
    "q_proj",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "down_proj",
}
# vLLM refuses the first two, and reads none of the others, so it would serve another model.
UNSERVED_SETTINGS = "use_dora", "modules_to_save", "lora_bias", "rank_pattern", "alpha_pattern"
LORA_RANKS = 8, 16, 32, 64, 128, 256  # values of --max-lora-rank
VLLM_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}  # its LoRA kernels take no others
LOOPBACK_HOSTS = "localhost", "127.0.0.1", "::1"


def how_to_serve(recipe: Recipe, folder: Path, modality: Modality) -> str:
    """Return the lines that say how, or nothing if vLLM cannot serve the result even merged."""
    if recipe.adapter.method in PROMPT_METHODS or not modality.servable:
        return ""
    if recipe.adapter.method == "none":
        command = ["vllm", "serve", str(folder)]
    else:
        rank = _max_lora_rank(folder) if _is_lora_on_a_known_base(recipe, modality) else None
        if rank is None:
            merge = shlex.join(["safetune", "merge", str(folder), "merged"])
            return f"To serve it with vLLM, merge it first:\n    {merge}"
        command = _lora_command(recipe, folder, rank)
    if recipe.model.trust_remote_code:
        command.append("--trust-remote-code")
    return f"Serve it:\n    {shlex.join(command)}"


def how_to_start_sampler(recipe: Recipe) -> str:
    """Return the lines that say how to start the server that `objective.sampler` names."""
    model = recipe.model
    command = ["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "vllm", "serve", model.path]
    address = urlsplit(recipe.objective.sampler)
    if address.hostname in LOOPBACK_HOSTS:  # whoever reaches the server can load adapters
        command += ["--host", address.hostname]
    if address.port:
        command += ["--port", str(address.port)]
    if model.revision:
        command += ["--revision", model.revision]
    if model.dtype in VLLM_DTYPES:
        command += ["--dtype", VLLM_DTYPES[model.dtype]]
    if model.quantize == "nf4":
        command += ["--quantization", "bitsandbytes"]
    if model.config:
        command += ["--hf-overrides", json.dumps(model.config)]
    if model.trust_remote_code:
        command.append("--trust-remote-code")

    rank = max(recipe.adapter.r, recipe.adapter.expert_r or 0)
    if recipe.adapter.init == "pissa":  # as plain LoRA it also takes away what it began with
        rank *= 2
    max_rank = next((allowed for allowed in LORA_RANKS if allowed >= rank), rank)
    command += ["--enable-lora", "--max-lora-rank", str(max_rank)]
    if recipe.adapter.expert_r:
        command.append("--enable-mixed-moe-lora-format")
    command += ["--max-model-len", str(recipe.data.max_length)]
    command += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    return f"Start the server, on other GPUs than this job's, with:\n    {shlex.join(command)}"


def _is_lora_on_a_known_base(recipe: Recipe, modality: Modality) -> bool:
    model = recipe.model
    adapter = recipe.adapter
    if modality.config.model_type not in LORA_FAMILIES:
        return False
    # vLLM would take the base's weights, config and processor without these changes.
    if model.quantize != "none" or model.new_tokens or model.config or model.processor:
        return False
    if adapter.train_tower:  # vLLM skips a tower's adapters
        return False
    return adapter.method == "lora"


def _max_lora_rank(folder: Path) -> int | None:
    """Return the value for --max-lora-rank, or None if vLLM cannot load this adapter.

    Only the adapter's files tell: its targets may match any layer, and `adapter.init_from` brings
    settings that a recipe does not have.
    """
    config = read_json(folder / "adapter_config.json")
    if any(config.get(key) for key in UNSERVED_SETTINGS) or config.get("bias", "none") != "none":
        return None
    largest = 0
    for name, stored in saved_tensors(folder).items():
        layer, matrix, _ = name.split(".")[-3:]
        if layer not in LORA_LAYERS or matrix not in ("lora_A", "lora_B"):
            return None
        if matrix == "lora_A":
            largest = max(largest, stored.shape[0])
    return next((rank for rank in LORA_RANKS if rank >= largest), None)


def _lora_command(recipe: Recipe, folder: Path, rank: int) -> list[str]:
    command = ["vllm", "serve", recipe.model.path]
    if recipe.model.revision:  # the tokenizer inherits it, which does no harm to a folder
        command += ["--revision", recipe.model.revision]
    # The base's own files lack training's chat template, and the token that closes a turn in it.
    command += ["--tokenizer", str(folder), "--generation-config", str(folder)]
    command += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={folder}"]
    return command
