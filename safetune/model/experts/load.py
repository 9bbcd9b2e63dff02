"""How evenly the routers spread a global batch over the experts, and the loss that evens it out.

That loss is transformers': experts × Σ (an expert's routes a token) × (its mean probability), with all layers pooled.
The first factor has no gradient. Once it is known for the global batch, each token's gradient is its own, and is
added where backward passes the router.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import FunctionCtx
from transformers import PreTrainedModel

from safetune.compat.transformers import routers
from safetune.errors import UserError
from safetune.model.experts.forward import routed_experts
from safetune.model.skeleton import find_blocks


class ExpertLoad:
    """Counts real tokens only, so that nothing depends on padding, micro-batches or ranks."""

    def __init__(self, model: PreTrainedModel, coefficient: float, device: torch.device) -> None:
        """Call before the blocks are checkpointed."""
        layers, self.coefficient = routed_experts(model), coefficient
        self.sizes = torch.tensor([layer.up.shape[0] for layer in layers], device=device)
        # A row of routes for each layer, and one of the probabilities' sums.
        self.sums = torch.zeros(
            len(layers) + 1, int(self.sizes.max()), dtype=torch.float64, device=device
        )
        self.counting = self.complete = False
        self.scale = 0.0  # of the gradient of the global batch's loss, in this backward pass
        self.real: torch.Tensor | None = None  # [sequences, tokens], of the micro-batch
        self.real_here: torch.Tensor | None = None  # of the rows that a block is computing
        self.logits: torch.Tensor | None = None
        for index, layer in enumerate(layers):
            layer.watch = partial(self._watch, index)
        for block in filter(routed_experts, find_blocks(model)):
            # As one of the block's inputs it is kept for the recompute, and cut into row tiles.
            block.register_forward_pre_hook(self._hand_over, with_kwargs=True)
            block.forward = partial(self._in_block, block.forward)
        for router, index in _routers(model) if coefficient else ():
            router.register_forward_hook(partial(self._keep_logits, index))

    def begin_step(self, micro_batches: int) -> bool:
        """Returns whether the routes must be counted in a pass of their own, before any backward."""
        self.sums.zero_()
        self.complete = False
        return bool(self.coefficient) and micro_batches > 1

    @contextmanager
    def micro_batch(self, counted: bool, last: bool) -> Iterator[None]:
        """Around a forward pass. After a global batch's last, the ranks add up their counts."""
        self.counting = counted and not self.complete
        yield
        self.counting, self.real, self.real_here = False, None, None
        if last and not self.complete:
            dist.all_reduce(self.sums)
            self.complete = True

    def metrics(self) -> dict[str, float]:
        routes = self.sums[:-1]
        busiest = (routes.amax(1) * self.sizes / routes.sum(1).clamp_min(1)).max()
        idle = 1 - (routes > 0).sum() / self.sizes.sum()
        found = {"expert_load": busiest, "idle_experts": idle}
        found |= {"aux_loss": self._by_probability() @ self.sums[-1]} if self.coefficient else {}
        return dict(zip(found, torch.stack(list(found.values())).tolist(), strict=True))

    def _by_probability(self) -> torch.Tensor:
        """[experts]: the loss's derivative by one token's probabilities."""
        tokens = self.sums[-1].sum().clamp_min(1)
        return self.sums.shape[1] * self.sums[:-1].sum(0) / tokens**2

    def gradient(self, logits: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        by_probability = (self.scale * self.coefficient * self._by_probability()).float()
        probabilities = logits.float().softmax(-1) * real
        return (probabilities * (by_probability - (probabilities @ by_probability)[:, None])).to(
            logits.dtype
        )

    def _hand_over(self, block: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if self.real is None or not block.training or not args:
            return None
        prompt = (
            args[0].shape[1] - self.real.shape[1]
        )  # a learnt one comes first, and is not counted
        return args, kwargs | {
            "real_tokens": F.pad(self.real, (prompt, 0)) if prompt else self.real
        }

    def _in_block(
        self, forward: Callable, *args: Any, real_tokens: torch.Tensor | None = None, **kwargs: Any
    ) -> Any:
        self.real_here = real_tokens
        return forward(*args, **kwargs)

    def _keep_logits(
        self, index: int, router: nn.Module, args: tuple, output: torch.Tensor | tuple
    ) -> None:
        self.logits = output[index] if isinstance(output, tuple) else output

    def _watch(self, layer: int, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        logits, self.logits = self.logits, None
        if self.real_here is None or not (self.counting or logits is not None):
            return weights
        real = self.real_here.reshape(-1, 1)
        if self.counting:
            self.sums[layer].index_add_(
                0, chosen.reshape(-1), real.expand(chosen.shape).reshape(-1).double()
            )
        if logits is None:
            return weights
        logits = logits.reshape(len(chosen), -1)
        if self.counting:
            self.sums[-1] += (logits.detach().float().softmax(-1) * real).sum(0)
        return _Balanced.apply(weights, logits, real, self)


class _Balanced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        weights: torch.Tensor,
        logits: torch.Tensor,
        real: torch.Tensor,
        load: ExpertLoad,
    ) -> torch.Tensor:
        ctx.load = load
        ctx.save_for_backward(logits, real)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return grad, ctx.load.gradient(*ctx.saved_tensors), None, None


def _routers(model: PreTrainedModel) -> list[tuple[nn.Module, int]]:
    """Each with the place of the logits among its outputs. An adapter on a router is part of it."""
    found = {
        name.replace(".base_layer", ""): index
        for name, index in routers(model).items()
        if ".lora_" not in name
    }
    return [(model.get_submodule(name), index) for name, index in found.items()]


def check_balancing(model: PreTrainedModel) -> None:
    config, found = (
        model.config.get_text_config(decoder=True),
        [router for router, _ in _routers(model)],
    )
    layers = routed_experts(model)
    if not hasattr(config, "router_aux_loss_coef"):
        raise UserError(
            f"train.router_aux_loss_coef: {config.model_type} has no balancing loss. Set it to 0."
        )
    if not layers or len(found) != len(layers) or any(map(routed_experts, found)):
        cause = "this model has no routers and experts that go through transformers' interface"
        raise UserError(f"train.router_aux_loss_coef cannot work: {cause}. Set it to 0.")
