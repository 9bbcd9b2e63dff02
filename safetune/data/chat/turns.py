"""From a conversation to the texts to train on, and the characters in them to supervise.

Each piece of the conversation is followed through the chat template. It must come out whole, and
on the right side of the loss mask.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import (
    ANSWER,
    Span,
    form_of,
    has_generation_markers,
    render,
    render_text,
)
from safetune.data.chat.pieces import Marker, Piece, PieceRun, Trace, remove_marks
from safetune.data.chat.prompts import shared_opening
from safetune.data.chat.stops import (
    any_of,
    stop_tokens,
    text_after_earlier_answer,
    text_after_earlier_call,
)
from safetune.data.rows import BadRow, as_text, how_to_ignore
from safetune.data.schemas.messages import CALL_TEXT, Chat, Message
from safetune.recipe.versions import Rules

USE_ANOTHER_TEMPLATE = "Give data.template a file that writes it, or `default`"
MOST_WORDS_CHECKED = 50  # of each string among a call's arguments


@dataclass(slots=True)
class ChatText:
    """The text of one training sample, and the spans of it that the model should write."""

    text: str
    spans: list[Span]
    message_count: int  # how many of the conversation's first messages it holds


@dataclass(slots=True)
class ChatTexts:
    """The samples of one conversation, shortest first. Each supervised turn is in exactly one."""

    samples: list[ChatText] = field(default_factory=list)
    # Some turn needed a sample that ends with it.
    is_cut_by_turn: bool = False
    # The template left something out, which only the rules of an older run allow.
    has_losses: bool = False


@dataclass(slots=True)
class _Rendering:
    """A conversation that is rendered up to some message."""

    chat: Chat
    messages: list[Message]  # in the template's form
    marked_messages: list[Message]
    pieces: list[Piece]
    text: str
    generation_spans: list[Span]  # those of the template's `{% generation %}` blocks
    trace: Trace
    has_losses: bool = False
    # How much of the text that opens a turn belongs to the prompt. Most turns open alike.
    prompt_lengths: dict[tuple[str, bool, str], int] = field(default_factory=dict)


class TurnFinder:
    """Finds the assistant's turns in what a tokenizer's chat template makes of conversations."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, model_stops: Sequence[int], rules: Rules
    ) -> None:
        """`model_stops` are the stop tokens of the model's generation config."""
        self.template = tokenizer.chat_template
        self.rules = rules
        # Under these rules a row is always one sample, whatever the template does to it.
        self.is_lenient = rules is Rules.SAME_ROWS
        self.form = form_of(self.template)
        self.special_tokens = tokenizer.special_tokens_map
        self.has_markers = has_generation_markers(self.template)

        stop_ids = stop_tokens(tokenizer, list(model_stops))
        known_ids = [token for token in stop_ids if 0 <= token < len(tokenizer)]
        self.stop_pattern = any_of(tokenizer.convert_ids_to_tokens(known_ids))
        # Where a turn ends with the next role's token, the last turn needs that token too.
        end_token = tokenizer.eos_token
        self.answer_closer = self._first_stop(text_after_earlier_answer(tokenizer)) or end_token
        self.call_closer = self._first_stop(text_after_earlier_call(tokenizer)) or end_token

        question = self.form.shaped([{"role": "user", "content": "a"}])
        as_prompt = self._render(question, add_generation_prompt=True)
        self.has_generation_prompt = as_prompt != self._render(
            question, add_generation_prompt=False
        )

    def find(self, chat: Chat) -> ChatTexts:
        """Returns the samples of a chat, or raises `BadRow` if the template loses a part of it.

        Usually there is one. But a template may drop a turn's reasoning or stop token once later
        turns follow it. Such a turn gets a sample that ends with it, as a server would see it.
        """
        messages = [self.form.with_reasoning_moved(message) for message in chat.messages]
        marker = Marker()
        marked = [marker.mark(message, index) for index, message in enumerate(messages)]
        messages = self.form.shaped(messages)
        marked = self.form.shaped(marked)

        result = ChatTexts()
        pending_turns = chat.supervised
        count = len(messages)
        while True:
            rendering = self._trace(chat, messages[:count], marked[:count], marker.pieces)
            self._check_the_prompt(rendering)
            sample = ChatText(rendering.text, [], count)
            postponed_turns = []
            for index in pending_turns:
                if not self._supervise_turn(rendering, index, sample):
                    postponed_turns.append(index)
            result.has_losses |= rendering.has_losses

            is_only_sample = not postponed_turns and not result.samples
            if sample.spans or is_only_sample:
                result.samples.append(sample)
            if not postponed_turns:
                break
            pending_turns = postponed_turns
            count = postponed_turns[-1] + 1

        result.samples.reverse()
        result.is_cut_by_turn = count < len(messages)
        return result

    def _render(self, messages: list[Message], **options: object) -> str:
        return render_text(self.template, messages, **options, **self.special_tokens)

    def _first_stop(self, text: str) -> str | None:
        stop = self.stop_pattern.search(text)
        return stop[0] if stop else None

    def _trace(
        self, chat: Chat, messages: list[Message], marked: list[Message], pieces: list[Piece]
    ) -> _Rendering:
        """Render the messages plain and marked, to find where the template puts each piece."""
        text, generation_spans = render(
            self.template,
            messages,
            tools=chat.tools,
            return_assistant_tokens_mask=self.has_markers,
            **self.special_tokens,
        )
        as_text(text, "messages")  # refuses broken text in tools and calls, which is unchecked yet
        trace = Trace(text, self._render(marked, tools=chat.tools), pieces, len(messages))
        return _Rendering(chat, messages, marked, pieces, text, generation_spans, trace)

    # What the template leaves out.

    def _check_the_prompt(self, rendering: _Rendering) -> None:
        """Refuses a template that leaves out a message, call or tool that answers depend on."""
        for index, lost_pieces in rendering.trace.lost_by_message.items():
            role = rendering.messages[index]["role"]
            for piece in lost_pieces:
                if role == "system" and self.rules < Rules.CURRENT:
                    rendering.has_losses = True
                elif piece.kind == "call":
                    self._refuse_or_note_loss(
                        rendering, index, f"leaves tool calls out. {USE_ANOTHER_TEMPLATE}"
                    )
                elif role != "assistant":
                    cause = f"leaves out this {role} message. {USE_ANOTHER_TEMPLATE}"
                    self._refuse_or_note_loss(rendering, index, cause)

        for name in _tool_names(rendering.chat.tools or []):
            if _is_written(name, rendering.text):
                continue
            if self.rules is Rules.CURRENT:
                raise BadRow(
                    f"the chat template leaves out the tool {name[:40]}. "
                    f"{USE_ANOTHER_TEMPLATE}. {how_to_ignore('tools')}"
                )
            rendering.has_losses = True

    def _check_the_turn(self, rendering: _Rendering, index: int) -> None:
        """Refuses a template that leaves out the reasoning or the text of a supervised turn."""
        lost_kinds = {piece.kind for piece in rendering.trace.lost_by_message.get(index, ())}
        if "reasoning" in lost_kinds:
            cause = (
                f"leaves out its reasoning. {USE_ANOTHER_TEMPLATE}, or add reasoning to data.ignore"
            )
            self._refuse_or_note_loss(rendering, index, cause)
        if "content" not in lost_kinds:
            return
        if not rendering.chat.messages[index].get("tool_calls"):
            self._refuse_or_note_loss(
                rendering, index, f"leaves out this answer. {USE_ANOTHER_TEMPLATE}"
            )
        elif self.rules is Rules.CURRENT:
            cause = (
                f"leaves out the text beside its call. {USE_ANOTHER_TEMPLATE}. "
                f"{how_to_ignore(CALL_TEXT)}"
            )
            self._refuse_or_note_loss(rendering, index, cause)
        else:
            rendering.has_losses = True

    def _check_the_arguments(self, rendering: _Rendering, index: int, supervised: str) -> None:
        """Refuses a template that leaves a call's arguments out of the turn's `supervised` text."""
        calls = rendering.chat.messages[index].get("tool_calls", ())
        words = _words_in([call["function"]["arguments"] for call in calls])
        if not all(_is_written(word, supervised) for word in words):
            cause = f"leaves out a tool call's arguments. {USE_ANOTHER_TEMPLATE}"
            self._refuse_or_note_loss(rendering, index, cause)

    def _refuse_or_note_loss(self, rendering: _Rendering, index: int, cause: str) -> None:
        """Raises `BadRow` for a message. Under lenient rules it only notes the loss."""
        if not self.is_lenient:
            number_in_row = index + 1 - rendering.chat.added
            raise BadRow(f"message {number_in_row}: the chat template {cause}")
        rendering.has_losses = True

    # Where a turn starts and ends.

    def _supervise_turn(self, rendering: _Rendering, index: int, sample: ChatText) -> bool:
        """Adds a turn's spans to the sample. Returns False if it needs a sample of its own."""
        is_last = index == len(rendering.messages) - 1
        can_be_postponed = not (is_last or self.is_lenient)
        if can_be_postponed and rendering.trace.lost_by_message.get(index):
            return False
        self._check_the_turn(rendering, index)

        text = sample.text
        spans: list[Span] = []
        for run in rendering.trace.runs(index):
            start = run.start
            if not spans:
                start = self._start_of_turn(rendering, index, run)
            end = self._end_of_stop_token(text, start, run)
            if end is not None:
                spans.append((start, end))
            elif can_be_postponed:
                return False
            elif run.next_start == len(text):
                # Without a stop token, the model would never learn to stop.
                text = text.rstrip() + self._closer_of(rendering.chat.messages[index])
                spans.append((start, len(text)))
            else:
                spans.append((start, run.end))

        self._check_the_arguments(rendering, index, "".join(text[a:b] for a, b in spans))
        sample.text = text
        sample.spans += spans
        return True

    def _closer_of(self, message: Message) -> str:
        return self.call_closer if message.get("tool_calls") else self.answer_closer

    def _end_of_stop_token(self, text: str, start: int, run: PieceRun) -> int | None:
        """Returns where the stop token that closes a run ends, or None if it has none."""
        stop = self.stop_pattern.search(text, run.end, run.next_start)
        if stop:
            return stop.end()
        typed_stops = self.stop_pattern.finditer(text, start, run.end)
        if any(typed.end() == run.end for typed in typed_stops):
            return run.end
        return None

    def _start_of_turn(self, rendering: _Rendering, index: int, run: PieceRun) -> int:
        """Returns where the prompt that a server would send ends, before a turn's first run."""
        generation_spans = rendering.generation_spans
        begun = bisect_right(generation_spans, run.start, key=lambda span: span[0])
        if begun:
            start, end = generation_spans[begun - 1]
            if run.previous_end <= start and run.start < end:
                return start
        if index == 0:
            return run.start

        previous = rendering.messages[index - 1]
        opening = rendering.text[run.previous_end : run.start]
        key = (previous["role"], "tool_calls" in previous, opening)
        if key not in rendering.prompt_lengths:
            rendering.prompt_lengths[key] = self._prompt_length(rendering, index, run)
        return run.previous_end + rendering.prompt_lengths[key]

    def _prompt_length(self, rendering: _Rendering, index: int, run: PieceRun) -> int:
        """Returns how many characters between the previous piece and the run are the prompt's."""
        marked_prompt = self._generation_prompt(
            rendering.marked_messages[:index], rendering.chat.tools
        )
        prompt, occurrences = remove_marks(marked_prompt, rendering.pieces)
        if rendering.text.startswith(prompt) and run.previous_end <= len(prompt) <= run.start:
            return len(prompt) - run.previous_end

        # The template rewrites earlier turns, or its prompt begins the answer in a way that this
        # answer does not. So only what follows the last piece is compared.
        if occurrences:
            prompt = prompt[occurrences[-1].end :]
        opening = rendering.text[run.previous_end : run.start]
        return len(shared_opening(prompt, opening))

    def _generation_prompt(self, history: list[Message], tools: list | None) -> str:
        prompt = self._render(history, tools=tools, add_generation_prompt=True)
        if self.has_generation_prompt:
            return prompt
        # Whatever the template writes before a plain answer is the prompt's, unless it is blank.
        answered = self._render([*history, *self.form.shaped([ANSWER])], tools=tools)
        before_answer = answered.rpartition("Pong")[0]
        if before_answer.removeprefix(prompt).strip():
            return before_answer
        return prompt


def _is_written(word: str, text: str) -> bool:
    """Returns whether the text has the word, as it is or with JSON's escapes."""
    return word in text or json.dumps(word)[1:-1] in text


def _tool_names(tools: list) -> Iterator[str]:
    for tool in tools:
        if not isinstance(tool, dict):
            continue
        function = tool.get("function") or tool
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            yield function["name"]


def _words_in(arguments: object) -> Iterator[str]:
    """Yields the words and integers among the values of a call's arguments."""
    if isinstance(arguments, dict):
        yield from _words_in(list(arguments.values()))
    elif isinstance(arguments, list):
        for item in arguments:
            yield from _words_in(item)
    elif isinstance(arguments, str):
        yield from re.findall(r"\w+", arguments)[:MOST_WORDS_CHECKED]
    elif type(arguments) is int:
        yield str(arguments)
