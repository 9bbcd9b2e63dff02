"""The keys that all the tools hand on to transformers' Trainer."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from safetune.recipe.adapter import may_train_embeddings
from safetune.recipe.best_by import EVAL, Criterion
from safetune.recipe.convert.base_model import ModelInfo, read_json_object
from safetune.recipe.convert.mixing import convert_streaming
from safetune.recipe.convert.schedule import convert_schedule
from safetune.recipe.convert.source_file import SourceFile
from safetune.recipe.schema import Json

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
TRACKERS = ("tensorboard", "wandb", "mlflow")
ADAMW = r"(paged_)?adamw(_torch|_hf|_apex|_bnb|_anyprecision)?(_fused|_32bit|_(?P<bits>[48])bit)?"
DEFAULT_BETAS = [0.9, 0.999]
# The tools' names for `metric_for_best_model`, and ours.
BEST_BY = {
    "perplexity": "perplexity",
    "rewards/accuracies": "reward_accuracy",
    "rewards/margins": "reward_margin",
    "reward": "reward",
    "sacrebleu": "bleu",
    "bleu-4": "bleu",
    "chrf": "chrf",
    "rouge-l": "rouge_l",
}


@dataclass(frozen=True)
class ToolDefaults:
    """The defaults in which the tools differ from each other."""

    learning_rate: float
    epochs: float
    schedule: str


def convert_batch(
    file: SourceFile, micro_batch: int, accumulation_steps: int, gpus_per_replica: int = 1
) -> None:
    """Set the recipe's global batch and micro-batch.

    `gpus_per_replica` GPUs work on the same rows, each with a part of the row or of the model.
    """
    num_gpus = file.num_gpus or gpus_per_replica
    data_parallel_size = max(num_gpus // gpus_per_replica, 1)
    file.recipe["train.global_batch"] = micro_batch * accumulation_steps * data_parallel_size
    file.recipe["train.micro_batch"] = micro_batch
    if num_gpus > 1:
        file.recipe["hardware.num_gpus"] = num_gpus
    remark = (
        f"train.global_batch is that of {num_gpus} GPU(s), at {micro_batch} x "
        f"{accumulation_steps} steps each."
    )
    if not file.num_gpus:
        remark += " If it ran on more, convert it again with --num_gpus."
    file.remarks.append(remark)


def convert_per_device_batch(file: SourceFile, gpus_per_replica: int = 1) -> None:
    """Convert the batch size of a file that gives it in the Trainer's own keys."""
    micro_batch = file.take("per_device_train_batch_size", PositiveInt, 8)
    accumulation_steps = file.take("gradient_accumulation_steps", PositiveInt, 1)
    convert_batch(file, micro_batch, accumulation_steps, gpus_per_replica)


def convert_training(file: SourceFile, defaults: ToolDefaults) -> None:
    """Convert the Trainer's keys other than the batch. Convert the data and the adapter first."""
    file.carry("output", "output_dir", str)
    file.carry("train.lr", "learning_rate", float, defaults.learning_rate)
    epochs = file.take("num_epochs num_train_epochs", float, defaults.epochs)
    steps = file.take("max_steps", int, -1)
    if steps > 0:
        file.recipe["train.steps"] = steps
    else:
        file.recipe["train.epochs"] = epochs
    file.carry("train.seed", "seed", int, 42)
    convert_streaming(file)
    convert_schedule(file, defaults.schedule)
    _convert_optimizer(file)
    _check_deepspeed_json(file)
    _convert_precision(file)
    _convert_checkpoints(file)
    _convert_evaluation(file)
    _convert_trackers(file)


def convert_router_loss(file: SourceFile, model: ModelInfo, config_changes: Json) -> None:
    """Convert the load-balancing loss, which transformers adds if the model's config asks for it.

    `config_changes` are the file's changes to that config. Those for this loss are removed from it.
    """
    config = model.text_config
    is_on = config_changes.pop("output_router_logits", config.get("output_router_logits"))
    weight = config_changes.pop("router_aux_loss_coef", config.get("router_aux_loss_coef"))
    if not is_on:
        return
    if weight is None:
        file.refuse(
            "output_router_logits",
            "it turns on a balancing loss whose weight is in the model's config.json, which is not "
            "on this machine",
            settled_by="train.router_aux_loss_coef",
        )
        return
    file.recipe["train.router_aux_loss_coef"] = file.checked("router_aux_loss_coef", weight, float)


def _convert_optimizer(file: SourceFile) -> None:
    key = "optimizer" if "optimizer" in file.given else "optim"
    name = file.take(key, str, "adamw")
    adamw = re.fullmatch(ADAMW, name)
    if not adamw:
        file.refuse(f"{key} {name}", f"the optimizer is AdamW. To take that, add {key}=adamw_torch")
    elif adamw["bits"]:
        file.recipe["train.optimizer"] = "adamw_8bit"
        if name not in ("adamw_8bit", "adamw_bnb_8bit"):
            file.remarks.append(f"{key} {name} is bitsandbytes' AdamW in 8 bits here, never paged.")
    _convert_embedding_rate(file)

    file.carry("train.weight_decay", "weight_decay", float)
    if file.recipe.get("train.weight_decay") and file.recipe.get("adapter.method") == "none":
        file.remarks.append("weight_decay also applies to norms and biases here.")
    file.carry("train.eps", "adam_epsilon", float)
    if file.is_null("max_grad_norm"):
        file.recipe["train.clip"] = 0.0
    file.carry("train.clip", "max_grad_norm", float)
    beta1 = file.take("adam_beta1", float, DEFAULT_BETAS[0])
    beta2 = file.take("adam_beta2", float, DEFAULT_BETAS[1])
    if [beta1, beta2] != DEFAULT_BETAS:
        file.recipe["train.betas"] = [beta1, beta2]


def _convert_embedding_rate(file: SourceFile) -> None:
    """Axolotl's `embedding_lr_scale` wins over its `embedding_lr`."""
    rate = file.take("embedding_lr embedding_learning_rate", float)
    scale = file.take("embedding_lr_scale", float)
    if scale:
        rate = float(f"{scale * file.recipe['train.lr']:.12g}")
    if not rate:
        return
    adapter = {key.removeprefix("adapter."): value for key, value in file.recipe.items()}
    if may_train_embeddings(adapter, file.recipe.get("model.new_tokens", [])):
        file.recipe["train.embedding_lr"] = rate
    else:
        file.needless["nothing trains in the embedding or the head"].append("embedding_lr")


def _check_deepspeed_json(file: SourceFile) -> None:
    """A DeepSpeed JSON changes what is learnt only if it has an optimizer or a scheduler."""
    config = file.take("deepspeed", str | dict)
    if not config:
        return
    file.needless["safetune shards the model itself"].append("deepspeed")
    if isinstance(config, str) and Path(config).is_file():
        config = read_json_object(Path(config))
    if isinstance(config, dict) and config.keys() & {"optimizer", "scheduler"}:
        file.refuse(
            "deepspeed",
            "its optimizer or scheduler takes the place of the file's",
            settled_by="zero.config",
        )


def _convert_precision(file: SourceFile) -> None:
    weights_dtype = file.take("dtype torch_dtype", str)
    fp16 = file.take("fp16 float16", bool)
    pure_bf16 = file.take("pure_bf16 bfloat16", bool)
    bf16 = file.take("bf16", Any)
    if bf16 not in (None, "auto", "full"):
        bf16 = file.checked("bf16", bf16, bool)

    if bf16 is True or pure_bf16:
        file.recipe["model.dtype"] = "bf16"
    elif fp16 and bf16 != "auto":
        file.recipe["model.dtype"] = "fp16"
    elif weights_dtype in DTYPES:
        file.recipe["model.dtype"] = DTYPES[weights_dtype]
    elif file.take("float32", bool) or bf16 is False:
        file.recipe["model.dtype"] = "fp32"


def _take_interval(file: SourceFile, steps_key: str, strategy_keys: str) -> int | None:
    """Return the steps between saves or evaluations, if the file gives them as a whole number."""
    strategy = file.take(strategy_keys, str | bool, "steps")  # YAML reads `no` as false
    steps = file.take(steps_key, float, 0)
    if strategy == "steps" and steps >= 1:
        return int(steps)
    return None


def _convert_checkpoints(file: SourceFile) -> None:
    interval = _take_interval(file, "save_steps", "save_strategy")
    if interval:
        file.recipe["train.save_every"] = interval
    file.pass_over(
        "saves_per_epoch", "checkpoints are saved every 15 minutes, or by train.save_every"
    )
    num_kept = file.take("save_total_limit", int, 0)
    if num_kept > 0:
        file.recipe["train.keep_checkpoints"] = num_kept
    checkpoint = file.take("resume_from_checkpoint", bool | str, "")
    if isinstance(checkpoint, str) and checkpoint.lower() not in ("", "true", "false"):
        file.refuse(
            "resume_from_checkpoint",
            "another tool's checkpoint cannot be resumed",
            settled_by="adapter.init_from",
        )


def _convert_evaluation(file: SourceFile) -> None:
    """Evaluation changes the result only if the run stops early, or ends with its best weights."""
    strategy = file.given.get("eval_strategy") or file.given.get("evaluation_strategy")
    is_once_per_epoch = strategy == "epoch" or file.given.get("evals_per_epoch") == 1
    interval = _take_interval(file, "eval_steps", "eval_strategy evaluation_strategy")
    patience = file.take("early_stopping_patience early_stopping_steps", int)
    metric = file.take("metric_for_best_model", str, "loss")
    file.pass_over(
        "evals_per_epoch", "held-out rows are evaluated after each epoch, or by train.eval_every"
    )
    if "data.eval" not in file.recipe:
        return

    if interval:
        file.recipe["train.eval_every"] = interval
    if patience:
        file.recipe["train.patience"] = patience
    if patience and not interval and not is_once_per_epoch:
        file.refuse(
            "early_stopping_patience",
            "it counts evaluations, which come after a number of steps here, and not a fraction "
            "of the run",
            settled_by="train.eval_every",
        )
    uses_best_evaluation = patience or file.given.get("load_best_model_at_end")
    if uses_best_evaluation and metric.removeprefix(EVAL) != "loss":
        _convert_best_metric(file, metric)


def _convert_best_metric(file: SourceFile, metric: str) -> None:
    names = dict(BEST_BY)
    if file.recipe.get("objective.kind") == "reward":
        names |= {"accuracy": "reward_accuracy", "margin": "reward_margin"}
    name = names.get(metric.removeprefix(EVAL))
    wants_greater = file.take("greater_is_better", bool, default=True)
    if name and wants_greater != Criterion(name).is_lower_better:
        file.recipe["train.best_by"] = name
    else:
        file.refuse(
            f"metric_for_best_model {metric}",
            "safetune has no such figure that improves in the same direction",
            settled_by="train.best_by",
        )


def _convert_trackers(file: SourceFile) -> None:
    named = set(file.take_list("report_to"))
    for name in TRACKERS:
        if file.take(f"use_{name}", bool):
            named.add(name)
    if file.given.get("wandb_project"):
        named.add("wandb")

    trackers = [name for name in TRACKERS if name in named]
    if trackers:
        file.recipe["trackers"] = trackers
    for name in sorted(named - {*TRACKERS, "none"}):
        file.needless["the trackers are tensorboard, wandb and mlflow"].append(f"report_to {name}")
