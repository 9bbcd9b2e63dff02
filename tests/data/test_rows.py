"""Each piece of a row is on the right side of the mask, in a note, or refused.

The rows are model-written.
"""

import json
import random
from pathlib import Path

import pytest
from models import write_rows
from support.chats import faults_in, prepared, supervised_runs, tokenizer_for

from safetune.data.chat.stops import stop_tokens
from safetune.data.encode.cache_key import syntax_digest
from safetune.data.schemas import known_layouts
from safetune.data.schemas.conversation import ConversationReader
from safetune.data.templates import parse_answer
from safetune.errors import UserError
from safetune.recipe.load import load_recipe
from safetune.recipe.versions import Rules

PROMPT = "{% if add_generation_prompt %}<|go|>assistant> {% endif %}"
TOOLS = [
    {"type": "function", "function": {"name": "weigh", "description": "T99x", "parameters": {}}}
]
STOPS = "</s>", "<|stop|>"


def template(body="{{ m.content }}", head="", close="<|stop|>"):
    return (
        f"{head}{{% for m in messages %}}<|go|>{{{{ m.role }}}}> {body}{close}{{% endfor %}}"
        f"{PROMPT}"
    )


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*messages, **columns):
    return {"messages": [said("user", "Why?"), *messages], **columns}


def calling(word="crate", content=None):
    return said(
        "assistant",
        content,
        tool_calls=[{"function": {"name": "weigh", "arguments": {"item": word}}}],
    )


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAFETUNE_CACHE", str(tmp_path / "cache"))


def learnt(rows, text=None, stops=STOPS, **options):
    """Each sample's supervised runs, and the notes."""
    tokenizer = tokenizer_for(template() if text is None else text or None, stops)
    data = prepared(rows, tokenizer, stops, **options)
    return [supervised_runs(example, tokenizer) for example in data.train], " ".join(data.notes)


CUT = "m.content.split('</think>') | last"
THINKING = chat(
    said("assistant", "<think>Light.</think>Yes"),
    said("user", "And?"),
    said("assistant", "<think>Heavy.</think>No"),
)
WITH_TOOL = chat(calling(), said("tool", "9 kg"), said("assistant", "Nine."), tools=TOOLS)
CALLS = "{% for c in m.tool_calls or [] %}<|call|>{{ c.function | tojson }}{% endfor %}"
WRITTEN_CALL = '<|call|>{"name": "weigh", "arguments": {"item": "crate"}}'


@pytest.mark.parametrize(
    ("row", "text", "words"),
    [
        (
            THINKING,
            template(f"{{{{ {CUT} }}}}"),
            "message 4: the chat template leaves out its reasoning",
        ),
        (
            chat(said("assistant", "Yes", reasoning_content="Light.")),
            template(),
            "leaves out its reasoning",
        ),
        (WITH_TOOL, template(head="{{ tools | tojson }}"), "leaves tool calls out"),
        (
            WITH_TOOL,
            template("{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"),
            "call's arguments",
        ),
        (
            WITH_TOOL,
            template("{{ m.content if m.role != 'tool' }}" + CALLS),
            "leaves out this tool message",
        ),
        (chat(said("assistant", "Red"), images=["a.png"]), None, "field images: holds media"),
        (chat(said("assistant", "Red", audio={"id": "a"})), None, "audio: cannot be honoured"),
        (
            chat(said("assistant", [{"type": "image_url", "image_url": "a"}])),
            None,
            "part of type image_url",
        ),
        (chat(said("assistant", "No"), label=False), None, "field label: is false"),
        (chat(said("assistant", "No"), kto_tag="FALSE"), None, "field kto_tag: is false"),
        (chat(said("assistant", "No"), label=0), None, "holds 0 and 1"),
        (chat(said("assistant", "No", weight=0.5)), None, "only 0 or 1"),
        (chat(said("assistant", "No", train_detail=[{"train": False}])), None, "train_detail"),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, None, "marks a pack"),
        ({"input_ids": [5, 6], "completion_mask": [1]}, None, "a 0 or 1 for each"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, text, words):
    with pytest.raises(UserError, match=words):
        learnt([row], text)


def test_and_can_be_ignored_on_purpose():
    row = chat(
        said("assistant", "<think>Hm.</think> Red", reasoning="Hm."), images=["a.png"], label=False
    )
    assert learnt([row], ignore=["images", "Label", "reasoning"]) == ([["Red<|stop|>"]], "")


def test_a_template_that_drops_earlier_reasoning_gives_a_sample_for_each_turn():
    samples, notes = learnt([THINKING], template(f"{{{{ m.content if loop.last else {CUT} }}}}"))
    assert (
        samples == [["<think>Light.</think>Yes<|stop|>"], ["<think>Heavy.</think>No<|stop|>"]]
        and "reasoning" in notes
    )


def test_reasoning_is_moved_to_the_key_that_the_template_reads():
    text = template("{{ m.thinking }}|{{ m.content }}")
    rows = [
        chat(said("assistant", "Yes", reasoning_content="Light.")),
        chat(THINKING["messages"][1]),
    ]
    assert learnt(rows, text)[0] == [["Light.|Yes<|stop|>"]] * 2


def test_a_turn_that_ends_with_the_next_roles_token():
    text = (
        "{% for m in messages %}{{ {'user': '<|u|>', 'assistant': '<|a|>', 'tool': "
        "'<|t|>'}[m.role] }}"
    )
    text += "{{ m.content }}" + CALLS + "{% endfor %}{% if add_generation_prompt %}<|a|>{% endif %}"
    longer = chat(*WITH_TOOL["messages"][1:], said("user", "Again"), calling())
    expected = [f"{WRITTEN_CALL}<|t|>", "Nine.<|u|>"]
    assert learnt([WITH_TOOL, longer], text, ["<|u|>", "<|t|>"])[0] == [
        expected,
        [*expected, expected[0]],
    ]


@pytest.mark.parametrize(
    ("stop", "written"),
    [("<|two|>", "A<|one|><|two|>"), ("<|one|>", "A<|one|>"), ("</s>", "A<|one|>")],
)
def test_a_turn_is_supervised_through_the_stop_token_and_no_further(stop, written):
    row = chat(said("assistant", "A"), said("user", "More"), said("assistant", "A"))
    assert learnt([row], template(close="<|one|><|two|>\n"), [stop])[0] == [[written, written]]


def test_a_token_that_only_closes_earlier_turns_is_no_stop():
    text = template(close="{{ '<|stop|>' if loop.last and m.role == 'assistant' else '<|end|>' }}")
    row, tokenizer = (
        chat(said("assistant", "A"), said("user", "More"), said("assistant", "B")),
        tokenizer_for(text),
    )
    assert learnt([row], text)[0] == [["A<|stop|>"], ["B<|stop|>"]]
    assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer, None)) == list(STOPS)


def test_a_tools_result_inside_the_assistants_turn_is_not_supervised():
    text = (
        "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}<|back|>{% else %}"
        "{% if not (loop.previtem and loop.previtem.role == 'tool') %}"
        "<|go|>{{ m.role }}> {% endif %}{{ m.content }}"
        + CALLS
        + "{{ '<|result|>' if m.tool_calls else '<|stop|>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}"
        "<|go|>assistant> <|quick|>{% endif %}"
    )
    assert learnt([WITH_TOOL], text, [*STOPS, "<|result|>"])[0] == [
        [f"{WRITTEN_CALL}<|result|>", "Nine.<|stop|>"]
    ]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss": False},
        {"loss_scale": 0},
        {"loss_weight": 0.0},
        {"train": "false"},
        {"training": False},
    ],
)
def test_other_tools_loss_flags(flag):
    row = chat(
        said("assistant", "Wrong", **flag), said("user", "Again"), said("assistant", "Right")
    )
    assert learnt([row]) == ([["Right<|stop|>"]], "")


@pytest.mark.parametrize(
    "turns",
    [
        [
            said(
                "assistant",
                [
                    {"type": "reasoning", "value": "Hm"},
                    {"type": "text", "value": "So"},
                    {
                        "type": "tool_call",
                        "value": '{"name": "weigh", "arguments": {"item": "crate"}}',
                    },
                ],
            )
        ],
        [
            said(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "output_text", "text": "So"},
                    {"type": "tool_use", "name": "weigh", "input": {"item": "crate"}},
                ],
            )
        ],
        [
            said("assistant", [{"type": "text", "content": "So"}], reasoning="Hm"),
            said("tool_call", '{"name": "weigh", "arguments": {"item": "crate"}}'),
        ],
    ],
)
def test_other_tools_parts_under_the_default_template_parse_back(turns):
    [[written]], _ = learnt([chat(*turns)], "")
    function = {"name": "weigh", "arguments": {"item": "crate"}}
    expected = said(
        "assistant",
        "So",
        reasoning_content="Hm",
        tool_calls=[{"type": "function", "function": function}],
    )
    assert parse_answer(written.removesuffix("</s>")) == expected


def test_the_default_template_writes_plain_rows_as_format_1_has_them():
    tokenizer = tokenizer_for(None)
    [example] = prepared([WITH_TOOL | {"system": "Be brief."}], tokenizer).train
    assert tokenizer.decode(example.input_ids) == (
        f"### Tools:\n{json.dumps(TOOLS)}\n\n### System:\nBe brief.\n\n### User:\nWhy?\n\n"
        f"### Assistant:\n"
        'Call: {"name": "weigh", "arguments": {"item": "crate"}}</s>\n### Tool:\n9 kg\n\n'
        "### Assistant:\nNine.</s>\n"
    )


@pytest.mark.parametrize(
    ("columns", "ids", "labels"),
    [
        ({"attention_mask": [1, 1, 1, 0, 0]}, [5, 6, 7], [5, 6, 7]),
        (
            {"attention_mask": [0, 1, 1, 1, 1], "completion_mask": [0, 0, 0, 1, 1]},
            [6, 7, 0, 0],
            [-100, -100, 0, 0],
        ),
        (
            {"assistant_masks": [0, 1, 1, 0, 0], "labels": [1, 2, -100, 4, 5]},
            [5, 6, 7, 0, 0],
            [-100, 2, -100, -100, -100],
        ),
    ],
)
def test_masks_beside_ids_wherever_they_first_appear(columns, ids, labels):
    data = prepared(
        [{"input_ids": [3, 4]}] * 100 + [{"input_ids": [5, 6, 7, 0, 0], **columns}],
        tokenizer_for(None),
    )
    assert (data.train[-1].input_ids.tolist(), data.train[-1].labels.tolist()) == (ids, labels)


def test_late_columns_are_used_and_unused_ones_named_in_one_note():
    rows = [{"prompt": "One?", "completion": "1", "id": 1}] * 100
    rows.append(
        {
            "prompt": "Two?",
            "completion": [said("assistant", "2", score=1)],
            "system": "In French.",
            "rejected": "3",
            "blank": "",
        }
    )
    tokenizer = tokenizer_for(template())
    data = prepared(rows, tokenizer)
    assert "In French." in tokenizer.decode(data.train[-1].input_ids)
    assert data.notes == ["data.train: not used: id, rejected, score in assistant messages."]
    with pytest.raises(UserError, match="line 101: field videos"):
        prepared([*rows[:100], rows[0] | {"videos": ["a.mp4"]}], tokenizer)


@pytest.mark.parametrize("text", ["", template()])
def test_typed_special_tokens_stay_text_unless_they_are_to_be_parsed(text):
    rows, tokenizer = [{"prompt": "Say", "completion": "a <s>x</s> b"}], tokenizer_for(text or None)
    parsed, kept = prepared(rows, tokenizer, special_tokens="parse"), prepared(rows, tokenizer)
    assert (
        "typed special token" in kept.notes[0] and 1 in parsed.train[0].labels and not parsed.notes
    )
    labels = [label for label in kept.train[0].labels.tolist() if label != -100]
    assert len(labels) == 13 and tokenizer.decode(labels[:-1]) == "a <s>x</s> b"


def test_a_held_out_file_in_the_training_folder_is_not_trained_on():
    Path("data").mkdir()
    for name in "a", "held":
        write_rows(f"data/{name}.jsonl", [{"text": name}])
    data = prepared([], tokenizer_for(None), train="data", eval="data/held.jsonl")
    assert [example.origin for example in data.train] == [
        "a.jsonl line 1"
    ] and "held.jsonl is left out" in data.notes[0]


def test_a_zeroed_cache_is_made_anew_and_a_comment_does_not_outdate_it(tmp_path):
    expected = prepared([{"text": "some text"}], tokenizer_for(None)).train[0].input_ids.tolist()
    [ids] = tmp_path.glob("cache/data/*/input_ids.field")
    ids.write_bytes(bytes(ids.stat().st_size))
    assert (
        prepared([{"text": "some text"}], tokenizer_for(None)).train[0].input_ids.tolist()
        == expected
    )
    for name, code in {"a": "x = 1", "b": '"""Said."""\n\nx = 1  # why', "c": "x = 2"}.items():
        Path(name).write_text(code)
    assert (
        syntax_digest(tmp_path / "a")
        == syntax_digest(tmp_path / "b")
        != syntax_digest(tmp_path / "c")
    )


def test_a_run_of_format_1_keeps_its_rows_and_has_none_refused():
    text, row = (
        template(f"{{{{ m.content if loop.last else {CUT} }}}}"),
        THINKING | {"label": False},
    )
    samples, notes = learnt([row], text, rules=Rules.SAME_ROWS)
    assert (
        samples == [["Yes<|stop|>", "<think>Heavy.</think>No<|stop|>"]]
        and "leaves out reasoning" in notes
    )


def test_deepspeeds_keys_without_their_prefix_and_axolotls_counts_per_epoch():
    zero = {
        "stage": 3,
        "max_live_parameters": 0,
        "max_reuse_distance": 7,
        "gather_16bit_weights_on_model_save": True,
    }
    assert (
        load_recipe(
            "quickstart", [f"zero.config={json.dumps({'zero_optimization': zero})}"]
        ).zero.reuse_distance
        == 7
    )
    for key in "saves_per_epoch", "evals_per_epoch":
        with pytest.raises(
            UserError, match=f"counts steps: sequences / train.global_batch / {key}"
        ):
            load_recipe("quickstart", [f"{key}=2"])


def drawn_template(draw):
    """Each choice is a habit of some publisher's template."""
    last = "loop.last"
    content = draw.choice(["m.content", "m.content | trim", CUT, f"m.content if {last} else {CUT}"])
    if draw.random() < 0.2:
        content = f"({content}) if m.role != '{draw.choice(['system', 'system', 'tool'])}' else ''"
    key, when = (
        draw.choice(["reasoning_content", "thinking", "nothing"]),
        draw.choice(["true", last]),
    )
    thought = f"{{% if m.{key} and {when} %}}<|think|>{{{{ m.{key} }}}}<|answer|>{{% endif %}}"
    calls = draw.choice(
        [CALLS, CALLS, CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), ""]
    )
    body = draw.choice(
        [f"{{{{ {content} }}}}{calls}"] * 3
        + [f"{calls}{{{{ '' if m.tool_calls else {content} }}}}"]
    )
    ending = draw.choice(
        [
            "<|stop|>",
            "<|stop|>\n",
            "<|end|><|stop|>",
            " </s>",
            "\n\n",
            "",
            f"{{{{ '<|stop|>' if {last} else '<|end|>' }}}}",
        ]
    )
    opening = draw.choice(
        [
            "<|go|>{{ m.role }}> ",
            "[{{ m.role | upper }}]\n",
            "{{ {'assistant': '<|bot|>'}.get(m.role, '<|other|>') }}",
        ]
    )
    prompt = draw.choice([opening, opening, opening + "<|think|>", ""]).replace(
        "m.role", "'assistant'"
    )
    head = draw.choice(["", "{{ tools | tojson if tools }}", "{{ messages | length }}"])
    text = f"{head}{{% for m in messages %}}{opening}{thought}{body}{ending}{{% endfor %}}"
    text += f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}" if prompt else ""
    return text, [
        "</s>",
        *(stop for stop in ("<|stop|>", "<|other|>") if stop in text and draw.random() < 0.7),
    ]


def drawn_chat(draw):
    numbers = iter(range(99))

    def word(owner):
        return draw.choice(["{}", " {}\n", 'é "{}" 5']).format(f"{owner}{next(numbers)}x")

    messages = [said("system", word("S"))] if draw.random() < 0.4 else []
    for _ in range(draw.randint(1, 3)):
        messages.append(said("user", word("U")))
        if draw.random() < 0.3:
            turn, count = calling(word("C"), draw.choice([None, word("A")])), draw.randint(1, 2)
            turn["tool_calls"] += calling(word("C"))["tool_calls"] * (count - 1)
            messages += [turn, *(said("tool", word("T")) for _ in range(count))]
        ways = [
            {},
            {},
            {},
            {"reasoning_content": word("R")},
            {"content": f"<think>{word('R')}</think>{word('A')}"},
            {"weight": 0},
        ]
        messages.append(said("assistant", word("A")) | draw.choice(ways))
    return {"messages": messages, "tools": TOOLS}


@pytest.mark.parametrize("seed", range(12))
def test_no_content_is_lost_unsaid_and_no_one_elses_is_supervised(seed):
    draw, accepted = random.Random(seed), 0
    for _ in range(30):
        (text, stops), row = drawn_template(draw), drawn_chat(draw)
        tokenizer = tokenizer_for(text, stops)
        try:
            data = prepared([row], tokenizer, stops)
        except UserError as error:
            assert "leaves" in str(error) or "no row with a supervised" in str(error), (text, row)
            continue
        accepted += 1
        assert faults_in(data, tokenizer, row, stops) == [], (text, stops, row)
    assert accepted >= 8


@pytest.fixture
def turns_role(monkeypatch):
    """Adds the role `turns` as docs/extending.md says."""
    read_chat = ConversationReader._read_chat

    def read_turns(self, role, value, column):
        if role != "turns":
            return read_chat(self, role, value, column)
        return [said(("user", "assistant")[index % 2], text) for index, text in enumerate(value)]

    monkeypatch.setitem(known_layouts.USUAL_NAMES, "turns", ["turns"])
    monkeypatch.setitem(known_layouts.KIND_BY_ROLE, "turns", "chat")
    monkeypatch.setattr(known_layouts, "SUPERVISED", [("turns",), *known_layouts.SUPERVISED])
    monkeypatch.setattr(ConversationReader, "_read_chat", read_turns)


@pytest.mark.parametrize("supervise", ["answers", "chats", "all"])
def test_a_new_chat_role_is_learnt_as_messages_are(turns_role, supervise):
    turns = [{"turns": ["Why?", "So."]}, {"turns": ["Why?"], "completion": "Thus."}]
    messages = [chat(said("assistant", "So.")), chat(completion="Thus.")]
    assert learnt(turns, supervise=supervise) == learnt(messages, supervise=supervise)


@pytest.mark.parametrize("role", ["messages", "turns"])
def test_an_empty_chat_is_a_bad_row_in_any_role(turns_role, role):
    with pytest.raises(UserError, match=f"field {role}: has no messages"):
        learnt([{role: []}])
