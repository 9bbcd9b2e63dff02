"""Preferences, reward models and classifiers learn what their formulas do, on any ranks."""

import copy
import json
import shutil
from functools import cache
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers as hf
from models import write_rows
from safetensors.torch import load_file
from support import formulas, jobs, plain

import safetune
from safetune.recipe.load import load_recipe
from safetune.training.tuner import Tuner

DPO, REWARD, CLASSIFY = ({"kind": kind} for kind in ("dpo", "reward", "classify"))
OBJECTIVES = {
    "dpo": DPO,
    "ipo": {"kind": "ipo", "beta": 0.3, "sft_weight": 0.5},
    "simpo": {"kind": "simpo", "beta": 2.0, "label_smoothing": 0.1, "simpo_gamma": 0.7},
    "orpo": {"kind": "orpo"},
    "kto": {"kind": "kto", "undesirable_weight": 1.5},
    "reward": REWARD | {"center_rewards_coefficient": 0.01},
    "classify": CLASSIFY | {"label_smoothing": 0.1},
}
STEPS, LR = 3, 3e-3  # batches of 5, 5 and 1: in the last, two ranks have no row
AUTO = {"micro_batch": "auto", "micro_batch_tokens": 70}
OFFLOAD = {
    "memory": {"offload_activations": True, "host_budget": "0.009MiB"},
    "train": {"micro_batch": "auto"},
}
SPLIT = {"zero": {"sequence_parallel": 3}, "train": AUTO}
# By name: the ranks, the family, the objective, and the recipe's other sections.
CASES = {
    f"{kind} on {ranks} by {size}": (ranks, "llama", objective, {"train": train})
    for kind, objective in OBJECTIVES.items()
    for ranks, size, train in [(1, "1", {"micro_batch": 1}), (3, "tokens", AUTO)]
} | {
    "smoothed, padded": (
        3,
        "gpt2 with dropout",
        DPO | {"label_smoothing": 0.2, "sft_weight": 1.0},
        {},
    ),
    "robust, in 4 bits": (
        1,
        "llama",
        DPO | {"label_smoothing": 0.2, "loss_type": "robust"},
        {"model": {"quantize": "nf4"}},
    ),
    "offloaded": (3, "llama", DPO, OFFLOAD),
    "orpo apart": (1, "llama", OBJECTIVES["orpo"], {"memory": {"pairs_apart": True}}),
    "apart, attention kept": (
        1,
        "llama",
        DPO,
        {"memory": {"offload_activations": True, "pairs_apart": True, "keep_attention": True}},
    ),
    "split": (3, "llama", DPO, SPLIT),
    "experts apart": (3, "mixtral", DPO, OFFLOAD),
    "from an adapter": (3, "llama", DPO, {"adapter": {"init_from": "START"}}),
    "pissa": (1, "llama", DPO, {"adapter": {"init": "pissa"}}),
    "full": (3, "llama", DPO, {"adapter": {"method": "none"}}),
    "reward split and apart": (
        3,
        "llama",
        REWARD,
        SPLIT | {"memory": {"pairs_apart": True}, "train": {"micro_batch": 1}},
    ),
    "reward from an adapter, in 4 bits": (
        3,
        "llama",
        REWARD,
        {"adapter": {"init_from": "START"}, "model": {"quantize": "nf4"}},
    ),
    "reward in full": (1, "gpt2 with dropout", REWARD, {"adapter": {"method": "none"}}),
    "bert": (3, "bert", CLASSIFY, {"train": AUTO}),
    "reward on roberta": (1, "roberta", REWARD, {}),
}
RESUMED = {"dpo": "from an adapter", "kto": "kto on 3 by tokens", "damaged": "from an adapter"}


def start_of(recipe):
    """Saves the model as it starts, with its seeded head."""
    tuner = safetune.prepare(recipe)
    tuner.save(Path(recipe).with_suffix(".start"))
    tuner.close()


def counting_scores(verb, argument):
    """The result, and how many rows were scored on the way."""
    with patch.object(Tuner, "score", autospec=True, side_effect=Tuner.score) as score:
        return getattr(jobs, verb)(argument), sum(
            len(call.args[1]) for call in score.call_args_list
        )


def with_another_start(recipe, folder):
    plain.adapted(plain.base_model(load_recipe(recipe).model.path), lora_alpha=2).save_pretrained(
        folder
    )
    return jobs.train(recipe, "train.steps=4")


def lose_the_end(run, damage):
    """As a kill after the first step's checkpoint would."""
    if jobs.ranks_here().first:
        for folder in ["adapter", *(f"checkpoints/step-{step}" for step in (2, 3))]:
            shutil.rmtree(Path(run, folder))
        Path(run, "finished.json").unlink()
        file = Path(run, "reference_scores.json")
        file.write_text(file.read_text().replace("-", "-1", damage))


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny):
    folder, calls = tmp_path_factory.mktemp("preferences"), {1: {}, 3: {}}
    start = plain.adapted(plain.base_model(tiny("llama")), init_lora_weights=False, lora_alpha=2)
    for name in "start", "kept":  # the first is changed at the end
        start.save_pretrained(folder / name)

    def recipe(name, family, objective, sections):
        rows = write_rows(folder / f"{name}.jsonl", formulas.rows_for(objective["kind"]))
        sections = json.loads(json.dumps(sections).replace("START", str(folder / "start")))
        sections |= {
            "train": {"steps": STEPS, "lr": LR} | sections.get("train", {}),
            "objective": objective,
        }
        return jobs.write_recipe(
            folder / f"{name}.yaml", tiny(family), rows, data={"eval": rows}, **sections
        )

    for name, (ranks, *job) in CASES.items():
        path = recipe(name, *job)
        # The meter is a fifth of such a job's time. On three ranks, "flat" runs with it.
        calls[ranks][name] = jobs.train, path, f"memory.meter={ranks == 1}"
        if job[1]["kind"] in ("reward", "classify"):
            calls[1][f"{name} start"] = (
                start_of,
                recipe(f"{name} at", *job[:2], job[2] | {"zero": {}}),
            )
    for kind, other in RESUMED.items():
        path = recipe(f"resumed {kind}", *CASES[other][1:])
        calls[3][f"first {kind}"] = (
            jobs.train,
            path,
            "train.save_every=1",
            "train.keep_checkpoints=3",
        )
        calls[3][f"killed {kind}"] = (
            lose_the_end,
            str(folder / f"resumed {kind}"),
            99 * (kind == "damaged"),
        )
        calls[1][f"resumed {kind}"] = counting_scores, "train", path
    others = write_rows(
        folder / "others.jsonl",
        [pair | {"prompt": "?" + pair["prompt"]} for pair in formulas.PAIRS],
    )
    for name in "from an adapter", "full", "pissa":
        calls[1][f"eval {name}"] = jobs.evaluate, str(folder / name), f"data.eval={others}"
    for name in "kto on 3 by tokens", "bert", "reward in full":
        calls[1][f"eval {name}"] = jobs.evaluate, str(folder / name)
    calls[1]["score"] = jobs.generate, str(folder / "reward on 3 by tokens"), "3 + 1 =", None, " 4"
    calls[1]["label"] = jobs.generate, str(folder / "bert"), formulas.LABELLED[0]["text"]
    calls[1]["eval stored"] = counting_scores, "evaluate", str(folder / "full")
    calls[1]["other start"] = (
        with_another_start,
        str(folder / "resumed dpo.yaml"),
        str(folder / "start"),
    )
    long = "train.steps=40", "data.shuffle=true", "train.global_batch=3", "train.eval_every=20"
    calls[3]["flat"] = jobs.train, recipe("flat", *CASES["offloaded"][1:]), *long
    outcomes = jobs.on_ranks(3, folder, calls[3]) | jobs.on_ranks(1, folder, calls[1])
    return folder, {name: of_ranks[0] for name, of_ranks in outcomes.items()}


def with_head(folder, objective):
    labels = formulas.CLASSES if objective["kind"] == "classify" else ["reward"]
    padding = hf.AutoTokenizer.from_pretrained(folder).pad_token_id
    options = {
        "id2label": dict(enumerate(labels)),
        "pad_token_id": 2 if padding is None else padding,
    }
    return hf.AutoModelForSequenceClassification.from_pretrained(folder, **options)


def first_model(folder, tiny, name):
    _, family, objective, sections = CASES[name]
    adapter, quantize = sections.get("adapter", {}), sections.get("model", {}).get("quantize")
    if objective["kind"] in ("reward", "classify"):
        if adapter.get("method") == "none":
            return with_head(folder / f"{name} at.start", objective)
        base = with_head(tiny(family), objective)
        if quantize:
            plain.round_to_four_bits(
                [m for m in base.model.modules() if isinstance(m, torch.nn.Linear)], quantize, True
            )
        return peft.PeftModel.from_pretrained(base, folder / f"{name} at.start", is_trainable=True)
    base = plain.base_model(tiny(family), quantize)
    if "init_from" in adapter:
        return peft.PeftModel.from_pretrained(base, folder / "kept", is_trainable=True)
    if family == "mixtral":
        return plain.adapted(base, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    return (
        base
        if "method" in adapter
        else plain.adapted(base, init_lora_weights=adapter.get("init", True))
    )


@pytest.fixture(scope="module")
def trained(ran, tiny):
    @cache
    def train(name):
        objective, model, metrics = CASES[name][2], first_model(ran[0], tiny, name).eval(), []
        reference, model.train = copy.deepcopy(model), lambda mode=True: model  # with no dropout

        def loss(model, batch):
            value, found = formulas.loss_of(model, reference, batch, objective)
            metrics.append(found)
            return value, 1

        batches = plain.in_batches(formulas.rows_for(objective["kind"]), 5, STEPS)
        steps = plain.train(model, [[batch] for batch in batches], LR, loss=loss)
        return (
            model,
            reference,
            [{"loss": a, "grad_norm": b} | c for (a, b), c in zip(steps, metrics, strict=True)],
        )

    return train


def picked(lines, expected):
    return [
        {key: line[key] for key in wanted} for line, wanted in zip(lines, expected, strict=True)
    ]


def near(expected):
    return [pytest.approx(line, rel=1e-3, abs=2e-5) for line in expected]


@pytest.mark.parametrize("name", CASES)
def test_it_learns_what_its_formula_on_plain_peft_learns(ran, trained, name):
    assert ran[1][name] == str(ran[0] / name)
    (model, reference, expected), lines, objective = (
        trained(name),
        jobs.metrics(ran[0] / name),
        CASES[name][2],
    )
    assert picked(lines, expected) == near(expected)
    held_out = evaluated(model, reference, formulas.rows_for(objective["kind"]), objective)
    assert picked(lines[-1:], [held_out]) == near([held_out])


@torch.no_grad()
def evaluated(model, reference, rows, objective):
    """A loss that depends on the batch is taken a global batch at a time."""
    losses = [
        len(batch) * formulas.loss_of(model, reference, batch, objective)[0]
        for batch in plain.in_batches(rows, 5, 3)
    ]
    metrics = formulas.loss_of(model, reference, rows, objective)[1] | {
        "loss": sum(losses).item() / len(rows)
    }
    return {f"eval_{key}": value for key, value in metrics.items() if key != "kl"}


def test_the_cases_reach_what_they_are_for(ran, trained):
    assert max(line["kl"] for line in trained("kto on 1 by 1")[2]) > 0.01
    assert any("pooler" in name for name in plain.adapter_in(ran[0] / "bert/adapter"))
    started, given = (
        plain.adapter_in(ran[0] / name)
        for name in ("reward from an adapter, in 4 bits at.start", "kept")
    )
    assert (
        started.pop("base_model.model.score.weight").std() > 0
        and plain.distance(started, given) == 0
    )


@pytest.mark.parametrize(("kind", "unbroken"), RESUMED.items())
def test_a_run_resumed_on_other_ranks_has_the_unbroken_runs_losses(ran, trained, kind, unbroken):
    # KTO scores the policy on its 6 rows left and 11 held out.
    # With no stored scores, DPO needs all 11 pairs again.
    assert ran[1][f"resumed {kind}"] == [
        str(ran[0] / f"resumed {kind}"),
        {"dpo": 0, "kto": 17, "damaged": 11}[kind],
    ]
    expected = trained(unbroken)[2]
    assert picked(lines := jobs.metrics(ran[0] / f"resumed {kind}"), expected) == near(expected)
    assert [len(line["rank_peak_mib"]) for line in lines] == [3, 1, 1]


def test_the_stored_reference_serves_eval_and_a_changed_one_is_refused(ran):
    assert (
        ran[1]["eval stored"][1] == 0
        and "adapter.init_from: the content of" in ran[1]["other start"]["error"]
    )


def test_memory_is_flat(ran):
    resting = [line["resting_mib"] for line in jobs.metrics(ran[0] / "flat")]
    assert (
        len(resting) == 40 and min(resting[-5:]) <= min(resting[2:7]) + 0.02
    )  # gloo may hold a message late


@pytest.mark.parametrize(
    "name", ["from an adapter", "full", "pissa", "kto on 3 by tokens", "bert", "reward in full"]
)
def test_eval_compares_with_the_start_also_on_rows_that_the_run_never_saw(ran, trained, name):
    objective = CASES[name][2]
    rows = (
        [row | {"prompt": "?" + row["prompt"]} for row in formulas.PAIRS]
        if objective == DPO
        else None
    )
    expected = evaluated(
        *trained(name)[:2], rows or formulas.rows_for(objective["kind"]), objective
    )
    assert picked([ran[1][f"eval {name}"]], [expected]) == near([expected])


@torch.no_grad()
def test_generate_gives_a_score_or_a_label(ran, trained):
    score = formulas.logits_of(trained("reward on 3 by tokens")[0], "3 + 1 = 4</s>").item()
    assert float(ran[1]["score"]) == pytest.approx(score, abs=1e-3)
    assert (
        ran[1]["label"]
        == formulas.CLASSES[
            formulas.logits_of(trained("bert")[0], formulas.LABELLED[0]["text"]).argmax()
        ]
    )


@pytest.mark.parametrize(
    "name", ["bert", "bert/checkpoints/step-3", "reward on 3 by tokens", "reward on roberta"]
)
def test_a_head_loads_in_plain_peft_and_merges_with_its_labels(ran, trained, tiny, name, tmp_path):
    run = name.partition("/")[0]
    (_, family, objective, _), expected = (
        CASES[run],
        formulas.logits_of(trained(run)[0], "7 + 1 = 8").detach(),
    )
    loaded = peft.PeftModel.from_pretrained(
        with_head(tiny(family), objective), ran[0] / run / "adapter"
    )
    safetune.merge(ran[0] / name, tmp_path / "merged")
    merged, info = hf.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "merged", output_loading_info=True
    )
    for model in loaded, merged:
        torch.testing.assert_close(
            formulas.logits_of(model.eval(), "7 + 1 = 8"), expected, rtol=2e-3, atol=2e-3
        )
    assert not any(info.values()) and not any(
        "lm_head" in key for key in load_file(tmp_path / "merged/model.safetensors")
    )
    assert list(merged.config.id2label.values()) == (
        formulas.CLASSES if run == "bert" else ["reward"]
    )
    assert (
        hf.AutoTokenizer.from_pretrained(tmp_path / "merged").pad_token_id
        == merged.config.pad_token_id
        is not None
    )


def test_the_report_shows_the_objectives_metrics(ran, tmp_path):
    page = safetune.report(
        [ran[0] / "bert", ran[0] / "split"], tmp_path / "report.html"
    ).read_text()
    assert all(
        f"<h3>{title}</h3>" in page
        for title in ("Reward accuracy", "Reward margin", "Accuracy", "Macro F1")
    )
    assert f"<td>{jobs.metrics(ran[0] / 'bert')[-1]['eval_macro_f1']:.4f}</td>" in page
