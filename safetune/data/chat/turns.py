"""From a conversation to the texts to train on, and the characters in them that the model should write.

Nothing here knows a template. Each piece of the conversation is followed through it, and must come out whole, on
the right side of the mask.
"""

import itertools
import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import ANSWER, CALL, form_of, render
from safetune.data.chat.pieces import Found, Piece, mark, moved, unmark
from safetune.data.chat.stops import any_of, endings, stop_tokens
from safetune.data.rows import BadRow, as_text, on_purpose
from safetune.data.schemas.messages import CALL_TEXT, Chat, Message
from safetune.recipe.versions import Rules

Span = tuple[int, int]
ANOTHER = "Give data.template a file that writes it, or `default`"
_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)


@dataclass(slots=True)
class ChatText:
    text: str
    spans: list[Span]
    messages: int = 0  # how many of the conversation's it holds


@dataclass(slots=True)
class _Rendered:
    """The conversation up to some message."""

    messages: list[Message]
    marked: list[Message]
    tools: list | None
    pieces: list[Piece]
    added: int
    text: str = ""
    found: list[Found] = field(default_factory=list)
    markers: list[Span] = field(default_factory=list)
    # By message, so that the work for a turn does not grow with the conversation:
    places: dict[int, list[int]] = field(
        default_factory=lambda: defaultdict(list)
    )  # of its pieces in `found`
    lost: dict[int, list[Piece]] = field(default_factory=lambda: defaultdict(list))
    # How much of the text that opens a turn is the prompt's. Most turns open alike.
    prompt_lengths: dict[tuple[str, bool, str], int] = field(default_factory=dict)


class TurnFinder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, of_model: Sequence[int], rules: Rules
    ) -> None:
        """`of_model` are the stop tokens of its generation config."""
        self.template = tokenizer.chat_template
        self.rules = rules
        self.lenient = rules is Rules.SAME_ROWS  # then a row is always one sample
        self.form, self.variables = form_of(self.template), tokenizer.special_tokens_map
        self.has_markers = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.template))
        known = [
            token for token in stop_tokens(tokenizer, list(of_model)) if 0 <= token < len(tokenizer)
        ]
        self.stops = any_of(tokenizer.convert_ids_to_tokens(known))
        # Where a turn ends with the next role's token, the last turn needs that token too.
        self.closers = {}
        for is_call, turn in enumerate((ANSWER, CALL)):
            stop = self.stops.search(endings(tokenizer, turn)[1])
            self.closers[bool(is_call)] = stop[0] if stop else tokenizer.eos_token
        question = self.form.shaped([{"role": "user", "content": "a"}])
        self.has_prompt = (
            len({self._render(question, add_generation_prompt=on)[0] for on in (True, False)}) > 1
        )

    def _render(self, messages: list[Message], **options: object) -> tuple[str, list[Span]]:
        return render(self.template, messages, **options, **self.variables)

    def find(self, chat: Chat) -> tuple[list[ChatText], set[str]]:
        """The samples, and what there is to note of them. Each supervised turn is in one sample.

        A turn that is not whole once later ones follow it gets a sample that ends with it, as a server would see it.
        """
        messages = [self.form.with_reasoning_moved(message) for message in chat.messages]
        marked, pieces = mark(messages)
        messages, marked = self.form.shaped(messages), self.form.shaped(marked)
        events: set[str] = set()
        samples, waiting, end = list[ChatText](), chat.supervised, len(messages)
        while True:
            rendered = self._rendered(
                _Rendered(messages[:end], marked[:end], chat.tools, pieces, chat.added)
            )
            self._check_inputs(rendered, events)
            sample, later = ChatText(rendered.text, [], end), []
            for at in waiting:
                if not self._supervise(rendered, at, chat.messages[at], sample, events):
                    later.append(at)
            if sample.spans or not (later or samples):
                samples.append(sample)
            if not later:
                return samples[::-1], events | ({"per turn"} if end < len(messages) else set())
            waiting, end = later, later[-1] + 1

    def _rendered(self, rendered: _Rendered) -> _Rendered:
        options = {"tools": rendered.tools, "return_assistant_tokens_mask": self.has_markers}
        rendered.text, rendered.markers = self._render(rendered.messages, **options)
        as_text(rendered.text, "messages")  # tools and their calls have not been looked at yet
        plain, found = unmark(
            self._render(rendered.marked, tools=rendered.tools)[0], rendered.pieces
        )
        if plain != rendered.text:
            place = moved(plain, rendered.text)
            found = [Found(each.piece, place(each.start), place(each.end)) for each in found]
        rendered.found = [each for each in found if each.end > each.start]
        for index, each in enumerate(rendered.found):
            rendered.places[each.piece.at].append(index)
        shown = {id(each.piece) for each in rendered.found}
        for piece in rendered.pieces:
            if piece.at < len(rendered.messages) and id(piece) not in shown:
                rendered.lost[piece.at].append(piece)
        return rendered

    def _check_inputs(self, rendered: _Rendered, events: set[str]) -> None:
        for piece in itertools.chain.from_iterable(rendered.lost.values()):
            role = rendered.messages[piece.at]["role"]
            if role == "system" and self.rules < Rules.CURRENT:
                events.add("lost")
            elif role != "assistant" or piece.kind == "call":
                what = (
                    "leaves tool calls out"
                    if piece.kind == "call"
                    else f"leaves out this {role} message"
                )
                self._refuse(rendered, piece.at, f"{what}. {ANOTHER}", events)
        for name in _names_of(rendered.tools or []):
            if name in rendered.text or json.dumps(name)[1:-1] in rendered.text:
                continue
            if self.rules is Rules.CURRENT:
                raise BadRow(
                    f"the chat template leaves out the tool {name[:40]}. {ANOTHER}. {on_purpose('tools')}"
                )
            events.add("lost")

    def _refuse(self, rendered: _Rendered, at: int, cause: str, events: set[str]) -> None:
        if not self.lenient:
            raise BadRow(f"message {at + 1 - rendered.added}: the chat template {cause}")
        events.add("lost")

    def _supervise(
        self, rendered: _Rendered, at: int, message: Message, sample: ChatText, events: set[str]
    ) -> bool:
        """Adds the turn's spans to the sample. False if the turn needs a sample of its own."""
        is_last, lost = (
            at == len(rendered.messages) - 1,
            {piece.kind for piece in rendered.lost.get(at, ())},
        )
        if lost and not (is_last or self.lenient):
            return False
        if "reasoning" in lost:
            self._refuse(
                rendered,
                at,
                f"leaves out its reasoning. {ANOTHER}, or add reasoning to data.ignore",
                events,
            )
        if "content" in lost and message.get("tool_calls"):
            if self.rules is Rules.CURRENT:
                self._refuse(
                    rendered,
                    at,
                    f"leaves out the text beside its call. {ANOTHER}. {on_purpose(CALL_TEXT)}",
                    events,
                )
            events.add("lost")
        elif "content" in lost:
            self._refuse(rendered, at, f"leaves out this answer. {ANOTHER}", events)
        text, spans = sample.text, []
        for index, (after, start, end, before) in enumerate(_runs(rendered, at)):
            start = start if index else self._start(rendered, at, after, start)
            if stop := self.stops.search(text, end, before):
                end = stop.end()
            elif typed := [m for m in self.stops.finditer(text, start, end) if m.end() == end]:
                end = typed[0].end()
            elif before == len(text) and (
                is_last or self.lenient
            ):  # else the model would never learn to stop
                text = text.rstrip() + self.closers[bool(message.get("tool_calls"))]
                end = len(text)
            elif not (is_last or self.lenient):
                return False
            spans.append((start, end))
        written = "".join(text[start:end] for start, end in spans)
        arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        if not all(any(way in written for way in ways) for ways in _spellings(arguments)):
            self._refuse(rendered, at, f"leaves out a tool call's arguments. {ANOTHER}", events)
        sample.text = text
        sample.spans += spans
        return True

    def _start(self, rendered: _Rendered, at: int, after: int, first: int) -> int:
        """Where the prompt that a server would send ends: between the piece before, and the turn's `first`."""
        marker = bisect_right(rendered.markers, first, key=lambda span: span[0]) - 1
        if marker >= 0:
            start, end = rendered.markers[marker]
            if after <= start and first < end:
                return start
        if not at:
            return first
        previous = rendered.messages[at - 1]
        opening = previous["role"], "tool_calls" in previous, rendered.text[after:first]
        if opening not in rendered.prompt_lengths:
            rendered.prompt_lengths[opening] = (
                self._end_of_prompt(rendered, at, after, first) - after
            )
        return after + rendered.prompt_lengths[opening]

    def _end_of_prompt(self, rendered: _Rendered, at: int, after: int, first: int) -> int:
        text = rendered.text
        history = rendered.marked[:at]
        prompt = self._render(history, tools=rendered.tools, add_generation_prompt=True)[0]
        if (
            not self.has_prompt
        ):  # then whatever it writes before a plain answer is the prompt's, if it is not blank
            whole = self._render([*history, *self.form.shaped([ANSWER])], tools=rendered.tools)[
                0
            ].rpartition("Pong")[0]
            prompt = whole if whole.removeprefix(prompt).strip() else prompt
        prompt, found = unmark(prompt, rendered.pieces)
        if text.startswith(prompt) and after <= len(prompt) <= first:
            return len(prompt)
        # The template rewrites earlier turns, or its prompt begins the answer in a way that this one does not.
        tail = prompt[found[-1].end if found else 0 :]
        pairs = zip(
            _TAG_OR_WORD.findall(tail), _TAG_OR_WORD.findall(text[after:first]), strict=False
        )
        return after + sum(
            len(same) for same, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
        )


def before_a_plain_answer(
    prompt: str, template: str, chat: Chat, special_tokens: Mapping[str, object]
) -> str:
    """Some templates end a prompt with `<think>`, which training never wrote before an answer with no reasoning."""
    form = form_of(template)
    messages = form.shaped([*map(form.with_reasoning_moved, chat.messages), ANSWER])
    trained = render(template, messages, tools=chat.tools, **special_tokens)[0]
    if trained.startswith(prompt):
        return prompt
    pairs = zip(_TAG_OR_WORD.findall(prompt), _TAG_OR_WORD.findall(trained), strict=False)
    shared = "".join(
        same for same, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
    )
    # If they part within the conversation, the template rewrites earlier turns, and its prompt stands.
    conversation = render(template, messages[:-1], tools=chat.tools, **special_tokens)[0]
    return shared if len(shared) >= len(conversation.rstrip()) else prompt


def _runs(rendered: _Rendered, at: int) -> Iterator[tuple[int, int, int, int]]:
    """Each stretch of a turn's pieces: the end of the piece before it, its start and end, and the next piece's start.

    A template may put a tool's result inside the turn, and may repeat a call's name beside its result.
    """
    found, seen = rendered.found, set()
    # Places that follow each other differ from their ranks by the same amount.
    for _, ranked in itertools.groupby(
        enumerate(rendered.places.get(at, ())), lambda pair: pair[1] - pair[0]
    ):
        places = [place for _, place in ranked]
        new = []
        for place in places:
            if id(found[place].piece) not in seen:
                seen.add(id(found[place].piece))
                new.append(found[place])
        if new:
            after = found[places[0] - 1].end if places[0] else 0
            before = (
                found[places[-1] + 1].start if places[-1] + 1 < len(found) else len(rendered.text)
            )
            yield after, new[0].start, new[-1].end, before


def _names_of(tools: list) -> Iterator[str]:
    for tool in tools:
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            yield function["name"]


def _spellings(value: object) -> Iterator[Sequence[str]]:
    """For each word in a call's arguments, the ways in which a template may write it."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _spellings(item)
    elif isinstance(value, str):
        yield from ((word, json.dumps(word)[1:-1]) for word in re.findall(r"\w+", value)[:50])
    elif type(value) is int:
        yield (str(value),)
