"""From rows to token ids and labels. Texts are tokenized many at a time, which is far faster."""

import copy
import re
from bisect import bisect_left
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress

from tokenizers import AddedToken, normalizers
from transformers import PreTrainedTokenizerBase

from safetune.data.chat.format1 import Format1Turns
from safetune.data.chat.stops import any_of
from safetune.data.chat.turns import Span, TurnFinder
from safetune.data.images.pixels import MEDIA
from safetune.data.images.tokens import ImagePlacer, Shown
from safetune.data.rows import BadRow, Rules, as_list, as_text, field, filled_text, plain_name
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.columns import is_blank
from safetune.data.schemas.layouts import LOSS_MASKS, Layout, optional_text, read_prompt
from safetune.data.schemas.messages import LOSS_FLAGS, REASONING_KEYS, Chat, read_chat
from safetune.data.sources import Table
from safetune.data.templates import DEFAULT_TEMPLATE
from safetune.data.tokenizer import plain_ids, start_ids, with_start
from safetune.errors import UserError
from safetune.recipe.data import DataSection
from safetune.recipe.files import map_text
from safetune.recipe.schema import Json, Recipe

ACCOUNTED_KEYS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}
BREAK = "\uf8f3"  # a private-use character


@dataclass(slots=True)
class Draft:
    """A checked row, ready for the tokenizer. Its kind decides which fields are set."""

    text: str = ""
    completion: str = ""
    spans: list[Span] | None = None
    tokens: Tokens | None = None
    media: bytes = b""  # what the store keeps to find it again
    media_hash: bytes = b""
    rejected: "Draft | None" = None  # of a pair, whose chosen side this is
    label: str | None = None
    source: "Draft | None" = None  # what an encoder reads, for this answer
    shown: Shown | None = None  # a chat's images

    @property
    def sides(self) -> list["Draft"]:
        other = self.rejected or self.source
        return [self, other] if other else [self]


class Encoder:
    """Of rows of text. A modality that reads other rows has a subclass."""

    label_shift = 1  # the output at position i predicts the label at i + label_shift
    has_source = False  # whether a row's second side is an encoder's input

    @staticmethod
    def check(recipe: Recipe, kinds: set[str]) -> None:
        """Refuses the kinds of row that this modality does not read, and options that cannot work with the rest."""
        if media := kinds & MEDIA:
            cure = "Use a vision-language model, or add model.encoder."
            raise UserError(f"The data has {min(media)}s, but {recipe.model.path} reads only text. {cure}")

    def __init__(self, tokenizer: PreTrainedTokenizerBase, data: DataSection, stops: list[int], rules: Rules) -> None:
        """`stops` are the stop tokens of the model's generation config."""
        self.tokenizer, self.prompt_template, self.stops, self.rules = tokenizer, data.prompt_template, stops, rules
        self.ignore = set(map(plain_name, data.ignore))
        if rules is Rules.FORMAT_1:  # which knew one flag, and had no reasoning in its default template
            is_default = (tokenizer.chat_template or "").endswith(DEFAULT_TEMPLATE)
            self.ignore = set(map(plain_name, [*LOSS_FLAGS[1:], *(["reasoning_content"] if is_default else [])]))
        self.ignore |= set() if rules is Rules.CURRENT else {*MEDIA, "train detail"}
        self.unused_keys: dict[str, None] = {}
        self.placer: ImagePlacer | None = None  # for a job with images
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.special, self.keeps_text = any_of(token for token in special if token[1:]), data.special_tokens == "text"
        if self.keeps_text:
            self.tokenizer = _reading_broken_tokens(tokenizer)
        self.start, self.end = start_ids(tokenizer), tokenizer.eos_token_id
        if self.end is None:
            self.end = tokenizer.sep_token_id  # BERT's vocabulary, which some captioners use

    def kind(self, table: Table) -> str:
        kind = table.layout.kind
        if self.end is None and kind != "tokens":
            raise UserError("model.path: the tokenizer has no end token. Set eos_token in its tokenizer_config.json.")
        return "chat" if kind == "prompted" and self.tokenizer.chat_template else kind

    @cached_property
    def turns(self) -> TurnFinder | Format1Turns:
        if not self.tokenizer.is_fast:
            raise UserError("model.path: chat templates need a tokenizer.json. Add one, or set data.template: none.")
        if self.rules is Rules.FORMAT_1:
            return Format1Turns(self.tokenizer)
        return TurnFinder(self.tokenizer, self.stops, lenient=self.rules is Rules.SAME_ROWS)

    def drafts(self, values: Json, layout: Layout, path: str, kind: str) -> tuple[list[Draft], Set[str]]:
        """A row's samples, and what there is to note of them."""
        values = self.placer.begin_row(values, layout, path) if self.placer else values
        return self.rows(self.as_typed(values), layout, path, kind)

    def as_typed(self, values: Json) -> Json:
        """With `data.special_tokens: text`, a row whose special tokens the tokenizer will not know."""
        if not self.keeps_text:
            return values
        return map_text(values, partial(self.special.sub, lambda token: f"{token[0][0]}{BREAK}{token[0][1:]}"))

    def rows(self, values: Json, layout: Layout, path: str, kind: str) -> tuple[list[Draft], Set[str]]:
        if kind != "chat":
            return [self.draft(values, layout, path, kind)], frozenset()
        return self.chat_drafts(read_chat(values, layout, self.prompt_template, self.ignore, self.rules))

    def chat_drafts(self, chat: Chat) -> tuple[list[Draft], Set[str]]:
        if isinstance(self.turns, Format1Turns):
            text, spans = self.turns.find(chat)
            return [Draft(text, spans=spans)], frozenset()
        for message in chat.messages:
            for key in message.keys() - ACCOUNTED_KEYS:
                idle = key in LOSS_FLAGS or not re.search(rf"\b{re.escape(key)}\b", self.turns.template)
                if idle and message[key] and (key, message["role"]) != ("name", "tool"):
                    self.unused_keys[f"{key} in {message['role']} messages"] = None
        if self.placer:
            samples, events = self.placer.find_turns(chat, self.turns)
            return [Draft(sample.text, spans=sample.spans, shown=shown) for sample, shown in samples], events
        texts, events = self.turns.find(chat)
        return [Draft(each.text, spans=each.spans) for each in texts], events

    def draft(self, values: Json, layout: Layout, path: str, kind: str) -> Draft:
        columns = layout.columns
        if kind == "tokens":
            return Draft(tokens=_read_tokens(values, columns, masked=self.rules is not Rules.FORMAT_1))
        if kind == "text":
            return Draft(as_text(field(values, columns["text"]), columns["text"]))
        for role in "prompt", "completion", "history", "tools":
            value = field(values, columns[role]) if role in columns else None
            if value and value != "[]" and (isinstance(value, list) or role in ("history", "tools")):
                cure = "Write plain text, or set data.template: chat"
                raise BadRow(f"field {columns[role]}: holds a list, which needs a chat template. {cure}")
        prompt = read_prompt(values, layout, self.prompt_template)
        if system := optional_text(values, columns.get("system")):
            prompt = f"{system}\n\n{prompt}"
        return Draft(prompt, filled_text(field(values, columns["completion"]), columns["completion"]))

    def encode(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        if kind == "tokens" or not drafts:
            return [draft.tokens for draft in drafts if draft.tokens]
        if kind == "chat":
            return self._encode_chats(drafts)
        texts = [with_start(ids, self.start) for ids in plain_ids(self.tokenizer, [draft.text for draft in drafts])]
        if kind != "prompted":
            return [(ids, ids) for ids in map(self.with_end, texts)]
        # Apart, because a server tokenizes the prompt alone: no token may span the join.
        answers = map(self.with_end, self._continuations([draft.completion for draft in drafts]))
        return [(ids + answer, [IGNORE] * len(ids) + answer) for ids, answer in zip(texts, answers, strict=True)]

    def truncated(self, tokens: Tokens, limit: int) -> Tokens:
        return tokens[0][:limit], tokens[1][:limit]

    def with_end(self, ids: list[int]) -> list[int]:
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
            labels, places = [IGNORE] * len(ids), partial(_last_visible, draft.text)
            for span in draft.spans or []:
                start, end = (bisect_left(offsets, edge, key=places) for edge in span)
                labels[start:end] = ids[start:end]
            encoded.append((ids, labels))
        return encoded


def _reading_broken_tokens(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A copy that drops `BREAK` only after it has looked for special tokens, so that a broken one is plain text."""
    if not tokenizer.is_fast:
        raise UserError("data.special_tokens: text needs a tokenizer.json in model.path. Add one.")
    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    late = [token for token in tokenizer.added_tokens_decoder.values() if token.special and token.normalized]
    backend.add_special_tokens([AddedToken(**token.__getstate__() | {"normalized": False}) for token in late])
    backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *filter(None, [backend.normalizer])])
    return tokenizer


def _last_visible(text: str, offsets: Span) -> int:
    """The character that decides a token's label. Some end tokens swallow the white space after them."""
    start, end = offsets
    visible = text[start:end].rstrip()
    return (start + len(visible) if visible else end) - 1


def _read_tokens(values: Json, columns: dict[str, str], masked: bool) -> Tokens:
    def whole_numbers(column: str, also: int | None = None) -> list[int]:
        items = as_list(field(values, column), column)
        for item in items:
            if type(item) is not int or (item < 0 and item != also):
                raise BadRow(f"field {column}: {str(item)[:40]} is not a token id. Write whole numbers from 0")
        return items

    def given(role: str) -> bool:
        return role in columns and (role == "labels" or not is_blank(field(values, columns[role])))

    def mask(role: str) -> list:
        flags = as_list(field(values, columns[role]), columns[role])
        if len(flags) != len(ids) or not all(flag in (0, 1) for flag in flags):
            raise BadRow(f"field {columns[role]}: must have a 0 or 1 for each of the {len(ids)} ids. Correct it")
        return flags

    ids = whole_numbers(columns["input_ids"])
    if not ids:
        raise BadRow(f"field {columns['input_ids']}: is empty. Fill it in")
    labels = whole_numbers(columns["labels"], also=IGNORE) if given("labels") else ids
    if len(labels) != len(ids):
        cure = f"Give one for each id, unshifted, and {IGNORE} to ignore it"
        raise BadRow(f"field {columns['labels']}: has {len(labels)} labels for {len(ids)} ids. {cure}")
    for role in filter(given, LOSS_MASKS if masked else ()):
        labels = [label if flag else IGNORE for label, flag in zip(labels, mask(role), strict=True)]
    if masked and given("attention_mask"):  # what is not attended to is padding
        real = mask("attention_mask")
        ids, labels = list(compress(ids, real)), list(compress(labels, real))
        if not ids:
            raise BadRow(f"field {columns['attention_mask']}: leaves no token. Correct it")
    return ids, labels
