"""Makes a prompt's text from its own column, its context, and `data.prompt_template`.

The context is the columns that belong to the question: an instruction, an input and passages.
"""

import re
from collections.abc import Mapping

from safetune.data.rows import (
    BadRow,
    as_text,
    field,
    filled_text,
    how_to_ignore,
    is_null,
    plain_name,
)
from safetune.recipe.data import PLACEHOLDER
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

CONTEXT_ROLES = ("instruction", "input", "context")
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each of
# their characters counts as a word.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# A number with its separators, a run of letters and digits, or any other character.
_WORD = re.compile(rf"\d+(?:[.,]\d+)+|[^\W_{_UNSPACED}]+|\S")


def placeholders(prompt_template: str) -> list[str]:
    """Return the names in a template's `{slots}`, in order."""
    return [match[1] for match in PLACEHOLDER.finditer(prompt_template) if match[1]]


def fill_template(prompt_template: str, texts: dict[str, str]) -> str:
    """Fill a template's slots in one pass, so that braces in a user's text mean nothing."""

    def replacement(match: re.Match[str]) -> str:
        slot = match[1]
        if slot:
            return texts[slot]
        return match[0][0]  # A doubled brace stands for a single one.

    return PLACEHOLDER.sub(replacement, prompt_template)


def fill_first_slot(prompt_template: str | None, prompt: str) -> str:
    """Fill a template with one text, as for `generate --prompt`.

    The text takes `{prompt}` or else the first slot, like an instruction that has no input.
    """
    if not prompt_template:
        return prompt
    slots = placeholders(prompt_template)
    texts = dict.fromkeys(slots, "")
    first = "prompt" if "prompt" in slots else slots[0]
    texts[first] = prompt
    return fill_template(prompt_template, texts)


def optional_text(values: Json, column: str | None) -> str:
    """Return a column's text, or "" if there is no such column or it is blank."""
    if not column:
        return ""
    value = field(values, column)
    if is_null(value):
        return ""
    text = as_text(value, column)
    return text if text.strip() else ""


def is_within(part: str, text: str) -> bool:
    """Return whether `text` has `part` as whole words, whatever white space is between them.

    So 5 is not within 15 or 2.5. A blank part is within any text.
    """
    words = " ".join(_WORD.findall(part))
    if not words:
        return True
    all_words = " ".join(_WORD.findall(text))
    return f" {words} " in f" {all_words} "


def context_of(values: Json, columns: Mapping[str, str]) -> dict[str, str]:
    """Return the texts of a row's context that are not blank, by role. Passages are one text."""
    context = {}
    for role in CONTEXT_ROLES:
        if role not in columns:
            continue
        column = columns[role]
        value = field(values, column)
        try:
            if isinstance(value, list):
                text = "\n\n".join(as_text(passage, column) for passage in value)
            else:
                text = optional_text(values, column)
        except BadRow as problem:
            raise BadRow(f"{problem}. {how_to_ignore(column)}") from None
        if text.strip():
            context[role] = text
    return context


def with_context(question: str, context: Mapping[str, str]) -> str:
    """Return the question with the instruction before it, and the rest of the context after it."""
    parts = [context.get("instruction"), question, context.get("input"), context.get("context")]
    return "\n\n".join(part for part in parts if part)


def read_prompt(
    values: Json,
    columns: Mapping[str, str],
    prompt_template: str | None,
    rules: Rules = Rules.CURRENT,
) -> str:
    """Return a row's prompt, in which each part of its context stands exactly once.

    Raise BadRow if the template leaves a part out. Version 1 neither checked that, nor looked for
    a part that the prompt has already.
    """
    template = prompt_template or "{prompt}"
    slots = placeholders(template)
    context = context_of(values, columns)
    texts = {slot: _slot_text(values, columns, context, slot) for slot in slots if slot != "prompt"}
    is_current = rules is Rules.CURRENT
    if is_current:
        in_slots = {plain_name(slot) for slot in slots}
        context = {
            role: text
            for role, text in context.items()
            if plain_name(columns[role]) not in in_slots
        }

    if "prompt" in slots:
        column = columns.get("prompt", "prompt")
        question = filled_text(field(values, column), column)
        if is_current:
            context = _not_in_the_question(context, question)
        texts["prompt"] = with_context(question, context)
        return fill_template(template, texts)

    prompt = fill_template(template, texts)
    for role, text in context.items():
        if is_current and not is_within(text, prompt):
            column = columns[role]
            raise BadRow(
                f"field {column}: data.prompt_template leaves it out. Put {{{column}}} in that. "
                f"{how_to_ignore(column)}"
            )
    return prompt


def _slot_text(
    values: Json, columns: Mapping[str, str], context: Mapping[str, str], slot: str
) -> str:
    """A slot that names a part of the context may be empty. Any other column must have a value."""
    for role in CONTEXT_ROLES:
        if plain_name(columns.get(role, "")) == plain_name(slot):
            return context.get(role, "")
    return as_text(field(values, slot), slot)


def _not_in_the_question(context: dict[str, str], question: str) -> dict[str, str]:
    """Some data sets have a finished prompt beside the instruction and input that it is made of."""
    if "instruction" in context and is_within(context["instruction"], question):
        return {role: text for role, text in context.items() if not is_within(text, question)}
    return {role: text for role, text in context.items() if text.strip() != question.strip()}
