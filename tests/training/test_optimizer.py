"""AdamW in 8 bits against bitsandbytes' own, the embedding's own rate, and the schedules."""

import math
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from models import token_rows
from safetensors.torch import load_file
from support import jobs, plain

from safetune.errors import UserError
from safetune.recipe.load import load_recipe
from safetune.training.schedule import learning_rates

STEPS = 6
LR = 1e-3
EMBEDDING_LR = 3e-4
# With this rank, the MLP's factors are large enough for 8 bits, and attention's stay in fp32.
RANK = 70
ADAPTER = {"r": RANK, "modules_to_save": ["lm_head"]}
TRAIN = {"steps": STEPS, "lr": LR, "weight_decay": 0.1, "save_every": 3}
TRAIN |= {"optimizer": "adamw_8bit", "embedding_lr": EMBEDDING_LR}


def copy_until_step_3(source, target):
    if jobs.ranks_here().first:
        shutil.copytree(source, target)
        shutil.rmtree(f"{target}/checkpoints/step-{STEPS}")
        Path(target, "finished.json").unlink()
    jobs.ranks_here().gather(None)


def moment_bytes(recipe, *overrides):
    """Return the bytes that this rank holds of Adam's moments, and the trained parameters."""
    import safetune

    tuner = safetune.prepare(recipe, overrides)
    states = tuner.engine.basic_optimizer.state.values()
    held = sum(tensor.nbytes for state in states for tensor in state.values())
    parameters = sum(shape.numel() for shape in tuner.sharded.state.shapes.values())
    tuner.close()
    return held, parameters


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny, rows_file):
    folder = tmp_path_factory.mktemp("optimizer")
    recipe = jobs.write_recipe(
        folder / "run.yaml", tiny("llama"), rows_file, adapter=ADAPTER, train=TRAIN
    )

    def train(name, *overrides):
        return {name: (jobs.train, recipe, f"output={folder / name}", *overrides)}

    def resume(name, source):
        return {
            f"copy {name}": (copy_until_step_3, f"{folder}/{source}", f"{folder}/{name}")
        } | train(name)

    on_one = train("1") | resume("1 to 1", "1") | train("1, stage 0", "zero.stage=0")
    on_three = train("3") | resume("1 to 3", "1") | resume("3 to 3", "3")
    on_three |= train("3, stage 2", "zero.stage=2")
    on_three["bytes"] = (moment_bytes, recipe, "adapter.r=512")
    on_one |= train(
        "new token", "adapter.modules_to_save=[]", "model.new_tokens=[x1]", "train.steps=1"
    )
    refused = train("refused at once", "adapter.modules_to_save=[]")
    refused |= train("refused when loaded", "adapter.modules_to_save=[norm]")
    results = jobs.on_ranks(1, folder, on_one | refused) | jobs.on_ranks(3, folder, on_three)
    for name in refused:
        assert "nothing trains in the embedding" in results.pop(name)[0]["error"]
    for result in results.values():
        assert not isinstance(result[0], dict), result[0]["error"]
    (folder / "bytes").write_text(" ".join(map(str, results["bytes"][0])))
    return folder


@cache
def plain_run(model_folder, bits):
    """Return the losses and the change of each tensor, with bitsandbytes' or torch's AdamW."""
    import bitsandbytes

    model = plain.adapted(plain.base_model(model_folder), **ADAPTER)
    start = {name: tensor.clone() for name, tensor in plain.adapter_of(model).items()}
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        {"params": [weight], "lr": EMBEDDING_LR if "lm_head" in name else LR}
        for name, weight in trained.items()
    ]
    adamw = {8: bitsandbytes.optim.AdamW8bit, 32: torch.optim.AdamW}[bits]
    optimizer = adamw(groups, weight_decay=0.1, eps=1e-6)
    losses = []
    for batch in plain.in_batches(token_rows(), 5, STEPS):
        sums, counts = zip(*(plain.summed_loss(model, row) for row in batch), strict=True)
        loss = sum(sums) / sum(counts)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, start, change_from(start, plain.adapter_of(model))


def change_from(start, adapter):
    return {name: adapter[name] - start[name] for name in start}


@pytest.mark.parametrize(
    ("name", "of_the_rounding"),
    [("1", 0.35), ("1, stage 0", 0.35), ("3", 0.6), ("3, stage 2", 0.6), ("1 to 3", 0.6)],
)
def test_8_bits_follow_bitsandbytes(folder, tiny, name, of_the_rounding):
    losses, start, expected = plain_run(tiny("llama"), 8)
    *_, in_fp32 = plain_run(tiny("llama"), 32)
    change = change_from(start, plain.adapter_in(folder / name / "adapter"))
    rounding = plain.distance(in_fp32, expected)
    # So an optimizer that kept fp32 would fail.
    assert plain.distance(change, expected) < of_the_rounding * rounding
    assert [line["loss"] for line in jobs.metrics(folder / name)] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 3])
def test_resuming_on_the_same_ranks_loses_no_bit(folder, ranks):
    for file in "weights", "exp_avg", "exp_avg_sq":
        whole, resumed = [
            load_file(folder / run / f"checkpoints/step-{STEPS}/{file}.safetensors")
            for run in (f"{ranks}", f"{ranks} to {ranks}")
        ]
        assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_the_moments_take_a_quarter_of_the_memory(folder):
    held, parameters = map(int, (folder / "bytes").read_text().split())
    assert 2 < held / (parameters / 3) < 2.3


def rates(*overrides, total=20):
    recipe = load_recipe("quickstart", ["train.lr=2", "train.warmup_ratio=0", *overrides])
    schedule = learning_rates(recipe, total)
    return [schedule(update) for update in range(total + 1)]


def test_the_rate_decays_to_its_floor():
    floor = "train.min_lr_ratio=0.25", "train.warmup_steps=4"
    warmup = [0, 0.5, 1, 1.5]
    linear = [2 - 1.5 * done / 16 for done in range(17)]
    cosine = [0.5 + 0.75 * (1 + math.cos(math.pi * done / 16)) for done in range(17)]
    assert rates("train.schedule=linear", *floor) == pytest.approx(warmup + linear)
    assert rates("train.schedule=cosine", *floor) == pytest.approx(warmup + cosine)


def test_wsd_warms_up_stays_and_decays():
    wsd = "train.schedule=wsd", "train.warmup_steps=2", "train.decay_shape=linear"
    expected = [0, 1] + [2] * 15 + [1.5, 1, 0.5, 0]
    assert rates(*wsd, "train.decay_steps=4") == pytest.approx(expected)
    assert rates(*wsd, "train.decay_ratio=0.2") == pytest.approx(expected)
    assert rates(*wsd, "train.decay_steps=99", total=4) == pytest.approx([0, 1, 2, 1, 0])
    assert rates(*wsd, "train.min_lr_ratio=0.5")[-3:] == pytest.approx([2, 1.5, 1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.decay_steps=3"], "decay_steps needs schedule: wsd"),
        (["train.schedule=wsd", "train.decay_steps=3", "train.decay_ratio=0.5"], "not both"),
        (["train.schedule=constant", "train.min_lr_ratio=0.1"], "no meaning"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", overrides)
