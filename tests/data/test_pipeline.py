"""One way from a row to its tokens, for every objective, modality and command.

The rows are model-written.
"""

import itertools
import json
import random
import stat
from functools import cache
from pathlib import Path

import datasets
import families
import numpy as np
import pytest
import transformers as hf
from models import write_model, write_rows
from PIL import Image
from support import seeing
from support.chats import supervised_runs
from support.drawn_rows import FORMATS, draw_rows, said, save_rows
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from safetune.checkpoint.identity import identity_of
from safetune.checkpoint.resume import read_data_of
from safetune.cluster.gpus import cpu_ranks
from safetune.data.encode import tokenize
from safetune.data.encode.questions import typed_question
from safetune.data.in_memory import with_rows_written
from safetune.data.preview import preview
from safetune.data.sample import Sample
from safetune.data.schemas.schema import Schema
from safetune.errors import UserError
from safetune.jobs.judge import prompt_groups
from safetune.recipe.load import load_recipe
from safetune.recipe.versions import Rules
from safetune.resolve.inputs import read_data
from safetune.resolve.job import resolve
from safetune.results.answers import checked_prompt, file_questions

TURNS = "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
OPEN = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
TEMPLATES = {
    "whole": (
        "{% if tools %}<|go|>tools\n{{ tools | tojson(ensure_ascii=True) }}<|stop|>\n{% endif %}"
    )
    + TURNS
    + OPEN,
    "no tools": TURNS + OPEN,
    "own system": "<|go|>system\nHelp<|stop|>\n"
    + TURNS
    + OPEN,  # whose start token is its role token, as SmolLM2's is
    "no system": TURNS.replace("in messages", "in messages if m.role != 'system'") + OPEN,
    "refuses a system": "{{ raise_exception('No') if messages[0].role == 'system' }}"
    + TURNS
    + OPEN,
    "opens reasoning": TURNS + OPEN.replace("\n", "\n<think>\n"),
    "none": None,
}
WORDS = [
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[PAD]",
    "is",
    "it",
    "red",
    "yes",
    "no",
    "[",
    "]",
    "SEP",
    "a",
    "b",
    "c",
]


def with_tokenizer(folder, backend, **tokens):
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, **tokens).save_pretrained(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The folder of a tiny model, by the name of its template or of its family."""

    @cache
    def written(name):
        folder = tmp_path_factory.mktemp("base") / "base"
        if name in ("qwen2_5_vl", "llava", "gemma3"):
            assert not families.write_family(name, folder, depth=2, reads="images")
            return folder
        write_model(name if name in ("bert", "t5") else "llama", folder)
        if name == "bert":
            backend = Tokenizer(
                models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]")
            )
            backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            frames = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
            backend.post_processor = processors.TemplateProcessing(
                *frames, [("[CLS]", 1), ("[SEP]", 2)]
            )
            names = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad")}
            with_tokenizer(
                folder, backend, model_input_names=["input_ids", "token_type_ids"], **names
            )
        elif name == "t5":
            pieces = [
                ("<pad>", 0),
                ("<unk>", 0),
                ("</s>", 0),
                *((each, -1) for each in "▁abcs</>#:UerAitn"),
            ]
            backend = Tokenizer(models.Unigram(pieces, 1))
            backend.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            )
            backend.post_processor = processors.TemplateProcessing(
                "$A </s>", special_tokens=[("</s>", 2)]
            )
            backend.decoder = decoders.Metaspace()
            with_tokenizer(folder, backend, unk_token="<unk>", eos_token="</s>", pad_token="<pad>")
        else:
            tokenizer = hf.AutoTokenizer.from_pretrained(folder)
            tokenizer.add_tokens(["<|go|>", "<|stop|>"], special_tokens=True)
            tokenizer.chat_template = TEMPLATES[name]
            if name == "own system":
                tokenizer.bos_token = "<|go|>"
            tokenizer.save_pretrained(folder)
        return folder

    return written


@pytest.fixture
def read(base, tmp_path, monkeypatch):
    """The job and its data, as `train` and `preview` have them."""
    monkeypatch.chdir(tmp_path)
    seeing.picture(0).save("a.png")

    def read(rows, kind="sft", model="whole", **data):
        train = (
            write_rows("rows.jsonl", rows)
            if isinstance(rows, list) and isinstance(rows[0], dict)
            else rows
        )
        values = {
            "model": {"path": str(base(model))},
            "objective": {"kind": kind},
            "data": {"train": train} | data,
        }
        job = resolve(load_recipe(values), cpu_ranks(1))
        found = read_data(job, False)
        return job.with_data(found), found

    return read


def sequences(row):
    return row.sequences if isinstance(row, Sample) else [row]


def texts(job, data):
    return [job.tokenizer.decode(each.input_ids) for row in data.train for each in sequences(row)]


def prompts(job, path):
    """What `generate --input` gives the model."""
    asked = [side for question in file_questions(job, path) for side in question.sides()]
    return [checked_prompt(job, side).input_ids.tolist() for side in asked]


def lines(corpus):
    return [int(row.origin.split()[-1]) for row in corpus]


@pytest.mark.parametrize("seed", range(2, 5))
def test_every_piece_reaches_the_tokens_once_and_every_command_has_the_same_prompt(
    read, capsys, seed
):
    draw = random.Random(seed)
    objectives_on_images = itertools.cycle(["sft", "dpo", "orpo", "kto", "reward", "classify"])
    for number in range(24):
        sees = number % 3 == 0
        if sees:
            drawn = draw_rows(draw, [next(objectives_on_images)], "a.png")
        else:
            drawn = draw_rows(draw)
        path = save_rows(drawn.rows, f"{number}.{draw.choice(FORMATS)}")
        model = draw.choice(list(TEMPLATES))
        if sees:  # transformers gives Qwen2.5-VL no head
            model = "gemma3" if drawn.objective in ("reward", "classify") else "qwen2_5_vl"
        job, data = read(path, drawn.objective, model, columns=drawn.columns, eval=path)
        case, trained = (model, path, drawn), sequences(data.train[0])

        for side, answer in zip(trained, drawn.answers, strict=True):
            text = job.tokenizer.decode(side.input_ids).replace("\\u003c", "<")
            others = set(drawn.answers) - {answer}
            assert all(text.count(word) == 1 for word in [*drawn.asked, answer]), case
            assert not any(word in text for word in others), case
            assert job.tokenizer.convert_tokens_to_ids("<s>") not in side.input_ids[1:], case
            assert len(side.media.images if side.media else ()) == sees, case

        preview(data, job.tokenizer, 1, as_json=True)
        shown = json.loads(capsys.readouterr().out)
        ids, given = trained[0].input_ids.tolist(), prompts(job, path)
        assert (
            shown.get("chosen", shown)["input_ids"]
            == ids
            == sequences(data.eval[0])[0].input_ids.tolist()
        ), case
        if job.modality.generates:
            supervised = trained[0].labels != -100
            answer_start = np.flatnonzero(supervised[1:] & ~supervised[:-1])[-1] + 1
            assert given[0] == ids[:answer_start], case
            assert drawn.answers[0] in supervised_runs(trained[0], job.tokenizer)[-1], case
        else:
            assert given[: len(trained)] == [side.input_ids.tolist() for side in trained], case
        if drawn.objective in ("sft", "dpo"):
            assert prompt_groups(job, data.eval)[0].prompt.input_ids.tolist() == given[0], case


def turn(role, text):
    return f"<|go|>{role}\n{text}<|stop|>\n"


ASKED, GOOD, BAD = said("user", "Why?"), said("assistant", "Yes"), said("assistant", "No")
SIDES = [turn("user", "Why?") + turn("assistant", answer) for answer in ("Yes", "No")]
PAIR = {"chosen": "Yes", "rejected": "No"}


@pytest.mark.parametrize("kind", ["dpo", "reward"])
@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [ASKED, GOOD]} | PAIR, {}),
        ({"prompt": "Why?", "chosen": [ASKED, GOOD], "rejected": [BAD]}, {}),
        ({"messages": [ASKED, GOOD], "other": "No"}, {"chosen": "messages", "rejected": "other"}),
        ({"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]}, {}),
    ],
)
def test_each_side_has_the_question_once_and_only_its_own_answer(read, kind, row, columns):
    assert texts(*read([row], kind, columns=columns)) == SIDES


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "answer", [json.dumps(GOOD), json.dumps([GOOD]), '{"name": "Bo", "role": "user"}']
)
def test_an_answer_that_is_json_is_learnt_as_written(read, answer, ending):
    path = save_rows([{"prompt": "Why?", "chosen": answer, "rejected": "No"}], f"rows.{ending}")
    assert texts(*read(path, "dpo")) == [SIDES[0].replace("Yes", answer), SIDES[1]]


@pytest.mark.parametrize(
    ("model", "template"), [("whole", "auto"), ("whole", "none"), ("own system", "auto")]
)
def test_rows_that_were_templated_beforehand_are_taken_as_they_are(read, model, template):
    prompt = turn("user", "Why?") + "<|go|>assistant\n"
    rows = [{"prompt": prompt, "chosen": "Yes<|stop|>\n", "rejected": "No<|stop|>\n"}]
    job, data = read(rows, "dpo", model, template=template)
    expected = job.tokenizer([side.rstrip() for side in SIDES]).input_ids
    assert [side.input_ids.tolist() for side in data.train[0].sequences] == expected
    assert prompts(job, "rows.jsonl") == [job.tokenizer(prompt).input_ids]
    assert (
        read([{"text": SIDES[0]}], "sft", model, template=template)[1].train[0].input_ids.tolist()
        == expected[0]
    )
    with pytest.raises(UserError, match=r"data\.template: none"):
        read(rows, "dpo", template="default")


@pytest.mark.parametrize(
    ("model", "template"), [("whole", "auto"), ("whole", "none"), ("none", "auto"), ("t5", "auto")]
)
@pytest.mark.parametrize("text", ["<s>a</s>", "<s>a</s> b", "a </s> b", "</s> a"])
def test_a_typed_special_token_is_text_in_training_and_in_a_prompt(read, model, template, text):
    job, data = read([{"prompt": text, "completion": text}], model=model, template=template)
    row, asked = data.train[0], checked_prompt(job, typed_question(text, None)).input_ids.tolist()
    answer = row.labels[row.labels != -100][:-1].tolist()
    assert job.tokenizer.decode(answer) == text and not {1, 2} & {*answer, *asked[:-1]}
    assert asked == (row.input_ids[: len(asked)] if row.source is None else row.source).tolist()


def test_a_prompt_opens_reasoning_only_if_the_training_rows_had_it(read):
    for answer, ending in (
        ("Yes", "assistant\n"),
        ("<think>\nHm</think>Yes", "assistant\n<think>\n"),
    ):
        job, data = read([{"prompt": "Why?", "completion": answer}], model="opens reasoning")
        [row], [given] = data.train, prompts(job, "rows.jsonl")
        assert given == row.input_ids[row.labels == -100][:-1].tolist() and job.tokenizer.decode(
            given
        ).endswith(ending)


def test_a_token_that_joins_the_prompt_and_the_answer_is_split(read, base, tmp_path):
    write_model("llama", tmp_path / "spaced")
    backend = Tokenizer(
        models.BPE(
            {each: at for at, each in enumerate(["\n", "a", "</s>", " ", ":", " a"])}, [(" ", "a")]
        )
    )
    with_tokenizer(tmp_path / "spaced", backend, eos_token="</s>")
    Path("t.jinja").write_text(
        "{% for m in messages %}: {{ m.content }}</s>{% endfor %}"
        "{{ ': ' if add_generation_prompt }}"
    )
    data = {
        "train": write_rows("rows.jsonl", [{"prompt": "a", "completion": "a"}]),
        "template": "t.jinja",
    }
    job = resolve(load_recipe({"model": {"path": "spaced"}, "data": data}), cpu_ranks(1))
    [row] = read_data(job, False).train
    assert prompts(job, "rows.jsonl") == [[4, 5, 2, 4, 3]]
    assert (row.input_ids.tolist(), row.labels.tolist()) == (
        [4, 5, 2, 4, 3, 1, 2],
        [-100] * 5 + [1, 2],
    )


def test_no_held_out_prompt_is_trained_on(read):
    rows = [{"prompt": f"Say {n % 20}" + " " * (n % 3), "completion": str(n)} for n in range(100)]
    _, data = read(rows, eval=0.2, test=0.1)
    asked = [
        {(line - 1) % 20 for line in lines(part)} for part in (data.train, data.eval, data.test)
    ]
    assert list(map(len, asked)) == [14, 4, 2] and len(set.union(*asked)) == 20

    chats = [
        {"messages": [said("user", f"Say {n}"), GOOD, *[ASKED, BAD] * more]}
        for n in range(20)
        for more in (0, 1)
    ]
    _, data = read(chats, eval=0.25)
    assert not {(line - 1) // 2 for line in lines(data.train)} & {
        (line - 1) // 2 for line in lines(data.eval)
    }
    greeted = [
        {"messages": [said("user", "Hi"), GOOD, said("user", f"Say {n}"), BAD]} for n in range(20)
    ]
    assert len(read(greeted, eval=0.25)[1].eval) == 5
    assert read(rows[:1] * 8, eval=0.25)[1].eval.trained_on == 2


def test_a_held_out_file_is_not_trained_on_and_what_is_not_measured_is_counted(read):
    write_rows("a.jsonl", [{"instruction": f"Say {n}", "output": "a"} for n in range(3)])
    held_out = [
        {"messages": [said("user", text), GOOD]} for text in ("Say 1", "Say 7", "Say" * 30, "Say 8")
    ]
    _, data = read(["a.jsonl", write_rows("b.jsonl", held_out)], eval="b.jsonl", max_length=60)
    assert [row.origin for row in data.train] == [f"a.jsonl line {n}" for n in (1, 2, 3)]
    assert lines(data.eval) == [2, 4] and data.eval.left_out == {"too long": 1, "trained on": 1}


def test_the_rows_that_a_fraction_holds_out_do_not_depend_on_the_length(read):
    rows = [{"prompt": f"Say {n}", "completion": "a" * (n % 2 * 40 + 1)} for n in range(20)]
    whole, short = (
        read(rows, eval=0.3, max_length=limit, too_long="drop")[1].eval for limit in (99, 50)
    )
    assert lines(short) == [line for line in lines(whole) if line % 2]
    assert short.left_out == {"too long": len(whole) - len(short)} and len(short) < len(whole)


@pytest.mark.parametrize(
    ("question", "context", "expected"),
    [
        ("Why?", "Yes", "Why?\n\nYes"),
        ("Add 15 and 2.5 to", 5, "Add 15 and 2.5 to\n\n5"),
        ("Is 'a  cat' red?", "a cat", "Is 'a  cat' red?"),
        ("请翻译你好吗", "你好", "请翻译你好吗"),
    ],
)
def test_a_context_joins_the_question_unless_the_prompt_has_its_words(
    read, question, context, expected
):
    asked = said("user", question)
    sides = [turn("user", expected) + turn("assistant", answer) for answer in ("Yes", "No")]
    assert texts(*read([{"messages": [asked, GOOD], "input": context}])) == sides[:1]
    assert (
        texts(
            *read([{"chosen": [asked, GOOD], "rejected": [asked, BAD], "context": context}], "dpo")
        )
        == sides
    )


@pytest.mark.parametrize(
    ("kind", "label"), [("sft", {}), ("kto", {"label": True}), ("classify", {"label": "x"})]
)
def test_a_response_beside_a_chat_is_its_last_answer(read, kind, label):
    chat = [ASKED, BAD, ASKED]
    rows = [{"messages": chat, "response": "Yes"}, {"messages": [*chat, GOOD], "response": "Yes"}]
    rows += [{"messages": [*chat, GOOD], "response": first} for first in ("No", None)]
    rows = [row | label for row in rows]
    if kind == "classify":
        rows[-1]["label"] = "y"
    job, data = read(rows, kind)
    assert texts(job, data) == [SIDES[1] + SIDES[0]] * 4
    assert len(set(map(tuple, prompts(job, "rows.jsonl")))) == 1

    rows[1]["response"] = "Maybe"
    with pytest.raises(UserError, match=r"line 2: field response: .*data\.ignore"):
        read(rows, kind)
    assert texts(*read(rows[1:], kind, ignore=["response"])) == [SIDES[1] + SIDES[0]] * 3


def test_an_answer_beside_a_chat_may_have_any_name(read):
    assert (
        texts(*read([{"messages": [ASKED], "reply": "Yes"}], columns={"completion": "reply"}))
        == SIDES[:1]
    )


@pytest.mark.parametrize("names", [("question", "sentence"), ("prompt", "text")])
def test_a_classifier_reads_a_question_and_the_text_beside_it(read, names):
    row = dict(zip(names, ["is it red", "yes"], strict=True))
    rows = [row | {"label": label} for label in "xy"]
    job, data = read(rows, "classify", "bert")
    expected = job.tokenizer("is it red", "yes").input_ids
    assert data.train[0].sequences[0].input_ids.tolist() == expected
    assert prompts(job, write_rows("asked.jsonl", [row])) == [expected]
    assert (
        texts(*read(rows, "classify", "bert", columns={"text": names[1]}))
        == ["[CLS] yes [SEP]"] * 2
    )
    stored = Schema("classify", Rules.VERSION_1).match([*names, "label"], {}, None)
    assert stored == {"text": names[1], "label": "label"}


@pytest.mark.parametrize(
    ("model", "row", "column"),
    [
        ("none", {}, "text"),
        ("none", {"prompt": "b"}, "completion"),
        ("t5", {"prompt": "b"}, "completion"),
    ],
)
def test_with_no_template_an_answer_may_end_with_its_end_token(read, model, row, column):
    typed, clean = read([row | {column: "a</s>"}, row | {column: "a"}], model=model)[1].train
    assert typed.labels.tolist() == clean.labels.tolist()


def test_a_trained_greeting_does_not_take_the_chats_that_open_with_it(read):
    hello = {"messages": [said("user", "Hi"), GOOD]}
    chats = [{"messages": [*hello["messages"], said("user", f"Say {n}"), BAD]} for n in range(20)]
    held_out = write_rows("held.jsonl", [hello, chats[0], chats[19]])
    assert lines(read([hello, *chats[:10]], eval=held_out)[1].eval) == [3]
    held_out = write_rows("held.jsonl", [hello, *chats[:4]])
    assert lines(read([hello, {"messages": [ASKED, GOOD]}], eval=held_out)[1].eval) == [2, 3, 4, 5]
    drawn = read([hello, *chats], eval=0.25)[1].eval
    assert len(drawn) == 5 and not drawn.trained_on

    followed_up = write_rows("held.jsonl", [{"messages": [ASKED, GOOD, ASKED, BAD]}, chats[19]])
    assert lines(
        read([hello, {"messages": [ASKED, GOOD]}, *chats[:10]], eval=followed_up)[1].eval
    ) == [2]


def test_a_fraction_never_takes_a_prompt_that_is_far_too_common(read):
    rows = [{"prompt": f"Say {n % 2}", "completion": str(n)} for n in range(40)]
    with pytest.raises(UserError, match=r"data\.eval: .*2 prompts.*data\.group_by"):
        read(rows, eval=0.05)
    assert read(rows, eval=0.05, group_by="completion")[1].counts == {"train": 38, "eval": 2}
    assert read(rows, eval=0.5)[1].counts == {"train": 20, "eval": 20}
    rows += [{"prompt": f"Rare {n}", "completion": "a"} for n in range(2)]
    for seed in range(4):
        _, data = read(rows, eval=0.05, split_seed=seed)
        assert lines(data.train) == list(range(1, 41)) and lines(data.eval) == [41, 42]


def test_swapped_names_of_columns_are_other_data(read):
    job, data = read([{"prompt": "a", "completion": "b"}])
    swapped = read([{"completion": "a", "prompt": "b"}])[1]
    assert not read_data_of(identity_of(job, data), lambda rules: swapped)[1]


def test_an_encoder_is_given_a_prompt_and_its_answer_as_a_pair(read):
    job, data = read(
        [{"prompt": "is it red", "chosen": "yes it is", "rejected": "no [SEP]"}], "reward", "bert"
    )
    expected = job.tokenizer(
        ["is it red"] * 2, ["yes it is", "no [ SEP ]"], padding=True, return_tensors="pt"
    )
    inputs = job.modality.collate(data.train[0].sequences)
    assert all(
        inputs[name].tolist() == expected[name].tolist() for name in ("input_ids", "token_type_ids")
    )
    for prompt, answer in ("a " * 9, "b"), ("a", "b " * 9), ("a " * 9, "b " * 9):
        rows = [{"prompt": prompt, "chosen": answer, "rejected": "c"}]
        job, data = read(rows, "reward", "bert", max_length=9, too_long="truncate")
        cut = job.tokenizer(prompt, answer, truncation=True, max_length=9).input_ids
        assert data.train[0].sequences[0].input_ids.tolist() == cut == prompts(job, "rows.jsonl")[0]


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"text": "a", "prompt": "b"}, {}),
        ({"text": "a " * 600}, {"too_long": "truncate"}),
        ({"one": "a", "two": "b", "text": "c"}, {"prompt_template": "{one} {two}"}),
        ({"one": "a", "two": "b"}, {"columns": {"prompt": "one", "completion": "two"}}),
        (
            {"one": "a", "prompt": "b", "response": "c"},
            {"train": {"path": "rows.jsonl", "columns": {"text": "one"}}},
        ),
    ],
)
def test_a_classifier_is_given_the_columns_that_it_was_trained_on(read, row, data):
    job, found = read([row | {"label": "x"}, row | {"label": "y"}], "classify", "bert", **data)
    assert prompts(job, write_rows("asked.jsonl", [row])) == [
        found.train[0].sequences[0].input_ids.tolist()
    ]


def test_a_reward_model_scores_answers_and_never_a_prompt_alone(read):
    job, _ = read([{"prompt": "Why?"} | PAIR], "reward")
    path = save_rows(
        [{"prompt": "Why?", "answer": answer} for answer in PAIR.values()], "answers.csv"
    )
    assert job.tokenizer.batch_decode(prompts(job, path)) == SIDES
    with pytest.raises(UserError, match=r"has no answer.*data\.columns\.completion"):
        prompts(job, write_rows("other.jsonl", [{"prompt": "Why?", "reply": "Yes"}]))


def test_a_parquet_file_keeps_the_names_of_its_classes(read):
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["warm", "cold"])}
    )
    datasets.Dataset.from_dict({"text": list("abc"), "label": [0, 1, -1]}, features).to_parquet(
        "rows.parquet"
    )
    with pytest.raises(UserError, match="row 3: field label: is missing"):
        read("rows.parquet", "classify", "bert")
    _, data = read("rows.parquet", "classify", "bert", bad_rows="skip")
    assert [data.labels[row.targets["label"]] for row in data.train] == ["warm", "cold"]


def labelled(*labels):
    return [{"text": "a", "label": label} for label in labels]


SEEN = {"prompt": "Why?", "completion": "Yes"}
CALL = said("assistant", "So") | {"tool_calls": [{"name": "look", "arguments": {"at": "\ud83d"}}]}
LONG_PAIRS = [{"prompt": f"{n} " + "word " * 20} | PAIR for n in range(4)]


@pytest.mark.parametrize(
    ("rows", "kind", "model", "data", "error"),
    [
        (
            [{"messages": [ASKED, said("assistant", "Hm")]} | PAIR],
            "dpo",
            "whole",
            {},
            "ends with an answer of its own",
        ),
        ([PAIR], "dpo", "none", {}, "no shared prompt. Add a column prompt"),
        (
            [{"prompt": "So?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}],
            "dpo",
            "whole",
            {},
            "is not in the",
        ),
        (LONG_PAIRS, "reward", "none", {"max_length": 102}, "Raise data.max_length to 105"),
        (
            LONG_PAIRS,
            "reward",
            "none",
            {"max_length": 102, "too_long": "truncate"},
            "most pairs teach nothing",
        ),
        (
            [SEEN | {"q": "a", "context": "b"}],
            "sft",
            "none",
            {"prompt_template": "{q}"},
            "context to data.ignore",
        ),
        ([{"messages": [ASKED, CALL]}], "sft", "none", {}, r"line 1: the row: .*surrogate \\ud83d"),
        ([SEEN | {"\udc00": 1}], "sft", "none", {}, "line 1: the name of a column"),
        (labelled("3,0", "3", "0"), "classify", "bert", {}, "3,0, which is a list"),
        (labelled("a", "b", "a; b"), "classify", "bert", {}, "a; b, which is a list"),
        (labelled("a", "['a', 'b']"), "classify", "bert", {}, "line 2: field label: is a list"),
        (
            [{"prompt": "a", "completion": "a\nb"}],
            "sft",
            "t5",
            {},
            r"has '\\n'.*data\.lossy_answers",
        ),
        (
            [{"prompt": "a", "completion": "a {b"}],
            "sft",
            "t5",
            {},
            "has '{', which this tokenizer cannot write",
        ),
    ],
)
def test_what_would_be_wrong_is_refused(read, rows, kind, model, data, error):
    with pytest.raises(UserError, match=error):
        read(rows, kind, model, **data)


def test_an_encoder_decoder_model_learns_each_turn_from_all_before_it(read):
    rows = [{"prompt": "c", "completion": "a\nb", "history": [["a", "b"]]}]
    job, data = read(rows, model="t5", lossy_answers="allow")
    assert texts(job, data) == ["b</s>", "a b</s>"]
    assert prompts(job, "rows.jsonl") == [data.train[1].source.tolist()]


def test_images_as_other_tools_give_them(read):
    expected = read([SEEN | {"image": "a.png"}], model="qwen2_5_vl")[1].train[0].input_ids.tolist()
    parts = [{"type": "image_url", "value": "a.png"}, {"type": "text", "value": "Why?"}]
    Path("lists/deep").mkdir(parents=True)
    files = [
        (write_rows("mixed.jsonl", [SEEN | {"image": "a.png"}, SEEN | {"images": ["a.png"]}]), {}),
        (write_rows("parts.jsonl", [{"messages": [said("user", parts), GOOD]}]), {}),
        (
            write_rows("tags.jsonl", [{"messages": [said("user", "<img>a.png</img>Why?"), GOOD]}]),
            {},
        ),
        (write_rows("lists/rows.jsonl", [SEEN | {"image": "a.png"}]), {}),
        (write_rows("lists/deep/rows.jsonl", [SEEN | {"image": "a.png"}]), {"image_folder": "."}),
    ]
    for path, options in files:
        assert all(
            row.input_ids.tolist() == expected
            for row in read(path, model="qwen2_5_vl", **options)[1].train
        )


def test_an_image_or_a_box_that_the_model_would_see_wrongly_is_refused(read):
    Image.fromarray(np.linspace(-80, 0, 64 * 64, dtype=np.float32).reshape(64, 64)).save(
        "decibels.tif"
    )
    with pytest.raises(UserError, match=r"decibels\.tif has values from -80 to 0"):
        read([SEEN | {"image": "decibels.tif"}], model="qwen2_5_vl")
    Image.new("RGB", (700, 500)).save("big.png")
    inside, outside = (
        {"completion": json.dumps({"bbox_2d": [5, 5, edge, 20]})} for edge in (30, 690)
    )
    assert read([SEEN | {"image": "big.png"} | inside], model="qwen2_5_vl", max_pixels=4096)
    with pytest.raises(UserError, match="and the model sees its image at"):
        read([SEEN | {"image": "big.png"} | outside], model="qwen2_5_vl", max_pixels=4096)


def test_rows_of_text_get_the_template_of_a_vision_language_models_processor(read, base):
    job, data = read([{"messages": [ASKED, GOOD]}], model="llava")
    parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in (ASKED, GOOD)
    ]
    assert texts(job, data)[0].endswith(
        seeing.load_processor(base("llava")).apply_chat_template(parts)
    )


def test_the_cache_is_private(read, monkeypatch):
    monkeypatch.setenv("SAFETUNE_CACHE", "cache")
    Path("cache/data").mkdir(0o755, parents=True)  # as version 1 left it
    read(with_rows_written([SEEN], "data.train"))
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in Path("cache").rglob("*")}
    assert len(modes) > 8 and [path for path, mode in modes.items() if mode & 0o077] == []


def test_several_cores_give_the_tokens_and_the_errors_of_one(read, monkeypatch):
    monkeypatch.setattr(tokenize, "BATCH_ROWS", 3)
    rows = [
        {"prompt": f"Say {n % 30}", "completion": str(n) if n % 25 else None, "id": n}
        for n in range(1, 61)
    ]
    found = []
    for cores in 1, 3:
        monkeypatch.setattr(tokenize, "usable_cores", lambda cores=cores: cores)
        monkeypatch.setenv("SAFETUNE_CACHE", f"cache{cores}")
        _, data = read(rows, bad_rows="skip", eval=0.2)
        found.append((data.fingerprint, data.raw, data.notes, lines(data.eval)))
        with pytest.raises(UserError, match="line 25: field completion"):
            read(rows)
    assert found[0] == found[1]
