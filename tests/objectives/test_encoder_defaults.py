"""On a CPU an encoder trains without checkpoints, unless its recipe asks for them."""

import pytest
import transformers as hf

from safetune.cluster.gpus import cpu_ranks
from safetune.recipe.load import default_recipe
from safetune.resolve.job import resolve


@pytest.mark.parametrize(
    ("family", "overrides", "checkpoints"),
    [
        ("bert", [], False),
        ("bert", ["memory.budget=min"], True),
        ("bert", ["memory.checkpointing=true"], True),
        ("bert", ["memory.offload_activations=true"], True),
        ("llama", [], True),
    ],
)
def test_only_an_encoder_at_the_defaults_has_none(tmp_path, family, overrides, checkpoints):
    hf.AutoConfig.for_model(family, pad_token_id=0).save_pretrained(tmp_path)
    recipe = default_recipe(str(tmp_path), ["objective.kind=reward", *overrides])
    job = resolve(recipe, cpu_ranks(1), shape_only=True)
    assert job.recipe.memory.checkpointing == checkpoints
