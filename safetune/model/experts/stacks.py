"""The weights of routed experts: one tensor for each projection, which holds all experts."""

import math
from dataclasses import dataclass

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from safetune.model.weights.packed import AnyQuantLayout

DEQUANTIZED_AT_ONCE = 2**27  # values


@dataclass(eq=False)
class Stack:
    module: nn.Module
    name: str
    shape: tuple[int, ...]  # [experts, out, in], or in some families [experts, in, out]
    dtype: torch.dtype
    packing: AnyQuantLayout | None = None
    adapter: LoraLayer | None = None

    @property
    def weight(self) -> nn.Parameter:
        return getattr(self.module, self.name)

    @property
    def bias(self) -> nn.Parameter | None:
        """[experts, out]"""
        return getattr(self.module, f"{self.name}_bias") if self.module.has_bias else None

    @property
    def out_features(self) -> int:
        return self.shape[2 if self.module.is_transposed else 1]

    @property
    def experts_at_once(self) -> int:
        count = self.shape[0]
        return (
            max(min(DEQUANTIZED_AT_ONCE // math.prod(self.shape[1:]), count // 4), 1)
            if self.packing
            else count
        )

    def matrices(self, experts: slice) -> torch.Tensor:
        """These experts' gathered weights as dense [experts, in, out], for one product."""
        dense = (
            self.packing.dequantize(self.weight.data, experts)
            if self.packing
            else self.weight[experts]
        )
        return dense if self.module.is_transposed else dense.mT


def expert_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By path, the modules that hold stacks, whether or not they go through transformers' interface."""
    found = {
        name: m for name, m in model.named_modules() if name.endswith("experts") or has_interface(m)
    }
    return {name: module for name, module in found.items() if stack_names(module)}


def stack_names(module: nn.Module) -> list[str]:
    return [
        name for name, parameter in module.named_parameters(recurse=False) if parameter.dim() == 3
    ]


def has_interface(module: nn.Module) -> bool:
    """transformers marks the experts whose forward pass can be replaced with these."""
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def stacks_of(module: nn.Module) -> tuple[Stack, Stack]:
    """The first projection and the second, of a module that has the interface and is still dense."""
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    up, down = (
        Stack(module, name, tuple(getattr(module, name).shape), getattr(module, name).dtype)
        for name in names
    )
    return up, down
