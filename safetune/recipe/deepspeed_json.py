"""A DeepSpeed JSON config of the user's own.

A setting that has a recipe key becomes that key. ZeRO's sizes and fp16's loss scaling are passed
on to DeepSpeed, and a scheduler is run by DeepSpeed's own class. Any other setting is refused,
unless it is false or null.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetune.errors import UserError, did_you_mean_key
from safetune.recipe.files import read_text
from safetune.recipe.schema import Json, Recipe
from safetune.recipe.train import TrainSection

# The JSON's settings that have a recipe key.
RENAMED = {
    "train_batch_size": "train.global_batch",
    "train_micro_batch_size_per_gpu": "train.micro_batch",
    "gradient_clipping": "train.clip",
    "optimizer.params.lr": "train.lr",
    "optimizer.params.betas": "train.betas",
    "optimizer.params.eps": "train.eps",
    "optimizer.params.weight_decay": "train.weight_decay",
    "zero_optimization.stage": "zero.stage",
    "zero_optimization.stage3_max_reuse_distance": "zero.reuse_distance",
}
# These recipe keys are true if the JSON's device is "cpu".
OFFLOAD_DEVICES = {
    "zero_optimization.offload_param.device": "zero.offload_params",
    "zero_optimization.offload_optimizer.device": "zero.offload_optimizer",
}
# The settings that DeepSpeed itself reads.
PASSED_ON = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.allgather_bucket_size",
    "zero_optimization.sub_group_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.overlap_comm",
    "zero_optimization.stage3_max_live_parameters",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.contiguous_gradients",
    "zero_optimization.reduce_scatter",
    "zero_optimization.allgather_partitions",
    "zero_optimization.round_robin_gradients",
    "zero_optimization.offload_param.pin_memory",
    "zero_optimization.offload_optimizer.pin_memory",
    "fp16.loss_scale",
    "fp16.initial_scale_power",
    "fp16.loss_scale_window",
    "fp16.hysteresis",
    "fp16.min_loss_scale",
    "fp16.consecutive_hysteresis",
)
# DeepSpeed reads these settings of `zero_optimization` both with and without `stage3_` in front.
OPTIONAL_STAGE3_PREFIX = (
    "max_live_parameters",
    "max_reuse_distance",
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "gather_16bit_weights_on_model_save",
)
_WARMUP = ("warmup_num_steps", "warmup_type")
# The scheduler classes that we run, and the parameters of each.
SCHEDULERS = {
    "WarmupLR": ("warmup_min_lr", "warmup_max_lr", *_WARMUP),
    "WarmupDecayLR": ("warmup_min_lr", "warmup_max_lr", *_WARMUP, "total_num_steps"),
    "WarmupCosineLR": ("warmup_min_ratio", "cos_min_ratio", *_WARMUP, "total_num_steps"),
}
# These settings may have any value. safetune accumulates, logs and saves by itself.
ANY_VALUE = (
    "gradient_accumulation_steps",
    "steps_per_print",
    "zero_allow_untested_optimizer",
    "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save",
    "optimizer.params.torch_adam",
)
# These settings may have only the values that safetune honours.
ALLOWED_VALUES: dict[str, tuple] = {
    "zero_force_ds_cpu_optimizer": (False,),
    # DeepSpeed's Adam decouples its weight decay too.
    "optimizer.type": ("AdamW", "adamw", "Adam", "adam"),
    "optimizer.params.bias_correction": (True,),
    "optimizer.params.adam_w_mode": (True,),
    "scheduler.type": tuple(SCHEDULERS),
    "fp16.enabled": (True, False),
    "bf16.enabled": (True, False),
    "zero_optimization.offload_param.device": ("cpu", "none"),
    "zero_optimization.offload_optimizer.device": ("cpu", "none"),
}


class JsonValue(NamedTuple):
    """A value for a recipe key, and the dotted name of the JSON's setting that gives it."""

    json_key: str
    value: Any


def read_deepspeed_json(path: str) -> Json:
    """Return the object in the file that `zero.config` names."""
    try:
        config = json.loads(read_text(Path(path)))
    except json.JSONDecodeError as error:
        raise UserError(f"zero.config: {path} line {error.lineno}: {error.msg}.") from None
    if not isinstance(config, dict):
        raise UserError(f"zero.config: {path} must hold one JSON object.")
    return config


def _dotted_name(prefix: str, name: str) -> str:
    if prefix == "zero_optimization." and name in OPTIONAL_STAGE3_PREFIX:
        return f"{prefix}stage3_{name}"
    return prefix + name


def _entries(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the JSON's settings by dotted name, except those that it leaves to us with "auto"."""
    for name, value in (config or {}).items():
        key = _dotted_name(prefix, name)
        if isinstance(value, dict):
            yield from _entries(value, f"{key}.")
        elif isinstance(value, float) and value.is_integer():  # a size such as 5e7
            yield key, int(value)
        elif value != "auto":
            yield key, value


def recipe_values(config: Json) -> dict[str, JsonValue]:
    """Check a JSON, and return the values that it gives to the recipe's dotted keys."""
    entries = dict(_entries(config))
    scheduler_params = SCHEDULERS.get(entries.get("scheduler.type", ""), ())
    scheduler_keys = [f"scheduler.params.{name}" for name in scheduler_params]
    for key, value in entries.items():
        _check_setting(key, value, scheduler_keys)

    values = {}
    for key, value in entries.items():
        if key in RENAMED:
            values[RENAMED[key]] = JsonValue(key, value)
    dtype = _dtype_of(config, entries)
    if dtype is not None:
        values["model.dtype"] = dtype
    for key, recipe_key in OFFLOAD_DEVICES.items():
        if key in entries:
            values[recipe_key] = JsonValue(key, entries[key] == "cpu")

    peak_key = "scheduler.params.warmup_max_lr"
    if peak_key in entries:
        values["train.lr"] = JsonValue(peak_key, entries[peak_key])
    warmup_key = "scheduler.params.warmup_num_steps"
    if warmup_key in entries:
        values["train.warmup_steps"] = JsonValue(warmup_key, entries[warmup_key])
        values["train.warmup_ratio"] = JsonValue(warmup_key, 0)
    return values


def _dtype_of(config: Json, entries: Json) -> JsonValue | None:
    """Return the `model.dtype` that a JSON asks for, or None if it leaves that open.

    `config` is the JSON itself. `entries` are its settings by dotted name, without those that are
    "auto".
    """
    fp16 = entries.get("fp16.enabled")
    bf16 = entries.get("bf16.enabled")
    if fp16 and bf16:
        raise UserError("zero.config: fp16.enabled and bf16.enabled are both true.")
    if fp16:
        return JsonValue("fp16.enabled", "fp16")
    if bf16:
        return JsonValue("bf16.enabled", "bf16")
    fp16_is_off = "fp16.enabled" in entries or "fp16" not in config  # and not left to "auto"
    if bf16 is False and fp16_is_off:
        return JsonValue("bf16.enabled", "fp32")
    return None


def _check_setting(key: str, value: object, scheduler_keys: list[str]) -> None:
    """Refuse a setting, given by its dotted name, that is unknown or has an impossible value."""
    if key in RENAMED or key in ANY_VALUE:
        return
    if key in ALLOWED_VALUES:
        if value not in ALLOWED_VALUES[key]:
            allowed = ", ".join(str(choice) for choice in ALLOWED_VALUES[key])
            raise UserError(f"zero.config: {key} cannot be {value!r}; it can be {allowed}.")
    elif key in PASSED_ON or key in scheduler_keys:
        is_number = isinstance(value, int | float) and not value < 0
        if not is_number and not key.endswith("warmup_type"):
            raise UserError(f"zero.config: {key} must be a number or true or false, not {value!r}.")
    elif value is not False and value is not None:
        known = [*RENAMED, *PASSED_ON, *ANY_VALUE, *ALLOWED_VALUES, *scheduler_keys]
        raise UserError(
            f"zero.config: safetune cannot honour {key}. Remove it.{did_you_mean_key(key, known)}"
        )


def with_batch_for(recipe: Recipe, ranks: int, resumed: int | None = None) -> Recipe:
    """Return the recipe with the batch sizes that its JSON implies on this many ranks.

    `resumed` is the global batch of the run that is being resumed, which it keeps on any number of
    ranks. From here on the recipe's keys rule, so the JSON's copies of them become "auto". A budget
    may change those keys, and the saved recipe must still load.
    """
    config = recipe.zero.config
    if not isinstance(config, dict):
        return recipe
    batch_sizes = _batch_sizes(recipe.train, dict(_entries(config)), ranks, resumed)
    return recipe.changed(batch_sizes | {"zero.config": _with_recipe_keys_as_auto(config)})


def _batch_sizes(
    train: TrainSection, entries: Json, ranks: int, resumed: int | None
) -> dict[str, int]:
    """Return the recipe keys that follow from the JSON's `gradient_accumulation_steps`.

    `entries` are the JSON's settings by dotted name. For `resumed`, see `with_batch_for`.
    """
    steps = entries.get("gradient_accumulation_steps")
    if steps is None:
        return {}
    if not isinstance(steps, int) or steps < 1:
        raise UserError(
            f"zero.config: gradient_accumulation_steps must be at least 1, not {steps!r}."
        )
    if "train_batch_size" not in entries:
        rows_per_rank = 1 if train.micro_batch == "auto" else train.micro_batch
        return {"train.global_batch": resumed or rows_per_rank * steps * ranks}

    implied_micro_batch = max(train.global_batch // (steps * ranks), 1)
    micro_batch = entries.get("train_micro_batch_size_per_gpu", implied_micro_batch)
    rows_per_step = micro_batch * steps * ranks
    if train.global_batch not in (rows_per_step, resumed):
        raise UserError(
            f"zero.config: the global batch is {train.global_batch}, but micro-batch {micro_batch} "
            f"× gradient_accumulation_steps {steps} × {ranks} ranks is {rows_per_step}."
        )
    if train.micro_batch_tokens:
        raise UserError(
            "zero.config sets the rows of a micro-batch, so train.micro_batch_tokens cannot. "
            "Remove one."
        )
    return {"train.micro_batch": micro_batch}


def _with_recipe_keys_as_auto(config: Json, prefix: str = "") -> Json:
    result: Json = {}
    for name, value in config.items():
        key = _dotted_name(prefix, name)
        if isinstance(value, dict):
            result[name] = _with_recipe_keys_as_auto(value, f"{key}.")
        elif key in RENAMED or key == "gradient_accumulation_steps" or key.endswith(".device"):
            result[name] = "auto"
        else:
            result[name] = value
    return result


def passed_on(recipe: Recipe) -> Json:
    """Return the part of the recipe's JSON that DeepSpeed itself reads, nested as it expects."""
    config: Json = {}
    for key, value in _entries(recipe.zero.config):
        if key not in PASSED_ON:
            continue
        *section_names, name = key.split(".")
        section = config
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    return config


def scheduler_of(recipe: Recipe) -> tuple[str, Json] | None:
    """Return the class name and the given parameters of the JSON's scheduler, if it has one."""
    config = recipe.zero.config
    if not isinstance(config, dict) or not config.get("scheduler"):
        return None
    scheduler = config["scheduler"]
    return scheduler["type"], dict(_entries(scheduler.get("params")))
