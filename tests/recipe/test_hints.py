"""An unknown key gets a hint only where it is a slip for a real one."""

import pytest

from safetune.recipe.mistakes import advice_for_unknown


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.epoch", "train.epochs"),
        ("train.global-batch", "train.global_batch"),
        ("train.globalbatch", "train.global_batch"),
        ("train.batch_global", "train.global_batch"),
        ("data.max_lenght", "data.max_length"),
        ("adapter.target", "adapter.targets"),
        ("model.quantise", "model.quantize"),
        ("memory.offload", "memory.offload_activations or memory.offload_teacher_head"),
        ("data.shedule", "train.schedule"),
        ("train.warmup", "train.warmup_steps or train.warmup_ratio"),
        ("adaptor", "adapter"),
    ],
)
def test_a_slip_is_named(typed, meant):
    assert advice_for_unknown(typed) == f" Did you mean {meant}?"


@pytest.mark.parametrize(
    "typed",
    [
        "train.foo",
        "train.momentum",
        "train.save_best",
        "train.eval_batch",
        "data.min_length",
        "data.num_workers",
        "data.experts",
        "adapter.colour",
        "model.device",
        "memory.pinned",
    ],
)
def test_another_idea_gets_no_unrelated_key(typed):
    assert advice_for_unknown(typed) == ""
