"""Plain LoRA's forward pass. PEFT makes its first values, and merges it."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear, LoraLayer
from torch import nn

from safetune.model.context import NO_PASS, current_context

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

    One product adds the update, where PEFT makes three tensors of the output's size.
    """
    a, b, scaling = factors(layer)
    shared_input = vars(layer).get("shared_input")
    if shared_input:
        low_rank = shared_input.product(layer, x)
    else:
        low_rank = F.linear(layer.lora_dropout[DEFAULT](x), a)
    base_output = layer.base_layer(x)
    output = torch.addmm(base_output.flatten(0, -2), low_rank.flatten(0, -2), b.T, alpha=scaling)
    return output.view(base_output.shape)


@dataclass
class _InputProducts:
    """The products with A that one input has given. They are a handoff in the forward context."""

    source: Callable[[], torch.Tensor | None]  # a weak reference to the input
    first_reader: LoraLayer
    waiting: dict[LoraLayer, torch.Tensor] = field(default_factory=dict)


class SharedInput:
    """Lets sibling adapters that read one tensor, as q, k and v do, share their product with A.

    Backward then makes one gradient for that tensor, and not one for each adapter. The first
    forward pass only observes which adapters read the same tensor. In later passes the first of
    each group computes the products of all.
    """

    def __init__(self) -> None:
        self.readers: dict[LoraLayer, list[LoraLayer]] = {}  # each adapter's group, in call order

    def product(self, layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
        """Return x [..., in] times the layer's A, as [..., rank]."""
        context = current_context()
        if context is NO_PASS:  # nothing would free a product that no sibling takes
            return F.linear(x, layer.lora_A[DEFAULT].weight)
        products = context.handoffs.lora_products.get(self)
        if products is None or products.source() is not x:
            products = _InputProducts(weakref.ref(x), first_reader=layer)
            context.handoffs.lora_products[self] = products

        group = self.readers.get(layer)
        if group is None:
            self.readers[layer] = self.readers.get(products.first_reader, [])
            self.readers[layer].append(layer)
        elif layer is group[0] and len(group) > 1:
            matrices = [reader.lora_A[DEFAULT].weight for reader in group]
            ranks = [len(matrix) for matrix in matrices]
            parts = F.linear(x, torch.cat(matrices)).split(ranks, dim=-1)
            products.waiting = dict(zip(group, parts, strict=True))
        if layer in products.waiting:
            return products.waiting.pop(layer)
        return F.linear(x, layer.lora_A[DEFAULT].weight)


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
