"""Axolotl's keys, and its defaults where a file leaves one out."""

import re
from typing import Any

from pydantic import PositiveInt

from safetune.recipe.convert import adapter, trainer
from safetune.recipe.convert.axolotl_data import convert_data
from safetune.recipe.convert.base_model import ModelInfo
from safetune.recipe.convert.distillation import convert_axolotl_distillation
from safetune.recipe.convert.grpo import convert_grpo, convert_grpo_batch
from safetune.recipe.convert.source_file import NOT_AN_ADAPTER, NOT_AN_OBJECTIVE, SourceFile
from safetune.recipe.convert.trl_objective import convert_dpo_loss

DEFAULTS = trainer.ToolDefaults(learning_rate=2e-4, epochs=1, schedule="cosine")
DEFAULT_WARMUP_RATIO = 0.03
MAX_DEFAULT_WARMUP_STEPS = 100
HARMLESS_PLUGINS = {
    "cut_cross_entropy",
    "liger",
    "kernels",
    "expert_parallel",
    "swanlab",
    "lm_eval",
}
# Axolotl's examples have these keys, so users' files do too, but its schema does not.
NEVER_READ = (
    "adam_eps|eta_min|test_value|full_finetune|context_parapllel_size|max_prompt_len"
    "|max_packed_sequence_len|gptq_.*|torchdistx_path"
)
OBJECTIVE_KEYS = "rl_beta|dpo_.*|kto_.*|simpo_gamma|[cr]po_alpha|center_rewards_coefficient"


def from_axolotl(file: SourceFile, model: ModelInfo) -> None:
    """Take the keys of an Axolotl file, and fill in `file.recipe`."""
    # To Axolotl, a key that is null is the same as one that is left out.
    file.given = {key: value for key, value in file.given.items() if value is not None}
    _convert_model(file, model)
    if file.take("kd_trainer", bool):
        convert_axolotl_distillation(file)
    else:
        _convert_objective(file)
    _convert_quantization(file, model)
    _convert_adapter(file, model)
    _convert_vision_tower(file)
    convert_data(file, model)
    _convert_batch(file)
    _apply_warmup_rules(file)
    trainer.convert_training(file, DEFAULTS)
    file.carry("push_to_hub", "hub_model_id", str)
    _convert_offloading(file)
    _check_plugins(file)
    file.pass_over(NEVER_READ, "Axolotl does not read it either")


def _convert_model(file: SourceFile, model: ModelInfo) -> None:
    file.carry("model.revision", "revision_of_model", str)
    file.carry("model.trust_remote_code", "trust_remote_code", bool)
    file.carry("model.processor", "processor_kwargs", dict)
    if file.take("reinit_weights", bool):
        file.recipe["model.pretrained"] = False
    model_path = file.recipe["model.path"]
    for key in ("base_model_config", "tokenizer_config"):
        if file.take(key, str, model_path) != model_path:
            file.refuse(key, "the config and the tokenizer come from the model's own folder")
    config_changes = file.take("model_config overrides_of_model_config", dict, {})
    trainer.convert_router_loss(file, model, config_changes)
    if config_changes:
        file.recipe["model.config"] = config_changes


def _convert_objective(file: SourceFile) -> None:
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
        for name in ("desirable_weight", "undesirable_weight"):
            # Axolotl takes a weight of 0 to mean 1.
            file.recipe[f"objective.{name}"] = file.take(f"kto_{name}", float) or 1.0
    elif kind in ("grpo", "gdpo"):
        _convert_grpo(file, kind)
        return
    elif kind not in ("sft", "ipo", "orpo"):
        file.refuse(f"rl: {kind}", NOT_AN_OBJECTIVE)
        file.pass_over("trl|vllm|ebft", "they belong to that objective")
        return

    if kind != "sft":
        file.recipe["objective.kind"] = kind
    if kind == "dpo":
        file.carry("objective.label_smoothing", "dpo_label_smoothing", float)
    if kind not in ("sft", "reward"):
        _open_trl_section(file)
        file.carry("objective.beta", "trl.beta rl_beta dpo_beta orpo_alpha", float)
    if kind in ("dpo", "ipo") and file.take("dpo_use_weighting", bool):
        file.refuse("dpo_use_weighting", "every pair has the same weight")
    file.pass_over(OBJECTIVE_KEYS, f"Axolotl does not read it for {kind}")


def _open_trl_section(file: SourceFile) -> None:
    """Make the entries of `trl` keys of the file, so that any that is left over is refused."""
    for key, value in file.take("trl", dict, {}).items():
        if value is not None:
            file.given[f"trl.{key}"] = value


def _convert_grpo(file: SourceFile, kind: str) -> None:
    _open_trl_section(file)
    if kind == "gdpo":
        file.given.setdefault("trl.multi_objective_aggregation", "normalize_then_sum")
    # The section `vllm` starts Axolotl's own server, which is where the trainer looks by default.
    server = file.take("vllm", dict, {})
    for name in ("host", "port"):
        if server.get(name):
            file.given.setdefault(f"trl.vllm_server_{name}", server[name])
    convert_grpo(file, "trl.")


def _convert_quantization(file: SourceFile, model: ModelInfo) -> None:
    file.take("gptq", bool)  # the base's own config says so, and it is trained as it is
    bnb_options = file.take("bnb_config_kwargs", dict, {})
    quantize_experts = file.take("quantize_moe_experts", bool, default=False)
    if file.take("load_in_4bit", bool) or file.given.get("adapter") == "qlora":
        double_quant = bnb_options.get("bnb_4bit_use_double_quant", True)
        adapter.convert_4bit(
            file,
            model,
            quant_type=bnb_options.get("bnb_4bit_quant_type", "nf4"),
            double_quant=file.checked("bnb_4bit_use_double_quant", double_quant, bool),
            quantize_experts=quantize_experts,
        )
    if file.take("load_in_8bit", bool):
        adapter.remark_on_8bit(file, "load_in_8bit")


def _convert_adapter(file: SourceFile, model: ModelInfo) -> None:
    method = file.take("adapter", str)
    if not method:
        adapter.convert_full_fine_tuning(file)
        return
    if method not in ("lora", "qlora"):
        file.refuse(f"adapter: {method}", NOT_AN_ADAPTER)
        return

    targets = _take_targets(file)
    rank = file.take("lora_r", PositiveInt, 8)
    alpha = file.take("lora_alpha", float, rank)
    dropout = file.take("lora_dropout", float, 0)
    adapter.convert_lora(file, model, adapter.Lora(rank, alpha, dropout, targets))
    file.carry("adapter.init_from", "lora_model_dir", str)
    file.carry("adapter.exclude", "lora_exclude_modules", list[str])
    if file.given.get("peft_init_lora_weights") == "pissa":
        file.carry("adapter.init", "peft_init_lora_weights", str)


def _take_targets(file: SourceFile) -> adapter.Targets:
    modules = file.take("lora_target_modules", str | list[str]) or []
    if file.take("lora_target_linear", bool):
        if isinstance(modules, str):
            modules = [modules]
        if {"embed_tokens", "lm_head"} & set(modules):
            file.refuse(
                "lora_target_linear with lora_target_modules",
                "all-linear cannot be joined with the embedding or the head, so each layer has to "
                "be listed",
                settled_by="adapter.targets",
            )
        return adapter.Targets(modules, listed_linear=True)
    if modules == "all-linear":
        return adapter.Targets(all_linear=True)
    if isinstance(modules, str):
        return adapter.Targets(pattern=modules)
    return adapter.named_or_default_targets(file, modules)


def _convert_vision_tower(file: SourceFile) -> None:
    tower_is_frozen = file.take("freeze_mm_modules", bool)
    # These are regular expressions, such as `^model\.language_model.*`.
    patterns = file.given.get("unfrozen_parameters", [])
    unfrozen_modules = {re.sub(r"[\^\\]|\.?\*$", "", pattern) for pattern in patterns}
    if unfrozen_modules - {"embed_tokens"} == {"model.language_model", "lm_head"}:
        file.pass_over("unfrozen_parameters", "only the language model is trained")
        tower_is_frozen = True
    # `processor_type` is the key that makes Axolotl read images.
    if file.given.get("processor_type") and not tower_is_frozen:
        adapter.train_tower_unless_excluded(file)


def _convert_batch(file: SourceFile) -> None:
    rows_per_gpu = file.take("batch_size", PositiveInt)
    accumulation_steps = file.take("gradient_accumulation_steps", PositiveInt)
    micro_batch = file.take("micro_batch_size", PositiveInt, 1)
    if accumulation_steps is None:
        accumulation_steps = max((rows_per_gpu or micro_batch) // micro_batch, 1)

    context_parallel = file.take("context_parallel_size sequence_parallel_degree", PositiveInt, 1)
    tensor_parallel = file.take("tensor_parallel_size", PositiveInt, 1)
    gpus_per_replica = context_parallel * tensor_parallel
    data_parallel = file.take("dp_shard_size", PositiveInt, 1)
    data_parallel *= file.take("dp_replicate_size", PositiveInt, 1)
    if file.num_gpus is None and data_parallel > 1:
        file.num_gpus = data_parallel * gpus_per_replica
    if context_parallel > 1:
        file.recipe["zero.sequence_parallel"] = context_parallel
    trainer.convert_batch(file, micro_batch, accumulation_steps, gpus_per_replica)
    if file.is_grpo:
        convert_grpo_batch(file, "trl.")


def _apply_warmup_rules(file: SourceFile) -> None:
    """Rewrite the file's warm-up keys to those that Axolotl gives the Trainer.

    Axolotl warms up by default, and never for just one step. Its `warmup_steps` wins even at 0.
    """
    if "warmup_steps" in file.given:
        file.pass_over("warmup_ratio", "warmup_steps wins")
        if file.given["warmup_steps"] == 1:
            file.given["warmup_steps"] = 2
        return
    if "warmup_ratio" in file.given:
        return
    max_steps = file.checked("max_steps", file.given.get("max_steps", 0), int)
    if max_steps > 0:
        warmup_steps = int(DEFAULT_WARMUP_RATIO * max_steps)
        file.given["warmup_steps"] = min(warmup_steps, MAX_DEFAULT_WARMUP_STEPS)
    else:
        file.given["warmup_ratio"] = DEFAULT_WARMUP_RATIO
        file.remarks.append(
            "Axolotl's default warm-up is 3%, but at most 100 steps: see train.warmup_steps."
        )


def _convert_offloading(file: SourceFile) -> None:
    offloads = file.take("activation_offloading", Any) not in (None, False, "false")
    checkpointing = str(file.given.get("gradient_checkpointing"))
    if offloads or checkpointing.startswith("offload"):
        file.recipe["memory.offload_activations"] = True


def _check_plugins(file: SourceFile) -> None:
    for plugin in file.take("plugins", list[str], []):
        parts = plugin.split(".")
        what = f"plugins ({parts[-1]})"
        if HARMLESS_PLUGINS.intersection(parts):
            file.needless["it changes only how the run is computed or reported"].append(what)
        else:
            file.refuse(what, "safetune runs no plugins")
