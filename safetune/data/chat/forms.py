"""Rendering with a chat template, and the form in which that template reads a message.

Templates disagree on that form. A few trial conversations show which one a template reads.
"""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from safetune.data.images.places import as_parts, has_media
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import REASONING_KEYS, Message

Span = tuple[int, int]  # where some characters of a text start and end
INLINE = "inline"  # stands for reasoning between <think> tags in the content, in place of a key
CALL_ID_LENGTH = 9  # Mistral's templates refuse any other

# The messages of trial conversations. Each has a word of its own, to look for in the result.
SYSTEM = {"role": "system", "content": "Rule"}
QUESTION = {"role": "user", "content": "Ping"}
ANSWER = {"role": "assistant", "content": "Pong"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"type": "function", "function": {"name": "fetch", "arguments": {"key": "Tick"}}}
    ],
}
RESULT = {"role": "tool", "content": "Tock"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "fetch",
            "description": "Listed",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key"}},
                "required": ["key"],
            },
        },
    }
]


def render(template: str, messages: list[Message], **variables: object) -> tuple[str, list[Span]]:
    """Renders messages with a Jinja template, in transformers' sandbox.

    Returns the text and the spans of the template's `{% generation %}` blocks. The spans are
    empty unless `return_assistant_tokens_mask` is given. Raises `BadRow` if the template fails.
    """
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        [text], spans = render_jinja_template([messages], chat_template=template, **variables)
    except Exception as error:  # a template is a program, and can raise anything
        line = ""
        if hasattr(error, "lineno"):
            line = f" at its line {error.lineno}"
        cause = str(error).rstrip(".")
        raise BadRow(
            f"the chat template fails{line}: {cause}. Correct the messages or data.template"
        ) from None
    if not spans:
        return text, []
    return text, spans[0]


def render_text(template: str, messages: list[Message], **variables: object) -> str:
    """Like `render`, but returns only the text."""
    text, _ = render(template, messages, **variables)
    return text


def render_trial(template: str, messages: list[Message], **variables: object) -> str:
    """Renders a trial conversation. Returns an empty text if the template refuses it."""
    try:
        return render_text(template, messages, **{"bos_token": "", "eos_token": ""} | variables)
    except BadRow:
        return ""


def has_generation_markers(template: str) -> bool:
    """Returns whether the template marks the assistant's text with `{% generation %}`."""
    return bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template))


@dataclass(frozen=True)
class MessageForm:
    """What a template expects of a message, where that differs from the form that rows have."""

    # The content is a list of parts, and not a string.
    content_as_parts: bool = False
    # Beside tool calls, content with no text is None.
    null_content: bool = False
    # A call's arguments are a string of JSON, and not a mapping.
    json_arguments: bool = False
    # A call has an id of nine characters, and a result has its call's id and name.
    numbered_calls: bool = False
    # The keys from which it reads reasoning, or `INLINE`: in an answer, and beside a call.
    reasoning_places: tuple[str, ...] = ()
    reasoning_places_of_calls: tuple[str, ...] = ()

    def with_reasoning_moved(self, message: Message) -> Message:
        """Returns the message with its reasoning in a place that the template reads."""
        if message["role"] != "assistant":
            return message
        keys = [key for key in REASONING_KEYS if key in message]
        given_places = set(keys)
        if "</think>" in message["content"]:
            given_places.add(INLINE)
        read_places = self.reasoning_places
        if message.get("tool_calls"):
            read_places = self.reasoning_places_of_calls
        if not given_places or not read_places or given_places & set(read_places):
            return message

        destination = read_places[0]
        moved = {key: value for key, value in message.items() if key not in keys}
        if not keys:
            reasoning, _, answer = message["content"].rpartition("</think>")
            moved["content"] = answer.lstrip()
            moved[destination] = reasoning.strip().removeprefix("<think>").strip()
        elif destination == INLINE:
            moved["content"] = f"<think>\n{message[keys[0]]}\n</think>\n\n{message['content']}"
        else:
            moved[destination] = message[keys[0]]
        return moved

    def shaped(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with their content and tool calls in this form."""
        changes_calls = self.null_content or self.json_arguments or self.numbered_calls
        if not (self.content_as_parts or changes_calls or any(map(has_media, messages))):
            return messages
        shaped = [self._shaped_message(message) for message in messages]
        if self.numbered_calls:
            return _with_numbered_calls(shaped)
        return shaped

    def _shaped_message(self, message: Message) -> Message:
        shaped = dict(message)
        calls = message.get("tool_calls")
        if calls and self.json_arguments:
            shaped["tool_calls"] = [_with_json_arguments(call) for call in calls]
        if calls and self.null_content and not message["content"]:
            shaped["content"] = None
        elif self.content_as_parts or has_media(message):
            shaped["content"] = as_parts(message["content"])
        return shaped


def _with_json_arguments(call: dict) -> dict:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_numbered_calls(messages: list[Message]) -> list[Message]:
    """A result answers the call that has its id, or else the first call that is still open."""
    numbers = itertools.count(1)
    open_calls: list[dict] = []
    given_ids: list[object] = []  # the ids that the row gave to the open calls
    numbered = []
    for message in messages:
        if message.get("tool_calls"):
            given_ids = [call.get("id") for call in message["tool_calls"]]
            open_calls = [_with_short_id(call, next(numbers)) for call in message["tool_calls"]]
            message = message | {"tool_calls": list(open_calls)}
        elif message["role"] == "tool" and open_calls:
            index = 0
            if message.get("tool_call_id") in given_ids:
                index = given_ids.index(message.get("tool_call_id"))
            del given_ids[index]
            call = open_calls.pop(index)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        numbered.append(message)
    return numbered


def _with_short_id(call: dict, number: int) -> dict:
    given_id = call.get("id")
    if isinstance(given_id, str) and len(given_id) == CALL_ID_LENGTH:
        return call
    return call | {"id": str(number).zfill(CALL_ID_LENGTH)}


@lru_cache(maxsize=8)
def form_of(template: str) -> MessageForm:
    """Returns the plainest form in which the template loses no part of a trial conversation."""
    content_forms = [MessageForm(), MessageForm(content_as_parts=True)]
    form = _first_that_shows(template, content_forms, [QUESTION, ANSWER], ["Ping", "Pong"])

    call_forms = [
        replace(form, numbered_calls=numbered, json_arguments=as_json, null_content=null)
        for numbered, as_json, null in itertools.product([False, True], repeat=3)
    ]
    exchange = [QUESTION, CALL, RESULT, ANSWER]
    form = _first_that_shows(template, call_forms, exchange, ["Tick", "Tock"], tools=TOOLS)

    return replace(
        form,
        reasoning_places=_reasoning_places(template, form, ANSWER),
        reasoning_places_of_calls=_reasoning_places(template, form, CALL),
    )


def _first_that_shows(
    template: str,
    forms: list[MessageForm],
    messages: list[Message],
    words: Sequence[str],
    tools: list | None = None,
) -> MessageForm:
    """Returns the first form in which the template writes all the words, or else the first."""
    for form in forms:
        text = render_trial(template, form.shaped(messages), tools=tools)
        if all(word in text for word in words):
            return form
    return forms[0]


def _reasoning_places(template: str, form: MessageForm, turn: Message) -> tuple[str, ...]:
    """Returns the places in an assistant's turn from which the template writes reasoning."""
    trials = {key: turn | {key: "Hmm"} for key in REASONING_KEYS}
    if "</think>" in template:
        trials[INLINE] = turn | {"content": "<think>Hmm</think>Pong"}
    return tuple(
        place
        for place, message in trials.items()
        if "Hmm" in render_trial(template, form.shaped([QUESTION, message]), tools=None)
    )
