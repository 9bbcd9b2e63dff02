"""The columns of pairs and of labelled rows, as TRL, Axolotl and LLaMA-Factory name them."""

import re
from collections.abc import Iterable

from safetune.data.rows import BadRow, plain_name
from safetune.data.schemas.layouts import USUAL_NAMES, Layout, placeholders
from safetune.data.schemas.messages import ROLES, read_messages
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Columns
from safetune.recipe.schema import Json

NAMES = USUAL_NAMES | {
    "prompt": [*USUAL_NAMES["prompt"], "question", "input"],
    "chosen": ["chosen", "chosen response", "preferred output"],
    "rejected": ["rejected", "rejected response", "non preferred output"],
    "label": ["label", "kto tag", "labels"],
    "text": ["text", "sentence"],
}
PAIRS = [["prompt", "chosen", "rejected"], ["messages", "chosen", "rejected"], ["chosen", "rejected"]]
UNPAIRED = [["prompt", "completion", "label"], ["messages", "label"]]
# The first that a table has the columns for is taken.
LAYOUTS = {"kto": UNPAIRED + PAIRS, "classify": [*UNPAIRED, ["text", "label"], ["prompt", "label"]]}
_MESSAGE_IN_A_CELL = re.compile(rf"""\s*\[?\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.S)


def match_roles(objective: str, names: list[str], mapped: Columns, prompt_template: str | None) -> Columns | None:
    present = {plain_name(name): name for name in names}
    if not {plain_name(column) for column in mapped.values()} <= set(present):
        return None
    columns: dict = {role: name if name in names else present[plain_name(name)] for role, name in mapped.items()}
    for role, usual in NAMES.items():
        free = (present[name] for name in usual if name in present and present[name] not in mapped.values())
        columns |= {role: name} if role not in columns and (name := next(free, None)) else {}
    slots = {plain_name(slot) for slot in placeholders(prompt_template or "")}
    from_template = {"prompt"} if slots and slots <= set(present) else set()
    layouts = LAYOUTS.get(objective, PAIRS)
    for roles in sorted(layouts, key=lambda roles: bool(slots) and "prompt" not in roles):
        if set(roles) <= set(columns) | from_template and set(mapped) <= set(roles):
            return {role: column for role, column in columns.items() if role in roles}
    return None


def find_preference_layout(
    path: str, objective: str, names: list[str], mapped: Columns, prompt_template: str | None, rows: Iterable[Json]
) -> Layout:
    """`rows` are the table's first, which show whether it holds messages or text."""
    if (columns := match_roles(objective, names, mapped, prompt_template)) is None:
        listed = ", ".join(name[:40] for name in names[:20]) or "none"
        for role, column in mapped.items():
            if plain_name(column) not in map(plain_name, names):
                cause = f"has no column {column} for data.columns.{role}"
                raise UserError(f"{path}: {cause}. Its columns are: {listed}.{did_you_mean(column, names)}")
        wanted = "; ".join(" + ".join(roles) for roles in LAYOUTS.get(objective, PAIRS))
        raise UserError(
            f"{path}: with objective.kind: {objective}, a row is one of: {wanted}. Its columns are: {listed}. "
            "Name their roles in data.columns, or set another objective.kind."
        )
    texts = [column for role, column in columns.items() if role != "label"]
    is_chat = "messages" in columns or any(holds_messages(row.get(column)) for row in rows for column in texts)
    has_prompt = "prompt" in columns or (prompt_template and "text" not in columns)
    kind = "chat" if is_chat else "prompted" if has_prompt else "text"
    return Layout(kind, dict(columns.items())).with_side_columns(names)


def holds_messages(value: object) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(_MESSAGE_IN_A_CELL.match(value)))


def refuse_under_sft(path: str, names: list[str], mapped: Columns, found: Layout | None, rows: Iterable[Json]) -> None:
    """`found` is the layout to learn answers from, if the table has one. Some have a whole chat beside each pair."""
    pair = match_roles("dpo", names, mapped, None)
    if pair and found and "messages" in found.columns and "messages" in pair:
        chats = (row.get(pair["messages"]) for row in rows)
        found = found if any(map(_ends_with_an_answer, chats)) else None
    if pair and not found:
        raise UserError(
            f"{path}: its rows are pairs of {pair['chosen']} and {pair['rejected']} answers. Set objective.kind to "
            "dpo, ipo, simpo, orpo, kto or reward. Or learn the chosen ones alone, by their role in data.columns."
        )
    if not found and (labelled := match_roles("classify", names, mapped, None)):
        kind = "kto or classify" if {"completion", "messages"} & set(labelled) else "classify"
        raise UserError(f"{path}: the role label, of its column {labelled['label']}, needs objective.kind: {kind}.")


def _ends_with_an_answer(chat: object) -> bool:
    try:
        return read_messages(chat, "", ())[-1]["role"] == "assistant"
    except BadRow:  # which reading the row will tell
        return True
