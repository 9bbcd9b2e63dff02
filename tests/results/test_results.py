"""Evaluating, generating and merging, against plain transformers and PEFT."""

import hashlib
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from models import token_rows, write_rows
from safetensors.torch import load_file
from support import jobs, plain

import safetune
from safetune.checkpoint.files import checksum_of
from safetune.disk import new_folder, write_text
from safetune.model import fingerprint
from safetune.run import Run

NEW = ["<a>", "<b>", "<c>", "<d>", "<e>", "<f>"]  # the tiny models have room for four
MERGED = {
    "llama": ("llama", {}),
    "dora": ("gpt2", {"adapter": {"method": "dora"}}),
    "ia3": ("gpt2", {"adapter": {"method": "ia3"}}),
    "one tied end": ("gpt2", {"adapter": {"targets": ["wte", "c_attn"]}}),
    "saved head": ("qwen2", {"adapter": {"modules_to_save": ["lm_head"]}}),
    "fused experts": ("mixtral", {"adapter": {"targets": ["q_proj"]}}),
    "nf4": ("llama", {"model": {"quantize": "nf4"}}),
    "tied new tokens": ("gpt2", {"model": {"new_tokens": NEW}}),
    "new tokens": ("llama", {"model": {"new_tokens": NEW}}),
}
IDS = torch.tensor([[5, 9, 260, 7, 200, 11]])


def packed_and_alone(recipe):
    import numpy as np

    job, rows = safetune.prepare(recipe, ["data.packing=true"]), token_rows(3)
    ids, labels = (np.concatenate([row[key] for row in rows]) for key in ("input_ids", "labels"))
    positions = np.concatenate([np.arange(len(row["labels"])) for row in rows])
    only_last = np.where(np.arange(len(ids)) >= len(ids) - len(rows[2]["labels"]), labels, -100)
    pack = {"input_ids": ids, "position_ids": positions}
    losses = [
        job.evaluate([pack | {"labels": only_last}])[0],
        job.step([pack | {"labels": labels}]).loss,
    ]
    job.close()
    return losses


def saved_beside_other_files(recipe, folder):
    """Save over an earlier result, over a folder with a user's config.json, and over the base."""
    job, outcomes = safetune.prepare(recipe), []
    job.save(f"{folder}/earlier")
    for name in "earlier/notes.txt", "mine/config.json":
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text("mine")
    job.ranks.gather(None)
    for target in f"{folder}/earlier", f"{folder}/mine", job.recipe.model.path:
        try:
            outcomes.append(job.save(target))
        except safetune.UserError as error:
            outcomes.append(str(error))
    job.close()
    return outcomes


def resumed_without_the_test_loss(recipe, *overrides):
    """Take a run's last step again, from a checkpoint that is as version 1 wrote them."""
    overrides = (*overrides, "train.save_every=1", "train.keep_checkpoints=2")
    run = Run(Path(jobs.train(recipe, *overrides)))
    if jobs.ranks_here().first:
        last, before = run.checkpoints()
        shutil.rmtree(last)
        (run.folder / "finished.json").unlink()
        state = json.loads((before / "state.json").read_text())
        del state["checksum"], state["position"]["test_at_best"]
        (before / "state.json").write_text(json.dumps(state | {"checksum": checksum_of(state)}))
    jobs.ranks_here().gather(None)
    return jobs.train(recipe, *overrides)


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("results")
    words = write_rows(
        folder / "words.jsonl",
        [{"prompt": f"say <a>{n}", "completion": f"<f>{n}<b>"} for n in range(9)],
    )
    seven, one = (
        write_rows(folder / f"{count}.jsonl", token_rows(count, seed=5)) for count in (7, 1)
    )

    def recipe(name, family, data=rows_file, **sections):
        return jobs.write_recipe(folder / f"{name}.yaml", tiny(family), data, **sections)

    calls = {
        name: (jobs.train, recipe(name, family, words if "new" in name else rows_file, **more))
        for name, (family, more) in MERGED.items()
    }
    calls |= {
        "early": (
            jobs.train,
            recipe("early", "llama", train={"steps": 40, "eval_every": 1, "patience": 2}),
            f"data.eval={seven}",
            f"data.test={one}",
        ),
        "early, resumed": (
            resumed_without_the_test_loss,
            recipe("early, resumed", "llama", train={"steps": 40, "eval_every": 1, "patience": 2}),
            f"data.eval={seven}",
            f"data.test={one}",
        ),
        "seven": (jobs.evaluate, str(folder / "llama"), f"data.eval={seven}"),
        "best": (jobs.evaluate, str(folder / "early/best")),
        "chat": (
            jobs.train,
            recipe("chat", "llama", words, train={"steps": 12}),
            "data.template=chat",
        ),
        "answer": (jobs.generate, str(folder / "chat"), "say 3"),
        "full": (jobs.train, recipe("full", "gpt2", adapter={"method": "none"})),
        "beside": (saved_beside_other_files, str(folder / "full.yaml"), str(folder)),
        "full eval": (jobs.evaluate, str(folder / "full"), f"data.eval={seven}"),
        "prompt": (jobs.train, recipe("prompt", "llama", words, adapter={"method": "p_tuning"})),
        "prompt answer": (jobs.generate, str(folder / "prompt"), "say 3"),
        **{
            f"packed {family}": (packed_and_alone, recipe(f"packed {family}", family))
            for family in ("llama", "gpt2", "gemma2")
        },
    }
    results = jobs.on_ranks(2, folder, calls)
    results |= jobs.on_ranks(
        3,
        folder,
        {"one": (jobs.evaluate, str(folder / "llama/checkpoints/step-4"), f"data.eval={one}")},
    )
    return folder, {name: outcome[0] for name, outcome in results.items()}


def reloaded(run, base, quantize=None):
    model = plain.base_model(base, quantize)
    model.resize_token_embeddings(
        max(len(hf.AutoTokenizer.from_pretrained(run / "adapter")), model.config.vocab_size)
    )
    return peft.PeftModel.from_pretrained(model, run / "adapter").eval()


@pytest.mark.parametrize(("name", "count"), [("seven", 7), ("one", 1)])
def test_each_row_is_evaluated_once_on_any_ranks(ran, tiny, name, count):
    rows = token_rows(count, seed=5)
    loss = plain.mean_loss(reloaded(ran[0] / "llama", tiny("llama")), rows)
    tokens = sum(label != -100 for row in rows for label in row["labels"])
    assert ran[1][name] == pytest.approx(
        {"eval_loss": loss, "perplexity": math.exp(loss), "tokens": tokens, "rows": count}, rel=1e-4
    )


def test_a_fully_tuned_model_is_evaluated(ran):
    assert ran[1]["full eval"]["eval_loss"] == pytest.approx(
        plain.mean_loss(plain.base_model(ran[0] / "full/model"), token_rows(7, seed=5)), rel=1e-4
    )


def test_it_stops_early_and_keeps_the_best(ran):
    lines = jobs.metrics(ran[0] / "early")
    losses = [line["eval_loss"] for line in lines]
    assert len(losses) == losses.index(min(losses)) + 3 < 40 and "test_loss" in lines[-1]
    assert ran[1]["best"]["eval_loss"] == pytest.approx(min(losses), rel=1e-5)


def test_an_older_run_that_ends_on_an_earlier_best_logs_its_test_loss(ran):
    unbroken = jobs.metrics(ran[0] / "early")[-1]
    resumed = jobs.metrics(ran[0] / "early, resumed")[-1]
    for key in "step", "loss", "test_loss":
        assert resumed[key] == pytest.approx(unbroken[key], rel=1e-5)


def test_a_run_that_stopped_early_gives_its_best(ran, tiny, tmp_path):
    lines = jobs.metrics(ran[0] / "early")
    best = min(lines, key=lambda line: line["eval_loss"])
    for model in (
        reloaded(ran[0] / "early", tiny("llama")),
        plain.base_model(safetune.merge(ran[0] / "early", tmp_path)),
    ):
        assert plain.mean_loss(model, token_rows(7, seed=5)) == pytest.approx(
            best["eval_loss"], rel=1e-5
        )
        assert plain.mean_loss(model, token_rows(1, seed=5)) == pytest.approx(
            lines[-1]["test_loss"], rel=1e-5
        )
    verdict = f"{best['eval_loss']:.4f} in {best['step']} steps. On 7 held-out rows."
    assert verdict in safetune.report(ran[0] / "early").read_text()


def test_merging_into_another_base_is_refused(ran, tiny, tmp_path):
    other = safetune.merge(ran[0] / "llama", tmp_path / "other")
    with pytest.raises(safetune.UserError, match="is not the base that"):
        safetune.merge(ran[0] / "llama", tmp_path / "merged", overrides={"model.path": other})
    moved = shutil.copytree(tiny("llama"), tmp_path / "moved")
    assert safetune.merge(
        ran[0] / "llama", tmp_path / "merged", overrides={"model.path": moved}
    ).exists()


def test_a_folder_stands_for_a_hub_model_only_with_its_weights(ran, tiny, tmp_path, monkeypatch):
    run = shutil.copytree(ran[0] / "llama", tmp_path / "run")
    identity = json.loads((run / "identity.json").read_text()) | {"weights": {}}
    identity["settings"] |= {"model.path": "a/model", "model.revision": "a" * 40}
    (run / "identity.json").write_text(json.dumps(identity))
    (run / "recipe.yaml").write_text(
        (run / "recipe.yaml").read_text().replace(" revision: null", " revision: abc")
    )
    on_the_hub = {
        "model.safetensors": hashlib.sha256(
            Path(tiny("llama"), "model.safetensors").read_bytes()
        ).hexdigest()
    }
    monkeypatch.setattr(
        fingerprint, "listed_digests", lambda model: on_the_hub if model.path == "a/model" else {}
    )
    other = safetune.merge(run, tmp_path / "merged")
    with pytest.raises(safetune.UserError, match="not those of a/model"):
        safetune.merge(run, tmp_path / "again", overrides={"model.path": other})


def test_writers_of_one_file_take_turns(tmp_path):
    path = tmp_path / "entry"
    texts = [letter * 100_000 for letter in "abcd"]

    def write_and_read(text):
        for _ in range(20):
            write_text(path, text)
            assert path.read_text() in texts

    with ThreadPoolExecutor(len(texts)) as threads:
        list(threads.map(write_and_read, texts))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_merge_into_a_folder_is_refused_while_the_first_writes(ran, tmp_path, exists):
    target = tmp_path if exists else tmp_path / "merged"
    with new_folder(target, replace=False) as draft:
        (draft / "first").touch()
        with pytest.raises(safetune.UserError, match="Another job is writing"):
            safetune.merge(ran[0] / "llama", target)
    assert [path.name for path in target.iterdir()] == ["first"]


@pytest.mark.parametrize(("run", "name"), [("chat", "answer"), ("prompt", "prompt answer")])
def test_it_generates_what_a_server_would(ran, tiny, run, name):
    tokenizer = hf.AutoTokenizer.from_pretrained(ran[0] / run / "adapter")
    chat = [{"role": "user", "content": "say 3"}]
    inputs = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        if run == "chat"
        else tokenizer("say 3", return_tensors="pt")
    )
    ids = reloaded(ran[0] / run, tiny("llama")).generate(
        **inputs, max_new_tokens=8, do_sample=False
    )[0, inputs["input_ids"].shape[1] :]
    assert ran[1][name] == tokenizer.decode(ids).removesuffix("</s>").strip()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_rows_loss_is_the_same_packed_or_alone(ran, tiny, family):
    model, rows = plain.base_model(tiny(family)), token_rows(3)
    assert ran[1][f"packed {family}"] == pytest.approx(
        [plain.mean_loss(model, rows[2:]), plain.mean_loss(model, rows)], abs=1e-5
    )


@pytest.mark.parametrize(("name", "family"), [("tied new tokens", "gpt2"), ("new tokens", "llama")])
def test_new_tokens_start_at_the_mean_and_learn_as_in_plain_peft(ran, tiny, name, family):
    model, tokenizer = (
        plain.base_model(tiny(family)),
        hf.AutoTokenizer.from_pretrained(ran[0] / name / "adapter"),
    )
    model.resize_token_embeddings(265)
    for end in model.get_input_embeddings(), model.get_output_embeddings():
        end.weight.data[263:] = end.weight.data[:263].mean(0)
    ids, rows = list(range(259, 265)), []
    assert tokenizer.convert_tokens_to_ids(NEW) == ids
    for n in range(9):
        prompt, completion = tokenizer.encode(f"say <a>{n}"), [*tokenizer.encode(f"<f>{n}<b>"), 2]
        rows.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    model = plain.adapted(
        model,
        trainable_token_indices=ids if family == "gpt2" else {"embed_tokens": ids, "lm_head": ids},
    )
    expected = plain.train(model, plain.in_batches(rows, 5, 4))
    assert [(line["loss"], line["grad_norm"]) for line in jobs.metrics(ran[0] / name)] == [
        pytest.approx(step, rel=1e-3) for step in expected
    ]
    assert (
        plain.distance(plain.adapter_in(ran[0] / name / "adapter"), plain.adapter_of(model)) < 1e-3
    )


@pytest.mark.parametrize(
    ("name", "inside"), [*((name, "") for name in MERGED), ("llama", "checkpoints/step-4")]
)
def test_a_merged_model_has_the_logits_of_base_plus_adapter(ran, tiny, tmp_path, name, inside):
    rounded = name == "nf4"
    safetune.merge(ran[0] / name / inside, tmp_path / "merged")
    merged, report = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "merged", output_loading_info=True
    )
    assert not any(report.values())
    expected = reloaded(ran[0] / name, tiny(MERGED[name][0]), "nf4" if rounded else None)(
        input_ids=IDS
    ).logits
    torch.testing.assert_close(merged.eval()(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert (
        hf.AutoTokenizer.from_pretrained(tmp_path / "merged").eos_token_id
        in merged.generation_config.eos_token_id
    )
    if name == "tied new tokens":
        assert "lm_head.weight" not in load_file(tmp_path / "merged/model.safetensors")


def test_saving_loses_no_file_of_the_users(ran):
    assert ran[1]["beside"][0] is None and all(
        "holds other files" in outcome for outcome in ran[1]["beside"][1:]
    )
    assert [(ran[0] / name).read_text() for name in ("earlier/notes.txt", "mine/config.json")] == [
        "mine",
        "mine",
    ]


def test_a_run_may_be_called_checkpoints(ran, tmp_path):
    run = shutil.copytree(ran[0] / "llama", tmp_path / "checkpoints")
    assert (safetune.merge(run, tmp_path / "merged") / "model.safetensors").exists()
    assert safetune.report(run, tmp_path) == tmp_path / "report.html"
    with pytest.raises(safetune.UserError, match="cannot be written"):
        safetune.merge(run, tmp_path / "report.html/merged")


def test_merging_never_overwrites_and_leaves_no_half(ran, tiny, tmp_path):
    with pytest.raises(safetune.UserError, match="never overwrites"):
        safetune.merge(ran[0] / "llama", tiny("llama"))
    with pytest.raises(safetune.UserError, match="nothing to merge"):
        safetune.merge(ran[0] / "prompt", tmp_path / "merged")
    with pytest.MonkeyPatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(peft.tuners.lora.Linear, "merge", lambda self: 1 / 0)
        safetune.merge(ran[0] / "llama", tmp_path / "merged")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["llama", "tied new tokens", "full"])
def test_the_printed_way_to_load_a_result_works(ran, name):
    from safetune.export.card import how_to_use
    from safetune.modalities.text import Modality
    from safetune.recipe.load import load_recipe

    folder = ran[0] / name / ("model" if name == "full" else "adapter")
    text, scope = (
        how_to_use(load_recipe(ran[0] / name / "recipe.yaml"), folder, Modality(hf.LlamaConfig())),
        {},
    )
    exec(
        text.partition("\n")[2]
        .partition("\nServe")[0]
        .partition("\nTo serve")[0]
        .replace("    ", ""),
        scope,
    )
    assert scope["model"](input_ids=IDS).logits.isfinite().all()
    assert ("safetune merge" in text) == (name == "tied new tokens") and "safetune" in (
        folder / "README.md"
    ).read_text()


def test_the_report_is_one_offline_page_that_shows_names_as_text(ran, tmp_path):
    import os
    import subprocess

    name = "<script>document.title='run'<\u2215script><img src=x onerror=document.title='run'>$a$"
    shutil.copytree(ran[0] / "early", tmp_path / name)
    page = safetune.report([tmp_path / name, ran[0] / "llama"], tmp_path / "report.html")
    assert "://" not in page.read_text().replace("http://www.w3.org/", "")
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --dump-dom"
    flags += " --disable-background-networking --disable-component-update --disable-sync"
    command = [
        browser,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        page.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "&lt;script&gt;document" in dom and "<script" not in dom and "<img" not in dom
    assert (
        dom.count("<svg") == 6
        and f"{json.loads((ran[0] / 'llama/memory.json').read_text())['peak_mib']:,.0f}" in dom
    )
