"""OpenAI's responses: a whole one, or the chunks of a stream."""

import json
import secrets
import time
from dataclasses import dataclass, field

from safetune.recipe.schema import Json
from safetune.serving.orders import Finished, Refused


@dataclass
class ResponseWriter:
    """Writes the response to one request. A choice's number is its order's."""

    model: str
    is_chat: bool
    has_parallel_calls: bool = True
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, answers: list[Finished], usage: Json) -> Json:
        choices = []
        for number, answer in enumerate(answers):
            content: Json = {"text": answer.text}
            if self.is_chat:
                content = {"message": self._message(answer)}
            choices.append(_choice(number, content, _finish_reason(answer)))
        return self._envelope("chat.completion", choices) | {"usage": usage}

    def opening_chunk(self, number: int) -> Json:
        return self._chunk(number, {"role": "assistant", "content": ""})

    def text_chunk(self, number: int, text: str) -> Json:
        return self._chunk(number, {"content": text})

    def closing_chunk(self, number: int, answer: Finished) -> Json:
        delta = {}
        if answer.calls:
            calls = enumerate(self._calls(answer))
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls]
        return self._chunk(number, delta, _finish_reason(answer))

    def usage_chunk(self, usage: Json) -> Json:
        return self._envelope("chat.completion.chunk", []) | {"usage": usage}

    def _message(self, answer: Finished) -> Json:
        if not answer.calls:
            return {"role": "assistant", "content": answer.text}
        calls = self._calls(answer)
        return {"role": "assistant", "content": answer.text or None, "tool_calls": calls}

    def _calls(self, answer: Finished) -> list[Json]:
        calls = []
        for call in answer.calls:
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            function = {"name": call["name"], "arguments": arguments}
            call_id = f"call_{secrets.token_hex(12)}"
            calls.append({"id": call_id, "type": "function", "function": function})
        if self.has_parallel_calls:
            return calls
        return calls[:1]

    def _chunk(self, number: int, delta: Json, finish_reason: str | None = None) -> Json:
        content: Json = {"delta": delta}
        if not self.is_chat:
            content = {"text": delta.get("content", "")}
        return self._envelope("chat.completion.chunk", [_choice(number, content, finish_reason)])

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        identity = {"id": f"cmpl-{self.id}", "object": "text_completion"}
        if self.is_chat:
            identity = {"id": f"chatcmpl-{self.id}", "object": chat_kind}
        return {**identity, "created": self.created, "model": self.model, "choices": choices}


def usage_of(prompt_tokens: int, answers: list[Finished]) -> Json:
    """Return the counts of tokens that go with a response."""
    completion_tokens = sum(answer.tokens for answer in answers)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def error_of(refusal: Refused) -> Json:
    """Return the body from which OpenAI's clients read an error."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": refusal.message, "type": kind, "param": None, "code": None}}


def _choice(number: int, content: Json, finish_reason: str | None) -> Json:
    return {"index": number, **content, "logprobs": None, "finish_reason": finish_reason}


def _finish_reason(answer: Finished) -> str:
    if answer.calls:
        return "tool_calls"
    return "length" if answer.is_cut else "stop"
