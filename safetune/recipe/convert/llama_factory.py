"""LLaMA-Factory's keys, and its defaults where a file leaves one out."""

import json
from pathlib import Path

from safetune.errors import UserError
from safetune.recipe.convert.conversion import SourceFile, listed, source
from safetune.recipe.files import read_text
from safetune.recipe.schema import Json

INFO = "dataset_info.json"
STAGES = {"sft": "sft", "pt": "sft", "rm": "reward", "kto": "kto"}
LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
ROLES = {"prompt": "prompt", "response": "completion", "messages": "messages", "images": "images"}
ROLES |= {"chosen": "chosen", "rejected": "rejected", "kto_tag": "label"}
READ_BY_NAME = {"query": ("input", "context"), "history": ("history",), "system": ("system",), "tools": ("tools",)}
KNOWN_TAGS = {
    "role",
    "from",
    "content",
    "value",
    "user",
    "human",
    "assistant",
    "gpt",
    "system",
    "tool",
    "observation",
    "function_call",
}


def from_llama_factory(file: SourceFile) -> None:
    if file.take("do_predict") or file.given.get("export_dir") or not file.given.get("dataset"):
        file.faults.append("It trains nothing. See `safetune eval`, `safetune generate` and `safetune merge`.")
    file.carry("model.path", "model_name_or_path", kind=str)
    file.carry("model.revision", "model_revision", kind=str)
    file.carry("model.trust_remote_code", "trust_remote_code")
    file.carry("model.new_tokens", "add_tokens add_special_tokens", kind=listed)
    stage = file.take("stage", "sft")
    _objective(file, stage)
    _adapter(file)
    _data(file, stage)
    file.batch(int(file.take("per_device_train_batch_size", 8)), int(file.take("gradient_accumulation_steps", 1)))
    file.training(rate=5e-5, epochs=3, schedule="linear")


def _objective(file: SourceFile, stage: str) -> None:
    loss = file.take("pref_loss", "sigmoid")
    if (kind := LOSSES.get(loss) if stage == "dpo" else STAGES.get(stage)) is None:
        file.faults.append(
            f"{f'pref_loss: {loss}' if stage == 'dpo' else f'stage: {stage}'} is not among safetune's objectives."
        )
    elif kind != "sft":
        file.recipe["objective.kind"] = kind
        keys = {
            "beta": "pref_beta",
            "sft_weight": "pref_ftx",
            "label_smoothing": "dpo_label_smoothing",
            "simpo_gamma": "simpo_gamma",
        }
        keys |= {"desirable_weight": "kto_chosen_weight", "undesirable_weight": "kto_rejected_weight"}
        for ours, theirs in keys.items():
            file.carry(f"objective.{ours}", theirs, kind=float)


def _adapter(file: SourceFile) -> None:
    bits, quantizer = file.take("quantization_bit"), file.take("quantization_method", "bnb")
    if bits == 4:
        file.four_bits(file.take("quantization_type", "nf4"), file.take("double_quantization", True))
        if quantizer not in ("bnb", "bitsandbytes"):
            file.lose(f"quantization_method {quantizer}", "bitsandbytes' 4 bits take its place")
    elif bits:
        file.eight_bits(f"quantization_bit {bits}")
    if (method := file.take("finetuning_type", "lora")) == "full":
        file.recipe["adapter.method"] = "none"
    elif method == "lora":
        rank, targets = int(file.take("lora_rank", 8)), listed(file.take("lora_target", "all"))
        file.lora(
            rank,
            file.take("lora_alpha", 2 * rank),
            file.take("lora_dropout", 0),
            None if targets == ["all"] else targets,
        )
        file.recipe |= {"adapter.init": "pissa"} if file.take("pissa_init") else {}
        file.carry("adapter.init_from", "adapter_name_or_path")
        if file.take("pissa_convert"):
            file.needless.setdefault("PiSSA is always saved as plain LoRA", []).append("pissa_convert")
    else:
        file.faults.append(f"finetuning_type: {method} is not among safetune's adapters.")
    file.recipe |= {} if file.take("freeze_vision_tower", True) else {"adapter.train_tower": True}
    file.recipe |= {} if file.take("freeze_multi_modal_projector", True) else {"adapter.train_projector": True}


def _data(file: SourceFile, stage: str) -> None:
    folder, info = _dataset_info(file)
    for ours, theirs in ("data.train", "dataset"), ("data.eval", "eval_dataset"):
        if names := file.take(theirs):
            file.recipe[ours] = [_source(file, name, folder, info, stage) for name in listed(names)]
    if 0 < (fraction := file.take("val_size", 0)) < 1:
        file.recipe["data.eval"] = float(fraction)
    elif fraction:
        file.lose("val_size", "data.eval takes a fraction, not a number of rows")
    file.carry("data.max_length", "cutoff_len", 2048, int)
    file.carry("data.max_rows", "max_samples", kind=int)
    file.carry("data.packing", "packing neat_packing", stage == "pt" or None, bool)
    file.recipe["data.too_long"] = "truncate"
    if not info or any(
        "images" in each.get("columns", ()) for each in file.recipe.get("data.train", ()) if isinstance(each, dict)
    ):
        file.carry("data.max_pixels", "image_max_pixels", 768 * 768 if info else None, int)
    template = file.take("template")
    if stage != "pt":
        file.recipe["data.template"] = "chat"
        file.lose(
            f"template {template}", "the tokenizer's own is used, or else a plain one. data.template takes a Jinja file"
        )
    if file.take("train_on_prompt"):
        file.lose("train_on_prompt", "prompts are never supervised. Give the rows as text to learn every token")


def _dataset_info(file: SourceFile) -> tuple[Path, Json]:
    """Its `dataset_dir` is from the folder that it was run in: this one, or one above the file."""
    name = str(file.take("dataset_dir", "data"))
    if name.startswith(("REMOTE:", "ONLINE")):
        file.faults.append(f"dataset_dir: {name} is not on this machine. Download it, and name that folder.")
    for folder in (above / name for above in (Path(), *file.path.absolute().parents)):
        if (folder / INFO).is_file():
            try:
                return folder, dict(json.loads(read_text(folder / INFO)))
            except (ValueError, TypeError) as error:
                raise UserError(f"{folder / INFO} is not JSON ({error}).") from None
    file.lose(
        "dataset", f"there is no {Path(name, INFO)} here, so the files' names and columns are guessed. Check data.train"
    )
    return Path(name), {}


def _source(file: SourceFile, name: str, folder: Path, info: Json, stage: str) -> str | Json:
    if name not in info:
        file.faults += [f"dataset: {folder / INFO} has no {name}."] if info else []
        return str(folder / f"{name}.json")
    entry = info[name]
    given = entry.get("columns", {})
    columns = {"text" if stage == "pt" else ROLES[key]: column for key, column in given.items() if key in ROLES}
    for key, column in given.items():
        if key not in ROLES and column not in READ_BY_NAME.get(key, ()):
            file.faults.append(f"dataset: the column {column} of {name} is for {key}, which safetune would not read.")
    if other := set(entry.get("tags", {}).values()) - KNOWN_TAGS:
        file.faults.append(f"dataset: the messages of {name} have the tag {min(other)}. Rename it as OpenAI's are.")
    for key in sorted(entry.keys() & {"folder", "num_samples"}):
        file.lose(f"{key} of {name}", "safetune has nothing like it")
    if hub := entry.get("hf_hub_url"):
        return source(hub, subset=entry.get("subset"), split=entry.get("split"), columns=columns)
    if "file_name" not in entry:
        file.faults.append(f"dataset: {name} is neither a file nor on the Hugging Face hub.")
    return source(str(folder / entry.get("file_name", "")), columns=columns)
