"""The keys that all the tools hand on to transformers' trainer."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from safetune.recipe.convert.base_model import BaseModel, read_json
from safetune.recipe.convert.source_file import SourceFile, listed

SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
TRACKERS = "tensorboard", "wandb", "mlflow"
ADAMW = r"(paged_)?adamw(_torch|_hf|_apex|_bnb|_anyprecision)?(_fused|_32bit|_(?P<bits>[48])bit)?"


@dataclass(frozen=True)
class Defaults:
    """A tool's own."""

    rate: float
    epochs: float
    schedule: str


def convert_batch(file: SourceFile, micro_batch: int, accumulation: int, sharing: int = 1) -> None:
    """`sharing` GPUs work on the same rows, each with a part of the row or of the model."""
    gpus = file.num_gpus or sharing
    file.recipe["train.global_batch"] = micro_batch * accumulation * max(gpus // sharing, 1)
    file.recipe["train.micro_batch"] = micro_batch
    if gpus > 1:
        file.recipe["hardware.num_gpus"] = gpus
    remark = f"train.global_batch is that of {gpus} GPU(s), at {micro_batch} x {accumulation} steps each."
    if not file.num_gpus:
        remark += " If it ran on more, convert it again with --num_gpus."
    file.remarks.append(remark)


def convert_trainers_batch(file: SourceFile, sharing: int = 1) -> None:
    micro_batch = file.take("per_device_train_batch_size", PositiveInt, 8)
    accumulation = file.take("gradient_accumulation_steps", PositiveInt, 1)
    convert_batch(file, micro_batch, accumulation, sharing)


def convert_training(file: SourceFile, defaults: Defaults) -> None:
    """Call it once the data and the adapter are converted."""
    file.carry("output", "output_dir", str)
    file.carry("train.lr", "learning_rate", float, defaults.rate)
    epochs = file.take("num_epochs num_train_epochs", float, defaults.epochs)
    steps = file.take("max_steps", int, -1)
    if steps > 0:
        file.recipe["train.steps"] = steps
    else:
        file.recipe["train.epochs"] = epochs
    file.carry("train.seed", "seed", int, 42)
    _schedule(file, defaults.schedule)
    _optimizer(file)
    _precision(file)
    _checkpoints(file)
    _evaluation(file)
    _trackers(file)


def convert_balancing(file: SourceFile, model: BaseModel, changes: dict[str, Any]) -> None:
    """transformers adds the routers' balancing loss if the config, with these changes, asks for their logits."""
    own = model.text_config
    is_on = changes.pop("output_router_logits", own.get("output_router_logits"))
    weight = changes.pop("router_aux_loss_coef", own.get("router_aux_loss_coef"))
    if is_on and weight is None:
        why = "it turns on a balancing loss whose weight is in the model's config.json, which is not on this machine"
        file.refuse("output_router_logits", why, "train.router_aux_loss_coef")
    elif is_on:
        file.recipe["train.router_aux_loss_coef"] = file.checked(
            "router_aux_loss_coef", weight, float
        )


def _schedule(file: SourceFile, default: str) -> None:
    name = file.take("lr_scheduler lr_scheduler_type", str, default)
    options = file.take("lr_scheduler_kwargs", dict[str, float], {})
    floor = 0.0  # the last rate, as a fraction of the peak
    if name == "cosine_with_min_lr":
        name = "cosine"
        floor = options.pop("min_lr_rate", 0) or options.pop("min_lr", 0) / file.recipe["train.lr"]
    elif name == "cosine":
        floor = file.take("cosine_min_lr_ratio", float, 0.0)

    if name not in SCHEDULES or options:
        what = " with ".join([f"the schedule {name}", *options])
        file.refuse(what, "the schedules are cosine, linear and constant", "train.schedule")
    elif floor == 1:
        file.recipe["train.schedule"] = "constant"
    elif floor:
        scheduler = {
            "type": "WarmupCosineLR",
            "params": {"cos_min_ratio": floor, "warmup_type": "linear"},
        }
        file.recipe["zero.config"] = {"scheduler": scheduler}
    else:
        file.recipe["train.schedule"] = SCHEDULES[name]

    ratio = file.take("warmup_ratio", float, 0)
    warmup = file.take("warmup_steps", float, 0) or ratio
    if name == "constant":  # which has no warm-up in transformers
        return
    if warmup >= 1 and warmup != ratio:
        file.recipe["train.warmup_steps"] = int(warmup)
    elif warmup:
        file.recipe["train.warmup_ratio"] = warmup


def _optimizer(file: SourceFile) -> None:
    key = "optim"
    if "optimizer" in file.given:
        key = "optimizer"
    name = file.take(key, str, "adamw")
    adamw = re.fullmatch(ADAMW, name)
    if not adamw:
        file.refuse(f"{key} {name}", f"the optimizer is AdamW. To take that, add {key}=adamw_torch")
    elif adamw["bits"]:
        file.remarks.append(f"{key} {name} is the same AdamW here, with its state in 32 bits.")
    file.carry("train.weight_decay", "weight_decay", float)
    if file.recipe.get("train.weight_decay") and file.recipe.get("adapter.method") == "none":
        file.remarks.append("weight_decay also applies to norms and biases here.")
    file.carry("train.eps", "adam_epsilon", float)
    if file.is_null("max_grad_norm"):
        file.recipe["train.clip"] = 0.0
    file.carry("train.clip", "max_grad_norm", float)
    betas = [file.take("adam_beta1", float, 0.9), file.take("adam_beta2", float, 0.999)]
    if betas != [0.9, 0.999]:
        file.recipe["train.betas"] = betas

    settings = file.take("deepspeed", str | dict, "")
    if settings:
        file.needless["safetune shards the model itself"].append("deepspeed")
    if isinstance(settings, str) and Path(settings).is_file():
        settings = read_json(Path(settings))
    if isinstance(settings, dict) and settings.keys() & {"optimizer", "scheduler"}:
        file.refuse(
            "deepspeed", "its optimizer or scheduler takes the place of the file's", "zero.config"
        )


def _precision(file: SourceFile) -> None:
    stored = file.take("dtype torch_dtype", str)
    fp16 = file.take("fp16 float16", bool)
    pure_bf16 = file.take("pure_bf16 bfloat16", bool)
    bf16 = file.take("bf16", Any)
    if bf16 not in (None, "auto", "full"):
        bf16 = file.checked("bf16", bf16, bool)
    if bf16 is True or pure_bf16:
        file.recipe["model.dtype"] = "bf16"
    elif fp16 and bf16 != "auto":
        file.recipe["model.dtype"] = "fp16"
    elif stored in DTYPES:
        file.recipe["model.dtype"] = DTYPES[stored]
    elif file.take("float32", bool) or bf16 is False:
        file.recipe["model.dtype"] = "fp32"


def _interval(file: SourceFile, name: str, strategy_keys: str) -> int | None:
    """The steps between saves or evaluations, if the file gives them as a number."""
    strategy = file.take(strategy_keys, str | bool, "steps")
    steps = file.take(f"{name}_steps", float, 0)
    if strategy == "steps" and steps >= 1:
        return int(steps)
    return None


def _checkpoints(file: SourceFile) -> None:
    steps = _interval(file, "save", "save_strategy")
    if steps:
        file.recipe["train.save_every"] = steps
    file.pass_over(
        "saves_per_epoch", "checkpoints are saved every 15 minutes, or by train.save_every"
    )
    kept = file.take("save_total_limit", int, 0)
    if kept > 0:
        file.recipe["train.keep_checkpoints"] = kept
    checkpoint = file.take("resume_from_checkpoint", bool | str, "")
    if isinstance(checkpoint, str) and checkpoint.lower() not in ("", "true", "false"):
        file.refuse(
            "resume_from_checkpoint",
            "another tool's checkpoint cannot be resumed",
            "adapter.init_from",
        )


def _evaluation(file: SourceFile) -> None:
    """When and how a run is evaluated changes its result only if it stops early, or ends with its best weights."""
    by_epoch = file.given.get("eval_strategy") == "epoch" or file.given.get("evals_per_epoch") == 1
    steps = _interval(file, "eval", "eval_strategy evaluation_strategy")
    patience = file.take("early_stopping_patience early_stopping_steps", int)
    metric = file.take("metric_for_best_model", str, "loss")
    file.pass_over(
        "evals_per_epoch", "held-out rows are evaluated after each epoch, or by train.eval_every"
    )
    if "data.eval" not in file.recipe:
        return
    if steps:
        file.recipe["train.eval_every"] = steps
    if patience:
        file.recipe["train.patience"] = patience
    if patience and not (steps or by_epoch):
        why = "it counts evaluations, which come after a number of steps here, and not a fraction of the run"
        file.refuse("early_stopping_patience", why, "train.eval_every")
    if metric not in ("loss", "eval_loss") and (
        patience or file.given.get("load_best_model_at_end")
    ):
        file.refuse(
            f"metric_for_best_model {metric}", "the best evaluation is the one with the lowest loss"
        )


def _trackers(file: SourceFile) -> None:
    named = listed(file.take("report_to", str | list[str], []))
    named += [name for name in TRACKERS if file.take(f"use_{name}", bool)]
    if file.given.get("wandb_project"):
        named.append("wandb")
    trackers = [name for name in TRACKERS if name in named]
    if trackers:
        file.recipe["trackers"] = trackers
    for name in sorted(set(named) - {*TRACKERS, "none"}):
        file.needless["the trackers are tensorboard, wandb and mlflow"].append(f"report_to {name}")
