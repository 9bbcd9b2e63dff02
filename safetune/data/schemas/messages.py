"""Brings OpenAI, Anthropic and ShareGPT conversations to the form that chat templates read.

A message in that form has a `role` of system, user, assistant or tool, and text as its `content`.
It may also have `tool_calls`, reasoning and loss flags. In the functions here, `name` is the field
that an error names, and `ignore` has the plain names of the keys and kinds of part to drop.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from safetune.data.images.media_names import MEDIA
from safetune.data.rows import (
    BadRow,
    as_list,
    as_text,
    filled_text,
    how_to_ignore,
    is_blank,
    parse_json,
    plain_name,
)
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

Message = Json

# A Unicode noncharacter, which stands in a message's text where it has an image.
IMAGE_PLACE = "\ufdd4"
# The speakers whose content is a tool call.
CALL_SPEAKERS = ("function_call", "tool_call")
# The role of each speaker that a data set may name.
ROLES: dict[str, str] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", *CALL_SPEAKERS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The keys that switch a turn's loss off: OpenAI's, ms-swift's two, LLaMA-Factory's, Axolotl's two.
LOSS_FLAGS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training")
# The types of a message's parts.
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("reasoning", "thinking", "think", "reasoning_text")
CALL_PARTS = ("tool_call", "tool_use", "function_call")
# In `data.ignore`, this stands for the text that an assistant writes beside a tool call.
CALL_TEXT = "call_text"

_ROLE_IN_JSON = re.compile(
    rf"""\s*\[?\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.S
)
_CONTENT_IN_JSON = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")


@dataclass(frozen=True)
class Chat:
    """A conversation that is ready for a chat template."""

    messages: list[Message]
    tools: list | None
    # The indices of the assistant's messages that are learnt.
    supervised: list[int]
    # How many more messages it has at its beginning than its row has, so that errors count right.
    added: int = 0


def as_chat(messages: list[Message], tools: list | None, first_answer: int, rules: Rules) -> Chat:
    """Return a chat of copies of the messages, without their loss flags.

    The assistant's messages from the index `first_answer` on are supervised, unless a flag says no.
    """
    copies = [dict(message) for message in messages]
    supervised = []
    for index, message in enumerate(copies):
        if message["role"] != "assistant":
            continue
        if rules is Rules.FORMAT_1:
            carries_loss = message.pop("weight", 1) != 0
        else:
            strict = rules >= Rules.VERSION_1
            carries_loss = _pop_loss_flags(message, f"message {index + 1}", strict=strict)
        if carries_loss and index >= first_answer:
            supervised.append(index)
    return Chat(copies, tools, supervised)


def _pop_loss_flags(message: Message, name: str, strict: bool = True) -> bool:
    """Remove the message's loss flags, and return whether it carries loss."""
    carries_loss = True
    for key in LOSS_FLAGS:
        if key not in message:
            continue
        flag = str(message.pop(key)).strip().lower().removesuffix(".0")
        if flag in ("0", "false"):
            carries_loss = False
        elif strict and flag not in ("1", "true", ""):
            raise BadRow(
                f"{name}: its {key} is {flag[:20]}, and only 0 or 1 can be honoured. "
                f"{how_to_ignore(key)}"
            )
    return carries_loss


def holds_messages(value: object, rules: Rules = Rules.CURRENT) -> bool:
    """Return whether a value is a list, a mapping, or text that looks like the JSON of messages."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not _ROLE_IN_JSON.match(value):
        return False
    return rules < Rules.CURRENT or bool(_CONTENT_IN_JSON.search(value))


def read_history(value: object, name: str, ignore: Collection[str]) -> list[Message]:
    """Return earlier turns, given as messages or as Alpaca's [instruction, answer] pairs."""
    if is_blank(value):
        return []
    turns = as_list(value, name)
    if turns and all(isinstance(turn, dict) for turn in turns):
        return read_messages(turns, name, ignore)
    messages = []
    for turn in turns:
        if not isinstance(turn, list) or len(turn) != 2:
            raise BadRow(
                f"field {name}: is not a list of [instruction, answer] pairs. Write it as one"
            )
        question, answer = turn
        messages.append({"role": "user", "content": filled_text(question, name)})
        messages.append({"role": "assistant", "content": filled_text(answer, name)})
    return messages


def read_messages(value: object, name: str, ignore: Collection[str]) -> list[Message]:
    """Return the messages of a list, or of its JSON. There is at least one."""
    items = as_list(value, name)
    refuse_empty_chat(items, name)
    messages: list[Message] = []
    for index, item in enumerate(items):
        speaker, message = _read_message(item, f"{name}[{index}]", ignore)
        if speaker == "tool_call" and messages and messages[-1]["role"] == "assistant":
            # ms-swift gives each call of one turn a message of its own.
            calls = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def refuse_empty_chat(messages: list, name: str) -> None:
    """Raise BadRow if the field `name` gave no message."""
    if not messages:
        raise BadRow(f"field {name}: has no messages. Add some")


def _read_message(item: object, name: str, ignore: Collection[str]) -> tuple[str, Message]:
    """Return the speaker as the row names it, and the message."""
    if not isinstance(item, dict):
        raise BadRow(f'field {name}: is not a message. Write it as {{"role": ..., "content": ...}}')
    # Parquet gives every message the keys of all the others, as nulls.
    keys = {key.strip().lower(): value for key, value in item.items() if value is not None}
    speaker = as_text(keys.pop("role", keys.pop("from", None)), f"{name}.role").strip().lower()
    if speaker not in ROLES:
        raise BadRow(
            f"field {name}.role: {speaker[:40]!r} is unknown. Use system, user, assistant or tool"
        )
    role = ROLES[speaker]

    content = keys.pop("content", keys.pop("value", None))
    if speaker in CALL_SPEAKERS:
        keys["tool_calls"] = content
        content = None
    if isinstance(content, list):
        content = _read_parts(content, keys, f"{name}.content", ignore)
    _check_other_keys(keys, name, ignore)
    calls = keys.pop("tool_calls", None) or keys.pop("function_call", None)
    if calls:
        keys["tool_calls"] = _read_calls(calls, f"{name}.tool_calls")
        if not content or plain_name(CALL_TEXT) in ignore:
            content = ""
    elif not content:
        content = keys.pop("refusal", content)

    if role in ("user", "assistant") and not calls:
        text = filled_text(content, f"{name}.content")
    else:
        text = as_text(content, f"{name}.content")
    if "reasoning" in ignore and role == "assistant" and "</think>" in text:
        text = text.rpartition("</think>")[2].lstrip()
    return speaker, {"role": role, "content": text, **keys}


def _check_other_keys(keys: Json, name: str, ignore: Collection[str]) -> None:
    """Drop the ignored keys of a message in place, and refuse those that cannot be honoured."""
    for key, value in list(keys.items()):
        if plain_name(key) in ignore:
            del keys[key]
        elif key in REASONING_KEYS:
            if "reasoning" in ignore or is_blank(value):
                del keys[key]
            else:
                keys[key] = as_text(value, f"{name}.{key}")
        elif (plain_name(key) in MEDIA or key.startswith("train_detail")) and not is_blank(value):
            raise BadRow(
                f"field {name}.{key}: cannot be honoured by this job. {how_to_ignore(key)}"
            )


def _read_parts(parts: list, keys: Json, name: str, ignore: Collection[str]) -> str:
    """Return the text of a message's parts. Their reasoning, calls and flags go into `keys`."""
    texts = []
    reasoning = []
    calls = []
    carry_loss = set()
    for part in map(_as_part, parts):
        kind = str(part.get("type", "text" if "text" in part else "nameless"))
        value = _first_value(part, ["text", "value", "content", kind])
        if kind in TEXT_PARTS:
            texts.append(as_text(value, name))
        elif kind in REASONING_PARTS:
            reasoning.append(as_text(value, name))
        elif kind in CALL_PARTS:
            # Anthropic's part is the call itself, with its arguments under `input`.
            anthropic_call = {"arguments": part.get("input")} | part
            calls.append(_decoded_if_json(value or anthropic_call))
        elif plain_name(kind) in ignore:
            continue
        else:
            raise BadRow(
                f"field {name}: has a part of type {kind[:40]}, which is not text. "
                f"{how_to_ignore(kind[:40])}"
            )
        flags = {key: flag for key, flag in part.items() if plain_name(key) not in ignore}
        carry_loss.add(_pop_loss_flags(flags, f"field {name}"))

    if len(carry_loss) > 1:
        raise BadRow(
            f"field {name}: only some of its parts carry loss, which cannot be honoured. "
            "Flag the whole turn"
        )
    if carry_loss == {False}:
        keys["loss"] = False
    if reasoning:
        keys["reasoning_content"] = "".join(reasoning)
    if calls:
        keys["tool_calls"] = [*(keys.get("tool_calls") or ()), *calls]
    return "".join(texts)


def _as_part(part: object) -> Json:
    if isinstance(part, str):
        return {"text": part}
    if isinstance(part, dict):
        return {key: value for key, value in part.items() if value is not None}
    return {}


def _first_value(part: Json, keys: list[str]) -> object:
    for key in keys:
        if key in part:
            return part[key]
    return None


def _read_calls(calls: object, name: str) -> list[Json]:
    calls = _decoded_if_json(calls)
    if isinstance(calls, list):
        return [_read_call(call, name) for call in calls]
    return [_read_call(calls, name)]


def _read_call(call: Any, name: str) -> Json:
    """Return a call in OpenAI's form, whether or not it was given inside a `function`."""
    function = call
    if isinstance(call, dict) and call.get("function"):
        function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(
            f'field {name}: is not a tool call. Write it as {{"name": ..., "arguments": {{...}}}}'
        )
    # OpenAI's logs hold the arguments as a JSON string, which templates would quote a second time.
    arguments = _decoded_if_json(function.get("arguments") or function.get("parameters") or {})
    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        return {"id": call["id"]} | result
    return result


def _decoded_if_json(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError:
        return value
