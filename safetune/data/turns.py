"""Finding the assistant's turns in a rendered conversation, whatever the template."""

import os
import re
from typing import TYPE_CHECKING, Any

from safetune.data.messages import Chat, Message
from safetune.data.rows import BadRow, as_text
from safetune.data.templates import render

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]
_STAND_IN = "\ue000"  # a private-use character, with which no answer begins or ends


class TurnFinder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer, self.template = tokenizer, tokenizer.chat_template
        self.has_markers = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.template))
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.end_tokens = tuple(sorted(added, key=len, reverse=True))
        # The token that closes an answer is not always the tokenizer's end token.
        probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _STAND_IN}]
        after = render(tokenizer, self.template, probe)[0].rpartition(_STAND_IN)[2].lstrip()
        self.closer = next((token for token in self.end_tokens if after.startswith(token)), None)

    def find(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the characters that the model should write, each turn's end token included."""
        answers = sum(message["role"] == "assistant" for message in chat.messages)
        use_markers = self.has_markers and len(chat.supervised) == answers
        text, spans = render(
            self.tokenizer,
            self.template,
            chat.messages,
            tools=chat.tools,
            return_assistant_tokens_mask=use_markers,
        )
        as_text(text, "messages")  # tools and their calls have not been looked at yet
        self._check_calls_are_shown(chat, text)
        spans = spans or [self._turn(chat, at, text) for at in chat.supervised]
        spans = [(start, self._through_end_token(text, start, end)) for start, end in spans]
        if spans and not text[spans[-1][1] :].strip():
            start, end = spans[-1]
            if not text[start:end].rstrip().endswith(self.end_tokens):
                # This template closes no turn, and the model would never learn to stop.
                text = text[:end] + self.tokenizer.eos_token
                spans[-1] = (start, len(text))
        return text, spans

    def _render(self, chat: Chat, messages: list[Message], **options: Any) -> str:
        return render(self.tokenizer, self.template, messages, tools=chat.tools, **options)[0]

    def _turn(self, chat: Chat, at: int, text: str) -> Span:
        """From the end of the prompt that a server would send, to the end of the conversation so far."""
        messages = chat.messages
        before = self._render(chat, messages[:at], add_generation_prompt=True) if at else None
        through = text if at == len(messages) - 1 else self._render(chat, messages[: at + 1])
        start = len(before) if before is not None and text.startswith(before) else None
        if start is not None and text.startswith(through) and "add_generation_prompt" in self.template:
            return start, len(through.rstrip())
        # Some templates rewrite earlier turns, for instance to drop their reasoning, and some have no
        # generation prompt. There a turn is what changes when another answer takes its place.
        other = self._render(
            chat, [*messages[:at], {"role": "assistant", "content": _STAND_IN}, *messages[at + 1 :]]
        )
        same_start = len(os.path.commonprefix([text, other]))
        same_end = len(os.path.commonprefix([text[same_start:][::-1], other[same_start:][::-1]]))
        if start is None or ("add_generation_prompt" not in self.template and text[start:same_start].strip()):
            start = same_start
        return start, len(text) - same_end

    def _through_end_token(self, text: str, start: int, end: int) -> int:
        rest = text[end:].lstrip()
        if (
            self.closer
            and rest.startswith(self.closer)
            and not text[start:end].rstrip().endswith(self.closer)
        ):
            return len(text) - len(rest) + len(self.closer)
        return end

    def _check_calls_are_shown(self, chat: Chat, text: str) -> None:
        for at, message in enumerate(chat.messages):
            if any(call["function"]["name"] not in text for call in message.get("tool_calls", [])):
                raise BadRow(
                    f"field messages[{at}].tool_calls: the chat template leaves tool calls out. "
                    "Give data.template a file that writes them"
                )
