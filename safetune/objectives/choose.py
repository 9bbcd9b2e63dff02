"""Makes the objective that a recipe names. Its keys and traits are in `recipe/objective.py`."""

import sys
from typing import assert_never

from safetune.objectives.distill import Distill
from safetune.objectives.grpo import Grpo
from safetune.objectives.objective import Objective
from safetune.objectives.on_policy_distill import OnPolicyDistill
from safetune.objectives.preference import Dpo, Ipo, Kto, Orpo, Simpo
from safetune.objectives.scoring import Classify, Reward
from safetune.objectives.sft import Sft
from safetune.recipe.schema import Recipe


def choose_objective(
    recipe: Recipe, position_limit: int | None, media_token_id: int | None
) -> Objective:
    """Return the objective for `objective.kind`.

    `position_limit` is the most tokens that the model takes in one row, if it has a limit.
    `media_token_id` is the token that stands for a patch of an image, if it reads images.
    """
    settings = recipe.objective
    match settings.kind:
        case "sft":
            return Sft()
        case "dpo":
            return Dpo(settings)
        case "ipo":
            return Ipo(settings)
        case "simpo":
            return Simpo(settings)
        case "orpo":
            return Orpo(settings, media_token_id)
        case "kto":
            free_positions = (position_limit or sys.maxsize) - recipe.adapter.positions_taken
            return Kto(settings, max_length=min(recipe.data.max_length, free_positions))
        case "reward":
            return Reward(settings)
        case "classify":
            return Classify(settings)
        case "grpo":
            return Grpo(settings)
        case "distill":
            return Distill(settings)
        case "on_policy_distill":
            return OnPolicyDistill(settings)
    assert_never(settings.kind)
