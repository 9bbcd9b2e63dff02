"""The learning rate, as a function of how many updates have been made."""

import math
from collections.abc import Callable

import torch
from deepspeed.runtime import lr_schedules
from transformers import get_scheduler

from safetune.recipe.deepspeed_json import SCHEDULERS, scheduler_of
from safetune.recipe.schema import Json, Recipe

Schedule = Callable[[int], float]


def learning_rates(recipe: Recipe, total: int) -> Schedule:
    """Return the schedule of a run of `total` steps: the recipe's, or its DeepSpeed JSON's."""
    train = recipe.train
    warmup = train.warmup_steps or math.ceil(train.warmup_ratio * total)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=train.lr)  # only since schedulers need one

    from_json = scheduler_of(recipe)
    if from_json is not None:
        name, given = from_json
        defaults = {"warmup_max_lr": train.lr, "warmup_num_steps": warmup, "total_num_steps": total}
        options = {key: defaults[key] for key in defaults if key in SCHEDULERS[name]}
        return _deepspeed_schedule(name, optimizer, options | given)

    kind: str = train.schedule
    if kind == "constant":
        kind = "constant_with_warmup"
    factor = get_scheduler(kind, optimizer, warmup, total).lr_lambdas[0]
    return lambda updates: train.lr * factor(updates)


def _deepspeed_schedule(name: str, optimizer: torch.optim.Optimizer, options: Json) -> Schedule:
    # DeepSpeed refuses a warm-up of 0 steps, and takes 1 as 2.
    options["warmup_num_steps"] = max(options["warmup_num_steps"], 1)
    scheduler = getattr(lr_schedules, name)(optimizer, **options)
    first_rate = optimizer.param_groups[0]["lr"]

    def rate(updates: int) -> float:
        if updates == 0:  # DeepSpeed steps its scheduler after each update
            return first_rate
        scheduler.step(updates - 1)
        return optimizer.param_groups[0]["lr"]

    return rate
