"""Keeps a special token that is typed in a row as text, unless the row was templated beforehand.

Such a token is broken by putting the character `BREAK` into it. A copy of the tokenizer removes
that character only after it has looked for special tokens, and so reads plain characters.
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.stops import any_of
from safetune.data.encode.tally import Event
from safetune.data.encode.templated import STRUCK_OUT, TemplateDetector
from safetune.data.rows import BadRow, refuse_surrogates
from safetune.data.schemas.messages import Message
from safetune.data.schemas.record import RowRecord
from safetune.data.tokenizer import BREAK, reading_broken_tokens, special_tokens_of
from safetune.recipe.data import DataSection
from safetune.recipe.files import map_text
from safetune.recipe.versions import Rules

# In an answer, these are the row's own way to mark its reasoning.
REASONING_TAGS = ("<think>", "</think>")


class TypedTokens:
    """Breaks the special tokens in records, and tokenizes text that may have broken ones."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        data: DataSection,
        rules: Rules,
        new_tokens: Collection[str],
        base_template: str | None,
    ) -> None:
        """`new_tokens` are those of `model.new_tokens`, which rows have on purpose.

        `base_template` is the chat template that the base model came with.
        """
        self.tokenizer = tokenizer
        self.data = data
        self.rules = rules
        self.special_ids = {
            token: token_id
            for token, token_id in special_tokens_of(tokenizer).items()
            if len(token) > 1  # one character cannot be broken
        }
        self.special_pattern = any_of(self.special_ids)
        self.breakable_pattern = self.special_pattern
        if rules is Rules.CURRENT:
            self.breakable_pattern = any_of(self.special_ids.keys() - set(new_tokens))
        self.detector = TemplateDetector(tokenizer, base_template, self.special_pattern)

    # Deciding what the special tokens in a record mean.

    def resolve(self, record: RowRecord, applies_template: bool, events: set[Event]) -> RowRecord:
        """Returns the record as the tokenizer is to be given it, and adds to `events`.

        Either its special tokens are broken, or it is marked as `parsed`.
        """
        fields = [record.prompt, record.answers, record.tools, record.label]
        all_text = json.dumps(fields, ensure_ascii=False, default=str)
        refuse_surrogates(all_text, "the row")

        mode = self.data.special_tokens
        if self._is_templated(record, applies_template):
            self._check_templated(record, applies_template)
            events.add(Event.TEMPLATED)
            return replace(record, plain=True, parsed=True)
        if mode == "parse":
            return replace(record, parsed=True)
        if not self.breakable_pattern.search(all_text):
            return record

        prompt = self._messages_as_text(record.prompt)
        answers = [self._messages_as_text(answer) for answer in record.answers]
        if mode == "auto" and self.rules is Rules.CURRENT and not applies_template:
            answers = [self._with_its_end_token(answer) for answer in answers]
        tools = map_text(record.tools, self._break_tokens)
        broken = replace(record, prompt=prompt, answers=answers, tools=tools)
        if mode == "auto" and broken != record:
            events.add(Event.TYPED_SPECIAL_TOKEN)
        return broken

    def break_token_across(self, text: str, position: int) -> str:
        """Returns the text with the special token broken that spans the position, if one does."""
        for token in self.breakable_pattern.finditer(text):
            if token.start() < position < token.end():
                return text[:position] + BREAK + text[position:]
        return text

    def _is_templated(self, record: RowRecord, applies_template: bool) -> bool:
        if self.data.special_tokens == "text" or self.rules is not Rules.CURRENT:
            return False
        if record.from_messages:
            return False
        # The prompt alone decides, so that it has the same tokens with and without its answer.
        messages = record.prompt or record.answers[0]
        return self.detector.is_templated(
            messages[-1]["content"],
            applies_template=applies_template,
            template_is_none=self.data.template == "none",
        )

    def _check_templated(self, record: RowRecord, applies_template: bool) -> None:
        """Refuses a templated row that cannot be taken as it is."""
        uses_own_template = self.data.template in ("auto", "chat")
        if applies_template and not (uses_own_template and self.detector.marks.turn_mark):
            raise BadRow(
                "seems to have gone through a chat template already. Set data.template: none to "
                "train on it as it is. If it has not, set data.special_tokens: text"
            )
        has_media = record.media is not None and not record.media.is_empty
        if len(record.prompt) > 1 or record.tools or has_media:
            raise BadRow(
                "seems to have gone through a chat template already, so its system prompt, "
                "history, tools or images have no place. Remove them. "
                "If it has not, set data.special_tokens: text"
            )

    def _messages_as_text(self, messages: list[Message]) -> list[Message]:
        broken = []
        for message in messages:
            keep: Collection[str] = ()
            if message["role"] == "assistant" and self.rules is Rules.CURRENT:
                keep = REASONING_TAGS
            broken.append(map_text(message, partial(self._break_tokens, keep=keep)))
        return broken

    def _break_tokens(self, text: str, keep: Collection[str] = ()) -> str:
        """Put `BREAK` into each special token but those in `keep`, so that it is read as text."""

        def broken(match: re.Match[str]) -> str:
            token = match[0]
            if token in keep:
                return token
            if not self.tokenizer.is_fast:
                raise BadRow(
                    f"has the special token {token}, which this tokenizer cannot keep as text. "
                    "Add a tokenizer.json to model.path, or set data.special_tokens: parse"
                )
            return token[0] + BREAK + token[1:]

        return self.breakable_pattern.sub(broken, text)

    def _with_its_end_token(self, answer: list[Message]) -> list[Message]:
        """Mends an end token that closes the answer. With no template, people write it there."""
        *earlier, last = answer
        text = last["content"].rstrip()
        mended = text.replace(BREAK, "")
        end_token = self.tokenizer.eos_token
        if not end_token or STRUCK_OUT.search(mended):
            return answer
        if text.count(BREAK) == 1 and text.endswith(self._break_tokens(end_token)):
            return [*earlier, last | {"content": mended}]
        return answer

    # Tokenizing.

    def tokenize(self, **arguments: Any) -> dict[str, list]:
        """Calls the tokenizer on a batch, and reads broken special tokens in it as text.

        Each list among the arguments, such as `text` or `text_pair`, has an item for each row.
        """
        arguments |= {"return_attention_mask": False, "verbose": False}
        outputs = dict(self.tokenizer(**arguments))

        batches = {name: value for name, value in arguments.items() if isinstance(value, list)}
        broken_rows = []
        for row, texts in enumerate(zip(*batches.values(), strict=True)):
            if any(BREAK in text for text in texts):
                broken_rows.append(row)
        if not broken_rows:
            return outputs

        for name, batch in batches.items():
            arguments[name] = [batch[row] for row in broken_rows]
        for name, values in self._tokenizer_for_broken_text(**arguments).items():
            for row, value in zip(broken_rows, values, strict=True):
                outputs[name][row] = value
        return outputs

    def plain_ids(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text, without the tokens that the tokenizer puts around it."""
        if not texts:
            return []
        return self.tokenize(text=texts, add_special_tokens=False)["input_ids"]

    def continuation_ids(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids that each text has in the middle of a sequence.

        SentencePiece puts a space before a text that it is given alone. So there each is tokenized
        after a line break, whose ids are then taken off.
        """
        lead, alone, after_lead = self.plain_ids(["\n", "a", "\na"])
        if after_lead[len(lead) :] == alone:
            return self.plain_ids(texts)
        with_lead = self.plain_ids(["\n" + text for text in texts])
        continuations = []
        for text, ids in zip(texts, with_lead, strict=True):
            if ids[: len(lead)] == lead:
                continuations.append(ids[len(lead) :])
            else:  # the line break has merged with the text
                continuations += self.plain_ids([text])
        return continuations

    @cached_property
    def _tokenizer_for_broken_text(self) -> PreTrainedTokenizerBase:
        return reading_broken_tokens(self.tokenizer)
