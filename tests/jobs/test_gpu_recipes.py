"""Every shipped GPU recipe peaks as planned on its kind of GPU, on a thin model of its family."""

import json
from functools import cache

import pytest
from support import cards, jobs, watched
from support.gpu_jobs import GRPO, LENGTH

from safetune.recipe.files import shipped_recipes
from safetune.recipe.load import load_recipe

pytestmark = [pytest.mark.gpu, pytest.mark.long]
RECIPES = {
    path.stem: recipe for path in shipped_recipes() if (recipe := load_recipe(path)).hardware.gpu
}
SIMULATED_AS = {"a100-40": "a100-40gb", "a100-80": "a100-80gb", "16GiB": "rtx4080"}


def cards_for(recipe):
    """How many, and of which kind."""
    return cards.ranks(min(recipe.hardware.num_gpus, 2)), SIMULATED_AS.get(
        recipe.hardware.gpu, recipe.hardware.gpu
    )


def kind_of_rows(recipe):
    if recipe.objective.kind == "grpo":
        return "prompts"
    if not recipe.objective.is_supervised:
        return "pairs"
    kinds = {"vision-encoder-decoder": "captions", "t5": "answers", "qwen2_5_vl": "images"}
    return kinds.get(recipe.model.shape["model_type"], "tokens")


def smaller(name, inputs, folder):
    """Only the model, the rows and the run's size change."""
    recipe = RECIPES[name]
    ranks = cards_for(recipe)[0]
    changes = {
        "model.path": inputs.model(name),
        "model.config": "{}",
        "data.train": inputs.rows_file(kind_of_rows(recipe), 64 if recipe.zero.config else 32),
        "data.columns": "{}",
        "data.max_length": LENGTH,
        "data.too_long": "truncate",
        "output": folder / name,
    }
    changes |= {f"data.{part}": 0.1 for part in ("eval", "test") if recipe.value(f"data.{part}")}
    if recipe.federated:
        changes |= {
            "federated.clients": 2,
            "federated.per_round": 2,
            "federated.rounds": 1,
            "federated.local_steps": 1,
        }
    else:
        changes["train.steps"] = 2
    if recipe.objective.kind == "grpo":
        changes |= dict(override.split("=", 1) for override in GRPO)
        changes |= {"objective.sampler": "local", "data.too_long": "drop"}
        changes["objective.mask_truncated_completions"] = "false"
    if recipe.zero.config:  # whose batch is 64 rows on two ranks
        changes["data.max_length"] = 32
    elif not recipe.federated:
        changes["train.global_batch"] = 2 * ranks
    if recipe.train.micro_batch_tokens:
        changes["train.micro_batch_tokens"] = 2 * LENGTH
    if (
        recipe.data.max_length > recipe.memory.attention_tile_tokens
    ):  # so that its rows still go in tiles
        changes["memory.attention_tile_tokens"] = LENGTH // 4
    if recipe.zero.sequence_parallel > 1:
        changes["zero.sequence_parallel"] = ranks
    if recipe.objective.teacher:
        changes["objective.teacher"] = inputs.model(name)
    if recipe.data.max_pixels:
        changes["data.max_pixels"] = 56 * 56
    return [f"{key}={value}" for key, value in changes.items()]


@pytest.fixture(scope="module")
def launch(tmp_path_factory, gpu_inputs):
    @cache
    def on(ranks, card):
        folder = tmp_path_factory.mktemp("recipes")
        names = [name for name, recipe in RECIPES.items() if cards_for(recipe) == (ranks, card)]
        calls = {name: (watched.train, name, *smaller(name, gpu_inputs, folder)) for name in names}
        return folder, jobs.on_ranks(ranks, folder, calls, card)

    return on


@pytest.mark.parametrize("name", RECIPES)
def test_two_steps_have_no_race_and_the_planned_peak(launch, name, record_property):
    folder, results = launch(*cards_for(RECIPES[name]))
    assert "error" not in results[name][0], results[name][0]["error"]
    # The DeepSpeed files begin with so high a loss scale that their first steps are skipped.
    figure = "loss" if RECIPES[name].zero.config else "grad_norm"
    assert [line[figure] > 0 for line in jobs.metrics(folder / name)] == [True, True]
    planned = json.loads((folder / name / "memory.json").read_text())["plan"]["peak_mib"]
    peak = max(result["peak_mib"] for result in results[name])
    record_property("peak over plan", round(peak / planned, 3))
    least_share = 0.95
    if RECIPES[name].model.shape["model_type"] in ("gpt_oss", "mixtral"):
        least_share = 0.85  # the plan is for a routing that fills the largest bucket of experts
    assert least_share * planned <= peak <= 1.05 * planned
