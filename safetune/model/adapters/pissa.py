"""PiSSA: LoRA whose first A and B are each weight's largest singular vectors, which it takes out of the weight."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import nn

from safetune.cluster.device import to_device
from safetune.disk import LazyTensor
from safetune.errors import UserError
from safetune.model.adapters.lora import DEFAULT, factors
from safetune.model.adapters.tensors import trainable_by_name
from safetune.model.weights.stored import Stored, in_memory


def check_targets(model: nn.Module) -> None:
    """It rewrites the weight under each adapter, and the saved adapter must undo that for all who read the weight."""
    readers = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and (
            not layer.lora_A or readers[layer.base_layer.weight] > 1
        ):
            raise UserError(
                "adapter.init: pissa works on linear layers with a weight of their own, and "
                f"{name.rpartition('.')[2]} is an embedding or tied to one. Remove it from adapter.targets."
            )


def take_out(layer: LoraLayer, source: Stored, device: torch.device) -> Stored:
    """What remains of the weight. The layer keeps the first A and B, as `pissa`, unless it has them from a file."""
    weight = source.whole().to(device, torch.float32)
    rank, scaling = layer.r[DEFAULT], layer.scaling[DEFAULT]
    if rank > min(weight.shape):
        raise UserError(
            f"adapter.init: pissa needs adapter.r of at most {min(weight.shape)} on this model."
        )
    transposed = getattr(layer.base_layer, "transposed", False)
    if "pissa" not in vars(layer):
        a, b = _best_factors(weight.T if transposed else weight, rank, scaling)
        for factor in a, b:
            dist.broadcast(factor, 0)  # singular vectors have no fixed sign
        layer.pissa = a.cpu(), b.cpu()
    a, b = (factor.to(device) for factor in layer.pissa)
    return in_memory((weight - scaling * ((b @ a).T if transposed else b @ a)).contiguous())


def _best_factors(
    weight: torch.Tensor, rank: int, scaling: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """A and B whose scaled product is the best approximation of this rank to an [out, in] weight."""
    u, s, vh = torch.linalg.svd(weight, full_matrices=False)
    roots = (s[:rank] / scaling).sqrt()
    return (roots[:, None] * vh[:rank]).contiguous(), (u[:, :rank] * roots).contiguous()


def first_values(model: nn.Module) -> dict[nn.Parameter, torch.Tensor]:
    layers = [layer for layer in model.modules() if "pissa" in vars(layer)]
    return {
        p: first
        for layer in layers
        for p, first in zip(factors(layer)[:2], layer.pissa, strict=True)
    }


def base_output(layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
    """With the adapter switched off: what is left of the weight, plus the first A and B."""
    a, b = (to_device(factor.to(x.dtype), x.device) for factor in layer.pissa)
    return layer.base_layer(x) + layer.scaling[DEFAULT] * F.linear(F.linear(x, a), b)


def as_plain_lora(
    config: peft.LoraConfig, tensors: dict[str, LazyTensor], first: dict[str, torch.Tensor]
) -> None:
    """Changes both, for saving and merging: B·A − B0·A0, of twice the rank, belongs on the original weight."""

    def joined(read: Callable[[], torch.Tensor], start: torch.Tensor, dim: int) -> torch.Tensor:
        now = read()
        return torch.cat([now, (-start if dim else start).to(now.device)], dim)

    config.r, config.lora_alpha = 2 * config.r, config.lora_alpha * _alpha_factor(config)
    for name, start in first.items():
        (rows, columns), dim = start.shape, 0 if ".lora_A." in name else 1
        shape = (rows, 2 * columns) if dim else (2 * rows, columns)
        tensors[name] = LazyTensor(
            shape, torch.float32, partial(joined, tensors[name].read, start, dim)
        )


def rank_and_alpha(saved: peft.LoraConfig) -> tuple[int, float]:
    """As they were before `as_plain_lora`."""
    return saved.r // 2, saved.lora_alpha / _alpha_factor(saved)


def _alpha_factor(config: peft.LoraConfig) -> float:
    """Keeps the scaling as it is when the rank doubles."""
    if config.use_rslora:
        return 2**0.5
    return 2


def from_plain_lora(model: nn.Module, saved: Mapping[str, Stored]) -> dict[str, Stored]:
    """Undoes `as_plain_lora`: returns the trained A and B, and gives each layer its first ones.

    On 4 bits, training rounded what remained of each weight, so the trained model cannot be rebuilt without them.
    """
    names = {parameter: name for name, parameter in trainable_by_name(model).items()}
    trained = dict(saved)
    for layer in model.modules():
        if not isinstance(layer, LoraLayer):
            continue
        name_a, name_b = (names[factor] for factor in factors(layer)[:2])
        if name_a not in saved or name_b not in saved:  # `place_saved` names what is missing
            continue
        rank = layer.r[DEFAULT]
        a = saved[name_a].whole().float()
        b = saved[name_b].whole().float()
        trained[name_a] = in_memory(a[:rank])
        trained[name_b] = in_memory(b[:, :rank].contiguous())
        layer.pissa = a[rank:].clone(), -b[:, rank:]
    return trained
