"""Axolotl's keys, and its defaults where a file leaves one out."""

from pathlib import Path

from safetune.recipe.convert.conversion import SourceFile, source
from safetune.recipe.schema import Json

INSTRUCTED = "### Instruction:\n{prompt}\n\n### Response:\n"
ALPACA = "the prompts have the same headings, without its opening sentence and its heading for an input"
FIELDS = {
    "field_messages": "messages",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_prompt": "prompt",
}
FIELDS |= {"field_instruction": "prompt", "field_output": "completion", "field_completion": "completion"}
FIELDS |= {"field_label": "label", "field": "text", "field_images": "images"}
KNOWN_NAMES = {"role", "from", "content", "value", "thinking", "reasoning", "reasoning_content"}
PREFERENCE_TYPES = "default", "argilla", "argilla_chat", "ultra", "icr", "prompt_pairs"
KERNELS = "cut_cross_entropy", "liger", "kernels", "expert_parallel"


def from_axolotl(file: SourceFile) -> None:
    file.carry("model.path", "base_model", kind=str)
    file.carry("model.revision", "revision_of_model", kind=str)
    file.carry("model.trust_remote_code", "trust_remote_code")
    file.carry("model.config", "model_config overrides_of_model_config")
    file.carry("model.new_tokens", "tokens")
    file.carry("push_to_hub", "hub_model_id")
    _objective(file)
    _adapter(file)
    _data(file)
    micro_batch, whole = int(file.take("micro_batch_size", 1)), file.take("batch_size")
    accumulation = int(file.take("gradient_accumulation_steps") or (whole or micro_batch) // micro_batch)
    file.batch(micro_batch, accumulation, int(file.take("context_parallel_size sequence_parallel_degree", 1)))
    file.training(rate=2e-4, epochs=1, schedule="cosine", warmup_ratio=0.03)
    if file.take("activation_offloading") or str(file.given.get("gradient_checkpointing")).startswith("offload"):
        file.recipe["memory.offload_activations"] = True
    if file.given.get("evals_per_epoch") == 1 or (file.given.get("evals_per_epoch") and "data.eval" not in file.recipe):
        file.needless.setdefault("held-out rows, if there are any, are evaluated after each epoch", []).append(
            "evals_per_epoch"
        )
        file.take("evals_per_epoch")
    for plugin in file.take("plugins", []):
        notes = file.needless if any(f".{name}." in plugin for name in KERNELS) else file.lost
        notes.setdefault("safetune runs no plugins", []).append(f"plugins ({plugin.rpartition('.')[2]})")


def _objective(file: SourceFile) -> None:
    kind = "reward" if file.take("reward_model") else file.take("rl", "sft")
    if kind not in ("sft", "dpo", "ipo", "simpo", "orpo", "kto", "reward"):
        file.faults.append(f"rl: {kind} is not among safetune's objectives.")
    elif kind != "sft":
        file.recipe["objective.kind"] = kind
        keys = {
            "beta": "rl_beta dpo_beta orpo_alpha",
            "label_smoothing": "dpo_label_smoothing",
            "simpo_gamma": "simpo_gamma",
        }
        keys |= {"sft_weight": "rpo_alpha cpo_alpha", "center_rewards_coefficient": "center_rewards_coefficient"}
        keys |= {"desirable_weight": "kto_desirable_weight", "undesirable_weight": "kto_undesirable_weight"}
        for ours, theirs in keys.items():
            file.carry(f"objective.{ours}", theirs, kind=float)


def _adapter(file: SourceFile) -> None:
    method, bits = file.take("adapter"), file.take("bnb_config_kwargs", {})
    if file.take("gptq"):
        file.faults.append("gptq: such a checkpoint cannot be sharded. Name the model in 16 bits, with adapter: qlora.")
    if file.take("load_in_4bit") or method == "qlora":
        file.four_bits(bits.get("bnb_4bit_quant_type", "nf4"), bits.get("bnb_4bit_use_double_quant", True))
        file.carry("model.quantize_experts", "quantize_moe_experts")
    if file.take("load_in_8bit"):
        file.eight_bits("load_in_8bit")
    if method is None:
        file.recipe["adapter.method"] = "none"
    elif method in ("lora", "qlora"):
        every, targets = file.take("lora_target_linear"), file.take("lora_target_modules", [])
        if every and (more := {"embed_tokens", "lm_head"} & set(targets)):
            file.lose(
                f"lora_target_modules ({', '.join(sorted(more))})",
                "list them with the linear layers in adapter.targets",
            )
        if not (every or targets or file.given.get("lora_target_parameters")):
            targets = ["q_proj", "v_proj"]
            file.remarks.append("No targets were named, so they are those that PEFT takes in most families.")
        rank = file.take("lora_r", 8)
        file.lora(rank, file.take("lora_alpha", rank), file.take("lora_dropout", 0), None if every else targets)
        file.carry("adapter.init_from", "lora_model_dir")
    else:
        file.faults.append(f"adapter: {method} is not among safetune's adapters.")


def _data(file: SourceFile) -> None:
    trained, held_out = file.take("datasets pretraining_dataset", []), file.take("test_datasets", [])
    kinds = {str(each.get("type")).partition(":")[0] for each in trained}
    file.recipe["data.train"] = [_source(file, dict(each)) for each in trained]
    fraction = file.take("val_set_size", 0)
    if held_out or 0 < fraction < 1:
        file.recipe["data.eval"] = [_source(file, dict(each)) for each in held_out] or float(fraction)
    elif fraction:
        file.lose("val_set_size", "data.eval takes a fraction, not a number of rows")
    file.carry("data.max_length", "sequence_len", 512, int)
    file.recipe["data.too_long"] = {"drop": "drop", "truncate": "truncate", "raise": "auto"}[
        file.take("excess_length_strategy", "drop")
    ]
    if "objective.kind" not in file.recipe:
        file.carry("data.packing", "sample_packing", kind=bool)
    if kinds == {"alpaca"}:
        file.recipe |= {"data.template": "none", "data.prompt_template": INSTRUCTED}
        file.lose("datasets.type alpaca", ALPACA)
    elif "alpaca" in kinds:
        file.lose("datasets.type alpaca", "beside other types, its rows go through the chat template")
    template, jinja = file.take("chat_template", "tokenizer_default"), file.take("chat_template_jinja")
    if jinja and len(jinja) < 256 and Path(jinja).is_file():
        file.recipe["data.template"] = jinja
    elif jinja or not template.startswith("tokenizer_default"):
        file.lose(
            f"chat_template {template}",
            "the tokenizer's own is used, or else a plain one. data.template takes a Jinja file",
        )
    special = file.take("special_tokens", {})
    if set(special) - {"pad_token"}:
        file.lose("special_tokens", "the tokenizer's own are used. model.new_tokens adds others")
    elif special:
        file.needless.setdefault("training needs no padding token", []).append("special_tokens")
    if file.take("eot_tokens"):
        file.needless.setdefault("the token that closes a turn is found in the chat template", []).append("eot_tokens")
    if file.take("train_on_inputs"):
        file.lose("train_on_inputs", "prompts are never supervised. Give the rows as text to learn every token")


def _source(file: SourceFile, dataset: Json) -> str | Json:
    path, kind = str(dataset.pop("path")), dataset.pop("type", None)
    if isinstance(kind, dict):  # its own names for the columns
        dataset, kind = dataset | kind, "chat_template"
    family, _, variant = str(kind).replace(":", ".").partition(".")
    is_preference = "objective.kind" in file.recipe and variant in PREFERENCE_TYPES
    if is_preference and family != "chat_template":
        file.lose(
            f"datasets.type {kind}",
            "its columns are read by their names, and laid out by the tokenizer's chat template",
        )
    elif kind is not None and family not in ("alpaca", "chat_template", "sharegpt", "completion", "pretrain"):
        file.faults.append(f"datasets: {path} has the type {kind}, which is code of Axolotl's or your own.")
    columns = {role: dataset.pop(key) for key, role in FIELDS.items() if dataset.get(key)}
    names = [
        *dataset.pop("message_property_mappings", {}).values(),
        *(
            dataset.pop(key, "role")
            for key in ("message_field_role", "message_field_content", "field_thinking", "template_thinking_key")
        ),
    ]
    if other := set(names) - KNOWN_NAMES:
        file.faults.append(f"datasets: the messages of {path} have the key {min(other)}. Rename it role or content.")
    if all(own == [role] for role, own in dataset.get("roles", {}).items()):
        dataset.pop("roles", None)
    if dataset.get("roles_to_train") == ["assistant"]:
        del dataset["roles_to_train"]
    dataset.pop("ds_type", None)
    files, split = dataset.pop("data_files", None), dataset.pop("split", None)
    files = [files] if isinstance(files, str) else files or []
    if len(files) == 1 and (path in ("json", "csv", "parquet", "text") or Path(path).is_dir()):
        path = str(Path(path, files[0]) if Path(path).is_dir() else files[0])
    elif files:
        file.faults.append(f"datasets: {path} has data_files. Download them, and name the files themselves.")
    is_file = Path(path).suffix in (".json", ".jsonl", ".csv", ".parquet", ".txt")
    found = source(
        path, subset=dataset.pop("name", None), split=None if is_file and split == "train" else split, columns=columns
    )
    for key in (key for key, value in dataset.items() if value is not None):
        file.lose(f"datasets.{key}", "safetune has nothing like it")
    return found
