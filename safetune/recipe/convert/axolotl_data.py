"""Axolotl's data sets. The `type` of each says which columns it has, and how they are worded."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import NonNegativeFloat

from safetune.recipe.convert.base_model import BaseModel
from safetune.recipe.convert.chat_format import WRITTEN_OUT, convert_named_format
from safetune.recipe.convert.source_file import SourceFile, is_off, source
from safetune.recipe.schema import Json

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
KNOWN_MESSAGE_KEYS = {
    "role",
    "from",
    "content",
    "value",
    "thinking",
    "reasoning",
    "reasoning_content",
}
KNOWN_ROLES = {
    "user": {"user", "human"},
    "assistant": {"assistant", "gpt"},
    "system": {"system"},
    "tool": {"tool"},
}
# An entry with one of these values asks for what safetune does anyway.
USUAL = {
    "roles_to_train": (["assistant"], ["gpt", "assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "message_field_training": ("train", "training", "weight"),
    "split_thinking": (True,),
    "chat_template": ("tokenizer_default",),
    "ds_type": ("json", "csv", "parquet", "arrow", "text"),
}
CHAT_TYPES = {"chat_template", "sharegpt", "bradley_terry.chat_template"}
PREFERENCE_LAYOUTS = {"default", "argilla", "argilla_chat", "intel", "icr", "prompt_pairs", "ultra"}
ALPACA = {
    "alpaca": "### Instruction:\n{prompt}\n\n### Response:\n",
    "alpaca:chat": "USER: {prompt}\nASSISTANT:",
}
ALPACA["alpaca:instruct"] = ALPACA["alpaca"]
# Files name these to be sure of them. They are the ones that tokenizers have of their own.
USUAL_TOKENS = {
    "<s>",
    "</s>",
    "<bos>",
    "<eos>",
    "<|endoftext|>",
    "<|startoftext|>",
    "<|end_of_text|>",
}
USUAL_TOKENS |= {"<|begin_of_text|>"}


@dataclass(frozen=True)
class Wording:
    """How the rows of one data set become text."""

    kind: str  # `chat`, `plain` for a prompt and its answer end to end, or `text`
    format: str | None = None  # a chat format's name, or a plain prompt's template


@dataclass
class Datasets:
    sources: list[str | Json] = field(default_factory=list)
    wordings: set[Wording] = field(default_factory=set)


def convert_data(file: SourceFile, model: BaseModel) -> None:
    entries = file.take("datasets", list[dict], [])
    pretraining = file.take("pretraining_dataset", str | list[dict], [])
    if isinstance(pretraining, str):
        pretraining = [{"path": pretraining}]
    trained = _datasets(file, entries + [{"type": "pretrain"} | entry for entry in pretraining])
    file.recipe["data.train"] = trained.sources
    held_out = _datasets(file, file.take("test_datasets", list[dict], [])).sources
    size = file.take("val_set_size", NonNegativeFloat, 0)
    if held_out or size:
        file.recipe["data.eval"] = held_out or size

    file.carry("data.max_length", "sequence_len", int, 512)
    strategy = file.take("excess_length_strategy", str, "drop").lower()
    is_text = all(
        wording.kind == "text" for wording in trained.wordings
    )  # which is split, and never too long
    if strategy in ("drop", "truncate") and not is_text:
        file.recipe["data.too_long"] = strategy
    packs = file.take("sample_packing", bool)
    if packs and "objective.kind" not in file.recipe:
        file.recipe["data.packing"] = True
    if file.take("curriculum_sampling", bool):
        file.recipe["data.shuffle"] = False
    if file.take("train_on_inputs", bool) and "objective.kind" not in file.recipe and not is_text:
        file.recipe["data.supervise"] = "all"
    has_chats = _template(file, model, trained.wordings)
    _tokens(file, has_chats)


def _template(file: SourceFile, model: BaseModel, wordings: set[Wording]) -> bool:
    """Returns whether the rows go through a chat template."""
    name = file.take("chat_template", str, "tokenizer_default")
    jinja = file.take("chat_template_jinja", str)
    prompted = {wording for wording in wordings if wording.kind != "text"}
    chats = {wording.format or name for wording in prompted if wording.kind == "chat"}
    plain = {wording.format for wording in prompted if wording.kind == "plain"}
    if len(chats) + len(plain) > 1:
        file.refuse(
            "datasets.type",
            "its data sets are worded in several ways, and a run has one",
            "data.template",
        )
    elif plain:
        file.recipe["data.template"] = "none"
        file.recipe["data.prompt_template"] = plain.pop()
    elif chats and jinja:
        file.recipe["data.template"] = jinja
    elif chats:
        name = chats.pop()
        if not name.startswith("tokenizer_default"):
            convert_named_format(file, model, "chat_template", name)
        return True
    return bool(chats)


def _tokens(file: SourceFile, has_chats: bool) -> None:
    special = file.take("special_tokens", dict, {})
    added = file.take("tokens", list[str], []) + (special.get("additional_special_tokens") or [])
    for key in "bos_token", "eos_token":
        token = special.get(key)
        if token is None or token in USUAL_TOKENS:
            continue
        if not has_chats:
            file.refuse(
                f"special_tokens.{key}", "a row starts and ends with the tokenizer's own tokens"
            )
        elif file.recipe.get("data.template") == WRITTEN_OUT["chatml"]:
            added.append(token)
    if added:
        file.recipe["model.new_tokens"] = list(dict.fromkeys(added))
    if special:
        file.needless[
            "the tokenizer's own start and end a row, and training needs no padding"
        ].append("special_tokens")
    file.pass_over("eot_tokens", "the token that closes a turn is found in the chat template")


def _datasets(file: SourceFile, entries: list[Json]) -> Datasets:
    found = Datasets()
    for given in entries:
        entry = {key: value for key, value in given.items() if value is not None}
        path = file.checked("datasets.path", entry.pop("path", None), str)
        found.wordings.add(_wording(file, path, entry))
        _check_messages(file, path, entry)
        found.sources.append(_source(file, path, entry))
        for key, value in entry.items():
            if not is_off(value) and value not in USUAL.get(key, ()):
                file.refuse(
                    f"datasets.{key}",
                    f"it changes what is learnt from {path}, and safetune lacks it",
                )
    return found


def _wording(file: SourceFile, path: str, entry: Json) -> Wording:
    kind = entry.pop("type", None)
    if isinstance(kind, dict):
        entry |= {key: value for key, value in kind.items() if value is not None}
        return _own_wording(file, entry)
    if kind in (None, "completion", "pretrain") and "objective.kind" not in file.recipe:
        return Wording("text")
    if kind in (None, "passthrough.default"):
        return Wording("plain")
    if kind in ALPACA:
        file.remarks.append(
            f"datasets.type {kind} keeps its headings, but for the input's, and not its first sentence."
        )
        return Wording("plain", ALPACA[kind])
    if kind in ("alpaca:chatml", "alpaca:phi"):
        return Wording("chat", kind.removeprefix("alpaca:"))
    style, _, layout = str(kind).partition(".")
    is_preference = "objective.kind" in file.recipe and layout in PREFERENCE_LAYOUTS
    if kind in CHAT_TYPES or (is_preference and style == "chat_template"):
        return Wording("chat", entry.pop("chat_template", None))
    if is_preference and style in WRITTEN_OUT:
        return Wording("chat", style)
    file.refuse(
        f"datasets: {path}", f"it has the type {kind}, which is code of Axolotl's or your own"
    )
    entry.clear()
    return Wording("text")


def _own_wording(file: SourceFile, entry: Json) -> Wording:
    """A `type` that is a mapping gives its own columns and format strings."""
    if "objective.kind" in file.recipe:
        for role in "chosen", "rejected", "completion":
            if entry.get(f"{role}_format") == f"{{{role}}}":
                del entry[f"{role}_format"]
        return Wording("plain", entry.pop("prompt_format", None))
    with_input = entry.pop("format", "{instruction} {input} ")
    template = entry.pop("no_input_format", None)
    column = entry.pop("field_input", None)
    if column and template and template != with_input:
        why = "a row is worded in one way, whether it has an input or not"
        file.refuse("datasets.type.no_input_format", why, "data.prompt_template")
    if column or (template is None and "{input}" not in with_input):
        template = with_input.replace("{input}", f"{{{column}}}")
    template = (template or "{instruction} ").replace("{instruction}", "{prompt}")
    system_format = entry.pop("system_format", "{system}")
    system = entry.pop("system_prompt", "")
    if system:
        system = system_format.replace("{system}", system).replace("{", "{{").replace("}", "}}")
    return Wording("plain", system + template)


def _check_messages(file: SourceFile, path: str, entry: Json) -> None:
    keys = list(entry.pop("message_property_mappings", {}).values())
    for name in (
        "message_field_role",
        "message_field_content",
        "field_thinking",
        "template_thinking_key",
    ):
        keys.append(entry.pop(name, "role"))
    unknown = set(keys) - KNOWN_MESSAGE_KEYS
    for role, names in entry.pop("roles", {}).items():
        unknown |= set(names) - KNOWN_ROLES.get(role, set())
    if unknown:
        file.refuse(
            f"datasets: {path}",
            f"its messages have the name {min(unknown)}. Rename it as OpenAI's are",
        )


def _source(file: SourceFile, path: str, entry: Json) -> str | Json:
    columns = {role: entry.pop(key) for key, role in ROLES.items() if entry.get(key)}
    for role in "system", "tools":  # a row may lack these, which are found under their own names
        column = entry.pop(f"field_{role}", role)
        if column != role:
            columns[role] = column
    split = entry.pop("split", None)
    files = entry.pop("data_files", [])
    if isinstance(files, str):
        files = [files]
    if len(files) == 1 and path in ("json", "csv", "parquet", "text"):
        path = files[0]
    elif len(files) == 1 and Path(path).is_dir():
        path = str(Path(path, files[0]))
    elif files:
        file.refuse(
            f"datasets: {path}",
            "its data_files cannot be chosen. Download and name them",
            "data.train",
        )
    is_file = Path(path).suffix in (".json", ".jsonl", ".csv", ".parquet", ".txt")
    if is_file and split == "train":
        split = None
    return source(path, subset=entry.pop("name", None), split=split, columns=columns)
