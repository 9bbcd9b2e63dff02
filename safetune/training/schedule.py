"""The learning rate, as a function of how many updates have been made."""

import math
from collections.abc import Callable

import torch
from deepspeed.runtime import lr_schedules
from transformers import get_scheduler

from safetune.recipe.deepspeed_json import SCHEDULERS, scheduler_of
from safetune.recipe.schema import Recipe


def learning_rates(recipe: Recipe, total: int) -> Callable[[int], float]:
    train = recipe.train
    warmup = train.warmup_steps or math.ceil(train.warmup_ratio * total)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=train.lr)  # the schedulers want one
    if (theirs := scheduler_of(recipe)) is None:
        kind = "constant_with_warmup" if train.schedule == "constant" else train.schedule
        factor = get_scheduler(kind, optimizer, warmup, total).lr_lambdas[0]
        return lambda updates: train.lr * factor(updates)

    name, given = theirs
    auto = {"warmup_max_lr": train.lr, "warmup_num_steps": warmup, "total_num_steps": total}
    auto = {key: value for key, value in auto.items() if key in SCHEDULERS[name].split()}
    options = auto | given
    options["warmup_num_steps"] = max(
        options["warmup_num_steps"], 1
    )  # DeepSpeed refuses 0, and makes 2 of 1
    scheduler = getattr(lr_schedules, name)(optimizer, **options)
    first = optimizer.param_groups[0]["lr"]

    def rate(updates: int) -> float:
        if updates == 0:  # DeepSpeed steps its scheduler after each update
            return first
        scheduler.step(updates - 1)
        return optimizer.param_groups[0]["lr"]

    return rate
