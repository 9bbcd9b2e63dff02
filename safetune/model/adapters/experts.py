"""LoRA on a stack of experts. PEFT holds A as [experts × rank, in], and B as [out, rank × experts]."""

import torch
from peft.tuners.lora import ParamWrapper

from safetune.model.adapters.lora import factors
from safetune.model.weights.stored import Stored, by_rows


def by_expert(a: torch.Tensor, b: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views: A as [..., experts, rank, in], and B as [..., experts, out, rank]."""
    return a.unflatten(-2, (experts, -1)), b.unflatten(-1, (-1, experts)).movedim(-1, -3)


def merged(layer: ParamWrapper, stack: Stored, saved: dict[torch.Tensor, Stored]) -> Stored:
    """A few experts at a time. PEFT's own merge holds a layer's experts three times over, in fp32."""
    (a, b, scaling), transposed = (
        factors(layer),
        getattr(layer.get_base_layer(), "is_transposed", False),
    )

    def some(experts: slice) -> torch.Tensor:
        right, left = (
            part[experts].float()
            for part in by_expert(saved[a].whole(), saved[b].whole(), stack.shape[0])
        )
        pair = (right.mT, left.mT) if transposed else (left, right)
        return torch.baddbmm(stack.rows(experts).float(), *pair, alpha=scaling)

    return by_rows(stack.shape, some)
