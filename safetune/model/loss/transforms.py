"""Finds out what a model does to its logits after its head, such as a soft cap or a scale.

A loss that is taken at the head must apply the same transform itself.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from safetune.model.context import ForwardContext
from safetune.model.loss.large_vocabulary import output_bias

PROBE_LOGIT = 60  # so large that a soft cap shows, even in an untrained model


@dataclass(frozen=True, eq=False)
class Transform:
    """Turns the head's output into the model's logits, and divides them by a temperature.

    At most one of the first three fields is set.
    """

    bias: Tensor | None = None  # [vocabulary], and frozen
    cap: float | None = None
    scale: float | None = None
    temperature: float = 1.0
    # Compiled kernels know a transform by its identity, so each temperature keeps its own.
    _tempered: dict[float, "Transform"] = field(default_factory=dict, init=False, repr=False)

    def at_temperature(self, temperature: float) -> "Transform":
        """Return the same transform with this temperature."""
        if temperature == self.temperature:
            return self
        tempered = Transform(self.bias, self.cap, self.scale, temperature)
        return self._tempered.setdefault(temperature, tempered)

    def __call__(self, head_output: Tensor) -> Tensor:
        logits = self._model_logits(head_output)
        if self.temperature == 1:
            return logits
        return logits.float() / self.temperature  # 16 bits would round the quotient

    def _model_logits(self, head_output: Tensor) -> Tensor:
        if self.bias is not None:
            return head_output + self.bias
        if self.cap:
            return torch.tanh(head_output / self.cap) * self.cap
        if self.scale:
            return head_output * self.scale
        return head_output

    def backward(self, grad_logits: Tensor, head_output: Tensor) -> Tensor:
        """Return the gradient of `head_output`, given that of the logits."""
        if self.temperature != 1:
            grad_logits = grad_logits / self.temperature
        if self.cap:
            return torch.ops.aten.tanh_backward(grad_logits, (head_output / self.cap).tanh_())
        if self.scale:
            return grad_logits * self.scale
        return grad_logits


def probe_head(model: nn.Module, inputs: Mapping[str, Tensor]) -> Transform | None:
    """Run the model with made-up logits in the place of its head's, and see what it returns.

    Returns the known transform that gives the same, or None if none does.
    """
    config = model.config.get_text_config(decoder=True)
    head_outputs = []

    def made_up_logits(own_forward: Callable, hidden: Tensor) -> Tensor:
        places = torch.arange(hidden.shape[:-1].numel() * config.vocab_size, device=hidden.device)
        logits = (PROBE_LOGIT * places.view(*hidden.shape[:-1], -1).sin()).to(hidden.dtype)
        head_outputs.append(logits)
        return logits.clone()  # the model may change them in place

    with ForwardContext(head=made_up_logits).active():
        output = model(**inputs)
    if len(head_outputs) != 1 or head_outputs[0].shape != output.logits.shape:
        return None
    (head_output,) = head_outputs
    tolerance = 4 * torch.finfo(head_output.dtype).eps
    for transform in known_transforms(config, output_bias(model)):
        expected = transform(head_output).float()
        if torch.allclose(expected, output.logits.float(), rtol=tolerance, atol=tolerance):
            return transform
    return None


def known_transforms(config: PreTrainedConfig, bias: Tensor | None) -> Iterator[Transform]:
    """Yield what the model may do to its logits after its head, by its config or its bias."""
    if bias is not None:
        yield Transform(bias=bias)
        return
    cap = _first_setting(config, "final_logit_softcapping", "logits_soft_cap")
    if cap:
        yield Transform(cap=cap)
    factor = _first_setting(config, "logit_scale", "lm_head_multiplier")
    if factor:
        yield Transform(scale=factor)
    divisor = _first_setting(config, "logits_scaling")
    if divisor:
        yield Transform(scale=1 / divisor)
    yield Transform()


def _first_setting(config: PreTrainedConfig, *names: str) -> float | None:
    for name in names:
        if getattr(config, name, None):
            return getattr(config, name)
    return None
