"""Encoders for pairs and labelled answers. Only the answers are supervised, never earlier turns."""

from dataclasses import replace
from itertools import dropwhile

from safetune.data.encode.drafts import Draft, DraftKind, DraftSample
from safetune.data.encode.encoder import Encoder
from safetune.data.encode.tally import Event
from safetune.data.images.places import has_media
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.messages import Message, as_chat
from safetune.data.schemas.record import RowRecord, shared_length


class PairEncoder(Encoder):
    """Gives one sample for a row, whose sides are the prompt with each of its answers."""

    def samples(self, record: RowRecord, events: set[Event]) -> list[DraftSample]:
        return [DraftSample(self.sides(record, events), record.label)]

    def sides(self, record: RowRecord, events: set[Event]) -> list[Draft]:
        """Returns a draft for each of the record's answers, or one of its prompt if it has none."""
        answers = record.answers or [[]]
        if not self.is_chat(record):
            return [self._plain_side(record, answer) for answer in answers]
        prefixes = [""]  # of a message, to say which side it is about
        if len(answers) > 1:
            prefixes = ["field chosen: ", "field rejected: "]
        return [
            self._chat_side(record, answer, prefix, events)
            for answer, prefix in zip(answers, prefixes, strict=True)
        ]

    def whole_text(self, draft: Draft) -> str:
        """Returns the draft's prompt and answer as one text."""
        text = self.through_its_stop(draft.text + draft.completion, draft)
        if draft.parsed or not draft.completion:
            return text
        # A typed special token may begin in the prompt and end in the answer.
        return self.typed.break_token_across(text, len(draft.text))

    def encode_kind(self, drafts: list[Draft], kind: DraftKind) -> list[Tokens]:
        if kind is not DraftKind.SHARED_PROMPT:
            return super().encode_kind(drafts, kind)
        prompts = self.ids_with_start([draft.text for draft in drafts])
        wholes = self.ids_with_start([self.whole_text(draft) for draft in drafts])
        encoded = []
        for chosen in range(0, len(drafts), 2):
            rejected = chosen + 1
            # What two texts share may end inside a word. The prompt is then those of its tokens
            # that both texts keep.
            prompt_length = shared_length([prompts[chosen], wholes[chosen], wholes[rejected]])
            for side in (chosen, rejected):
                ids = self.with_end(wholes[side], drafts[side])
                encoded.append(Tokens(ids, [IGNORE] * prompt_length + ids[prompt_length:]))
        return encoded

    def _plain_side(self, record: RowRecord, answer: list[Message]) -> Draft:
        if any(map(has_media, record.prompt + answer)):
            raise BadRow(
                "has the place of an image in plain text, which goes through no chat template. "
                "Give the text the role prompt in data.columns"
            )
        draft = self.plain_draft(record, answer)
        if record.one_text:
            return replace(draft, kind=DraftKind.SHARED_PROMPT)
        return draft

    def _chat_side(
        self, record: RowRecord, answer: list[Message], prefix: str, events: set[Event]
    ) -> Draft:
        """Return the prompt and one answer as a draft. `prefix` names the answer in an error."""
        chat = as_chat(record.prompt + answer, record.tools, len(record.prompt), self.rules)
        if not self.writes_answers:
            chat = replace(chat, supervised=[])
        elif len(chat.messages) - 1 not in chat.supervised:
            raise BadRow(f"{prefix}does not end with an assistant's answer. Add one")
        drafts = self.chats.drafts(chat, record.media, events)
        if len(drafts) > 1:
            raise BadRow(
                "has an answer of several turns, which the chat template cannot keep whole. "
                "Compare one turn"
            )
        return drafts[0]


class UnpairedEncoder(PairEncoder):
    """Gives KTO a sample for each answer. A pair is two, a desirable and an undesirable one."""

    def samples(self, record: RowRecord, events: set[Event]) -> list[DraftSample]:
        sides = self.sides(record, events)
        for answer in record.answers:
            # KTO also puts each answer after another row's prompt, which has other images.
            written = dropwhile(lambda message: message["role"] != "assistant", answer)
            if any(map(has_media, written)):
                raise BadRow(
                    "has an image after its answer has begun, and KTO takes images only in the "
                    "prompt. Move the earlier turns into the prompt"
                )
        labels = ["true", "false"]
        if record.label:
            labels = [record.label]
        return [DraftSample([side], label) for side, label in zip(sides, labels, strict=True)]
