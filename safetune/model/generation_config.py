"""A base model's generation config, as plain values."""

from transformers import GenerationConfig

from safetune.disk import read_json
from safetune.model.base import Base
from safetune.recipe.schema import Json


def generation_values(base: Base) -> Json:
    """Return the values of the base's generation_config.json, or those that its config implies.

    They are not read through `GenerationConfig`, which refuses to save some values that it loads,
    such as a temperature with no sampling.
    """
    if base.folder:
        stored = read_json(base.folder / "generation_config.json")
        if stored:
            return stored
    return GenerationConfig.from_model_config(base.config).to_diff_dict()
