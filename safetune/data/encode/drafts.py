"""Drafts: the texts of a row, ready for the tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from safetune.data.chat.forms import Span
from safetune.data.images.tokens import SequenceImages
from safetune.data.sample import Tokens


class DraftKind(Enum):
    """Says which fields of a draft are set, and how they become tokens."""

    TOKENS = auto()  # `tokens`, of a row that was tokenized beforehand
    TEXT = auto()  # `text`, all of which is supervised
    PROMPTED = auto()  # `text` is a prompt, which `completion` answers
    SHARED_PROMPT = auto()  # the same, where the prompt is what two texts begin with
    CHAT = auto()  # `text` from a chat template, and the `spans` of it to supervise
    SOURCE = auto()  # `text`, which an encoder reads
    TEMPLATED_SOURCE = auto()  # the same from a chat template, so it has its special tokens
    TARGET = auto()  # `completion`, which a decoder writes from what an encoder has read


@dataclass(slots=True)
class Draft:
    """One sequence, as text."""

    kind: DraftKind
    text: str = ""
    completion: str = ""
    spans: Sequence[Span] = ()
    tokens: Tokens | None = None
    parsed: bool = False  # the special tokens in its text are meant as tokens
    media: SequenceImages | None = None  # of a chat, in data that has images


@dataclass(slots=True)
class DraftSample:
    """What is stored as one row.

    Its sides are one sequence, the two of a pair, or an answer and the source for an encoder.
    """

    sides: list[Draft]
    label: str | None = None
    media: bytes = b""  # the reference to a captioner's image
    media_hash: bytes = b""
