"""OpenAI and ShareGPT conversations, brought to the form that chat templates read."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from safetune.data.layouts import Layout, optional_text, read_prompt
from safetune.data.rows import BadRow, as_list, as_text, field, filled_text, is_null, parse_json

MAX_MESSAGES = 1000
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    supervised: list[int]
    """The places of the assistant's messages, but for those with `weight: 0`."""


def read_chat(values: dict[str, Any], layout: Layout, prompt_template: str | None) -> Chat:
    """The conversation of a chat row, or of a prompt and its completion."""
    columns = layout.columns
    if layout.kind == "chat":
        messages, first_answer = _read_messages(field(values, columns["messages"]), columns["messages"]), 0
    else:
        messages = _history(values, columns.get("history"))
        if isinstance(prompt := field(values, columns.get("prompt", "")), list):
            messages += _read_messages(prompt, columns["prompt"])
        else:
            messages.append({"role": "user", "content": read_prompt(values, layout, prompt_template)})
        first_answer = len(messages) if isinstance(prompt, list) else 0
        if isinstance(completion := field(values, columns["completion"]), list):
            messages += _read_messages(completion, columns["completion"])
        else:
            messages.append({"role": "assistant", "content": filled_text(completion, columns["completion"])})
    if (system := optional_text(values, columns.get("system"))) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
        first_answer += 1
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"has over {MAX_MESSAGES:,} messages, the limit for one row. Split the conversation")
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        name = columns.get("messages") or columns["completion"]
        raise BadRow(f"field {name}: has no assistant message to learn from. Add one")
    supervised = [at for at in answers if messages[at].pop("weight", 1) != 0 and at >= first_answer]
    return Chat(messages, _optional_list(values, columns.get("tools")) or None, supervised)


def _optional_list(values: dict[str, Any], column: str | None) -> list[Any]:
    value = field(values, column) if column else None
    return [] if is_null(value) or value == "" else as_list(value, str(column))


def _history(values: dict[str, Any], column: str | None) -> list[Message]:
    """Alpaca's earlier turns: a list of [instruction, answer]."""
    messages = []
    for turn in _optional_list(values, column):
        if not (isinstance(turn, list) and len(turn) == 2):
            raise BadRow(f"field {column}: is not a list of [instruction, answer] pairs. Write it as one")
        for role, text in zip(("user", "assistant"), turn, strict=True):
            messages.append({"role": role, "content": filled_text(text, str(column))})
    return messages


def _read_messages(value: Any, name: str) -> list[Message]:
    if not (items := as_list(value, name)):
        raise BadRow(f"field {name}: has no messages. Add some")
    return [_read_message(item, f"{name}[{at}]") for at, item in enumerate(items)]


def _read_message(item: Any, name: str) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f'field {name}: is not a message. Write it as {{"role": ..., "content": ...}}')
    # Parquet gives every message the keys of all the others, as nulls.
    message = {key.strip().lower(): value for key, value in item.items() if value is not None}
    speaker = as_text(message.pop("role", message.pop("from", None)), f"{name}.role").strip().lower()
    if speaker not in ROLES:
        raise BadRow(f"field {name}.role: {speaker[:40]!r} is unknown. Use system, user, assistant or tool")
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls:
        message["tool_calls"] = _read_calls(calls, f"{name}.tool_calls")
        content = content or ""
    if isinstance(content, list):
        content = "".join(_text_part(part, f"{name}.content") for part in content)
    needs_text = ROLES[speaker] in ("user", "assistant") and not calls
    text = (filled_text if needs_text else as_text)(content, f"{name}.content")
    return {"role": ROLES[speaker], "content": text, **message}


def _text_part(part: Any, name: str) -> str:
    if not (isinstance(part, dict) and part.get("type") == "text"):
        raise BadRow(f"field {name}: has a part that is not text. Keep only parts of type text")
    return as_text(part.get("text"), name)


def _read_calls(calls: Any, name: str) -> list[dict[str, Any]]:
    calls = _decoded(calls)
    read = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f'field {name}: is not a tool call. Write it as {{"name": ..., "arguments": {{...}}}}')
        # OpenAI logs hold the arguments as a JSON string, which templates would quote a second time.
        arguments = _decoded(function.get("arguments") or {})
        identity = {"id": call["id"]} if call.get("id") else {}
        read.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return read


def _decoded(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return parse_json(value)
    return value
