"""TRL's and Axolotl's files for distillation, as recipes. The files here are model-written."""

import pytest
import yaml

import safetune
from safetune.recipe.load import load_recipe

AXOLOTL = {
    "plugins": ["axolotl.integrations.kd.KDPlugin"],
    "kd_trainer": True,
    "kd_alpha": 0.6,
    "kd_ce_alpha": 0.2,
    "kd_temperature": 2.0,
    "kd_normalize_topk": True,
    "sample_packing": True,
    "datasets": [
        {
            "path": "acme/rows",
            "type": "axolotl.integrations.kd.chat_template",
            "logprobs_field": "p",
        }
    ],
}
TRL = {"teacher_model_name_or_path": "acme/large", "dataset_name": "acme/rows"}


@pytest.fixture
def convert(tmp_path, tiny):
    def converted(values, *overrides):
        model_key = "base_model" if "kd_trainer" in values else "model_name_or_path"
        path = tmp_path / "theirs.yaml"
        path.write_text(yaml.safe_dump({model_key: tiny("llama"), **values}))
        return load_recipe(yaml.safe_load(safetune.convert(path, overrides)))

    return converted


@pytest.mark.parametrize(
    ("values", "overrides", "expected"),
    [
        (
            AXOLOTL,
            ["objective.teacher=acme/large"],
            {"kind": "distill", "label_share": 0.25, "temperature": 2, "divergence": "forward_kl"},
        ),
        (TRL | {"lmbda": 0}, [], {"kind": "distill", "divergence": "jsd", "temperature": 1}),
        (
            TRL | {"max_completion_length": 2000, "temperature": 0.7},
            [],
            {"kind": "on_policy_distill", "max_new_tokens": 2000, "temperature": 0.7},
        ),
        (
            TRL | {"beta": 0.2, "temperature": 2, "max_completion_length": 9},
            ["objective.kind=distill"],
            {"kind": "distill", "jsd_beta": 0.2, "temperature": 2},
        ),
    ],
)
def test_the_loss_is_carried_over(convert, values, overrides, expected):
    recipe = convert(values, *overrides)
    assert recipe.objective.teacher == "acme/large"
    assert recipe.objective.model_dump(include=set(expected)) == pytest.approx(expected)
    assert recipe.data.packing == (values is AXOLOTL)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (AXOLOTL, "objective.teacher=VALUE"),
        (TRL | {"lmbda": 0.5}, "lmbda: 0.5"),
        (TRL | {"beta": 0.5}, "beta: 0.5"),
        (TRL | {"lmbda": 0, "seq_kd": True}, "seq_kd"),
        (TRL | {"top_p": 0.9}, "top_p"),
    ],
)
def test_what_would_learn_otherwise_is_refused(convert, values, cause):
    with pytest.raises(safetune.UserError, match=cause):
        convert(values)
