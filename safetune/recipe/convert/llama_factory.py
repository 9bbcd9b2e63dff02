"""LLaMA-Factory's keys, and its defaults where a file leaves one out."""

from pathlib import Path

from pydantic import NonNegativeFloat, PositiveInt

from safetune.recipe.convert import adapter, trainer
from safetune.recipe.convert.base_model import BaseModel, read_json
from safetune.recipe.convert.chat_format import convert_named_format
from safetune.recipe.convert.source_file import SourceFile, listed, source
from safetune.recipe.convert.trl import keep_answers_whole
from safetune.recipe.schema import Json

INFO = "dataset_info.json"
STAGES = {"sft": "sft", "pt": "sft", "rm": "reward", "kto": "kto"}
LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
ROLES = {"prompt": "prompt", "response": "completion", "messages": "messages", "images": "images"}
ROLES |= {"chosen": "chosen", "rejected": "rejected", "kto_tag": "label"}
ROLES |= {"query": "input", "history": "history", "system": "system", "tools": "tools"}
KNOWN_TAGS = {
    "role_tag": ("role", "from"),
    "content_tag": ("content", "value"),
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "system_tag": ("system",),
    "observation_tag": ("tool", "observation"),
    "function_tag": ("function_call",),
}


def from_llama_factory(file: SourceFile, model: BaseModel) -> None:
    trains = file.take("do_train", bool, not file.take("do_predict", bool))
    if not trains or file.given.get("export_dir") or not file.given.get("dataset"):
        file.refuse(
            "do_train", "the file trains nothing. See `safetune eval`, `generate` and `merge`"
        )
        file.given.clear()
        return
    stage = file.take("stage", str, "sft")
    _model(file, model)
    _adapter(file, model)
    _objective(file, stage)
    _data(file, model, stage)
    sharing = 1
    for key in (
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "context_parallel_size",
    ):
        sharing *= file.take(key, PositiveInt, 1)
    file.num_gpus = file.num_gpus or file.take("ray_num_workers", PositiveInt)
    trainer.convert_trainers_batch(file, sharing)
    trainer.convert_training(file, trainer.Defaults(rate=5e-5, epochs=3, schedule="linear"))


def _model(file: SourceFile, model: BaseModel) -> None:
    file.carry("model.revision", "model_revision", str)
    file.carry("model.trust_remote_code", "trust_remote_code", bool)
    if file.take("train_from_scratch", bool):
        file.recipe["model.pretrained"] = False
    tokens = listed(file.take("add_tokens", str | list[str], []))
    tokens += listed(file.take("add_special_tokens new_special_tokens", str | list[str], []))
    if tokens:
        file.recipe["model.new_tokens"] = tokens
    weight = file.take("moe_aux_loss_coef", float)
    if weight:
        file.recipe["train.router_aux_loss_coef"] = weight
    else:
        trainer.convert_balancing(file, model, {})


def _objective(file: SourceFile, stage: str) -> None:
    loss = file.take("pref_loss", str, "sigmoid")
    if stage == "dpo":
        kind = LOSSES.get(loss)
        what = f"pref_loss: {loss}"
    else:
        kind = STAGES.get(stage)
        what = f"stage: {stage}"
    if kind is None:
        file.refuse(what, "it is not among safetune's objectives")
    elif kind != "sft":
        file.recipe["objective.kind"] = kind

    if kind == "orpo":
        why = "its likelihood term covers the answer alone, and safetune's, like TRL's, the prompt too"
        file.refuse(what, why, "objective.kind")
    if kind in ("dpo", "ipo", "simpo", "orpo", "kto"):
        file.carry("objective.beta", "pref_beta", float)
    if kind in ("dpo", "ipo", "simpo"):
        file.carry("objective.sft_weight", "pref_ftx", float)
    if kind in ("orpo", "kto") and file.take("pref_ftx", float):
        file.refuse("pref_ftx", f"{kind} takes no added likelihood term")
    if kind == "dpo":
        file.carry("objective.label_smoothing", "dpo_label_smoothing", float)
    if kind == "simpo":
        file.carry("objective.simpo_gamma", "simpo_gamma", float)
    if kind == "kto":
        file.carry("objective.desirable_weight", "kto_chosen_weight", float)
        file.carry("objective.undesirable_weight", "kto_rejected_weight", float)
    if kind == "reward":
        file.recipe["objective.disable_dropout"] = False
    if kind in ("dpo", "ipo", "kto") and "adapter.init_from" in file.recipe:
        why = "its reference is the base without that adapter, and safetune's is the model as the run starts"
        file.refuse("adapter_name_or_path", why, "adapter.init_from")
    file.pass_over(
        "pref_(beta|ftx)|dpo_label_smoothing|simpo_gamma|kto_.*", f"it is not read for {what}"
    )


def _adapter(file: SourceFile, model: BaseModel) -> None:
    bits = file.take("quantization_bit", int)
    quantizer = file.take("quantization_method", str, "bnb")
    kind = file.take("quantization_type", str, "nf4")
    double = file.take("double_quantization", bool, True)
    if bits == 8:
        adapter.eight_bits(file, "quantization_bit 8")
    elif bits == 4 and quantizer in ("bnb", "bitsandbytes"):
        adapter.four_bits(file, model, kind, double)
    elif bits:
        why = "weights are quantized to bitsandbytes' 4 bits"
        file.refuse(f"quantization_method {quantizer} in {bits} bits", why, "model.quantize")

    method = file.take("finetuning_type", str, "lora")
    resizes = file.take("resize_vocab", bool)
    if method == "full":
        adapter.without_adapter(file)
    elif method == "lora":
        _lora(file, model)
        if resizes:
            file.recipe.setdefault("adapter.modules_to_save", ["embed_tokens", "lm_head"])
    else:
        file.refuse(f"finetuning_type: {method}", "it is not among safetune's adapters")

    trains_tower = not file.take("freeze_vision_tower", bool, True)
    trains_projector = not file.take("freeze_multi_modal_projector", bool, True)
    if trains_tower and trains_projector:
        file.recipe["adapter.train_tower"] = True
    elif trains_tower:
        file.refuse(
            "freeze_vision_tower",
            "the tower is trained only with its projector",
            "adapter.train_tower",
        )
    elif (
        trains_projector and method == "full"
    ):  # its LoRA passes the projector by, whatever this key says
        file.recipe["adapter.train_projector"] = True


def _lora(file: SourceFile, model: BaseModel) -> None:
    rank = file.take("lora_rank", PositiveInt, 8)
    targets: list[str] | None = listed(file.take("lora_target", str | list[str], "all"))
    if targets == ["all"]:
        targets = None
    alpha = file.take("lora_alpha", float) or 2 * rank
    adapter.convert_lora(
        file, model, adapter.Lora(rank, alpha, file.take("lora_dropout", float, 0), targets)
    )
    if file.take("pissa_init", bool):
        file.recipe["adapter.init"] = "pissa"
    file.pass_over(
        "pissa_(convert|iter)", "PiSSA takes its own decomposition, and is saved as plain LoRA"
    )
    earlier = listed(file.take("adapter_name_or_path", str | list[str], []))
    starts_anew = file.take("create_new_adapter", bool)
    if earlier[1:] or (earlier and starts_anew):
        file.refuse(
            "adapter_name_or_path",
            "adapters are not merged on loading. Merge them first",
            "model.path",
        )
    elif earlier:
        file.recipe["adapter.init_from"] = earlier[0]


def _data(file: SourceFile, model: BaseModel, stage: str) -> None:
    folder, info = _dataset_info(file)
    for ours, theirs in ("data.train", "dataset"), ("data.eval", "eval_dataset"):
        names = listed(file.take(theirs, str | list[str], []))
        if names:
            file.recipe[ours] = [_source(file, name, folder, info, stage) for name in names]
    size = file.take("val_size", NonNegativeFloat, 0)
    if size:
        file.recipe["data.eval"] = size
    file.carry("data.max_length", "cutoff_len", int, 2048)
    file.carry("data.max_rows", "max_samples", int)
    packs = file.take("packing", bool, stage == "pt")
    if (file.take("neat_packing", bool) or packs) and stage in ("sft", "pt"):
        file.recipe["data.packing"] = True
    if file.take("disable_shuffling", bool):
        file.recipe["data.shuffle"] = False
    if file.take("train_on_prompt", bool):
        file.recipe["data.supervise"] = "all"
    tokenized = file.take("tokenized_path", str)
    if tokenized and Path(tokenized).exists():
        file.refuse(
            "tokenized_path",
            "it is read in place of the data sets. To read those, add tokenized_path=null",
        )

    sources = [each for each in file.recipe["data.train"] if isinstance(each, dict)]
    file.carry("data.image_folder", "media_dir", str)
    pixels = file.take("image_max_pixels", int)
    if any("images" in each.get("columns", ()) for each in sources):
        file.recipe["data.max_pixels"] = pixels or 768 * 768
    elif pixels and not info:
        file.recipe["data.max_pixels"] = pixels

    template = file.take("template", str)
    if stage == "pt":
        return
    keep_answers_whole(file)
    if template == "empty":
        file.recipe["data.template"] = "none"
    elif template:
        convert_named_format(file, model, "template", template)


def _dataset_info(file: SourceFile) -> tuple[Path, Json]:
    """Its `dataset_dir` is from the folder that it was run in: this one, or one above the file."""
    name = file.take("dataset_dir", str, "data")
    if name.startswith(("REMOTE:", "ONLINE")):
        file.refuse(
            f"dataset_dir: {name}",
            "it is not on this machine. Download it, and add dataset_dir=FOLDER",
        )
        return Path(name), {}
    for above in Path(), *file.path.absolute().parents:
        if (above / name / INFO).is_file():
            return above / name, read_json(above / name / INFO)
    file.remarks.append(
        f"There is no {Path(name, INFO)} here, so each data set is taken to be a file of its name."
    )
    return Path(name), {}


def _source(file: SourceFile, name: str, folder: Path, info: Json, stage: str) -> str | Json:
    what = f"dataset: {name}"
    if name not in info:
        if info:
            file.refuse(what, f"{folder / INFO} does not have it")
        return str(folder / f"{name}.json")
    entry = info[name]
    columns = {}
    for key, column in entry.get("columns", {}).items():
        if column is None:
            continue
        if stage == "pt" and key == "prompt":
            columns["text"] = column
        elif key in ROLES:
            columns[ROLES[key]] = column
        else:
            file.refuse(what, f"its column {column} is for {key}, which safetune would not read")
    for key, tag in entry.get("tags", {}).items():
        if tag not in KNOWN_TAGS.get(key, ()):
            file.refuse(what, f"its messages have the tag {tag}. Rename it as OpenAI's are")
    for key in sorted(entry.keys() & {"folder", "num_samples"}):
        file.refuse(what, f"its {key} chooses rows in a way that safetune lacks", "data.train")
    if "hf_hub_url" in entry:
        return source(
            entry["hf_hub_url"],
            subset=entry.get("subset"),
            split=entry.get("split"),
            columns=columns,
        )
    if "file_name" not in entry:
        file.refuse(what, "it is neither a file nor on the Hugging Face hub", "data.train")
    return source(str(folder / entry.get("file_name", "")), columns=columns)
