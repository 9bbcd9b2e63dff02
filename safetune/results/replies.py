"""What is scored of a reply: its final text without the reasoning, and its tool calls as calls.

Each chat template writes these in its own way. Nothing here knows any one template: rendering trial
replies shows what the model's own template writes.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from safetune.data.chat.fitting import fit_to_template
from safetune.data.chat.forms import CALL, QUESTION, form_of, render
from safetune.data.chat.stops import any_of
from safetune.data.rows import BadRow
from safetune.data.schemas.messages import Chat, Message
from safetune.recipe.schema import Json

# Private-use characters, which stand for a trial reply's text and its reasoning.
TEXT = "\uf8f5"
THOUGHT = "\uf8f6"
PLAIN: Message = {"role": "assistant", "content": TEXT}


@dataclass(frozen=True)
class Exchange:
    """A conversation, and the right reply to it."""

    messages: list[Message]
    tools: list | None
    reply: Message


class ReplyReader:
    """Turns replies, the right ones and the model's, into the texts that are scored."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        stop_texts = tokenizer.convert_ids_to_tokens(list(stops))
        self.stops = any_of(text for text in stop_texts if text)
        # What the template puts around a reply's text, such as the name of gpt-oss's final channel.
        self.before_text = ""
        self.after_text = ""
        self.reasoning_start = ""
        self.reasoning_ends: list[str] = []  # before a text, and before a call
        if tokenizer.chat_template:
            with suppress(BadRow):  # from a template that takes no reasoning, or no calls
                self._learn_the_template()

    def _learn_the_template(self) -> None:
        """Render sample replies, to find the text around an answer and around its reasoning."""
        prompt = self._render([QUESTION], None, add_generation_prompt=True)
        reply = _after_common_start(prompt, self._render([QUESTION, PLAIN], None))
        before, _, after = reply.partition(TEXT)
        self.before_text = before.strip()
        self.after_text = self.stops.split(after)[0].strip()

        thinking = {"reasoning_content": THOUGHT}
        reasoned = _after_common_start(prompt, self._render([QUESTION, PLAIN | thinking], None))
        if THOUGHT in reasoned:
            before_thought, _, after_thought = reasoned.partition(THOUGHT)
            self.reasoning_start = before_thought.strip()
            self.reasoning_ends.append(after_thought.partition(TEXT)[0].strip())

        call = self.written(Exchange([QUESTION], None, CALL))
        after_thought = self._render([QUESTION, CALL | thinking], None).partition(THOUGHT)[2]
        if call and call in after_thought:
            self.reasoning_ends.append(after_thought.partition(call)[0].strip())

    def _render(self, messages: list[Message], tools: list | None, **options: object) -> str:
        template = self.tokenizer.get_chat_template()
        form = form_of(template)
        chat = fit_to_template(template, Chat(messages, tools, []))
        shaped = form.shaped([form.with_reasoning_moved(message) for message in chat.messages])
        special_tokens = self.tokenizer.special_tokens_map
        return render(template, shaped, tools=chat.tools, **options, **special_tokens)[0]

    def written(self, exchange: Exchange) -> str:
        """Return what a model must write to give the right reply, reasoning included."""
        if not self.tokenizer.chat_template or exchange.reply.keys() <= PLAIN.keys():
            return exchange.reply["content"]
        up_to_text = self._render([*exchange.messages, PLAIN], exchange.tools).rpartition(TEXT)[0]
        prompt = up_to_text.rstrip().removesuffix(self.before_text)
        whole = self._render([*exchange.messages, exchange.reply], exchange.tools)
        return self.stops.split(_after_common_start(prompt, whole))[0].strip()

    def final(self, text: str) -> str:
        """Return a reply without its reasoning, and without what the template puts around it."""
        ends = [end for end in self.reasoning_ends if end and end in text]
        if "</think>" in text:
            text = text.rpartition("</think>")[2]
        elif ends and text.startswith(self.reasoning_start):
            text = text.partition(ends[0])[2]
        return text.strip().removeprefix(self.before_text).removesuffix(self.after_text).strip()

    def reference(self, exchange: Exchange) -> str:
        """Return the text to score against. Calls are JSON, whatever the template makes of them."""
        text = self.final(exchange.reply["content"])
        tool_calls = exchange.reply.get("tool_calls") or ()
        calls = [_name_and_arguments(call["function"]) for call in tool_calls]
        if not calls:
            return text
        if text:
            return _as_json({"content": text, "tool_calls": calls})
        return _as_json(calls)

    def answer(self, generated: str, exchanges: Sequence[Exchange]) -> str:
        """Return the text to score for a generated reply. `exchanges` have the right replies."""
        text = self.final(generated)
        if text.startswith("<think>"):  # it never came to an answer
            return ""
        with_calls = [exchange for exchange in exchanges if _has_calls(exchange.reply)]
        for exchange in with_calls:
            right = self.written(_with_arguments_in_order_of(text, exchange))
            if _as_calls(self.final(right)) == _as_calls(text):
                return self.reference(exchange)
        calls = [_name_and_arguments(value) for value in split_at_json(text)[1] if _is_call(value)]
        # Wrong calls are scored as JSON too. The right calls without their frame stay as text,
        # or they would pass for the right reply.
        if with_calls and calls and _as_json(calls) not in map(self.reference, with_calls):
            return _as_json(calls)
        return text


def _has_calls(reply: Message) -> bool:
    """Many data sets have the calls written out in the text."""
    return bool(reply.get("tool_calls")) or "<tool_call>" in reply["content"]


def _after_common_start(other: str, text: str) -> str:
    """Return `text` from where it differs from `other`, without cutting a tag in half."""
    start = os.path.commonprefix([other, text])  # noqa: RUF071  (they are no paths)
    without_open_tag = re.sub(r"<[^<>\s]*$|\[[A-Z_]*$", "", start)
    return text[len(without_open_tag) :]


def _with_arguments_in_order_of(text: str, exchange: Exchange) -> Exchange:
    """Return the exchange with its calls' arguments in the order in which `text` names them.

    That matters for templates that write arguments as tags or as Python, and not as JSON.
    """
    calls = []
    for call in exchange.reply.get("tool_calls") or ():
        function = call["function"]
        text = text.partition(function["name"])[2]
        if isinstance(function["arguments"], dict):
            names = sorted(function["arguments"], key=lambda name: _place_of(name, text))
            in_order = {name: function["arguments"][name] for name in names}
            function = function | {"arguments": in_order}
        calls.append(call | {"function": function})
    if not calls:
        return exchange
    return Exchange(exchange.messages, exchange.tools, exchange.reply | {"tool_calls": calls})


def _place_of(word: str, text: str) -> int:
    match = re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text)
    return match.start() if match else len(text)


def _as_calls(text: str) -> tuple[list[str], list[str]]:
    """Return a form that ignores spacing, the order of keys and of calls, and the calls' ids."""
    frame, values = split_at_json(text)
    words = re.findall(r"\w+|\S", frame)
    if all(map(_is_call, values)):
        return words, sorted(_as_json(_name_and_arguments(value)) for value in values)
    return words, list(map(_as_json, values))


def split_at_json(text: str) -> tuple[str, list[Json]]:
    """Return the text with {} for each JSON object in it, and those objects."""
    decoder = json.JSONDecoder()
    frame = ""
    values = []
    position = 0
    while "{" in text[position:]:
        start = text.index("{", position)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            frame += text[position : start + 1]
            position = start + 1
            continue
        frame += text[position:start] + "{}"
        values.append(value)
        position = end
    return frame + text[position:], values


def _is_call(value: Json) -> bool:
    return "name" in value and ("arguments" in value) != ("parameters" in value)


def _name_and_arguments(call: Json) -> Json:
    return {"name": call["name"], "arguments": call.get("arguments", call.get("parameters"))}


def _as_json(value: object) -> str:
    """Return JSON with sorted keys, and with 2 for 2.0."""
    plain = json.loads(json.dumps(value), parse_float=_number)
    return json.dumps(plain, sort_keys=True, ensure_ascii=False)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
