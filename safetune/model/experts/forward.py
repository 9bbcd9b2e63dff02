"""The routed experts' forward pass, for every family that uses transformers' experts interface.

It makes no collective, so ranks may route as they like. It saves only its inputs, and backward
runs each tile of routes again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from transformers.integrations.moe import ExpertsInterface

from safetune.cluster.device import has_grouped_product
from safetune.compat.transformers import apply_gate, post_expert_norm, set_experts
from safetune.model.activations.recompute import (
    GradientSums,
    Recompute,
    is_skipped,
    recompute_gradients,
)
from safetune.model.context import current_context
from safetune.model.experts.buckets import bucket_limits
from safetune.model.experts.projection import project
from safetune.model.experts.routes import RouteTile, SortedRoutes, grouped_tiles, padded_tiles
from safetune.model.experts.stacks import Stack, has_interface, stack_names, stacks_of
from safetune.recipe.memory import MemorySection, size_in_bytes

NAME = "safetune"  # of this implementation, among those that transformers knows
TILE_ELEMENTS = 2**24  # of a tile's widest activation, unless the recipe sets a size
MIN_TILE_ROWS = 2048  # with fewer, dequantizing an expert takes as long as multiplying by it
DECODING_LOAD = 16  # routes for each expert on average. With more, few experts are idle


@dataclass(eq=False)
class RoutedExperts:
    """One layer's experts. It is kept on their `module`, as the attribute `routed`."""

    module: nn.Module
    up: Stack
    down: Stack
    recompute: Recompute
    tile_tokens: int | None  # as `memory.tile_tokens`: None chooses a size, and 0 means no tiles
    buffer_bytes: int | None  # as `memory.expert_buffer`: None chooses a size
    always_padded: bool = False  # whether to pad even where the device has a grouped product
    # Is shown the router's choice and its weights, both [tokens, k]. Returns the weights to use.
    watch: Callable[[Tensor, Tensor], Tensor] | None = None

    @cached_property
    def trained(self) -> list[nn.Parameter]:
        """The trainable parameters of the experts and of their adapters, each once."""
        parameters = list(self.module.parameters())
        for stack in self.up, self.down:
            if stack.adapter:
                parameters += stack.adapter.parameters()
        return [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]

    def tile_rows(self, chosen: Tensor) -> int:
        """Return the most rows in a tile, for the router's choice of [tokens, k]."""
        # Where the experts are trained whole, each tile would make a gradient of all of them.
        if self.tile_tokens == 0 or self.up.weight.requires_grad:
            return chosen.numel()
        if self.tile_tokens:
            return self.tile_tokens * chosen.shape[-1]
        widest = max(self.up.out_features, self.down.out_features)
        return max(MIN_TILE_ROWS, TILE_ELEMENTS // widest)

    @property
    def experts_in_buffer(self) -> int:
        """How many experts may be dequantized or copied for one product."""
        return min(stack.experts_in_buffer(self.buffer_bytes) for stack in (self.up, self.down))

    @property
    def is_quantized(self) -> bool:
        return self.up.quant_layout is not None or self.down.quant_layout is not None

    def is_decoding(self, chosen: Tensor) -> bool:
        """Whether the model is only answering, with so few tokens that many experts are idle."""
        has_few_routes = chosen.numel() <= DECODING_LOAD * self.up.expert_count
        return has_few_routes and not self.module.training

    def pads(self, chosen: Tensor) -> bool:
        """Whether this choice of [tokens, k] takes padded tiles, and not grouped ones."""
        if self.up.is_streamed or self.down.is_streamed:  # the host must know each tile's experts
            return True
        # A grouped product takes neighbouring experts, and the idle ones would be dequantized too.
        if self.always_padded or (self.is_quantized and self.is_decoding(chosen)):
            return True
        widths = [*self.up.shape[1:], *self.down.shape[1:]]
        return not has_grouped_product(chosen.device, self.up.dtype, widths)

    def tiles(self, chosen: Tensor, routes: SortedRoutes) -> Iterator[RouteTile]:
        """Yield the tiles of the router's choice of [tokens, k], which `routes` has sorted."""
        expert_count = self.up.expert_count
        max_rows = self.tile_rows(chosen)
        in_buffer = self.experts_in_buffer
        if self.pads(chosen):
            decoding = self.is_decoding(chosen)
            limits = bucket_limits(
                len(routes), expert_count, max_rows, in_buffer, decoding=decoding
            )
            return padded_tiles(routes, limits)
        if self.is_quantized:
            return grouped_tiles(routes, max_rows, in_buffer)
        return grouped_tiles(routes, max_rows, None)  # they are read where they lie

    def splits_experts(self, chosen: Tensor) -> bool:
        """Whether an expert's gradient may be the sum of many tiles', which then needs fp32."""
        return chosen.numel() > self.tile_rows(chosen)

    def run(self, tile: RouteTile, x: Tensor, weights: Tensor) -> Tensor:
        """Run a tile's experts on `x`, [rows, width], and scale by `weights`, [rows, 1]."""
        x = x.to(self.up.dtype)
        weights = weights.to(self.up.dtype)
        inner = project(self.up, tile, x)
        if self.module.has_gate:
            inner = apply_gate(self.module, inner)
        else:
            inner = self.module.act_fn(inner)
        norm = post_expert_norm(self.module)
        if norm:
            return norm(project(self.down, tile, inner), tile.experts) * weights
        # The rows are scaled before the last product, so that backward does not need its value.
        return project(self.down, tile, inner * weights, bias_scale=weights)


def use_grouped_experts(model: nn.Module, memory: MemorySection, skip: bool) -> None:
    """Make the model's experts use this forward pass.

    Call it once PEFT has added its adapters, and while the stacks are still dense. With `skip`,
    a recompute leaves out the products that backward does not need.
    """
    ExpertsInterface.register(NAME, _forward)
    buffer_bytes = None
    if memory.expert_buffer is not None:
        buffer_bytes = size_in_bytes(memory.expert_buffer)
    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    for module in model.modules():
        if not has_interface(module):
            continue
        adapters = {
            wrapper.parameter_name: wrapper
            for wrapper in wrappers
            if wrapper.get_base_layer() is module
        }
        if any(name not in stack_names(module) for name in adapters):
            continue  # an adapter on a bias needs PEFT's own forward pass
        up, down = stacks_of(module)
        up.adapter = adapters.get(up.name)
        down.adapter = adapters.get(down.name)
        recompute = Recompute(skip_unneeded=skip)
        module.routed = RoutedExperts(module, up, down, recompute, memory.tile_tokens, buffer_bytes)
        set_experts(module, NAME)


def routed_experts(model: nn.Module) -> list[RoutedExperts]:
    """Return the layers of experts that `use_grouped_experts` has taken over, in order."""
    return [module.routed for module in model.modules() if "routed" in vars(module)]


def all_stacks(model: nn.Module) -> list[Stack]:
    """Return both stacks of each of `routed_experts`."""
    stacks = []
    for routed in routed_experts(model):
        stacks += [routed.up, routed.down]
    return stacks


def _forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """transformers calls this, with [tokens, width] and the router's two results of [tokens, k]."""
    routed = module.routed
    if routed.watch is not None:
        top_k_weights = routed.watch(top_k_index, top_k_weights)
    return _Routed.apply(routed, top_k_index, hidden_states, top_k_weights, *routed.trained)


class _Routed(torch.autograd.Function):
    """Sums each token's routes in fp32, a tile at a time: [tokens, width] -> [tokens, width]."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        routed: RoutedExperts,
        chosen: Tensor,
        x: Tensor,
        weights: Tensor,
        *trained: Tensor,  # inputs only so that autograd asks backward for their gradients
    ) -> Tensor:
        ctx.skippable = routed
        ctx.forward_context = current_context().for_recompute()
        ctx.save_for_backward(chosen, x, weights)
        ctx.known_ends = None
        if is_skipped(routed):
            return x.new_zeros(()).expand(len(x), routed.down.out_features)
        output = x.new_zeros(len(x), routed.down.out_features, dtype=torch.float32)
        route_weights = _by_route(weights)
        routes = SortedRoutes(chosen, routed.up.expert_count)
        for tile in routed.tiles(chosen, routes):
            rows = routed.run(tile, x[tile.tokens], route_weights[tile.routes]).float()
            output.index_add_(0, tile.tokens, rows)
            del rows  # or it would live on beside the next tile
        ctx.known_ends = routes.known_ends  # so that backward need not wait for them again
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        routed = ctx.skippable
        chosen, x, weights = ctx.saved_tensors
        grad_x = torch.zeros_like(x, dtype=torch.float32)
        route_weights = _by_route(weights)
        grad_weights = torch.zeros_like(route_weights)
        sums = GradientSums(routed.trained, several_tiles=routed.splits_experts(chosen))
        routes = SortedRoutes(chosen, routed.up.expert_count, ctx.known_ends)
        with ctx.forward_context.active():
            for tile in routed.tiles(chosen, routes):
                run = partial(routed.recompute.run, partial(routed.run, tile))
                inputs = [x[tile.tokens], route_weights[tile.routes]]
                grad_rows, grad_weights[tile.routes] = recompute_gradients(
                    run, inputs, grad, sums, grad_rows=tile.tokens
                )
                del inputs
                grad_x.index_add_(0, tile.tokens, grad_rows.float())
                del grad_rows
        grad_weights = grad_weights[:-1].view(weights.shape)
        return None, None, grad_x.to(x.dtype), grad_weights, *sums.totals()


def _by_route(weights: Tensor) -> Tensor:
    """Turn [tokens, k] into [routes + 1, 1]. The last is the weight of padding, which is zero."""
    return F.pad(weights.reshape(-1, 1), (0, 0, 0, 1))
