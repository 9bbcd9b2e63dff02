"""The weights of routed experts.

A *stack* is one tensor that holds one projection for all of a layer's experts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from safetune.model.weights.formats.protocol import Experts, QuantLayout, expert_spans
from safetune.zero.streamed import fetch, streamed_bytes

# A product reads its experts from a buffer, into which they are dequantized or copied. Unless the
# recipe sets its size, it holds at most so many values, and this fraction of a stack's experts.
BUFFER_VALUES = 2**27
BUFFER_FRACTION = 1 / 4
MAX_BUFFER_VALUES = 2**30  # bitsandbytes' kernels count values in 32 bits


@dataclass(eq=False)
class Stack:
    """The parameter `name` of an experts `module`, and how it is held."""

    module: nn.Module
    name: str
    shape: tuple[int, ...]  # when dense: [experts, out, in], or in some families [experts, in, out]
    dtype: torch.dtype  # when dense
    quant_layout: QuantLayout | None = None
    adapter: LoraLayer | None = None

    @property
    def weight(self) -> nn.Parameter:
        """The parameter: of `shape`, or with a `quant_layout` its bytes."""
        return getattr(self.module, self.name)

    @property
    def bias(self) -> nn.Parameter | None:
        """The [experts, out] biases, in the families that have them."""
        if not self.module.has_bias:
            return None
        return getattr(self.module, f"{self.name}_bias")

    @property
    def expert_count(self) -> int:
        return self.shape[0]

    @property
    def out_features(self) -> int:
        if self.module.is_transposed:
            return self.shape[2]
        return self.shape[1]

    @property
    def expert_size(self) -> int:
        """The number of values in one expert's matrix."""
        return math.prod(self.shape[1:])

    def experts_in_buffer(self, buffer_bytes: int | None) -> int:
        """Return how many experts fit a buffer of this or the default size. One always does."""
        by_fraction = math.ceil(self.expert_count * BUFFER_FRACTION)
        if buffer_bytes is not None:
            values = min(buffer_bytes // self.dtype.itemsize, MAX_BUFFER_VALUES)
            count = min(values // self.expert_size, self.expert_count)
        elif self.weight.requires_grad:  # each further buffer makes a gradient of the whole stack
            count = by_fraction
        else:
            count = min(BUFFER_VALUES // self.expert_size, by_fraction)
        return max(count, 1)

    def matrices(self, experts: Experts) -> torch.Tensor:
        """Return these experts' gathered weights as dense [experts, in, out], for one product."""
        if self.quant_layout is not None:
            dense = self.quant_layout.dequantize(self.weight.data, experts)
        elif isinstance(experts, slice):
            dense = self.weight[experts]
        else:
            dense = self.weight.index_select(0, experts)  # the backward of [] would sort
        return self._as_in_by_out(dense)

    @property
    def can_stream(self) -> bool:
        """Whether the bytes of some of the experts are enough to compute with them."""
        return self.quant_layout is None or self.quant_layout.of_experts([0]) is not None

    @property
    def is_streamed(self) -> bool:
        """Whether the experts wait on the host, so that only `fetch_matrices` can read them."""
        return streamed_bytes(self.weight) is not None

    def fetch_matrices(self, experts: Sequence[int], device: torch.device) -> torch.Tensor:
        """Copy these experts of a streamed stack to the device, and return what `matrices` does."""
        source = streamed_bytes(self.weight)
        assert source is not None, "the stack is not streamed"
        if self.quant_layout is None:
            spans = expert_spans(range(source.numel), self.expert_count, experts)
            dense = fetch(source, spans, device).view(self.dtype).view(-1, *self.shape[1:])
            return self._as_in_by_out(dense)
        of_experts = self.quant_layout.of_experts(experts)
        assert of_experts is not None, "`can_stream` has checked this"
        layout, spans = of_experts
        return self._as_in_by_out(layout.dequantize(fetch(source, spans, device)))

    def _as_in_by_out(self, dense: torch.Tensor) -> torch.Tensor:
        if self.module.is_transposed:
            return dense
        return dense.mT


def expert_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by path, the modules that hold dense stacks, with or without `has_interface`."""
    return {
        path: module
        for path, module in model.named_modules()
        if (path.endswith("experts") or has_interface(module)) and stack_names(module)
    }


def stack_names(module: nn.Module) -> list[str]:
    """Return the names of the module's own parameters that are dense stacks."""
    parameters = module.named_parameters(recurse=False)
    return [name for name, parameter in parameters if parameter.dim() == 3]


def has_interface(module: nn.Module) -> bool:
    """Return whether these are experts whose forward pass transformers lets us replace."""
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def stacks_of(module: nn.Module) -> tuple[Stack, Stack]:
    """Return the up and down projections of experts that have the interface and are dense."""
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    return _dense_stack(module, up_name), _dense_stack(module, "down_proj")


def _dense_stack(module: nn.Module, name: str) -> Stack:
    weight = getattr(module, name)
    return Stack(module, name, tuple(weight.shape), weight.dtype)
