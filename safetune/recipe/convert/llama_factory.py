"""LLaMA-Factory's keys, and its defaults where a file leaves one out."""

from pydantic import PositiveInt

from safetune.recipe.convert import adapter, trainer
from safetune.recipe.convert.base_model import ModelInfo
from safetune.recipe.convert.llama_factory_data import convert_data
from safetune.recipe.convert.source_file import NOT_AN_ADAPTER, NOT_AN_OBJECTIVE, SourceFile

DEFAULTS = trainer.ToolDefaults(learning_rate=5e-5, epochs=3, schedule="linear")
KIND_BY_STAGE = {"sft": "sft", "pt": "sft", "rm": "reward", "kto": "kto"}
# The stage `dpo` covers several objectives.
KIND_BY_PREF_LOSS = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
MODEL_PARALLEL_KEYS = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
)


def from_llama_factory(file: SourceFile, model: ModelInfo) -> None:
    """Take the keys of a LLaMA-Factory file, and fill in `file.recipe`."""
    predicts = file.take("do_predict", bool)
    trains = file.take("do_train", bool, default=not predicts)
    if not trains or file.given.get("export_dir") or not file.given.get("dataset"):
        file.refuse(
            "do_train", "the file trains nothing. See `safetune eval`, `generate` and `merge`"
        )
        file.given.clear()
        return

    stage = file.take("stage", str, "sft")
    _convert_model(file, model)
    _convert_quantization(file, model)
    _convert_adapter(file, model)
    _convert_objective(file, stage)
    convert_data(file, model, is_pretraining=stage == "pt", can_pack=stage in ("sft", "pt"))

    gpus_per_replica = 1
    for key in MODEL_PARALLEL_KEYS:
        gpus_per_replica *= file.take(key, PositiveInt, 1)
    if not file.num_gpus:
        file.num_gpus = file.take("ray_num_workers", PositiveInt)
    trainer.convert_per_device_batch(file, gpus_per_replica)
    trainer.convert_training(file, DEFAULTS)


def _convert_model(file: SourceFile, model: ModelInfo) -> None:
    file.carry("model.revision", "model_revision", str)
    file.carry("model.trust_remote_code", "trust_remote_code", bool)
    if file.take("train_from_scratch", bool):
        file.recipe["model.pretrained"] = False
    new_tokens = file.take_list("add_tokens")
    new_tokens += file.take_list("add_special_tokens new_special_tokens")
    if new_tokens:
        file.recipe["model.new_tokens"] = new_tokens
    router_loss_weight = file.take("moe_aux_loss_coef", float)
    if router_loss_weight:
        file.recipe["train.router_aux_loss_coef"] = router_loss_weight
    else:
        trainer.convert_router_loss(file, model, config_changes={})


def _convert_objective(file: SourceFile, stage: str) -> None:
    pref_loss = file.take("pref_loss", str, "sigmoid")
    if stage == "dpo":
        kind = KIND_BY_PREF_LOSS.get(pref_loss)
        chosen_by = f"pref_loss: {pref_loss}"
    else:
        kind = KIND_BY_STAGE.get(stage)
        chosen_by = f"stage: {stage}"

    if kind is None:
        file.refuse(chosen_by, NOT_AN_OBJECTIVE)
    elif kind != "sft":
        file.recipe["objective.kind"] = kind
    if kind == "orpo":
        file.refuse(
            chosen_by,
            "its likelihood term covers the answer alone, and safetune's, like TRL's, the prompt "
            "too",
            settled_by="objective.kind",
        )
    if kind == "reward":
        file.recipe["objective.disable_dropout"] = False
    if kind in ("dpo", "ipo", "simpo", "orpo", "kto"):
        _convert_preference_loss(file, kind)
    file.pass_over(
        "pref_(beta|ftx)|dpo_label_smoothing|simpo_gamma|kto_.*", f"it is not read for {chosen_by}"
    )


def _convert_preference_loss(file: SourceFile, kind: str) -> None:
    file.carry("objective.beta", "pref_beta", float)
    if kind in ("dpo", "ipo", "simpo"):
        file.carry("objective.sft_weight", "pref_ftx", float)
    elif file.take("pref_ftx", float):
        file.refuse("pref_ftx", f"{kind} takes no added likelihood term")

    if kind == "dpo":
        file.carry("objective.label_smoothing", "dpo_label_smoothing", float)
    elif kind == "simpo":
        file.carry("objective.simpo_gamma", "simpo_gamma", float)
    elif kind == "kto":
        file.carry("objective.desirable_weight", "kto_chosen_weight", float)
        file.carry("objective.undesirable_weight", "kto_rejected_weight", float)

    if kind in ("dpo", "ipo", "kto") and "adapter.init_from" in file.recipe:
        file.refuse(
            "adapter_name_or_path",
            "its reference is the base without that adapter, and safetune's is the model as the "
            "run starts",
            settled_by="adapter.init_from",
        )


def _convert_quantization(file: SourceFile, model: ModelInfo) -> None:
    bits = file.take("quantization_bit", int)
    quantizer = file.take("quantization_method", str, "bnb")
    quant_type = file.take("quantization_type", str, "nf4")
    double_quant = file.take("double_quantization", bool, default=True)
    if bits == 8:
        adapter.remark_on_8bit(file, "quantization_bit 8")
    elif bits == 4 and quantizer in ("bnb", "bitsandbytes"):
        adapter.convert_4bit(file, model, quant_type=quant_type, double_quant=double_quant)
    elif bits:
        file.refuse(
            f"quantization_method {quantizer} in {bits} bits",
            "weights are quantized to bitsandbytes' 4 bits",
            settled_by="model.quantize",
        )


def _convert_adapter(file: SourceFile, model: ModelInfo) -> None:
    method = file.take("finetuning_type", str, "lora")
    # Adding tokens turns `resize_vocab` on.
    resizes_vocab = file.take("resize_vocab", bool) or "model.new_tokens" in file.recipe
    if method == "full":
        adapter.convert_full_fine_tuning(file)
    elif method == "lora":
        _convert_lora(file, model)
        if resizes_vocab:
            file.recipe.setdefault("adapter.modules_to_save", ["embed_tokens", "lm_head"])
    else:
        file.refuse(f"finetuning_type: {method}", NOT_AN_ADAPTER)

    trains_tower = not file.take("freeze_vision_tower", bool, default=True)
    trains_projector = not file.take("freeze_multi_modal_projector", bool, default=True)
    if trains_tower and trains_projector:
        file.recipe["adapter.train_tower"] = True
    elif trains_tower:
        file.refuse(
            "freeze_vision_tower",
            "the tower is trained only with its projector",
            settled_by="adapter.train_tower",
        )
    elif trains_projector and method == "full":
        # LLaMA-Factory's LoRA skips the projector, whatever this key says.
        file.recipe["adapter.train_projector"] = True


def _convert_lora(file: SourceFile, model: ModelInfo) -> None:
    rank = file.take("lora_rank", PositiveInt, 8)
    alpha = file.take("lora_alpha", float) or 2 * rank
    dropout = file.take("lora_dropout", float, 0)
    names = file.take_list("lora_target", default="all")
    targets = adapter.Targets(names)
    if names == ["all"]:
        targets = adapter.Targets(listed_linear=True)
    adapter.convert_lora(file, model, adapter.Lora(rank, alpha, dropout, targets))

    if file.take("pissa_init", bool):
        file.recipe["adapter.init"] = "pissa"
    file.pass_over(
        "pissa_(convert|iter)", "PiSSA takes its own decomposition, and is saved as plain LoRA"
    )

    earlier_adapters = file.take_list("adapter_name_or_path")
    creates_new_adapter = file.take("create_new_adapter", bool)
    if not earlier_adapters:
        return
    # LLaMA-Factory merges every adapter into the base, except a last one that it trains on.
    if len(earlier_adapters) > 1 or creates_new_adapter:
        file.refuse(
            "adapter_name_or_path",
            "adapters are not merged on loading. Merge them first",
            settled_by="model.path",
        )
    else:
        file.recipe["adapter.init_from"] = earlier_adapters[0]
