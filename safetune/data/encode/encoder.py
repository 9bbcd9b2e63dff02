"""From a record to token ids and labels, and to the ids of its prompt alone. Texts are tokenized many at a time."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
from transformers import PreTrainedTokenizerBase

from safetune.data.chat.format1 import Format1Turns
from safetune.data.chat.forms import fitted, render_prompt
from safetune.data.chat.turns import Span, TurnFinder, before_a_plain_answer
from safetune.data.encode.typed_tokens import TypedTokens
from safetune.data.images.pixels import MEDIA
from safetune.data.images.places import has_places
from safetune.data.images.processor import Processor
from safetune.data.images.tokens import Shown
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.messages import (
    IMAGE_PLACE,
    LOSS_FLAGS,
    REASONING_KEYS,
    Chat,
    Message,
    as_chat,
)
from safetune.data.schemas.record import RowRecord
from safetune.data.tokenizer import BREAK, start_ids, with_start
from safetune.errors import UserError
from safetune.recipe.schema import Recipe
from safetune.recipe.versions import Rules

ACCOUNTED_KEYS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}


@dataclass(frozen=True)
class Encoding:
    """All that decides a row's tokens, besides the tokenizer."""

    recipe: Recipe
    rules: Rules = Rules.CURRENT
    stops: Sequence[int] = ()  # the stop tokens of the model's generation config
    max_positions: int | None = None
    base_template: str | None = None  # the chat template that the base came with
    processor: Processor | None = None  # where rows have images
    opens_reasoning: bool = (
        True  # whether a prompt may end as the template has it before an answer that reasons
    )

    @property
    def max_length(self) -> int:
        if self.max_positions and self.rules is Rules.CURRENT:
            return min(self.recipe.data.max_length, self.max_positions)
        return self.recipe.data.max_length

    @property
    def truncates(self) -> bool:
        too_long = self.recipe.data.too_long
        return too_long == "truncate" or (too_long == "auto" and self.rules < Rules.CURRENT)


@dataclass(slots=True)
class Draft:
    """One sequence, ready for the tokenizer. Its kind decides which fields are set."""

    kind: str  # tokens, chat, prompted or text, or one of a subclass
    text: str = ""
    completion: str = ""
    spans: Sequence[Span] = ()
    tokens: Tokens | None = None
    parsed: bool = False  # its special tokens are meant as such
    shown: Shown | None = None  # a chat's images


@dataclass(slots=True)
class DraftSample:
    """What is stored as one row: a sequence, the two sides of a pair, or an answer and what an encoder reads for it."""

    sides: list[Draft]
    label: str | None = None
    media: bytes = b""  # what the store keeps to find a captioner's image again
    media_hash: bytes = b""


class Encoder:
    """For supervised training of a causal model. Other objectives and modalities have subclasses."""

    label_shift = 1  # the output at position i predicts the label at i + label_shift
    has_source = False  # whether a row's second side is an encoder's input
    writes_answers = True  # else the model gives scores

    @staticmethod
    def check(recipe: Recipe, kinds: set[str]) -> None:
        """Refuses the kinds of row that this modality does not read, and options that cannot work with the rest."""
        if media := kinds & MEDIA:
            cure = "Use a vision-language model, or add model.encoder."
            raise UserError(
                f"The data has {min(media)}s, but {recipe.model.path} reads only text. {cure}"
            )

    def __init__(self, tokenizer: PreTrainedTokenizerBase, encoding: Encoding) -> None:
        self.tokenizer = tokenizer
        self.encoding = encoding
        self.rules = encoding.rules
        self.data = encoding.recipe.data
        new_tokens = encoding.recipe.model.new_tokens
        self.typed = TypedTokens(
            tokenizer, self.data, self.rules, new_tokens, encoding.base_template
        )
        self.start = start_ids(tokenizer)
        self.end = tokenizer.eos_token_id
        if self.end is None:
            self.end = tokenizer.sep_token_id  # BERT's vocabulary, which some captioners use
        self.unused_keys: dict[str, None] = {}

    # From a record to drafts. Each raises `BadRow`, and adds to `events` what there is to note.

    def drafts(self, record: RowRecord, events: set[str]) -> list[DraftSample]:
        if record.tokens:
            return [DraftSample([Draft("tokens", tokens=record.tokens)])]
        if self.end is None:
            raise UserError(
                "model.path: the tokenizer has no end token. Set eos_token in its tokenizer_config.json."
            )
        return self.samples(self.as_typed(record, events), events)

    def as_typed(self, record: RowRecord, events: set[str]) -> RowRecord:
        record, found = self.typed.read(record, self.is_chat(record))
        events |= found
        return record

    def is_chat(self, record: RowRecord) -> bool:
        return bool(self.tokenizer.chat_template) and not record.plain

    def samples(self, record: RowRecord, events: set[str]) -> list[DraftSample]:
        if not self.is_chat(record):
            return [DraftSample([self.plain_draft(record, record.answers[0])])]
        drafts = self.chat_drafts(record, self.supervised_chat(record), events)
        is_whole_chat = (
            record.from_messages and record.learns_history
        )  # and not a prompt with its completion
        if self.data.supervise == "all" or (self.data.supervise == "chats" and is_whole_chat):
            longest = drafts[-1]
            end = max((end for _, end in longest.spans), default=0)
            drafts = [replace(longest, spans=[(0, end)])]
        return [DraftSample([draft]) for draft in drafts]

    def supervised_chat(self, record: RowRecord) -> Chat:
        [messages] = record.conversations
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRow("has no assistant message to learn from. Add one")
        return as_chat(
            messages, record.tools, 0 if record.learns_history else len(record.prompt), self.rules
        )

    def plain_draft(self, record: RowRecord, answer: list[Message]) -> Draft:
        """With no chat template, the system prompt and a blank line come first, and the rest is joined as written."""
        roles = [message["role"] for message in record.prompt + answer]
        has_more = any(message.keys() & {"tool_calls", *REASONING_KEYS} for message in answer)
        turns = (
            ["system"] * roles.count("system")
            + ["user"] * bool(record.prompt)
            + ["assistant"] * bool(answer)
        )
        if record.tools or has_more or roles != turns:
            raise BadRow(
                "has several turns, tools or reasoning, which need a chat template. Train with data.template: chat"
            )
        prompt = "\n\n".join(message["content"] for message in record.prompt)
        if not record.prompt:
            return Draft("text", answer[0]["content"], parsed=record.parsed)
        return Draft(
            "prompted", prompt, answer[0]["content"] if answer else "", parsed=record.parsed
        )

    @cached_property
    def turns(self) -> TurnFinder | Format1Turns:
        if not self.tokenizer.is_fast:
            raise UserError(
                "model.path: chat templates need a tokenizer.json. Add one, or set data.template: none."
            )
        if self.rules is Rules.FORMAT_1:
            return Format1Turns(self.tokenizer)
        return TurnFinder(self.tokenizer, self.encoding.stops, self.rules)

    def chat_drafts(self, record: RowRecord, chat: Chat, events: set[str]) -> list[Draft]:
        if isinstance(self.turns, Format1Turns):
            text, spans = self.turns.find(chat)
            return [Draft("chat", text, spans=spans)]
        self._note_unused_keys(chat)
        chat, numbers = self._with_media_placed(record, chat)
        chat = self.fitted(chat, self.turns.template, events)
        counts = [
            0,
            *accumulate(message["content"].count(IMAGE_PLACE) for message in chat.messages),
        ]
        texts, found = self.turns.find(self._readable(chat, self.turns.template))
        events |= found
        drafts = []
        for each in texts:
            shown = Shown(record.media, numbers[: counts[each.messages]]) if record.media else None
            drafts.append(Draft("chat", _with_breaks(each.text), spans=each.spans, shown=shown))
        return drafts

    def fitted(self, chat: Chat, template: str, events: set[str]) -> Chat:
        moved = fitted(template, chat) if self.rules is Rules.CURRENT else chat
        if moved is not chat:
            events.add("moved")
        return moved

    def _with_media_placed(self, record: RowRecord, chat: Chat) -> tuple[Chat, list[int]]:
        return record.media.placed(chat, self.data.max_images) if record.media else (chat, [])

    def _readable(self, chat: Chat, template: str) -> Chat:
        processor = self.encoding.processor
        if processor is None or not any(map(has_places, chat.messages)):
            return chat
        return replace(chat, messages=processor.readable(template, chat.messages))

    def _note_unused_keys(self, chat: Chat) -> None:
        for message in chat.messages:
            for key in message.keys() - ACCOUNTED_KEYS:
                idle = key in LOSS_FLAGS or not re.search(
                    rf"\b{re.escape(key)}\b", self.tokenizer.chat_template
                )
                if idle and message[key] and (key, message["role"]) != ("name", "tool"):
                    self.unused_keys[f"{key} in {message['role']} messages"] = None

    # From a record to what `generate` and `eval` give the model.

    def prompt_ids(self, record: RowRecord) -> list[int]:
        """Those that a training row with this prompt begins with."""
        record = self.as_typed(record, set())
        if self.is_chat(record):
            return self.typed.plain_ids([self.prompt_text(record, self.tokenizer.chat_template)])[0]
        return with_start(self.typed.plain_ids([self.plain_draft(record, []).text])[0], self.start)

    def prompt_text(self, record: RowRecord, template: str) -> str:
        """Of a record that is `as_typed`."""
        chat = self.fitted(as_chat(record.prompt, record.tools, 0, self.rules), template, set())
        chat, names = self._readable(chat, template), self.tokenizer.special_tokens_map
        text = render_prompt(template, chat, names)
        if not (self.encoding.opens_reasoning or self.has_source):
            text = before_a_plain_answer(text, template, chat, names)
        return _with_breaks(text)

    # From drafts to tokens.

    def encode(self, drafts: list[Draft]) -> list[Tokens]:
        places = defaultdict(list)
        for at, draft in enumerate(drafts):
            places[draft.kind].append(at)
        encoded: dict[int, Tokens] = {}
        for kind, own in places.items():
            encoded.update(
                zip(own, self.encode_kind([drafts[at] for at in own], kind), strict=True)
            )
        return [encoded[at] for at in range(len(drafts))]

    def encode_kind(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        if kind == "tokens":
            return [draft.tokens for draft in drafts if draft.tokens]
        if kind == "chat":
            return self._encode_chats(drafts)
        if kind == "text":
            texts = self.typed.plain_ids([self.closed(draft.text, draft) for draft in drafts])
            ended = [
                self.with_end(with_start(ids, self.start), draft)
                for ids, draft in zip(texts, drafts, strict=True)
            ]
            return [(ids, ids) for ids in ended]
        # Apart, because a server tokenizes the prompt alone: no token may span the join.
        prompts = self.typed.plain_ids([draft.text for draft in drafts])
        answers = self._continuations([self.closed(draft.completion, draft) for draft in drafts])
        encoded = []
        for draft, prompt, answer in zip(drafts, prompts, answers, strict=True):
            prompt = with_start(prompt, self.start)
            answer = self.with_end(answer, draft)
            if self.data.supervise == "all":
                encoded.append((prompt + answer, prompt + answer))
            else:
                encoded.append((prompt + answer, [IGNORE] * len(prompt) + answer))
        return encoded

    def closed(self, text: str, draft: Draft) -> str:
        """A templated text ends with its stop token. What a template writes after that is never generated."""
        if (
            draft.parsed
            and self.rules is Rules.CURRENT
            and text.rstrip().endswith(tuple(self._stops))
        ):
            return text.rstrip()
        return text

    def with_end(self, ids: list[int], draft: Draft) -> list[int]:
        ends = self._stops.values() if draft.parsed and self.rules is Rules.CURRENT else [self.end]
        return ids if ids and ids[-1] in ends else [*ids, self.end]

    @cached_property
    def _stops(self) -> dict[str, int]:
        known = {self.end, *self.encoding.stops}
        closes_a_turn = self.typed.any_special.findall(self.typed.turn_mark)[:1]
        stops = {
            token: index
            for token, index in self.typed.ids.items()
            if index in known or token in closes_a_turn
        }
        return stops | {self.tokenizer.convert_ids_to_tokens(self.end): self.end}

    def truncated(self, tokens: Tokens, limit: int) -> Tokens:
        return tokens[0][:limit], tokens[1][:limit]

    def extras(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """More inputs of the model, which follow from a sequence's ids."""
        return {}

    def refuse_lossy(self, draft: Draft, labels: list[int]) -> None:
        """A model cannot learn to write what its tokenizer has no token for."""
        if (
            draft.tokens
            or self.rules < Rules.CURRENT
            or not self.writes_answers
            or self.data.lossy_answers == "allow"
        ):
            return
        written = draft.completion or "".join(draft.text[start:end] for start, end in draft.spans)
        unknown = self.tokenizer.unk_token_id
        if unknown not in (None, self.end, *self.start) and unknown in labels and not draft.parsed:
            characters = list(dict.fromkeys(written.replace(BREAK, "")))
            lacking = [
                each
                for each, ids in zip(characters, self.typed.plain_ids(characters), strict=True)
                if unknown in ids
            ]
        else:
            lacking = ["\n"] if "\n" in written.strip() and self._loses_line_breaks else []
        if lacking:
            cure = f"Add it with model.new_tokens: {json.dumps(lacking[:10], ensure_ascii=False)}"
            if self.has_source:
                cure = (
                    "Use a model that can, since an encoder-decoder model takes no model.new_tokens"
                )
            raise BadRow(
                f"its answer has {lacking[0]!r}, which this tokenizer cannot write. {cure}. "
                "To train on what is left of it, set data.lossy_answers: allow"
            )

    @cached_property
    def _loses_line_breaks(self) -> bool:
        with_break, with_space = self.typed.plain_ids(["a\nb", "a b"])
        return with_break == with_space

    def _continuations(self, texts: list[str]) -> list[list[int]]:
        """Ids for the middle of a sequence. SentencePiece would put a space before each text."""
        lead, alone, joined = self.typed.plain_ids(["\n", "a", "\na"])
        if joined[len(lead) :] == alone:
            return self.typed.plain_ids(texts)
        led = self.typed.plain_ids(["\n" + text for text in texts])
        return [
            ids[len(lead) :] if ids[: len(lead)] == lead else self.typed.plain_ids([text])[0]
            for ids, text in zip(led, texts, strict=True)
        ]

    def _encode_chats(self, drafts: list[Draft]) -> list[Tokens]:
        texts = [draft.text for draft in drafts]
        batch = self.typed.tokenized(texts, add_special_tokens=False, return_offsets_mapping=True)
        encoded = []
        for draft, ids, offsets in zip(
            drafts, batch["input_ids"], batch["offset_mapping"], strict=True
        ):
            labels = [IGNORE] * len(ids)
            place = partial(_last_visible, draft.text)
            for span in sorted(
                draft.spans, reverse=True
            ):  # so that a token that is split moves no earlier one
                start, end = (bisect_left(offsets, edge, key=place) for edge in span)
                labels[start:end] = ids[start:end]
                if self.rules is Rules.CURRENT and 0 < start < end and not draft.shown:
                    joined = draft.text[offsets[start - 1][1] : offsets[start][1]]
                    self._split_at_the_answer(
                        ids, labels, start, joined, span[0] - offsets[start - 1][1]
                    )
            encoded.append((ids, labels))
        return encoded

    def _split_at_the_answer(
        self, ids: list[int], labels: list[int], at: int, text: str, size: int
    ) -> None:
        """The token `at` has this `text`, of which the prompt may have the first characters, as `Answer: ` has a space.

        A server tokenizes the prompt alone, so the model must learn to go on from that.
        """
        if 0 < size < len(text) and ids[at] not in self.typed.ids.values():
            of_prompt, of_answer = self._continuations([text[:size], text[size:]])
            ids[at : at + 1] = of_prompt + of_answer
            labels[at : at + 1] = [IGNORE] * len(of_prompt) + of_answer


def _with_breaks(text: str) -> str:
    """A template that writes JSON may escape the character. Its place is then filled, so that no span moves."""
    return text.replace(ascii(BREAK)[1:-1], 6 * BREAK)


def _last_visible(text: str, offsets: Span) -> int:
    """The character that decides a token's label. Some end tokens swallow the white space after them."""
    start, end = offsets
    visible = text[start:end].rstrip()
    return (start + len(visible) if visible else end) - 1
