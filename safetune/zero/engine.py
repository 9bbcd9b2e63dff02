"""Starting DeepSpeed's engine, and ending a global batch on it."""

import math
from collections.abc import Callable, Collection, Iterator

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from torch import nn

from safetune.cluster.device import is_gpu
from safetune.compat.deepspeed import is_sharded, loss_scaler
from safetune.compat.deepspeed_waits import avoid_host_waits, finish_offloading
from safetune.recipe.schema import Json, Recipe


class Root(nn.Module):
    """The engine's module. ZeRO restarts its order of prefetches only here, so every pass goes through it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.shown: list[nn.Module] = []
        self.released: list[tuple[str, nn.Parameter]] = []

    def show_only(self, modules: list[nn.Module], fetched: Collection[nn.Parameter]) -> None:
        """DeepSpeed walks all modules twice a pass, and all parameters thrice a step to release them.

        It need see only the modules whose weights it fetches, those weights, and the ones that it trains.
        """
        self.shown = [self, *modules]
        self.released = [
            (name, p) for name, p in self.named_parameters() if p.requires_grad or p in fetched
        ]

    def modules(self, *args: bool, **options: bool) -> Iterator[nn.Module]:
        return iter(self.shown) if self.shown else super().modules(*args, **options)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator:
        shortened = self.released and recurse and not prefix
        return (
            iter(self.released)
            if shortened
            else super().named_parameters(prefix, recurse, remove_duplicate)
        )

    def forward(self, call: Callable[[], object]) -> object:
        return call()


def start_engine(recipe: Recipe, model: nn.Module, config: Json) -> DeepSpeedEngine:
    by_ratio: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            faster = ".lora_B." in name or ".lora_embedding_B." in name
            by_ratio.setdefault(recipe.adapter.lr_ratio if faster else 1.0, []).append(parameter)
    train, groups = (
        recipe.train,
        [{"params": parameters, "lr_ratio": ratio} for ratio, parameters in by_ratio.items()],
    )
    optimizer = torch.optim.AdamW(
        groups, train.lr, tuple(train.betas), train.eps, train.weight_decay, fused=True
    )
    frozen = [p for p in model.parameters() if not p.requires_grad and not is_sharded(p)]
    uncast = {tensor: tensor.data for tensor in (*model.buffers(), *frozen)}
    engine = deepspeed.initialize(model=Root(model), optimizer=optimizer, config=config)[0]
    for (
        tensor,
        data,
    ) in uncast.items():  # rotary tables, and some families' norms, must stay in fp32
        tensor.data = data
    if is_gpu(engine.device):
        avoid_host_waits(engine)
    return engine


def backward(engine: DeepSpeedEngine, loss: torch.Tensor) -> None:
    if (
        engine.zero_optimization_stage() == 0
    ):  # where DeepSpeed unscales fp16's gradients but scales no loss
        loss = loss * loss_scaler(engine).get("cur_scale", 1.0)
    engine.backward(loss, scale_wrt_gas=False)


def update(engine: DeepSpeedEngine, lr: float) -> float | None:
    """Clip and step. Returns the gradient's norm before clipping, or None if it was not finite."""
    for group in engine.basic_optimizer.param_groups:
        group["lr"] = lr * group["lr_ratio"]
    if (
        engine.optimizer is engine.basic_optimizer
    ):  # stage 0 in fp32, where DeepSpeed neither measures nor checks
        norm = float(
            nn.utils.get_total_norm([p.grad for p in engine.parameters() if p.grad is not None])
        )
        if not math.isfinite(norm):
            engine.zero_grad()
            return None
        engine.step()
        return norm
    scale = (
        loss_scaler(engine).get("cur_scale", 1.0) if engine.zero_optimization_stage() == 0 else 1.0
    )
    if is_gpu(engine.device) and engine.zero_offload_optimizer():
        finish_offloading(engine)
    engine.step()
    return float(engine.get_global_grad_norm()) / scale if engine.was_step_applied() else None
