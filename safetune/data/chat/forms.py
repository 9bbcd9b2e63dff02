"""Templates disagree on the form of a message. A few trial conversations show which one a template reads."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from safetune.data.images.places import as_parts, has_places
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import REASONING_KEYS, Chat, Message

INLINE = "inline"
QUESTION, ANSWER = {"role": "user", "content": "Ping"}, {"role": "assistant", "content": "Pong"}
_FETCH = {"type": "function", "function": {"name": "fetch", "arguments": {"key": "Tick"}}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_FETCH]}
SYSTEM = {"role": "system", "content": "Rule"}
RESULT = {"role": "tool", "content": "Tock"}
_ARGUMENTS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": ["key"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "fetch", "description": "Listed", "parameters": _ARGUMENTS},
    }
]


def render(
    template: str, messages: list[Message], **variables: object
) -> tuple[str, list[tuple[int, int]]]:
    """The text, and on request the spans of its `{% generation %}` blocks. It runs in a sandbox."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        [text], spans = render_jinja_template([messages], chat_template=template, **variables)
    except Exception as error:  # a template is a program, and can raise anything
        line = f" at its line {error.lineno}" if hasattr(error, "lineno") else ""
        cause = str(error).rstrip(".")
        raise BadRow(
            f"the chat template fails{line}: {cause}. Correct the messages or data.template"
        ) from None
    return text, spans[0] if spans else []


@dataclass(frozen=True)
class Form:
    parts: bool = False  # content is a list of parts
    null_content: bool = False  # beside calls, where there is no text
    json_arguments: bool = False
    numbered_calls: bool = (
        False  # calls have ids of nine digits, and results their call's id and name
    )
    reasoning: tuple[
        str, ...
    ] = ()  # the keys that are read, or `INLINE` for `<think>` in the content
    reasoning_of_calls: tuple[str, ...] = ()

    def with_reasoning_moved(self, message: Message) -> Message:
        """To where the template reads it, if it is not there."""
        inline, keys = (
            "</think>" in message["content"],
            [key for key in REASONING_KEYS if key in message],
        )
        places = [*keys, INLINE] if inline else keys
        read = self.reasoning_of_calls if message.get("tool_calls") else self.reasoning
        if message["role"] != "assistant" or not (places and read) or set(places) & set(read):
            return message
        rest = {key: value for key, value in message.items() if key not in keys}
        if inline and not keys:
            reasoning, _, answer = message["content"].rpartition("</think>")
            return rest | {
                "content": answer.lstrip(),
                read[0]: reasoning.strip().removeprefix("<think>").strip(),
            }
        if read[0] == INLINE:
            return rest | {
                "content": f"<think>\n{message[keys[0]]}\n</think>\n\n{message['content']}"
            }
        return rest | {read[0]: message[keys[0]]}

    def shaped(self, messages: list[Message]) -> list[Message]:
        plain = not (self.parts or self.null_content or self.json_arguments or self.numbered_calls)
        if plain and not any(map(has_places, messages)):
            return messages
        shaped = [self._shaped(message) for message in messages]
        return _numbered(shaped) if self.numbered_calls else shaped

    def _shaped(self, message: Message) -> Message:
        calls, content = message.get("tool_calls"), message["content"]
        if calls and self.json_arguments:
            texts = (
                json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls
            )
            calls = [
                c | {"function": c["function"] | {"arguments": t}}
                for c, t in zip(calls, texts, strict=True)
            ]
        if calls and self.null_content and not content:
            content = None
        elif self.parts or has_places(message):
            content = as_parts(content)
        return message | {"content": content} | ({"tool_calls": calls} if calls else {})


def _numbered(messages: list[Message]) -> list[Message]:
    """A result answers the call with its id, or else the first that is still open."""
    numbers, numbered = itertools.count(1), []
    waiting: list[tuple[object, dict]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [
                (call.get("id"), call | {"id": _short_id(call.get("id"), next(numbers))})
                for call in calls
            ]
            message = message | {"tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            index = next(
                (at for at, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")), 0
            )
            call = waiting.pop(index)[1]
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        numbered.append(message)
    return numbered


def _short_id(given: object, number: int) -> str:
    return given if isinstance(given, str) and len(given) == 9 else f"{number:09}"


@lru_cache(maxsize=8)
def form_of(template: str) -> Form:
    def shows(form: Form, messages: list[Message], *words: str, tools: list | None = None) -> bool:
        try:
            text = render(template, form.shaped(messages), tools=tools, bos_token="", eos_token="")[
                0
            ]
        except BadRow:
            return False
        return all(word in text for word in words)

    def first(
        forms: list[Form], messages: list[Message], *words: str, tools: list | None = None
    ) -> Form:
        return next(
            (form for form in forms if shows(form, messages, *words, tools=tools)), forms[0]
        )

    form = first([Form(), Form(parts=True)], [QUESTION, ANSWER], "Ping", "Pong")
    choices = itertools.product([False, True], repeat=3)
    forms = [
        replace(form, numbered_calls=n, json_arguments=j, null_content=c) for n, j, c in choices
    ]
    form = first(forms, [QUESTION, CALL, RESULT, ANSWER], "Tick", "Tock", tools=TOOLS)
    thoughts = {key: {key: "Hmm"} for key in REASONING_KEYS}
    thoughts |= {INLINE: {"content": "<think>Hmm</think>Pong"}} if "</think>" in template else {}
    of_answers = tuple(
        key for key, more in thoughts.items() if shows(form, [QUESTION, ANSWER | more], "Hmm")
    )
    of_calls = tuple(
        key for key, more in thoughts.items() if shows(form, [QUESTION, CALL | more], "Hmm")
    )
    return replace(form, reasoning=of_answers, reasoning_of_calls=of_calls)


def fitted(template: str, chat: Chat) -> Chat:
    """The chat with its tools and its system prompt in a place that the template writes."""
    has_system = bool(chat.messages) and chat.messages[0]["role"] == "system"
    if not (has_system or chat.tools):
        return chat
    for move in _moves_needed(template, has_system, bool(chat.tools)):
        chat = move(chat)
    return chat


def _tools_into_system(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    listed = f"Tools:\n{json.dumps(chat.tools, ensure_ascii=False, default=str)}"
    first, *rest = chat.messages
    if first["role"] == "system":
        return Chat(
            [first | {"content": f"{first['content']}\n\n{listed}".lstrip()}, *rest],
            None,
            chat.supervised,
        )
    return Chat(
        [{"role": "system", "content": listed}, first, *rest],
        None,
        [at + 1 for at in chat.supervised],
        added=1,
    )


def _system_into_question(chat: Chat) -> Chat:
    if len(chat.messages) < 2 or chat.messages[0]["role"] != "system":
        return chat
    system, first, *rest = chat.messages
    if first["role"] != "user":
        return replace(chat, messages=[system | {"role": "user"}, first, *rest])
    joined = "\n\n".join(filter(None, [system["content"], first["content"]]))
    return Chat(
        [first | {"content": joined}, *rest],
        chat.tools,
        [at - 1 for at in chat.supervised],
        chat.added - 1,
    )


@lru_cache(maxsize=32)
def _moves_needed(
    template: str, has_system: bool, has_tools: bool
) -> tuple[Callable[[Chat], Chat], ...]:
    """The fewest after which a trial chat loses nothing, as a prompt and with its answer."""
    trial = Chat([SYSTEM, QUESTION] if has_system else [QUESTION], TOOLS if has_tools else None, [])
    words = ["Rule"] * has_system + ["Listed"] * has_tools
    for moves in (
        (),
        (_tools_into_system,),
        (_system_into_question,),
        (_tools_into_system, _system_into_question),
    ):
        chat = trial
        for move in moves:
            chat = move(chat)
        try:
            texts = [
                render(
                    template,
                    form_of(template).shaped(messages),
                    tools=chat.tools,
                    bos_token="",
                    eos_token="",
                )[0]
                for messages in (chat.messages, [*chat.messages, ANSWER])
            ]
        except BadRow:
            continue
        if all(word in text for word in words for text in texts):
            return moves
    return ()


def render_prompt(template: str, chat: Chat, special_tokens: Mapping[str, object]) -> str:
    """The conversation, and the beginning of the next answer."""
    form = form_of(template)
    messages = form.shaped([form.with_reasoning_moved(message) for message in chat.messages])
    return render(
        template, messages, tools=chat.tools, add_generation_prompt=True, **special_tokens
    )[0]
