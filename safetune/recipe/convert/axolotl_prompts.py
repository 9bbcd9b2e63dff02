"""The `type` of an Axolotl data set, which says how its rows become text."""

from dataclasses import dataclass
from typing import Literal

from safetune.recipe.convert.base_model import ModelInfo
from safetune.recipe.convert.chat_format import JINJA_TEMPLATES, convert_named_format
from safetune.recipe.convert.source_file import SourceFile
from safetune.recipe.schema import Json

CHAT_TYPES = {"chat_template", "sharegpt", "bradley_terry.chat_template"}
PREFERENCE_LAYOUTS = {"default", "argilla", "argilla_chat", "intel", "icr", "prompt_pairs", "ultra"}
_ALPACA_INSTRUCT = "### Instruction:\n{prompt}\n\n### Response:\n"
ALPACA_TEMPLATES = {
    "alpaca": _ALPACA_INSTRUCT,
    "alpaca:instruct": _ALPACA_INSTRUCT,
    "alpaca:chat": "USER: {prompt}\nASSISTANT:",
}


@dataclass(frozen=True)
class PromptStyle:
    """How the rows of one data set become text."""

    # `chat` goes through a chat template, `plain` is a prompt directly followed by its answer, and
    # `text` has no prompt.
    kind: Literal["chat", "plain", "text"]
    # The name of a chat format, or the `data.prompt_template` of a plain prompt.
    template: str | None = None


def take_prompt_style(file: SourceFile, path: str, entry: Json) -> PromptStyle:
    """Remove `type` from the entry of the data set at `path`, and return its style."""
    dataset_type = entry.pop("type", None)
    if isinstance(dataset_type, dict):
        # Such a type gives its own columns and format strings.
        entry.update({key: value for key, value in dataset_type.items() if value is not None})
        if file.is_sft:
            return _take_custom_sft_style(file, entry)
        return _take_custom_preference_style(entry)

    if dataset_type in (None, "completion", "pretrain") and file.is_sft:
        return PromptStyle("text")
    if file.is_grpo:
        return _prompts_style(file, path, dataset_type)
    if dataset_type in (None, "passthrough.default"):
        return PromptStyle("plain")
    if dataset_type in ALPACA_TEMPLATES:
        file.remarks.append(
            f"datasets.type {dataset_type} keeps its headings, but for the input's, and not its "
            "first sentence."
        )
        return PromptStyle("plain", ALPACA_TEMPLATES[dataset_type])
    if dataset_type in ("alpaca:chatml", "alpaca:phi"):
        return PromptStyle("chat", dataset_type.removeprefix("alpaca:"))

    # A type for preferences has the form `chatml.intel`.
    chat_format, _, layout = str(dataset_type).partition(".")
    is_preference = not file.is_sft and layout in PREFERENCE_LAYOUTS
    if dataset_type in CHAT_TYPES or (is_preference and chat_format == "chat_template"):
        return PromptStyle("chat", entry.pop("chat_template", None))
    if is_preference and chat_format in JINJA_TEMPLATES:
        return PromptStyle("chat", chat_format)

    file.refuse(
        f"datasets: {path}",
        f"it has the type {dataset_type}, which is code of Axolotl's or your own",
    )
    entry.clear()  # its other keys belong to that code
    return PromptStyle("text")


def _prompts_style(file: SourceFile, path: str, dataset_type: str | None) -> PromptStyle:
    if dataset_type not in (None, "passthrough.default", "chat_template"):
        file.refuse(
            f"datasets: {path}",
            f"it has the type {dataset_type}, which is code that makes its prompts. Write the rows "
            "that it makes to a file",
            settled_by="data.train",
        )
    return PromptStyle("chat")


def _take_custom_preference_style(entry: Json) -> PromptStyle:
    for role in ("chosen", "rejected", "completion"):
        # Any format but the bare answer stays in the entry, and is refused.
        if entry.get(f"{role}_format") == f"{{{role}}}":
            del entry[f"{role}_format"]
    return PromptStyle("plain", entry.pop("prompt_format", None))


def _take_custom_sft_style(file: SourceFile, entry: Json) -> PromptStyle:
    with_input = entry.pop("format", "{instruction} {input} ")
    without_input = entry.pop("no_input_format", None)
    input_column = entry.pop("field_input", None)
    if input_column and without_input and without_input != with_input:
        file.refuse(
            "datasets.type.no_input_format",
            "a row is worded in one way, whether it has an input or not",
            settled_by="data.prompt_template",
        )

    if input_column:
        template = with_input.replace("{input}", f"{{{input_column}}}")
    elif without_input is None and "{input}" not in with_input:
        template = with_input
    else:
        template = without_input
    template = (template or "{instruction} ").replace("{instruction}", "{prompt}")

    system_format = entry.pop("system_format", "{system}")
    system_prompt = entry.pop("system_prompt", "")
    if system_prompt:
        system_text = system_format.replace("{system}", system_prompt)
        template = system_text.replace("{", "{{").replace("}", "}}") + template
    return PromptStyle("plain", template)


def convert_template(file: SourceFile, model: ModelInfo, styles: set[PromptStyle]) -> None:
    """Set `data.template` and `data.prompt_template` for the styles of the training data sets."""
    jinja = file.take("chat_template_jinja", str)
    # Axolotl uses the Jinja text only if the file names no other format.
    file_format = file.take("chat_template", str, "jinja" if jinja else "tokenizer_default")
    chat_formats = set()
    for style in styles:
        if style.kind != "chat":
            continue
        if style.template in (None, "tokenizer_default"):
            chat_formats.add(file_format)  # Axolotl has put it on the tokenizer by then
        else:
            chat_formats.add(style.template)
    plain_templates = {style.template for style in styles if style.kind == "plain"}

    if len(chat_formats) + len(plain_templates) > 1:
        file.refuse(
            "datasets.type",
            "its data sets are worded in several ways, and a run has one",
            settled_by="data.template",
        )
    elif plain_templates:
        file.recipe["data.template"] = "none"
        file.recipe["data.prompt_template"] = plain_templates.pop()
    elif chat_formats:
        name = chat_formats.pop()
        if name == "jinja" and jinja:
            file.recipe["data.template"] = jinja
        elif not name.startswith("tokenizer_default"):
            convert_named_format(file, model, "chat_template", name)
