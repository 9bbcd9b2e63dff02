"""Liger's kernels: which of them are right on this device, and how to call them."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from safetune.cluster.topology import tell
from safetune.errors import first_line
from safetune.model.kernels.comparison import KernelCase, kernel_matches
from safetune.model.kernels.gated_mlp import ACTIVATIONS, gate_kind, plain_gate
from safetune.model.kernels.norms import plain_rms_norms
from safetune.model.kernels.rotary import plain_rotary, rotary_cases, uses_plain_rotary
from safetune.model.loss.head import TokenLoss, cross_entropy

# The size of the made-up inputs on which each kernel is checked.
SEQUENCES = 2
TOKENS = 3


class LigerKernels:
    """The kernels for one device and dtype.

    Each `proven_*` method checks one kernel at the model's own sizes. It returns what may use that
    kernel, which is nothing if the check fails.
    """

    def __init__(self, ops: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
        self.ops = ops
        self.device = device
        self.dtype = dtype
        # A generator of its own, since the run's dropout must not depend on these checks.
        self.generator = torch.Generator().manual_seed(0)

    @classmethod
    def load(cls, device: torch.device, dtype: torch.dtype) -> "LigerKernels | None":
        """Import the kernels. If that fails, say so and return None."""
        try:
            ops = import_module("safetune.compat.liger")
        except Exception as failure:  # Triton raises errors of many kinds
            tell(
                f"Liger's kernels cannot be loaded ({first_line(failure)}), so torch's run. "
                "That only costs time."
            )
            return None
        return cls(ops, device, dtype)

    def proven_norms(self, model: nn.Module) -> dict[nn.Module, float]:
        """Return the plain RMS norms, with the epsilon of each."""
        norms = plain_rms_norms(model)
        cases = []
        for width, eps in sorted({(len(norm.weight), eps) for norm, eps in norms.items()}):
            x = eps**0.5 * self._random(SEQUENCES, TOKENS, width)  # so that the epsilon shows
            cases.append(KernelCase([x, self._random(width)], [eps]))
        if not kernel_matches("RMS norm", self.ops.rms_norm, _plain_rms_norm, cases):
            return {}
        return norms

    def proven_mlps(self, model: nn.Module) -> dict[nn.Module, str]:
        """Return the gated MLPs, with the kind of each one's gate."""
        kinds = {module: gate_kind(module) for module in list(model.modules())}
        proven: dict[nn.Module, str] = {}
        for kind in ACTIVATIONS:
            mlps = [module for module in kinds if kinds[module] == kind]
            cases = []
            for width in sorted({mlp.up_proj.out_features for mlp in mlps}):
                gate = 3 * self._random(SEQUENCES, TOKENS, width)
                up = 3 * self._random(SEQUENCES, TOKENS, width)
                cases.append(KernelCase([gate, up]))
            kernel = partial(self.ops.FusedGate.apply, kind)
            if kernel_matches(kind, kernel, partial(plain_gate, kind), cases):
                proven.update(dict.fromkeys(mlps, kind))
        return proven

    def proven_attentions(self, model: nn.Module) -> list[nn.Module]:
        """Return the attention modules that apply the plain rotary embedding."""
        attentions = [module for module in model.modules() if uses_plain_rotary(module)]
        shapes = {
            (getattr(attention, "num_key_value_groups", 1), attention.head_dim)
            for attention in attentions
        }
        cases = []
        for groups, width in sorted(shapes):
            cases += rotary_cases(self._random, groups, width)
        if not kernel_matches("rotary", self.ops.rotate, plain_rotary, cases):
            return []
        return attentions

    def proven_cross_entropy(self, model: PreTrainedModel) -> TokenLoss:
        """Return the fused cross-entropy, or the plain one if the fused one fails its check."""
        vocabulary_size = model.config.get_text_config(decoder=True).vocab_size
        logits = 3 * torch.randn(TOKENS, vocabulary_size, generator=self.generator).to(self.device)
        targets = torch.linspace(0, vocabulary_size - 1, TOKENS).long().to(self.device)
        cases = [KernelCase([logits], [targets])]
        if not kernel_matches("cross-entropy", self.ops.FusedLoss.apply, cross_entropy, cases):
            return cross_entropy
        return self._cross_entropy

    def takes(self, *tensors: Tensor) -> bool:
        """Return whether the tensors have the dtype and device for which the checks were made."""
        return all(
            tensor.dtype == self.dtype and tensor.device.type == self.device.type
            for tensor in tensors
        )

    def rms_norm(self, norm: nn.Module, own_forward: Callable, eps: float, x: Tensor) -> Tensor:
        """A norm's forward, on [..., width]."""
        if not self.takes(x, norm.weight):
            return own_forward(x)
        return self.ops.rms_norm(x, norm.weight, eps)

    def gated_mlp(self, mlp: nn.Module, kind: str, x: Tensor) -> Tensor:
        """A gated MLP's forward, on [..., width]."""
        gate = mlp.gate_proj(x)
        up = mlp.up_proj(x)
        if self.takes(gate, up):
            inner = self.ops.FusedGate.apply(kind, gate, up)
        else:
            inner = plain_gate(kind, gate, up)
        del gate, up  # without gradients, nothing else holds them
        return mlp.down_proj(inner)

    def _cross_entropy(self, logits: Tensor, targets: Tensor, **extras: Tensor) -> Tensor:
        return self.ops.FusedLoss.apply(logits, targets)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)


def _plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)
