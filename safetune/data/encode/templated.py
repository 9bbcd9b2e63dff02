"""Recognises a text that went through a chat template before it was put in a row."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import ANSWER, QUESTION, SYSTEM, form_of, render_text
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import Message
from safetune.data.schemas.record import shared_length

# HTML's tag for text that is struck out is also many models' start token.
STRUCK_OUT = re.compile(r"<s>[^\n\[<]*</s>")
_TAG = re.compile(r"[<\[].+[>\]]")
_FIRST_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|\[\w+\]|\w+|\S")


@dataclass(frozen=True)
class TemplateMarks:
    """What gives away a text from one chat template. Both are empty if nothing surely does."""

    openings: tuple[str, ...] = ()  # how such a text may begin
    turn_mark: str = ""  # what stands between a question and its answer


class TemplateDetector:
    """Tells templated text by the marks of the base model's template, or by its special tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        base_template: str | None,
        special_pattern: re.Pattern[str],
    ) -> None:
        """`special_pattern` matches each of the tokenizer's special tokens."""
        self.tokenizer = tokenizer
        self.base_template = base_template or ""
        self.special_pattern = special_pattern

    def is_templated(self, text: str, applies_template: bool, template_is_none: bool) -> bool:
        """Returns whether a prompt or a document has been through a chat template.

        `applies_template` says that the row would get one here, and `template_is_none` that the
        recipe has `data.template: none`.
        """
        text = text.lstrip()
        turn_mark = self.marks.turn_mark
        if turn_mark and turn_mark in text and text.startswith(self.marks.openings):
            return True
        if turn_mark and applies_template:
            return False

        # If it has been through a template, then that is none that we know.
        first = self.special_pattern.match(text)
        if first:
            start_token = self.tokenizer.bos_token or ""
            if first[0] == start_token and start_token not in turn_mark:
                return not STRUCK_OUT.match(text)
            if first[0] != self.tokenizer.eos_token and (template_is_none or not turn_mark):
                return len(self.special_pattern.findall(text)) > 1
        if not template_is_none or STRUCK_OUT.search(text):
            return False
        # Templates end lines with their special tokens.
        tokens = self.special_pattern.finditer(text)
        return any(text.startswith("\n", token.end()) for token in tokens)

    @cached_property
    def marks(self) -> TemplateMarks:
        """The marks of the base model's own template."""
        if not self.base_template:
            return TemplateMarks()
        try:
            exchange = self._render([QUESTION, ANSWER])
            prompt = self._render([QUESTION], add_generation_prompt=True)
        except BadRow:
            return TemplateMarks()

        head, _, after_question = exchange.partition(QUESTION["content"])
        before_answer = after_question.partition(ANSWER["content"])[0]
        end_of_prompt = prompt.partition(QUESTION["content"])[2]
        turn_mark = before_answer[: shared_length([before_answer, end_of_prompt])].strip()
        # One special token with nothing before the question is too little to go by.
        if self.special_pattern.fullmatch(turn_mark) and not head.strip():
            return TemplateMarks()
        # People type such things as `Answer:` too, so a mark must have a special token or a tag.
        if not (self.special_pattern.search(turn_mark) or _TAG.search(turn_mark)):
            return TemplateMarks()
        return TemplateMarks(self._openings(head), turn_mark)

    def _openings(self, head: str) -> tuple[str, ...]:
        """`head` is what the template writes before a first question."""
        heads = [head]
        with suppress(BadRow):  # from a template that takes no system prompt
            with_system = self._render([SYSTEM, QUESTION])
            heads.append(with_system.partition(SYSTEM["content"])[0])
        start_token = self.tokenizer.bos_token or ""
        heads += [text.removeprefix(start_token) for text in heads]

        openings = []
        for text in heads:
            first = _FIRST_TAG_OR_WORD.search(text)
            if first:
                openings.append(first[0])
        if not openings:
            openings = [""]
        return (*openings, *(start_token + opening for opening in openings))

    def _render(self, messages: list[Message], **options: object) -> str:
        shaped = form_of(self.base_template).shaped(messages)
        special_tokens = self.tokenizer.special_tokens_map
        return render_text(self.base_template, shaped, **options, **special_tokens)
