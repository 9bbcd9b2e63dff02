"""The columns of rows that are to be answered. They need have no answer."""

from safetune.data.rows import plain_name
from safetune.data.schemas.layouts import Layout, placeholders
from safetune.data.schemas.preference_layouts import NAMES
from safetune.errors import UserError
from safetune.recipe.data import Columns

ANSWERS = "answers"  # in an objective's place
ROLES = {"messages": NAMES["messages"], "prompt": [*NAMES["prompt"], *NAMES["text"]], "completion": NAMES["completion"]}
SAME_AS = {"chosen": "completion", "text": "prompt", "image": "images"}


def present_in(names: list[str], mapped: Columns) -> Columns:
    """A file of prompts need not have the columns that the run was trained on."""
    return {role: name for role, name in mapped.items() if plain_name(name) in map(plain_name, names)}


def match_questions(names: list[str], mapped: Columns, prompt_template: str | None) -> Layout | None:
    present, own = {plain_name(name): name for name in names}, present_in(names, mapped)
    given = {SAME_AS.get(role, role): name for role, name in own.items()}
    columns = {role: name for role, name in given.items() if role in ROLES}
    for role, usual in ROLES.items():
        free = (present[name] for name in usual if name in present and name not in map(plain_name, own.values()))
        columns |= {role: name} if role not in columns and (name := next(free, None)) else {}
    if "messages" in columns and "prompt" not in given:
        return Layout("chat", {"messages": columns["messages"]}).with_side_columns(names)
    columns.pop("messages", None)
    slots = set(map(plain_name, placeholders(prompt_template or "")))
    has_prompt = "prompt" in columns or (slots and slots <= set(present))
    return Layout("prompted", columns).with_side_columns(names) if has_prompt else None


def find_question_layout(
    path: str, names: list[str], mapped: Columns, prompt_template: str | None, shows: bool
) -> Layout:
    """If the table `shows` something in a column besides these, that may be all of the prompt."""
    if (layout := match_questions(names, mapped, prompt_template)) or shows:
        return layout or Layout("prompted", {})
    wanted = " or ".join(dict.fromkeys([*(mapped[role] for role in mapped if role == "prompt"), "prompt", "messages"]))
    raise UserError(
        f"{path}: has no column {wanted}. Its columns are: {', '.join(names[:20])}. Name one in data.columns.prompt."
    )


def as_questions(layout: Layout) -> Layout:
    """That of rows to train on."""
    if layout.kind in ("tokens", "text") or "label" in layout.columns:
        raise UserError("--metric needs rows with a prompt and its right answer, or chats. These are of another kind.")
    kind = "chat" if "messages" in layout.columns else "prompted"
    return Layout(kind, {SAME_AS.get(role, role): name for role, name in layout.columns.items() if role != "rejected"})
