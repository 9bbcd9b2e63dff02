"""From rows to ids, labels, packs and the cache. The sample rows are model-written."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from safetune.data import store
from safetune.data.encode.encoder import Encoder, Encoding
from safetune.data.encode.questions import typed_question
from safetune.data.load import DataRequest, load_data
from safetune.data.preview import preview
from safetune.data.selection import pack
from safetune.data.tokenizer import load_tokenizer
from safetune.errors import UserError
from safetune.modalities.captions import CaptionEncoder
from safetune.recipe.schema import Recipe

START, END, IGNORE = 0, 1, -100
# A token for each character, so that expected ids can be spelt out.
VOCABULARY = ["<s>", "</s>", "<|end|>", "\n", "▁", *map(chr, range(32, 127))]


def ids(text):
    return [VOCABULARY.index(character) for character in text]


def new_tokenizer(sentencepiece=False):
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(VOCABULARY)}, []))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    backend.add_special_tokens(VOCABULARY[:3])
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def recipe_for(new_tokens=(), seed=0, **data):
    model = {"path": "unused", "new_tokens": list(new_tokens)}
    return Recipe.model_validate({"model": model, "data": data, "train": {"seed": seed}})


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAFETUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def writes(monkeypatch):
    """A list that grows each time data is tokenized."""
    calls, writer = [], store.StoreWriter
    monkeypatch.setattr(store, "StoreWriter", lambda folder: calls.append(folder) or writer(folder))
    return calls


def write(name, content):
    with open(name, "w") as file:
        file.write(
            content
            if isinstance(content, str)
            else "".join(json.dumps(row) + "\n" for row in content)
        )
    return name


def load(
    rows=None, tokenizer=None, max_positions=None, client_column=None, encoder=Encoder, **options
):
    recipe = recipe_for(**({"train": write("train.jsonl", rows)} if rows else {}), **options)
    tokenizer = tokenizer or new_tokenizer()
    return load_data(
        DataRequest(
            recipe,
            tokenizer,
            len(tokenizer),
            max_positions,
            encoder=encoder,
            client_column=client_column,
        )
    )


def pair(prompt, completion, **more):
    return {"prompt": prompt, "completion": completion, **more}


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": content} for content in contents]}


def answers(example, tokenizer):
    runs = itertools.groupby(example.labels.tolist(), lambda label: label != IGNORE)
    return [tokenizer.decode(list(run)) for supervised, run in runs if supervised]


def origins(corpus):
    return [example.origin for example in corpus]


@pytest.mark.parametrize("row", [pair("Hi ", "yo"), pair("<s>Hi ", "yo</s>")])
def test_one_start_token_and_a_supervised_end(row):
    [example] = load([row]).train
    assert example.input_ids.tolist() == [START, *ids("Hi yo"), END]
    assert example.labels.tolist() == [IGNORE] * 4 + [*ids("yo"), END]
    assert (example.origin, example.labels.dtype) == ("train.jsonl line 1", np.int64)


def test_sentencepiece_adds_no_space_at_the_join():
    [example] = load([pair("a=", "b c")], new_tokenizer(sentencepiece=True)).train
    assert example.input_ids.tolist() == [START, *ids("▁a=b▁c"), END]


@pytest.mark.parametrize("template", ["none", "chat", "auto", "mine.jinja"])
def test_the_saved_tokenizer_gives_the_ids_of_training(template):
    write("mine.jinja", TEMPLATES["plain"])
    options = {"template": template, "prompt_template": "Q: {prompt}\nA:"}
    for _ in "first start", "from the cache":
        tokenizer = new_tokenizer()
        tokenizer.chat_template = None if template == "chat" else TEMPLATES["no generation prompt"]
        [example] = load([pair("{{ 7*7 }}", "b")], tokenizer, **options).train
    tokenizer.save_pretrained("adapter")
    served = AutoTokenizer.from_pretrained("adapter")
    if template == "none":
        assert served.chat_template is None
        expected = served("Q: {{ 7*7 }}\nA:")["input_ids"]
    else:
        messages = chat("Q: {{ 7*7 }}\nA:")["messages"]
        expected = served.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert expected[0] == START and expected.count(START) == 1
    assert example.input_ids.tolist()[: len(expected)] == expected
    encoder = Encoder(served, Encoding(recipe_for(train="unused", **options)))
    assert (
        encoder.prompt_ids(typed_question("{{ 7*7 }}", options["prompt_template"]).record)
        == expected
    )


_OPEN = "{% if add_generation_prompt %}assistant: {% endif %}"
TEMPLATES = {
    "plain": "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}" + _OPEN,
    "no generation prompt": (
        "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    ),
    "markers": "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    + _OPEN,
    "rewrites the past": "{{ messages | length }}{% for m in messages %}"
    "{{ m.role }}: {{ m.content }}</s>"
    "{% endfor %}" + _OPEN,
}


@pytest.mark.parametrize("closer", ["</s>", "<|end|>"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_only_assistant_turns_are_supervised(name, closer):
    tokenizer = new_tokenizer()
    tokenizer.chat_template = TEMPLATES[name].replace("</s>", closer)
    row = chat("yes", "yes", "assistant: no", "user: yes", "unanswered")
    [example] = load([row], tokenizer).train
    assert answers(example, tokenizer) == ["yes" + closer, "user: yes" + closer]
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    row["messages"][1]["weight"] = 0
    assert answers(load([row], tokenizer).train[0], tokenizer) == ["user: yes" + closer]


def test_an_end_token_that_swallows_white_space_is_supervised():
    tokenizer = new_tokenizer()
    tokenizer.add_tokens([AddedToken("<|stop|>", rstrip=True, special=True)], special_tokens=True)
    tokenizer.chat_template = TEMPLATES["plain"].replace("</s>", "<|stop|>")
    assert answers(load([chat("a", "b", "c", "d")], tokenizer).train[0], tokenizer) == [
        "b<|stop|>",
        "d<|stop|>",
    ]


def test_a_template_with_no_end_token_gets_one():
    tokenizer = new_tokenizer()
    data = load(
        [chat("a", "b")],
        tokenizer,
        template=write("a.jinja", TEMPLATES["plain"].replace("</s>", "")),
    )
    assert answers(data.train[0], tokenizer) == ["b</s>"]


def test_smollm2_against_chatml_spelt_out():
    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("the hub cannot be reached")
    row = chat("Café?", "Oui ☕", "Again", "Non.") | {"system": "Be brief."}
    pieces = [
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nCafé?<|im_end|>\n"
        "<|im_start|>assistant\n",
        "Oui ☕<|im_end|>",
        "\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n",
        "Non.<|im_end|>",
        "\n",
    ]
    encoded = tokenizer(pieces)["input_ids"]
    [example] = load([row], tokenizer).train
    assert example.input_ids.tolist() == [token for piece in encoded for token in piece]
    labels = [token if at % 2 else IGNORE for at, piece in enumerate(encoded) for token in piece]
    assert example.labels.tolist() == labels


def test_openai_and_sharegpt_tool_calls_agree():
    call = {"name": "add", "arguments": '{"a": 1.5}'}
    openai = [
        {"role": "user", "content": [{"type": "text", "text": "Sum"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "Three"},
    ]
    turns = [
        ("human", "Sum"),
        ("function_call", json.dumps(call)),
        ("observation", "3"),
        ("gpt", "Three"),
    ]
    sharegpt = [{"from": speaker, "value": value} for speaker, value in turns]
    files = [
        write("a.jsonl", [{"messages": openai, "tools": [{"name": "add"}]}]),
        write("b.jsonl", [{"conversations": sharegpt, "tools": '[{"name": "add"}]'}]),
    ]
    tokenizer = new_tokenizer()
    one, other = load(None, tokenizer, train=files).train
    assert one.input_ids.tolist() == other.input_ids.tolist()
    assert answers(one, tokenizer) == [
        'Call: {"name": "add", "arguments": {"a": 1.5}}</s>',
        "Three</s>",
    ]
    with pytest.raises(UserError, match="leaves tool calls out"):
        load([{"messages": openai}], template=write("a.jinja", TEMPLATES["plain"]))


def test_templates_that_cannot_work_are_refused():
    for template, message in [
        ("{% for %}", "fails at its line 1"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("Hello", "leaves out the messages"),
        (TEMPLATES["plain"] + "<|end|>", r"model.new_tokens: \['<\|end\|>'\]"),
    ]:
        with pytest.raises(UserError, match=message):
            load([chat("a", "b")], template=write("a.jinja", template))
    assert load([chat("a", "b")], template="a.jinja", new_tokens=["<|end|>"])


def test_ids_are_used_as_they_are():
    [example] = load([{"input_ids": [5, 6, 7], "labels": [IGNORE, 9, IGNORE]}]).train
    assert (example.input_ids.tolist(), example.labels.tolist()) == ([5, 6, 7], [IGNORE, 9, IGNORE])


def test_long_rows_are_truncated_or_dropped_and_counted():
    rows = [pair("a", "b"), pair("a", "b" * 9), pair("a" * 9, "b")]
    truncated = load(rows, max_length=6, too_long="truncate")
    assert [example.input_ids.tolist() for example in truncated.train] == [
        [START, *ids("ab"), END],
        [START, *ids("abbbb")],
    ]
    assert "truncated to 6 tokens: 2 (first: train.jsonl line 2)" in truncated.notes[0]
    assert "no supervised token within 6 tokens: 1" in truncated.notes[1]
    dropped = load(rows, max_length=6, too_long="drop")
    assert len(dropped.train) == 1 and "over 6 tokens: 2" in dropped.notes[0]
    with pytest.raises(UserError, match=r"2 of 3 rows are too long.*Raise data\.max_length to 12"):
        load(rows, max_length=6)
    few = load(rows + rows[:1] * 100, max_length=6)
    assert [example.input_ids[-1] for example in few.train] == [
        END
    ] * 101 and "over 6 tokens: 2" in few.notes[0]


@pytest.mark.parametrize("length", range(5, 16))
def test_long_text_is_split_and_each_token_predicted_once(length):
    text = "abcdefghijklmnop"[:length]
    data = load([{"text": text}], max_length=6, eval=write("b.txt", "short"))
    assert [label for example in data.train for label in example.labels[1:]] == [*ids(text), END]
    assert all(
        example.input_ids[0] == START and len(example.input_ids) <= 6 for example in data.train
    )


def test_bad_rows_are_refused_or_skipped():
    rows = [pair("a", "b"), pair("a", None), [1], pair("c", 7)]
    with pytest.raises(
        UserError, match=r"train\.jsonl line 2: field completion: is missing or null"
    ):
        load(rows)
    data = load(rows, bad_rows="skip")
    assert origins(data.train) == ["train.jsonl line 1", "train.jsonl line 4"]
    assert "bad rows skipped: 2" in data.notes[0]


@pytest.mark.parametrize(
    "row, options, message",
    [
        ({"input_ids": [1, 100]}, {}, "line 1: field input_ids: has token id 100"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, "1 labels for 2 ids"),
        ({"input_ids": [1, -1]}, {}, "-1 is not a token id"),
        (
            pair("a" * 9, "b"),
            {"max_length": 5, "too_long": "truncate"},
            "no row with a supervised token",
        ),
        (pair("a" * 9, "b"), {"max_positions": 8}, "has 12 tokens, and the model only 8 positions"),
        (chat("a"), {}, "no assistant message"),
        (chat("a", "b"), {"template": "none"}, "need a template"),
        (chat("a", "b"), {"prompt_template": "{prompt}"}, "no prompt and completion rows"),
        ({"text": "a"}, {"template": "chat"}, "no prompts or messages"),
        ({"text": "a"}, {"group_by": "text"}, "nothing is held out"),
        ({"text": "a"}, {"eval": 0.5}, "too few"),
        ({"text": "a"}, {"eval": 0.5, "group_by": "txt"}, "Did you mean text"),
        ({"text": "a"}, {"eval": {"path": "train.jsonl", "weight": 2}}, "cannot have a weight"),
        ({"text": "a"}, {"packing": True, "client_column": "text"}, "data.packing"),
        (
            {"image": "a.png", "completion": "a"},
            {"packing": True, "encoder": CaptionEncoder},
            "cannot be packed",
        ),
        ({"image": "a.png", "completion": "a"}, {}, "reads only text"),
    ],
)
def test_what_cannot_work_is_refused(row, options, message):
    with pytest.raises(UserError, match=message):
        load([row], **options)


def test_held_out_rows_are_seeded_and_grouped():
    rows = [pair("q", str(at), user=at % 20) for at in range(100)]
    data = load(rows, eval=0.1, test=0.2, group_by="user", client_column="user")
    users = [
        {(int(origin.split()[-1]) - 1) % 20 for origin in origins(part)}
        for part in (data.train, data.eval, data.test)
    ]
    assert [len(part) for part in users] == [14, 2, 4] and len(set.union(*users)) == 20
    assert data.train.groups.tolist() == list(range(14)) * 5
    assert origins(load(rows, eval=0.1).eval) == origins(load(rows, eval=0.1, seed=1).eval)
    assert origins(load(rows, eval=0.1).eval) != origins(load(rows, eval=0.1, split_seed=1).eval)


def test_weights_repeat_or_sample_after_holding_out():
    files = [
        write(f"{name}.txt", "".join(f"{name}{line}\n" for line in range(10))) for name in "ab"
    ]
    sources = [{"path": files[0], "weight": 2}, {"path": files[1], "weight": 0.5}]
    found = origins(load(train=sources).train)
    assert found[:20] == [f"a.txt line {line}" for line in range(1, 11)] * 2
    assert len(found[20:]) == len(set(found[20:])) == 5
    data = load(train=sources, eval=0.2)
    assert len(data.eval) == 4 and not set(origins(data.eval)) & set(origins(data.train))


@pytest.mark.parametrize("seed", range(20))
def test_packs_hold_each_row_once(seed):
    generator = np.random.default_rng(seed)
    capacity = int(generator.integers(2, 200))
    lengths = generator.integers(1, capacity + 1, generator.integers(1, 300))
    order, bounds = pack(lengths, capacity)
    sizes = sorted(lengths[rows].sum() for rows in np.split(order, bounds[1:-1]))
    assert sorted(order) == list(range(len(lengths))) and sizes[-1] <= capacity
    assert len(sizes) == 1 or sizes[0] + sizes[1] > capacity  # no two packs would fit in one
    assert (np.diff(order[bounds[:-1]]) > 0).all()


def test_a_pack_restarts_positions_and_ignores_first_tokens():
    data = load([{"text": "ab"}, {"text": "c"}], packing=True, max_positions=8, eval="train.jsonl")
    [example] = data.train
    assert example.position_ids.tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert example.labels.tolist() == [IGNORE, *ids("ab"), END, IGNORE, *ids("c"), END]
    assert (
        data.train.lengths.tolist() == [7]
        and len(data.eval) == 2
        and "wastes 12.5%" in data.notes[-1]
    )


def test_the_cache_follows_content_template_and_tokenizer(writes):
    rows = [pair("a", "b"), pair("a", None)]
    options = {"bad_rows": "skip", "template": write("a.jinja", TEMPLATES["plain"])}
    first, second = load(rows, **options), load(rows, **options)
    assert len(writes) == 1 and (first.notes, first.fingerprint) == (
        second.notes,
        second.fingerprint,
    )
    assert (
        load(train=write("moved.csv", "prompt,completion\na,b"), **options).fingerprint
        == first.fingerprint
    )
    changed = [
        load([pair("a", "c"), rows[1]], **options),
        load(rows, new_tokenizer(True), **options),
    ]
    write("a.jinja", TEMPLATES["no generation prompt"])
    changed.append(load(rows, **options))
    assert len(writes) == 5 and len({data.fingerprint for data in [first, *changed]}) == 4


def test_ranks_tokenize_once_and_a_damaged_cache_is_rebuilt(writes, tmp_path):
    write("a.txt", "some text\n" * 2000)
    with ThreadPoolExecutor(3) as pool:
        tokenizers = [new_tokenizer() for _ in range(3)]
        prints = set(
            pool.map(lambda tokenizer: load(None, tokenizer, train="a.txt").fingerprint, tokenizers)
        )
    assert len(writes) == len(prints) == 1
    os.truncate(next(tmp_path.glob("cache/data/*/input_ids.field")), 8)
    assert load(train="a.txt").train[-1].input_ids.tolist() == [START, *ids("some text"), END]


def test_images_beside_the_file_or_in_it(tmp_path):
    (tmp_path / "set").mkdir()
    Image.new("L", (3, 2), 9).save("set/a.png")
    row = {
        "image": {"bytes": (tmp_path / "set/a.png").read_bytes(), "path": None},
        "completion": "hi",
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "set/b.parquet")
    write("set/a.csv", "image,completion\na.png,hi\n")
    data = load(train="set", encoder=CaptionEncoder)
    assert data.kinds == {"image"} and len(data.train) == 2
    for example in data.train:
        assert example.input_ids.tolist() == example.labels.tolist() == [*ids("hi"), END]
        assert example.image.getpixel((2, 1)) == (9, 9, 9)
    write("set/a.png", "broken")
    with pytest.raises(UserError, match=r"a\.csv line 2: field image: .*not a readable image"):
        load(train="set", encoder=CaptionEncoder)
    os.remove("set/a.png")
    with pytest.raises(UserError, match=r"a\.csv line 2: field image: there is no file"):
        load(train="set", encoder=CaptionEncoder)


def test_new_tokens_and_missing_tokenizers(tmp_path):
    new_tokenizer().save_pretrained("model")
    tokenizer = load_tokenizer(recipe_for(["<new>", "a"], train="unused"), "model")
    assert len(tokenizer) == len(VOCABULARY) + 1
    assert tokenizer("a<new>")["input_ids"] == [START, *ids("a"), len(VOCABULARY)]
    for tokens, message in (["a", "a"], "twice"), ([""], "empty"):
        with pytest.raises(UserError, match=message):
            load_tokenizer(recipe_for(tokens, train="unused"), "model")
    (tmp_path / "bare").mkdir()
    for model_type in "gpt2", "llama":
        write("bare/config.json", json.dumps({"model_type": model_type}))
        with pytest.raises(UserError, match="has no tokenizer"):
            load_tokenizer(recipe_for(train="unused"), "bare")


def test_preview(capsys):
    data = load([pair("[/bold] :cat:", "yes"), pair("a", "b")])
    preview(data, new_tokenizer(), 1, as_json=False)
    shown = capsys.readouterr().out
    assert "<s>[/bold] :cat:⟦yes</s>⟧" in shown and "line 2" not in shown and "min 4" in shown
    preview(data, new_tokenizer(), None, as_json=True)
    _, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert second == {
        "input_ids": [START, *ids("ab"), END],
        "labels": [IGNORE, IGNORE, *ids("b"), END],
    }


@pytest.mark.parametrize(
    ("supervise", "of_chat", "of_prompt"), [("answers", 2, 2), ("chats", 7, 2), ("all", 7, 7)]
)
def test_prompts_can_be_learnt_too(tmp_path, supervise, of_chat, of_prompt):
    template = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
    template += (
        "{{ 'a' if add_generation_prompt }}{# longer than a file's name may be" + 300 * "." + "#}"
    )
    chat = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "R"}]}
    for row, learnt in (chat, of_chat), ({"prompt": "Q", "completion": "R"}, of_prompt):
        (tmp_path / "a.jsonl").write_text(json.dumps(row))
        recipe = recipe_for(train="a.jsonl", template=template, supervise=supervise)
        example = load_data(DataRequest(recipe, new_tokenizer(), len(VOCABULARY))).train[0]
        expected = [START, *ids("uQ"), END, *ids("aR"), END]
        assert example.input_ids.tolist() == expected
        assert example.labels.tolist()[1:] == ([IGNORE] * (7 - learnt) + expected[-learnt:])[1:]
    recipe = recipe_for(train="a.jsonl", supervise="all")
    example = load_data(DataRequest(recipe, new_tokenizer(), len(VOCABULARY))).train[0]
    assert example.labels.tolist()[1:] == [*ids("QR"), END]


def test_a_number_of_rows_is_held_out(tmp_path):
    (tmp_path / "a.csv").write_text(
        "prompt,completion\n" + "".join(f"q{number},a\n" for number in range(20))
    )
    data = load_data(
        DataRequest(recipe_for(train="a.csv", eval=7, test=0.1), new_tokenizer(), len(VOCABULARY))
    )
    assert (len(data.train), len(data.eval), len(data.test)) == (11, 7, 2)
