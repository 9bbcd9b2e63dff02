"""What an unset budget may change, and which variant it takes."""

import random
from dataclasses import replace

import pytest

from safetune.cluster.gpus import Target, gpu_ranks
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Recipe
from safetune.sizing.child import plan_in_child
from safetune.sizing.cost_model import Forecast
from safetune.sizing.fastest import Goal
from safetune.sizing.variants import may_change

GOAL = Goal(room_mib=850, slowdown=1.08, all_room_mib=970, host_room_mib=100)
LEAN = Forecast({}, 0, peak_mib=200, offloaded_mib=0, seconds=10)


def variant(peak_mib, seconds, offloaded_mib=0):
    return Forecast({"name": (peak_mib, seconds)}, 0, peak_mib, offloaded_mib, seconds)


def test_the_smallest_variant_that_is_nearly_the_fastest_wins():
    nearly = variant(500, 7.5)
    assert GOAL.winner([LEAN, variant(400, 7.6), nearly, variant(800, 7)]) == nearly


def test_it_stays_near_what_all_of_the_memory_would_give():
    fastest = variant(800, 7)
    assert GOAL.winner([LEAN, variant(500, 7.5), fastest, variant(960, 6.6)]) == fastest


def test_a_variant_must_fit_the_host_too():
    assert GOAL.winner([LEAN, variant(100, 5, offloaded_mib=101)]) == LEAN


def test_only_the_lean_layout_may_go_beyond_the_share_of_memory():
    large = Forecast({}, 0, peak_mib=900, offloaded_mib=0, seconds=10)
    assert GOAL.winner([large, variant(860, 5), variant(800, 20)]) == large
    assert GOAL.winner([variant(860, 5)]) is None


@pytest.mark.parametrize("seed", range(20))
def test_no_variant_that_fits_is_much_faster_than_the_winner_or_smaller_and_as_fast(seed):
    draw = random.Random(seed)
    others = [variant(draw.randrange(100, 1200), draw.uniform(5, 12)) for _ in range(30)]
    winner = GOAL.winner([LEAN, *others])
    assert winner.peak_mib <= 850
    for other in others:
        if other.peak_mib <= 850:
            assert winner.seconds <= 1.08 * other.seconds
            assert other.peak_mib >= winner.peak_mib or other.seconds > winner.seconds


def test_a_key_that_is_set_to_its_default_stays_set_on_the_way_to_a_rank():
    recipe = load_recipe("llama7b_lora_zero3", ["zero.stage=3", "memory.tile_tokens=null"])
    arrived = Recipe.model_validate(recipe.changed({"train.lr": 0.1}).given_values())
    assert not may_change(arrived, "zero.stage")
    assert may_change(arrived, "memory.plain_blocks") and may_change(arrived, "memory.tile_tokens")
    assert may_change(arrived.changed({"memory.budget": "auto"}), "zero.stage")


def plan_of(model, target, *overrides):
    recipe = {
        "model": {"path": model},
        "data": {"train": "none", "max_length": 128},
        "train": {"global_batch": 16},
    }
    return plan_in_child(load_recipe(recipe, overrides), target)


def test_a_gpu_spends_its_memory_on_all_but_the_keys_that_are_set(tiny):
    two_gpus = gpu_ranks("rtx3080", 2)
    default = plan_of(tiny("deep"), two_gpus)
    lean = plan_of(tiny("deep"), two_gpus, "memory.budget=min")
    assert lean["chosen"] == {}
    assert default["seconds_per_step"] < lean["seconds_per_step"] / 4
    assert default["micro_batch"] == 8

    pinned = plan_of(tiny("deep"), two_gpus, "zero.stage=3", "memory.checkpointing=true")
    assert pinned["micro_batch"] == 8
    assert pinned["execution"]["layout"]["gathers_weights"]
    assert pinned["execution"]["activations"]["plain_blocks"] == 0


def test_a_cpu_stays_lean(tiny):
    assert plan_of(tiny("deep"), Target(None, 2, 20_000), "data.max_length=8")["chosen"] == {}


@pytest.mark.long
def test_weights_that_fill_the_default_share_go_to_the_host_if_it_has_room():
    recipe = load_recipe("qwen3_235b_qlora")
    target = gpu_ranks("a100-40", 4)
    with_room = plan_in_child(recipe, target)
    without = plan_in_child(recipe, replace(target, host_mib=20_000))
    assert with_room["chosen"]["zero.offload_params"] is True and without["chosen"] == {}
    assert with_room["peak_mib"] + with_room["allowance_mib"] <= 0.85 * target.capacity_mib
    assert with_room["seconds_per_step"] < without["seconds_per_step"] / 1.5
