"""Follows each piece of a conversation through a chat template, by rendering it with marks around the pieces."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from safetune.data.schemas.messages import IMAGE_PLACE, REASONING_KEYS, Message

Kind = Literal["content", "reasoning", "call"]
# Unicode's noncharacters around a piece's number. A template that writes JSON may escape them.
_MARK = re.compile(r"(?:([\ufdd0\ufdd1])|\\u(fdd[01]))(\d+)(?:\ufdd2|\\ufdd2)")


@dataclass(slots=True)
class Piece:
    """A message's text or reasoning, or the name in one of its calls."""

    at: int
    kind: Kind
    size: int


@dataclass(slots=True)
class Found:
    piece: Piece
    start: int
    end: int


def mark(messages: list[Message]) -> tuple[list[Message], list[Piece]]:
    pieces: list[Piece] = []

    def marked(text: str, at: int, kind: Kind) -> str:
        """Inside the white space, which templates trim."""
        if not (core := text.strip()):
            return text
        number, lead = len(pieces), len(text) - len(text.lstrip())
        pieces.append(Piece(at, kind, len(core)))
        return (
            f"{text[:lead]}\ufdd0{number}\ufdd2{core}\ufdd1{number}\ufdd2{text[lead + len(core) :]}"
        )

    copies = []
    for at, message in enumerate(messages):
        copy, content = dict(message), message["content"]
        if message["role"] == "assistant" and "</think>" in content:  # templates cut there
            reasoning, end, answer = content.rpartition("</think>")
            head = "".join(re.findall(r"^\s*(?:<think>)?", reasoning))
            thought = marked(reasoning.removeprefix(head), at, "reasoning")
            copy["content"] = head + thought + end + marked(answer, at, "content")
        else:
            copy["content"] = IMAGE_PLACE.join(
                [marked(text, at, "content") for text in content.split(IMAGE_PLACE)]
            )
        if len(message) > 2:
            thoughts = {message[key]: None for key in REASONING_KEYS if key in message}
            wrapped = {text: marked(text, at, "reasoning") for text in thoughts}
            copy |= {key: wrapped[message[key]] for key in REASONING_KEYS if key in message}
        if calls := message.get("tool_calls"):
            named = ((call, marked(call["function"]["name"], at, "call")) for call in calls)
            copy["tool_calls"] = [
                call | {"function": call["function"] | {"name": name}} for call, name in named
            ]
        copies.append(copy)
    return copies, pieces


def unmark(marked: str, pieces: list[Piece]) -> tuple[str, list[Found]]:
    """The text without marks, and in order each place where a piece stands whole."""
    parts, size, last = [], 0, 0
    opened: dict[int, int] = {}
    found = []
    for match in _MARK.finditer(marked):
        parts.append(marked[last : match.start()])
        size, last, number = size + len(parts[-1]), match.end(), int(match[3])
        if match[1] == "\ufdd0" or match[2] == "fdd0":
            opened[number] = size
        elif number in opened and number < len(pieces):
            start, piece = opened.pop(number), pieces[number]
            if size - start >= min(
                0.9 * piece.size, piece.size - 16
            ):  # some tidy line ends, or take out a switch
                found.append(Found(piece, start, size))
    return "".join(parts) + marked[last:], found


def moved(plain: str, text: str) -> Callable[[int], int]:
    """From a place in `plain` to that in `text`. They differ if a template looks at how a piece begins or ends."""
    one, other = (re.findall(r"\w+|.", each, re.DOTALL) for each in (plain, text))
    spans, at, to = [], 0, 0
    for _, i, j, k, m in difflib.SequenceMatcher(None, one, other).get_opcodes():
        size, other_size = sum(map(len, one[i:j])), sum(map(len, other[k:m]))
        spans.append((at, at + size, to, to + other_size))
        at, to = at + size, to + other_size
    return lambda place: next(
        (
            end if place == b else min(start + place - a, end)
            for a, b, start, end in spans
            if a <= place <= b and a < b
        ),
        to,
    )
