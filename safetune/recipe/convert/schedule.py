"""The learning rate schedule and warm-up of transformers' Trainer."""

from safetune.recipe.convert.source_file import SourceFile

SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


def convert_schedule(file: SourceFile, default: str) -> None:
    """Set the recipe's schedule and warm-up. Convert the learning rate first."""
    name = file.take("lr_scheduler lr_scheduler_type", str, default)
    _convert_decay(file, name)

    ratio = file.take("warmup_ratio", float, 0)
    # `warmup_steps` wins over the ratio. Below 1, it is a ratio itself.
    steps = file.take("warmup_steps", float, 0)
    if name == "constant":  # transformers gives this schedule no warm-up
        return
    if steps >= 1:
        file.recipe["train.warmup_steps"] = int(steps)
    elif steps or ratio:
        file.recipe["train.warmup_ratio"] = steps or ratio


def _convert_decay(file: SourceFile, name: str) -> None:
    """Set how the learning rate falls after the warm-up, for the scheduler of this `name`."""
    options = file.take("lr_scheduler_kwargs", dict[str, float], {})
    min_lr_ratio = 0.0  # the last rate, as a fraction of the peak
    if name == "cosine_with_min_lr":
        name = "cosine"
        min_lr_ratio = options.pop("min_lr_rate", 0)
        if not min_lr_ratio:
            min_lr_ratio = options.pop("min_lr", 0) / file.recipe["train.lr"]
    elif name == "cosine":
        min_lr_ratio = file.take("cosine_min_lr_ratio", float, 0.0)

    if name not in SCHEDULES or options:
        file.refuse(
            " with ".join([f"the schedule {name}", *options]),
            "the schedules are cosine, linear and constant",
            settled_by="train.schedule",
        )
    elif min_lr_ratio == 1:
        file.recipe["train.schedule"] = "constant"
    elif min_lr_ratio:
        # Our own cosine schedule ends at 0, and DeepSpeed's can end above it.
        params = {"cos_min_ratio": min_lr_ratio, "warmup_type": "linear"}
        file.recipe["zero.config"] = {"scheduler": {"type": "WarmupCosineLR", "params": params}}
    else:
        file.recipe["train.schedule"] = SCHEDULES[name]
