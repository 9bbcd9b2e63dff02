"""One record for every row, whatever its layout, its file's format, the objective or the command."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from safetune.data import rows
from safetune.data.images.pixels import MEDIA
from safetune.data.images.rows import RowImages, take_any_images, take_the_image
from safetune.data.rows import (
    BadRow,
    as_list,
    as_text,
    filled_text,
    is_blank,
    on_purpose,
    parse_json,
    plain_name,
)
from safetune.data.sample import Tokens
from safetune.data.schemas.labels import read_label, read_verdict
from safetune.data.schemas.layouts import ANSWER_ROLES, Layout, message_columns
from safetune.data.schemas.messages import (
    LOSS_FLAGS,
    REASONING_KEYS,
    Message,
    holds_messages,
    read_history,
    read_messages,
)
from safetune.data.schemas.prompts import (
    context_of,
    fill_first_slot,
    is_within,
    optional_text,
    placeholders,
    read_prompt,
    with_context,
)
from safetune.data.schemas.token_rows import read_tokens
from safetune.recipe.data import DataSection
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

MAX_MESSAGES = 10_000


@dataclass(slots=True)
class RowRecord:
    """What a row says."""

    prompt: list[Message] = field(
        default_factory=list
    )  # with the system prompt, the history and the context
    answers: list[list[Message]] = field(
        default_factory=list
    )  # none, one, or the chosen and the rejected
    tools: list | None = None
    label: str | None = None
    media: RowImages | None = None  # their places are marked in the messages
    tokens: Tokens | None = None  # of a row that was tokenized beforehand
    learns_history: bool = (
        False  # whether supervised training also learns the answers within the prompt
    )
    plain: bool = False  # text that goes through no chat template
    one_text: bool = False  # the row has each answer and the prompt as one text
    from_messages: bool = False  # else its prompt was given as text
    parsed: bool = False  # its special tokens are meant as such

    @property
    def has_reasoning(self) -> bool:
        messages = [
            message
            for answer in self.answers
            for message in answer
            if message["role"] == "assistant"
        ]
        return any(
            "</think>" in message["content"] or message.keys() & set(REASONING_KEYS)
            for message in messages
        )

    @property
    def conversations(self) -> list[list[Message]]:
        return [self.prompt + answer for answer in self.answers] or [self.prompt]


def said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


@dataclass(frozen=True)
class RecordReader:
    data: DataSection
    objective: str
    ignore: Collection[str]  # plain names of the keys and parts of messages to drop
    sees_media: bool = False
    asking: bool = False  # the row need have no answer and no label
    labels: Sequence[str] = ()  # those that the recipe lists

    def read(self, values: Json, layout: Layout, path: str) -> RowRecord:
        """`path` is the row's table."""
        columns = layout.columns
        if layout.kind == "tokens":
            return RowRecord(
                tokens=read_tokens(values, columns, masked=layout.rules is not Rules.FORMAT_1)
            )
        if layout.is_document:
            text = as_text(rows.field(values, columns["text"]), columns["text"])
            if self.asking:
                return RowRecord([said("user", text)], plain=True)
            return RowRecord(answers=[[said("assistant", text)]], plain=True)
        if not layout.has_a_prompt:
            caption = filled_text(rows.field(values, columns["completion"]), columns["completion"])
            prompt = [said("user", "")] if self.asking else []
            image = take_the_image(values, layout, self.data, path)
            return RowRecord(prompt, [[said("assistant", caption)]], media=image, plain=True)

        values = with_messages_decoded(values, layout)
        media = None
        if self.sees_media:
            values, media = take_any_images(
                values, layout, self.ignore, self.data, path, self.asking
            )
        if layout.kind == "text" and "chosen" in columns:
            record = self._pair_of_texts(values, layout)
        else:
            record = self._conversation(values, layout, has_media=media is not None)
        record.media = media
        record.plain = layout.kind == "text"
        if self.asking:
            return record
        if "label" in columns and self.objective == "kto":
            record.label = read_verdict(rows.field(values, columns["label"]), columns["label"])
        elif "label" in columns:
            record.label = read_label(
                rows.field(values, columns["label"]), columns["label"], self.labels, layout.rules
            )
        return record

    def _conversation(self, values: Json, layout: Layout, has_media: bool) -> RowRecord:
        conversations, prompt_size = self._with_their_prompt(values, layout, has_media)
        columns = layout.columns
        if "chosen" in columns and not prompt_size and self.objective != "reward":
            raise BadRow(
                f"field {columns['chosen']}: no prompt comes before it that its answers share. Add one"
            )
        history = read_history(
            self._value(values, layout, "history"), columns.get("history", ""), self.ignore
        )
        system = optional_text(values, columns.get("system"))
        if len(conversations[0]) + len(history) > MAX_MESSAGES:
            raise BadRow(
                f"has over {MAX_MESSAGES:,} messages, the limit for one row. Split the conversation"
            )

        if prompt_size:
            prompt = _with_earlier_turns(
                conversations[0][:prompt_size], system, history, layout.rules
            )
            answers = [messages[prompt_size:] for messages in conversations]
        else:
            prompt = []
            answers = [
                _with_earlier_turns(messages, system, history, layout.rules)
                for messages in conversations
            ]
        is_listed = isinstance(self._value(values, layout, "prompt"), list | dict)
        answers = [answer for answer in answers if answer]
        from_messages = "messages" in columns or bool(message_columns(values, layout))
        tools = self._tools(values, layout)
        return RowRecord(
            prompt, answers, tools, learns_history=not is_listed, from_messages=from_messages
        )

    def _with_their_prompt(
        self, values: Json, layout: Layout, has_media: bool
    ) -> tuple[list[list[Message]], int]:
        """The conversation through each of the row's answers, and how many of its messages are the prompt."""
        answers = []
        for role in ANSWER_ROLES:
            value = self._value(values, layout, role)
            if role == "completion" and "messages" in layout.columns:
                answers += self._answers_beside_a_chat(values, layout)
            elif role in layout.columns and not (self.asking and is_blank(value)):
                answers.append(self._messages(value, layout.columns[role], "assistant"))

        no_prompt = (
            [said("user", "")] if has_media and self.asking else []
        )  # the media are all that is asked
        if not answers:
            messages = self._prompt(values, layout) or no_prompt
            ends_with_an_answer = len(messages) > 1 and messages[-1]["role"] == "assistant"
            return [messages], len(messages) - ends_with_an_answer
        as_in_version_1 = (
            layout.rules < Rules.CURRENT and self.objective == "sft" and not self.asking
        )
        if as_in_version_1 or all(answer[0]["role"] == "assistant" for answer in answers):
            prompt = self._prompt(values, layout) or no_prompt
            if layout.rules is Rules.CURRENT:
                prompt = _without_its_answer(prompt, answers)
            conversations = [prompt + answer for answer in answers]
            prompt_size = len(prompt)
        else:
            conversations, prompt_size = self._answers_with_prompts(values, layout, answers)
        if len(conversations) > 1:  # each keeps at least its last message as its answer
            prompt_size = shared_length([messages[:-1] for messages in conversations])
        return conversations, prompt_size

    def _answers_beside_a_chat(self, values: Json, layout: Layout) -> list[list[Message]]:
        """The row's completion, unless it has none, or it only repeats an answer of a finished chat."""
        value = self._value(values, layout, "completion")
        if is_blank(value):
            return []
        name = layout.columns["completion"]
        try:
            answer = self._messages(value, name, "assistant")
        except BadRow as problem:
            raise BadRow(f"{problem}. {on_purpose(name)}") from None
        chat = self._prompt(values, layout)
        is_finished = chat[-1]["role"] == "assistant"
        if not is_finished and answer[0]["role"] == "assistant":
            return [answer]
        own_answers = [message for message in chat if message["role"] == "assistant"]
        without_reasoning = answer[-1]["content"].rpartition("</think>")[2]
        if is_finished and is_within(without_reasoning, _text_of(own_answers)):
            return []
        raise BadRow(
            f"field {name}: is neither the chat's next answer nor one that it has. {on_purpose(name)}"
        )

    def _answers_with_prompts(
        self, values: Json, layout: Layout, answers: list[list[Message]]
    ) -> tuple[list[list[Message]], int]:
        """For a row in which an answer is a whole conversation. A prompt beside it is often only its text."""
        given = self._value(values, layout, "prompt")
        prompt = self._prompt(values, layout) if isinstance(given, list | dict) else []
        whole = next(answer for answer in answers if answer[0]["role"] != "assistant")
        if layout.rules < Rules.CURRENT:
            prompt = [] if answers[0][: len(prompt)] == prompt else prompt
            return [prompt + answer for answer in answers], len(prompt) or len(whole) - 1

        if isinstance(given, str) and not is_within(given, _text_of(whole)):
            name = layout.columns["prompt"]
            raise BadRow(
                f"field {name}: is not in the conversation that the answer holds. {on_purpose(name)}"
            )
        conversations = []
        for answer in answers:
            if answer[0]["role"] == "assistant":
                answer = (prompt or whole[:-1]) + answer
            elif answer[: len(prompt)] != prompt:
                answer = prompt + answer
            conversations.append(answer)
        if not prompt:
            conversations = self._each_with_context(conversations, values, layout)
        return conversations, len(prompt) or len(conversations[0]) - 1

    def _each_with_context(
        self, conversations: list[list[Message]], values: Json, layout: Layout
    ) -> list[list[Message]]:
        """It joins the prompt that they share, so that the sides of a pair still share it."""
        size = shared_length([messages[:-1] for messages in conversations])
        shared = conversations[0][:size]
        if not any(message["role"] == "user" for message in shared):
            return [self._with_context(messages, values, layout) for messages in conversations]
        prompt = self._with_context(shared, values, layout)
        return [prompt + messages[size:] for messages in conversations]

    def _prompt(self, values: Json, layout: Layout) -> list[Message]:
        columns, template = layout.columns, self.data.prompt_template
        if "messages" in columns:
            value = rows.field(values, columns["messages"])
            if isinstance(value, dict) and "messages" in value:
                value = value["messages"]
            return self._with_context(
                read_messages(value, columns["messages"], self.ignore), values, layout
            )
        column = columns.get("prompt") or columns.get("text", "")
        value = rows.field(values, column)
        if isinstance(value, list | dict):
            return self._with_context(self._messages(value, column, "user"), values, layout)
        if not (column or template):
            return []
        if "text" in columns:
            columns = columns | {"prompt": column}
            template = None
        others = [slot for slot in placeholders(template or "") if slot != "prompt"]
        if (
            self.asking
            and column
            and others
            and all(rows.field(values, slot) is None for slot in others)
        ):
            return [
                said("user", fill_first_slot(template, filled_text(value, column)))
            ]  # as `--prompt` fills it
        return [
            said("user", read_prompt(values, columns, template, once=layout.rules is Rules.CURRENT))
        ]

    def _with_context(self, messages: list[Message], values: Json, layout: Layout) -> list[Message]:
        """It joins the last question, unless the prompt has it already. What answers that question is no prompt."""
        context = context_of(values, layout.columns) if layout.rules is Rules.CURRENT else {}
        questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
        last = max(questions, default=0)
        given = messages[:last] + [
            message for message in messages[last:] if message["role"] != "assistant"
        ]
        missing = {
            role: text for role, text in context.items() if not is_within(text, _text_of(given))
        }
        if not missing:
            return messages
        if not questions:
            name = layout.columns[min(missing)]
            raise BadRow(
                f"field {name}: the conversation has no question for it to join. {on_purpose(name)}"
            )
        joined = messages[last] | {"content": with_context(messages[last]["content"], missing)}
        return [*messages[:last], joined, *messages[last + 1 :]]

    def _messages(self, value: object, column: str, speaker: str) -> list[Message]:
        if isinstance(value, dict):
            value = value.get("messages", [value])
        if isinstance(value, list):
            return read_messages(value, column, self.ignore)
        return [said(speaker, filled_text(value, column))]

    def _tools(self, values: Json, layout: Layout) -> list | None:
        tools = self._value(values, layout, "tools")
        request = self._value(values, layout, "prompt") or self._value(values, layout, "messages")
        if is_blank(tools) and isinstance(request, dict) and layout.rules is Rules.CURRENT:
            tools = (
                None if "tools" in self.ignore else request.get("tools")
            )  # where OpenAI's pairs keep them
        if is_blank(tools):
            return None
        return as_list(tools, layout.columns.get("tools", "tools")) or None

    def _pair_of_texts(self, values: Json, layout: Layout) -> RowRecord:
        """The prompt is the beginning that they share."""
        texts = []
        for column in layout.columns["chosen"], layout.columns["rejected"]:
            if isinstance(rows.field(values, column), list | dict):
                raise BadRow(
                    f"field {column}: holds messages, and the first rows hold text. Write all rows alike"
                )
            texts.append(filled_text(rows.field(values, column), column))
        shared = texts[0][: shared_length(texts)].removesuffix(" ")
        if not shared.strip():
            self._refuse_no_prompt(values, layout)
        for role, text in context_of(values, layout.columns).items():
            if not is_within(text, shared):
                name = layout.columns[role]
                raise BadRow(
                    f"field {name}: is not in the answers. Name it in data.columns.prompt. {on_purpose(name)}"
                )
        history = read_history(
            self._value(values, layout, "history"), layout.columns.get("history", ""), self.ignore
        )
        system = optional_text(values, layout.columns.get("system"))
        if is_within(system, shared):
            system = ""
        prompt = _with_earlier_turns([said("user", shared)], system, history, layout.rules)
        answers = [[said("assistant", text[len(shared) :])] for text in texts]
        return RowRecord(prompt, answers, self._tools(values, layout), one_text=True)

    def _refuse_no_prompt(self, values: Json, layout: Layout) -> None:
        """A reward model may score bare texts."""
        is_current = layout.rules is Rules.CURRENT
        others = (
            set(map(plain_name, values))
            - set(map(plain_name, layout.columns.values()))
            - set(self.ignore)
        )
        if others and not self.asking and (is_current or self.objective != "reward"):
            cure = f"Name it in data.columns.prompt, or add {min(others)[:40]} to data.ignore"
            raise BadRow(
                f"its answers begin with no shared prompt, so that may be in another column. {cure}"
            )
        if is_current and self.objective != "reward":
            raise BadRow(
                "its answers begin with no shared prompt. Add a column prompt, or begin both with it"
            )

    @staticmethod
    def _value(values: Json, layout: Layout, role: str) -> object:
        return rows.field(values, layout.columns[role]) if role in layout.columns else None


def ignored_keys(data: DataSection, rules: Rules, default_template: bool) -> set[str]:
    """The plain names of the keys and parts of messages that are dropped."""
    from_recipe = set(map(plain_name, data.ignore))
    if rules >= Rules.VERSION_1:
        return from_recipe
    unknown_then = {*MEDIA, "train detail"}
    if rules is Rules.SAME_ROWS:
        return from_recipe | unknown_then
    # Format 1 knew one flag, and had no reasoning in its default template.
    return (
        unknown_then
        | set(map(plain_name, LOSS_FLAGS[1:]))
        | ({"reasoning content"} if default_template else set())
    )


def with_messages_decoded(values: Json, layout: Layout) -> Json:
    """The row with lists in place of their JSON."""
    names = message_columns(values, layout)
    for role in "messages", "history":
        if role in layout.columns and holds_messages(
            rows.field(values, layout.columns[role]), Rules.VERSION_1
        ):
            names.append(layout.columns[role])
    decoded = {}
    for name in names:
        value = rows.field(values, name)
        if not isinstance(value, str):
            continue
        try:
            decoded[plain_name(name)] = parse_json(value)
        except ValueError as error:
            raise BadRow(
                f"field {name}: holds messages that are not JSON ({error}). Write them as JSON"
            ) from None
    if not decoded:
        return values
    return {name: decoded.get(plain_name(name), value) for name, value in values.items()}


def shared_length(lists: Sequence[Sequence]) -> int:
    """How many items they all begin with."""
    for at, items in enumerate(zip(*lists, strict=False)):
        if items.count(items[0]) < len(items):
            return at
    return min(map(len, lists))


def _text_of(messages: list[Message]) -> str:
    return "\n".join(message["content"] for message in messages)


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


def _with_earlier_turns(
    messages: list[Message], system: str, history: list[Message], rules: Rules
) -> list[Message]:
    if not (system or history):
        return messages
    own = messages[:1] if messages and messages[0]["role"] == "system" else []
    rest = messages[len(own) :]
    if history and rest[: len(history)] != history:
        rest = history + rest
    if not own and rest and rest[0]["role"] == "system":  # the history's
        own = [rest.pop(0)]
    if system and not own:
        own = [said("system", system)]
    elif system and rules is Rules.CURRENT and not is_within(system, own[0]["content"]):
        own = [own[0] | {"content": f"{system}\n\n{own[0]['content']}"}]
    return own + rest
