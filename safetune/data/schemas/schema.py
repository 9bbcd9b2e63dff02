"""Matches a table's columns against the known layouts, or explains why none fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from safetune.data.images.media_names import refuse_unclear_columns
from safetune.data.rows import BadRow, is_blank, plain_name
from safetune.data.schemas.known_layouts import (
    BESIDE_A_PROMPT,
    CAPTION,
    CHAT_AND_REJECTED,
    KIND_BY_ROLE,
    NAMES_BESIDE_REWARDS,
    NAMES_BESIDE_TARGETS,
    REFERENCE,
    TEXT,
    TOKENS,
    USUAL_NAMES,
    NamesByRole,
    Shape,
    chat_roles,
    inference_shapes,
    training_shapes,
)
from safetune.data.schemas.layouts import Layout, message_columns
from safetune.data.schemas.messages import read_messages
from safetune.data.schemas.prompts import placeholders
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Columns
from safetune.recipe.objective import RowKind, rows_of
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

SHAPES_WITHOUT_A_PROMPT = CAPTION, TEXT


@dataclass(frozen=True)
class InferenceHints:
    """What a run was trained on, for reading rows that its model is to answer or score.

    Such rows need no answer and no label. Otherwise they are read as the training rows were.
    """

    plain_text: bool = False  # it was trained on the role `text`
    with_answers: bool = True  # a classifier was given answers too
    mappings: Sequence[Columns] = ()  # the `columns` of its sources


@dataclass(frozen=True)
class Schema:
    """The rows that a job can read.

    In the methods, `names` are a table's columns, `mapped` is the user's `data.columns`, and
    `prompt_template` is `data.prompt_template`.
    """

    objective: str = "sft"
    rules: Rules = Rules.CURRENT
    sees_media: bool = False
    inference: InferenceHints | None = None  # None for rows to train or evaluate on
    # No stored run has read these files, so none depends on how an older version read them.
    new_files: bool = False

    @property
    def row_kind(self) -> RowKind:
        return rows_of(self.objective)

    @property
    def file_rules(self) -> Rules:
        """The rules by which files are found and split into rows."""
        return Rules.CURRENT if self.new_files else self.rules

    def find(
        self,
        path: str,
        names: list[str],
        mapped: Columns,
        prompt_template: str | None,
        rows: Sequence[Json],
        in_cells: bool,
    ) -> Layout:
        """Return a table's layout, or refuse it. Its first `rows` show whether it holds chats."""
        columns = self.match(names, mapped, prompt_template)
        trains_sft = self.row_kind is RowKind.SUPERVISED and self.inference is None
        if trains_sft:
            _refuse_other_objectives(path, names, mapped, columns, rows)
        if self.inference is None:
            _refuse_missing_columns(path, names, _mapped_columns(mapped))
            if columns is None or _kind_of(columns, prompt_template) == "prompted":
                _refuse_missing_columns(path, names, _template_columns(prompt_template))
        if columns is None:
            raise UserError(f"{path}: {self._what_is_needed(names, mapped)}")

        layout = Layout(
            kind=_kind_of(columns, prompt_template),
            columns=columns,
            rules=self.rules,
            in_cells=in_cells,
            is_document=self.row_kind is RowKind.SUPERVISED and "text" in columns,
        )
        if trains_sft and not mapped:
            refuse_unclear_columns(path, layout.kind, {plain_name(name) for name in names})
        # Version 1 never looked for messages in a supervised row's prompt.
        may_be_a_chat = self.rules is Rules.CURRENT or not trains_sft
        if may_be_a_chat and layout.has_a_prompt and layout.kind != "chat":
            whole_layout = layout.with_side_columns(names)
            if any(_needs_a_chat_template(row, whole_layout) for row in rows):
                layout = replace(layout, kind="chat")
        return layout.with_side_columns(names)

    def is_header(self, names: list[str], mapped: Columns, prompt_template: str | None) -> bool:
        """Return whether these can be a table's columns.

        Those of pairs count under `sft` too, so that the error can say what they are.
        """
        if self.row_kind is RowKind.SUPERVISED and Schema("dpo").match(
            names, mapped, prompt_template
        ):
            return True
        return self.match(names, mapped, prompt_template) is not None

    def match(
        self, names: list[str], mapped: Columns, prompt_template: str | None
    ) -> dict[str, str] | None:
        """Return the column of each role for the first shape that fits, or None if none does."""
        mapped = self.mapping_for(names, mapped)
        slots = {plain_name(slot) for slot in placeholders(prompt_template or "")}
        columns = self._candidate_columns(names, mapped, slots)
        if columns is None:
            return None
        available = set(columns)
        if slots and slots <= {plain_name(name) for name in names}:
            available.add("prompt")  # A template that other columns fill makes the prompt.
        shapes = self._shapes()
        if slots and self.row_kind is not RowKind.SUPERVISED:
            shapes = sorted(shapes, key=lambda shape: "prompt" not in shape)  # prompts first

        for shape in shapes:
            if not set(shape) <= available:
                continue
            if not mapped.keys() <= _mappable_roles(shape, mapped, available):
                continue
            matched = {
                role: name for role, name in columns.items() if role in shape or role in mapped
            }
            if shape == CHAT_AND_REJECTED:
                matched["chosen"] = matched.pop("messages")
            if self.row_kind is RowKind.PROMPTS and "completion" in matched:
                matched[REFERENCE] = matched.pop("completion")
            return matched
        return None

    def mapping_for(self, names: list[str], mapped: Columns) -> Columns:
        """Return the mapping that binds a table.

        A file of prompts need not have all the columns that the run was trained on. It takes the
        training source's mapping that it has most columns of, without those that it lacks.
        """
        if self.inference is None:
            return mapped
        present = {plain_name(name) for name in names}

        def columns_present(mapping: Columns) -> int:
            return len(present & {plain_name(name) for name in mapping.values()})

        best = max([mapped, *self.inference.mappings], key=columns_present)
        kept: Columns = {
            role: name
            for role, name in best.items()
            if plain_name(name) in present and role != "label"
        }
        if self.row_kind is RowKind.PROMPTS:
            kept.pop("completion", None)  # only rewards read it, so it may hold anything
        if "chosen" in kept and "rejected" in best and "rejected" not in kept:
            kept["completion"] = kept.pop("chosen")
        if "text" in kept and not self.inference.plain_text:
            kept["prompt"] = kept.pop("text")
        return kept

    def _shapes(self) -> list[Shape]:
        if self.inference is None:
            return training_shapes(self.row_kind)
        return inference_shapes(
            self.row_kind, self.inference.plain_text, self.inference.with_answers
        )

    def _usual_names(self) -> NamesByRole:
        if self.row_kind is RowKind.PROMPTS:
            return NAMES_BESIDE_REWARDS
        if self.inference is None:
            return USUAL_NAMES if self.row_kind is RowKind.SUPERVISED else NAMES_BESIDE_TARGETS
        names = dict(NAMES_BESIDE_TARGETS)
        if not self.inference.plain_text:
            names["prompt"] = [*names["prompt"], *names["text"]]
        if self.row_kind is RowKind.SCORED_PAIRS:
            names["completion"] = [*names["completion"], "answer", "chosen"]
        return names

    def _candidate_columns(
        self, names: list[str], mapped: Columns, slots: set[str]
    ) -> dict[str, str] | None:
        """Return a column for every role that has one, or None if a mapped column is missing."""
        by_plain_name = {plain_name(name): name for name in names}
        columns: dict[str, str] = {}
        for mapped_role, name in mapped.items():
            if plain_name(name) not in by_plain_name:
                return None
            columns[mapped_role] = name if name in names else by_plain_name[plain_name(name)]

        unmapped = {
            plain: name for plain, name in by_plain_name.items() if name not in columns.values()
        }
        for role, usual_names in self._usual_names().items():
            present = [unmapped[name] for name in usual_names if name in unmapped]
            if present:
                columns.setdefault(role, present[0])

        # A classifier reads both a question and its text, as in `question, sentence, label`.
        question = unmapped.get("prompt") or unmapped.get("question")
        user_chose_the_text = bool(mapped.keys() & {"prompt", "text"} or slots - {"prompt"})
        if question and not user_chose_the_text and self._text_may_be_an_answer(columns):
            columns["prompt"] = question
            columns["completion"] = columns.pop("text")
        return columns

    def _text_may_be_an_answer(self, columns: dict[str, str]) -> bool:
        if self.row_kind is not RowKind.CLASSES or self.rules < Rules.CURRENT:
            return False
        if self.inference and not self.inference.with_answers:
            return False
        return "text" in columns and "completion" not in columns and not chat_roles(columns)

    def _what_is_needed(self, names: list[str], mapped: Columns) -> str:
        """Return the message for a table whose columns fit no shape."""
        if self.inference:
            wanted = dict.fromkeys([mapped.get("prompt", "prompt"), "prompt", "messages"])
            return (
                f"has no column {' or '.join(wanted)}. Its columns are: {_listed(names)}. "
                "Name one in data.columns.prompt."
            )
        shapes = "; ".join(" + ".join(shape) for shape in self._shapes())
        if self.row_kind is RowKind.SUPERVISED:
            return (
                f"cannot tell what to train on from its columns: {_listed(names)}. A header must "
                "name them, and data.columns their roles, such as "
                f"{{prompt: question, completion: answer}}. A row is one of: {shapes}."
            )
        return (
            f"with objective.kind: {self.objective}, a row is one of: {shapes}. "
            f"Its columns are: {_listed(names)}. "
            "Name their roles in data.columns, or set another objective.kind."
        )


def _mappable_roles(shape: Shape, mapped: Columns, available: set[str]) -> set[str]:
    """Return the roles that `data.columns` may name for rows of this shape."""
    if shape == TOKENS:
        return {*shape, "labels"}
    if shape in SHAPES_WITHOUT_A_PROMPT:
        return set(shape)
    roles = {*shape, *BESIDE_A_PROMPT}
    # A mapped completion is a chat's last answer, unless it may as well belong to a prompt column.
    is_a_chat = bool(chat_roles(shape)) and "rejected" not in shape
    if is_a_chat and (chat_roles(mapped) or "prompt" not in available):
        roles.add("completion")
    return roles


def _kind_of(columns: dict[str, str], prompt_template: str | None) -> str:
    for role, kind in KIND_BY_ROLE.items():
        if role in columns:
            return kind
    return "prompted" if prompt_template else "text"


def _needs_a_chat_template(values: Json, layout: Layout) -> bool:
    try:
        if message_columns(values, layout):
            return True
        if layout.rules < Rules.CURRENT:
            return False
        return any(not is_blank(layout.value(values, role)) for role in ("history", "tools"))
    except BadRow:
        return False  # The row is reported when it is read.


def _listed(names: list[str]) -> str:
    """Return the first names, shortened, since a file with no header has its data for names."""
    return ", ".join(name[:40] for name in names[:20]) or "none"


def _mapped_columns(mapped: Columns) -> dict[str, str]:
    return {f"data.columns.{role}": column for role, column in mapped.items()}


def _template_columns(prompt_template: str | None) -> dict[str, str]:
    slots = placeholders(prompt_template or "")
    return {f"{{{slot}}} in data.prompt_template": slot for slot in slots if slot != "prompt"}


def _refuse_missing_columns(path: str, names: list[str], needed: dict[str, str]) -> None:
    """`needed` has each column by the key that asks for it."""
    present = {plain_name(name) for name in names}
    for key, column in needed.items():
        if plain_name(column) not in present:
            hint = did_you_mean(column, names) or " Name one of them, or add a header line."
            raise UserError(
                f"{path}: has no column {column} for {key}. "
                f"Its columns are: {_listed(names)}.{hint}"
            )


def _refuse_other_objectives(
    path: str,
    names: list[str],
    mapped: Columns,
    sft_columns: dict[str, str] | None,
    rows: Sequence[Json],
) -> None:
    """Refuse pairs and labelled rows under `sft`, unless they also have answers to learn."""
    pair = Schema("dpo").match(names, mapped, None)
    has_answers = bool(sft_columns)
    if pair and sft_columns and "messages" in sft_columns and "messages" in pair:
        # Beside a pair, `messages` is a whole chat in some data sets, and the prompt in others.
        has_answers = any(_ends_with_an_answer(row.get(pair["messages"])) for row in rows)
    if has_answers:
        return
    if pair:
        raise UserError(
            f"{path}: its rows are pairs of {pair['chosen']} and {pair['rejected']} answers. "
            "Set objective.kind to dpo, ipo, simpo, orpo, kto or reward. "
            "Or learn the chosen ones alone, by their role in data.columns."
        )
    labelled = Schema("classify").match(names, mapped, None)
    if labelled:
        kinds = "kto or classify" if Schema("kto").match(names, mapped, None) else "classify"
        raise UserError(
            f"{path}: the role label, of its column {labelled['label']}, "
            f"needs objective.kind: {kinds}."
        )


def _ends_with_an_answer(chat: object) -> bool:
    try:
        messages = read_messages(chat, name="", ignore=())
    except BadRow:
        return True  # The row is reported when it is read.
    return messages[-1]["role"] == "assistant"
