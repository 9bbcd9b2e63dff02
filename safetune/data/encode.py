"""From rows to token ids and labels. Texts are tokenized many at a time, which is far faster."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from safetune.data.example import IGNORE
from safetune.data.images import read_image
from safetune.data.layouts import optional_text, read_prompt
from safetune.data.messages import read_chat
from safetune.data.rows import BadRow, as_list, as_text, field, filled_text
from safetune.data.sources import Table
from safetune.data.tokenizer import plain_ids, start_ids, with_start
from safetune.data.turns import Span, TurnFinder
from safetune.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokens = tuple[list[int], list[int]]
"""Ids and their labels."""


@dataclass(slots=True)
class Draft:
    """A checked row, ready for the tokenizer. Its kind decides which fields are set."""

    text: str = ""
    completion: str = ""
    spans: list[Span] | None = None
    tokens: Tokens | None = None
    image: bytes = b""
    image_hash: bytes = b""


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", prompt_template: str | None) -> None:
        self.tokenizer, self.prompt_template = tokenizer, prompt_template
        self.start, self.end = start_ids(tokenizer), tokenizer.eos_token_id
        if self.end is None:
            self.end = tokenizer.sep_token_id  # BERT's vocabulary, which some captioners use

    def kind(self, table: Table) -> str:
        kind = table.layout.kind
        if self.end is None and kind != "tokens":
            raise UserError("model.path: the tokenizer has no end token. Set eos_token in its tokenizer_config.json.")
        return "chat" if kind == "pair" and self.tokenizer.chat_template else kind

    @cached_property
    def turns(self) -> TurnFinder:
        if not self.tokenizer.is_fast:
            raise UserError("model.path: chat templates need a tokenizer.json. Add one, or set data.template: none.")
        return TurnFinder(self.tokenizer)

    def draft(self, values: dict[str, Any], table: Table, kind: str) -> Draft:
        columns = table.layout.columns
        if kind == "tokens":
            return Draft(tokens=_read_tokens(values, columns))
        if kind == "text":
            return Draft(as_text(field(values, columns["text"]), columns["text"]))
        if kind == "chat":
            text, spans = self.turns.find(read_chat(values, table.layout, self.prompt_template))
            return Draft(text, spans=spans)
        if kind == "image":
            completion = filled_text(field(values, columns["completion"]), columns["completion"])
            image, image_hash = read_image(field(values, columns["image"]), columns["image"], table.path)
            return Draft(completion, image=image, image_hash=image_hash)
        for role in "prompt", "completion", "history", "tools":
            value = field(values, columns[role]) if role in columns else None
            if value and value != "[]" and (isinstance(value, list) or role in ("history", "tools")):
                cure = "Write plain text, or set data.template: chat"
                raise BadRow(f"field {columns[role]}: holds a list, which needs a chat template. {cure}")
        prompt = read_prompt(values, table.layout, self.prompt_template)
        if system := optional_text(values, columns.get("system")):
            prompt = f"{system}\n\n{prompt}"
        return Draft(prompt, filled_text(field(values, columns["completion"]), columns["completion"]))

    def encode(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        if kind == "tokens" or not drafts:
            return [draft.tokens for draft in drafts if draft.tokens]
        if kind == "chat":
            return self._encode_chats(drafts)
        texts = plain_ids(self.tokenizer, [draft.text for draft in drafts])
        if kind != "image":
            texts = [with_start(ids, self.start) for ids in texts]
        if kind != "pair":
            return [(ids, ids) for ids in map(self._with_end, texts)]
        # Apart, because a server tokenizes the prompt alone: no token may span the join.
        answers = map(self._with_end, self._continuations([draft.completion for draft in drafts]))
        return [(ids + answer, [IGNORE] * len(ids) + answer) for ids, answer in zip(texts, answers, strict=True)]

    def _with_end(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self.end] else [*ids, self.end]

    def _continuations(self, texts: list[str]) -> list[list[int]]:
        """Ids for the middle of a sequence. SentencePiece would put a space before each text."""
        lead, alone, joined = plain_ids(self.tokenizer, ["\n", "a", "\na"])
        if joined[len(lead) :] == alone:
            return plain_ids(self.tokenizer, texts)
        led = plain_ids(self.tokenizer, ["\n" + text for text in texts])
        return [
            ids[len(lead) :] if ids[: len(lead)] == lead else plain_ids(self.tokenizer, [text])[0]
            for ids, text in zip(led, texts, strict=True)
        ]

    def _encode_chats(self, drafts: list[Draft]) -> list[Tokens]:
        texts = [draft.text for draft in drafts]
        batch = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        encoded = []
        for draft, ids, offsets in zip(drafts, batch["input_ids"], batch["offset_mapping"], strict=True):
            supervised = bytearray(len(draft.text) + 1)
            for start, end in draft.spans or []:
                supervised[start:end] = b"\1" * (end - start)
            places = (_last_visible(draft.text, start, end) for start, end in offsets)
            labels = [token if supervised[at] else IGNORE for token, at in zip(ids, places, strict=True)]
            encoded.append((ids, labels))
        return encoded


def _last_visible(text: str, start: int, end: int) -> int:
    """The character that decides a token's label. Some end tokens swallow the white space after them."""
    visible = text[start:end].rstrip()
    return (start + len(visible) if visible else end) - 1


def _read_tokens(values: dict[str, Any], columns: dict[str, str]) -> Tokens:
    def whole_numbers(column: str, also: int | None = None) -> list[int]:
        items = as_list(field(values, column), column)
        for item in items:
            if type(item) is not int or (item < 0 and item != also):
                raise BadRow(f"field {column}: {str(item)[:40]} is not a token id. Write whole numbers from 0")
        return items

    ids = whole_numbers(columns["input_ids"])
    if not ids:
        raise BadRow(f"field {columns['input_ids']}: is empty. Fill it in")
    labels = whole_numbers(columns["labels"], also=IGNORE) if "labels" in columns else ids
    if len(labels) != len(ids):
        raise BadRow(
            f"field {columns['labels']}: has {len(labels)} labels for {len(ids)} ids. "
            f"Give one for each id, unshifted, and {IGNORE} to ignore it"
        )
    return ids, labels
