"""Routed experts' forward pass, for every family that goes through transformers' experts interface.

It makes no collective, so ranks may route as they like. It keeps only its inputs, and backward runs each tile again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import nn
from torch.autograd.function import FunctionCtx
from transformers.integrations.moe import ExpertsInterface

from safetune.compat.transformers import apply_gate, grouped_mm, post_expert_norm, set_experts
from safetune.model.activations.recompute import (
    GradientSums,
    Recompute,
    is_skipped,
    recompute_gradients,
)
from safetune.model.adapters.experts import by_expert
from safetune.model.adapters.lora import factors
from safetune.model.context import current_context
from safetune.model.experts.routes import RouteTile, route_tiles
from safetune.model.experts.stacks import Stack, has_interface, stack_names, stacks_of

NAME = "safetune"
TILE_ELEMENTS = 2**24
MIN_TILE_ROWS = 2048  # with fewer, dequantizing an expert takes as long as multiplying by it
ALIGNED = 8  # grouped products need rows of a multiple of 16 bytes


@dataclass(eq=False)
class RoutedExperts:
    module: nn.Module
    up: Stack
    down: Stack
    recompute: Recompute
    tile_tokens: int | None  # as `memory.tile_tokens`
    # Is shown the router's choice and its weights, and returns the weights.
    watch: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = field(
        default=lambda chosen, weights: weights
    )

    @cached_property
    def trained(self) -> list[nn.Parameter]:
        holders = [self.module, *filter(None, (self.up.adapter, self.down.adapter))]
        return list(
            dict.fromkeys(p for holder in holders for p in holder.parameters() if p.requires_grad)
        )

    def tile_rows(self, chosen: torch.Tensor) -> int:
        if (
            self.tile_tokens == 0 or self.up.weight.requires_grad
        ):  # each tile would make a gradient of all experts
            return chosen.numel()
        if self.tile_tokens:
            return self.tile_tokens * chosen.shape[-1]
        return max(
            MIN_TILE_ROWS, TILE_ELEMENTS // max(self.up.out_features, self.down.out_features)
        )

    def tiles(self, chosen: torch.Tensor) -> Iterator[RouteTile]:
        at_once = min(self.up.experts_at_once, self.down.experts_at_once)
        return route_tiles(chosen, self.up.shape[0], self.tile_rows(chosen), at_once)

    def run(self, tile: RouteTile, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """[routes, width] and [routes, 1] -> [routes, width]"""
        x, weights = x.to(self.up.dtype), weights.to(self.up.dtype)
        inner = _project(self.up, tile, x)
        inner = (
            apply_gate(self.module, inner) if self.module.has_gate else self.module.act_fn(inner)
        )
        if norm := post_expert_norm(self.module):
            return norm(_project(self.down, tile, inner), tile.experts) * weights
        # Weighted before the last product, whose value backward then does not need.
        return _project(self.down, tile, inner * weights, weights)


def use_grouped_experts(model: nn.Module, tile_tokens: int | None, skip: bool) -> None:
    """Call once PEFT has put its adapters on, and while the stacks are dense."""
    ExpertsInterface.register(NAME, _forward)
    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    for module in filter(has_interface, model.modules()):
        own = {
            wrapper.parameter_name: wrapper
            for wrapper in wrappers
            if wrapper.get_base_layer() is module
        }
        if own.keys() <= set(stack_names(module)):  # an adapter on a bias needs PEFT's way
            module.routed = RoutedExperts(
                module, *(stacks := stacks_of(module)), Recompute(skip_unneeded=skip), tile_tokens
            )
            set_experts(module, NAME)
            for stack in stacks:
                stack.adapter = own.get(stack.name)


def routed_experts(model: nn.Module) -> list[RoutedExperts]:
    return [module.routed for module in model.modules() if "routed" in vars(module)]


def all_stacks(model: nn.Module) -> list[Stack]:
    return [stack for routed in routed_experts(model) for stack in (routed.up, routed.down)]


def _forward(
    module: nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    routed = module.routed
    return _Routed.apply(
        routed,
        top_k_index,
        hidden_states,
        routed.watch(top_k_index, top_k_weights),
        *routed.trained,
    )


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        routed: RoutedExperts,
        chosen: torch.Tensor,
        x: torch.Tensor,
        weights: torch.Tensor,
        *trained: torch.Tensor,
    ) -> torch.Tensor:
        ctx.skippable = routed
        ctx.forward_context = current_context().for_recompute()
        ctx.save_for_backward(chosen, x, weights)
        if is_skipped(routed):
            return x.new_zeros(()).expand(len(x), routed.down.out_features)
        output, weights = (
            x.new_zeros(len(x), routed.down.out_features, dtype=torch.float32),
            weights.reshape(-1, 1),
        )
        for tile in routed.tiles(chosen):
            output.index_add_(
                0, tile.tokens, routed.run(tile, x[tile.tokens], weights[tile.routes]).float()
            )
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        routed, (chosen, x, weights) = ctx.skippable, ctx.saved_tensors
        grad_x, grad_weights = (
            torch.zeros_like(x, dtype=torch.float32),
            weights.new_zeros(weights.numel(), 1),
        )
        sums = GradientSums(routed.trained, several_tiles=chosen.numel() > routed.tile_rows(chosen))
        with ctx.forward_context.active():
            for tile in routed.tiles(chosen):
                run = partial(routed.recompute.run, partial(routed.run, tile))
                inputs = [x[tile.tokens], weights.reshape(-1, 1)[tile.routes]]
                grad_rows, grad_weights[tile.routes] = recompute_gradients(
                    run, inputs, grad[tile.tokens], sums
                )
                del inputs
                grad_x.index_add_(0, tile.tokens, grad_rows.float())
                del grad_rows
        return None, None, grad_x.to(x.dtype), grad_weights.view(weights.shape), *sums.totals()


def _project(
    stack: Stack, tile: RouteTile, x: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Each row by its own expert. `weights` are what the rows were multiplied by, and so the bias must be."""
    experts, offsets = tile.whole.experts, tile.whole.offsets
    if stack.weight.requires_grad:
        output = grouped_mm(x, stack.matrices(experts), offsets)
    else:
        output = _FrozenProduct.apply(x, stack, tile)
    if stack.adapter and not stack.adapter.disable_adapters:
        a, b, scaling = factors(stack.adapter)
        a, b = by_expert(a, b, stack.shape[0])
        a, b = (
            F.pad(factor[experts], (0, 0, 0, -a.shape[1] % ALIGNED)).contiguous()
            for factor in (a, b.mT)
        )
        output = output + grouped_mm(grouped_mm(x, a.mT, offsets) * scaling, b, offsets)
    if stack.bias is not None:
        bias = stack.bias[tile.experts]
        output = output + (bias if weights is None else bias * weights)
    return output


class _FrozenProduct(torch.autograd.Function):
    """Saves no weight: backward dequantizes it again."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: torch.Tensor, stack: Stack, tile: RouteTile) -> torch.Tensor:
        ctx.skippable, ctx.tile = stack, tile
        if is_skipped(stack):
            return x.new_zeros(()).expand(len(x), stack.out_features)
        return _by_groups(x, tile, stack.matrices)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (
            _by_groups(
                grad.contiguous(), ctx.tile, lambda experts: ctx.skippable.matrices(experts).mT
            ),
            None,
            None,
        )


def _by_groups(
    x: torch.Tensor, tile: RouteTile, matrices: Callable[[slice], torch.Tensor]
) -> torch.Tensor:
    products = [
        grouped_mm(x[group.rows], matrices(group.experts), group.offsets) for group in tile.parts
    ]
    return torch.cat(products) if products[1:] else products[0]
