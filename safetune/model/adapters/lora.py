"""Plain LoRA. PEFT makes its first values, and merges it."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear, LoraLayer
from torch import nn

from safetune.model.context import NO_PASS, current_context

DEFAULT = "default"  # PEFT's name for a model's only adapter


def factors(layer: LoraLayer) -> tuple[torch.Tensor, torch.Tensor, float]:
    """A [rank, in], B [out, rank] and their scaling."""
    return layer.lora_A[DEFAULT].weight, layer.lora_B[DEFAULT].weight, layer.scaling[DEFAULT]


@dataclass
class _InputProducts:
    """The products with A that one input has given. They are a handoff in the forward context."""

    source: Callable[[], torch.Tensor | None]  # a weak reference to the input
    first_reader: LoraLayer
    waiting: dict[LoraLayer, torch.Tensor] = field(default_factory=dict)


class SharedInput:
    """Lets sibling adapters that read one tensor, as q, k and v do, share their product with A.

    Which adapters those are is seen the first time. Backward then makes one gradient for that
    tensor, and not one for each.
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


def forward(layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
    """One product adds the update, where PEFT makes three tensors of the output's size."""
    if shared := vars(layer).get("shared_input"):
        low = shared.product(layer, x)
    else:
        low = F.linear(layer.lora_dropout[DEFAULT](x), layer.lora_A[DEFAULT].weight)
    base, b, scaling = layer.base_layer(x), layer.lora_B[DEFAULT].weight, layer.scaling[DEFAULT]
    return torch.addmm(base.flatten(0, -2), low.flatten(0, -2), b.T, alpha=scaling).view(base.shape)


def share_inputs(model: nn.Module, resident: Collection[nn.Parameter]) -> None:
    """Not with dropout, of which each adapter draws its own, nor where each A is gathered only for its own call."""
    for parent in model.modules():
        shared = SharedInput()
        for layer in parent.children():
            is_plain = type(layer) is Linear and isinstance(
                layer.lora_dropout[DEFAULT], nn.Identity
            )
            if is_plain and layer.lora_A[DEFAULT].weight in resident:
                layer.shared_input = shared
