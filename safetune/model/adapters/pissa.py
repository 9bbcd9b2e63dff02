"""PiSSA: LoRA that starts from each weight's largest singular vectors, and subtracts them from it.

A layer keeps that first A and B on the host, as its attribute `pissa`. They are needed to switch
the adapter off, and to save it as a plain LoRA adapter for the original weights.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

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


class FirstFactors(NamedTuple):
    """The A and B whose scaled product was taken out of a weight, in fp32."""

    a: torch.Tensor  # [rank, in]
    b: torch.Tensor  # [out, rank]


def first_factors(layer: nn.Module) -> FirstFactors | None:
    """Return what PiSSA took out of this layer's weight, or None if it took nothing."""
    return vars(layer).get("pissa")


def check_targets(model: nn.Module) -> None:
    """Refuse an adapter on an embedding, or on a weight that is tied to one.

    PiSSA rewrites the weight, and the saved adapter must undo that for every layer that reads it.
    """
    readers = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for path, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        is_embedding = not layer.lora_A
        if is_embedding or readers[layer.base_layer.weight] > 1:
            raise UserError(
                "adapter.init: pissa works on linear layers with a weight of their own, and "
                f"{path.rpartition('.')[2]} is an embedding or tied to one. "
                "Remove it from adapter.targets."
            )


def take_out(layer: LoraLayer, source: Stored, device: torch.device) -> Stored:
    """Return the layer's weight, `source`, less the first update, in fp32 on `device`.

    Unless the layer has its first factors from a file, they are computed here. Every rank must
    then call this.
    """
    weight = source.whole().to(device, torch.float32)
    rank = layer.r[DEFAULT]
    scaling = layer.scaling[DEFAULT]
    if rank > min(weight.shape):
        raise UserError(
            f"adapter.init: pissa needs adapter.r of at most {min(weight.shape)} on this model."
        )
    is_transposed = getattr(layer.base_layer, "transposed", False)
    if first_factors(layer) is None:
        a, b = _best_factors(weight.T if is_transposed else weight, rank, scaling)
        for factor in a, b:
            dist.broadcast(factor, 0)  # singular vectors have no fixed sign
        layer.pissa = FirstFactors(a.cpu(), b.cpu())
    a = layer.pissa.a.to(device)
    b = layer.pissa.b.to(device)
    update = scaling * (b @ a)
    if is_transposed:
        update = update.T
    remainder = weight - update
    del update
    return in_memory(remainder.contiguous())


def _best_factors(weight: torch.Tensor, rank: int, scaling: float) -> FirstFactors:
    """Return the A and B whose scaled product is nearest to an [out, in] weight."""
    u, singular_values, vh = torch.linalg.svd(weight, full_matrices=False)
    roots = (singular_values[:rank] / scaling).sqrt()
    a = (roots[:, None] * vh[:rank]).contiguous()
    b = (u[:, :rank] * roots).contiguous()
    return FirstFactors(a, b)


def first_values(model: nn.Module) -> dict[nn.Parameter, torch.Tensor]:
    """Return the first value of each A and B that PiSSA has set."""
    values = {}
    for layer in model.modules():
        first = first_factors(layer)
        if first is not None:
            a, b, _ = factors(layer)
            values[a] = first.a
            values[b] = first.b
    return values


def base_output(layer: LoraLayer, x: torch.Tensor) -> torch.Tensor:
    """Compute the layer as it was before `take_out`: [..., in] -> [..., out]."""
    a = to_device(layer.pissa.a.to(x.dtype), x.device)
    b = to_device(layer.pissa.b.to(x.dtype), x.device)
    return layer.base_layer(x) + layer.scaling[DEFAULT] * F.linear(F.linear(x, a), b)


def as_plain_lora(
    config: peft.LoraConfig, tensors: dict[str, LazyTensor], first: dict[str, torch.Tensor]
) -> None:
    """Change `config` and `tensors` in place to plain LoRA that belongs on the original weights.

    That is B·A − B0·A0, which has twice the rank. `first` has each A0 and B0 by its saved name.
    """
    config.r *= 2
    config.lora_alpha *= _alpha_factor(config)
    for name, first_value in first.items():
        rows, columns = first_value.shape
        if ".lora_A." in name:
            read = partial(_extended_a, tensors[name].read, first_value)
            tensors[name] = LazyTensor((2 * rows, columns), torch.float32, read)
        else:
            read = partial(_extended_b, tensors[name].read, first_value)
            tensors[name] = LazyTensor((rows, 2 * columns), torch.float32, read)


def _extended_a(read_trained: Callable[[], torch.Tensor], first_a: torch.Tensor) -> torch.Tensor:
    trained = read_trained()
    return torch.cat([trained, first_a.to(trained.device)], dim=0)


def _extended_b(read_trained: Callable[[], torch.Tensor], first_b: torch.Tensor) -> torch.Tensor:
    trained = read_trained()
    return torch.cat([trained, (-first_b).to(trained.device)], dim=1)


def rank_and_alpha(saved: peft.LoraConfig) -> tuple[int, float]:
    """Return the rank and the alpha that a saved adapter had before `as_plain_lora`."""
    return saved.r // 2, saved.lora_alpha / _alpha_factor(saved)


def _alpha_factor(config: peft.LoraConfig) -> float:
    """Return the factor on alpha that keeps the scaling as it is when the rank doubles."""
    if config.use_rslora:
        return 2**0.5
    return 2


def from_plain_lora(model: nn.Module, saved: Mapping[str, Stored]) -> dict[str, Stored]:
    """Undo `as_plain_lora`: return the trained tensors, and give each layer its first factors.

    On 4 bits, training rounded what remained of each weight, so the trained model cannot be
    rebuilt without them.
    """
    names = {parameter: name for name, parameter in trainable_by_name(model).items()}
    trained = dict(saved)
    for layer in model.modules():
        if not isinstance(layer, LoraLayer):
            continue
        name_a = names[factors(layer).a]
        name_b = names[factors(layer).b]
        if name_a not in saved or name_b not in saved:  # `place_saved` names what is missing
            continue
        rank = layer.r[DEFAULT]
        a = saved[name_a].whole().float()
        b = saved[name_b].whole().float()
        trained[name_a] = in_memory(a[:rank])
        trained[name_b] = in_memory(b[:, :rank].contiguous())
        layer.pissa = FirstFactors(a[rank:].clone(), -b[:, rank:])
    return trained
