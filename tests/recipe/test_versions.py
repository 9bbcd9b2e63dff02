"""The same command resumes a run that version 1 began, though shipped recipes have changed."""

import pytest

from safetune.recipe.load import load_recipe
from safetune.recipe.versions import as_it_began, as_recorded_then


def record_of_version_1(too_long):
    settings = {"data.too_long": too_long, "data.special_tokens": "parse"}
    return {"rules": "current", "settings": settings | {"model.quantize_experts": True}}


# Each recipe with its `data.too_long` in version 1.
@pytest.mark.parametrize(
    ("name", "too_long"),
    [
        ("flan_t5_xxl_lora", "truncate"),
        ("llama7b_lora_zero3", "truncate"),
        ("llama3_1_8b_dpo", "drop"),
        ("quickstart", "auto"),
    ],
)
def test_a_shipped_recipe_resumes_as_it_began(name, too_long):
    record = record_of_version_1(too_long)
    recipe = load_recipe(name, ["model.path=acme/small"])
    resumed = as_it_began(recipe, record)
    assert resumed.data.too_long == too_long
    assert (resumed.data.special_tokens, resumed.data.lossy_answers) == ("parse", "allow")

    settings = {key: resumed.value(key) for key in [*record["settings"], "data.lossy_answers"]}
    next_record = {"version": 1, "settings": as_recorded_then(settings, record)}
    assert as_it_began(recipe, next_record) == resumed


def test_a_value_that_the_user_changed_is_not_replaced():
    recipe = load_recipe("llama7b_lora_zero3", ["data.too_long=drop"])
    assert as_it_began(recipe, record_of_version_1("truncate")).data.too_long == "drop"
    current_run = record_of_version_1("truncate") | {"version": 2}
    assert as_it_began(load_recipe("flan_t5_xxl_lora"), current_run).data.too_long == "drop"
