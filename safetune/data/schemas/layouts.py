"""Which column plays which role, and what a row says once that is known."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from safetune.data.images.pixels import refuse_unclear_columns
from safetune.data.rows import as_text, field, filled_text, is_null, plain_name
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import PLACEHOLDER, Columns
from safetune.recipe.schema import Json

# The roles of each kind of row. The first kind that a table has the columns for is taken.
KINDS = {
    "tokens": ["input_ids"],
    "image": ["image", "completion"],
    "chat": ["messages"],
    "prompted": ["prompt", "completion"],
    "text": ["text"],
}
LOSS_MASKS = "completion_mask", "assistant_masks", "assistant_mask", "loss_mask"
USUAL_NAMES = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["prompt", "instruction"],
    "completion": ["completion", "output", "response"],
}


@dataclass(frozen=True)
class Layout:
    kind: str
    columns: dict[str, str]  # role to column

    def with_side_columns(self, names: Iterable[str]) -> "Layout":
        """For a row with these columns. A file's first rows need not have them all."""
        present = {plain_name(name): name for name in names}
        return Layout(self.kind, _side_columns(self.kind, self.columns, present) | self.columns)


def match_layout(names: list[str], mapped: Columns, prompt_template: str | None) -> Layout | None:
    present = {plain_name(name): name for name in names}
    columns: dict[str, str] = {}
    for role, wanted in mapped.items():
        if plain_name(wanted) not in present:
            return None
        columns[role] = wanted if wanted in names else present[plain_name(wanted)]
    taken = set(columns.values())
    for role in "input_ids", "labels", "image", "messages", "prompt", "completion", "text":
        usual = [present.get(plain_name(name)) for name in USUAL_NAMES.get(role, [role])]
        if name := next((name for name in usual if name and name not in taken), None):
            columns.setdefault(role, name)
    # A template that is filled from other columns stands in for the prompt's own.
    slots = {plain_name(slot) for slot in placeholders(prompt_template or "")}
    has_prompt = {"prompt"} if slots and slots <= set(present) else set()
    for kind, roles in KINDS.items():
        allowed = [*roles, "labels"] if kind == "tokens" else roles
        if set(roles) <= set(columns) | has_prompt and set(mapped) <= set(allowed):
            used = {role: columns[role] for role in allowed if role in columns}
            return Layout(kind, used | _side_columns(kind, used, present))
    return None


def _side_columns(kind: str, used: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    """The columns that Alpaca, Dolly, ShareGPT and OpenAI rows may have besides."""
    names = {"system": "system", "tools": "tools"} if kind in ("prompted", "chat") else {}
    if kind == "tokens":
        names = {role: plain_name(role) for role in ("labels", "attention_mask", *LOSS_MASKS) if role not in used}
    if plain_name(used.get("prompt", "")) == "instruction":
        names |= {"context": "input" if "input" in present else "context", "history": "history"}
    free = {name: column for name, column in present.items() if column not in used.values()}
    return {role: free[name] for role, name in names.items() if name in free}


def find_layout(path: str, names: list[str], mapped: Columns, prompt_template: str | None) -> Layout:
    layout = match_layout(names, mapped, prompt_template)
    listed = ", ".join(name[:40] for name in names[:20]) or "none"
    needed = {f"data.columns.{role}": column for role, column in mapped.items()}
    if prompt_template and (layout is None or layout.kind == "prompted"):
        slots = [slot for slot in placeholders(prompt_template) if slot != "prompt"]
        needed |= {f"{{{slot}}} in data.prompt_template": slot for slot in slots}
    for key, column in needed.items():
        if plain_name(column) not in map(plain_name, names):
            hint = did_you_mean(column, names) or " Name one of them, or add a header line."
            raise UserError(f"{path}: has no column {column} for {key}. Its columns are: {listed}.{hint}")
    if layout is None:
        raise UserError(
            f"{path}: cannot tell what to train on from its columns: {listed}. A header must name them, and "
            "data.columns their roles, such as {prompt: question, completion: answer}. A row is one of: "
            f"{'; '.join(' + '.join(roles) for roles in KINDS.values())}."
        )
    if not mapped:
        refuse_unclear_columns(path, layout.kind, set(map(plain_name, names)))
    return layout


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
    return fill_template(
        prompt_template, dict.fromkeys(slots, "") | {"prompt" if "prompt" in slots else slots[0]: prompt}
    )


def optional_text(values: Json, column: str | None) -> str:
    value = field(values, column) if column else None
    text = "" if is_null(value) else as_text(value, str(column))
    return text if text.strip() else ""


def read_prompt(values: Json, layout: Layout, prompt_template: str | None) -> str:
    def own_prompt() -> str:
        column = layout.columns["prompt"]
        prompt = filled_text(field(values, column), column)
        context = optional_text(values, layout.columns.get("context"))
        return f"{prompt}\n\n{context}" if context else prompt

    def slot_text(slot: str) -> str:
        if slot == "prompt":
            return own_prompt()
        if plain_name(slot) == plain_name(layout.columns.get("context", "")):
            return optional_text(values, slot)
        return as_text(field(values, slot), slot)

    if prompt_template is None:
        return own_prompt()
    return fill_template(prompt_template, {slot: slot_text(slot) for slot in placeholders(prompt_template)})
