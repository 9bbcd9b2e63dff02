"""From pairs and labelled answers to token ids. Only the answers are supervised, never earlier turns."""

from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import takewhile

from safetune.data.encode.encoder import Draft, Encoder, Tokens
from safetune.data.rows import BadRow, field, filled_text, parse_json, plain_name
from safetune.data.sample import IGNORE
from safetune.data.schemas.columns import is_blank
from safetune.data.schemas.labels import read_verdict
from safetune.data.schemas.layouts import Layout, optional_text, read_prompt
from safetune.data.schemas.messages import Chat, Message, read_context, read_history, read_messages
from safetune.data.schemas.preference_layouts import holds_messages
from safetune.data.tokenizer import plain_ids, with_start
from safetune.recipe.schema import Json

SIDES = "chosen", "rejected"


class PairEncoder(Encoder):
    needs_an_answer = True

    def rows(self, values: Json, layout: Layout, path: str, kind: str) -> tuple[list[Draft], Set[str]]:
        (chosen, rejected), events = self.answers(values, layout, kind, SIDES)
        return [replace(chosen, rejected=rejected)], events

    def answers(self, values: Json, layout: Layout, kind: str, roles: Sequence[str]) -> tuple[list[Draft], Set[str]]:
        """The prompt with the answer of each role. With no roles, the row as it is."""
        if kind == "chat":
            found = [self.rendered(chat) for chat in self._chats(values, layout, roles)]
            return [draft for draft, _ in found], set[str]().union(*(events for _, events in found))
        texts = [_text(values, layout.columns[role]) for role in roles]
        if kind == "text":
            shared = texts[0][: _shared(texts)].removesuffix(" ")
            others = set(map(plain_name, values)) - set(map(plain_name, layout.columns.values())) - self.ignore
            if others and self.needs_an_answer and not shared.strip():
                cure = f"Name it in data.columns.prompt, or add {min(others)[:40]} to data.ignore"
                raise BadRow(f"its answers begin with no shared prompt, so that may be in another column. {cure}")
            return [Draft(shared, text[len(shared) :]) for text in texts], frozenset()
        for role in "history", "tools":
            if role in layout.columns and not is_blank(field(values, layout.columns[role])):
                raise BadRow(f"field {layout.columns[role]}: needs a chat template. Set data.template: chat")
        system = optional_text(values, layout.columns.get("system"))
        prompt = "\n\n".join(filter(None, [system, read_prompt(values, layout, self.prompt_template)]))
        return [Draft(prompt, text) for text in texts or [""]], frozenset()

    def rendered(self, chat: Chat) -> tuple[Draft, Set[str]]:
        (draft, *more), events = self.chat_drafts(chat)
        if more:
            raise BadRow("has an answer of several turns, which the chat template cannot keep whole. Compare one turn")
        return draft, events

    def _chats(self, values: Json, layout: Layout, roles: Sequence[str]) -> list[Chat]:
        columns = layout.columns
        answers = [self._messages(field(values, columns[role]), columns[role], "assistant") for role in roles]
        if not answers or all(answer[0]["role"] == "assistant" for answer in answers):
            prompt = self._prompt(values, layout)
        else:  # each holds the prompt. A prompt column beside them is often only its text
            listed = holds_messages(field(values, columns.get("prompt", "")))
            prompt = self._prompt(values, layout) if listed else []
            prompt = prompt if answers[0][: len(prompt)] != prompt else []
        whole = [prompt + answer for answer in answers or [[]]]
        first = _shared_messages(whole) if whole[1:] else len(prompt) if answers and prompt else len(whole[0]) - 1
        if roles and not first and self.needs_an_answer:
            raise BadRow(f"field {columns[roles[0]]}: no prompt comes before it that its answers share. Add one")
        chats = [read_context(values, layout, [dict(each) for each in messages], first) for messages in whole]
        for chat, role in zip(chats, roles or ["messages"], strict=True):
            if self.needs_an_answer and len(chat.messages) - 1 not in chat.supervised:
                raise BadRow(f"field {columns[role]}: does not end with an assistant's answer. Add one")
        return chats

    def _prompt(self, values: Json, layout: Layout) -> list[Message]:
        columns = layout.columns
        column = next((columns[role] for role in ("messages", "prompt", "text") if role in columns), "")
        if "messages" in columns and not holds_messages(field(values, column)):
            return read_messages(field(values, column), column, self.ignore)  # which says what is wrong with it
        if "text" in columns or holds_messages(field(values, column)):
            return self._messages(field(values, column), column, "user")
        if not (column or self.prompt_template):
            return []
        asked = {"role": "user", "content": read_prompt(values, layout, self.prompt_template)}
        return [*read_history(values, columns.get("history")), asked]

    def _messages(self, value: object, column: str, speaker: str) -> list[Message]:
        if not holds_messages(value):
            return [{"role": speaker, "content": filled_text(value, column)}]
        try:
            value = parse_json(value) if isinstance(value, str) else value
        except ValueError as error:
            raise BadRow(f"field {column}: holds messages that are not JSON ({error}). Write them as JSON") from None
        return read_messages(value.get("messages", [value]) if isinstance(value, dict) else value, column, self.ignore)

    def encode(self, drafts: list[Draft], kind: str) -> list[Tokens]:
        if kind != "text":
            return super().encode(drafts, kind)
        # What two texts share may end inside a word. The prompt is then the tokens that both keep of it.
        prompts, wholes = (
            [with_start(ids, self.start) for ids in plain_ids(self.tokenizer, texts)]
            for texts in ([each.text for each in drafts], [each.text + each.completion for each in drafts])
        )
        ends = [_shared([prompts[at], *wholes[at : at + 2]]) for at in range(0, len(drafts), 2) for _ in SIDES]
        return [(ids, [IGNORE] * end + ids[end:]) for ids, end in zip(map(self.with_end, wholes), ends, strict=True)]


class UnpairedEncoder(PairEncoder):
    """For KTO. A pair is two rows, a desirable and an undesirable one."""

    def rows(self, values: Json, layout: Layout, path: str, kind: str) -> tuple[list[Draft], Set[str]]:
        columns = layout.columns
        if "label" not in columns:
            (chosen, rejected), events = self.answers(values, layout, kind, SIDES)
            return [replace(chosen, label="true"), replace(rejected, label="false")], events
        [draft], events = self.answers(values, layout, kind, ["completion"] if "completion" in columns else [])
        return [replace(draft, label=read_verdict(field(values, columns["label"]), columns["label"]))], events


def _text(values: Json, column: str) -> str:
    if holds_messages(value := field(values, column)):
        raise BadRow(f"field {column}: holds messages, and the first rows hold text. Write all rows alike")
    return filled_text(value, column)


def _shared(lists: Sequence[Sequence]) -> int:
    """How many items they all begin with."""
    return len(list(takewhile(lambda items: items.count(items[0]) == len(items), zip(*lists, strict=False))))


def _shared_messages(chats: list[list[Message]]) -> int:
    """Each keeps at least its last message as its answer."""
    return _shared([messages[:-1] for messages in chats])
