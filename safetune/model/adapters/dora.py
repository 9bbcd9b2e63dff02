"""DoRA: LoRA, with each row of weight plus update scaled to a learnt length. PEFT merges it."""

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import nn

from safetune.model.adapters.lora import DEFAULT, factors
from safetune.model.weights.stored import ELEMENTS_PER_READ
from safetune.zero.units import gathered

SMALLEST_NORM = 1e-12


def forward(layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
    """Compute the adapted layer as PEFT does: [..., in] -> [..., out]."""
    a, b, scaling = factors(layer)
    ratio = (layer.lora_magnitude_vector[DEFAULT].weight / row_norms(layer)).to(x.dtype)
    dropped = layer.lora_dropout[DEFAULT](x)
    base_output = layer.base_layer(x)

    # The frozen weight's product with what the adapter sees, without the bias.
    product = base_output
    if dropped is not x:
        product = layer.base_layer(dropped)
    if layer.base_layer.bias is not None:
        product = product - layer.base_layer.bias

    rescaled = base_output + (ratio - 1) * product
    return rescaled + ratio * scaling * F.linear(F.linear(dropped, a), b)


@torch.no_grad()
def row_norms(layer: LoraLayer) -> torch.Tensor:
    """Return [out] in fp32: the length of each row of the weight plus the update.

    PEFT builds the whole update for this. Here it is built a few rows at a time.
    """
    a, b, scaling = factors(layer)
    weight = layer.base_layer.matrix()
    rows_at_once = max(ELEMENTS_PER_READ // weight.shape[1], 1)
    norms = []
    for weight_rows, b_rows in zip(weight.split(rows_at_once), b.split(rows_at_once), strict=True):
        updated_rows = torch.addmm(weight_rows, b_rows, a, alpha=scaling)
        norms.append(updated_rows.float().norm(dim=1))
        del updated_rows
    return torch.cat(norms).clamp_min(SMALLEST_NORM)


def first_values(layer: LoraLayer, device: torch.device) -> tuple[nn.Parameter, torch.Tensor]:
    """Return the parameter of learnt lengths, and its first value: the rows' present lengths.

    Call this on every rank, once the base's weights are loaded.
    """
    with gathered(layer.parameters(), device):
        return layer.lora_magnitude_vector[DEFAULT].weight, row_norms(layer)
