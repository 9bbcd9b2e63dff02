"""Tool calls are read back under any template, and a stream never sends what it must take back."""

import pytest
from models import byte_tokenizer
from support.calls import ALL_CALLS, TOOLS, written

from safetune.data.templates import DEFAULT_TEMPLATE
from safetune.results.replies import ReplyReader
from safetune.serving.answer_text import AnswerText
from safetune.serving.orders import Order
from safetune.serving.tool_calls import call_format_of

EACH = "{% for key, value in call.arguments.items() %}"
PLAIN_VALUE = "{{ value if value is string else value | tojson }}"
CALLS = {
    "an object": "<call>\n{{ call | tojson }}\n</call>",
    "a bare object": "{{ call | tojson }}",
    "a name and an object": "[USE]{{ call.name }}[WITH]{{ call.arguments | tojson }}",
    "tags": "<use={{ call.name }}>\n"
    f"{EACH}<given={{{{ key }}}}>\n{PLAIN_VALUE}\n</given>\n{{% endfor %}}</use>",
    "python": "<py>{{ call.name }}("
    f"{EACH}{{{{ key }}}}={{{{ value | tojson }}}}, {{% endfor %}})</py>",
    "own quotes": "<go>{{ call.name }}{ "
    f"{EACH}{{{{ ',' if not loop.first }}}}{{{{ key }}}}:"
    "{{ '<q>' + value + '<q>' if value is string else value | tojson }}{% endfor %}}",
}


def reader_for(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return ReplyReader(tokenizer, [tokenizer.eos_token_id])


def template_with(call):
    return (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for entry in m.tool_calls or [] %}{% set call = entry.function %}"
        + call
        + "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


@pytest.mark.parametrize("name", [*CALLS, "default"])
def test_calls_come_back_as_they_were_written(name):
    replies = reader_for(template_with(CALLS[name]) if name in CALLS else DEFAULT_TEMPLATE)
    call_format = call_format_of(replies)
    for calls in ALL_CALLS:
        text = written(replies, calls)
        assert call_format.split(f"Just a moment.\n{text}", TOOLS) == ("Just a moment.", calls)


def test_a_template_whose_calls_cannot_be_read_is_known():
    template = template_with("Use {{ call.name }} on {{ call.arguments.values() | join(' ') }}")
    assert call_format_of(reader_for(template)) is None


@pytest.mark.parametrize(
    "text",
    [
        'Call: {"name": "clock", "arguments": {"by": }}',
        'Call: {"name": "clock", "arguments": {"by": NaN}}',
        "Call: me later",
        '<think>Call: {"name": "clock", "arguments": {}}</think> No need.',
    ],
)
def test_what_is_no_call_stays_text(text):
    assert call_format_of(reader_for(DEFAULT_TEMPLATE)).split(text, TOOLS) == (text, [])


@pytest.mark.parametrize(
    ("drawn", "stop", "expected"),
    [
        ("  né 🙂 ok \n", [], "né 🙂 ok"),
        ("one EN two END three", ["END", "two E!"], "one EN two "),
        ("Call me. Call: maybe", [], "Call me. Call: maybe"),
        ('Yes.\nCall: {"name": "clock", "arguments": {}}', [], "Yes."),
    ],
)
def test_the_pieces_add_up_to_the_answer(drawn, stop, expected):
    replies = reader_for(DEFAULT_TEMPLATE)
    order = Order(99, 0, 1, "0", tools=TOOLS, stop=stop)
    answer = AnswerText(order, replies.tokenizer.decode, call_format_of(replies))
    pieces = []
    for token in replies.tokenizer.encode(drawn):
        answer.add(token)
        if answer.has_stop_string:
            break
        pieces.append(answer.take_certain())
    finished = answer.finished(is_cut=False)
    assert "".join(pieces) + answer.take_rest_of(finished.text) == finished.text == expected
    assert len(list(filter(None, pieces))) > 2
