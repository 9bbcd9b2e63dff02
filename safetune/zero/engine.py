"""Starts DeepSpeed's engine, and runs the backward pass and the optimizer's step on it."""

import math
from collections.abc import Callable, Iterator

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from torch import nn

from safetune.cluster.device import is_gpu
from safetune.compat.deepspeed import (
    is_sharded,
    loss_scaler,
    measure_gradients_at_once,
    remove_fetch_hooks,
)
from safetune.compat.deepspeed_waits import avoid_host_waits, finish_offloading
from safetune.recipe.schema import Json, Recipe
from safetune.zero.adamw_8bit import AdamW8bit


class EngineModule(nn.Module):
    """The module that DeepSpeed wraps. `engine(call)` runs any function of the model as a pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._trained: list[tuple[str, nn.Parameter]] | None = None

    def forward(self, call: Callable[[], object]) -> object:
        return call()

    def hide_frozen_weights(self) -> None:
        """From now on, list only the trained parameters, and no submodules.

        At stage 3 DeepSpeed walks all modules twice a pass, and all parameters three times a step
        to release them. It fetches no weight for us, so it need see only those that it trains.
        """
        self._trained = [(name, p) for name, p in self.named_parameters() if p.requires_grad]

    def modules(self, *args: bool, **options: bool) -> Iterator[nn.Module]:
        if self._trained is None:
            return super().modules(*args, **options)
        return iter([self])

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if self._trained is None or prefix or not recurse:
            return super().named_parameters(prefix, recurse, remove_duplicate)
        return iter(self._trained)


def start_engine(recipe: Recipe, model: nn.Module, config: Json) -> DeepSpeedEngine:
    """Return an engine that trains `model` with AdamW. It fetches no weights: see gathers.py."""
    # DeepSpeed casts these, but rotary tables, and some families' norms, must stay in fp32.
    frozen = [p for p in model.parameters() if not p.requires_grad and not is_sharded(p)]
    uncast = {tensor: tensor.data for tensor in (*model.buffers(), *frozen)}
    engine, *_ = deepspeed.initialize(
        model=EngineModule(model), optimizer=_adamw(recipe, model), config=config
    )
    for tensor, data in uncast.items():
        tensor.data = data

    if engine.zero_optimization_stage() == 3:
        remove_fetch_hooks(engine)
        engine.module.hide_frozen_weights()
    if engine.zero_optimization_stage() > 0:
        measure_gradients_at_once(engine)
    if is_gpu(engine.device):
        avoid_host_waits(engine)
    return engine


def _adamw(recipe: Recipe, model: nn.Module) -> torch.optim.Optimizer:
    """Each group has an `lr_ratio`: for the B matrices of LoRA+, and for `train.embedding_lr`."""
    train = recipe.train
    embedding_ratios = {}
    if train.embedding_lr:
        embedding_ratios = dict.fromkeys(
            trained_in_embeddings(model), train.embedding_lr / train.lr
        )
    by_ratio: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_lora_b = ".lora_B." in name or ".lora_embedding_B." in name
        ratio = recipe.adapter.lr_ratio if is_lora_b else 1.0
        ratio = embedding_ratios.get(id(parameter), ratio)
        by_ratio.setdefault(ratio, []).append(parameter)
    groups = [{"params": parameters, "lr_ratio": ratio} for ratio, parameters in by_ratio.items()]
    options = {
        "lr": train.lr,
        "betas": tuple(train.betas),
        "eps": train.eps,
        "weight_decay": train.weight_decay,
    }
    if train.optimizer == "adamw_8bit":
        return AdamW8bit(groups, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


def trained_in_embeddings(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that train in the token embedding and the output head."""
    ids: set[int] = set()
    for module in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
        ids.update(id(parameter) for parameter in module.parameters() if parameter.requires_grad)
    return ids


def backward(engine: DeepSpeedEngine, loss: torch.Tensor) -> None:
    """Add the gradient of a scalar loss, which is not divided by the number of micro-batches."""
    if engine.zero_optimization_stage() == 0:
        loss = loss * _stage_0_loss_scale(engine)
    engine.backward(loss, scale_wrt_gas=False)


def update(engine: DeepSpeedEngine, lr: float) -> float | None:
    """Clip the gradient and step the optimizer.

    Returns the gradient's norm before clipping, or None if it was not finite and nothing changed.
    """
    for group in engine.basic_optimizer.param_groups:
        group["lr"] = lr * group["lr_ratio"]
    if engine.optimizer is engine.basic_optimizer:
        return _update_without_wrapper(engine)

    loss_scale = 1.0
    if engine.zero_optimization_stage() == 0:
        loss_scale = _stage_0_loss_scale(engine)
    if is_gpu(engine.device) and engine.zero_offload_optimizer():
        finish_offloading(engine)
    engine.step()
    if not engine.was_step_applied():
        return None
    return float(engine.get_global_grad_norm()) / loss_scale


def _update_without_wrapper(engine: DeepSpeedEngine) -> float | None:
    """At stage 0 in fp32, DeepSpeed neither measures the gradient nor checks it."""
    gradients = [p.grad for p in engine.parameters() if p.grad is not None]
    norm = float(nn.utils.get_total_norm(gradients))
    if not math.isfinite(norm):
        engine.zero_grad()
        return None
    engine.step()
    return norm


def _stage_0_loss_scale(engine: DeepSpeedEngine) -> float:
    """At stage 0 DeepSpeed unscales fp16's gradients, but neither scales the loss nor the norm."""
    return loss_scaler(engine).get("cur_scale", 1.0)
