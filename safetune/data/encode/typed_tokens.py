"""A special token that is typed in a row stays text, unless the row went through a chat template beforehand."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.forms import ANSWER, QUESTION, SYSTEM, form_of, render
from safetune.data.chat.stops import any_of
from safetune.data.rows import BadRow, refuse_surrogates
from safetune.data.schemas.messages import Message
from safetune.data.schemas.record import RowRecord, shared_length
from safetune.data.tokenizer import BREAK, reading_broken_tokens, special_tokens_of
from safetune.recipe.data import DataSection
from safetune.recipe.files import map_text
from safetune.recipe.versions import Rules

REASONING_TAGS = (
    "<think>",
    "</think>",
)  # in an answer, they are the row's own way to mark its reasoning
_STRUCK_OUT = re.compile(r"<s>[^\n\[<]*</s>")  # HTML's tag, which is also many models' start token
_FIRST_TAG = re.compile(r"<[^<>\s]+>|\[\w+\]|\w+|\S")


class TypedTokens:
    """Text is kept by breaking each typed token, which a copy of the tokenizer then reads as plain characters."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        data: DataSection,
        rules: Rules,
        meant: Collection[str],
        base_template: str | None,
    ) -> None:
        """`meant` are `model.new_tokens`, which rows have on purpose. `base_template` is the base model's own."""
        self.tokenizer = tokenizer
        self.data = data
        self.rules = rules
        self.base_template = base_template
        self.ids = {
            token: index for token, index in special_tokens_of(tokenizer).items() if len(token) > 1
        }
        self.any_special = any_of(self.ids)
        self.to_break = any_of(self.ids.keys() - set(meant) if rules is Rules.CURRENT else self.ids)
        self.mode = data.special_tokens

    def read(self, record: RowRecord, applies_template: bool) -> tuple[RowRecord, set[str]]:
        """The record as the tokenizer is to be given it, and what there is to note of it."""
        written = json.dumps(
            [record.prompt, record.answers, record.tools, record.label],
            ensure_ascii=False,
            default=str,
        )
        refuse_surrogates(written, "the row")
        if (
            self.mode != "text"
            and self.rules is Rules.CURRENT
            and self._is_templated(record, applies_template)
        ):
            return self._as_templated(record, applies_template), {"templated"}
        if self.mode == "parse":
            return replace(record, parsed=True), set()
        if not self.to_break.search(written):
            return record, set()

        prompt = [self._message_as_text(message) for message in record.prompt]
        answers = [
            [self._message_as_text(message) for message in answer] for answer in record.answers
        ]
        if self.mode == "auto" and self.rules is Rules.CURRENT and not applies_template:
            answers = [self._with_its_end_token(answer) for answer in answers]
        kept = replace(
            record, prompt=prompt, answers=answers, tools=map_text(record.tools, self.as_text)
        )
        return kept, {"special"} if self.mode == "auto" and kept != record else set()

    def as_text(self, text: str, but: Collection[str] = ()) -> str:
        def broken(match: re.Match[str]) -> str:
            token = match[0]
            if token in but:
                return token
            if not self.tokenizer.is_fast:
                cure = "Add a tokenizer.json to model.path, or set data.special_tokens: parse"
                raise BadRow(
                    f"has the special token {token}, which this tokenizer cannot keep as text. {cure}"
                )
            return token[0] + BREAK + token[1:]

        return self.to_break.sub(broken, text)

    def across(self, text: str, place: int) -> str:
        """With the token broken that stands across this place, if any does."""
        for match in self.to_break.finditer(text):
            if match.start() < place < match.end():
                return text[:place] + BREAK + text[place:]
        return text

    @property
    def turn_mark(self) -> str:
        return self._marks_of_the_base[1]

    def tokenized(self, texts: list[str], key: str = "text", **options: Any) -> dict[str, list]:
        """As the tokenizer gives them. A list among the `options` has an item for each text."""
        options |= {key: texts}
        lists = {name: value for name, value in options.items() if isinstance(value, list)}
        found = dict(self.tokenizer(**options, return_attention_mask=False, verbose=False))
        broken = [
            at for at in range(len(texts)) if any(BREAK in value[at] for value in lists.values())
        ]
        if broken:
            own = {name: [value[at] for at in broken] for name, value in lists.items()}
            again = self._reading_breaks(
                **options | own, return_attention_mask=False, verbose=False
            )
            for name, values in again.items():
                for at, value in zip(broken, values, strict=True):
                    found[name][at] = value
        return found

    def plain_ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenized(texts, add_special_tokens=False)["input_ids"] if texts else []

    @cached_property
    def _reading_breaks(self) -> PreTrainedTokenizerBase:
        return reading_broken_tokens(self.tokenizer)

    def _message_as_text(self, message: Message) -> Message:
        but = (
            REASONING_TAGS if message["role"] == "assistant" and self.rules is Rules.CURRENT else ()
        )
        return map_text(message, lambda text: self.as_text(text, but))

    def _with_its_end_token(self, answer: list[Message]) -> list[Message]:
        """With no template, people write the end token after an answer themselves."""
        end, text = self.tokenizer.eos_token, answer[-1]["content"].rstrip()
        if _STRUCK_OUT.search(text.replace(BREAK, "")):
            return answer
        if end and text.count(BREAK) == 1 and text.endswith(self.as_text(end)):
            return [*answer[:-1], answer[-1] | {"content": text.replace(BREAK, "")}]
        return answer

    def _is_templated(self, record: RowRecord, applies_template: bool) -> bool:
        """The prompt alone decides, so that it has the same tokens with and without its answer."""
        if record.from_messages:
            return False
        text = (record.prompt or record.answers[0])[-1]["content"].lstrip()
        start = self.tokenizer.bos_token or ""
        openings, turn_mark = self._marks_of_the_base
        if turn_mark and turn_mark in text and text.startswith(openings):
            return True
        if applies_template and turn_mark:
            return False

        # The template is then none that we know.
        without_template = self.data.template == "none"
        first = self.any_special.match(text)
        if first and first[0] == start and start not in turn_mark:
            return not _STRUCK_OUT.match(text)
        if first and first[0] != self.tokenizer.eos_token and (without_template or not turn_mark):
            return len(self.any_special.findall(text)) > 1
        ends_a_line = any(
            text.startswith("\n", match.end()) for match in self.any_special.finditer(text)
        )
        return without_template and ends_a_line and not _STRUCK_OUT.search(text)

    def _as_templated(self, record: RowRecord, applies_template: bool) -> RowRecord:
        cause = "seems to have gone through a chat template already"
        as_text = "If it has not, set data.special_tokens: text"
        if applies_template and (self.data.template not in ("auto", "chat") or not self.turn_mark):
            raise BadRow(f"{cause}. Set data.template: none to train on it as it is. {as_text}")
        if len(record.prompt) > 1 or record.tools or (record.media and not record.media.is_empty):
            raise BadRow(
                f"{cause}, so its system prompt, history, tools or images have no place. Remove them. {as_text}"
            )
        return replace(record, plain=True, parsed=True)

    @cached_property
    def _marks_of_the_base(self) -> tuple[tuple[str, ...], str]:
        """How the base's template may begin, and what it writes between a question and its answer."""
        template, names = self.base_template, self.tokenizer.special_tokens_map
        if not template:
            return (), ""
        try:
            whole = render(template, form_of(template).shaped([QUESTION, ANSWER]), **names)[0]
            prompt = render(
                template, form_of(template).shaped([QUESTION]), add_generation_prompt=True, **names
            )[0]
        except BadRow:
            return (), ""
        head, _, rest = whole.partition("Ping")
        gap = rest.partition("Pong")[0]
        between = gap[: shared_length([gap, prompt.partition("Ping")[2]])].strip()
        # People type such things as `Answer:` too, so a mark must have a special token or a tag.
        if between in self.ids and not head.strip():
            return (), ""
        if not (self.any_special.search(between) or re.search(r"[<\[].+[>\]]", between)):
            return (), ""
        start = self.tokenizer.bos_token or ""
        heads = [head]
        with suppress(BadRow):  # from a template that takes no system prompt
            with_system = render(template, form_of(template).shaped([SYSTEM, QUESTION]), **names)[0]
            heads.append(with_system.partition(SYSTEM["content"])[0])
        heads += [each.removeprefix(start) for each in heads]
        tags = [tag for each in heads for tag in _FIRST_TAG.findall(each)[:1]]
        openings = tags or [""]
        return (*openings, *(start + opening for opening in openings)), between
