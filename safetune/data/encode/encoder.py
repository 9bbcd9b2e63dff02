"""From a record to token ids and labels, and to the ids of its prompt alone.

It takes two steps, so that many texts are tokenized at a time. `Encoder.drafts` turns one record
into texts, and `Encoder.encode` turns the drafts of many records into tokens.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from safetune.data.encode.chats import ChatEncoder
from safetune.data.encode.drafts import Draft, DraftKind, DraftSample
from safetune.data.encode.tally import Event
from safetune.data.encode.typed_tokens import TypedTokens
from safetune.data.images.media_names import MEDIA
from safetune.data.images.processor import Processor
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.messages import REASONING_KEYS, Chat, Message, as_chat
from safetune.data.schemas.record import RowRecord
from safetune.data.tokenizer import BREAK, start_ids, with_start
from safetune.errors import UserError
from safetune.recipe.schema import Recipe
from safetune.recipe.versions import Rules

MOST_CHARACTERS_NAMED = 10


@dataclass(frozen=True)
class Encoding:
    """All that decides a row's tokens, besides the tokenizer."""

    recipe: Recipe
    rules: Rules = Rules.CURRENT
    stops: Sequence[int] = ()  # the stop tokens of the model's generation config
    max_positions: int | None = None
    base_template: str | None = None  # the chat template that the base came with
    processor: Processor | None = None  # where rows have images
    # Whether a prompt may end as the template has it before an answer with reasoning.
    opens_reasoning: bool = True

    @property
    def max_length(self) -> int:
        """The most tokens that a sequence may have."""
        if self.max_positions and self.rules is Rules.CURRENT:
            return min(self.recipe.data.max_length, self.max_positions)
        return self.recipe.data.max_length

    @property
    def answer_room(self) -> int:
        """The tokens of `max_length` that a prompt must leave for its sampled answer."""
        return self.recipe.objective.answer_room

    @property
    def truncates(self) -> bool:
        """Whether a longer sequence is cut, and not left out."""
        too_long = self.recipe.data.too_long
        return too_long == "truncate" or (too_long == "auto" and self.rules < Rules.CURRENT)


class Encoder:
    """Encodes rows for supervised training of a causal model.

    Other objectives and modalities have subclasses. Those override `samples` to lay a record out,
    `encode_kind` to tokenize it, and `prompt_ids` for what `generate` and `eval` give the model.
    """

    label_shift = 1  # the output at position i predicts the label at i + label_shift
    has_source = False  # whether a sample's second side is the input of an encoder-decoder model
    writes_answers = True  # else the model gives scores

    @staticmethod
    def check(recipe: Recipe, kinds: set[str]) -> None:
        """Refuses the kinds of row that it does not read, and options that cannot work."""
        media_kinds = kinds & MEDIA
        if media_kinds:
            raise UserError(
                f"The data has {min(media_kinds)}s, but {recipe.model.path} reads only text. "
                "Use a vision-language model, or add model.encoder."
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
        self.chats = ChatEncoder(self.typed, encoding.stops, encoding.processor)
        self.start_ids = start_ids(tokenizer)
        self.end_id = tokenizer.eos_token_id
        if self.end_id is None:
            self.end_id = tokenizer.sep_token_id  # BERT's vocabulary, which some captioners use

    # From a record to drafts. These raise `BadRow`, and add to `events` what there is to note.

    def drafts(self, record: RowRecord, events: set[Event]) -> list[DraftSample]:
        """Returns the training samples of a record, as text."""
        if record.tokens:
            return [DraftSample([Draft(DraftKind.TOKENS, tokens=record.tokens)])]
        if self.end_id is None:
            raise UserError(
                "model.path: the tokenizer has no end token. "
                "Set eos_token in its tokenizer_config.json."
            )
        return self.samples(self.resolve_special_tokens(record, events), events)

    def resolve_special_tokens(self, record: RowRecord, events: set[Event]) -> RowRecord:
        """Returns the record with its typed special tokens kept as text, or marked as meant."""
        return self.typed.resolve(record, self.is_chat(record), events)

    def is_chat(self, record: RowRecord) -> bool:
        """Returns whether the record goes through a chat template."""
        return bool(self.tokenizer.chat_template) and not record.plain

    def samples(self, record: RowRecord, events: set[Event]) -> list[DraftSample]:
        """Lays out a record whose special tokens are resolved."""
        if not self.is_chat(record):
            return [DraftSample([self.plain_draft(record, record.answers[0])])]
        drafts = self.chats.drafts(self.supervised_chat(record), record.media, events)
        if self._learns_the_prompt(record):
            longest = drafts[-1]
            end_of_answers = max((end for _, end in longest.spans), default=0)
            drafts = [replace(longest, spans=[(0, end_of_answers)])]
        return [DraftSample([draft]) for draft in drafts]

    def supervised_chat(self, record: RowRecord) -> Chat:
        """Returns the record's one conversation, with the answers that SFT learns."""
        [messages] = record.conversations
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRow("has no assistant message to learn from. Add one")
        first_answer = 0 if record.learns_history else len(record.prompt)
        return as_chat(messages, record.tools, first_answer, self.rules)

    def plain_draft(self, record: RowRecord, answer: list[Message]) -> Draft:
        """Returns the draft of the record's prompt and an answer, with no chat template.

        A system prompt and a blank line come first, and the rest is joined as written.
        """
        if _needs_a_template(record, answer):
            raise BadRow(
                "has several turns, tools or reasoning, which need a chat template. "
                "Train with data.template: chat"
            )
        completion = answer[0]["content"] if answer else ""
        if not record.prompt:
            return Draft(DraftKind.TEXT, completion, parsed=record.parsed)
        prompt = "\n\n".join(message["content"] for message in record.prompt)
        return Draft(DraftKind.PROMPTED, prompt, completion, parsed=record.parsed)

    def _learns_the_prompt(self, record: RowRecord) -> bool:
        if self.data.supervise == "chats":  # whole chats, and not a prompt with its completion
            return record.from_messages and record.learns_history
        return self.data.supervise == "all"

    # From a record to what `generate` and `eval` give the model.

    def prompt_ids(self, record: RowRecord) -> list[int]:
        """Returns the ids that a training row with this prompt begins with."""
        record = self.resolve_special_tokens(record, set())
        if self.is_chat(record):
            [ids] = self.typed.plain_ids([self.prompt_text(record, self.tokenizer.chat_template)])
            return ids
        [ids] = self.ids_with_start([self.plain_draft(record, []).text])
        return ids

    def prompt_text(self, record: RowRecord, template: str) -> str:
        """Returns the prompt under a chat template. Resolve its special tokens first."""
        chat = as_chat(record.prompt, record.tools, 0, self.rules)
        # A source is the same text in training, whatever its answer is.
        opens_reasoning = self.encoding.opens_reasoning or self.has_source
        return self.chats.prompt_text(chat, template, opens_reasoning)

    # From drafts to tokens.

    def encode(self, drafts: list[Draft]) -> list[Tokens]:
        """Returns the ids and labels of each draft. Those of one kind are tokenized together."""
        indices_by_kind = defaultdict(list)
        for index, draft in enumerate(drafts):
            indices_by_kind[draft.kind].append(index)
        tokens_by_index: dict[int, Tokens] = {}
        for kind, indices in indices_by_kind.items():
            encoded = self.encode_kind([drafts[index] for index in indices], kind)
            tokens_by_index.update(zip(indices, encoded, strict=True))
        return [tokens_by_index[index] for index in range(len(drafts))]

    def encode_kind(self, drafts: list[Draft], kind: DraftKind) -> list[Tokens]:
        """Like `encode`, for drafts that are all of this kind."""
        if kind is DraftKind.TOKENS:
            return [draft.tokens for draft in drafts if draft.tokens]
        if kind is DraftKind.CHAT:
            return self.chats.encode(drafts)
        if kind is DraftKind.TEXT:
            return self._encode_texts(drafts)
        return self._encode_prompted(drafts)

    def _encode_texts(self, drafts: list[Draft]) -> list[Tokens]:
        texts = [self.through_its_stop(draft.text, draft) for draft in drafts]
        encoded = []
        for draft, ids in zip(drafts, self.ids_with_start(texts), strict=True):
            ended = self.with_end(ids, draft)
            encoded.append(Tokens(ended, ended))
        return encoded

    def _encode_prompted(self, drafts: list[Draft]) -> list[Tokens]:
        # A server tokenizes the prompt alone, so no token may span the join.
        prompts = self.ids_with_start([draft.text for draft in drafts])
        completions = [self.through_its_stop(draft.completion, draft) for draft in drafts]
        answers = self.typed.continuation_ids(completions)
        encoded = []
        for draft, prompt, answer in zip(drafts, prompts, answers, strict=True):
            ended = self.with_end(answer, draft)
            prompt_labels = [IGNORE] * len(prompt)
            if self.data.supervise == "all":
                prompt_labels = prompt
            encoded.append(Tokens(prompt + ended, prompt_labels + ended))
        return encoded

    def ids_with_start(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text, after the start token if the tokenizer adds one."""
        return [with_start(ids, self.start_ids) for ids in self.typed.plain_ids(texts)]

    def through_its_stop(self, text: str, draft: Draft) -> str:
        """Returns a draft's text without the white space after its stop token.

        A text that was templated beforehand may have some, which a model never generates.
        """
        if self._may_have_its_stop(draft) and text.rstrip().endswith(tuple(self._stop_ids)):
            return text.rstrip()
        return text

    def with_end(self, ids: list[int], draft: Draft) -> list[int]:
        """Returns a draft's ids with the end token, unless they end with a stop token already."""
        stops = [self.end_id]
        if self._may_have_its_stop(draft):
            stops = list(self._stop_ids.values())
        if ids and ids[-1] in stops:
            return ids
        return [*ids, self.end_id]

    def _may_have_its_stop(self, draft: Draft) -> bool:
        return draft.parsed and self.rules is Rules.CURRENT

    @cached_property
    def _stop_ids(self) -> dict[str, int]:
        """The tokens that may end a text that was templated beforehand, and their ids."""
        turn_mark = self.typed.detector.marks.turn_mark
        turn_closers = self.typed.special_pattern.findall(turn_mark)[:1]
        stops = {self.tokenizer.convert_ids_to_tokens(self.end_id): self.end_id}
        for token, token_id in self.typed.special_ids.items():
            if token_id in self.encoding.stops or token in turn_closers:
                stops[token] = token_id
        return stops

    # After tokenizing.

    def truncated(self, tokens: Tokens, limit: int) -> Tokens:
        """Returns a sequence cut to at most `limit` tokens."""
        return Tokens(tokens.ids[:limit], tokens.labels[:limit])

    def extras(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Returns more inputs of the model that follow from a sequence's ids, each [tokens]."""
        return {}

    def refuse_lossy(self, draft: Draft, labels: list[int]) -> None:
        """Raises `BadRow` for an answer with a character that the tokenizer has no token for."""
        if draft.tokens or not self.writes_answers:
            return
        if self.rules < Rules.CURRENT or self.data.lossy_answers == "allow":
            return
        lost = self._lost_characters(draft, labels)
        if not lost:
            return
        listed = json.dumps(lost[:MOST_CHARACTERS_NAMED], ensure_ascii=False)
        advice = f"Add it with model.new_tokens: {listed}"
        if self.has_source:
            advice = (
                "Use a model that can, since an encoder-decoder model takes no model.new_tokens"
            )
        raise BadRow(
            f"its answer has {lost[0]!r}, which this tokenizer cannot write. {advice}. "
            "To train on what is left of it, set data.lossy_answers: allow"
        )

    def _lost_characters(self, draft: Draft, labels: list[int]) -> list[str]:
        answer = draft.completion or "".join(draft.text[start:end] for start, end in draft.spans)
        unknown_id = self.tokenizer.unk_token_id
        # Some tokenizers name their start or end token as the unknown one.
        has_unknown_token = unknown_id not in (None, self.end_id, *self.start_ids)
        if has_unknown_token and unknown_id in labels and not draft.parsed:
            characters = list(dict.fromkeys(answer.replace(BREAK, "")))
            encoded = zip(characters, self.typed.plain_ids(characters), strict=True)
            return [character for character, ids in encoded if unknown_id in ids]
        if "\n" in answer.strip() and self._loses_line_breaks:
            return ["\n"]
        return []

    @cached_property
    def _loses_line_breaks(self) -> bool:
        with_break, with_space = self.typed.plain_ids(["a\nb", "a b"])
        return with_break == with_space


def is_only_text(message: Message) -> bool:
    """Returns whether a message has neither tool calls nor reasoning under a key of its own."""
    return message.keys().isdisjoint({"tool_calls", *REASONING_KEYS})


def _needs_a_template(record: RowRecord, answer: list[Message]) -> bool:
    """Returns whether there is more than system prompts, one question and one answer of text."""
    roles = [message["role"] for message in record.prompt + answer]
    plain_roles = ["system"] * roles.count("system")
    if record.prompt:
        plain_roles.append("user")
    if answer:
        plain_roles.append("assistant")
    return bool(record.tools) or roles != plain_roles or not all(map(is_only_text, answer))
