"""The masks that chats got in the first runs of format 1. Such a run's fingerprint covers only ids and labels, so these
rules are the one way to tell whether its data was edited. Nothing is trained by them, and they must never change.
"""

import re

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.turns import Span
from safetune.data.schemas.messages import Chat, Message
from safetune.data.templates import render_with

_STAND_IN = "\ue000"  # a private-use character, with which no answer begins or ends


class Format1Turns:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.template = tokenizer, tokenizer.chat_template
        self.has_markers = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.template))
        added = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.content.strip()
        ]
        self.end_tokens = tuple(sorted(added, key=len, reverse=True))
        # The token that closes an answer is not always the tokenizer's end token, nor the same mid-chat.
        question, answer = (
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": _STAND_IN},
        )
        last = self._closer([question, answer])
        self.closers = last + self._closer([question, answer, question]) if last else []

    def _closer(self, messages: list[Message]) -> list[str]:
        after = (
            render_with(self.tokenizer, self.template, messages)[0]
            .rpartition(_STAND_IN)[2]
            .lstrip()
        )
        return [token for token in self.end_tokens if after.startswith(token)][:1]

    def find(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and the characters that the model should write, each turn's end token included."""
        answers = sum(message["role"] == "assistant" for message in chat.messages)
        use_markers = self.has_markers and len(chat.supervised) == answers
        options = {"tools": chat.tools, "return_assistant_tokens_mask": use_markers}
        text, spans = render_with(self.tokenizer, self.template, chat.messages, **options)
        spans = spans or [self._turn(chat, at, text) for at in chat.supervised]
        spans = [(start, self._through_end_token(text, start, end)) for start, end in spans]
        if spans and not text[spans[-1][1] :].strip():
            start, end = spans[-1]
            if not text[start:end].rstrip().endswith(self.end_tokens):
                # This template closes no turn, and the model would never learn to stop.
                text = text[:end] + self.tokenizer.eos_token
                spans[-1] = (start, len(text))
        return text, spans

    def _render(self, chat: Chat, messages: list[Message], **options: object) -> str:
        return render_with(self.tokenizer, self.template, messages, tools=chat.tools, **options)[0]

    def _turn(self, chat: Chat, at: int, text: str) -> Span:
        """From the end of the prompt that a server would send, to the end of the conversation so far."""
        messages = chat.messages
        before = self._render(chat, messages[:at], add_generation_prompt=True) if at else None
        through = text if at == len(messages) - 1 else self._render(chat, messages[: at + 1])
        start = len(before) if before is not None and text.startswith(before) else None
        if (
            start is not None
            and text.startswith(through)
            and "add_generation_prompt" in self.template
        ):
            return start, len(through.rstrip())
        # Some templates rewrite earlier turns, for instance to drop their reasoning, and some have no
        # generation prompt. There a turn is what changes when another answer takes its place.
        other = self._render(
            chat, [*messages[:at], {"role": "assistant", "content": _STAND_IN}, *messages[at + 1 :]]
        )
        same_start = _shared_length(text, other)
        same_end = _shared_length(text[same_start:][::-1], other[same_start:][::-1])
        if start is None or (
            "add_generation_prompt" not in self.template and text[start:same_start].strip()
        ):
            start = same_start
        return start, len(text) - same_end

    def _through_end_token(self, text: str, start: int, end: int) -> int:
        rest = text[end:].lstrip()
        for closer in self.closers:
            if rest.startswith(closer) and not text[start:end].rstrip().endswith(closer):
                return len(text) - len(rest) + len(closer)
        return end


def _shared_length(one: str, other: str) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
