"""LoRA on a stack of experts.

PEFT holds A as [experts × rank, in], and B as [out, rank × experts].
"""

import torch
from peft.tuners.lora import ParamWrapper

from safetune.model.adapters.lora import factors
from safetune.model.weights.stored import Stored, by_rows


def by_expert(a: torch.Tensor, b: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return views of A as [..., experts, rank, in], and of B as [..., experts, out, rank]."""
    a_by_expert = a.unflatten(-2, (experts, -1))
    b_by_expert = b.unflatten(-1, (-1, experts)).movedim(-1, -3)
    return a_by_expert, b_by_expert


def merged(layer: ParamWrapper, stack: Stored, saved: dict[torch.Tensor, Stored]) -> Stored:
    """Return `stack` plus the layer's update, in fp32. `saved` has the values of its A and B.

    It is computed a few experts at a time. PEFT's own merge holds all of a layer's experts three
    times over, in fp32.
    """
    a, b, scaling = factors(layer)
    is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)

    def merge_experts(experts: slice) -> torch.Tensor:
        all_a, all_b = by_expert(saved[a].whole(), saved[b].whole(), stack.shape[0])
        some_a = all_a[experts].float()
        some_b = all_b[experts].float()
        weights = stack.rows(experts).float()
        if is_transposed:
            return torch.baddbmm(weights, some_a.mT, some_b.mT, alpha=scaling)
        return torch.baddbmm(weights, some_b, some_a, alpha=scaling)

    return by_rows(stack.shape, merge_experts)
