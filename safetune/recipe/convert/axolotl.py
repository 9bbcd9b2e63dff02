"""Axolotl's keys, and its defaults where a file leaves one out."""

import re
from typing import Any

from pydantic import PositiveInt

from safetune.recipe.convert import adapter, trainer
from safetune.recipe.convert.axolotl_data import convert_data
from safetune.recipe.convert.base_model import BaseModel
from safetune.recipe.convert.source_file import SourceFile
from safetune.recipe.convert.trl import convert_dpo_loss

HARMLESS_PLUGINS = {
    "cut_cross_entropy",
    "liger",
    "kernels",
    "expert_parallel",
    "swanlab",
    "lm_eval",
}
# Its examples have these, so users' files do, but its schema does not.
NEVER_READ = (
    "adam_eps|eta_min|test_value|full_finetune|context_parapllel_size|max_prompt_len|max_packed_sequence_len"
    "|gptq_.*|torchdistx_path"
)
OBJECTIVE_KEYS = "rl_beta|dpo_.*|kto_.*|simpo_gamma|[cr]po_alpha|center_rewards_coefficient"


def from_axolotl(file: SourceFile, model: BaseModel) -> None:
    file.given = {
        key: value for key, value in file.given.items() if value is not None
    }  # as Axolotl does
    _model(file, model)
    _objective(file)
    _adapter(file, model)
    convert_data(file, model)
    _batch(file)
    _default_warmup(file)
    trainer.convert_training(file, trainer.Defaults(rate=2e-4, epochs=1, schedule="cosine"))
    file.carry("push_to_hub", "hub_model_id", str)
    offloads = file.take("activation_offloading", Any) not in (None, False, "false")
    if offloads or str(file.given.get("gradient_checkpointing")).startswith("offload"):
        file.recipe["memory.offload_activations"] = True
    for plugin in file.take("plugins", list[str], []):
        name = plugin.rpartition(".")[2]
        if HARMLESS_PLUGINS & set(plugin.split(".")):
            file.needless["it changes only how the run is computed or reported"].append(
                f"plugins ({name})"
            )
        else:
            file.refuse(f"plugins ({name})", "safetune runs no plugins")
    file.pass_over(NEVER_READ, "Axolotl does not read it either")


def _model(file: SourceFile, model: BaseModel) -> None:
    file.carry("model.revision", "revision_of_model", str)
    file.carry("model.trust_remote_code", "trust_remote_code", bool)
    file.carry("model.processor", "processor_kwargs", dict)
    if file.take("reinit_weights", bool):
        file.recipe["model.pretrained"] = False
    for key in "base_model_config", "tokenizer_config":
        if file.take(key, str, file.recipe["model.path"]) != file.recipe["model.path"]:
            file.refuse(key, "the config and the tokenizer come from the model's own folder")
    changes = file.take("model_config overrides_of_model_config", dict, {})
    trainer.convert_balancing(file, model, changes)
    if changes:
        file.recipe["model.config"] = changes


def _objective(file: SourceFile) -> None:
    kind = file.take("rl", str | bool) or "sft"
    if file.take("reward_model", bool):
        kind = "reward"
        file.pass_over("num_labels", "a reward model has one output")
        file.carry("objective.center_rewards_coefficient", "center_rewards_coefficient", float)
    elif kind == "dpo":
        kind = convert_dpo_loss(file, "dpo_loss_type", "dpo_loss_weights")
        file.carry("objective.sft_weight", "rpo_alpha", float)
    elif kind == "simpo":
        file.carry("objective.simpo_gamma", "simpo_gamma", float)
        file.carry("objective.sft_weight", "cpo_alpha", float, 1.0)
    elif kind == "kto":
        file.recipe["objective.desirable_weight"] = file.take("kto_desirable_weight", float) or 1.0
        file.recipe["objective.undesirable_weight"] = (
            file.take("kto_undesirable_weight", float) or 1.0
        )
    elif kind not in ("sft", "ipo", "orpo"):
        file.refuse(f"rl: {kind}", "it is not among safetune's objectives")
        file.pass_over("trl|vllm|ebft", "they belong to that objective")
        return

    if kind == "dpo":
        file.carry("objective.label_smoothing", "dpo_label_smoothing", float)
    if kind not in ("sft", "reward"):
        for_trl = file.take("trl", dict, {})
        file.given |= {f"trl.{key}": value for key, value in for_trl.items()}
        file.carry("objective.beta", "trl.beta rl_beta dpo_beta orpo_alpha", float)
    if kind != "sft":
        file.recipe["objective.kind"] = kind
    if kind in ("dpo", "ipo") and file.take("dpo_use_weighting", bool):
        file.refuse("dpo_use_weighting", "every pair has the same weight")
    file.pass_over(OBJECTIVE_KEYS, f"Axolotl does not read it for {kind}")


def _adapter(file: SourceFile, model: BaseModel) -> None:
    method = file.take("adapter", str)
    if file.take("gptq", bool):
        file.refuse(
            "gptq",
            "such a checkpoint cannot be sharded. Name the model in 16 bits, with adapter: qlora",
        )
    bits = file.take("bnb_config_kwargs", dict, {})
    experts = file.take("quantize_moe_experts", bool, False)
    if file.take("load_in_4bit", bool) or method == "qlora":
        double = file.checked(
            "bnb_4bit_use_double_quant", bits.get("bnb_4bit_use_double_quant", True), bool
        )
        adapter.four_bits(file, model, bits.get("bnb_4bit_quant_type", "nf4"), double, experts)
    if file.take("load_in_8bit", bool):
        adapter.eight_bits(file, "load_in_8bit")

    if not method:
        adapter.without_adapter(file)
    elif method in ("lora", "qlora"):
        _lora(file, model)
    else:
        file.refuse(f"adapter: {method}", "it is not among safetune's adapters")
    is_frozen = file.take("freeze_mm_modules", bool)
    unfrozen = [
        re.sub(r"[\^\\]|\.?\*$", "", pattern)
        for pattern in file.given.get("unfrozen_parameters", [])
    ]
    if set(unfrozen) - {"embed_tokens"} == {"model.language_model", "lm_head"}:
        file.pass_over("unfrozen_parameters", "only the language model is trained")
        is_frozen = True
    if file.given.get("processor_type") and not is_frozen:  # the key that makes Axolotl read images
        adapter.reach_the_tower(file)


def _lora(file: SourceFile, model: BaseModel) -> None:
    targets = file.take("lora_target_modules", str | list[str], [])
    also_named: set[str] = set()
    if file.take("lora_target_linear", bool):
        if isinstance(targets, list) and {"embed_tokens", "lm_head"} & set(targets):
            why = "all-linear cannot be joined with the embedding or the head, so each layer has to be listed"
            file.refuse("lora_target_linear with lora_target_modules", why, "adapter.targets")
        also_named = set(targets)
        targets = None
    elif not targets and not file.given.get("lora_target_parameters"):
        targets = adapter.default_targets(file)
    rank = file.take("lora_r", PositiveInt, 8)
    lora = adapter.Lora(
        rank, file.take("lora_alpha", float, rank), file.take("lora_dropout", float, 0), targets
    )
    adapter.convert_lora(file, model, lora)
    if model.peft_adapts_experts and also_named & adapter.MLP_LAYERS:
        adapter.adapt_experts(file, lora)
    file.carry("adapter.init_from", "lora_model_dir", str)
    file.carry("adapter.exclude", "lora_exclude_modules", list[str])
    if file.given.get("peft_init_lora_weights") == "pissa":
        file.carry("adapter.init", "peft_init_lora_weights", str)


def _batch(file: SourceFile) -> None:
    whole = file.take("batch_size", PositiveInt)
    accumulation = file.take("gradient_accumulation_steps", PositiveInt)
    micro_batch = file.take("micro_batch_size", PositiveInt, 1)
    if accumulation is None:
        accumulation = max((whole or micro_batch) // micro_batch, 1)
    context = file.take("context_parallel_size sequence_parallel_degree", PositiveInt, 1)
    sharing = context * file.take("tensor_parallel_size", PositiveInt, 1)
    replicas = file.take("dp_shard_size", PositiveInt, 1) * file.take(
        "dp_replicate_size", PositiveInt, 1
    )
    if file.num_gpus is None and replicas > 1:
        file.num_gpus = replicas * sharing
    if context > 1:
        file.recipe["zero.sequence_parallel"] = context
    trainer.convert_batch(file, micro_batch, accumulation, sharing)


def _default_warmup(file: SourceFile) -> None:
    """Unlike transformers, Axolotl warms up by default, never for just one step, and `warmup_steps: 0` wins."""
    if "warmup_steps" in file.given:
        file.pass_over("warmup_ratio", "warmup_steps wins")
        if file.given["warmup_steps"] == 1:
            file.given["warmup_steps"] = 2
    elif "warmup_ratio" not in file.given:
        steps = file.checked("max_steps", file.given.get("max_steps", 0), int)
        if steps > 0:
            file.given["warmup_steps"] = min(int(0.03 * steps), 100)
        else:
            file.given["warmup_ratio"] = 0.03
            file.remarks.append(
                "Axolotl's default warm-up is 3%, but at most 100 steps: see train.warmup_steps."
            )
