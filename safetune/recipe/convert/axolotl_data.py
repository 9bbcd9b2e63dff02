"""Axolotl's data sets: their files, their columns and their special tokens."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import NonNegativeFloat

from safetune.recipe.convert.axolotl_prompts import PromptStyle, convert_template, take_prompt_style
from safetune.recipe.convert.base_model import ModelInfo
from safetune.recipe.convert.chat_format import JINJA_TEMPLATES
from safetune.recipe.convert.grpo import leave_room_for_completions
from safetune.recipe.convert.source_file import SourceFile, data_source, is_off
from safetune.recipe.schema import Json

# The keys of a data set that name a column, and the role of that column here.
ROLES = {
    "field_messages": "messages",
    "field_prompt": "prompt",
    "field_instruction": "prompt",
    "field_output": "completion",
    "field_completion": "completion",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_label": "label",
    "field_images": "images",
    "field": "text",
    "text_column": "text",
}
# The keys of a data set that name a key of its messages.
MESSAGE_FIELDS = (
    "message_field_role",
    "message_field_content",
    "field_thinking",
    "template_thinking_key",
)
# The keys of messages, and the names of speakers, that safetune reads with nothing set.
KNOWN_MESSAGE_KEYS = {
    "role",
    "from",
    "content",
    "value",
    "thinking",
    "reasoning",
    "reasoning_content",
}
KNOWN_SPEAKERS = {
    "user": {"user", "human"},
    "assistant": {"assistant", "gpt"},
    "system": {"system"},
    "tool": {"tool"},
}
# With one of these values, a data set's key asks for what safetune does anyway.
HARMLESS_VALUES = {
    "roles_to_train": (["assistant"], ["gpt", "assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "message_field_training": ("train", "training", "weight"),
    "split_thinking": (True,),
    "chat_template": ("tokenizer_default",),
    "ds_type": ("json", "csv", "parquet", "arrow", "text"),
}
# Tokenizers have these start and end tokens of their own. Files name them only to be sure.
USUAL_TOKENS = {
    "<s>",
    "</s>",
    "<bos>",
    "<eos>",
    "<|endoftext|>",
    "<|startoftext|>",
    "<|begin_of_text|>",
    "<|end_of_text|>",
}
# A `path` that is one of these names a loader of the datasets library, and `data_files` the file.
LOADERS = ("json", "csv", "parquet", "text")
FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet", ".txt")


@dataclass
class ConvertedDatasets:
    """A list of Axolotl's data sets as entries of `data.train`, and the styles among them."""

    sources: list[str | Json] = field(default_factory=list)
    styles: set[PromptStyle] = field(default_factory=set)


def convert_data(file: SourceFile, model: ModelInfo) -> None:
    """Set the recipe's `data` keys and `model.new_tokens`. Convert the objective first."""
    entries = file.take("datasets", list[dict], [])
    pretraining = file.take("pretraining_dataset", str | list[dict], [])
    if isinstance(pretraining, str):
        pretraining = [{"path": pretraining}]
    if pretraining:  # Axolotl always streams it
        file.given["streaming"] = True
    entries += [{"type": "pretrain"} | entry for entry in pretraining]
    training = _convert_datasets(file, entries)
    file.recipe["data.train"] = training.sources

    validation = _convert_datasets(file, file.take("test_datasets", list[dict], []))
    validation_size = file.take("val_set_size", NonNegativeFloat, 0)
    if validation.sources:
        file.recipe["data.eval"] = validation.sources
    elif validation_size:
        file.recipe["data.eval"] = validation_size

    kinds = {style.kind for style in training.styles}
    _convert_row_options(file, is_plain_text=kinds <= {"text"})
    convert_template(file, model, training.styles)
    _convert_tokens(file, has_chats="chat" in kinds)


def _convert_row_options(file: SourceFile, is_plain_text: bool) -> None:
    file.carry("data.max_length", "sequence_len", int, 512)
    strategy = file.take("excess_length_strategy", str, "drop").lower()
    # Plain text is split into sequences, so it is never too long.
    if strategy in ("drop", "truncate") and not is_plain_text:
        file.recipe["data.too_long"] = strategy
    if file.is_grpo:
        leave_room_for_completions(file, prompt_tokens=file.recipe["data.max_length"])
    if file.take("sample_packing", bool) and file.is_sft:
        file.recipe["data.packing"] = True
    if file.take("curriculum_sampling", bool):
        file.recipe["data.shuffle"] = False
    if file.take("train_on_inputs", bool) and file.is_sft and not is_plain_text:
        file.recipe["data.supervise"] = "all"


def _convert_tokens(file: SourceFile, has_chats: bool) -> None:
    """Turn `tokens` and `special_tokens` into `model.new_tokens`, or refuse them."""
    special_tokens = file.take("special_tokens", dict, {})
    new_tokens = file.take("tokens", list[str], [])
    new_tokens = new_tokens + (special_tokens.get("additional_special_tokens") or [])
    for key in ("bos_token", "eos_token"):
        token = special_tokens.get(key)
        if token is None or token in USUAL_TOKENS:
            continue
        if not has_chats:
            file.refuse(
                f"special_tokens.{key}", "a row starts and ends with the tokenizer's own tokens"
            )
        elif file.recipe.get("data.template") == JINJA_TEMPLATES["chatml"]:
            new_tokens.append(token)

    if new_tokens:
        file.recipe["model.new_tokens"] = list(dict.fromkeys(new_tokens))
    if special_tokens:
        reason = "the tokenizer's own start and end a row, and training needs no padding"
        file.needless[reason].append("special_tokens")
    file.pass_over("eot_tokens", "the token that closes a turn is found in the chat template")


def _convert_datasets(file: SourceFile, entries: list[Json]) -> ConvertedDatasets:
    converted = ConvertedDatasets()
    for given in entries:
        # Each step removes the keys that it handles, and any that remain are refused.
        entry = {key: value for key, value in given.items() if value is not None}
        path = file.checked("datasets.path", entry.pop("path", None), str)
        converted.styles.add(take_prompt_style(file, path, entry))
        _check_message_names(file, path, entry)
        converted.sources.append(_take_source(file, path, entry))
        for key, value in entry.items():
            if is_off(value) or value in HARMLESS_VALUES.get(key, ()):
                continue
            file.refuse(
                f"datasets.{key}", f"it changes what is learnt from {path}, and safetune lacks it"
            )
    return converted


def _check_message_names(file: SourceFile, path: str, entry: Json) -> None:
    message_keys = set(entry.pop("message_property_mappings", {}).values())
    for key in MESSAGE_FIELDS:
        if key in entry:
            message_keys.add(entry.pop(key))
    unknown_names = message_keys - KNOWN_MESSAGE_KEYS
    for role, speakers in entry.pop("roles", {}).items():
        unknown_names |= set(speakers) - KNOWN_SPEAKERS.get(role, set())
    if unknown_names:
        file.refuse(
            f"datasets: {path}",
            f"its messages have the name {min(unknown_names)}. Rename it as OpenAI's are",
        )


def _take_source(file: SourceFile, path: str, entry: Json) -> str | Json:
    """Remove the keys that name rows and columns from a data set's entry, and return its source."""
    columns = {role: entry.pop(key) for key, role in ROLES.items() if entry.get(key)}
    for role in ("system", "tools"):
        # Rows may lack these. Under their own names they are found with no entry.
        column = entry.pop(f"field_{role}", role)
        if column != role:
            columns[role] = column

    data_files = entry.pop("data_files", [])
    if isinstance(data_files, str):
        data_files = [data_files]
    if len(data_files) == 1 and path in LOADERS:
        path = data_files[0]
    elif len(data_files) == 1 and Path(path).is_dir():
        path = str(Path(path, data_files[0]))
    elif data_files:
        file.refuse(
            f"datasets: {path}",
            "its data_files cannot be chosen. Download and name them",
            settled_by="data.train",
        )

    split = entry.pop("split", None)
    if Path(path).suffix in FILE_SUFFIXES and split == "train":
        split = None  # the datasets library calls a whole file its `train` split
    return data_source(path, subset=entry.pop("name", None), split=split, columns=columns)
