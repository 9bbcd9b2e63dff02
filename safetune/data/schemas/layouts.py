"""Which column plays which role, under the names of TRL, Axolotl, LLaMA-Factory, ms-swift and OpenAI."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from safetune.data.images.pixels import refuse_unclear_columns
from safetune.data.rows import BadRow, field, is_blank, plain_name
from safetune.data.schemas.messages import holds_messages, read_messages
from safetune.data.schemas.prompts import placeholders
from safetune.errors import UserError, did_you_mean
from safetune.recipe.data import Columns
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

# A shape is the roles that a row must have. The first shape that a table has the columns for is taken.
Shape = tuple[str, ...]
SUPERVISED: list[Shape] = [
    ("input_ids",),
    ("image", "completion"),
    ("messages",),
    ("prompt", "completion"),
    ("text",),
]
WITHOUT_A_PROMPT = [("image", "completion"), ("text",)]
PAIRS: list[Shape] = [
    ("prompt", "chosen", "rejected"),
    ("messages", "chosen", "rejected"),
    ("chosen", "rejected"),
    ("messages", "rejected"),
]
UNPAIRED: list[Shape] = [("prompt", "completion", "label"), ("messages", "label")]
SHAPES = {
    "sft": SUPERVISED,
    "kto": UNPAIRED + PAIRS,
    "classify": [*UNPAIRED, ("text", "label"), ("prompt", "label")],
}

USUAL_NAMES = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["prompt", "instruction"],
    "completion": ["completion", "output", "response"],
    "input_ids": ["input ids"],
    "image": ["image"],
    "text": ["text"],
}
MORE_NAMES = USUAL_NAMES | {  # beside a label or a pair of answers, these can mean nothing else
    "prompt": [*USUAL_NAMES["prompt"], "question", "input"],
    "chosen": ["chosen", "chosen response", "preferred output"],
    "rejected": ["rejected", "rejected response", "non preferred output", "rejected messages"],
    "label": ["label", "kto tag", "labels"],
    "text": ["text", "sentence"],
}

# The roles that a row may have besides its shape's.
LOSS_MASKS = "completion_mask", "assistant_masks", "assistant_mask", "loss_mask"
BESIDE_IDS = {role: [plain_name(role)] for role in ("labels", "attention_mask", *LOSS_MASKS)}
BESIDE_A_PROMPT = {
    "system": ["system", "system prompt", "system message"],
    "tools": ["tools", "functions"],
    "history": ["history", "chat history"],
    "instruction": ["instruction"],
    "input": ["input"],
    "context": ["context"],
}
ANSWER_ROLES = "completion", "chosen", "rejected"
DECODED_IN_VERSION_1 = {
    "chosen",
    "label",
    "images",
}  # beside these roles, any JSON with a role was a message


@dataclass(frozen=True)
class Layout:
    kind: str  # tokens, image, chat, prompted or text
    columns: dict[str, str]  # role to column
    rules: Rules = Rules.CURRENT
    in_cells: bool = False  # a CSV file or a workbook, which can hold a list only as text
    is_document: bool = False  # text that is learnt whole, with no prompt

    @property
    def has_a_prompt(self) -> bool:
        return self.kind in ("chat", "prompted", "text") and not self.is_document

    @property
    def takes_a_prompt_template(self) -> bool:
        return self.kind in ("prompted", "chat") and not {"messages", "text"} & self.columns.keys()

    def with_side_columns(self, names: Iterable[str]) -> "Layout":
        """For a row with these columns. A file's first rows need not have them all."""
        free = {plain_name(name): name for name in names if name not in self.columns.values()}
        found = {}
        for role, usual in self._side_roles().items():
            present = [free[name] for name in usual if name in free]
            if present:
                found[role] = present[0]
        return replace(self, columns=found | self.columns)

    def _side_roles(self) -> dict[str, list[str]]:
        if self.kind == "tokens":
            return BESIDE_IDS
        if not self.has_a_prompt:
            return {}
        if (
            self.rules is Rules.CURRENT
            and "messages" in self.columns
            and "chosen" not in self.columns
        ):
            return BESIDE_A_PROMPT | {"completion": USUAL_NAMES["completion"]}
        if self.rules is Rules.CURRENT:
            return BESIDE_A_PROMPT
        roles = {} if self.kind == "text" else {"system": ["system"], "tools": ["tools"]}
        if plain_name(self.columns.get("prompt", "")) == "instruction":
            roles |= {"context": ["input", "context"], "history": ["history"]}
        return roles


@dataclass(frozen=True)
class Asking:
    """Rows that are to be answered or scored need have no answer and no label. Otherwise they read as training's."""

    plain_text: bool = False  # the run was trained on the role `text`
    with_answers: bool = True  # a classifier was given answers too
    mappings: Sequence[Columns] = ()  # those of the sources that the run was trained on


@dataclass(frozen=True)
class Schema:
    """The rows that a job can read."""

    objective: str = "sft"
    rules: Rules = Rules.CURRENT
    sees_media: bool = False
    asking: Asking | None = None
    new_files: bool = (
        False  # no stored run has read them, so none depends on how an older version did
    )

    @property
    def file_rules(self) -> Rules:
        return Rules.CURRENT if self.new_files else self.rules

    def shapes(self) -> list[Shape]:
        trained = SHAPES.get(self.objective, PAIRS)
        if self.asking is None:
            return trained
        text: list[Shape] = [("text",)] if self.asking.plain_text else []
        if self.objective == "classify":
            answered: list[Shape] = [("prompt", "completion")] if self.asking.with_answers else []
            return [*answered, ("messages",), *text, ("prompt",)]
        pairs = [shape for shape in trained if "rejected" in shape]
        if self.objective == "sft":
            return [("messages",), ("prompt", "completion"), ("prompt",), *text]
        if self.objective == "kto":
            return [("prompt", "completion"), ("messages",), *pairs, ("prompt",), *text]
        return [*pairs, ("prompt", "completion"), ("messages",), ("prompt",), *text]

    def usual_names(self) -> dict[str, list[str]]:
        if self.asking is None:
            return USUAL_NAMES if self.objective == "sft" else MORE_NAMES
        names = dict(MORE_NAMES)
        if not self.asking.plain_text:
            names["prompt"] = [*names["prompt"], *names["text"]]
        if self.objective == "reward":
            names["completion"] = [*names["completion"], "answer", "chosen"]
        return names

    def mapping_for(self, names: list[str], mapped: Columns) -> Columns:
        """A file of prompts need not have all the columns that the run was trained on."""
        if self.asking is None:
            return mapped
        present = set(map(plain_name, names))
        mapped = max(
            [mapped, *self.asking.mappings],
            key=lambda each: len(present & set(map(plain_name, each.values()))),
        )
        kept: Columns = {
            role: name
            for role, name in mapped.items()
            if plain_name(name) in present and role != "label"
        }
        if "chosen" in kept and "rejected" in mapped and "rejected" not in kept:
            kept["completion"] = kept.pop("chosen")
        if "text" in kept and not self.asking.plain_text:
            kept["prompt"] = kept.pop("text")
        return kept

    def match(
        self, names: list[str], mapped: Columns, prompt_template: str | None
    ) -> dict[str, str] | None:
        """Role to column, for the first shape that fits."""
        present = {plain_name(name): name for name in names}
        mapped = self.mapping_for(names, mapped)
        columns: dict[str, str] = {}
        for role, name in mapped.items():
            if plain_name(name) not in present:
                return None
            columns[role] = name if name in names else present[plain_name(name)]
        taken = set(columns.values())
        for role_name, usual in self.usual_names().items():
            free = [
                present[name] for name in usual if name in present and present[name] not in taken
            ]
            if free:
                columns.setdefault(role_name, free[0])

        slots = set(map(plain_name, placeholders(prompt_template or "")))
        questions = [
            present[name]
            for name in ("prompt", "question")
            if name in present and present[name] not in taken
        ]
        is_chosen_by_hand = bool(mapped.keys() & {"prompt", "text"} or slots - {"prompt"})
        if questions and not is_chosen_by_hand and self._text_answers_a_question(columns):
            columns["prompt"] = questions[0]
            columns["completion"] = columns.pop("text")

        available, shapes = set(columns), self.shapes()
        if (
            slots and slots <= present.keys()
        ):  # a template that other columns fill stands in for the prompt's own
            available.add("prompt")
        if slots and self.objective != "sft":
            shapes = sorted(shapes, key=lambda shape: "prompt" not in shape)
        for shape in shapes:
            allowed = {*shape, *_mappable_beside(shape)}
            if (
                "messages" in shape
                and "rejected" not in shape
                and ("messages" in mapped or "prompt" not in available)
            ):
                allowed.add("completion")
            if set(shape) <= available and mapped.keys() <= allowed:
                found = {
                    role: name for role, name in columns.items() if role in shape or role in mapped
                }
                if shape == (
                    "messages",
                    "rejected",
                ):  # ms-swift's pair: the chat ends with the chosen answer
                    found["chosen"] = found.pop("messages")
                return found
        return None

    def _text_answers_a_question(self, columns: dict[str, str]) -> bool:
        """A classifier reads both, as in `question, sentence, label`."""
        if self.objective != "classify" or self.rules < Rules.CURRENT:
            return False
        if self.asking and not self.asking.with_answers:
            return False
        return "text" in columns and not columns.keys() & {"completion", "messages"}

    def is_header(self, names: list[str], mapped: Columns, prompt_template: str | None) -> bool:
        """Pairs count under `sft` too, so that the error can say what they are."""
        pairs = self.objective == "sft" and Schema("dpo").match(names, mapped, prompt_template)
        return bool(pairs) or self.match(names, mapped, prompt_template) is not None

    def find(
        self,
        path: str,
        names: list[str],
        mapped: Columns,
        prompt_template: str | None,
        rows: Sequence[Json],
        in_cells: bool,
    ) -> Layout:
        """`rows` are the table's first, which show whether it holds messages or text."""
        columns = self.match(names, mapped, prompt_template)
        training_sft = self.objective == "sft" and self.asking is None
        if training_sft:
            _refuse_other_objectives(path, names, mapped, columns, rows)
        if self.asking is None:
            is_prompted = columns is None or _kind(columns, prompt_template) == "prompted"
            _refuse_missing_columns(path, names, mapped, prompt_template if is_prompted else None)
        if columns is None:
            raise UserError(f"{path}: {self._what_is_needed(names, mapped)}")
        is_document = self.objective == "sft" and "text" in columns
        layout = Layout(_kind(columns, prompt_template), columns, self.rules, in_cells, is_document)
        if training_sft and not mapped:
            refuse_unclear_columns(path, layout.kind, set(map(plain_name, names)))
        if (
            layout.has_a_prompt
            and layout.kind != "chat"
            and (self.rules is Rules.CURRENT or not training_sft)
        ):
            full = layout.with_side_columns(names)
            if any(_needs_a_chat_template(row, full) for row in rows):
                layout = replace(layout, kind="chat")
        return layout.with_side_columns(names)

    def _what_is_needed(self, names: list[str], mapped: Columns) -> str:
        shapes = "; ".join(" + ".join(shape) for shape in self.shapes())
        if self.asking:
            wanted = " or ".join(
                dict.fromkeys([mapped.get("prompt", "prompt"), "prompt", "messages"])
            )
            return f"has no column {wanted}. Its columns are: {_listed(names)}. Name one in data.columns.prompt."
        if self.objective == "sft":
            return (
                f"cannot tell what to train on from its columns: {_listed(names)}. A header must name them, and "
                "data.columns their roles, such as {prompt: question, completion: answer}. "
                f"A row is one of: {shapes}."
            )
        return (
            f"with objective.kind: {self.objective}, a row is one of: {shapes}. Its columns are: {_listed(names)}. "
            "Name their roles in data.columns, or set another objective.kind."
        )


def _mappable_beside(shape: Shape) -> Iterable[str]:
    if shape == ("input_ids",):
        return ["labels"]
    if shape in WITHOUT_A_PROMPT:
        return []
    return BESIDE_A_PROMPT


def _kind(columns: dict[str, str], prompt_template: str | None) -> str:
    for role, kind in (
        ("input_ids", "tokens"),
        ("image", "image"),
        ("messages", "chat"),
        ("text", "text"),
    ):
        if role in columns:
            return kind
    return "prompted" if "prompt" in columns or prompt_template else "text"


def message_columns(values: Json, layout: Layout) -> list[str]:
    """Those of a row's prompt and answers that hold messages, as a list or as its JSON.

    JSON in a string may also be text to learn. It is taken for messages only if nothing in the row says otherwise.
    """
    prompts = [layout.columns[role] for role in ("prompt", "text") if role in layout.columns]
    answers = [layout.columns[role] for role in ANSWER_ROLES if role in layout.columns]
    found = [
        name for name in prompts + answers if holds_messages(field(values, name), layout.rules)
    ]
    lists = [name for name in found if not isinstance(field(values, name), str)]
    if len(found) == len(lists):
        return lists
    if layout.rules < Rules.CURRENT:
        return found if DECODED_IN_VERSION_1 & layout.columns.keys() else lists
    if found == prompts + answers and (len(found) > 1 or (layout.in_cells and not answers)):
        return found
    if not layout.in_cells:
        return lists
    cells = [name for name in found if str(field(values, name)).lstrip().startswith("[")]
    if len(answers) == 2 and set(answers) <= set(found):
        return [*cells, *answers]
    return [name for name in cells if name in prompts or (len(answers) == 2 and not prompts)]


def _needs_a_chat_template(values: Json, layout: Layout) -> bool:
    try:
        if message_columns(values, layout):
            return True
        turns = [layout.columns[role] for role in ("history", "tools") if role in layout.columns]
        return layout.rules is Rules.CURRENT and any(
            not is_blank(field(values, name)) for name in turns
        )
    except BadRow:  # which reading the row will tell
        return False


def _listed(names: list[str]) -> str:
    return ", ".join(name[:40] for name in names[:20]) or "none"


def _refuse_missing_columns(
    path: str, names: list[str], mapped: Columns, prompt_template: str | None
) -> None:
    needed = {f"data.columns.{role}": column for role, column in mapped.items()}
    for slot in placeholders(prompt_template or ""):
        if slot != "prompt":
            needed[f"{{{slot}}} in data.prompt_template"] = slot
    for key, column in needed.items():
        if plain_name(column) not in map(plain_name, names):
            hint = did_you_mean(column, names) or " Name one of them, or add a header line."
            raise UserError(
                f"{path}: has no column {column} for {key}. Its columns are: {_listed(names)}.{hint}"
            )


def _refuse_other_objectives(
    path: str, names: list[str], mapped: Columns, found: dict[str, str] | None, rows: Sequence[Json]
) -> None:
    """`found` are the columns to learn answers from, if the table has any. Some have a whole chat beside each pair."""
    pair = Schema("dpo").match(names, mapped, None)
    if pair and found and "messages" in found and "messages" in pair:
        chats = [row.get(pair["messages"]) for row in rows]
        if not any(map(_ends_with_an_answer, chats)):
            found = None
    if found:
        return
    if pair:
        raise UserError(
            f"{path}: its rows are pairs of {pair['chosen']} and {pair['rejected']} answers. Set objective.kind to "
            "dpo, ipo, simpo, orpo, kto or reward. Or learn the chosen ones alone, by their role in data.columns."
        )
    labelled = Schema("classify").match(names, mapped, None)
    if labelled:
        kind = "kto or classify" if Schema("kto").match(names, mapped, None) else "classify"
        raise UserError(
            f"{path}: the role label, of its column {labelled['label']}, needs objective.kind: {kind}."
        )


def _ends_with_an_answer(chat: object) -> bool:
    try:
        return read_messages(chat, "", ())[-1]["role"] == "assistant"
    except BadRow:  # which reading the row will tell
        return True
