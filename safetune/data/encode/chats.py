"""The part of an encoder that takes conversations through the tokenizer's chat template."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate

from safetune.data.chat.fitting import fit_to_template
from safetune.data.chat.format1 import Format1Turns
from safetune.data.chat.forms import Span
from safetune.data.chat.prompts import render_prompt, render_prompt_without_reasoning
from safetune.data.chat.turns import TurnFinder
from safetune.data.encode.drafts import Draft, DraftKind
from safetune.data.encode.tally import Event
from safetune.data.encode.typed_tokens import TypedTokens
from safetune.data.images.places import has_media
from safetune.data.images.processor import Processor
from safetune.data.images.rows import RowImages
from safetune.data.images.tokens import SequenceImages
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.messages import IMAGE_PLACE, LOSS_FLAGS, REASONING_KEYS, Chat
from safetune.data.tokenizer import BREAK
from safetune.errors import UserError
from safetune.recipe.versions import Rules

# The keys of a message that are followed through the template, or known to be optional there.
ACCOUNTED_KEYS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}
_ESCAPED_BREAK = BREAK.encode("unicode_escape").decode()


class ChatEncoder:
    """Makes drafts, prompts and tokens of chats."""

    def __init__(
        self, typed: TypedTokens, model_stops: Sequence[int], processor: Processor | None
    ) -> None:
        """`model_stops` are the stop tokens of the model's generation config."""
        self.typed = typed
        self.tokenizer = typed.tokenizer
        self.rules = typed.rules
        self.model_stops = model_stops
        self.processor = processor
        self.unused_keys: dict[str, None] = {}  # of all messages so far, as an ordered set

    def drafts(self, chat: Chat, media: RowImages | None, events: set[Event]) -> list[Draft]:
        """Returns a draft for each sample of a chat, shortest first. Usually there is one."""
        finder = self._turn_finder
        if isinstance(finder, Format1Turns):
            text, spans = finder.find(chat)
            return [Draft(DraftKind.CHAT, text, spans=spans)]

        self._note_unused_keys(chat)
        numbers: list[int] = []
        if media:
            chat, numbers = media.placed(chat, self.typed.data.max_images)
        fitted = self._fitted_to_template(chat, finder.template)
        if fitted is not chat:
            events.add(Event.MOVED)

        texts = finder.find(self._with_placeholders(fitted, finder.template))
        if texts.is_cut_by_turn:
            events.add(Event.CUT_BY_TURN)
        if texts.has_losses:
            events.add(Event.LOST_IN_TEMPLATE)

        counts = [message["content"].count(IMAGE_PLACE) for message in fitted.messages]
        counts_so_far = [0, *accumulate(counts)]
        drafts = []
        for sample in texts.samples:
            draft = Draft(DraftKind.CHAT, _with_breaks_unescaped(sample.text), spans=sample.spans)
            if media:
                draft.media = SequenceImages(media, numbers[: counts_so_far[sample.message_count]])
            drafts.append(draft)
        return drafts

    def prompt_text(self, chat: Chat, template: str, opens_reasoning: bool) -> str:
        """Returns the text that asks for the chat's next answer.

        Without `opens_reasoning`, it leaves out a `<think>` with which the template would end it.
        """
        chat = self._with_placeholders(self._fitted_to_template(chat, template), template)
        render = render_prompt if opens_reasoning else render_prompt_without_reasoning
        return _with_breaks_unescaped(render(template, chat, self.tokenizer.special_tokens_map))

    def encode(self, drafts: list[Draft]) -> list[Tokens]:
        """Tokenizes drafts of chats, and labels the tokens that lie in their spans."""
        batch = self.typed.tokenize(
            text=[draft.text for draft in drafts],
            add_special_tokens=False,
            return_offsets_mapping=True,
        )
        rows = zip(drafts, batch["input_ids"], batch["offset_mapping"], strict=True)
        return [self._labelled(draft, ids, offsets) for draft, ids, offsets in rows]

    @cached_property
    def _turn_finder(self) -> TurnFinder | Format1Turns:
        if not self.tokenizer.is_fast:
            raise UserError(
                "model.path: chat templates need a tokenizer.json. "
                "Add one, or set data.template: none."
            )
        if self.rules is Rules.FORMAT_1:
            return Format1Turns(self.tokenizer)
        return TurnFinder(self.tokenizer, self.model_stops, self.rules)

    def _fitted_to_template(self, chat: Chat, template: str) -> Chat:
        if self.rules is not Rules.CURRENT:
            return chat
        return fit_to_template(template, chat)

    def _with_placeholders(self, chat: Chat, template: str) -> Chat:
        if self.processor is None or not any(map(has_media, chat.messages)):
            return chat
        return replace(chat, messages=self.processor.for_template(template, chat.messages))

    def _note_unused_keys(self, chat: Chat) -> None:
        for message in chat.messages:
            role = message["role"]
            for key, value in message.items():
                if key in ACCOUNTED_KEYS or not value or (role == "tool" and key == "name"):
                    continue
                is_in_template = re.search(rf"\b{re.escape(key)}\b", self.tokenizer.chat_template)
                if key in LOSS_FLAGS or not is_in_template:
                    self.unused_keys[f"{key} in {role} messages"] = None

    def _labelled(self, draft: Draft, ids: list[int], offsets: list[Span]) -> Tokens:
        """`offsets` has the span of each token's characters in the draft's text."""
        labels = [IGNORE] * len(ids)
        deciding_character = partial(_last_visible_character, draft.text)
        # A processor tokenizes the text of a chat with media again, and would undo a split.
        may_split = self.rules is Rules.CURRENT and not draft.media
        # From the end, so that a token that is split moves none that is still to be labelled.
        for span_start, span_end in sorted(draft.spans, reverse=True):
            first = bisect_left(offsets, span_start, key=deciding_character)
            end = bisect_left(offsets, span_end, key=deciding_character)
            labels[first:end] = ids[first:end]
            if not (may_split and 0 < first < end):
                continue

            # The answer's first token may begin in the prompt, as after `Answer: `. A server
            # tokenizes the prompt alone, so the model must learn to go on from there.
            token_start = offsets[first - 1][1]
            token_end = offsets[first][1]
            is_special = ids[first] in self.typed.special_ids.values()
            if token_start < span_start < token_end and not is_special:
                halves = [draft.text[token_start:span_start], draft.text[span_start:token_end]]
                prompt_ids, answer_ids = self.typed.continuation_ids(halves)
                ids[first : first + 1] = prompt_ids + answer_ids
                labels[first : first + 1] = [IGNORE] * len(prompt_ids) + answer_ids
        return Tokens(ids, labels)


def _with_breaks_unescaped(text: str) -> str:
    """A template that writes JSON may escape `BREAK`. As many fill its place, so no span moves."""
    return text.replace(_ESCAPED_BREAK, BREAK * len(_ESCAPED_BREAK))


def _last_visible_character(text: str, offsets: Span) -> int:
    """Returns the position of the character that decides a token's label.

    That is not simply its last, since some end tokens swallow the white space after them.
    """
    start, end = offsets
    visible = text[start:end].rstrip()
    if visible:
        return start + len(visible) - 1
    return end - 1
