"""Whether a model has routed experts, and recipes that are right only for a model without them.

Some keys of other tools mean more for a mixture of experts. `safetune convert` downloads nothing,
so it may not know what kind a model is. It then writes the recipe for a dense model, and says so
with `DENSE_ONLY` in `model.config`. A job checks that entry once it has the real config.
"""

from safetune.errors import UserError
from safetune.recipe.schema import Json, Recipe

DENSE_ONLY: Json = {"num_experts_per_tok": None}
# What the configs of various model families call the number of routed experts in a layer.
_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def count_experts(config: Json) -> int | None:
    """Return the most routed experts in any layer of a config.json, or None if it does not say."""
    counts = []
    for key, value in config.items():
        if isinstance(value, dict):  # such as `text_config`
            nested_count = count_experts(value)
            if nested_count is not None:
                counts.append(nested_count)
        elif key in _COUNT_KEYS and isinstance(value, list):  # one number for each layer
            counts += value
        elif key in _COUNT_KEYS:
            counts.append(value or 0)
    return max(counts, default=None)


def is_dense_only(recipe: Recipe) -> bool:
    """Whether the recipe's `model.config` has the entry `DENSE_ONLY`."""
    return DENSE_ONLY.items() <= recipe.model.config.items()


def without_dense_only(recipe: Recipe) -> Recipe:
    """Return the recipe with only those entries of `model.config` that change the config."""
    if not is_dense_only(recipe):
        return recipe
    changes = {key: value for key, value in recipe.model.config.items() if key not in DENSE_ONLY}
    return recipe.changed({"model.config": changes})


def check_dense_only(recipe: Recipe, config: Json) -> None:
    """Refuse a recipe that was converted for a dense model, if `config` has routed experts."""
    if not is_dense_only(recipe):
        return
    num_experts = count_experts(config) or 0
    if num_experts > 1:
        raise UserError(
            f"{recipe.model.path} is a mixture of experts, but this recipe was converted for a "
            "dense model, as num_experts_per_tok: null in model.config says. The original file "
            "may also adapt or balance the experts. The model's config.json is on this machine "
            "now, so run `safetune convert` again. Or remove that entry, and set adapter.expert_r "
            "and train.router_aux_loss_coef yourself."
        )
