"""Plain LoRA. PEFT makes its first values, and merges it."""

import weakref
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear, LoraLayer
from torch import nn

DEFAULT = "default"  # PEFT's name for a model's only adapter


def factors(layer: LoraLayer) -> tuple[torch.Tensor, torch.Tensor, float]:
    """A [rank, in], B [out, rank] and their scaling."""
    return layer.lora_A[DEFAULT].weight, layer.lora_B[DEFAULT].weight, layer.scaling[DEFAULT]


class SharedInput:
    """Adapters side by side that read one tensor, as q, k and v do, take their products with A in one.

    Which they are is seen the first time. Backward then makes one gradient for that tensor, and not one for each.
    """

    def __init__(self) -> None:
        self.readers: dict[LoraLayer, list[LoraLayer]] = {}
        self.source: Callable[[], torch.Tensor | None] = lambda: None
        self.first: LoraLayer = None  # to read that tensor
        self.waiting: dict[LoraLayer, torch.Tensor] = {}

    def product(self, layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
        """[..., in] -> [..., rank]"""
        if self.source() is not x:
            self.source, self.first, self.waiting = weakref.ref(x), layer, {}
        if layer not in self.readers:
            self.readers[layer] = self.readers.get(self.first, [])
            self.readers[layer].append(layer)
        elif layer is self.readers[layer][0] and len(group := self.readers[layer]) > 1:
            parts = [each.lora_A[DEFAULT].weight for each in group]
            products = F.linear(x, torch.cat(parts)).split([len(part) for part in parts], dim=-1)
            self.waiting = dict(zip(group, products, strict=True))
        return (
            self.waiting.pop(layer)
            if layer in self.waiting
            else F.linear(x, layer.lora_A[DEFAULT].weight)
        )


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
