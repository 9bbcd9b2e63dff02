"""What a score is of: any script, reasoning and calls, and its own rows and step.

The rows are model-written.
"""

import json
import unicodedata

import pytest
from models import write_rows
from support import jobs
from support.chats import tokenizer_for

import safetune
from safetune.api import results as verbs
from safetune.results.replies import Exchange, ReplyReader
from safetune.results.scores import score

BEST = {"exact_match": 1, "rouge_l": 1, "bleu": 100, "chrf": 100}
TEXTS = [
    "Καλή μέρα",
    "Всё хорошо",
    "今天天气很好",
    "नमस्ते दुनिया",
    "สวัสดีครับ",
    "café",
    "yes",
    "+",
    "👍",
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_right_answer_scores_the_most_in_any_script_and_however_its_accents_are_stored(text):
    answer = unicodedata.normalize("NFD", text)
    assert {name: score(name, [answer], [[text]]) for name in BEST} == pytest.approx(BEST)


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("Купи 2 хлеба", "Осталось 2 дня", 1 / 3),
        ("ΚΑΛΟΣ ΚΑΙΡΟΣ", "καλος καιρος", 1),
        ("我喜欢猫。", "我喜欢狗。", 3 / 4),
        ("año", "ano", 0),
        ("काम", "कम", 0),  # they differ in a vowel sign
    ],
)
def test_rouge_l_counts_the_words_of_any_script(answer, reference, expected):
    assert score("rouge_l", [answer], [[reference]]) == pytest.approx(expected)


def test_bleu_takes_chinese_by_its_characters():
    """Of 6 characters the last is wrong, and so one of each length of n-gram."""
    assert score("bleu", ["今天天气很坏"], [["今天天气很好"]]) == pytest.approx(
        100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25
    )


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


TAGS = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
# It keeps reasoning and text in channels, and writes arguments as tags.
CHANNELS = (
    "{% for m in messages %}<|from|>{{ m.role }}"
    "{% if m.thinking %}<|aside|>{{ m.thinking }}<|pause|><|from|>{{ m.role }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<|use|>{{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %}<arg={{ k }}>{{ v }}</arg>{% endfor %}"
    "{% endfor %}"
    "{% if m.content %}<|say|>{{ m.content }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|from|>assistant{% endif %}"
)
SHIP, PING = call("ship", city="Oslo", boxes=2), call("ping")
THOUGHT = {"role": "assistant", "content": "Four", "reasoning_content": "Two and two"}
SHIPPED = '<tool_call>{"arguments":{"boxes":2.0,"city":"Oslo"},"name":"ship"}</tool_call>'
PINGED = '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'
ASIDE = "<|aside|>Let me see<|pause|><|from|>assistant"
REPLIES = [
    (TAGS, THOUGHT, "<think>Another way</think>\n\nFour", True),
    (TAGS, THOUGHT, "Another way</think>Four", True),
    (TAGS, THOUGHT, "<think>Four</think>Five", False),
    (None, {"role": "assistant", "content": "<think>Sum</think> Four"}, "Four", True),
    (TAGS, calling(SHIP), SHIPPED, True),
    (TAGS, calling(SHIP, PING), f"<think>Both</think>{PINGED}\n{SHIPPED}", True),
    (TAGS, {"role": "assistant", "content": PINGED}, PINGED.replace(" ", ""), True),
    (TAGS, calling(SHIP), SHIPPED.replace("2.0", '"2"'), False),
    (TAGS, calling(SHIP), SHIPPED + PINGED, False),
    (TAGS, calling(SHIP), SHIPPED.removeprefix("<tool_call>"), False),
    (TAGS, calling(SHIP), "", False),
    (CHANNELS, THOUGHT, f"{ASIDE}<|say|>Four", True),
    (CHANNELS, THOUGHT, "<|say|>Four", True),
    (CHANNELS, calling(SHIP), f"{ASIDE}<|use|>ship<arg=boxes>2</arg><arg=city>Oslo</arg>", True),
    (CHANNELS, calling(SHIP), "<|use|>ship<arg=boxes>Oslo</arg><arg=city>2</arg>", False),
]


@pytest.mark.parametrize(
    ("template", "reply", "generated", "right"), REPLIES, ids=map(str, range(len(REPLIES)))
)
def test_reasoning_is_not_compared_and_calls_are_compared_as_calls(
    template, reply, generated, right
):
    reader = ReplyReader(tokenizer_for(template), [2])
    exchange = Exchange([{"role": "user", "content": "Go"}], None, reply)
    assert (
        score("exact_match", [reader.answer(generated, [exchange])], [[reader.reference(exchange)]])
        == right
    )


LONG = (
    "The ferry leaves at nine, calls at both islands, waits for the post, and is back before dusk, "
)
LONG += "unless fog keeps it in. Bring a warm coat."
LEARNT = [
    *({"role": "assistant", "content": text} for text in ("Yes", LONG, *TEXTS[:3])),
    THOUGHT,
    calling(call("go", to=3)),
]


@pytest.fixture(scope="module")
def by_heart(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("scores")
    rows = [
        {"messages": [{"role": "user", "content": f"a{n}"}, reply]}
        for n, reply in enumerate(LEARNT)
    ]
    train = write_rows(folder / "train.jsonl", rows)
    too_long = {"messages": [{"role": "user", "content": "b" * 300}, LEARNT[0]]}
    held_out = write_rows(folder / "again.jsonl", [*rows, too_long])
    data = {"template": "default", "max_length": 256, "eval": held_out}
    sections = {"adapter": {"method": "none"}, "data": data, "memory": {"checkpointing": False}}
    sections["train"] = {
        "steps": 120,
        "global_batch": 7,
        "micro_batch": 7,
        "lr": 1.5e-2,
        "schedule": "cosine",
    }
    sections["train"]["eval_every"] = 120
    recipe = jobs.write_recipe(
        folder / "run.yaml", tiny("llama"), train, samples=["a0", "a1"], **sections
    )
    run = str(folder / "run")
    calls = {
        "train": (jobs.train, recipe),
        "whole": (jobs.judge, run, [], {"metrics": list(BEST)}),
        "cut": (jobs.judge, run, [], {"metrics": ["exact_match"], "max_new_tokens": 25}),
    }
    return folder / "run", {
        name: found[0] for name, found in jobs.on_ranks(1, folder, calls).items()
    }


def test_a_model_that_knows_its_rows_by_heart_scores_the_most(by_heart):
    found = by_heart[1]["whole"]
    assert {name: found[name] for name in BEST} == pytest.approx(BEST), found["answers"]
    assert (found["rows"], found["answers_cut"]) == (7, 0) and len(LONG) > 128


def test_the_score_and_the_report_say_how_many_rows_were_left_out(by_heart, monkeypatch):
    monkeypatch.setattr("safetune.results.report.charts", lambda *arguments: {})
    assert by_heart[1]["whole"]["rows_left_out"] == 1
    assert (
        "On 7 training rows. Left out: 1 more row (1 too long)."
        in safetune.report(by_heart[0]).read_text()
    )


def test_cut_answers_are_marked_and_counted_in_samples_too(by_heart):
    found = by_heart[1]["cut"]
    assert [number for number, each in enumerate(found["answers"]) if each.get("answer_cut")] == [
        1,
        5,
        6,
    ]
    assert found["answers_cut"] == 3 and found["exact_match"] == pytest.approx(4 / 7)
    short, long = json.loads((by_heart[0] / "evaluations.json").read_text())["samples"][-2:]
    assert "answer_cut" not in short and long["answer_cut"] and long["answer"] == LONG[:40].strip()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A finished run with no weights.

    Its `eval` and `generate` give fixed figures, and it draws no charts.
    """
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Sum?", "completion": "Four"}])
    folder = write_run(
        tmp_path / "run", {"data": {"train": rows, "eval": str(tmp_path / "held*.jsonl")}}
    )
    answer = {
        "prompt": [{"role": "user", "content": "Sum?"}],
        "references": ["Four"],
        "answer": "Fi",
    }
    answer |= {"exact_match": False, "answer_cut": True}
    figures = {
        "eval_loss": 2.0,
        "base_eval_loss": 9.0,
        "exact_match": 0.25,
        "base_exact_match": 0.125,
    }
    figures |= {"rows": 8, "rows_left_out": 3, "answers_cut": 1, "max_new_tokens": 2}

    def launch(verb, *arguments, **options):
        return figures | {"answers": [answer]} if verb == "eval" else [answer]

    monkeypatch.setattr(verbs, "launch", launch)
    monkeypatch.setattr("safetune.results.report.charts", lambda *arguments: {})
    return folder


def write_run(folder, sections, loss=2.0, digest="same"):
    (folder / "adapter").mkdir(parents=True)
    recipe = {
        "model": {"path": "a/model"},
        "adapter": {"init_from": "earlier"},
        "data": {"train": "a", "eval": "b"},
    }
    files = {
        "recipe.yaml": recipe | sections,
        "metrics.jsonl": {"step": 5, "loss": 1.0, "base_eval_loss": 3.0, "eval_loss": loss},
        "evaluations.json": {"held_out": {"rows": 8, "digest": digest}},
        "finished.json": {"step": 5, "total": 5},
        "adapter/adapter_config.json": {},
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def test_the_report_says_what_its_figures_are_of_and_shows_wrong_answers(run):
    safetune.evaluate(run, metrics=["exact_match"], base=True)
    losses, _, scores = (run / "report.html").read_text().partition("Scores at step 5")
    assert "from 3.0000 to 2.0000 in 5 steps. On 8 held-out rows." in losses
    assert (
        "At the start" in losses and "0.1250" not in losses
    )  # the start is an adapter, and --base has none
    assert "<th>Base, with no adapter</th>" in scores and "<td>0.1250</td><td>0.2500</td>" in scores
    assert "Left out: 3 more rows. Cut at 2 tokens: 1 answer" in scores
    assert "<td>user: Sum?</td><td>Four</td><td>Fi … [cut]</td>" in scores


@pytest.mark.parametrize("was_finished", [False, True])
def test_a_score_is_not_kept_if_the_run_went_on_meanwhile(run, monkeypatch, was_finished):
    launch = verbs.launch
    if not was_finished:
        (run / "finished.json").unlink()

    def while_it_finishes(*arguments, **options):
        (run / "finished.json").write_text('{"step": 9, "total": 9}')
        return launch(*arguments, **options)

    monkeypatch.setattr(verbs, "launch", while_it_finishes)
    assert safetune.evaluate(run, metrics=["exact_match"])["exact_match"] == 0.25
    assert "Exact match" not in safetune.report(run).read_text()


def test_runs_are_ranked_only_against_those_whose_losses_compare(run, tmp_path):
    others = [
        write_run(tmp_path / "near", {}, 1.5),
        write_run(tmp_path / "apart", {}, 1.75, digest="other"),
    ]
    page = safetune.report([run, *others], tmp_path / "all.html").read_text()
    places = [
        page.index(text) for text in ("Group 1, 1. near", "Group 1, 2. run", "Group 2, 1. apart")
    ]
    assert places == sorted(places) and "near is best in group 1" in page


WRITERS = {
    "eval": lambda run, path: safetune.evaluate(run, metrics=["bleu"], output=path),
    "generate": lambda run, path: safetune.generate(run, input=["Sum?"], output=path),
    "report": safetune.report,
}


@pytest.mark.parametrize("command", [*WRITERS, "verify"])
@pytest.mark.parametrize("name", ["rows.jsonl", "link", "notes.txt", "run/recipe.yaml"])
def test_no_command_replaces_a_file_that_it_did_not_write(run, tmp_path, command, name):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "rows.jsonl")
    before = (tmp_path / name).read_bytes()
    write = WRITERS.get(command, lambda run, path: safetune.verify(output=path))
    with pytest.raises(safetune.UserError, match="Give a new file's name"):
        write(run, tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize("command", ["eval", "generate"])
def test_answers_replace_earlier_ones_unless_those_were_edited_or_have_become_data(
    run, tmp_path, command
):
    for _ in range(2):
        WRITERS[command](run, tmp_path / "answers.jsonl")
    (tmp_path / "answers.jsonl").write_text('{"answer": "corrected"}\n')
    with pytest.raises(safetune.UserError, match="not as this command wrote it"):
        WRITERS[command](run, tmp_path / "answers.jsonl")
    WRITERS[command](run, tmp_path / "held-new.jsonl")
    with pytest.raises(safetune.UserError, match="is the input"):
        WRITERS[command](run, tmp_path / "held-new.jsonl")


def test_figures_on_trained_rows_are_never_called_held_out(run):
    counts = {"rows": 8, "rows_trained_on": 3, "digest": "a"}
    (run / "evaluations.json").write_text(json.dumps({"held_out": counts}))
    safetune.report(run)
    page = (run / "report.html").read_text()
    assert "On 8 rows (3 of them trained on)." in page
    assert "held-out" not in page.lower()
