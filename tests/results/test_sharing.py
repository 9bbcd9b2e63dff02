"""Combining adapters, pushing a run, and using a merged model. The rows are model-written."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
from models import write_model, write_rows
from support import hub, jobs, plain
from typer.testing import CliRunner

import safetune
from safetune.cli.commands import app

# It opens the reasoning, which these rows do not have. A merged model must know that too.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:<think>{% endif %}"
)
ROWS = [{"prompt": f"Say {n}", "completion": f"It is {n}"} for n in range(8)]
STACKS = ["experts.down_proj", "experts.gate_up_proj"]
# The base's family, and the options of each adapter.
COMBINATIONS = {
    "like": ("llama", [{"r": 2}, {"r": 2}]),
    "unlike": (
        "llama",
        [
            {"r": 3, "use_rslora": True, "target_modules": ["q_proj", "layers.1.mlp.up_proj"]},
            {"r": 2, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"q_proj": 7}},
            {"r": 1, "target_modules": ["o_proj"], "layers_to_transform": [0]},
        ],
    ),
    "transposed": ("gpt2", [{"fan_in_fan_out": True}, {"r": 1, "fan_in_fan_out": True}]),
    "embedding": ("llama", [{"target_modules": ["embed_tokens", "k_proj"]}] * 2),
    "experts": (
        "mixtral",
        [
            {"r": 2, "target_modules": ["q_proj"], "target_parameters": STACKS},
            {"r": 3, "target_modules": ["v_proj"], "target_parameters": STACKS[:1]},
        ],
    ),
}


def write_adapters(base, folder, all_options):
    folders = []
    for seed, options in enumerate(all_options):
        model = plain.adapted(plain.base_model(base), seed=seed, **{"lora_alpha": 3} | options)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder / f"adapter{seed}")
        folders.append(folder / f"adapter{seed}")
    return folders


def update_of(base, adapter):
    """Return what plain PEFT adds to each of the base's tensors, in fp64."""
    before = plain.base_model(base).double().state_dict()
    model = peft.PeftModel.from_pretrained(plain.base_model(base), adapter).double()
    after = model.merge_and_unload().state_dict()
    return {name: after[name] - before[name] for name in before}


def weighted_sum(base, adapters, weights):
    updates = [update_of(base, adapter) for adapter in adapters]
    return {
        name: sum(weight * update[name] for weight, update in zip(weights, updates, strict=True))
        for name in updates[0]
    }


@pytest.mark.parametrize("name", COMBINATIONS)
def test_the_combined_update_is_the_weighted_sum(tiny, tmp_path, name, record_property):
    family, all_options = COMBINATIONS[name]
    adapters = write_adapters(tiny(family), tmp_path, all_options)
    weights = [1.5, -0.25, 2][: len(adapters)]
    words = ["combine", *adapters, "--weights", *weights, "--output", tmp_path / "sum"]
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    expected = weighted_sum(tiny(family), adapters, weights)
    found = update_of(tiny(family), tmp_path / "sum")
    record_property("distance", plain.distance(found, expected))
    assert plain.distance(found, expected) < 1e-6
    assert max((found[key] - expected[key]).abs().max() for key in found) < 1e-6


def test_a_lower_rank_is_the_best_approximation(tiny, tmp_path, capsys):
    adapters = write_adapters(tiny("llama"), tmp_path, [{"r": 3}, {"r": 2}])
    expected = weighted_sum(tiny("llama"), adapters, [0.5, 0.5])
    truncated = dict(expected)
    for name, update in expected.items():
        if update.dim() == 2:
            u, values, vh = torch.linalg.svd(update, full_matrices=False)
            truncated[name] = u[:, :2] * values[:2] @ vh[:2]

    exact = safetune.combine(adapters, tmp_path / "exact")
    assert peft.PeftConfig.from_pretrained(exact).r == 5
    small = safetune.combine(adapters, tmp_path / "small", rank=2)
    assert peft.PeftConfig.from_pretrained(small).r == 2
    assert plain.distance(update_of(tiny("llama"), small), truncated) < 1e-6
    assert f"by {plain.distance(truncated, expected):.2%}" in capsys.readouterr().out


def test_layers_that_were_trained_whole_are_averaged(tiny, tmp_path):
    adapters = write_adapters(tiny("llama"), tmp_path, [{"modules_to_save": ["lm_head"]}] * 2)
    found = update_of(tiny("llama"), safetune.combine(adapters, tmp_path / "mean", [0.7, 0.3]))
    assert plain.distance(found, weighted_sum(tiny("llama"), adapters, [0.7, 0.3])) < 1e-6
    with pytest.raises(safetune.UserError, match="add up to 1"):
        safetune.combine(adapters, tmp_path / "sum", [1, 1])


def test_bases_are_told_apart_by_their_weights(tiny, tmp_path):
    [first] = write_adapters(tiny("llama"), tmp_path / "first", [{}])
    copy = shutil.copytree(tiny("llama"), tmp_path / "copy")
    [second] = write_adapters(copy, tmp_path / "second", [{}])
    safetune.combine([first, second], tmp_path / "same")

    other = plain.base_model(copy)
    other.model.layers[0].mlp.up_proj.weight.data[3, 3] += 1
    other.save_pretrained(copy)
    with pytest.raises(safetune.UserError, match="different bases"):
        safetune.combine([first, second], tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("options", "weights", "error"),
    [
        ({"use_dora": True}, None, "is a dora adapter"),
        ({"modules_to_save": ["lm_head"]}, None, "Only one of"),
        ({}, [1], "1 number, for 2 runs"),
        ({}, [1, float("nan")], "finite"),
    ],
)
def test_what_cannot_be_added_up_is_refused(tiny, tmp_path, options, weights, error):
    adapters = write_adapters(tiny("llama"), tmp_path, [{}, options])
    with pytest.raises(safetune.UserError, match=error):
        safetune.combine(adapters, tmp_path / "sum", weights)


def merged_and_used(run, folder, held_out):
    merged = str(safetune.merge(run, folder))
    return {
        "answers": [jobs.generate(source, "Say 1") for source in (run, merged)],
        "losses": [jobs.evaluate(source, held_out)["eval_loss"] for source in (run, merged)],
        "base": jobs.generate(merged, "Say 1", options={"base": True}),
    }


def combined_and_used(run, folder):
    combined = safetune.combine([f"{run}/best", f"{run}/checkpoints/step-4"], folder, [0, 1])
    return jobs.generate(str(combined), "Say 1")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    base = write_model("llama", folder / "small-llama")
    rows = write_rows(folder / "sayings.jsonl", ROWS[:6])
    held_out = write_rows(folder / "new.jsonl", ROWS[6:])
    data = {"eval": held_out, "template": TEMPLATE, "prompt_template": "Q {prompt}"}
    recipe = jobs.write_recipe(folder / "run.yaml", base, rows, data=data, train={"eval_every": 2})
    run = str(folder / "run")
    calls = {
        "train": (jobs.train, recipe),
        "merged": (merged_and_used, run, str(folder / "merged"), f"data.eval={held_out}"),
        "combined": (combined_and_used, run, str(folder / "combined")),
    }
    results = jobs.on_ranks(1, folder, calls)
    safetune.evaluate(run, metrics=["chrf"], max_new_tokens=6, num_gpus=1)
    return folder, {name: found[0] for name, found in results.items()}


def test_a_merged_model_answers_and_scores_as_its_run(ran):
    used = ran[1]["merged"]
    assert used["answers"][0] == used["answers"][1] != ""
    assert used["losses"][0] == pytest.approx(used["losses"][1], rel=1e-5)
    assert "--base needs the model from before training" in used["base"]["error"]
    kept = json.loads((ran[0] / "merged/safetune.json").read_text())
    assert kept["has_reasoning"] is False


def test_a_combination_of_a_runs_steps_keeps_its_template(ran):
    assert ran[1]["combined"] == ran[1]["merged"]["answers"][0]


@pytest.fixture
def own_hub(monkeypatch):
    with hub.serving() as port:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "none")
        yield hub.Hub


def test_a_pushed_run_is_private_and_its_card_says_how_it_was_made(ran, own_hub, tmp_path, capsys):
    run = shutil.copytree(ran[0] / "run", tmp_path / "run")
    (run / "adapter/notes.txt").write_text("Mine")
    with (run / "adapter/README.md").open("a") as file:
        file.write("My own words.\n")
    safetune.push(run, "me/tuned")

    assert f"Using {run / 'adapter'}: step 4 of 4" in capsys.readouterr().err
    assert own_hub.private is True and "notes.txt" not in own_hub.pushed
    weights = "adapter_model.safetensors"
    assert own_hub.pushed[weights] == (run / "adapter" / weights).read_bytes()
    card = own_hub.pushed["README.md"].decode()
    first, *_, last = jobs.metrics(run)
    chrf = json.loads((run / "evaluations.json").read_text())["scores"]["chrf"]
    for words in (
        "**Objective:** sft",
        "**Data:** sayings.jsonl",
        "**Base:** small-llama",
        "**Base's revision:** none, since it is a local folder",
        f"| Loss | {first['base_eval_loss']:.4f} | {last['eval_loss']:.4f} |",
        f"| chrF | – | {chrf:.4f} |",
        "My own words.",
    ):
        assert card.count(words) == 1
    assert str(ran[0]) not in card

    with pytest.raises(safetune.UserError, match="holds an adapter"):
        safetune.push(run, "me/tuned", merged=True)
    with pytest.raises(safetune.UserError, match="is private"):
        safetune.push(run, "me/tuned", public=True)


@pytest.mark.parametrize(("source", "merged"), [("run", True), ("merged", False)])
def test_a_merged_model_is_pushed_whole(ran, own_hub, source, merged):
    safetune.push(ran[0] / source, "me/tuned", public=True, merged=merged)
    assert own_hub.private is False and "adapter_config.json" not in own_hub.pushed
    assert own_hub.pushed["model.safetensors"] == (ran[0] / "merged/model.safetensors").read_bytes()
    card = own_hub.pushed["README.md"].decode()
    assert "library_name: transformers" in card and "**Data:** sayings.jsonl" in card


def test_only_what_is_finished_is_pushed(ran, own_hub, tmp_path):
    run = shutil.copytree(ran[0] / "run", tmp_path / "run")
    with pytest.raises(safetune.UserError, match="is a checkpoint"):
        safetune.push(run / "checkpoints/step-4", "me/tuned")
    for name in "finished.json", "evaluations.json":
        (run / name).unlink()
    with pytest.raises(safetune.UserError, match="is not finished"):
        safetune.push(run, "me/tuned")
    assert not own_hub.posted
