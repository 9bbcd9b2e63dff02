"""The examples of objectives of one's own learn what they would on plain PEFT.

The pairs are model-written.
"""

import io
import re
import runpy
import sys
from contextlib import redirect_stdout
from unittest.mock import patch

import numpy as np
import pytest
import torch
from models import byte_tokenizer, token_rows, write_rows
from support import jobs, plain

import safetune
from safetune.data.sample import Example, Sample
from safetune.execution.batching import Batching
from safetune.training.tuner import Tuner

# Batches of 5, 5 and 1: in the last, one rank has no pair.
PAIRS = [
    {"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": " no idea"[: n + 2]}
    for n in range(11)
]
CASES = {
    "llama": ("llama", {}, {}),
    "capped logits, a side at a time": (
        "gemma2",
        {"train": {"micro_batch": 1}, "memory": {"pairs_apart": True}},
        {},
    ),
    "an adapter on a tied head": (
        "gpt2",
        {"adapter": {"targets": ["c_fc", "lm_head"]}},
        {"target_modules": ["c_fc", "lm_head"]},
    ),
    "a trained head": (
        "llama",
        {"adapter": {"modules_to_save": ["lm_head"]}},
        {"modules_to_save": ["lm_head"]},
    ),
}


PROMPTS = [[40, 41, 42, 43, 44], [50], [60, 61, 62]]


def example(*arguments, name="preference"):
    sys.argv[1:] = arguments
    with redirect_stdout(io.StringIO()) as said:
        runpy.run_path(str(jobs.ROOT / f"examples/{name}.py"))
    return said.getvalue()


def run_twice(recipe):
    class Twice:
        def weight(self, sample):
            return 1

        def loss(self, policy, samples):
            return {"loss": sum(policy.summed_loss(samples[0].sequences) for _ in range(2))}

    with pytest.raises(safetune.UserError) as caught:
        safetune.prepare(recipe).step(token_rows(2), objective=Twice())
    return str(caught.value)


def policy_gradient(recipe):
    drawn, sample = [], Tuner.sample
    with patch.object(
        Tuner, "sample", lambda *call: drawn.append([call[1], sample(*call)]) or drawn[-1][1]
    ):
        example(recipe, name="policy_gradient")
    return drawn


def draw(recipe):
    tuner = safetune.prepare(recipe, ["train.micro_batch=auto"])
    found = {
        "greedy": tuner.sample(PROMPTS, 5, 0),
        "many": tuner.sample(PROMPTS[:1] * 1500, 1, 0.3),
    }
    found["drawn"] = tuner.sample(PROMPTS, 5)
    tuner.draws, tuner.batching = tuner.draws - 1, Batching(1)
    found["drawn one by one"] = tuner.sample(PROMPTS, 5)
    tuner.close()
    return found


def own_pairs(recipe, pairs):
    """A built-in objective on rows that are not the recipe's."""
    tuner = safetune.prepare(recipe, ["objective.kind=dpo", f"data.train={pairs}"])
    first, late = (
        [Sample([Example(*[np.arange(3, 9) + side] * 2) for side in (at, 20)])] for at in (0, 1)
    )
    found = [tuner.step(first).loss, tuner.step(first).loss]
    for rows in late, token_rows(2), []:
        with pytest.raises(safetune.UserError) as caught:
            tuner.step(rows)
        found.append(str(caught.value))
    tuner.close()
    return found


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("objectives")
    pairs = write_rows(folder / "pairs.jsonl", PAIRS)
    calls = {
        name: (
            example,
            jobs.write_recipe(folder / f"{name}.yaml", tiny(family), rows_file, **sections),
            pairs,
        )
        for name, (family, sections, _) in CASES.items()
    }
    calls["drawn"] = draw, str(folder / "llama.yaml")
    calls["own pairs"] = own_pairs, str(folder / "llama.yaml"), pairs
    calls["gradient"] = (
        policy_gradient,
        jobs.write_recipe(folder / "gradient.yaml", tiny("llama"), rows_file),
    )
    calls["twice"] = run_twice, str(folder / "llama.yaml")
    return folder, {name: outcome[0] for name, outcome in jobs.on_ranks(2, folder, calls).items()}


def preference(model, pair):
    """Return the chosen answer's log-probability less the rejected one's, each taken alone."""
    prompt, losses = byte_tokenizer().encode(pair["prompt"]), []
    for side in "chosen", "rejected":
        answer = [*byte_tokenizer().encode(pair[side]), 2]
        losses.append(
            plain.summed_loss(
                model, {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
            )
        )
    return losses[1][0] - losses[0][0]


@pytest.mark.parametrize("name", CASES)
def test_the_example_learns_what_plain_peft_learns(ran, tiny, name):
    (family, _, lora), margins = CASES[name], []
    reference, model = (
        plain.base_model(tiny(family)),
        plain.adapted(plain.base_model(tiny(family)), **lora),
    )

    def dpo(model, pair):
        margins.append(0.1 * (preference(model, pair) - preference(reference, pair).detach()))
        return torch.log1p(torch.exp(-margins[-1])), 1

    steps = plain.train(model, batches := plain.in_batches(PAIRS, 5, 3), loss=dpo)
    means = [part.mean().item() for part in torch.stack(margins).split(list(map(len, batches)))]
    printed = [
        tuple(map(float, line)) for line in re.findall(r"loss (\S+) margin (\S+)", ran[1][name])
    ]
    assert printed == [
        pytest.approx((step[0], mean), abs=5e-4) for step, mean in zip(steps, means, strict=True)
    ]
    assert (
        plain.distance(plain.adapter_in(ran[0] / name / "adapter"), plain.adapter_of(model)) < 1e-3
    )


def test_the_policy_gradient_example_learns_what_plain_peft_learns_from_its_answers(ran, tiny):
    def weighted(model, row):
        prompt, answer, advantage = row
        row = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        return advantage * plain.summed_loss(model, row)[0], 1

    batches, model = [], plain.adapted(plain.base_model(tiny("llama")))
    for prompts, answers in ran[1]["gradient"]:
        texts = byte_tokenizer().batch_decode(answers, skip_special_tokens=True)
        rewards = torch.tensor(
            [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]
        ).view(2, 8)
        batches.append(
            list(zip(prompts, answers, (rewards - rewards.mean(1, True)).view(-1), strict=True))
        )
    assert all(norm > 0 for _, norm in plain.train(model, batches, loss=weighted))
    assert (
        plain.distance(plain.adapter_in(ran[0] / "gradient/adapter"), plain.adapter_of(model))
        < 1e-3
    )


@torch.no_grad()
def test_answers_are_drawn_from_the_models_distribution_however_they_are_batched(ran, tiny):
    model, found = plain.base_model(tiny("llama")), ran[1]["drawn"]
    alone = [
        model.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :].tolist()
        for ids in PROMPTS
    ]
    assert found["greedy"] == alone != found["drawn"] == found["drawn one by one"]
    shares = (model(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.3).softmax(0)
    counted = torch.bincount(torch.tensor(found["many"])[:, 0], minlength=len(shares)) / 1500
    assert shares.max() > 0.05 and (counted - shares).abs().max() < 0.025


def test_the_reference_takes_new_rows_only_before_the_first_update(ran):
    first, second, late, single, empty = ran[1]["own pairs"]
    assert first == pytest.approx(np.log(2)) and second < 0.9 * first
    assert "Call score_reference" in late and "Sample([chosen, rejected])" in single
    assert "at least one row" in empty


def test_an_objective_that_runs_the_model_twice_is_refused(ran):
    assert "runs the model once" in ran[1]["twice"]
