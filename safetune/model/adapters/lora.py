"""Plain LoRA's forward pass. PEFT makes its first values, and merges it."""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from peft.tuners.lora import Linear, LoraLayer
from torch import nn
from torch.autograd.function import FunctionCtx

from safetune.model.context import NO_PASS, current_context
from safetune.model.weights.linear import InputGradient, LowRankUpdate, scaled_product

DEFAULT = "default"  # PEFT's name for a model's only adapter


class LoraFactors(NamedTuple):
    """A layer's update is `scaling * b @ a`."""

    a: nn.Parameter  # [rank, in]
    b: nn.Parameter  # [out, rank]
    scaling: float


def factors(layer: LoraLayer) -> LoraFactors:
    """Return the A, the B and the scaling of a layer's adapter."""
    a = layer.lora_A[DEFAULT].weight
    b = layer.lora_B[DEFAULT].weight
    return LoraFactors(a, b, layer.scaling[DEFAULT])


def forward(layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
    """Compute the adapted layer: [..., in] -> [..., out].

    It makes one tensor of the output's size, where PEFT makes four.
    """
    shared_input = vars(layer).get("shared_input")
    if shared_input:
        update = shared_input.update(layer, x)
    else:
        update = _updates([layer], x, _dropout_rate(layer))[layer]
    output = layer.base_layer.with_update(x.flatten(0, -2), update)
    return output.unflatten(0, x.shape[:-1])


def _dropout_rate(layer: LoraLayer) -> float:
    dropout = layer.lora_dropout[DEFAULT]
    if isinstance(dropout, nn.Dropout) and dropout.training:
        return dropout.p
    return 0.0


def _updates(
    layers: Sequence[LoraLayer], x: torch.Tensor, dropout_rate: float = 0.0
) -> dict[LoraLayer, LowRankUpdate]:
    """Return the updates of layers that all read `x` [..., in], from one product with their A's."""
    input_gradient = InputGradient()
    matrices = [factors(layer).a for layer in layers]
    rows = x.flatten(0, -2)
    if len(layers) == 1:
        parts = [_LowRank.apply(rows, matrices[0], dropout_rate, input_gradient)]
    else:
        joined = _LowRank.apply(rows, torch.cat(matrices), dropout_rate, input_gradient)
        parts = joined.split([len(matrix) for matrix in matrices], dim=1)

    updates = {}
    for layer, low_rank in zip(layers, parts, strict=True):
        _, b, scaling = factors(layer)
        updates[layer] = LowRankUpdate(low_rank, b, scaling, input_gradient)
    return updates


class _LowRank(torch.autograd.Function):
    """Maps x [tokens, in], after dropout, and A [rank, in] to [tokens, rank].

    Each layer that defers to `input_gradient` reads this result. So this backward runs after all of
    theirs, and returns their part of x's gradient with its own.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: torch.Tensor,
        a: torch.Tensor,
        dropout_rate: float,
        input_gradient: InputGradient,
    ) -> torch.Tensor:
        ctx.input_gradient = input_gradient
        ctx.dropout_scale = 1 / (1 - dropout_rate)
        is_kept = None
        if dropout_rate:
            x, is_kept = torch.native_dropout(x, dropout_rate, train=True)
        saved_x = x if a.requires_grad else None  # only A's own gradient needs it
        ctx.save_for_backward(saved_x, a, is_kept)
        return x @ a.T

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, a, is_kept = ctx.saved_tensors
        needs_x, needs_a, _, _ = ctx.needs_input_grad
        grad_x = grad_a = None
        if needs_a:
            grad_a = grad.T @ x
        if needs_x:
            grad_x = scaled_product(grad, a, ctx.dropout_scale)
            if is_kept is not None:
                grad_x.mul_(is_kept)
            ctx.input_gradient.add_to(grad_x)
        return grad_x, grad_a, None, None


@dataclass
class _InputProducts:
    """The products with A that one input has given. They are a handoff in the forward context."""

    source: Callable[[], torch.Tensor | None]  # a weak reference to the input
    first_reader: LoraLayer
    waiting: dict[LoraLayer, LowRankUpdate] = field(default_factory=dict)


class SharedInput:
    """Lets sibling adapters that read one tensor, as q, k and v do, share their product with A.

    Backward then makes one gradient for that tensor, and not one for each layer. The first
    forward pass only observes which adapters read the same tensor. In later passes the first of
    each group computes the products of all.
    """

    def __init__(self) -> None:
        self.readers: dict[LoraLayer, list[LoraLayer]] = {}  # each adapter's group, in call order

    def update(self, layer: LoraLayer, x: torch.Tensor) -> LowRankUpdate:
        """Return the layer's update for x [..., in]."""
        context = current_context()
        if context is NO_PASS:  # nothing would free a product that no sibling takes
            return _updates([layer], x)[layer]
        products = context.handoffs.lora_products.get(self)
        if products is None or products.source() is not x:
            products = _InputProducts(weakref.ref(x), first_reader=layer)
            context.handoffs.lora_products[self] = products

        group = self.readers.get(layer)
        if group is None:
            self.readers[layer] = self.readers.get(products.first_reader, [])
            self.readers[layer].append(layer)
        elif layer is group[0]:
            products.waiting = _updates(group, x)
        if layer in products.waiting:
            return products.waiting.pop(layer)
        return _updates([layer], x)[layer]


def share_inputs(model: nn.Module, resident: Collection[nn.Parameter]) -> None:
    """Give the plain LoRA layers within each module one `SharedInput`."""
    for parent in model.modules():
        shared_input = SharedInput()
        for layer in parent.children():
            if type(layer) is not Linear:
                continue
            if not isinstance(layer.lora_dropout[DEFAULT], nn.Identity):
                continue  # each adapter draws its own dropout
            if factors(layer).a not in resident:
                continue  # a sharded A is gathered only for its own layer's call
            layer.shared_input = shared_input
