"""The loss masks that chats got in the first runs of format 1.

Such a run's fingerprint covers only ids and labels, so these rules are the one way to tell whether
its data was edited. Nothing is trained by them, and their results must never change.
"""

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import Span, has_generation_markers, render, render_text
from safetune.data.schemas.messages import Chat, Message
from safetune.data.schemas.record import shared_length

_STAND_IN = "\ue000"  # a private-use character, with which no answer begins or ends
_QUESTION = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": _STAND_IN}


class Format1Turns:
    """Finds the assistant's turns in a rendered conversation, as format 1 did."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.template = tokenizer.chat_template
        self.has_markers = has_generation_markers(self.template)
        self.has_generation_prompt = "add_generation_prompt" in self.template
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        visible = [token for token in added if token.strip()]
        self.end_tokens = tuple(sorted(visible, key=len, reverse=True))
        # The token that closes an answer is not always the tokenizer's end token, and it may be
        # another one in the middle of a chat.
        self.closers = self._closers_in([_QUESTION, _ANSWER])
        if self.closers:
            self.closers += self._closers_in([_QUESTION, _ANSWER, _QUESTION])

    def find(self, chat: Chat) -> tuple[str, list[Span]]:
        """Returns the chat's text, and the span of each supervised turn with its end token."""
        answers = [message for message in chat.messages if message["role"] == "assistant"]
        text, spans = render(
            self.template,
            chat.messages,
            tools=chat.tools,
            return_assistant_tokens_mask=self.has_markers and len(chat.supervised) == len(answers),
            **self.tokenizer.special_tokens_map,
        )
        if not spans:
            spans = [self._span_of_turn(chat, index, text) for index in chat.supervised]
        spans = [(start, self._through_end_token(text, start, end)) for start, end in spans]
        if not spans:
            return text, spans

        start, end = spans[-1]
        ends_the_text = not text[end:].strip()
        if ends_the_text and not text[start:end].rstrip().endswith(self.end_tokens):
            # This template closes no turn, and the model would never learn to stop.
            text = text[:end] + self.tokenizer.eos_token
            spans[-1] = (start, len(text))
        return text, spans

    def _render(self, messages: list[Message], **options: object) -> str:
        return render_text(self.template, messages, **options, **self.tokenizer.special_tokens_map)

    def _closers_in(self, messages: list[Message]) -> list[str]:
        """Returns the added token that follows the trial answer, or an empty list."""
        after_answer = self._render(messages).rpartition(_STAND_IN)[2].lstrip()
        return [token for token in self.end_tokens if after_answer.startswith(token)][:1]

    def _span_of_turn(self, chat: Chat, index: int, text: str) -> Span:
        """A turn runs from the end of a server's prompt to the end of the conversation so far."""
        earlier = chat.messages[:index]
        later = chat.messages[index + 1 :]
        start = None
        if earlier:
            prompt = self._render(earlier, tools=chat.tools, add_generation_prompt=True)
            if text.startswith(prompt):
                start = len(prompt)
        through_turn = text
        if later:
            through_turn = self._render(chat.messages[: index + 1], tools=chat.tools)
        if start is not None and text.startswith(through_turn) and self.has_generation_prompt:
            return start, len(through_turn.rstrip())

        # Some templates rewrite earlier turns, for instance to drop their reasoning, and some have
        # no generation prompt. There a turn is what changes when another answer takes its place.
        other_text = self._render([*earlier, _ANSWER, *later], tools=chat.tools)
        same_start = shared_length([text, other_text])
        same_end = shared_length([text[same_start:][::-1], other_text[same_start:][::-1]])
        if start is None or (not self.has_generation_prompt and text[start:same_start].strip()):
            start = same_start
        return start, len(text) - same_end

    def _through_end_token(self, text: str, start: int, end: int) -> int:
        rest = text[end:].lstrip()
        turn = text[start:end].rstrip()
        for closer in self.closers:
            if rest.startswith(closer) and not turn.endswith(closer):
                return len(text) - len(rest) + len(closer)
        return end
