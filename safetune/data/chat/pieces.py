"""Follows each piece of a conversation through a chat template.

The conversation is rendered twice: as it is, and with numbered marks around each piece. The
marks in the second text show where the pieces stand in the first, and which are missing.
"""

import difflib
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from safetune.data.schemas.messages import IMAGE_PLACE, REASONING_KEYS, Message

PieceKind = Literal["content", "reasoning", "call"]

# A mark is a piece's number between two of Unicode's noncharacters.
_OPENS = "\ufdd0"
_CLOSES = "\ufdd1"
_ENDS_NUMBER = "\ufdd2"
# A template that writes JSON may escape those characters.
_MARK = re.compile(r"(?:(?P<opens>\ufdd0|\\ufdd0)|\ufdd1|\\ufdd1)(?P<number>\d+)(?:\ufdd2|\\ufdd2)")

# Some templates tidy line ends or take out a switch such as /think. A piece still counts as whole
# if it keeps this share of its characters, or loses no more than this number of them.
_LEAST_SHARE_KEPT = 0.9
_CHARACTERS_TO_SPARE = 16


@dataclass(slots=True, eq=False)
class Piece:
    """A message's text, its reasoning, or the name in one of its tool calls."""

    message_index: int
    kind: PieceKind
    length: int


@dataclass(slots=True)
class Occurrence:
    """A place in a rendered text where a piece stands whole."""

    piece: Piece
    start: int
    end: int


@dataclass(slots=True)
class PieceRun:
    """Pieces of one message that follow each other, with no other message's piece between."""

    start: int
    end: int
    previous_end: int  # where the piece before the run ends, or 0
    next_start: int  # where the piece after the run starts, or the length of the text


class Marker:
    """Puts marks around the pieces of messages, and lists those pieces by their numbers."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []

    def mark(self, message: Message, index: int) -> Message:
        """Returns a copy of the conversation's message number `index`, with its pieces marked."""
        marked = message | {"content": self._mark_content(message, index)}
        marked_reasoning: dict[str, str] = {}  # the same text under two keys is one piece
        for key in REASONING_KEYS:
            if key not in message:
                continue
            reasoning = message[key]
            if reasoning not in marked_reasoning:
                marked_reasoning[reasoning] = self._mark_text(reasoning, index, "reasoning")
            marked[key] = marked_reasoning[reasoning]
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_call(call, index) for call in message["tool_calls"]]
        return marked

    def _mark_content(self, message: Message, index: int) -> str:
        """Return the content of the message at `index`, with each piece of its text marked."""
        content = message["content"]
        if message["role"] != "assistant" or "</think>" not in content:
            texts = content.split(IMAGE_PLACE)
            return IMAGE_PLACE.join([self._mark_text(text, index, "content") for text in texts])

        # Templates cut an answer at its tags, so each side is a piece and the tags stay outside.
        before_tag, closing_tag, answer = content.rpartition("</think>")
        reasoning = before_tag.lstrip().removeprefix("<think>")
        opening = before_tag.removesuffix(reasoning)
        marked_reasoning = self._mark_text(reasoning, index, "reasoning")
        marked_answer = self._mark_text(answer, index, "content")
        return opening + marked_reasoning + closing_tag + marked_answer

    def _mark_call(self, call: dict, index: int) -> dict:
        name = self._mark_text(call["function"]["name"], index, "call")
        return call | {"function": call["function"] | {"name": name}}

    def _mark_text(self, text: str, index: int, kind: PieceKind) -> str:
        """The marks go inside the text's white space, because templates trim that."""
        core = text.strip()
        if not core:
            return text
        number = f"{len(self.pieces)}{_ENDS_NUMBER}"
        self.pieces.append(Piece(index, kind, len(core)))
        start = len(text) - len(text.lstrip())
        end = start + len(core)
        return f"{text[:start]}{_OPENS}{number}{core}{_CLOSES}{number}{text[end:]}"


def remove_marks(marked_text: str, pieces: list[Piece]) -> tuple[str, list[Occurrence]]:
    """Returns the text without its marks, and in order each place where a piece stands whole."""
    parts = []
    length = 0  # of the parts so far
    cursor = 0  # in the marked text
    open_starts: dict[int, int] = {}
    occurrences = []
    for mark in _MARK.finditer(marked_text):
        part = marked_text[cursor : mark.start()]
        parts.append(part)
        length += len(part)
        cursor = mark.end()
        number = int(mark["number"])
        if mark["opens"]:
            open_starts[number] = length
        elif number in open_starts and number < len(pieces):
            start = open_starts.pop(number)
            if _is_whole(pieces[number], length - start):
                occurrences.append(Occurrence(pieces[number], start, length))
    parts.append(marked_text[cursor:])
    return "".join(parts), occurrences


def _is_whole(piece: Piece, length: int) -> bool:
    return length >= min(_LEAST_SHARE_KEPT * piece.length, piece.length - _CHARACTERS_TO_SPARE)


class Trace:
    """Where the pieces of a conversation stand in its rendered text, and which are missing.

    All is indexed by message, so that the work for a turn does not grow with the conversation.
    """

    def __init__(self, text: str, marked_text: str, pieces: list[Piece], messages: int) -> None:
        """`text` and `marked_text` are renderings of the conversation's first `messages`."""
        self._text_length = len(text)
        unmarked, occurrences = remove_marks(marked_text, pieces)
        if unmarked != text:  # the template looks at how a piece begins or ends
            occurrences = _moved_to(text, unmarked, occurrences)
        self._occurrences = [place for place in occurrences if place.end > place.start]

        self._indices_by_message: dict[int, list[int]] = defaultdict(list)
        for index, occurrence in enumerate(self._occurrences):
            self._indices_by_message[occurrence.piece.message_index].append(index)

        shown = {occurrence.piece for occurrence in self._occurrences}
        self.lost_by_message: dict[int, list[Piece]] = defaultdict(list)
        for piece in pieces:
            if piece.message_index < messages and piece not in shown:
                self.lost_by_message[piece.message_index].append(piece)

    def runs(self, message_index: int) -> list[PieceRun]:
        """Returns the stretches of the text that hold a message's pieces.

        There may be several, since a template may put a tool's result inside the turn. Only a
        piece's first occurrence counts, since a template may repeat a call's name by its result.
        """
        seen: set[Piece] = set()
        runs = []
        for indices in _consecutive(self._indices_by_message.get(message_index, [])):
            new = []
            for index in indices:
                occurrence = self._occurrences[index]
                if occurrence.piece not in seen:
                    seen.add(occurrence.piece)
                    new.append(occurrence)
            if not new:
                continue
            run = PieceRun(new[0].start, new[-1].end, previous_end=0, next_start=self._text_length)
            if indices[0] > 0:
                run.previous_end = self._occurrences[indices[0] - 1].end
            if indices[-1] + 1 < len(self._occurrences):
                run.next_start = self._occurrences[indices[-1] + 1].start
            runs.append(run)
        return runs


def _consecutive(numbers: list[int]) -> list[list[int]]:
    """Splits ascending numbers at each gap: [1, 2, 5] becomes [[1, 2], [5]]."""
    groups: list[list[int]] = []
    for number in numbers:
        if groups and groups[-1][-1] == number - 1:
            groups[-1].append(number)
        else:
            groups.append([number])
    return groups


@dataclass(slots=True)
class _DiffBlock:
    """Some characters of one text, and those that stand for them in a similar text."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def _moved_to(new_text: str, old_text: str, occurrences: list[Occurrence]) -> list[Occurrence]:
    """Returns where occurrences in the old text stand in a new text that is nearly the same."""
    blocks = _diff_blocks(old_text, new_text)

    def moved(position: int) -> int:
        for block in blocks:
            if position == block.old_end:
                return block.new_end
            if block.old_start <= position < block.old_end:
                return min(block.new_start + position - block.old_start, block.new_end)
        return len(new_text)

    return [Occurrence(old.piece, moved(old.start), moved(old.end)) for old in occurrences]


def _diff_blocks(old_text: str, new_text: str) -> list[_DiffBlock]:
    """Compares two texts word by word. Returns blocks that cover the old text, in order."""
    old_words = re.findall(r"\w+|.", old_text, re.DOTALL)
    new_words = re.findall(r"\w+|.", new_text, re.DOTALL)
    matcher = difflib.SequenceMatcher(None, old_words, new_words)
    blocks = []
    old_start = 0
    new_start = 0
    for _, first_old, after_old, first_new, after_new in matcher.get_opcodes():
        old_end = old_start + sum(map(len, old_words[first_old:after_old]))
        new_end = new_start + sum(map(len, new_words[first_new:after_new]))
        if old_end > old_start:
            blocks.append(_DiffBlock(old_start, old_end, new_start, new_end))
        old_start = old_end
        new_start = new_end
    return blocks
