"""Puts a row's prompt, answers, system prompt, history, context and tools together as messages."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from safetune.data.rows import (
    BadRow,
    as_list,
    field,
    filled_text,
    how_to_ignore,
    is_blank,
    plain_name,
)
from safetune.data.schemas.known_layouts import ANSWER_ROLES, REFERENCE
from safetune.data.schemas.layouts import Layout, message_columns
from safetune.data.schemas.messages import Message, read_history, read_messages, refuse_empty_chat
from safetune.data.schemas.prompts import (
    context_of,
    fill_first_slot,
    is_within,
    optional_text,
    placeholders,
    read_prompt,
    with_context,
)
from safetune.data.schemas.record import RowRecord, shared_length, text_message
from safetune.recipe.objective import RowKind
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

MAX_MESSAGES = 10_000


@dataclass(slots=True)
class _Conversations:
    """A whole conversation for each of a row's answers. Their first messages are the prompt."""

    messages: list[list[Message]]
    prompt_length: int


@dataclass(slots=True)
class ConversationReader:
    """Reads one row that has a prompt, under any objective. See `RecordReader` for the options."""

    values: Json
    layout: Layout
    row_kind: RowKind
    prompt_template: str | None
    ignore: Collection[str]
    for_inference: bool
    has_media: bool

    def read(self) -> RowRecord:
        """Return the record with its prompt, answers and tools, or raise BadRow."""
        if self.layout.kind == "text" and "chosen" in self.layout.columns:
            return self._read_pair_of_texts()
        return self._read_messages()

    def _value(self, role: str) -> Any:
        return self.layout.value(self.values, role)

    def _read_messages(self) -> RowRecord:
        """Return the record, with the system prompt and the history before the row's own turns."""
        columns = self.layout.columns
        conversations = self._conversations()
        prompt_length = conversations.prompt_length
        if "chosen" in columns and prompt_length == 0 and self.row_kind is not RowKind.SCORED_PAIRS:
            raise BadRow(
                f"field {columns['chosen']}: no prompt comes before it that its answers share. "
                "Add one"
            )
        history = self._history()
        system = self._system()
        first = conversations.messages[0]
        if len(first) + len(history) > MAX_MESSAGES:
            raise BadRow(
                f"has over {MAX_MESSAGES:,} messages, the limit for one row. Split the conversation"
            )

        if prompt_length:
            prompt = self._with_earlier_turns(first[:prompt_length], system, history)
            answers = [messages[prompt_length:] for messages in conversations.messages]
        else:
            prompt = []
            answers = [
                self._with_earlier_turns(messages, system, history)
                for messages in conversations.messages
            ]
        return RowRecord(
            prompt=prompt,
            answers=[answer for answer in answers if answer],
            # Messages in the column `prompt` are all prompt, even the assistant's.
            learns_history=not isinstance(self._value("prompt"), list | dict),
            from_messages=bool(self.layout.chat_role or message_columns(self.values, self.layout)),
            tools=self._tools(),
        )

    def _conversations(self) -> _Conversations:
        """Join the prompt to each answer. With no answer column, a chat's last answer is taken."""
        answers = self._answers()
        if not answers:
            messages = self._prompt()
            ends_with_an_answer = len(messages) > 1 and messages[-1]["role"] == "assistant"
            if ends_with_an_answer:
                return _Conversations([messages], len(messages) - 1)
            return _Conversations([messages], len(messages))

        are_bare_answers = all(answer[0]["role"] == "assistant" for answer in answers)
        # Version 1 put any supervised completion after the prompt, even a whole conversation.
        is_old_sft = (
            self.layout.rules < Rules.CURRENT
            and self.row_kind is RowKind.SUPERVISED
            and not self.for_inference
        )
        if are_bare_answers or is_old_sft:
            prompt = self._prompt()
            if self.layout.rules is Rules.CURRENT:
                prompt = _without_its_answer(prompt, answers)
            conversations = _Conversations([prompt + answer for answer in answers], len(prompt))
        else:
            conversations = self._conversations_in_answers(answers)
        if len(answers) > 1:
            conversations.prompt_length = _shared_prompt_length(conversations.messages)
        return conversations

    def _answers(self) -> list[list[Message]]:
        """Return the messages of each answer column. A chat's own answers are not among them."""
        if self.row_kind is RowKind.PROMPTS and not self.for_inference:
            return []  # only rewards read them, so they may hold anything
        answers = []
        for role in (*ANSWER_ROLES, REFERENCE):
            if role not in self.layout.columns:
                continue
            value = self._value(role)
            if role in ("completion", REFERENCE) and self.layout.chat_role:
                answers += self._answer_beside_a_chat(value, self.layout.columns[role])
            elif not (self.for_inference and is_blank(value)):
                answers.append(self._as_messages(value, self.layout.columns[role], "assistant"))
        return answers

    def _answer_beside_a_chat(self, value: object, column: str) -> list[list[Message]]:
        """Return the completion, or nothing if it only repeats an answer of a finished chat."""
        if is_blank(value):
            return []
        try:
            answer = self._as_messages(value, column, "assistant")
        except BadRow as problem:
            raise BadRow(f"{problem}. {how_to_ignore(column)}") from None
        chat = self._given_prompt()
        is_finished = chat[-1]["role"] == "assistant"
        if not is_finished and answer[0]["role"] == "assistant":
            return [answer]
        chat_answers = [message for message in chat if message["role"] == "assistant"]
        without_reasoning = answer[-1]["content"].rpartition("</think>")[2]
        if is_finished and is_within(without_reasoning, _text_of(chat_answers)):
            return []
        raise BadRow(
            f"field {column}: is neither the chat's next answer nor one that it has. "
            f"{how_to_ignore(column)}"
        )

    def _conversations_in_answers(self, answers: list[list[Message]]) -> _Conversations:
        """Read a row whose answer is a whole conversation. A prompt beside it often repeats it."""
        given = self._value("prompt")
        prompt = self._given_prompt() if isinstance(given, list | dict) else []
        whole = next(answer for answer in answers if answer[0]["role"] != "assistant")
        if self.layout.rules < Rules.CURRENT:
            if _begins_with(answers[0], prompt):
                prompt = []
            conversations = [prompt + answer for answer in answers]
            return _Conversations(conversations, len(prompt) or len(whole) - 1)

        if isinstance(given, str) and not is_within(given, _text_of(whole)):
            column = self.layout.columns["prompt"]
            raise BadRow(
                f"field {column}: is not in the conversation that the answer holds. "
                f"{how_to_ignore(column)}"
            )
        conversations = []
        for answer in answers:
            if answer[0]["role"] == "assistant":
                conversations.append((prompt or whole[:-1]) + answer)
            elif _begins_with(answer, prompt):
                conversations.append(answer)
            else:
                conversations.append(prompt + answer)
        if prompt:
            return _Conversations(conversations, len(prompt))
        conversations = self._each_with_context(conversations)
        return _Conversations(conversations, len(conversations[0]) - 1)

    def _prompt(self) -> list[Message]:
        prompt = self._given_prompt()
        if not prompt and self.has_media and self.for_inference:
            return [text_message("user", "")]  # The images are all that is asked.
        return prompt

    def _given_prompt(self) -> list[Message]:
        """Return the row's chat or prompt as messages, with its context. It may have none."""
        columns = self.layout.columns
        role = self.layout.chat_role
        if role:
            chat = self._read_chat(role, self._value(role), columns[role])
            refuse_empty_chat(chat, columns[role])
            return self._with_context(chat)

        column = columns.get("prompt") or columns.get("text", "")
        value = field(self.values, column)
        if isinstance(value, list | dict):
            return self._with_context(self._as_messages(value, column, "user"))
        if not column and not self.prompt_template:
            return []
        return [text_message("user", self._prompt_text(column, value))]

    def _read_chat(self, role: str, value: object, column: str) -> list[Message]:
        """Turn the value of a chat role into messages. Each such role has a branch here."""
        if role == "messages":
            if isinstance(value, dict) and "messages" in value:
                value = value["messages"]
            return read_messages(value, column, self.ignore)
        raise NotImplementedError(f"_read_chat has no branch for the role {role}.")

    def _prompt_text(self, column: str, value: object) -> str:
        columns = self.layout.columns
        template = self.prompt_template
        if "text" in columns:
            columns = columns | {"prompt": column}
            template = None
        other_slots = [slot for slot in placeholders(template or "") if slot != "prompt"]
        fills_no_other_slot = all(field(self.values, slot) is None for slot in other_slots)
        if self.for_inference and column and other_slots and fills_no_other_slot:
            return fill_first_slot(template, filled_text(value, column))  # as `--prompt` does
        return read_prompt(self.values, columns, template, self.layout.rules)

    def _as_messages(self, value: object, column: str, role: str) -> list[Message]:
        """Return a column's messages. Plain text becomes one message of `role`."""
        if isinstance(value, dict):
            value = value.get("messages", [value])
        if isinstance(value, list):
            return read_messages(value, column, self.ignore)
        return [text_message(role, filled_text(value, column))]

    def _with_context(self, messages: list[Message]) -> list[Message]:
        """Add the row's context to the last question, unless the prompt has it already."""
        if self.layout.rules < Rules.CURRENT:
            return messages
        context = context_of(self.values, self.layout.columns)
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        last = max(questions, default=0)
        # An answer to the last question may quote the context, but is no part of the prompt.
        later = [message for message in messages[last:] if message["role"] != "assistant"]
        prompt = messages[:last] + later
        missing = {
            role: text for role, text in context.items() if not is_within(text, _text_of(prompt))
        }
        if not missing:
            return messages
        if not questions:
            column = self.layout.columns[min(missing)]
            raise BadRow(
                f"field {column}: the conversation has no question for it to join. "
                f"{how_to_ignore(column)}"
            )
        question = messages[last] | {"content": with_context(messages[last]["content"], missing)}
        return [*messages[:last], question, *messages[last + 1 :]]

    def _each_with_context(self, conversations: list[list[Message]]) -> list[list[Message]]:
        """Add the context to the shared prompt, so that the sides of a pair still share it."""
        length = _shared_prompt_length(conversations)
        shared = conversations[0][:length]
        if not any(message["role"] == "user" for message in shared):
            return [self._with_context(messages) for messages in conversations]
        prompt = self._with_context(shared)
        return [prompt + messages[length:] for messages in conversations]

    def _system(self) -> str:
        return optional_text(self.values, self.layout.columns.get("system"))

    def _history(self) -> list[Message]:
        column = self.layout.columns.get("history", "")
        return read_history(self._value("history"), column, self.ignore)

    def _with_earlier_turns(
        self, messages: list[Message], system: str, history: list[Message]
    ) -> list[Message]:
        """Return the system prompt, the history and the messages, with nothing twice."""
        if not system and not history:
            return messages
        system_message, turns = _split_off_system(messages)
        if not _begins_with(turns, history):
            turns = history + turns
        if system_message is None:
            system_message, turns = _split_off_system(turns)  # The history may have one.
        if system_message is None:
            return [text_message("system", system), *turns] if system else turns
        own_text = system_message["content"]
        if self.layout.rules is Rules.CURRENT and not is_within(system, own_text):
            system_message = system_message | {"content": f"{system}\n\n{own_text}"}
        return [system_message, *turns]

    def _tools(self) -> list | None:
        tools = self._value("tools")
        if is_blank(tools) and self.layout.rules is Rules.CURRENT and "tools" not in self.ignore:
            # OpenAI's pairs keep them in the request, beside its messages.
            request = self._value("prompt") or self._value("messages")
            if isinstance(request, dict):
                tools = request.get("tools")
        if is_blank(tools):
            return None
        return as_list(tools, self.layout.columns.get("tools", "tools")) or None

    def _read_pair_of_texts(self) -> RowRecord:
        """Read a pair of texts that each begin with the prompt."""
        texts = [self._text_of_side("chosen"), self._text_of_side("rejected")]
        shared = texts[0][: shared_length(texts)].removesuffix(" ")
        if not shared.strip():
            self._refuse_pair_without_prompt()
        for role, text in context_of(self.values, self.layout.columns).items():
            if not is_within(text, shared):
                column = self.layout.columns[role]
                raise BadRow(
                    f"field {column}: is not in the answers. Name it in data.columns.prompt. "
                    f"{how_to_ignore(column)}"
                )
        history = self._history()
        system = self._system()
        if is_within(system, shared):
            system = ""
        return RowRecord(
            prompt=self._with_earlier_turns([text_message("user", shared)], system, history),
            answers=[[text_message("assistant", text.removeprefix(shared))] for text in texts],
            tools=self._tools(),
            one_text=True,
        )

    def _text_of_side(self, role: str) -> str:
        column = self.layout.columns[role]
        value = self._value(role)
        if isinstance(value, list | dict):
            raise BadRow(
                f"field {column}: holds messages, and the first rows hold text. "
                "Write all rows alike"
            )
        return filled_text(value, column)

    def _refuse_pair_without_prompt(self) -> None:
        """Only a reward model may score bare texts, and not if a column may be their prompt."""
        is_current = self.layout.rules is Rules.CURRENT
        is_reward = self.row_kind is RowKind.SCORED_PAIRS
        used = {plain_name(column) for column in self.layout.columns.values()}
        unused = {plain_name(column) for column in self.values} - used - set(self.ignore)
        if unused and not self.for_inference and (is_current or not is_reward):
            raise BadRow(
                "its answers begin with no shared prompt, so that may be in another column. "
                f"Name it in data.columns.prompt, or add {min(unused)[:40]} to data.ignore"
            )
        if is_current and not is_reward:
            raise BadRow(
                "its answers begin with no shared prompt. "
                "Add a column prompt, or begin both with it"
            )


def _text_of(messages: list[Message]) -> str:
    return "\n".join(message["content"] for message in messages)


def _begins_with(messages: list[Message], prefix: list[Message]) -> bool:
    return messages[: len(prefix)] == prefix


def _split_off_system(messages: list[Message]) -> tuple[Message | None, list[Message]]:
    if messages and messages[0]["role"] == "system":
        return messages[0], messages[1:]
    return None, messages


def _shared_prompt_length(conversations: list[list[Message]]) -> int:
    """Each conversation keeps at least its last message as its answer."""
    return shared_length([messages[:-1] for messages in conversations])


def _without_its_answer(prompt: list[Message], answers: list[list[Message]]) -> list[Message]:
    """Some rows have the whole chosen conversation where the prompt belongs."""
    if not prompt or prompt[-1]["role"] != "assistant":
        return prompt
    for answer in answers:
        if _text_of(prompt[-len(answer) :]).strip() == _text_of(answer).strip():
            return prompt[: -len(answer)]
    raise BadRow(
        "its prompt ends with an answer of its own, which is none of the row's. Remove that message"
    )
