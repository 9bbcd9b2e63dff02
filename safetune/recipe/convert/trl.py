"""The keys of TRL's command line, and its defaults where a file leaves one out."""

from safetune.recipe.convert.conversion import SourceFile, listed, source

# A file does not say which trainer it is for. These keys do, in this order.
TELLING = {"desirable_weight": "kto", "undesirable_weight": "kto", "center_rewards_coefficient": "reward"}
TELLING |= {"simpo_gamma": "simpo", "beta": "dpo", "label_smoothing": "dpo"}
LOSSES = {
    "sigmoid": "dpo",
    "robust": "dpo",
    "ipo": "ipo",
    "simpo": "simpo",
    "kto": "kto",
    "nll": "sft",
    "chunked_nll": "sft",
}
RATES = {"sft": 2e-5, "reward": 1e-4}


def from_trl(file: SourceFile) -> None:
    file.carry("model.path", "model_name_or_path", kind=str)
    file.carry("model.trust_remote_code", "trust_remote_code")
    if (revision := file.take("model_revision", "main")) != "main":
        file.recipe["model.revision"] = str(revision)
    if file.given.get("hub_model_id") and file.take("push_to_hub"):
        file.carry("push_to_hub", "hub_model_id")
    kind = _objective(file)
    if file.take("load_in_4bit"):
        file.four_bits(file.take("bnb_4bit_quant_type", "nf4"), file.take("use_bnb_nested_quant", False))
    if file.take("load_in_8bit"):
        file.eight_bits("load_in_8bit")
    if file.take("use_peft"):
        if not (targets := file.take("lora_target_modules")):
            file.remarks.append("No targets were named, so they are those that PEFT takes in most families.")
        names = listed(targets or ["q_proj", "v_proj"])
        settings = file.take("lora_r", 16), file.take("lora_alpha", 32), file.take("lora_dropout", 0.05)
        file.lora(*settings, None if names == ["all-linear"] else names)
    else:
        file.recipe["adapter.method"] = "none"
    _data(file, kind)
    file.batch(int(file.take("per_device_train_batch_size", 8)), int(file.take("gradient_accumulation_steps", 1)))
    file.training(rate=RATES.get(kind, 1e-6), epochs=3, schedule="linear")
    file.carry("memory.offload_activations", "activation_offloading", kind=bool)


def _objective(file: SourceFile) -> str:
    if file.given.keys() & {"reward_funcs", "num_generations", "reward_model_name_or_path"}:
        file.faults.append("It is for reinforcement learning, which is not among safetune's objectives.")
    loss = ",".join(listed(file.take("loss_type", [])))
    if loss and loss not in LOSSES:
        file.faults.append(f"loss_type: {loss} is not among safetune's objectives.")
    guess = LOSSES.get(loss) or next((kind for key, kind in TELLING.items() if file.given.get(key) is not None), "sft")
    kind = file.overrides.get("objective.kind", guess)
    if "objective.kind" not in file.overrides:
        file.remarks.append(
            f"Its keys are those of {kind}. For another trainer, convert it again with objective.kind=KIND."
        )
    if kind != "sft":
        file.recipe |= {"objective.kind": kind} | ({"objective.loss_type": loss} if loss == "robust" else {})
        for key in TELLING:
            file.carry(f"objective.{key}", key, kind=float)
        file.carry("objective.sft_weight", "cpo_alpha rpo_alpha", 1 if kind == "simpo" else None, float)
    return kind


def _data(file: SourceFile, kind: str) -> None:
    name, subset, mixed = file.take("dataset_name"), file.take("dataset_config"), file.take("datasets", [])
    splits = file.take("dataset_train_split"), file.take("dataset_test_split", "test")
    text = file.take("dataset_text_field")
    file.recipe |= {"data.columns": {"text": text}} if text not in (None, "text") else {}
    if mixed or name:
        sources = [source(each["path"], subset=each.get("name"), split=each.get("split")) for each in mixed]
        file.recipe["data.train"] = sources or [source(name, subset=subset, split=splits[0])]
    for key in sorted({key for each in mixed for key in each} - {"path", "name", "split"}):
        file.lose(f"datasets.{key}", "safetune has nothing like it")
    held_out = file.take("test_split_size") if mixed else name and [source(name, subset=subset, split=splits[1])]
    if held_out and file.given.get("eval_strategy", "no") not in ("no", False):
        file.recipe["data.eval"] = held_out
    file.carry("data.max_length", "max_length max_seq_length", 1024, int)
    file.carry("data.packing", "packing", kind=bool)
    file.recipe["data.too_long"] = "truncate"
    if str(file.given.get("chat_template_path")).endswith((".jinja", ".j2")):
        file.carry("data.template", "chat_template_path")
    if kind == "sft" and not file.take("assistant_only_loss"):
        file.lose("TRL's loss on all of a chat", "only the assistant's turns are supervised")
    if file.take("completion_only_loss") is False:
        file.lose("completion_only_loss", "prompts are never supervised. Give the rows as text to learn every token")
