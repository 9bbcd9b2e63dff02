"""GRPO on real ranks, against its formulas on plain PEFT."""

import json
import os
import shutil
import statistics
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from models import LLAMA, byte_tokenizer, write_rows
from support import grpo, jobs, plain
from support.vllm_server import serving

import safetune
from safetune.data.sample import Example, Sample
from safetune.objectives.grpo import HIGH_ENTROPY, Grpo
from safetune.recipe.load import load_recipe

HELD_OUT = [{"prompt": f"Count down from {number}", "number": number} for number in (1, 2, 4)]
OPTIONS = grpo.OPTIONS | grpo.SERVER_OPTIONS
KL = {"beta": 0.3, "temperature": 0.7}
# By name: the model, the objective's keys, and other sections. These run on three ranks.
LAYOUTS = {
    "defaults": ("llama", {}, {}),
    "clipped": ("llama", grpo.OPTIONS["clipped"], {"train": {"micro_batch": "auto"}}),
    "qlora, offloaded": (
        "llama",
        KL,
        {"model": {"quantize": "nf4"}, "zero": {"offload_params": True, "offload_optimizer": True}},
    ),
    "head in pieces": ("large vocabulary", KL, {}),
}


def counting_sequences(recipe):
    """Train, and return how many sequences each of this rank's backward passes had."""
    from safetune.training.passes import Passes

    accumulate = Passes.accumulate
    counts = []

    def counted(passes, objective, micro_batch, scale, last):
        if scale:
            counts.extend(sample.supervised_tokens > 0 for sample in micro_batch.samples)
        return accumulate(passes, objective, micro_batch, scale, last)

    with patch.object(Passes, "accumulate", counted):
        jobs.train(recipe)
    return sum(counts)


def with_fault(fault, recipe, *overrides):
    os.chdir(Path(recipe).parent)
    Path("fault").write_text(fault)
    outcome = jobs.train(recipe, *overrides)
    jobs.ranks_here().gather(None)
    Path("fault").unlink(missing_ok=True)
    return outcome


def own_loop(recipe):
    with closing(safetune.prepare(recipe)) as tuner:
        norms = [tuner.step(batch).grad_norm for batch in tuner.batches()]
        return norms, tuner.measure(tuner.data.eval)[0]["reward"]


def judged(run):
    return jobs.judge(run, options={"base": True})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    sizes = LLAMA | {"vocab_size": 20_011, "head_dim": 10, "final_logit_softcapping": 1.5}
    hf.Gemma2ForCausalLM(hf.Gemma2Config(**sizes)).save_pretrained(folder / "large")
    byte_tokenizer().save_pretrained(folder / "large")
    llama = grpo.write_ending_model("llama", folder / "llama")
    start = plain.adapted(plain.base_model(llama), init_lora_weights=False, lora_alpha=2)
    start.save_pretrained(folder / "start")
    return {
        "llama": llama,
        "mixtral": grpo.write_ending_model("mixtral", folder / "mixtral"),
        "large vocabulary": str(folder / "large"),
        "start": str(folder / "start"),
    }


@pytest.fixture(scope="module")
def on_three(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("three")
    calls = {}
    for name, (model, objective, sections) in LAYOUTS.items():
        recipe = grpo.write_job(folder / f"{name}.yaml", models[model], objective, **sections)
        calls[name] = (counting_sequences, recipe)
    objective = grpo.OPTIONS["clipped"] | {
        "rewards": [grpo.reward("fragile"), grpo.reward("partly")]
    }
    broken = grpo.write_job(
        folder / "broken.yaml", models["llama"], objective, train={"global_batch": 7}
    )
    calls["broken"] = (with_fault, "raise", broken)

    # The judge is of another family than the policy, and has a chat template.
    pairs = [{"prompt": f"Say {number}", "chosen": "Yes", "rejected": "No"} for number in range(5)]
    judge = jobs.write_recipe(
        folder / "judge.yaml",
        models["large vocabulary"],
        write_rows(folder / "pairs.jsonl", pairs),
        objective={"kind": "reward"},
        data={"template": "default", "max_length": 96},
        train={"steps": 2},
    )
    calls["judge"] = (jobs.train, judge)
    rewards = {"rewards": [f"model:{folder / 'judge'}"]}
    calls["judged by a model"] = (
        jobs.train,
        grpo.write_job(folder / "judged by a model.yaml", models["llama"], rewards),
    )
    return folder, jobs.on_ranks(3, folder, calls)


@pytest.fixture(scope="module")
def on_one(tmp_path_factory, models, on_three):
    folder = tmp_path_factory.mktemp("one")
    held_out = {"eval": write_rows(folder / "held out.jsonl", HELD_OUT)}

    def job(name, objective=None, model="llama", **sections):
        return grpo.write_job(folder / f"{name}.yaml", models[model], objective, **sections)

    calls = {name: (jobs.train, job(name, options)) for name, options in grpo.OPTIONS.items()}
    calls["from an adapter"] = (
        jobs.train,
        job("from an adapter", KL, adapter={"init_from": models["start"]}, zero={"stage": 2}),
    )
    attention = {"targets": ["q_proj", "v_proj"]}
    calls["experts"] = (jobs.train, job("experts", KL, "mixtral", adapter=attention))
    calls["no signal"] = (
        counting_sequences,
        job("no signal", {"rewards": [grpo.reward("constant")]}),
    )

    evaluated = job("evaluated", {"eval_generations": 5}, data=held_out, train={"eval_every": 1})
    calls["evaluated"] = (jobs.train, evaluated)
    calls["judged"] = (judged, str(folder / "evaluated"))
    calls["generated"] = (jobs.generate, str(folder / "evaluated"), "Count to 1!")
    calls["own loop"] = (own_loop, evaluated)
    hanging = job("hanging", {"rewards": [grpo.reward("fragile")]}, train={"timeout": 1})
    calls["hanging"] = (with_fault, "hang", hanging)

    # As after a kill, the run has logged more than its checkpoint holds, and half a line.
    broken = str(on_three[0] / "broken.yaml")
    shutil.copytree(on_three[0] / "broken", folder / "resumed")
    with (folder / "resumed/rollouts.jsonl").open("a") as file:
        file.write(
            json.dumps(grpo.rollouts(folder / "resumed")[0] | {"step": 3}) + '\n{"step": 3, "ro'
        )
    calls["resumed"] = (jobs.train, broken, f"output={folder / 'resumed'}")
    calls["unbroken"] = (jobs.train, broken, f"output={folder / 'unbroken'}")
    with serving(models["llama"]) as server:
        for name, options in grpo.SERVER_OPTIONS.items():
            calls[name] = (jobs.train, job(name, options | {"sampler": server.url}))
        results = jobs.on_ranks(1, folder, calls)
    return folder, {name: result for name, [result] in results.items()}


def assert_follows_the_formula(run, model, objective):
    expected = grpo.replay(model, grpo.rollouts(run), objective)
    lines = jobs.metrics(run)
    assert len(lines) == 4
    assert [line["grad_norm"] for line in lines] == pytest.approx(
        [norm for _, norm in expected], rel=1e-4
    )
    assert [line["loss"] for line in lines] == pytest.approx(
        [loss for loss, _ in expected], abs=1e-4
    )
    assert plain.distance(plain.adapter_in(run / "adapter"), plain.adapter_of(model)) < 1e-3
    # Unless it draws ahead, the sampler has the very policy that is trained, at its temperature.
    is_same_policy = max(line["sampler_kl"] for line in lines) < 1e-8
    assert is_same_policy == ("sampler_ahead" not in objective)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_of_the_loss_follows_its_formula(on_one, models, name):
    assert on_one[1][name] == str(on_one[0] / name)
    model = plain.adapted(plain.base_model(models["llama"]))
    assert_follows_the_formula(on_one[0] / name, model, OPTIONS[name])


@pytest.mark.parametrize("name", LAYOUTS)
def test_three_ranks_follow_the_formula(on_three, models, name):
    family, objective, sections = LAYOUTS[name]
    assert isinstance(on_three[1][name][0], int), on_three[1][name]
    model = plain.base_model(models[family], sections.get("model", {}).get("quantize"))
    assert_follows_the_formula(on_three[0] / name, plain.adapted(model), objective)


def test_the_reference_is_the_adapter_that_the_run_started_from(on_one, models):
    model = plain.base_model(models["llama"])
    model = peft.PeftModel.from_pretrained(model, models["start"], is_trainable=True)
    assert_follows_the_formula(on_one[0] / "from an adapter", model, KL)
    first, second, *_ = jobs.metrics(on_one[0] / "from an adapter")
    assert first["kl"] < 1e-9 < second["kl"]


def test_a_mixture_of_experts_follows_the_formula(on_one, models):
    model = plain.adapted(plain.base_model(models["mixtral"]), target_modules=["q_proj", "v_proj"])
    assert_follows_the_formula(on_one[0] / "experts", model, KL)


def test_a_reward_model_gives_the_scores_that_plain_peft_gives(on_three, models):
    run = on_three[0] / "judged by a model"
    assert on_three[1]["judged by a model"][0] == str(run)
    adapter = on_three[0] / "judge/adapter"
    tokenizer = hf.AutoTokenizer.from_pretrained(adapter)
    judge = hf.AutoModelForSequenceClassification.from_pretrained(
        models["large vocabulary"],
        num_labels=1,
        pad_token_id=tokenizer.pad_token_id,
        attn_implementation="eager",
    )
    judge = peft.PeftModel.from_pretrained(judge, adapter).eval()
    lines = grpo.rollouts(run)
    assert "" in [line["completion"] for line in lines]
    for line in lines:
        chat = [
            {"role": "user", "content": line["prompt"]},
            {"role": "assistant", "content": line["completion"]},
        ]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        with torch.no_grad():
            assert line["reward"] == pytest.approx(
                judge(torch.tensor([ids])).logits.item(), abs=1e-4
            )
    assert_follows_the_formula(run, plain.adapted(plain.base_model(models["llama"])), {})


@pytest.mark.long
def test_a_plan_counts_the_reward_model_as_a_run_holds_it(on_three, tmp_path):
    recipe = str(on_three[0] / "judged by a model.yaml")
    planned = "memory.preflight=true", "train.steps=2", f"output={tmp_path / 'run'}"
    jobs.on_ranks(2, tmp_path, {"run": (jobs.train, recipe, *planned)})
    memory = json.loads((tmp_path / "run/memory.json").read_text())
    alone = safetune.plan(recipe, ["objective.rewards=[json]"], num_gpus=2)
    assert memory["plan"]["parts"]["weight shard"] > alone["parts"]["weight shard"]
    assert memory["peak_mib"] <= 1.05 * memory["plan"]["peak_mib"]


def test_rounding_does_not_split_a_tie_at_the_entropy_threshold():
    def sample(*completion):
        labels = np.array([-100, -100, *completion])
        return Sample([Example(np.array([5, 6, *completion]), labels)], {"advantage": 1.0})

    # All first tokens follow the same text, and so do the second ones of [7, 8] and [7, 9].
    samples = [sample(7, 8), sample(3, 8), sample(7, 9)]
    entropies = [np.array(values) for values in ([2 - 1e-7, 3], [2, 1], [2 + 1e-7, 3 + 1e-7])]
    scorers = SimpleNamespace(entropies=lambda *_: entropies)
    for share, expected in (0.5, [[1, 1], [1, 0], [1, 1]]), (0.1, [[0, 1], [0, 0], [0, 1]]):
        settings = load_recipe("smollm2_grpo", [f"objective.top_entropy_quantile={share}"])
        marked = Grpo(settings.objective).with_targets(samples, scorers)
        assert [each.sequences[0].extras[HIGH_ENTROPY][2:].tolist() for each in marked] == expected


def test_only_completions_with_an_advantage_are_run(on_one, on_three):
    lines = grpo.rollouts(on_three[0] / "defaults")
    with_advantage = [line for line in lines if line["advantage"]]
    assert 0 < sum(on_three[1]["defaults"]) == len(with_advantage) <= len(lines) * 4 / 7
    assert on_one[1]["no signal"] == 0
    assert [line["grad_norm"] for line in jobs.metrics(on_one[0] / "no signal")] == [0] * 4


def test_rollouts_and_metrics_say_what_was_drawn_and_scored(on_one):
    run = on_one[0] / "clipped"
    first, second = grpo.sets_of(grpo.rollouts(run))
    assert [(line["step"], line["row"]) for line in second[::3]] == [(3, 4), (3, 5), (3, 6)]
    for line in first + second:
        ids = line["completion_ids"]
        assert line["prompt_ids"] == byte_tokenizer().encode(grpo.ROWS[line["row"]]["prompt"])
        assert line["ended"] == (ids[-1] in grpo.END_TOKENS) and line["extras"] == {"first": ids[0]}
        [varied] = grpo.varied([ids], [line["row"]])
        assert line["reward"] == pytest.approx(varied - (0 if ids[0] % 2 else len(ids) / 2))

    drawn, reused, *_ = jobs.metrics(run)
    rewards = [line["reward"] for line in first]
    partly = [line["rewards"]["partly"] for line in first if line["rewards"]["partly"] is not None]
    expected = {
        "reward": statistics.mean(rewards),
        "reward_std": statistics.stdev(rewards),
        "rewards/partly/mean": statistics.mean(partly),
        "rewards/partly/std": statistics.stdev(partly),
        "rewards/characters": 11.5,
        "completion_length": statistics.mean(len(line["completion_ids"]) for line in first),
        "frac_truncated": statistics.mean(not line["ended"] for line in first),
    }
    assert {name: drawn[name] for name in expected} == pytest.approx(expected)
    assert 0 < drawn["frac_truncated"] < 1 and 3 < drawn["entropy"] < 5.6
    assert drawn["clip_ratio"] == 0 < reused["clip_ratio"] and "reward" not in reused


def test_a_reward_that_fails_is_named_with_its_row_and_the_run_is_saved(on_one, on_three):
    for outcome in on_three[1]["broken"]:
        assert (
            "fragile failed on row 1 (prompts.jsonl line 2): it raised KeyError" in outcome["error"]
        )
    assert (
        "row 1 (prompts.jsonl line 2): it gave no result in 0.5 s" in on_one[1]["hanging"]["error"]
    )
    for run in on_three[0] / "broken", on_one[0] / "hanging":
        assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-2"]


def test_resumed_on_other_ranks_it_has_the_same_rollouts_and_adapter(on_one):
    resumed = on_one[0] / "resumed"
    unbroken = on_one[0] / "unbroken"
    assert on_one[1]["resumed"] == str(resumed)
    assert grpo.rollouts(resumed) == grpo.rollouts(unbroken)
    assert len(grpo.rollouts(resumed)) == 2 * 7 * 3
    assert (
        plain.distance(*(plain.adapter_in(run / "adapter") for run in (resumed, unbroken))) < 1e-4
    )


def test_held_out_rewards_choose_best_and_eval_gives_them_again(on_one):
    run = on_one[0] / "evaluated"
    lines = jobs.metrics(run)
    rewards = [line["eval_reward"] for line in lines]
    assert len(set(rewards)) > 1
    state = json.loads((run / "checkpoints/step-4/state.json").read_text())["position"]
    assert state["best_loss"] == -max(rewards) and (run / "best").is_dir()
    judged = on_one[1]["judged"]
    assert judged["eval_reward"] == pytest.approx(rewards[-1])
    assert judged["base_eval_reward"] == pytest.approx(lines[0]["base_eval_reward"])
    # Evaluating changes nothing that is learnt.
    assert grpo.rollouts(run) == grpo.rollouts(on_one[0] / "defaults")


def test_a_loop_of_ones_own_gets_the_graded_completions(on_one):
    norms, reward = on_one[1]["own loop"]
    lines = jobs.metrics(on_one[0] / "evaluated")
    assert norms == pytest.approx([line["grad_norm"] for line in lines])
    assert reward == pytest.approx(lines[-1]["eval_reward"])


def test_the_report_shows_the_rewards_and_the_best_and_worst_answers(on_one):
    page = safetune.report(on_one[0] / "evaluated").read_text()
    for text in "held-out reward", "Best and worst answers", "Entropy", "Completion length":
        assert text in page
    assert "held-out loss" not in page.lower()
    assert "Reward: partly" in safetune.report(on_one[0] / "clipped").read_text()


def test_a_runs_folder_cannot_have_a_rewards_file_run(on_one, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(on_one[0] / "evaluated", run)
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    recipe = (run / "recipe.yaml").read_text().replace(grpo.__file__, str(tmp_path / "theirs.py"))
    (run / "recipe.yaml").write_text(recipe)
    with pytest.raises(safetune.UserError, match=r"theirs\.py:varied.*--trust-remote-code"):
        safetune.evaluate(run)
    safetune.merge(run, tmp_path / "merged")
    assert isinstance(on_one[1]["generated"], str) and not (tmp_path / "ran").exists()


def test_a_function_from_python_reaches_the_ranks(on_one, tmp_path):
    modulus = 17

    def score(completion_ids, number):
        pairs = zip(completion_ids, number, strict=True)
        return [0.1 if row % 3 == 0 else sum(ids) % modulus / 4 for ids, row in pairs]

    changes = {"objective.rewards": [score], "train.steps": 1, "output": tmp_path / "run"}
    run = safetune.train(on_one[0] / "defaults.yaml", changes, num_gpus=1)
    expected, *_ = grpo.sets_of(grpo.rollouts(on_one[0] / "defaults"))
    assert [line["reward"] for line in grpo.rollouts(run)] == [line["reward"] for line in expected]
    assert load_recipe(run / "recipe.yaml").objective.rewards == ["python:score"]
    with pytest.raises(safetune.UserError, match=r"Give objective\.rewards again"):
        safetune.evaluate(
            run, [f"data.eval={on_one[0] / 'held out.jsonl'}"], trust_remote_code=True
        )
