"""From pairs and labelled answers to token ids. Only the answers are supervised, never earlier turns."""

from dataclasses import replace

from safetune.data.encode.encoder import Draft, DraftSample, Encoder
from safetune.data.rows import BadRow
from safetune.data.sample import IGNORE, Tokens
from safetune.data.schemas.messages import as_chat
from safetune.data.schemas.record import RowRecord, shared_length
from safetune.data.tokenizer import with_start


class PairEncoder(Encoder):
    def samples(self, record: RowRecord, events: set[str]) -> list[DraftSample]:
        return [DraftSample(self.sides(record, events), record.label)]

    def sides(self, record: RowRecord, events: set[str]) -> list[Draft]:
        """The prompt with each of its answers."""
        answers = record.answers or [[]]
        if not self.is_chat(record):
            drafts = [self.plain_draft(record, answer) for answer in answers]
            return (
                [replace(draft, kind="one text") for draft in drafts] if record.one_text else drafts
            )
        drafts = []
        for name, answer in zip(["chosen", "rejected"], answers, strict=False):
            chat = as_chat(record.prompt + answer, record.tools, len(record.prompt), self.rules)
            if not self.writes_answers:
                chat = replace(chat, supervised=[])
            elif len(chat.messages) - 1 not in chat.supervised:
                whose = f"field {name}: " if len(answers) > 1 else ""
                raise BadRow(f"{whose}does not end with an assistant's answer. Add one")
            found = self.chat_drafts(record, chat, events)
            if len(found) > 1:
                raise BadRow(
                    "has an answer of several turns, which the chat template cannot keep whole. Compare one turn"
                )
            drafts += found
        return drafts

    def joined(self, draft: Draft) -> str:
        """A typed special token may begin in the prompt and end in the answer."""
        text = self.closed(draft.text + draft.completion, draft)
        return (
            text
            if draft.parsed or not draft.completion
            else self.typed.across(text, len(draft.text))
        )

    def encode_kind(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        if kind != "one text":
            return super().encode_kind(drafts, kind)
        # What two texts share may end inside a word. The prompt is then the tokens that both keep of it.
        prompts = [
            with_start(ids, self.start)
            for ids in self.typed.plain_ids([draft.text for draft in drafts])
        ]
        wholes = [
            with_start(ids, self.start)
            for ids in self.typed.plain_ids(list(map(self.joined, drafts)))
        ]
        encoded = []
        for at, draft in enumerate(drafts):
            chosen = at - at % 2
            size = shared_length([prompts[chosen], *wholes[chosen : chosen + 2]])
            ids = self.with_end(wholes[at], draft)
            encoded.append((ids, [IGNORE] * size + ids[size:]))
        return encoded


class UnpairedEncoder(PairEncoder):
    """For KTO. A pair is two rows, a desirable and an undesirable one."""

    def samples(self, record: RowRecord, events: set[str]) -> list[DraftSample]:
        labels = [record.label] if record.label else ["true", "false"]
        return [
            DraftSample([side], label)
            for side, label in zip(self.sides(record, events), labels, strict=True)
        ]
