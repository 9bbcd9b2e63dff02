"""How evenly the routers spread a global batch over the experts, and the loss that evens it out.

The balancing loss is transformers': experts × Σ (an expert's routes per token) × (its mean
probability), with all layers pooled. The routes have no gradient. Once they are counted for the
global batch, each token's gradient depends on that token alone, and is added where backward passes
its router.
"""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from transformers import PreTrainedModel

from safetune.compat.transformers import routers
from safetune.errors import UserError
from safetune.model.context import current_context
from safetune.model.experts.forward import routed_experts


class ExpertLoad:
    """The routes of one step. Each pass's `ForwardContext` says whether its routes count.

    Only real tokens are counted, so nothing depends on padding, micro-batches or ranks.
    """

    def __init__(self, model: PreTrainedModel, coefficient: float, device: torch.device) -> None:
        """Start to watch the model's routers. `coefficient` weighs the balancing loss, or is 0."""
        layers = routed_experts(model)
        self.coefficient = coefficient
        self.expert_counts = torch.tensor(
            [layer.up.expert_count for layer in layers], device=device
        )
        # One tensor, so that one collective adds it up. It has a row of routes for each layer, and
        # a last row with the sums of the routers' probabilities.
        shape = (len(layers) + 1, int(self.expert_counts.max()))
        self.sums = torch.zeros(shape, dtype=torch.float64, device=device)
        self.is_complete = False  # whether `sums` holds the whole global batch
        for index, layer in enumerate(layers):
            layer.watch = partial(self._watch, index, layer.module)
        if coefficient:
            for router, logits_index in _routers(model):
                router.register_forward_hook(partial(_hand_off_logits, logits_index))

    def begin_step(self, micro_batches: int) -> bool:
        """Forget the last step. Returns whether the routes need a pass of their own to be counted.

        The balancing loss's gradient in the first micro-batch depends on the routes of the last.
        """
        self.sums.zero_()
        self.is_complete = False
        return bool(self.coefficient) and micro_batches > 1

    def finish_counting(self) -> None:
        """Add up the counts of all ranks. Call it after a global batch's last forward pass."""
        if not self.is_complete:
            dist.all_reduce(self.sums)
            self.is_complete = True

    def metrics(self) -> dict[str, float]:
        """Return the step's `expert_load` and `idle_experts`, and its `aux_loss` if it has one."""
        routes = self.sums[:-1]
        busiest_by_layer = routes.amax(1) * self.expert_counts / routes.sum(1).clamp_min(1)
        metrics = {
            "expert_load": busiest_by_layer.max(),
            "idle_experts": 1 - (routes > 0).sum() / self.expert_counts.sum(),
        }
        if self.coefficient:
            metrics["aux_loss"] = self._loss_per_probability() @ self.sums[-1]
        values = torch.stack(list(metrics.values())).tolist()  # one wait for the device
        return dict(zip(metrics, values, strict=True))

    def logits_gradient(self, logits: Tensor, real_tokens: Tensor, scale: float) -> Tensor:
        """Return `scale` times the balancing loss's gradient for a router's logits.

        `logits` is [tokens, experts], and `real_tokens` is [tokens, 1].
        """
        slopes = (scale * self.coefficient * self._loss_per_probability()).float()
        probabilities = logits.float().softmax(-1) * real_tokens
        mean_slopes = (probabilities @ slopes)[:, None]
        return (probabilities * (slopes - mean_slopes)).to(logits.dtype)

    def _loss_per_probability(self) -> Tensor:
        """Return the loss's derivative by one token's probabilities, as [experts]."""
        tokens = self.sums[-1].sum().clamp_min(1)
        return self.sums.shape[1] * self.sums[:-1].sum(0) / tokens**2

    def _watch(self, layer: int, experts: nn.Module, chosen: Tensor, weights: Tensor) -> Tensor:
        """Count a layer's routes [tokens, top k]. Returns their weights, tied to the loss."""
        context = current_context()
        logits = context.handoffs.router_logits
        context.handoffs.router_logits = None
        if context.real_tokens is None or not experts.training:
            return weights
        if logits is None and not context.counts_routes:
            return weights

        real_tokens = _by_token(context.real_tokens, len(chosen))
        if context.counts_routes:
            is_real_route = real_tokens.expand(chosen.shape).reshape(-1)
            self.sums[layer].index_add_(0, chosen.reshape(-1), is_real_route.double())
        if logits is None:
            return weights
        logits = logits.reshape(len(chosen), -1)
        if context.counts_routes:
            self.sums[-1] += (logits.detach().float().softmax(-1) * real_tokens).sum(0)
        return _Balanced.apply(weights, logits, real_tokens, self, context.balancing_scale)


def _hand_off_logits(index: int, router: nn.Module, args: tuple, output: Tensor | tuple) -> None:
    context = current_context()
    if context.real_tokens is not None:
        context.handoffs.router_logits = output[index] if isinstance(output, tuple) else output


def _by_token(real_tokens: Tensor, token_count: int) -> Tensor:
    """Turn [sequences, tokens] into [token_count, 1]. A learnt prompt comes first, and is False."""
    sequence_count, length = real_tokens.shape
    prompt_length = token_count // sequence_count - length
    if prompt_length:
        real_tokens = F.pad(real_tokens, (prompt_length, 0))
    return real_tokens.reshape(-1, 1)


class _Balanced(torch.autograd.Function):
    """Hands the routes' weights on, and in backward gives the logits the balancing gradient."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        weights: Tensor,
        logits: Tensor,
        real_tokens: Tensor,
        load: ExpertLoad,
        scale: float,
    ) -> Tensor:
        ctx.load = load
        ctx.scale = scale
        ctx.save_for_backward(logits, real_tokens)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, real_tokens = ctx.saved_tensors
        return grad, ctx.load.logits_gradient(logits, real_tokens, ctx.scale), None, None, None


def _routers(model: PreTrainedModel) -> list[tuple[nn.Module, int]]:
    """Return each router with the place of the logits among its outputs.

    An adapter on a router counts as a part of it.
    """
    logits_index_by_name = {
        name.replace(".base_layer", ""): index
        for name, index in routers(model).items()
        if ".lora_" not in name
    }
    return [(model.get_submodule(name), index) for name, index in logits_index_by_name.items()]


def check_balancing(model: PreTrainedModel) -> None:
    """Refuse `train.router_aux_loss_coef` for a model whose balancing loss we cannot compute."""
    config = model.config.get_text_config(decoder=True)
    if not hasattr(config, "router_aux_loss_coef"):
        raise UserError(
            f"train.router_aux_loss_coef: {config.model_type} has no balancing loss. Set it to 0."
        )
    layers = routed_experts(model)
    router_modules = [router for router, _ in _routers(model)]
    routers_hold_experts = any(routed_experts(router) for router in router_modules)
    if not layers or len(router_modules) != len(layers) or routers_hold_experts:
        raise UserError(
            "train.router_aux_loss_coef cannot work: this model has no routers and experts that "
            "go through transformers' interface. Set it to 0."
        )
