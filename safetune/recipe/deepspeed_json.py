"""A DeepSpeed JSON of the user's own.

Keys that have a recipe key become that key. ZeRO's sizes and fp16's loss scaling pass on to DeepSpeed, and
a scheduler is run by DeepSpeed's own class. Any other key is refused, unless it asks for nothing.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetune.errors import UserError, did_you_mean
from safetune.recipe.files import read_text
from safetune.recipe.schema import Json, Recipe, TrainSection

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
_ZERO = (
    "reduce_bucket_size allgather_bucket_size sub_group_size stage3_prefetch_bucket_size overlap_comm "
    "stage3_max_live_parameters stage3_param_persistence_threshold contiguous_gradients reduce_scatter "
    "allgather_partitions round_robin_gradients offload_param.pin_memory offload_optimizer.pin_memory"
)
# DeepSpeed reads these with and without `stage3_` in front.
WITHOUT_PREFIX = [
    "max_live_parameters",
    "max_reuse_distance",
    "prefetch_bucket_size",
    "param_persistence_threshold",
]
WITHOUT_PREFIX += ["gather_16bit_weights_on_model_save"]
_FP16 = "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale consecutive_hysteresis"
PASSED_ON = [f"zero_optimization.{key}" for key in _ZERO.split()] + [
    f"fp16.{key}" for key in _FP16.split()
]
SCHEDULERS = {
    "WarmupLR": "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type",
    "WarmupDecayLR": "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps",
    "WarmupCosineLR": "warmup_min_ratio cos_min_ratio warmup_num_steps warmup_type total_num_steps",
}
# The values that safetune honours by how it works. None stands for any: it logs and saves every way itself.
GRANTED: dict[str, tuple | None] = {
    "gradient_accumulation_steps": None,
    "steps_per_print": None,
    "zero_allow_untested_optimizer": None,
    "zero_force_ds_cpu_optimizer": (False,),
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": None,
    "zero_optimization.stage3_gather_fp16_weights_on_model_save": None,
    "optimizer.type": (
        "AdamW",
        "adamw",
        "Adam",
        "adam",
    ),  # DeepSpeed's Adam decouples its decay too
    "optimizer.params.bias_correction": (True,),
    "optimizer.params.adam_w_mode": (True,),
    "optimizer.params.torch_adam": None,
    "scheduler.type": tuple(SCHEDULERS),
    "fp16.enabled": (True, False),
    "bf16.enabled": (True, False),
    "zero_optimization.offload_param.device": ("cpu", "none"),
    "zero_optimization.offload_optimizer.device": ("cpu", "none"),
}


def read_deepspeed_json(path: str) -> Json:
    try:
        config = json.loads(read_text(Path(path)))
    except json.JSONDecodeError as error:
        raise UserError(f"zero.config: {path} line {error.lineno}: {error.msg}.") from None
    if not isinstance(config, dict):
        raise UserError(f"zero.config: {path} must hold one JSON object.")
    return config


def _entries(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. "auto" leaves a key to the recipe or the model. 5e7 is a whole number."""
    for name, value in (config or {}).items():
        name = (
            f"stage3_{name}" if prefix == "zero_optimization." and name in WITHOUT_PREFIX else name
        )
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{name}.")
        elif value != "auto":
            yield (
                prefix + name,
                int(value) if isinstance(value, float) and value.is_integer() else value,
            )


def recipe_values(config: Json) -> dict[str, tuple[str, Any]]:
    """Recipe keys that the JSON sets, each with its name there and its value."""
    entries = dict(_entries(config))
    for key, value in entries.items():
        _check(key, value, entries)
    values = {RENAMED[key]: (key, value) for key, value in entries.items() if key in RENAMED}
    precisions = [name for name in ("fp16", "bf16") if entries.get(f"{name}.enabled")]
    if len(precisions) > 1:
        raise UserError("zero.config: fp16.enabled and bf16.enabled are both true.")
    if precisions:
        values["model.dtype"] = f"{precisions[0]}.enabled", precisions[0]
    elif entries.get("bf16.enabled") is False and (
        "fp16.enabled" in entries or "fp16" not in config
    ):
        values["model.dtype"] = "bf16.enabled", "fp32"
    for theirs, ours in (
        ("offload_param", "offload_params"),
        ("offload_optimizer", "offload_optimizer"),
    ):
        if (key := f"zero_optimization.{theirs}.device") in entries:
            values[f"zero.{ours}"] = key, entries[key] == "cpu"
    if (key := "scheduler.params.warmup_max_lr") in entries:
        values["train.lr"] = key, entries[key]
    if (key := "scheduler.params.warmup_num_steps") in entries:
        values["train.warmup_steps"], values["train.warmup_ratio"] = (key, entries[key]), (key, 0)
    return values


def _check(key: str, value: object, entries: Json) -> None:
    scheduler = [
        f"scheduler.params.{name}"
        for name in SCHEDULERS.get(entries.get("scheduler.type", ""), "").split()
    ]
    if key in GRANTED:
        if (allowed := GRANTED[key]) and value not in allowed:
            raise UserError(
                f"zero.config: {key} cannot be {value!r}; it can be {', '.join(map(str, allowed))}."
            )
    elif key in (*PASSED_ON, *scheduler):
        if not key.endswith("warmup_type") and (not isinstance(value, int | float) or value < 0):
            raise UserError(f"zero.config: {key} must be a number or true or false, not {value!r}.")
    elif key not in RENAMED and value is not False and value is not None:
        hint = did_you_mean(key, [*RENAMED, *PASSED_ON, *GRANTED, *scheduler])
        raise UserError(f"zero.config: safetune cannot honour {key}. Remove it.{hint}")


def with_batch_for(recipe: Recipe, ranks: int, resumed: int | None = None) -> Recipe:
    """A JSON's accumulation steps fix the global batch only once the number of ranks is known.

    A run keeps the batch that it began with, `resumed`, on any number of ranks. From here on the recipe's keys
    rule, so the JSON's copies of them become "auto": a budget may change them, and the saved recipe must load.
    """
    if not isinstance(config := recipe.zero.config, dict):
        return recipe
    batch = _batch(recipe.train, dict(_entries(config)), ranks, resumed)
    return recipe.changed(batch | {"zero.config": _left_to_the_recipe(config)})


def _batch(train: TrainSection, entries: Json, ranks: int, resumed: int | None) -> dict[str, int]:
    if (steps := entries.get("gradient_accumulation_steps")) is None:
        return {}
    if not isinstance(steps, int) or steps < 1:
        raise UserError(
            f"zero.config: gradient_accumulation_steps must be at least 1, not {steps!r}."
        )
    if "train_batch_size" not in entries:
        rows = 1 if train.micro_batch == "auto" else train.micro_batch
        return {"train.global_batch": resumed or rows * steps * ranks}
    micro = entries.get(
        "train_micro_batch_size_per_gpu", max(train.global_batch // (steps * ranks), 1)
    )
    if train.global_batch not in (micro * steps * ranks, resumed):
        raise UserError(
            f"zero.config: the global batch is {train.global_batch}, but micro-batch {micro} × "
            f"gradient_accumulation_steps {steps} × {ranks} ranks is {micro * steps * ranks}."
        )
    if train.micro_batch_tokens:
        raise UserError(
            "zero.config sets the rows of a micro-batch, so train.micro_batch_tokens cannot. Remove one."
        )
    return {"train.micro_batch": micro}


def _left_to_the_recipe(config: Json, prefix: str = "") -> Json:
    def left(key: str, value: object) -> Any:
        if isinstance(value, dict):
            return _left_to_the_recipe(value, f"{key}.")
        key = key.replace(".max_reuse_distance", ".stage3_max_reuse_distance")
        return (
            "auto"
            if key in (*RENAMED, "gradient_accumulation_steps") or key.endswith(".device")
            else value
        )

    return {name: left(prefix + name, value) for name, value in config.items()}


def passed_on(recipe: Recipe) -> Json:
    """The part of the JSON that DeepSpeed itself reads."""
    config: Json = {}
    for key, value in _entries(recipe.zero.config):
        if key in PASSED_ON:
            *sections, name = key.split(".")
            inner = config
            for section in sections:
                inner = inner.setdefault(section, {})
            inner[name] = value
    return config


def scheduler_of(recipe: Recipe) -> tuple[str, Json] | None:
    """The class name and the given arguments of the JSON's scheduler."""
    section = recipe.zero.config.get("scheduler") if isinstance(recipe.zero.config, dict) else None
    return (section["type"], dict(_entries(section.get("params")))) if section else None
