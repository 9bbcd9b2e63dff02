"""Finds the tool calls in an answer, in the way that the model's own chat template writes them.

Nothing here knows any one template. A trial call shows what stands around a name and a value, and
a reader is used only if it gives a second trial call back unchanged.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from safetune.data.chat.forms import CALL, QUESTION, TOOLS
from safetune.data.rows import BadRow
from safetune.recipe.schema import Json
from safetune.results.replies import Exchange, ReplyReader, split_at_json

# For a template that writes no calls. Many data sets have them in the text, in this form.
WRITTEN_IN_TEXT = '<tool_call>{"name": "fetch", "arguments": {"key": "Tick"}}</tool_call>'
PROOF: Json = {"name": "fetch", "arguments": {"key": "Tick 1, tock", "count": 7, "items": ["a", 1]}}
# What begins the calls: a tag, a word in capitals and brackets, a word, or JSON's first key.
MARKER = re.compile(r'<[^<>]+>|\[[A-Z_]+\]|[^\s{]+|\{\s*"\w+"')
CHARACTERS_BEFORE_NAME = 8
JSON_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class CallFormat:
    """How one template writes calls."""

    marker: str  # the calls begin with it
    trial: str  # how it writes `CALL`, which is fetch(key="Tick")
    reader: Callable[["CallFormat", str, list[Json]], list[Json]]

    def split(self, text: str, tools: list[Json]) -> tuple[str, list[Json]]:
        """Return the text before an answer's calls, and the calls. Malformed calls stay text."""
        start = text.find(self.marker, max(text.rfind("</think>"), 0))
        if start < 0:
            return text, []
        calls: list[Json] = []
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            found = self.reader(self, text[start:], tools)
            json.dumps(found, allow_nan=False)
            calls = found
        has_lost_one = self.marker.startswith("<") and len(calls) < text.count(self.marker, start)
        if not calls or has_lost_one:
            return text, []
        return text[:start].rstrip(), calls

    @property
    def name_pattern(self) -> re.Pattern[str]:
        """Matches a function's name, as its group 1, with what the template puts before it."""
        before = self.trial.partition("fetch")[0].rstrip()[-CHARACTERS_BEFORE_NAME:]
        return re.compile(rf"{re.escape(before)}\s*([\w.-]+)")


def call_format_of(replies: ReplyReader) -> CallFormat | None:
    """Return the format of the tokenizer's template, or None if no reader can read it."""
    trial = _written(replies, CALL["tool_calls"][0]["function"])
    if "Tick" not in trial:
        return CallFormat("<tool_call>", WRITTEN_IN_TEXT, _read_objects)
    marker = MARKER.match(trial.partition("fetch")[0])
    if marker is None:
        return None
    proof = _written(replies, PROOF)
    for reader in (
        _read_objects,
        _read_names_and_objects,
        _read_own_quotes,
        _read_python,
        _read_tags,
    ):
        call_format = CallFormat(marker[0], trial, reader)
        if call_format.split(proof, TOOLS) == ("", [PROOF]):
            return call_format
    return None


def _written(replies: ReplyReader, function: Json) -> str:
    reply = CALL | {"tool_calls": [{"type": "function", "function": function}]}
    try:
        return replies.final(replies.written(Exchange([QUESTION], TOOLS, reply)))
    except BadRow:
        return ""


def _read_objects(form: CallFormat, text: str, tools: list[Json]) -> list[Json]:
    """Read `{"name": "fetch", "arguments": {"key": "Tick"}}`."""
    calls = []
    for value in split_at_json(text)[1]:
        name = value.get("name", value.get("tool_name"))
        arguments = value.get("arguments", value.get("parameters"))
        if isinstance(arguments, str):  # as in OpenAI's own logs
            arguments = json.loads(arguments)
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            return []
        calls.append({"name": name, "arguments": arguments})
    return calls


def _read_names_and_objects(form: CallFormat, text: str, tools: list[Json]) -> list[Json]:
    """Read `[CALL]fetch[ARGS]{"key": "Tick"}`."""
    frame, values = split_at_json(text)
    calls = []
    for before, arguments in zip(frame.split("{}"), values, strict=False):
        names = form.name_pattern.findall(before)
        if not names or "{" in before:  # then this is only a part of malformed arguments
            return []
        calls.append({"name": names[0], "arguments": arguments})
    return calls


def _read_own_quotes(form: CallFormat, text: str, tools: list[Json]) -> list[Json]:
    """Read `call:fetch{key:<q>Tick<q>}`, which is JSON with bare keys and quotes of its own."""
    quote = form.trial.partition("key:")[2].partition("Tick")[0]
    as_json = ""
    for number, part in enumerate(text.split(quote)):
        is_quoted = number % 2 == 1
        if is_quoted:
            as_json += json.dumps(part)
        else:
            as_json += re.sub(r"(?<=[{,])\s*([\w.-]+):", r'"\1":', part)
    return _read_names_and_objects(form, as_json, tools)


def _read_python(form: CallFormat, text: str, tools: list[Json]) -> list[Json]:
    """Read `fetch(key="Tick")`. It is only parsed, and never run."""
    calls = []
    start = re.search(r"([\w.-]+)\(", text)
    while start:
        arguments, text = _python_arguments(text[start.end() :])
        calls.append({"name": start[1], "arguments": arguments})
        start = re.search(r"([\w.-]+)\(", text)
    return calls


def _python_arguments(text: str) -> tuple[Json, str]:
    """Return the keyword arguments with which the text begins, and what follows their bracket."""
    for bracket in re.finditer(r"\)", text):
        try:
            call = ast.parse(f"f({text[: bracket.end()]}", mode="eval").body
        except SyntaxError:  # this bracket is inside a value
            continue
        if isinstance(call, ast.Call) and not call.args:
            literal = _WithJsonWords().visit(call)
            arguments = {word.arg: ast.literal_eval(word.value) for word in literal.keywords}
            return arguments, text[bracket.end() :]
    raise ValueError("The call has no end.")


class _WithJsonWords(ast.NodeTransformer):
    """Some templates write the values of a Python call as JSON."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in JSON_WORDS:
            return ast.Constant(JSON_WORDS[node.id])
        return node


def _read_tags(form: CallFormat, text: str, tools: list[Json]) -> list[Json]:
    """Read `<function=fetch><parameter=key>Tick</parameter>`, where only the tool tells a type."""
    argument_pattern = _argument_pattern(form.trial)
    _, *names_and_bodies = form.name_pattern.split(text)
    calls = []
    for name, body in zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True):
        arguments = {}
        for key, value in argument_pattern.findall(body):
            arguments[key] = value if _is_text(tools, name, key) else _typed(value)
        calls.append({"name": name, "arguments": arguments})
    return calls


def _argument_pattern(trial: str) -> re.Pattern[str]:
    """Return a pattern with two groups, for an argument's key and its value."""
    parts = re.search(r"(?s)(<[^<]*)(?<![a-z_])key(?![a-z_])(.*?)(\n?)Tick(\n?)(<[^<>]*>)", trial)
    if parts is None:
        raise ValueError("The arguments are not in tags.")
    before, between, first_break, last_break, after = parts.groups()
    # A tag may say whether its value is a string.
    between_pattern = r"\s*".join(map(re.escape, between.split())).replace("true", r"\w+")
    value_pattern = "(.*?)"
    if first_break or last_break:
        value_pattern = r"\n?(.*?)\n?"
    return re.compile(
        rf"(?s){re.escape(before)}([\w.-]+){between_pattern}{value_pattern}{re.escape(after)}"
    )


def _is_text(tools: list[Json], name: str, key: str) -> bool:
    """Whether the tool's schema says that this argument is a string."""
    for tool in tools:
        if tool["function"]["name"] == name:
            with suppress(KeyError, TypeError):  # a client's schema may be anything
                return "string" in tool["function"]["parameters"]["properties"][key]["type"]
    return False


def _typed(value: str) -> object:
    with suppress(ValueError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(value)
    return value
