"""`Layout` says which column of a table plays which role, and which of a row's hold messages."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from safetune.data.rows import BadRow, field, parse_json, plain_name
from safetune.data.schemas.known_layouts import (
    ANSWER_ROLES,
    BESIDE_A_PROMPT,
    BESIDE_IDS,
    USUAL_NAMES,
    NamesByRole,
    chat_roles,
)
from safetune.data.schemas.messages import holds_messages
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

# Beside one of these roles, version 1 took any JSON that has a `role` for messages.
DECODED_IN_VERSION_1 = {"chosen", "label", "images"}
PROMPT_ROLES = ("prompt", "text")


@dataclass(frozen=True)
class Layout:
    """How to read the rows of one table.

    Attributes:
        kind: `tokens` for ids, `image` for captions, `chat` for rows that need a chat template,
            `prompted` for a prompt that may go through one, and `text` for rows that never do.
        columns: The column of each role.
        in_cells: The table is a CSV file or a workbook, which can hold a list only as text.
        is_document: Each row is a text that is learnt whole, with no prompt.
    """

    kind: str
    columns: dict[str, str]
    rules: Rules = Rules.CURRENT
    in_cells: bool = False
    is_document: bool = False

    @property
    def has_a_prompt(self) -> bool:
        """Whether a row can have a system prompt, a history, a context and tools."""
        return self.kind in ("chat", "prompted", "text") and not self.is_document

    @property
    def chat_role(self) -> str | None:
        """The role of the column that holds a whole conversation, if the table has one.

        The `kind` is also `chat` without one, if a prompt or an answer holds messages.
        """
        return next(iter(chat_roles(self.columns)), None)

    @property
    def takes_a_prompt_template(self) -> bool:
        """Whether `data.prompt_template` words the prompts."""
        if self.chat_role or "text" in self.columns:
            return False
        return self.kind in ("prompted", "chat")

    def value(self, values: Json, role: str) -> Any:
        """Return a row's value for a role, or None if the table or the row lacks it."""
        if role not in self.columns:
            return None
        return field(values, self.columns[role])

    def columns_of(self, roles: Iterable[str]) -> list[str]:
        """Return the columns of those of the `roles` that the table has."""
        return [self.columns[role] for role in roles if role in self.columns]

    def with_side_columns(self, names: Iterable[str]) -> "Layout":
        """Return the layout with the optional roles of a row that has these columns.

        Each row is asked, since a file's first rows need not have them all.
        """
        free = {plain_name(name): name for name in names if name not in self.columns.values()}
        side_columns = {}
        for role, usual_names in self._side_roles().items():
            present = [free[name] for name in usual_names if name in free]
            if present:
                side_columns[role] = present[0]
        return replace(self, columns=side_columns | self.columns)

    def _side_roles(self) -> NamesByRole:
        if self.kind == "tokens":
            return BESIDE_IDS
        if not self.has_a_prompt:
            return {}
        if self.rules < Rules.CURRENT:
            return self._side_roles_in_version_1()
        if self.chat_role and "chosen" not in self.columns:
            return BESIDE_A_PROMPT | {"completion": USUAL_NAMES["completion"]}
        return BESIDE_A_PROMPT

    def _side_roles_in_version_1(self) -> NamesByRole:
        roles: NamesByRole = {}
        if self.kind != "text":
            roles |= {"system": ["system"], "tools": ["tools"]}
        if plain_name(self.columns.get("prompt", "")) == "instruction":
            roles |= {"context": ["input", "context"], "history": ["history"]}
        return roles


def message_columns(values: Json, layout: Layout) -> list[str]:
    """Return the columns of a row's prompt and answers that hold messages, as a list or as JSON.

    JSON in a string may also be text to learn. It is taken for messages only if nothing in the row
    says otherwise.
    """
    columns = layout.columns_of([*PROMPT_ROLES, *ANSWER_ROLES])
    candidates = [name for name in columns if holds_messages(field(values, name), layout.rules)]
    real_lists = [name for name in candidates if not isinstance(field(values, name), str)]
    if len(candidates) == len(real_lists):
        return real_lists
    if layout.rules < Rules.CURRENT:
        return _message_columns_in_version_1(layout, candidates, real_lists)
    if _whole_row_looks_like_messages(layout, candidates):
        return candidates
    if layout.in_cells:
        return _message_cells(values, layout, candidates)
    return real_lists


def _message_columns_in_version_1(
    layout: Layout, candidates: list[str], real_lists: list[str]
) -> list[str]:
    """Version 1 went by the table's roles alone, whatever else the row held."""
    if DECODED_IN_VERSION_1 & layout.columns.keys():
        return candidates
    return real_lists


def _whole_row_looks_like_messages(layout: Layout, candidates: list[str]) -> bool:
    """Whether the prompt and all answers are `candidates`, which is unlikely to be by chance.

    One column alone shows too little, unless it is a spreadsheet's prompt with no answer.
    """
    answers = layout.columns_of(ANSWER_ROLES)
    if candidates != layout.columns_of(PROMPT_ROLES) + answers:
        return False
    is_a_lone_prompt_cell = layout.in_cells and not answers
    return len(candidates) > 1 or is_a_lone_prompt_cell


def _message_cells(values: Json, layout: Layout, candidates: list[str]) -> list[str]:
    """Return those of a spreadsheet row's `candidates` that are taken for messages.

    A spreadsheet has no other way to hold a list, so less evidence is needed.
    """
    prompts = layout.columns_of(PROMPT_ROLES)
    answers = layout.columns_of(ANSWER_ROLES)
    list_cells = [name for name in candidates if str(field(values, name)).lstrip().startswith("[")]
    is_a_pair = len(answers) == 2
    if is_a_pair and set(answers) <= set(candidates):
        return [*list_cells, *answers]
    if is_a_pair and not prompts:
        return list_cells
    return [name for name in list_cells if name in prompts]


def with_messages_decoded(values: Json, layout: Layout) -> Json:
    """Return the row with lists of messages in place of their JSON."""
    names = message_columns(values, layout)
    for name in layout.columns_of([*chat_roles(layout.columns), "history"]):
        # These columns are never text to learn, so the looser test of version 1 is enough.
        if holds_messages(field(values, name), Rules.VERSION_1):
            names.append(name)
    decoded = {}
    for name in names:
        value = field(values, name)
        if not isinstance(value, str):
            continue
        try:
            decoded[plain_name(name)] = parse_json(value)
        except ValueError as error:
            raise BadRow(
                f"field {name}: holds messages that are not JSON ({error}). Write them as JSON"
            ) from None
    if not decoded:
        return values
    return {name: decoded.get(plain_name(name), value) for name, value in values.items()}
