"""The learning rate schedule and warm-up of transformers' Trainer."""

from safetune.recipe.convert.source_file import SourceFile
from safetune.recipe.schema import Json

SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
# With these values, the options of transformers' schedules ask for what ours do.
DEFAULT_OPTIONS = {"num_cycles": 0.5, "power": 1, "warmup_type": "linear"}
POLYNOMIAL_END = 1e-7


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
    options = file.take("lr_scheduler_kwargs", dict, {})
    schedule = SCHEDULES.get(name)
    peak = file.recipe["train.lr"]
    floor = 0.0  # the last rate, as a fraction of the peak
    if name == "cosine":
        floor = file.take("cosine_min_lr_ratio", float, 0.0)
    elif name == "cosine_with_min_lr":
        schedule = "cosine"
        floor = float(options.pop("min_lr_rate", 0)) or float(options.pop("min_lr", 0)) / peak
    elif name == "polynomial":
        schedule = "linear"
        floor = float(options.pop("lr_end", POLYNOMIAL_END)) / peak
    elif name == "warmup_stable_decay" and "num_decay_steps" in options:
        schedule = "wsd"
        floor = float(options.pop("min_lr_ratio", 0))
        _convert_wsd(file, options)

    others = [key for key, value in options.items() if value != DEFAULT_OPTIONS.get(key)]
    if schedule is None or others:
        file.refuse(
            " with ".join([f"the schedule {name}", *others]),
            "the schedules are cosine, linear, constant, and wsd with a given length of decay",
            settled_by="train.schedule",
        )
    elif floor == 1:
        file.recipe["train.schedule"] = "constant"
    else:
        file.recipe["train.schedule"] = schedule
        if floor:
            file.recipe["train.min_lr_ratio"] = float(f"{floor:.12g}")


def _convert_wsd(file: SourceFile, options: Json) -> None:
    """Take the options of transformers' `get_wsd_schedule`. Here the decay always ends the run."""
    decay = int(options.pop("num_decay_steps"))
    stable = options.get("num_stable_steps")
    warmup = file.given.get("warmup_steps") or 0
    if stable is None or int(warmup) + int(stable) + decay == file.recipe.get("train.steps"):
        options.pop("num_stable_steps", None)
    if "train.schedule" not in file.overrides:
        file.recipe["train.decay_steps"] = decay
        file.recipe["train.decay_shape"] = options.get("decay_type")
    options.pop("decay_type", None)
