"""The keys of TRL's command line and of the alignment handbook, with their defaults."""

import re

from pydantic import PositiveInt

from safetune.recipe.convert import adapter, trainer
from safetune.recipe.convert.base_model import ModelInfo, require_dense_if_unknown
from safetune.recipe.convert.grpo import convert_grpo_batch, leave_room_for_completions
from safetune.recipe.convert.source_file import SourceFile
from safetune.recipe.convert.trl_data import convert_sources
from safetune.recipe.convert.trl_objective import convert_objective

LEARNING_RATES = {"sft": 2e-5, "reward": 1e-4}
PREFERENCE_LEARNING_RATE = 1e-6
# The trainers for these objectives balance the routers of any mixture of experts by default.
BALANCING_OBJECTIVES = ("sft", "dpo", "ipo", "kto", "grpo")
DEFAULT_ROUTER_AUX_LOSS_COEF = 0.001
# Stands for `max_length: null` where the model's own limit is not known.
FALLBACK_MAX_LENGTH = 4096


def from_trl(file: SourceFile, model: ModelInfo) -> None:
    """Take the keys of a TRL file, and fill in `file.recipe`."""
    file.carry("model.trust_remote_code", "trust_remote_code", bool)
    revision = file.take("model_revision", str, "main")
    if revision != "main":
        file.recipe["model.revision"] = revision
    names_full_repository = "/" in str(file.given.get("hub_model_id"))
    if names_full_repository and file.take("push_to_hub", bool):
        file.carry("push_to_hub", "hub_model_id", str)

    kind = convert_objective(file)
    _convert_adapter(file, model)
    _convert_router_loss(file, model, kind)
    convert_sources(file)
    _convert_max_length(file, model)
    _convert_rows(file, kind)

    num_processes = file.take("num_processes", PositiveInt)
    file.num_gpus = file.num_gpus or num_processes
    trainer.convert_per_device_batch(file)
    if kind == "grpo":
        convert_grpo_batch(file)
    learning_rate = LEARNING_RATES.get(kind, PREFERENCE_LEARNING_RATE)
    trainer.convert_training(file, trainer.ToolDefaults(learning_rate, epochs=3, schedule="linear"))
    file.carry("memory.offload_activations", "activation_offloading", bool)


def _convert_adapter(file: SourceFile, model: ModelInfo) -> None:
    quant_type = file.take("bnb_4bit_quant_type", str, "nf4")
    double_quant = file.take("use_bnb_nested_quant", bool, default=False)
    if file.take("load_in_4bit", bool):
        adapter.convert_4bit(file, model, quant_type=quant_type, double_quant=double_quant)
    if file.take("load_in_8bit", bool):
        adapter.remark_on_8bit(file, "load_in_8bit")

    if file.take("use_peft", bool):
        lora = adapter.Lora(
            targets=_take_targets(file),
            rank=file.take("lora_r", PositiveInt, 16),
            alpha=file.take("lora_alpha", float, 32),
            dropout=file.take("lora_dropout", float, 0.05),
        )
        adapter.convert_lora(file, model, lora)
    else:
        adapter.convert_full_fine_tuning(file)

    if model.is_vision_language:
        adapter.train_tower_unless_excluded(file)
    elif "vision_config" in model.config:
        # Such a model is often trained on text alone, where adapter.train_tower is refused.
        file.remarks.append(
            "If the rows have images, TRL also trains the vision tower: set adapter.train_tower."
        )


def _take_targets(file: SourceFile) -> adapter.Targets:
    names = file.take_list("lora_target_modules")
    if names == ["all-linear"]:
        return adapter.Targets(all_linear=True)
    # TRL gives PEFT a single name as a regular expression.
    if len(names) == 1 and re.search(r"[*(\[|]", names[0]):
        return adapter.Targets(pattern=names[0])
    return adapter.named_or_default_targets(file, names)


def _convert_router_loss(file: SourceFile, model: ModelInfo, kind: str) -> None:
    weight = file.take("router_aux_loss_coef", float)
    if weight is None and kind in BALANCING_OBJECTIVES:
        require_dense_if_unknown(file, model, settled_by="train.router_aux_loss_coef")
        if model.mixture:
            weight = DEFAULT_ROUTER_AUX_LOSS_COEF
        if model.mixture and kind == "grpo":
            weight = model.text_config.get("router_aux_loss_coef", weight)
    if weight and not model.is_known_to_be_dense:
        file.recipe["train.router_aux_loss_coef"] = weight


def _convert_max_length(file: SourceFile, model: ModelInfo) -> None:
    is_unlimited = file.given.get("max_length") is None
    if file.is_grpo or (is_unlimited and "objective.max_new_tokens" in file.recipe):
        prompt_tokens = file.take("max_prompt_length", PositiveInt)
        if prompt_tokens:
            leave_room_for_completions(file, prompt_tokens)
    elif file.is_null("max_length"):
        del file.given["max_length"]
        limit = model.text_config.get("max_position_embeddings", FALLBACK_MAX_LENGTH)
        file.recipe["data.max_length"] = limit
        file.remarks.append(
            "max_length is null, but memory is planned for a length. Set that of your longest row."
        )
    else:
        file.carry("data.max_length", "max_length max_seq_length", int, 1024)
        file.remark_that_no_answer_is_cut()
    file.pass_over(
        "max_(prompt|completion)_length|packing_strategy", "rows are never cut or wrapped"
    )


def _convert_rows(file: SourceFile, kind: str) -> None:
    """Convert packing, the order of rows, the chat template and the loss mask."""
    file.pass_over("eos_token", "the token that closes a turn is found in the chat template")
    if file.take("packing", bool):
        file.recipe["data.packing"] = True
    default_sampling = "sequential" if kind == "kto" else "random"
    if file.take("train_sampling_strategy", str, default_sampling) == "sequential":
        file.recipe["data.shuffle"] = False

    dataset_options = file.take("dataset_kwargs", dict, {})
    for key, value in dataset_options.items():
        if key not in ("add_special_tokens", "append_concat_token"):
            file.given[f"dataset_kwargs.{key}"] = value  # to be judged with the leftover keys
    if dataset_options:
        reason = "a row has one start token, and ends as its template does"
        file.needless[reason].append("dataset_kwargs")

    file.carry("data.template", "chat_template", str)
    # Any other `chat_template_path` names a model to take the template and tokens from.
    if str(file.given.get("chat_template_path")).endswith((".jinja", ".j2")):
        file.carry("data.template", "chat_template_path", str)
    if kind == "sft":
        _convert_loss_mask(file)


def _convert_loss_mask(file: SourceFile) -> None:
    assistant_only = file.take("assistant_only_loss", bool)
    completion_only = file.take("completion_only_loss", bool)
    if assistant_only:
        return  # that is safetune's default
    if completion_only is False:
        file.recipe["data.supervise"] = "all"
    else:
        file.recipe["data.supervise"] = "chats"
