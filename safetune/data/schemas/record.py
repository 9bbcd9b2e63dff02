"""The one record that every row becomes, whatever its layout, format, objective or command."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from safetune.data.images.rows import RowImages
from safetune.data.sample import Tokens
from safetune.data.schemas.messages import REASONING_KEYS, Message


@dataclass(slots=True)
class RowRecord:
    """What a row says, before any template or tokenizer."""

    # The messages before the answer, with the system prompt, the history and the context.
    prompt: list[Message] = field(default_factory=list)
    # None, one, or the chosen and the rejected. An answer may be several messages.
    answers: list[list[Message]] = field(default_factory=list)
    tools: list | None = None
    label: str | None = None
    # The row's images, whose places are marked in the messages.
    media: RowImages | None = None
    # The ids and labels of a row that was tokenized beforehand, which has nothing else.
    tokens: Tokens | None = None
    # Supervised training also learns the assistant's messages within the prompt.
    learns_history: bool = False
    # The text goes through no chat template.
    plain: bool = False
    # The row gave each answer together with the prompt, as one text.
    one_text: bool = False
    # The row gave messages, rather than a prompt as text.
    from_messages: bool = False
    # The special tokens in its text are meant as tokens.
    parsed: bool = False

    @property
    def has_reasoning(self) -> bool:
        """Whether an answer has reasoning, under a key of its own or in `<think>` tags."""
        for answer in self.answers:
            for message in answer:
                if message["role"] != "assistant":
                    continue
                if "</think>" in message["content"] or message.keys() & set(REASONING_KEYS):
                    return True
        return False

    @property
    def conversations(self) -> list[list[Message]]:
        """The prompt followed by each answer, or the prompt alone if there is none."""
        if not self.answers:
            return [self.prompt]
        return [self.prompt + answer for answer in self.answers]


def text_message(role: str, text: str) -> Message:
    """Return a message that has only text."""
    return {"role": role, "content": text}


def shared_length(sequences: Sequence[Sequence]) -> int:
    """Return the length of the prefix that all the sequences share."""
    for position, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return position
    return min(map(len, sequences))
