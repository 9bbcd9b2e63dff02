"""The learning rate, as a function of how many updates have been made."""

import math
from collections.abc import Callable

import torch
from deepspeed.runtime import lr_schedules
from transformers import get_scheduler

from safetune.recipe.deepspeed_json import SCHEDULERS, scheduler_of
from safetune.recipe.schema import Json, Recipe
from safetune.recipe.train import TrainSection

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

    name, options = _as_in_transformers(train, warmup, total)
    factor = get_scheduler(name, optimizer, warmup, total, options).lr_lambdas[0]
    return lambda updates: train.lr * factor(updates)


def _as_in_transformers(train: TrainSection, warmup: int, total: int) -> tuple[str, Json]:
    """Return the name that transformers has for the schedule, and its options."""
    floor = train.min_lr_ratio
    if train.schedule == "wsd":
        decay = train.decay_steps or math.ceil(train.decay_ratio * total)
        decay = max(min(decay, total - warmup), 0)  # it begins no earlier than the warm-up ends
        options = {"num_decay_steps": decay, "decay_type": train.decay_shape, "min_lr_ratio": floor}
        return "warmup_stable_decay", options
    if train.schedule == "constant":
        return "constant_with_warmup", {}
    if not (floor and train.lr) or warmup >= total:
        return train.schedule, {}
    if train.schedule == "cosine":
        return "cosine_with_min_lr", {"min_lr_rate": floor}
    return "polynomial", {"lr_end": floor * train.lr, "power": 1}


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
