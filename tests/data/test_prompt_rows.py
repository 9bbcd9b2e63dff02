"""Rows of prompts, whose answers the model writes itself. The rows are model-written."""

from pathlib import Path

import pytest
from models import write_rows
from support.chats import tokenizer_for

from safetune.data.encode.prompts import PromptEncoder
from safetune.data.load import DataRequest, load_data
from safetune.data.sample import IGNORE
from safetune.errors import UserError
from safetune.recipe.schema import Recipe

TEMPLATE = "{% for m in messages %}<|go|>{{ m.role }}>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|go|>assistant>{% endif %}"
ASKED = [{"role": "user", "content": "2+2?"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "4"}]
IN_CHAT = "<|go|>user>2+2?</s><|go|>assistant>"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(rows, template=TEMPLATE, new_tokens=8, **options):
    tokenizer = tokenizer_for(template)
    data = {"train": write_rows("rows.jsonl", rows) if isinstance(rows, list) else rows} | options
    objective = {"kind": "grpo", "rewards": ["json"], "max_new_tokens": new_tokens}
    recipe = Recipe.model_validate({"model": {"path": "x"}, "data": data, "objective": objective})
    request = DataRequest(recipe, tokenizer, len(tokenizer), encoder=PromptEncoder)
    return load_data(request), tokenizer


@pytest.mark.parametrize(
    ("row", "prompt", "columns"),
    [
        ({"prompt": "2+2?"}, "2+2?", {}),
        ({"prompt": ASKED, "tests": [1, {"a": None}]}, ASKED, {"tests": [1, {"a": None}]}),
        ({"prompt": "2+2?", "answer": 4}, "2+2?", {"answer": 4, "completion": 4}),
        ({"prompt": "2+2?", "label": False}, "2+2?", {"label": False}),
        (
            {"problem": "2+2?", "solution": ["4"]},
            "2+2?",
            {"problem": "2+2?", "solution": ["4"], "completion": ["4"]},
        ),
        ({"messages": ASKED, "level": 1.5}, ASKED, {"level": 1.5}),
        ({"messages": ANSWERED}, ASKED, {"completion": "4"}),
        ({"messages": ANSWERED, "answer": "four"}, ASKED, {"answer": "four", "completion": "four"}),
    ],
)
def test_the_model_sees_only_the_prompt_and_rewards_get_the_rest(row, prompt, columns):
    data, tokenizer = read([row])
    [example] = data.train
    assert tokenizer.decode(example.input_ids) == IN_CHAT
    assert set(example.labels) == {IGNORE}
    assert (example.prompt_row.prompt, example.prompt_row.columns) == (prompt, columns)
    assert data.notes == []


def test_a_prompt_without_a_template_gets_no_end_token():
    Path("rows.csv").write_text("ask,gold\n2+2=,04\n")
    data, tokenizer = read("rows.csv", None, columns={"prompt": "ask", "completion": "gold"})
    assert tokenizer.decode(data.train[0].input_ids).removeprefix("<s>") == "2+2="
    assert data.train[0].prompt_row.columns["completion"] == "04"


def test_a_row_keeps_its_place_when_others_are_held_out_or_too_long():
    rows = [{"prompt": f"Say {number}.", "number": number} for number in range(12)]
    rows[3] = {"prompt": "Long. " * 9, "only_here": 1}
    data, _ = read(rows, eval=0.25, max_length=50, too_long="drop")
    kept = [example.prompt_row for example in (*data.train, *data.eval)]
    assert sorted(row.place for row in kept) == [0, 1, 2, *range(4, 12)]
    assert all(row.columns == {"number": row.place, "only_here": None} for row in kept)


def test_a_prompt_must_leave_room_for_its_answer():
    data, _ = read([{"prompt": "2+2?"}])
    length = len(data.train[0].input_ids)
    assert data.longest == length + 8
    assert read([{"prompt": "2+2?"}], max_length=length + 8)[0].longest == length + 8
    with pytest.raises(UserError, match=rf"max_length to {length + 9}.*objective.max_new_tokens"):
        read([{"prompt": "2+2?"}], new_tokens=9, max_length=length + 8)


def test_another_right_answer_is_other_data():
    one, _ = read([{"prompt": "2+2?", "answer": 4}])
    other, _ = read([{"prompt": "2+2?", "answer": 55}])
    assert one.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "What is it?", "images": ["a.png"]}, "holds media"),
        ({"messages": ANSWERED[1:]}, "line 1"),
        ({"number": 1}, "a row is one of"),
    ],
)
def test_rows_that_cannot_be_answered_are_refused(row, message):
    with pytest.raises(UserError, match=message):
        read([row])
