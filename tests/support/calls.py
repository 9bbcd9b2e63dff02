"""Tool calls that are awkward to read back. They are model-written."""

from safetune.data.chat.forms import QUESTION
from safetune.results.replies import Exchange


def _tool(name, **types):
    properties = {key: {"type": kind, "description": "Any"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it", "parameters": parameters},
    }


TOOLS = [
    _tool("send_note", body="string", code="string", urgent="boolean", meta="object"),
    _tool("clock"),
    _tool("scale", by="number"),
]
NOTE = {"body": "Café (open), {soon}: a=1", "code": "007", "meta": {"name": "x"}, "urgent": True}
ALL_CALLS = [
    [{"name": "send_note", "arguments": NOTE}],
    [{"name": "clock", "arguments": {}}],
    [
        {"name": "send_note", "arguments": {"code": "12"}},
        {"name": "scale", "arguments": {"by": -1.5}},
    ],
]


def written(replies, calls):
    """Return the text that the reader's template has for these calls."""
    tool_calls = [{"type": "function", "function": call} for call in calls]
    reply = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    return replies.written(Exchange([QUESTION], TOOLS, reply))
