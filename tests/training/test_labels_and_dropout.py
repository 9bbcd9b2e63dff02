"""A classifier's labels stay with its head, and dropout is drawn only where it belongs.

The rows are model-written.
"""

import shutil
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from models import write_rows
from support import jobs

import safetune

NAMES, TEXTS = ["positive", "negative", "neutral"], ["aaaa", "mmmm", "zzzz"]
DROPOUT = {
    "adapter": {"dropout": 0.3},
    "model": {"config": {"attention_dropout": 0.3, "router_jitter_noise": 0.2}},
}
BALANCED = {"router_aux_loss_coef": 0.5}
MIXTURES = {
    "padded": {"train": BALANCED},
    "tiled": {"train": BALANCED, "memory": {"tile_tokens": 7, "attention_tile_tokens": 16}},
    "layer-major": {
        "train": BALANCED | {"micro_batch": "auto", "micro_batch_tokens": 34},
        "memory": {"offload_activations": True, "host_budget": "0.02MiB"},
    },
    "no checkpoints": {"train": BALANCED, "memory": {"checkpointing": False}},
}


def write_classifier(bert, folder):
    """A finished one, whose labels are not in sorted order."""
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(bert)
    config = hf.AutoConfig.from_pretrained(bert, id2label=dict(enumerate(NAMES)))
    model = hf.AutoModelForSequenceClassification.from_config(config)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(30):
        optimizer.zero_grad()
        model(**tokenizer(TEXTS, return_tensors="pt"), labels=torch.arange(3)).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def send(run, folder):
    shutil.copytree(f"{run}/adapter", folder)


def evaluated_twice(recipe):
    tuner = safetune.prepare(recipe)
    tuner.score_reference(tuner.batches_to_come())
    losses = [tuner.evaluate(tuner.data.eval)[0] for _ in range(2)]
    tuner.close()
    return losses


def routes_in_both_passes(recipe):
    """Return each layer's chosen experts while routes are counted, in forward, and in backward."""
    from safetune.model.experts.load import ExpertLoad

    tuner = None
    routes, watch = {"counted": {}, "learnt": {}, "recomputed": {}}, ExpertLoad._watch

    def watching(load, layer, module, chosen, weights):
        if tuner and tuner.model.training:
            if tuner.meter.phase == "backward":
                when = "recomputed"
            elif load.is_complete:
                when = "learnt"
            else:
                when = "counted"
            # A token's weights tell one draw from another even where its experts are the same.
            seen = zip(chosen.tolist(), weights.tolist(), strict=True)
            routes[when].setdefault(layer, []).extend([*experts, *own] for experts, own in seen)
        return watch(load, layer, module, chosen, weights)

    with patch.object(ExpertLoad, "_watch", watching):
        tuner = safetune.prepare(recipe)
        batch = next(tuner.batches())
        tuner.step(batch)  # after which the adapters' dropout matters too
        for seen in routes.values():
            seen.clear()
        tuner.step(batch)
    tuner.close()
    return routes


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("labels")
    base = write_classifier(tiny("bert"), folder / "base")

    def labelled(name, ending):
        rows = [
            {"text": text + ending, "label": label}
            for text, label in zip(TEXTS, NAMES, strict=True)
        ]
        return write_rows(folder / name, rows)

    def classifier(name, labels=(), **adapter):
        sections = {
            "objective": {"kind": "classify", "labels": list(labels)},
            "train": {"steps": 1, "lr": 0},
        }
        sections |= {"data": {"eval": labelled("held.jsonl", "")}, "adapter": adapter}
        return jobs.train, jobs.write_recipe(
            folder / f"{name}.yaml", base, labelled("rows.jsonl", "!"), **sections
        )

    sent = str(folder / "sent")
    calls = {
        "kept": classifier("kept"),
        "sorted": classifier("sorted", sorted(NAMES)),
        "send": (send, str(folder / "sorted"), sent),
        "sent": (jobs.generate, sent, "aaaa"),
        "onward": classifier("onward", init_from=sent),
        "onward in another order": classifier(
            "onward in another order", NAMES[::-1], init_from=sent
        ),
    }
    judged = [{"prompt": f"Say {n}", "completion": str(n), "label": n % 2 == 0} for n in range(8)]
    sections = {"objective": {"kind": "kto", "disable_dropout": False}, "data": {"eval": 0.5}}
    rows = write_rows(folder / "judged.jsonl", judged)
    calls["kto"] = (
        evaluated_twice,
        jobs.write_recipe(folder / "kto.yaml", tiny("gpt2 with dropout"), rows, **sections),
    )
    for name, sections in MIXTURES.items():
        recipe = jobs.write_recipe(
            folder / f"{name}.yaml", tiny("mixtral"), rows_file, **DROPOUT, **sections
        )
        calls[name] = routes_in_both_passes, recipe
    return folder, {name: outcome[0] for name, outcome in jobs.on_ranks(1, folder, calls).items()}


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("kept", NAMES),
        ("sorted", sorted(NAMES)),
        ("onward", sorted(NAMES)),
        ("onward in another order", NAMES[::-1]),
    ],
)
def test_a_head_that_has_learnt_the_classes_keeps_what_it_knows_of_each(
    ran, tmp_path, name, labels
):
    assert jobs.metrics(ran[0] / name)[0]["base_eval_accuracy"] == 1, ran[1][name]
    classify = hf.pipeline(
        "text-classification", str(safetune.merge(ran[0] / name, tmp_path)), device="cpu"
    )
    assert list(classify.model.config.id2label.values()) == labels
    assert [found["label"] for found in classify(TEXTS)] == NAMES


def test_an_adapters_folder_knows_its_labels(ran, tmp_path):
    assert ran[1]["sent"] == "positive"
    config = hf.AutoConfig.from_pretrained(safetune.merge(ran[0] / "sent", tmp_path))
    assert list(config.id2label.values()) == sorted(NAMES)


def test_kto_is_evaluated_without_dropout(ran):
    """A model that is still its reference has rewards of 0, and so a loss of 1 - sigmoid(0)."""
    assert ran[1]["kto"] == pytest.approx([0.5, 0.5], abs=1e-6)


@pytest.mark.parametrize("name", MIXTURES)
def test_routes_are_counted_with_the_dropout_of_the_pass_that_learns(ran, name):
    routes = ran[1][name]
    assert len(routes["counted"]) == 2 and bool(routes["recomputed"]) == (name != "no checkpoints")
    for layer, counted in routes["counted"].items():
        torch.testing.assert_close(torch.tensor(routes["learnt"][layer]), torch.tensor(counted))
    for layer, recomputed in routes["recomputed"].items():  # in another order, and some twice
        apart = torch.tensor(recomputed)[:, None] - torch.tensor(routes["counted"][layer])
        assert apart.abs().amax(2).amin(1).max() < 1e-5
