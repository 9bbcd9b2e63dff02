"""A prompt's text, from its own column, the columns that belong to it, and `data.prompt_template`."""

import re
from collections.abc import Mapping

from safetune.data.rows import BadRow, as_text, field, filled_text, is_null, on_purpose, plain_name
from safetune.recipe.data import PLACEHOLDER
from safetune.recipe.schema import Json

CONTEXT_ROLES = "instruction", "input", "context"
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\d+(?:[.,]\d+)+|[^\W_{_UNSPACED}]+|\S")


def placeholders(prompt_template: str) -> list[str]:
    return [match[1] for match in PLACEHOLDER.finditer(prompt_template) if match[1]]


def fill_template(prompt_template: str, texts: dict[str, str]) -> str:
    """One pass over the template alone, so braces in a user's text mean nothing."""

    def replacement(match: re.Match[str]) -> str:
        return texts[match[1]] if match[1] else match[0][0]

    return PLACEHOLDER.sub(replacement, prompt_template)


def fill_first_slot(prompt_template: str | None, prompt: str) -> str:
    """One text cannot fill several columns. It takes the first, as an instruction with no input."""
    if not prompt_template:
        return prompt
    slots = placeholders(prompt_template)
    first = "prompt" if "prompt" in slots else slots[0]
    return fill_template(prompt_template, dict.fromkeys(slots, "") | {first: prompt})


def optional_text(values: Json, column: str | None) -> str:
    value = field(values, column) if column else None
    if is_null(value):
        return ""
    text = as_text(value, str(column))
    return text if text.strip() else ""


def is_within(part: str, text: str) -> bool:
    """As whole words, whatever white space is between them: 5 is not within 15 or 2.5."""
    words = " ".join(_WORD.findall(part))
    if not words:
        return True
    all_words = " ".join(_WORD.findall(text))
    return f" {words} " in f" {all_words} "


def context_of(values: Json, columns: Mapping[str, str]) -> dict[str, str]:
    """By role, the texts that belong to the row's question. A list of passages is one text."""
    found = {}
    for role in CONTEXT_ROLES:
        if role not in columns:
            continue
        value = field(values, columns[role])
        try:
            if isinstance(value, list):
                text = "\n\n".join(as_text(passage, columns[role]) for passage in value)
            else:
                text = optional_text(values, columns[role])
        except BadRow as problem:
            raise BadRow(f"{problem}. {on_purpose(columns[role])}") from None
        if text.strip():
            found[role] = text
    return found


def with_context(question: str, context: Mapping[str, str]) -> str:
    """The instruction comes before the question, and the rest after it."""
    parts = [context.get("instruction"), question, context.get("input"), context.get("context")]
    return "\n\n".join(filter(None, parts))


def read_prompt(
    values: Json, columns: Mapping[str, str], prompt_template: str | None, once: bool = True
) -> str:
    """With `once`, each column of the context is in the prompt exactly once, or the row is refused."""
    slots = placeholders(prompt_template or "{prompt}")
    named = set(map(plain_name, slots))
    context = context_of(values, columns)
    texts = {}
    for slot in slots:
        roles = [
            role for role in CONTEXT_ROLES if plain_name(columns.get(role, "")) == plain_name(slot)
        ]
        if roles and slot != "prompt":
            texts[slot] = context.get(roles[0], "")
        elif slot != "prompt":
            texts[slot] = as_text(field(values, slot), slot)
    if once:
        context = {
            role: text for role, text in context.items() if plain_name(columns[role]) not in named
        }

    if "prompt" in slots:
        column = columns.get("prompt", "prompt")
        question = filled_text(field(values, column), column)
        if once:
            context = _not_in_the_question(context, question)
        texts["prompt"] = with_context(question, context)
    prompt = fill_template(prompt_template or "{prompt}", texts)
    for role, text in context.items():
        if once and "prompt" not in slots and not is_within(text, prompt):
            name = columns[role]
            raise BadRow(
                f"field {name}: data.prompt_template leaves it out. Put {{{name}}} in that. {on_purpose(name)}"
            )
    return prompt


def _not_in_the_question(context: dict[str, str], question: str) -> dict[str, str]:
    """Some data sets have a finished prompt beside the instruction and the input that it was made of."""
    if "instruction" in context and is_within(context["instruction"], question):
        return {role: text for role, text in context.items() if not is_within(text, question)}
    return {role: text for role, text in context.items() if text.strip() != question.strip()}
