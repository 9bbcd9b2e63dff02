"""DoRA: LoRA, with each row of the sum scaled to a learnt length. PEFT merges it."""

import deepspeed
import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import nn

from safetune.model.adapters.lora import DEFAULT, factors
from safetune.model.weights.stored import PIECE


def forward(layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
    a, b, scaling = factors(layer)
    ratio = (layer.lora_magnitude_vector[DEFAULT].weight / row_norms(layer)).to(x.dtype)
    dropped, base, bias = layer.lora_dropout[DEFAULT](x), layer.base_layer(x), layer.base_layer.bias
    product = base if dropped is x else layer.base_layer(dropped)
    product = product if bias is None else product - bias
    return base + (ratio - 1) * product + ratio * scaling * F.linear(F.linear(dropped, a), b)


@torch.no_grad()
def row_norms(layer: LoraLayer) -> torch.Tensor:
    """[out], of weight plus update. PEFT builds the whole update; this builds a few rows at a time."""
    (a, b, scaling), weight = factors(layer), layer.base_layer.matrix()
    rows = max(PIECE // weight.shape[1], 1)
    pieces = (
        torch.addmm(w, part, a, alpha=scaling)
        for w, part in zip(weight.split(rows), b.split(rows), strict=True)
    )
    return torch.cat([piece.float().norm(dim=1) for piece in pieces]).clamp_min(1e-12)


def first_values(layer: LoraLayer) -> tuple[nn.Parameter, torch.Tensor]:
    """The lengths start as they are. Call on every rank, once the base's weights are loaded."""
    with deepspeed.zero.GatheredParameters(list(layer.parameters())):
        return layer.lora_magnitude_vector[DEFAULT].weight, row_norms(layer)
