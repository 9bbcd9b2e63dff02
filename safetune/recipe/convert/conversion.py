"""A file that is being converted. Each of its keys is taken, or else listed with the reason why not."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetune.recipe.files import parse_yaml
from safetune.recipe.schema import Json

# By the reason, the keys that change how a run is computed or reported, and not what it learns.
NEEDLESS = {
    "safetune shards the model itself": "deepspeed|fsdp.*|ddp.*|dp_.*|device_map|.*_parallel_size|expert_parallel_.*"
    "|ray_.*|use_ray|low_cpu_mem_usage|experimental_skip_move_to_device|use_distributed_optimizer|overlap_.*",
    "safetune chooses and proves its own kernels": "liger_.*|use_liger.*|enable_liger.*|lora_.*_kernel|use_.*kernels?"
    "|fused_.*|cut_cross_entropy|(flash|flex|xformers|sdp)_att.*|attn_implementation|.*_attn_impl|torch_compile.*"
    "|tf32|use_unsloth.*|experts_implementation|use_s(catter|onic)moe|use_cache",
    "blocks are checkpointed unless memory.checkpointing is false": "(disable_)?gradient_checkpointing.*",
    "rows are prepared once, cached, and batched by length": "dataset_(prepared_path|num_proc|processes)"
    "|preprocessing_.*|dataloader_.*|overwrite_cache|tokenized_path|skip_prepare_dataset|remove_unused_columns"
    "|pad_to_.*|eval_(sample_)?packing|padding_free|(per_device_)?eval_batch_size",
    "the classes follow from the model's files": "(model|tokenizer|processor)_type|tokenizer_use_fast"
    "|lora_fan_in_fan_out|is_.+_derived_model|lora_task_type",
    "every step is logged, and each run writes a report": "logging_.*|log_level|plot_loss|debug|strict",
    "the same command resumes, and best/ keeps the best evaluation": "overwrite_output_dir|save_only_model"
    "|save_safetensors|do_eval|do_train|(auto_)?resume_from_checkpoints?|load_best_model_at_end",
    "safetune uses the token that you are logged in with": "hf_use_auth_token|hf_hub_token",
}
OTHERWISE = {
    "set W&B's own environment variables": r"wandb_.*",
    "set MLflow's own environment variables": r"mlflow_.*",
    "safetune saves and evaluates by steps: set train.save_every or train.eval_every": r"(save|eval)s_per_epoch",
    "video and audio are not read": r"(video|audio)_.*",
    "a run stops by itself only when its loss is not finite": r"loss_watchdog_.*",
}
SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": "auto"}


@dataclass
class SourceFile:
    path: Path
    given: Json
    num_gpus: int | None
    overrides: Json
    recipe: Json = field(default_factory=dict)  # by dotted key
    remarks: list[str] = field(default_factory=list)
    lost: dict[str, list[str]] = field(default_factory=dict)  # the keys, by the reason
    needless: dict[str, list[str]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    last: str = ""  # the key that was taken last

    def take(self, keys: str, default: Any = None) -> Any:
        """The value of the first of these keys that has one."""
        found = {key: value for key in keys.split() if (value := self.given.pop(key, None)) is not None}
        self.last, value = next(iter(found.items()), (self.last, default))
        is_number = isinstance(value, str) and isinstance(default, int | float) and not isinstance(default, bool)
        return parse_yaml(value, self.last) if is_number else value

    def carry(self, ours: str, theirs: str, default: Any = None, kind: Callable = lambda value: value) -> None:
        """`default` is the other tool's."""
        if (value := self.take(theirs, default)) is not None:
            self.recipe[ours] = kind(value)

    def lose(self, what: str, why: str) -> None:
        self.lost.setdefault(why, []).append(what)

    def account_for_the_rest(self) -> None:
        for key, value in self.given.items():
            reasons = (why for why, pattern in (NEEDLESS | OTHERWISE).items() if re.fullmatch(pattern, str(key)))
            why = (
                "not set, or off"
                if value in (None, False, "", [], {})
                else next(reasons, "safetune has nothing like it")
            )
            (self.lost if why in OTHERWISE or "nothing like" in why else self.needless).setdefault(why, []).append(
                str(key)
            )

    def batch(self, micro_batch: int, accumulation: int, sharing: int = 1) -> None:
        """`sharing` GPUs take each row together."""
        gpus = self.num_gpus or sharing
        self.recipe["train.global_batch"] = micro_batch * accumulation * max(gpus // sharing, 1)
        self.recipe |= {"train.micro_batch": micro_batch} | ({"zero.sequence_parallel": sharing} if sharing > 1 else {})
        self.recipe |= {"hardware.num_gpus": gpus} if gpus > 1 else {}
        cure = "" if self.num_gpus else " If it ran on more, convert it again with --num_gpus."
        self.remarks.append(
            f"train.global_batch is that of {gpus} GPU(s), at {micro_batch} x {accumulation} steps each.{cure}"
        )

    def training(self, rate: float, epochs: float, schedule: str, warmup_ratio: float | None = None) -> None:
        """What all three take from transformers' trainer, with the tool's own defaults."""
        self.carry("output", "output_dir", kind=str)
        self.carry("train.lr", "learning_rate", rate, float)
        self.carry("train.epochs", "num_epochs num_train_epochs", epochs, float)
        if (length := int(self.take("max_steps", -1))) > 0:
            self.recipe["train.steps"] = length
            del self.recipe["train.epochs"]
        name = self.take("lr_scheduler lr_scheduler_type", schedule)
        self.recipe["train.schedule"] = SCHEDULES.get(name, "cosine" if "cosine" in name else "linear")
        if name not in SCHEDULES:
            self.lose(f"the schedule {name}", f"{self.recipe['train.schedule']} takes its place")
        steps, ratio = float(self.take("warmup_steps", 0)), float(self.take("warmup_ratio", warmup_ratio or 0))
        if name != "constant" and (steps or ratio):  # which has no warm-up in transformers
            self.recipe |= {"train.warmup_steps": int(steps)} if steps >= 1 else {"train.warmup_ratio": steps or ratio}
        self._optimizer()
        self._intervals()
        self._results()

    def _optimizer(self) -> None:
        if not re.fullmatch(
            r"adamw(_torch|_hf|_apex)?(_fused)?|paged_adamw(_32bit)?", name := self.take("optimizer optim", "adamw")
        ):
            self.lose(f"optimizer {name}", "the optimizer is AdamW in 32 bits, sharded over the ranks")
        self.carry("train.weight_decay", "weight_decay", kind=float)
        self.carry("train.eps", "adam_epsilon", kind=float)
        self.carry("train.clip", "max_grad_norm", kind=float)
        self.carry("train.seed", "seed", 42, int)
        if (betas := [float(self.take("adam_beta1", 0.9)), float(self.take("adam_beta2", 0.999))]) != [0.9, 0.999]:
            self.recipe["train.betas"] = betas
        half = self.take("fp16 float16")
        named = self.take("dtype torch_dtype")
        brain = self.take("bf16 bfloat16 pure_bf16")
        if dtype := "bf16" if brain is True else "fp16" if half is True else "auto" if brain else DTYPES.get(named):
            self.recipe["model.dtype"] = dtype

    def _intervals(self) -> None:
        """Call once the data is converted."""
        evaluates = "data.eval" in self.recipe
        for ours, theirs in ("save_every", "save"), ("eval_every", "eval"):
            strategy = self.take(f"{theirs}_strategy" + (" evaluation_strategy" if theirs == "eval" else ""), "steps")
            steps = self.take(f"{theirs}_steps")
            if steps and steps >= 1 and strategy == "steps" and (evaluates or theirs == "save"):
                self.recipe[f"train.{ours}"] = int(steps)
            elif (steps or strategy != "steps") and (theirs == "save" or (evaluates and strategy != "epoch")):
                self.lose(f"{theirs}_steps or {theirs}_strategy", f"train.{ours} takes a number of steps")
            elif steps and not evaluates:
                self.needless.setdefault("no rows are held out", []).append("eval_steps")
        self.carry("train.keep_checkpoints", "save_total_limit", kind=int)
        if evaluates:
            self.carry("train.patience", "early_stopping_patience early_stopping_steps", kind=int)

    def _results(self) -> None:
        named = self.take("report_to", [])
        named = [] if named == "none" else named if isinstance(named, list) else [named]
        named += [name for name in ("tensorboard", "wandb", "mlflow") if self.take(f"use_{name}")]
        named += ["wandb"] if self.given.get("wandb_project") else []
        if trackers := [name for name in ("tensorboard", "wandb", "mlflow") if name in named]:
            self.recipe["trackers"] = trackers
        for name in sorted(set(named) - {*trackers, "none"}):
            self.lose(f"report_to {name}", "the trackers are tensorboard, wandb and mlflow")

    def lora(self, rank: int, alpha: float, dropout: float, targets: list[str] | str | None) -> None:
        """`targets` are names, a regular expression, or None for all linear layers."""
        self.recipe |= {"adapter.r": int(rank), "adapter.alpha": alpha, "adapter.dropout": float(dropout)}
        self.recipe |= (
            {"adapter.target_pattern": targets}
            if isinstance(targets, str)
            else {"adapter.targets": "all-linear" if targets is None else targets}
        )
        self.recipe |= {"adapter.method": "dora"} if self.take("peft_use_dora use_dora") else {}
        self.carry("adapter.rslora", "peft_use_rslora use_rslora", kind=bool)
        self.carry("adapter.lr_ratio", "loraplus_lr_ratio", kind=float)
        self.carry("adapter.modules_to_save", "lora_modules_to_save additional_target", kind=listed)
        if parameters := self.take("lora_target_parameters"):
            self.recipe["adapter.expert_r"] = int(rank)
            self.remarks.append(
                f"adapter.expert_r adapts every projection of the routed experts, for {', '.join(parameters)}."
            )

    def four_bits(self, kind: str, double: bool) -> None:
        self.recipe |= {"model.quantize": kind, "model.double_quant": bool(double)}

    def eight_bits(self, key: str) -> None:
        self.lose(key, "the weights are sharded in 16 bits, or in 4 with model.quantize: nf4")


def listed(value: object) -> list[str]:
    """A list, or names with commas between them."""
    return list(map(str, value)) if isinstance(value, list) else [name.strip() for name in str(value).split(",")]


def source(path: str, **options: object) -> str | Json:
    given = {key: value for key, value in options.items() if value}
    return {"path": path, **given} if given else path
