"""The row layouts that are recognised: those of TRL, Axolotl, LLaMA-Factory, ms-swift, OpenAI.

A role is what a column means, such as `prompt`. A shape is the roles that a row must have. The
first shape that a table has the columns for is taken. Column names are given as `plain_name`
spells them: in lower case, with a space for `_` and `-`.

To add a layout:

- If it only names its columns differently, add the names to `USUAL_NAMES` or `BESIDE_A_PROMPT`.
- If it combines known roles in a new way, add its shape to the objective's list.
- If a column has a structure of its own, it is a new role. Add its names, its shape and its entry
  in `KIND_BY_ROLE` here, and turn its value into messages in `ConversationReader._read_chat`
  (conversation.py). To let `data.columns` name it, add it to `Role` in recipe/data.py.
"""

from collections.abc import Iterable

from safetune.recipe.objective import RowKind

Shape = tuple[str, ...]
NamesByRole = dict[str, list[str]]

TOKENS: Shape = ("input_ids",)
CAPTION: Shape = ("image", "completion")
CHAT: Shape = ("messages",)
PROMPT: Shape = ("prompt",)
PROMPT_AND_COMPLETION: Shape = ("prompt", "completion")
TEXT: Shape = ("text",)
# ms-swift's pair, in which the chat ends with the chosen answer.
CHAT_AND_REJECTED: Shape = ("messages", "rejected")

SUPERVISED: list[Shape] = [TOKENS, CAPTION, CHAT, PROMPT_AND_COMPLETION, TEXT]
PAIRS: list[Shape] = [
    ("prompt", "chosen", "rejected"),
    ("messages", "chosen", "rejected"),
    ("chosen", "rejected"),
    CHAT_AND_REJECTED,
]
LABELLED_ANSWERS: list[Shape] = [("prompt", "completion", "label"), ("messages", "label")]
LABELLED_TEXTS: list[Shape] = [("text", "label"), ("prompt", "label")]
# A prompt that the model is to answer may have the right answer beside it, for rewards.
PROMPTS: list[Shape] = [PROMPT_AND_COMPLETION, PROMPT, ("messages", "completion"), CHAT]

# The columns that get a role with no entry in `data.columns`. The first that a table has is taken.
USUAL_NAMES: NamesByRole = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["prompt", "instruction"],
    "completion": ["completion", "output", "response"],
    "input_ids": ["input ids"],
    "image": ["image"],
    "text": ["text"],
}
# Beside a label or a pair of answers, a few more names can mean nothing else.
NAMES_BESIDE_TARGETS: NamesByRole = USUAL_NAMES | {
    "prompt": [*USUAL_NAMES["prompt"], "question", "input"],
    "chosen": ["chosen", "chosen response", "preferred output"],
    "rejected": ["rejected", "rejected response", "non preferred output", "rejected messages"],
    "label": ["label", "kto tag", "labels"],
    "text": [*USUAL_NAMES["text"], "sentence"],
}
NAMES_BESIDE_REWARDS: NamesByRole = USUAL_NAMES | {
    "prompt": [*USUAL_NAMES["prompt"], "question", "problem", "input", "text"],
    "completion": ["completion", "answer", "solution", "ground truth", "output", "response"],
}

# The optional roles of a row that has a prompt.
BESIDE_A_PROMPT: NamesByRole = {
    "system": ["system", "system prompt", "system message"],
    "tools": ["tools", "functions"],
    "history": ["history", "chat history"],
    "instruction": ["instruction"],
    "input": ["input"],
    "context": ["context"],
}
# The optional roles of a row that is tokenized already.
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
BESIDE_IDS: NamesByRole = {
    role: [role.replace("_", " ")] for role in ("labels", "attention_mask", *LOSS_MASKS)
}
ANSWER_ROLES = ("completion", "chosen", "rejected")
# The role that `completion` becomes where the model writes its own. Since it is not learnt, it may
# hold any value, such as a number or a list of tests.
REFERENCE = "reference"

# The first of these roles that a table has decides its `Layout.kind`. A role of the kind `chat`
# holds a whole conversation, and is treated as `messages` is.
KIND_BY_ROLE = {
    "input_ids": "tokens",
    "image": "image",
    "messages": "chat",
    "text": "text",
    "prompt": "prompted",
}


def chat_roles(roles: Iterable[str]) -> list[str]:
    """Return those of the `roles` whose column holds a whole conversation, such as `messages`."""
    return [role for role in roles if KIND_BY_ROLE.get(role) == "chat"]


def training_shapes(row_kind: RowKind) -> list[Shape]:
    """Return the shapes that such rows may have in training, in the order to try them."""
    if row_kind is RowKind.SUPERVISED:
        return SUPERVISED
    if row_kind is RowKind.UNPAIRED:
        return LABELLED_ANSWERS + PAIRS
    if row_kind is RowKind.CLASSES:
        return LABELLED_ANSWERS + LABELLED_TEXTS
    if row_kind is RowKind.PROMPTS:
        return PROMPTS
    return PAIRS


def inference_shapes(row_kind: RowKind, plain_text: bool, with_answers: bool) -> list[Shape]:
    """Return the shapes that `generate --input` reads, which need no answer and no label.

    `plain_text` and `with_answers` say what the run was trained on; see `InferenceHints`.
    """
    text = [TEXT] if plain_text else []
    if row_kind is RowKind.PROMPTS:
        return [PROMPT, CHAT]
    if row_kind is RowKind.CLASSES:
        answered = [PROMPT_AND_COMPLETION] if with_answers else []
        return [*answered, CHAT, *text, PROMPT]
    if row_kind is RowKind.SUPERVISED:
        return [CHAT, PROMPT_AND_COMPLETION, PROMPT, *text]
    if row_kind is RowKind.UNPAIRED:
        return [PROMPT_AND_COMPLETION, CHAT, *PAIRS, PROMPT, *text]
    return [*PAIRS, PROMPT_AND_COMPLETION, CHAT, PROMPT, *text]
