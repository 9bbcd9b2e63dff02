"""Answers in batches, scores, samples, and adapters that no run of ours wrote.

The rows are model-written.
"""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from models import byte_tokenizer, write_rows
from support import jobs, plain

import safetune
from safetune.results.scores import metric_names, score

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{{ m.role[0] }}:{{ m.content }}"
)
TEMPLATE += "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
ROWS = [
    {"ask": f"Say {n % 5}" + "!" * (n % 5), "say": f"It is {n % 5}" + "." * (n // 5)}
    for n in range(10)
]
TOOLS = [{"type": "function", "function": {"name": "look"}}]
HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Ho"},
    {"role": "user", "content": "And?"},
]
CHATS = [
    {"id": 7, "messages": HISTORY, "answer": "theirs"},
    {"id": 8, "messages": [{"role": "system", "content": "Own"}, *HISTORY[:2]]},
    {"id": 9, "messages": HISTORY[:1], "tools": TOOLS},
]
PROMPTS = [{"ask": "Say" + " so" * n} for n in (3, 0, 9, 1, 0, 5, 2)]
FAMILIES = "llama", "gpt2", "qwen2"  # the last has a learnt prompt, so its rows cannot be padded


def gathers_while(run, rows, free):
    """How many weights the answers make this rank gather."""
    from unittest.mock import patch

    from safetune.generation import sampling
    from safetune.zero import units

    with (
        patch.object(sampling, "free_bytes", lambda *_: free),
        patch.object(units, "gather", wraps=units.gather) as gather,
    ):
        return jobs.generate(
            run, None, None, None, {"rows": rows, "batch_size": 2}
        ), gather.call_count


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("judging")
    (folder / "chat.jinja").write_text(TEMPLATE)
    rows, chats, prompts = (
        write_rows(folder / f"{name}.jsonl", own)
        for name, own in (("rows", ROWS), ("chats", CHATS), ("prompts", PROMPTS))
    )
    data = {
        "columns": {"prompt": "ask", "completion": "say"},
        "eval": rows,
        "template": str(folder / "chat.jinja"),
    }
    calls, run = {}, str(folder / "llama")
    for family in FAMILIES:
        more = (
            {"samples": ["Say 1!", HISTORY], "train": {"steps": 12, "eval_every": 6}}
            if family == "llama"
            else {"train": {"steps": 1}}
        )
        more |= {"adapter": {"method": "prompt"}} if family == "qwen2" else {}
        calls[family] = (
            jobs.train,
            jobs.write_recipe(folder / f"{family}.yaml", tiny(family), rows, data=data, **more),
        )
        calls[f"{family} prompts"] = (
            jobs.generate,
            str(folder / family),
            None,
            None,
            None,
            {"rows": prompts},
        )

    torch.manual_seed(0)
    base, tokenizer = plain.base_model(tiny("gpt2")), byte_tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(9)])
    base.resize_token_embeddings(len(tokenizer))
    theirs = plain.adapted(
        base, init_lora_weights=False, use_rslora=True, target_modules=["c_attn"]
    )
    theirs.save_pretrained(folder / "theirs", save_embedding_layers=True)
    tokenizer.save_pretrained(folder / "theirs")
    plain.adapted(plain.base_model(tiny("llama")), init_lora_weights=False).save_pretrained(
        folder / "bare"
    )

    def generated(**options):
        return jobs.generate, run, None, None, None, options

    sampled = generated(rows=prompts, temperature=1.5, top_p=0.9, seed=3)
    calls |= {
        "chats": generated(rows=chats, system="Given"),
        "base": generated(rows=prompts, base=True),
        "sampled": sampled,
        "whole": (gathers_while, run, prompts, 2**32),
        "sharded": (gathers_while, run, prompts, 2**10),
        "scores": (
            jobs.judge,
            run,
            [],
            {"base": True, "metrics": ["exact_match", "chrf"], "max_new_tokens": 12},
        ),
        "theirs": (jobs.generate, str(folder / "theirs"), "Say <new8>"),
        "bare": (
            jobs.judge,
            str(folder / "bare"),
            [f"data.eval={rows}", "data.columns={prompt: ask, completion: say}"],
            {"base": True},
        ),
    }
    two = jobs.on_ranks(2, folder, calls)
    one = jobs.on_ranks(
        1,
        folder,
        {"prompts": calls["llama prompts"], "sampled": generated(**sampled[-1], batch_size=3)},
    )
    return (
        folder,
        {name: found[0] for name, found in two.items()}
        | {f"{name} alone": found[0] for name, found in one.items()},
        theirs,
    )


def tuned(ran, tiny, family="llama"):
    return peft.PeftModel.from_pretrained(
        plain.base_model(tiny(family)), ran[0] / family / "adapter"
    )


def greedy(*arguments, **options):
    return greedy_record(*arguments, **options)["answer"]


def greedy_record(model, messages, tools=None, most=8, tokenizer=None):
    tokenizer = tokenizer or byte_tokenizer()
    text = (
        messages
        if isinstance(messages, str)
        else tokenizer.apply_chat_template(
            messages, tools, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False
        )
    )
    ids = tokenizer(text, return_tensors="pt").input_ids
    new = model.eval().generate(input_ids=ids, max_new_tokens=most)[0, ids.shape[1] :]
    return {"answer": tokenizer.decode(new[new != 2]).strip()} | (
        {} if new[-1] == 2 else {"answer_cut": True}
    )


def user(text):
    return [{"role": "user", "content": text}]


def answer_loss(model, row, prompt="u:{}</s>a:"):
    asked, answer = (
        byte_tokenizer()(text).input_ids
        for text in (prompt.format(row["ask"]), row["say"] + "</s>")
    )
    return plain.summed_loss(
        model, {"input_ids": asked + answer, "labels": [-100] * len(asked) + answer}
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_answers_are_plain_transformers_row_by_row(ran, tiny, family):
    model = tuned(ran, tiny, family)
    expected = [row | greedy_record(model, user(row["ask"])) for row in PROMPTS]
    assert ran[1][f"{family} prompts"] == expected and len({row["answer"] for row in expected}) > 1
    assert family != "llama" or ran[1]["prompts alone"] == expected


def test_chats_keep_their_history_tools_system_prompt_and_columns(ran, tiny):
    model, given = tuned(ran, tiny), [{"role": "system", "content": "Given"}]
    asked = [(given + HISTORY,), (CHATS[1]["messages"][:2],), (given + HISTORY[:1], TOOLS)]
    assert [row["answer"] for row in ran[1]["chats"]] == [greedy(model, *each) for each in asked]
    assert [row["id"] for row in ran[1]["chats"]] == [7, 8, 9] and ran[1]["chats"][0][
        "original_answer"
    ] == "theirs"


def test_the_base_answers_without_the_adapter(ran, tiny):
    expected = [greedy(plain.base_model(tiny("llama")), user(row["ask"])) for row in PROMPTS]
    assert (
        [row["answer"] for row in ran[1]["base"]]
        == expected
        != [row["answer"] for row in ran[1]["llama prompts"]]
    )


def test_draws_depend_on_neither_ranks_nor_batches(ran):
    assert ran[1]["sampled"] == ran[1]["sampled alone"] != ran[1]["llama prompts"]
    assert ran[1]["sampled"][1]["answer"] != ran[1]["sampled"][4]["answer"]  # to one prompt


def test_weights_that_fit_are_not_gathered_for_each_token(ran):
    (whole, few), (sharded, many) = ran[1]["whole"], ran[1]["sharded"]
    assert (
        whole == sharded == ran[1]["llama prompts"] and many > 8 * 4 and few <= 4 + 2 + 1
    )  # the start-up probe gathers two blocks, the embedding and the head. Then all come at once


def test_eval_compares_base_and_tuned_with_several_references(ran, tiny):
    found, (first, *_, last) = ran[1]["scores"], jobs.metrics(ran[0] / "llama")
    for prefix, model in ("base_", plain.base_model(tiny("llama"))), ("", tuned(ran, tiny)):
        assert found[f"{prefix}eval_loss"] == pytest.approx(
            plain.mean_loss(model, ROWS, answer_loss), rel=1e-5
        )
        answers = [greedy(model, user(row["ask"]), most=12) for row in ROWS[:5]]
        assert [each[f"{prefix}answer"] for each in found["answers"]] == answers
        assert (
            found[f"{prefix}exact_match"]
            == sum(text in (f"It is {n}", f"It is {n}.") for n, text in enumerate(answers)) / 5
        )
    assert [each["references"] for each in found["answers"]] == [
        [f"It is {n}", f"It is {n}."] for n in range(5)
    ]
    assert (
        first["base_eval_loss"] == pytest.approx(found["base_eval_loss"])
        and "base_eval_loss" not in last
    )
    assert found["chrf"] > found["base_chrf"]


def test_samples_are_answered_at_each_evaluation_and_shown_in_the_report(ran, tiny):
    kept = json.loads((ran[0] / "llama/evaluations.json").read_text())["samples"]
    assert [(each["step"], each["prompt"]) for each in kept] == [
        (step, p) for step in (0, 6, 12) for p in ("Say 1!", HISTORY)
    ]
    assert kept[1]["answer"] == greedy(plain.base_model(tiny("llama")), HISTORY, most=40)
    assert kept[5]["answer"] == greedy(tuned(ran, tiny), HISTORY, most=40)
    page = safetune.report(ran[0] / "llama").read_text()
    places = [
        page.index(text)
        for text in (
            "evaluation loss fell",  # not "held-out", since these rows were trained on
            "Model and settings",
            "Base against tuned",
            "assistant: Ho",
            "Learning rate",
            ">Memory<",
        )
    ]
    assert places == sorted(places)


def test_anyones_adapter_answers_is_measured_and_merges(ran, tiny, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(ran[0] / "theirs")
    assert ran[1]["theirs"] == greedy(ran[2], "Say <new8>", tokenizer=tokenizer)
    merged = plain.base_model(safetune.merge(ran[0] / "theirs", tmp_path / "merged"))
    ids = tokenizer("Say <new8>", return_tensors="pt").input_ids
    assert torch.allclose(merged(ids).logits, ran[2](ids).logits, atol=1e-4)
    base = plain.base_model(tiny("llama"))
    for key, load in (
        ("base_eval_loss", lambda: base),
        ("eval_loss", lambda: peft.PeftModel.from_pretrained(base, ran[0] / "bare")),
    ):
        assert ran[1]["bare"][key] == pytest.approx(
            plain.mean_loss(load(), ROWS, lambda *both: answer_loss(*both, "{}")), rel=1e-5
        )


def test_scores_are_those_of_the_libraries_commands(tmp_path):
    answers = ["the cat sat on the mat today", "a dog ran far away from home", '{"a": 1}']
    references = [
        ["the cat sat on a mat", "a cat was on the mat today"],
        ["the dog ran far away from home"],
        ['{"a": 1}'],
    ]
    for name, lines in {
        "hyp": answers,
        "one": [own[0] for own in references],
        "two": [own[-1] for own in references],
    }.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    command = [
        sys.executable,
        "-m",
        "sacrebleu",
        "one",
        "two",
        "-i",
        "hyp",
        "-m",
        "bleu",
        "chrf",
        "-b",
        "-w",
        "6",
    ]
    expected = json.loads(
        subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    )
    assert [score(name, answers, references) for name in ("bleu", "chrf")] == pytest.approx(
        expected
    )
    # The longest common subsequences have 5 words of 7 and 6, 6 of 7 and 7, and all.
    assert score("rouge_l", answers, references) == pytest.approx((10 / 13 + 6 / 7 + 1) / 3)
    assert (
        score("exact_match", answers, references)
        == score("valid_json", ["NaN", "{", "[1]"], references)
        == 1 / 3
    )


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (
            lambda run: safetune.evaluate(run, metrics=["blue"]),
            "there is no blue. Did you mean bleu",
        ),
        (
            lambda run: safetune.generate(run, "a", input="rows.jsonl"),
            "Give --input, or else --prompt",
        ),
        (lambda run: safetune.generate(run, "a", seed=1), "give a --temperature"),
        (
            lambda run: safetune.generate(
                run, input=run.parent / "rows.jsonl", output=run.parent / "rows.jsonl"
            ),
            "is the input",
        ),
        (
            lambda run: safetune.generate(run, input=[{"other": "a"}]),
            "has no column prompt or messages",
        ),
        (
            lambda run: safetune.generate(run.parent / "gpt2", input=["a", "b" * 200]),
            "line 2: the prompt has 205 tokens",
        ),
        (lambda run: safetune.gguf(run, run.parent / "gguf", run), "has no convert_hf_to_gguf.py"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(ran, call, error):
    assert metric_names(["ROUGE-L", "exact-match,BLEU", "loss"]) == [
        "rouge_l",
        "exact_match",
        "bleu",
    ]
    with pytest.raises(safetune.UserError, match=error):
        call(ran[0] / "llama")
