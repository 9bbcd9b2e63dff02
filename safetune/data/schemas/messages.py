"""OpenAI and ShareGPT conversations, brought to the form that chat templates read."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from safetune.data.images.pixels import MEDIA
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
from safetune.recipe.schema import Json
from safetune.recipe.versions import Rules

IMAGE_PLACE = (
    "\ufdd4"  # a Unicode noncharacter, which stands in a message's text where it has an image
)
ROLES: dict[str, str] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(
        ["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"
    ),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool"),
}
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
# OpenAI's, ms-swift's two, LLaMA-Factory's, and Axolotl's two.
LOSS_FLAGS = "weight", "loss", "loss_scale", "loss_weight", "train", "training"
PARTS = {
    **dict.fromkeys(["text", "input_text", "output_text", "refusal"], "text"),
    **dict.fromkeys(["reasoning", "thinking", "think", "reasoning_text"], "reasoning"),
    **dict.fromkeys(["tool_call", "tool_use", "function_call"], "call"),
}
CALL_TEXT = "call_text"  # in data.ignore, the text that an assistant writes beside a tool call
_ROLE_IN_JSON = re.compile(
    rf"""\s*\[?\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.S
)
_CONTENT_IN_JSON = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
Message = Json


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list | None
    supervised: list[
        int
    ]  # the places of the assistant's messages, but for those that a loss flag leaves out
    added: int = 0  # how many more messages it has at its beginning than its row, for errors


def holds_messages(value: object, rules: Rules = Rules.CURRENT) -> bool:
    """A list or a mapping, or text that looks like the JSON of messages."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not _ROLE_IN_JSON.match(value):
        return False
    return rules < Rules.CURRENT or bool(_CONTENT_IN_JSON.search(value))


def read_history(value: object, name: str, ignore: Collection[str]) -> list[Message]:
    """Earlier turns: messages, or Alpaca's list of [instruction, answer]."""
    turns = [] if is_blank(value) else as_list(value, name)
    if turns and all(isinstance(turn, dict) for turn in turns):
        return read_messages(turns, name, ignore)
    messages = []
    for turn in turns:
        if not (isinstance(turn, list) and len(turn) == 2):
            raise BadRow(
                f"field {name}: is not a list of [instruction, answer] pairs. Write it as one"
            )
        for role, text in zip(("user", "assistant"), turn, strict=True):
            messages.append({"role": role, "content": filled_text(text, name)})
    return messages


def as_chat(messages: list[Message], tools: list | None, first_answer: int, rules: Rules) -> Chat:
    """Answers are supervised from the place `first_answer`. The chat's messages are copies, without loss flags."""
    messages = [dict(message) for message in messages]
    supervised = []
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if rules is Rules.FORMAT_1:
            carries_loss = message.pop("weight", 1) != 0
        else:
            carries_loss = _carries_loss(
                message, f"message {at + 1}", strict=rules >= Rules.VERSION_1
            )
        if carries_loss and at >= first_answer:
            supervised.append(at)
    return Chat(messages, tools, supervised)


def _carries_loss(message: Message, name: str, strict: bool = True) -> bool:
    carries = True
    for key in [key for key in LOSS_FLAGS if key in message]:
        flag = str(message.pop(key)).strip().lower().removesuffix(".0")
        if strict and flag not in ("0", "1", "false", "true", ""):
            raise BadRow(
                f"{name}: its {key} is {flag[:20]}, and only 0 or 1 can be honoured. {on_purpose(key)}"
            )
        carries &= flag not in ("0", "false")
    return carries


def read_messages(value: object, name: str, ignore: Collection[str]) -> list[Message]:
    if not (items := as_list(value, name)):
        raise BadRow(f"field {name}: has no messages. Add some")
    messages: list[Message] = []
    for at, item in enumerate(items):
        speaker, message = _read_message(item, f"{name}[{at}]", ignore)
        if speaker == "tool_call" and messages and messages[-1]["role"] == "assistant":
            # ms-swift gives each call of one turn a message of its own.
            calls = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def _read_message(item: object, name: str, ignore: Collection[str]) -> tuple[str, Message]:
    if not isinstance(item, dict):
        raise BadRow(f'field {name}: is not a message. Write it as {{"role": ..., "content": ...}}')
    # Parquet gives every message the keys of all the others, as nulls.
    message = {key.strip().lower(): value for key, value in item.items() if value is not None}
    speaker = (
        as_text(message.pop("role", message.pop("from", None)), f"{name}.role").strip().lower()
    )
    if speaker not in ROLES:
        raise BadRow(
            f"field {name}.role: {speaker[:40]!r} is unknown. Use system, user, assistant or tool"
        )
    content = message.pop("content", message.pop("value", None))
    if speaker in ("function_call", "tool_call"):
        message["tool_calls"], content = content, None
    if isinstance(content, list):
        content = _read_parts(content, message, f"{name}.content", ignore)
    if message:
        content = _read_other_keys(message, content, name, ignore)
    needs_text = ROLES[speaker] in ("user", "assistant") and "tool_calls" not in message
    text = (filled_text if needs_text else as_text)(content, f"{name}.content")
    if "reasoning" in ignore and ROLES[speaker] == "assistant":
        text = text.rpartition("</think>")[2].lstrip() if "</think>" in text else text
    return speaker, {"role": ROLES[speaker], "content": text, **message}


def _read_other_keys(
    message: Message, content: object, name: str, ignore: Collection[str]
) -> object:
    """Changes `message` in place, and returns its content."""
    for key in list(message):
        if plain_name(key) in ignore or (
            key in REASONING_KEYS and ("reasoning" in ignore or is_blank(message[key]))
        ):
            del message[key]
        elif key in REASONING_KEYS:
            message[key] = as_text(message[key], f"{name}.{key}")
        elif (plain_name(key) in MEDIA or key.startswith("train_detail")) and not is_blank(
            message[key]
        ):
            raise BadRow(f"field {name}.{key}: cannot be honoured by this job. {on_purpose(key)}")
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = _read_calls(calls, f"{name}.tool_calls")
        return "" if plain_name(CALL_TEXT) in ignore else content or ""
    return content or message.pop("refusal", content)


def _read_parts(parts: list, message: Message, name: str, ignore: Collection[str]) -> str:
    """Returns the text. Reasoning, calls and loss flags go into `message`."""
    found: dict[str, list] = {"text": [], "reasoning": [], "call": []}
    flags = set()
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        part = (
            {key: value for key, value in part.items() if value is not None}
            if isinstance(part, dict)
            else {}
        )
        kind = str(part.get("type", "text" if "text" in part else "nameless"))
        if kind not in PARTS and plain_name(kind) in ignore:
            continue
        if kind not in PARTS:
            raise BadRow(
                f"field {name}: has a part of type {kind[:40]}, which is not text. {on_purpose(kind[:40])}"
            )
        value = next((part[key] for key in ("text", "value", "content", kind) if key in part), None)
        call = value or {"arguments": part.get("input")} | part
        found[PARTS[kind]].append(_decoded(call) if PARTS[kind] == "call" else as_text(value, name))
        flags.add(
            _carries_loss(
                {key: value for key, value in part.items() if key not in ignore}, f"field {name}"
            )
        )
    if len(flags) > 1:
        raise BadRow(
            f"field {name}: only some of its parts carry loss, which cannot be honoured. Flag the whole turn"
        )
    message |= {"loss": False} if flags == {False} else {}
    message |= {"reasoning_content": "".join(found["reasoning"])} if found["reasoning"] else {}
    message |= (
        {"tool_calls": [*(message.get("tool_calls") or ()), *found["call"]]}
        if found["call"]
        else {}
    )
    return "".join(found["text"])


def _read_calls(calls: object, name: str) -> list[Json]:
    calls = _decoded(calls)
    read = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(
                f'field {name}: is not a tool call. Write it as {{"name": ..., "arguments": {{...}}}}'
            )
        # OpenAI logs hold the arguments as a JSON string, which templates would quote a second time.
        arguments = _decoded(function.get("arguments") or function.get("parameters") or {})
        identity = {"id": call["id"]} if call.get("id") else {}
        read.append(
            {
                **identity,
                "type": "function",
                "function": {"name": function["name"], "arguments": arguments},
            }
        )
    return read


def _decoded(value: object) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return parse_json(value)
    return value
