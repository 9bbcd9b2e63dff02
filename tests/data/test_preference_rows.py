"""Pairs and labelled rows, in the layouts of other tools. The rows are model-written."""

import csv
import json
import random

import pytest
import transformers as hf
from models import LLAMA, write_rows
from support.chats import supervised_runs, tokenizer_for

from safetune.data.load import DataRequest, load_data
from safetune.data.preview import preview
from safetune.errors import UserError
from safetune.execution.batching import Batching
from safetune.modalities import modality_of
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Recipe

TEMPLATE = "{% for m in messages %}<|go|>{{ m.role }}>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|go|>assistant>{% endif %}"


def said(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def shared(*texts):
    return [
        {"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]}
        for m in said(*texts)
    ]


GOOD, BAD = said("Yes", first="assistant"), said("No", first="assistant")
ASKED = said("Hi", "Hello", "Why?")
TEXTS = {"chosen": "Yes", "rejected": "No"}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(rows, kind, template=TEMPLATE, labels=(), **options):
    tokenizer = tokenizer_for(template)
    data = {"train": write_rows("rows.jsonl", rows) if isinstance(rows, list) else rows} | options
    objective = {"kind": kind} | ({"labels": list(labels)} if labels else {})
    recipe = Recipe.model_validate(
        {"model": {"path": "unused"}, "data": data, "objective": objective}
    )
    problem = {"reward": "regression", "classify": "single_label_classification"}.get(kind)
    encoder = modality_of(hf.LlamaConfig(**LLAMA, problem_type=problem)).encoder_for(
        recipe.objective
    )
    return load_data(DataRequest(recipe, tokenizer, len(tokenizer), encoder=encoder)), tokenizer


def sides(rows, kind="dpo", **options):
    """Of every row: each sequence's text and its supervised runs."""
    data, tokenizer = read(rows, kind, **options)
    return [
        (tokenizer.decode(e.input_ids), supervised_runs(e, tokenizer))
        for row in data.train
        for e in row.sequences
    ]


def in_chat(context):
    return [
        (f"{context}<|go|>assistant>{answer}</s>", [f"{answer}</s>"]) for answer in ("Yes", "No")
    ]


LONG = in_chat("<|go|>user>Hi</s><|go|>assistant>Hello</s><|go|>user>Why?</s>")
SHORT = in_chat("<|go|>user>Why?</s>")
LAYOUTS = {
    "TRL, explicit": ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, LONG),
    "TRL, implicit": ({"chosen": ASKED + GOOD, "rejected": ASKED + BAD}, LONG),
    "the prompt's text beside whole chats": (
        {
            "prompt": "Why?",
            "chosen": ASKED + GOOD,
            "rejected": ASKED + BAD,
            "messages": ASKED + GOOD,
        },
        LONG,
    ),
    "the prompt's messages twice": (
        {"prompt": ASKED, "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        LONG,
    ),
    "Axolotl, one message": ({"messages": ASKED, "chosen": GOOD[0], "rejected": BAD[0]}, LONG),
    "LLaMA-Factory, ShareGPT": (
        {"conversations": shared("Hi", "Hello", "Why?")}
        | {k: {"from": "gpt", "value": v} for k, v in TEXTS.items()},
        LONG,
    ),
    "LLaMA-Factory, Alpaca": (
        {"instruction": "Why?", "input": "", "history": [["Hi", "Hello"]]} | TEXTS,
        LONG,
    ),
    "OpenAI": (
        {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD},
        LONG,
    ),
    "JSON in cells": (
        {"prompt": json.dumps(ASKED), "chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
        LONG,
    ),
    "text": ({"Prompt": "Why?"} | TEXTS, SHORT),
    "Argilla": (
        {"instruction": "Why?", "chosen_response": "Yes", "rejected_response": "No"},
        SHORT,
    ),
    "Orca": (
        {"system": "Be", "question": "Why?"} | TEXTS,
        in_chat("<|go|>system>Be</s><|go|>user>Why?</s>"),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_pair_supervises_its_last_answers_alone(name):
    row, expected = LAYOUTS[name]
    assert sides([row]) == sides([row], "kto") == expected
    assert [text for text, _ in sides([row], "reward")] == [text for text, _ in expected]
    assert [each.targets["label"] for each in read([row], "kto")[0].train] == [1, 0]
    if "TRL" in name or "Factory" in name or name in ("text", "Axolotl, one message"):
        with pytest.raises(UserError, match=r"Set objective\.kind to dpo"):
            read([row], "sft")


def test_plain_text_with_a_prompt_of_its_own_or_a_shared_beginning():
    expected = [("It is blue</s>", [" blue</s>"]), ("It is grey</s>", [" grey</s>"])]
    assert (
        sides([{"prompt": "It is", "chosen": " blue", "rejected": " grey"}], template=None)
        == expected
    )
    assert sides([{"chosen": "It is blue", "rejected": "It is grey"}]) == expected
    slots = {"what": "It", "chosen": " blue", "rejected": " grey"}
    assert sides([slots], template=None, prompt_template="{what} is") == expected


def test_a_whole_chat_beside_a_pair_is_still_learnt_under_sft():
    data, _ = read([LAYOUTS["the prompt's text beside whole chats"][0]], "sft")
    assert "not used: prompt, chosen, rejected" in data.notes[0]


UNPAIRED = [
    {"prompt": ASKED, "completion": BAD, "label": False},
    {"messages": ASKED + BAD, "label": "FALSE"},
    {"conversations": shared("Hi", "Hello", "Why?", "No"), "kto_tag": 0},
    {"instruction": "Why?", "history": [["Hi", "Hello"]], "output": "No", "kto_tag": 0.0},
]


@pytest.mark.parametrize("row", UNPAIRED)
def test_an_unpaired_row_has_a_verdict(row):
    assert sides([row], "kto") == LONG[1:] and read([row], "kto")[0].train[0].targets == {
        "label": 0
    }
    with pytest.raises(UserError, match=r"objective\.kind: kto"):
        read([row], "sft")


def test_truncation_treats_both_answers_alike_and_pairs_that_teach_nothing_are_counted():
    pairs = [
        ("ab", "cdefghijkl", "x"),
        ("ab", "x", "cdefghijkl"),
        ("ab", "c", "c"),
        ("ab", "cdefghi", "cdefghj"),
    ]
    rows = [
        dict(zip(("prompt", "chosen", "rejected"), pair, strict=True))
        for pair in [*pairs, ("abcdefg", "h", "i")]
    ]
    options = {"template": None, "max_length": 6}
    cut = [runs for _, runs in sides(rows, too_long="truncate", **options)]
    assert cut == [
        ["cdef"],
        ["x</s>"],
        ["x</s>"],
        ["cdef"],
        ["c</s>"],
        ["c</s>"],
        ["cdef"],
        ["cdef"],
    ]
    notes = " ".join(read(rows, "dpo", too_long="truncate", **options)[0].notes)
    assert "identical, and so teach nothing: 1 (first: rows.jsonl line 3)" in notes
    assert "differ only after 6 tokens, and so teach nothing: 1 (first: rows.jsonl line 4)" in notes
    assert "no supervised token within 6 tokens: 1 (first: rows.jsonl line 5)" in notes
    assert [text for text, _ in sides(rows, too_long="drop", **options)] == ["abc</s>"] * 2


def test_labels_are_numbered_alike_however_they_are_spelt_or_ordered():
    def numbered(values, **options):
        data, _ = read([{"text": "a", "label": value} for value in values], "classify", **options)
        return list(data.labels), [row.targets["label"] for row in data.train]

    assert numbered(["yes", "No", " Yes ", "NO"]) == (["No", "yes"], [1, 0, 1, 0])
    assert numbered([10, "2", 2.0, "1.0"]) == (["1", "2", "10"], [2, 1, 1, 0])
    assert numbered(["caf\xe9 bar", "cafe\u0301\xa0bar", "pub"]) == (["café bar", "pub"], [0, 0, 1])
    assert numbered([True, "FALSE"]) == (["false", "true"], [1, 0])
    assert numbered([1, 0, "1"], labels=["good", "bad"]) == (["good", "bad"], [1, 0, 1])
    assert numbered(["bad.", "good", "\uff42ad", "Bad", "U.S."]) == (
        ["Bad", "good", "U.S."],
        [0, 1, 0, 0, 2],
    )
    assert numbered(["\uff11", "2.00E+00", "02"]) == (["1", "02", "2"], [0, 2, 1])
    assert numbered(["2,0", "1,0"]) == (["1", "2"], [1, 0])
    assert numbered(["1.10", "1.1", "1.0"], labels=["1.0", "1.1", "1.10"]) == (
        ["1.0", "1.1", "1.10"],
        [2, 1, 0],
    )
    with pytest.raises(
        UserError, match="has the label 1, and"
    ):  # a name that is not listed, and no place
        numbered(["good", "bad", "1"], labels=["good", "bad"])


@pytest.mark.parametrize(("last", "rows"), [("Total,3", 2), ("Total,2", 3), ("More,3", 3)])
def test_a_spreadsheets_total_is_no_row(tmp_path, last, rows):
    (tmp_path / "rows.csv").write_text(f"text,label\nOne,1\nTwo,2\n{last}\n")
    assert len(read("rows.csv", "classify")[0].train) == rows


def test_a_spreadsheet_of_pairs_with_a_title_and_semicolons():
    with open("pairs.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["My pairs"], ["Prompt", "Chosen", "Rejected"], ["Why?", "Yes", "No"]]
        )
    assert sides("pairs.csv") == SHORT


REFUSED = [
    (
        "dpo",
        [{"prompt": "a", "completion": "b"}],
        "a row is one of: prompt \\+ chosen \\+ rejected",
    ),
    ("dpo", [{"prompt": "a", "chosen": "b", "rejected": " "}], "line 1: field rejected: is empty"),
    ("dpo", [{"chosen": said("a", "b"), "rejected": said("c", "d")}], "no prompt comes before it"),
    (
        "dpo",
        [{"chosen": said("a", "b"), "rejected": said("a", "b", "c")}],
        "field rejected: does not end with",
    ),
    (
        "dpo",
        [{"prompt": str(ASKED), "chosen": str(GOOD), "rejected": str(BAD)}],
        "messages that are not JSON",
    ),
    (
        "dpo",
        [{"query": "a", "chosen": "b", "rejected": "c"}],
        "data.columns.prompt, or add query to data.ignore",
    ),
    ("kto", [{"prompt": "a", "completion": "b", "label": "maybe"}], "Write true or false"),
    ("kto", [{"messages": said("a", "b", "c"), "label": True}], "does not end with an assistant"),
    ("classify", [{"text": "a", "label": "x"}], "every row has the label x"),
    ("classify", [{"text": "a", "label": 0.5}], "is a fraction"),
    ("classify", [{"text": "a", "label": ["x", "y"]}], "a row has one label"),
    ("classify", [{"text": "a", "label": "x"}, {"text": "b"}], "line 2: field label: is missing"),
    ("sft", [{"sentence": "a", "label": "x"}], "needs objective.kind: classify"),
]


@pytest.mark.parametrize(("kind", "rows", "message"), REFUSED)
def test_it_is_refused(kind, rows, message):
    with pytest.raises(UserError, match=message):
        read(rows, kind)


def test_a_held_out_label_that_training_lacks_is_refused():
    with pytest.raises(UserError, match=r"data\.eval: has the label yess.*yes"):
        rows = [{"text": "a", "label": "yes"}, {"text": "b", "label": "no"}]
        read(rows, "classify", eval=write_rows("held.jsonl", [{"text": "c", "label": "yess"}]))


def test_preview_shows_both_sides(capsys):
    data, tokenizer = read([LAYOUTS["text"][0]], "dpo")
    preview(data, tokenizer, None, False)
    text = capsys.readouterr().out
    assert (
        text.index("line 1, chosen")
        < text.index("⟦Yes</s>⟧")
        < text.index("line 1, rejected")
        < text.index("⟦No</s>⟧")
    )
    preview(data, tokenizer, None, True)
    assert (
        tokenizer.decode(json.loads(capsys.readouterr().out)["rejected"]["input_ids"])
        == SHORT[1][0]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.beta=0.2", "beta has no meaning with kind: sft"),
        ("objective.kind=orpo objective.label_smoothing=0.1", "label_smoothing has no meaning"),
        ("objective.kind=dpo data.packing=true", "takes no packs"),
        ("objective.kind=kto train.global_batch=1", "two or more"),
        ("objective.kind=reward adapter.method=prompt", "cannot save"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", overrides.split())


def test_each_objective_has_a_rate_of_its_own_unless_one_is_given(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "{model: {path: a}, data: {train: b}, output: 'lr${train.lr}'}"
    )
    given = [
        [],
        ["objective.kind=dpo"],
        ["objective.kind=dpo", "adapter.method=none"],
        ["objective.kind=dpo", "train.lr=2e-4"],
    ]
    recipes = [load_recipe("job.yaml", overrides) for overrides in given]
    assert [recipe.train.lr for recipe in recipes] == [2e-4, 2e-5, 1e-6, 2e-4] and recipes[
        1
    ].output == "lr2e-05"


def test_labels_in_a_recipe_stay_as_they_are_typed():
    for overrides in (
        ["objective={kind: classify, labels: [no, Yes, 3]}"],
        ["objective.kind=classify", "objective.labels=[no, Yes, 3]"],
    ):
        assert load_recipe("quickstart", overrides).objective.labels == ["no", "Yes", "3"]


def test_no_micro_batch_of_pairs_has_more_tokens_at_once_than_the_planned_worst():
    draw = random.Random(0)
    for _ in range(300):
        longest, count, ranks = draw.randint(2, 40), draw.randint(1, 20), draw.randint(1, 3)
        batching = Batching(
            None,
            draw.randint(0, 150),
            draw.random() < 0.5,
            sequences=2,
            may_split_pairs=draw.random() < 0.5,
        )

        def size(pair, batching=batching):
            return sum(pair) if batching.padding_free else 2 * max(pair)

        def at_once(part, apart, batching=batching):
            groups = (
                list(zip(*part, strict=True))
                if apart
                else [[side for pair in part for side in pair]]
            )
            return max(
                sum(group) if batching.padding_free else len(group) * max(group) for group in groups
            )

        worst = [
            [(n, n) for n in lengths] for lengths in batching.worst_cases(count, ranks, longest)
        ]
        planned = max(at_once(part, batching.splits_pairs(size(part[0]))) for part in worst)
        pairs = [
            (draw.randint(1, longest), draw.choice([longest, draw.randint(1, longest)]))
            for _ in range(count)
        ]
        for step in batching.split(list(map(size, pairs)), ranks):
            parts = [[pairs[index] for index in part] for part in step if part]
            apart = any(batching.splits_pairs(size(pair)) for part in parts for pair in part)
            slack = (
                1 if batching.padding_free else 2 * len(pairs)
            )  # the worst case has sides of one whole length
            assert all(at_once(part, apart) <= planned + slack for part in parts)
